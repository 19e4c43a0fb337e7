"""Importing the user's own modules. Callers make sure first that the user trusts them.

A model file on its way in: its bytes, the trust in it, and what was noticed.
"""

import hashlib
import importlib
import io
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, describe
from ldpaudit.numerics import Array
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


_imported: set[str] = set()


@contextmanager
def importable(folders: Sequence[Path], *, first: bool = False) -> Iterator[None]:
    """The folders are on the path within the block only; last, unless `first`, to hide no library.

    Workers cannot import what came from them, so those modules are sent along by value.
    """
    entries = [str(folder) for folder in folders if first or str(folder) not in sys.path]
    place = 0 if first else len(sys.path)
    sys.path[place:place], before = entries, set(sys.modules) if entries else set()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
            for name in sys.modules.keys() - before:
                if "." not in name and _lies_at(sys.modules[name], Path(entry, name)):
                    cloudpickle.register_pickle_by_value(sys.modules[name])


def _lies_at(module: ModuleType, place: Path) -> bool:
    is_file = getattr(module, "__file__", None) == f"{place}.py"
    return is_file or str(place) in getattr(module, "__path__", ())


def is_name(text: str) -> bool:
    """Whether it is written `module:function`."""
    module, _, function = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), function))


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def find(name: str, folder: Path, role: str) -> tuple[ModuleType, Any]:
    """The module of `module:function`, and the function."""
    if not is_name(name):
        raise InputError(
            f"The {role} is {name!r}. Write it as module:function, such as 'train:build' for the "
            f"function build in {folder / 'train.py'}."
        )
    module, _, function = name.partition(":")
    entry = str(folder.resolve())
    _make_way(module.partition(".")[0], entry, role)
    try:
        with importable([folder.resolve()], first=True):
            found = importlib.import_module(module)
            return found, getattr(found, function)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {role} {name!r} failed ({describe(error)}). It must be a function in a module "
            f"that is installed or lies in {entry}."
        ) from error


def result_of(function: Callable[[], Any], role: str, name: str | None = None) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {role} {name or name_of(function)!r} failed ({describe(error)}). It must be a "
            "function without arguments."
        ) from error


def call(function: str | Callable[[], Any], folder: Path, role: str) -> Any:
    """What a function, or the one named `module:function`, returns."""
    if not isinstance(function, str):
        return result_of(function, role)
    _, found = find(function, folder, role)
    with importable([folder.resolve()], first=True):
        return result_of(found, role, function)


def _make_way(top: str, folder: str, role: str) -> None:
    """Python would hand back a module of the same name that it already has."""
    own = PathFinder.find_spec(top, [folder])
    if own is None or own.origin is None:
        return
    if top in sys.modules and getattr(sys.modules[top], "__file__", None) != own.origin:
        if top not in _imported:
            raise InputError(
                f"The {role}'s module {top!r} has the name of one that is in use. Rename it."
            )
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    _imported.add(top)
