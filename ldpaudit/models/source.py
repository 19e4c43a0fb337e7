"""A model file on its way in: its bytes, the trust in it, and what was noticed."""

import hashlib
import importlib
import io
import re
import zipfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from ldpaudit.arrays import Array
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError
from ldpaudit.schema.findings import Finding, FindingKind

MOST_UNPACKED_BYTES = 8 * 2**30
_VERSION = FindingKind(
    "model_version",
    "[Another version](models.md#library-versions) of the library saved the model. It is serious "
    "for a pickle from another minor version and for a file from a newer one, unless "
    "`expected_accuracy` confirms the reading",
    lambda risky, confirmed, **_: "serious" if risky and not confirmed else "warning",
    lambda library, saved, installed, confirmed, **_: (
        f"The model was saved by {library} {saved} and is audited with {installed}, which may "
        "predict differently. "
        + (
            "Its accuracy matches `expected_accuracy`."
            if confirmed
            else f"Install {library} {saved} beside ldpaudit, or set `expected_accuracy` to the "
            "accuracy that you measured with that version."
        )
    ),
)
_MODULES = {"scikit-learn": "sklearn"}
_XGBOOST_VERSION = re.compile(rb"\x07version\[#L\x00{7}\x03[iU](.)[iU](.)[iU](.)", re.DOTALL)
_CATBOOST_VERSION = re.compile(rb"Branch: tags/v([\d.]+\d)")
_LIGHTGBM_FORMAT = re.compile(rb"tree\r?\nversion=v(\d+)")
_KNOWN_LIGHTGBM_FORMAT = 4


def release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def version_finding(library: str, saved: str, *, pickled: bool) -> list[Finding]:
    """Libraries read their own older files, but promise nothing for newer ones or for pickles."""
    try:
        installed = str(importlib.import_module(_MODULES.get(library, library)).__version__)
    except ImportError:
        return []  # The loader names the extra.
    saved, installed = saved.partition("+")[0], installed.partition("+")[0]
    if saved == installed:
        return []
    risky = release(saved) != release(installed) if pickled else release(saved) > release(installed)
    versions = {"library": library, "saved": saved, "installed": installed}
    return [_VERSION(**versions, risky=risky, confirmed=False)]


class Source:
    def __init__(
        self,
        path: Path,
        trusted: bool,
        folder: Path,
        factory: str | Callable[[], Any] | None,
        *,
        role: str = "model",
        in_python: bool = False,
    ) -> None:
        """`in_python` words the advice for a caller who has no flags and no config."""
        self.path, self.folder, self.factory = path, folder, factory
        self._trusted, self.role, self.in_python = trusted, role, in_python
        self.code_folders = [folder.resolve()] if trusted else []
        self.class_names: Array | None = None
        """Where the file names classes that the loaded estimator knows only by position."""
        self.findings: list[Finding] = []
        self.versions: list[tuple[str, str]] = []
        """Each library that is known to have saved a part of it, with its version."""
        self.is_pickle = False
        """Whether it holds the insides of Python objects, as pickles and skops files do."""
        self.digest = hashlib.sha256()
        """Of every file that was read, in order."""

    @cached_property
    def content(self) -> bytes:
        return self.read(self.path)

    def read(self, path: Path) -> bytes:
        self.digest.update(content := read_file(path, self.role))
        return content

    def refusal(self, rest: str) -> InputError:
        return InputError(f"The {self.role} file {self.path} {rest}")

    def need_trust(self, why: str) -> None:
        if self._trusted:
            return
        remedy = "add --trust-model"
        if self.in_python and self.role == "model":
            remedy = "open it with ldpaudit.load_model(path, trust=True)"
        elif self.in_python:
            remedy = "load it yourself, and give the transformer"
        raise self.refusal(f"{why}. If you trust its source, {remedy}.")

    def within(self, folder: Path, name: str) -> Path:
        """A file that the model names. It may not lead out of the model's folder."""
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise self.refusal(f"refers to {name!r}, outside its folder. Save it in one folder.")
        return folder / name

    def library(self, module: str, extra: str | None) -> ModuleType:
        try:
            return importlib.import_module(module)
        except ImportError:
            remedy = f"Run: pip install {module.partition('.')[0]}"
            if extra:
                remedy = (
                    f"Install the extra ldpaudit[{extra}]: in the clone, pip install '.[{extra}]'"
                )
            raise self.refusal(f"needs {module}, which cannot be imported. {remedy}") from None

    def saved_by(self, library: str, version: object) -> None:
        if version:
            self.versions.append((library, str(version)))

    def note_boosters(self, content: bytes) -> None:
        """Boosted trees record their library's version in bytes that a pickle holds unchanged."""
        for numbers in set(_XGBOOST_VERSION.findall(content)):
            self.saved_by("xgboost", ".".join(str(ord(number)) for number in numbers))
        for version in set(_CATBOOST_VERSION.findall(content)):
            self.saved_by("catboost", version.decode())
        if any(int(n) > _KNOWN_LIGHTGBM_FORMAT for n in _LIGHTGBM_FORMAT.findall(content)):
            raise self.refusal(
                f"is in a LightGBM format after v{_KNOWN_LIGHTGBM_FORMAT}, which the audit cannot "
                "be sure to read rightly. Give a function that loads it and returns its labels."
            )

    def all_findings(self) -> list[Finding]:
        """Once the file is loaded, and it is known whether it is a pickle."""
        versions = sorted(set(self.versions))
        found = [f for pair in versions for f in version_finding(*pair, pickled=self.is_pickle)]
        return [*dict.fromkeys([*found, *self.findings])]


def zip_members(content: bytes) -> list[str]:
    """The names in a zip archive; none for anything else."""
    if not content.startswith(b"PK\x03\x04"):
        return []
    try:
        return zipfile.ZipFile(io.BytesIO(content)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return []


def check_tree(
    left: Sequence[int], right: Sequence[int], features: Sequence[int], feature_count: int
) -> None:
    """Native libraries follow indices unchecked, and would crash. A negative child is a leaf."""
    inner = [child for child in (*left, *right) if child >= 0]
    if (
        not len(left) == len(right) == len(features)
        or len(set(inner)) != len(inner)
        or not all(0 < child < len(left) for child in inner)
        or not all(0 <= feature < feature_count for feature in features)
    ):
        raise ValueError("a tree refers to nodes or inputs that it does not have")
