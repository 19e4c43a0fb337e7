"""`Source`, a model file while it is being loaded, and `Format`, a way to load one.

A format's loader gets everything through the `Source`: the file's bytes, which are hashed as they
are read, permission to run code, and the library to load with. It reports back which library
versions saved the file. Another version may load a model without an error and then predict
differently, so a mismatch becomes a finding. It is serious where the library promises nothing: for
a pickle, a skops file or an MLflow pyfunc from another minor version, and for the library's own
format from a newer one.

The version is known for scikit-learn, XGBoost and CatBoost at any depth of a pickle, for the files
of XGBoost and CatBoost, for torch's `.pt2`, and for whatever MLflow recorded. Other torch files
record none. A newer LightGBM, skops or ONNX format than can be read is refused.
"""

import hashlib
import importlib
import io
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice

_VERSION = FindingKind(
    "model_version",
    "[Another version](models.md#library-versions) of the library saved the model. It is serious "
    "for a pickle from another minor version and for a file from a newer one, unless "
    "`expected_accuracy` confirms the reading",
    lambda risky, confirmed, **_: "serious" if risky and not confirmed else "warning",
    lambda library, saved, installed, confirmed, **_: (
        f"The model was saved by {library} {saved} and is audited with {installed}, which may "
        "predict differently. "
        + ("" if confirmed else f"Install {library} {saved}, or measure the accuracy with that. ")
        + accuracy_advice(confirmed)
    ),
)
_XGBOOST_VERSION = re.compile(rb"\x07version\[#L\x00{7}\x03[iU](.)[iU](.)[iU](.)", re.DOTALL)
_CATBOOST_VERSION = re.compile(rb"Branch: tags/v([\d.]+\d)")
_LIGHTGBM_FORMAT = re.compile(rb"tree\r?\nversion=v(\d+)")
_KNOWN_LIGHTGBM_FORMAT = 4

Factory = Callable[[], Any] | str
"""The function that builds the torch module for a file of weights, or its `module:function`."""


@dataclass
class Source:
    """A file that is being loaded, with the user's trust in it and what loading has noticed."""

    path: Path
    trusted: bool
    folder: Path
    """Where the user's modules lie."""
    factory: Factory | None = None
    role: str = "model"
    """What messages call the file: "model" or "preprocess"."""
    in_python: bool = False
    """Whether advice is worded for a Python caller, who has no flags and no config."""
    is_pickle: bool = False
    """Set by a loader if the file holds Python objects' attributes, as pickles and skops do."""
    class_names: Array | None = None
    """Set by a loader if the file names classes that the estimator knows only by position."""

    def __post_init__(self) -> None:
        self.code_folders = [self.folder.resolve()] if self.trusted else []
        self.findings: list[Finding] = []
        self._versions: set[tuple[str, str]] = set()
        self.digest = hashlib.sha256()
        """The hash of every file that was read, in order."""

    @cached_property
    def content(self) -> bytes:
        """The bytes of the file at `path`."""
        return self.read(self.path)

    def read(self, path: Path) -> bytes:
        """Read a file that is part of the model, and add it to the hash."""
        self.digest.update(content := read_file(path, self.role))
        return content

    def refusal(self, rest: str) -> InputError:
        """Make an error whose message names the file and goes on with `rest`."""
        return InputError(f"The {self.role} file {self.path} {rest}")

    def need_trust(self, why: str) -> None:
        """Raise unless the user trusts the file. Call this before running any of its code."""
        if self.trusted:
            return
        remedy = "add --trust-model"
        if self.in_python and self.role == "model":
            remedy = "open it with ldpaudit.load_model(path, trust=True)"
        elif self.in_python:
            remedy = "load it yourself, and give the transformer"
        raise self.refusal(f"{why}. If you trust its source, {remedy}.")

    def within(self, folder: Path, name: str) -> Path:
        """Return the path of a file that the model refers to, refusing one outside its folder."""
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise self.refusal(f"refers to {name!r}, outside its folder. Save it in one folder.")
        return folder / name

    def library(self, module: str, extra: str | None = None) -> ModuleType:
        """Import a module that the file needs. If it is absent, the error says what to install."""
        try:
            return importlib.import_module(module)
        except ImportError:
            remedy = f"Install the extra ldpaudit[{extra}]: in the clone, pip install '.[{extra}]'"
            remedy = remedy if extra else f"Run: pip install {module.partition('.')[0]}"
            raise self.refusal(f"needs {module}, which cannot be imported. {remedy}") from None

    def saved_by(self, library: str, version: object) -> None:
        """Record the version of a library that saved part of the file, if it is known."""
        if version:
            self._versions.add((library, str(version)))

    def note_boosters(self, content: bytes) -> None:
        """Record the versions of any boosted trees in these bytes, and refuse a newer LightGBM's.

        The libraries write their version into their serialised form, which a pickle holds
        unchanged, so a search finds it at any depth of a pipeline.
        """
        for numbers in _XGBOOST_VERSION.findall(content):
            self.saved_by("xgboost", ".".join(str(ord(number)) for number in numbers))
        for version in _CATBOOST_VERSION.findall(content):
            self.saved_by("catboost", version.decode())
        if any(int(n) > _KNOWN_LIGHTGBM_FORMAT for n in _LIGHTGBM_FORMAT.findall(content)):
            problem = f"is in a LightGBM format after v{_KNOWN_LIGHTGBM_FORMAT}, and may be misread"
            raise self.refusal(f"{problem}. Give a function that loads it and returns its labels.")

    def all_findings(self) -> list[Finding]:
        """List the findings on versions and the loader's others, once the file is loaded."""
        versions = version_findings(self._versions, pickled=self.is_pickle)
        return [*dict.fromkeys([*versions, *self.findings])]


class Format(NamedTuple):
    """A format of model file. `files.py` lists them."""

    name: str
    """What messages call such a file, with its article."""
    load: Callable[[Source], Any]
    """Returns the model as its library has it, or its adapter."""
    matches: Callable[[bytes], object] = lambda content: False
    """Is truthy for the content of a file in this format. A file's name never counts."""


def release(version: str) -> tuple[int, ...]:
    """Return the major and the minor number of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def version_findings(saved_by: set[tuple[str, str]], *, pickled: bool) -> list[Finding]:
    """Give a finding for each (library, version) pair that differs from what is installed.

    Libraries read their older files, but promise nothing for newer files or for pickles from
    another release. Those two cases are marked as risky.
    """
    findings = []
    for library, version in sorted(saved_by):
        try:
            module = importlib.import_module(library.replace("scikit-learn", "sklearn"))
        except ImportError:
            continue  # The loader's error names the extra.
        saved, installed = (str(text).partition("+")[0] for text in (version, module.__version__))
        if saved != installed:
            then, now = release(saved), release(installed)
            versions = {"library": library, "saved": saved, "installed": installed}
            risky = then != now if pickled else then > now
            findings.append(_VERSION(**versions, risky=risky, confirmed=False))
    return findings


def zip_members(content: bytes) -> list[str]:
    """List the names in a zip archive. Anything that is not a whole archive has none."""
    try:
        is_zip = content.startswith(b"PK\x03\x04")
        return zipfile.ZipFile(io.BytesIO(content)).namelist() if is_zip else []
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return []
