"""Model files, from Python.

Loading a model from a file or an MLflow folder.

A format is a module with `NAME`, `matches(content)` and `load(source)`. Content alone chooses it.
One that can run code calls `source.need_trust` first.
"""

import hashlib
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from sklearn.exceptions import InconsistentVersionWarning

from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.models import catboost as catboost_file
from ldpaudit.models import lightgbm as lightgbm_file
from ldpaudit.models import mlflow as mlflow_folder
from ldpaudit.models import mlflow as pyfunc
from ldpaudit.models import pickles as pickled
from ldpaudit.models import skops_file
from ldpaudit.models import xgboost as xgboost_file
from ldpaudit.models.adapters import adapt
from ldpaudit.models.base import Model, as_frame
from ldpaudit.models.onnx import adapter as onnx_file
from ldpaudit.models.onnx.adapter import SessionModel, origin_of
from ldpaudit.models.pickles import unpickled_versions
from ldpaudit.models.preprocessing import PreprocessedModel, joint_hash
from ldpaudit.models.sklearn.adapter import EstimatorModel
from ldpaudit.models.sklearn.recipe import with_recipe
from ldpaudit.models.source import Source, call, find, importable, is_name
from ldpaudit.models.torch import adapter as torch_file
from ldpaudit.numerics import Array

# Some torch files start like a pickle, so they come first.
_FORMATS = (torch_file, skops_file, lightgbm_file, xgboost_file, catboost_file, onnx_file, pickled)
_EXTRAS = ("torch", "xgboost", "catboost")
_FAILED_LOOKUPS = (
    re.compile(r"Can't get attribute '(?P<name>.+?)' on <module '(?P<module>.+?)'"),
    re.compile(r"module '(?P<module>.+?)' has no attribute '(?P<name>.+?)'"),
)
_SAME_VERSION = "Use the version of {} that the model was saved with, or save the model again."


@dataclass(frozen=True)
class ModelCode:
    """The user's functions, each as `module:function`, and the folder to import them from."""

    folder: Path
    factory: str | Callable[[], Any] | None = None
    recipe: str | None = None
    preprocess: str | None = None
    """It may also be the path of a saved transformer, from that folder."""


@dataclass(frozen=True)
class ModelFile:
    """A saved model, and whether the user trusts it to run code."""

    path: Path
    trusted: bool
    code: ModelCode | None = None
    in_python: bool = False

    def open(self) -> tuple[Model, str | None]:
        """The model, and the hash of the very bytes that it was loaded from."""
        code = self.code or ModelCode(self.path.parent)
        source = Source(
            self.path, self.trusted, code.folder, code.factory, in_python=self.in_python
        )
        named = {"factory": code.factory, "recipe": code.recipe}
        named["preprocess"] = code.preprocess if is_name(code.preprocess or "") else None
        for key, name in named.items():
            if isinstance(name, str):
                source.need_trust(f"comes with the {key} {name!r}, which is code to run")
        names = mlflow_folder.enter(source) if mlflow_folder.matches(self.path) else None
        loaded = _noticing_versions(_load, source)
        try:
            if source.class_names is not None:
                loaded = EstimatorModel(loaded, source.class_names)
            model = loaded if isinstance(loaded, Model) else adapt(loaded)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        if names and model.input_names(names) is None and model.input_count in (None, len(names)):
            model.signature = names
        model.code_folders = source.code_folders
        model = model.noting(source.all_findings())
        model_hash: str | None = source.digest.hexdigest()
        if code.preprocess is not None:
            model, own_hash = self._behind(code.preprocess, code.folder, model)
            model_hash = joint_hash(model_hash, own_hash)
        if code.recipe is not None:
            model = with_recipe(model, call(code.recipe, code.folder, "recipe"), code.recipe)
        return model, model_hash

    def _behind(self, name: str, folder: Path, model: Model) -> tuple[Model, str | None]:
        """The model behind a config's `preprocess`, and the hash of that."""
        if not is_name(name):
            path = folder / Path(name).expanduser()
            file = Source(path, self.trusted, folder, None, role="preprocess")
            transformer = open_transformer(file)
            whole = PreprocessedModel(transformer, model.noting(file.all_findings()))
            return whole, file.digest.hexdigest()
        module, found = find(name, folder, "preprocess")
        if inspect.isfunction(found) and not inspect.signature(found).parameters:
            found = call(name, folder, "preprocess")
        whole = PreprocessedModel(found, model.noting(unpickled_versions(found)))
        if hasattr(found, "transform"):
            return whole, whole.reader.fingerprint()
        if not (own := getattr(module, "__file__", None)):
            return whole, None
        return whole, hashlib.sha256(name.encode() + Path(own).read_bytes()).hexdigest()


def open_transformer(source: Source) -> Any:
    def load(source: Source) -> Any:
        for format_ in (skops_file, pickled):
            if format_.matches(source.content):
                return _load_as(format_, source)
        raise source.refusal("is not from skops, joblib or pickle. Save the transformer with one.")

    return _noticing_versions(load, source)


def open_session(session: Any) -> tuple[Model, str]:
    """The graph of an `onnxruntime.InferenceSession`, under the rules for an ONNX file."""
    origin = origin_of(session)
    path = origin if isinstance(origin, Path) else Path("of the InferenceSession")
    source = Source(path, False, path.parent, None, in_python=True)
    if isinstance(origin, bytes):
        source.content = origin
        source.digest.update(origin)
    if not onnx_file.matches(source.content):
        raise source.refusal("is not in the ONNX format. Give a model that is.")
    return SessionModel(_load_as(onnx_file, source), session), source.digest.hexdigest()


def _noticing_versions(load: Callable[[Source], Any], source: Source) -> Any:
    importlib.invalidate_caches()
    shown = dict(pickled.shown_warnings())
    with warnings.catch_warnings(record=True) as caught, importable(source.code_folders):
        warnings.simplefilter("always")
        loaded = load(source)
    pickled.shown_warnings().update(shown)  # A warning under other filters has cleared them.
    for warning in caught:
        if isinstance(warning.message, InconsistentVersionWarning):
            source.is_pickle = True
            source.saved_by("scikit-learn", warning.message.original_sklearn_version)
    return loaded


def _load(source: Source) -> Any:
    """The model as its library has it, or its adapter."""
    if source.path.is_dir() and (source.path / "MLmodel").is_file():
        return _load_as(pyfunc, source)
    content = source.content
    if not content.strip():
        raise InputError(f"The model file {source.path} is empty. Save or copy it again.")
    found = next((format_ for format_ in _FORMATS if format_.matches(content)), None)
    if found is None:
        raise InputError(
            f"The model file {source.path} cannot be loaded: {_what_it_is(content)}. Give a file "
            "from joblib.dump, pickle, skops, torch, ONNX, or the `save_model` of LightGBM, "
            "XGBoost or CatBoost, or an MLflow model folder."
        )
    if source.factory and found is not torch_file:
        raise source.refusal(f"is {found.NAME}, not torch weights. Leave `factory` out.")
    return _load_as(found, source)


def _load_as(found: ModuleType, source: Source) -> Any:
    try:
        return found.load(source)
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise source.refusal(f"is {found.NAME}, but {_why_not_loaded(error, source)}") from error


def _why_not_loaded(error: BaseException, source: Source) -> str:
    """A pickle holds only the names of its functions and classes, and looks them up again."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        if (top := error.name.partition(".")[0]) in _EXTRAS:
            source.library(top, top)
        if top != error.name:
            return f"needs the module {error.name}, which is absent. {_SAME_VERSION.format(top)}"
        return (
            f"needs the module {top}, which cannot be imported. Install it, or if it is your own, "
            f"put {top}.py in {source.folder.resolve()}."
        )
    lookups = (pattern.match(str(error)) for pattern in _FAILED_LOOKUPS)
    if isinstance(error, AttributeError) and (lookup := next(filter(None, lookups), None)):
        name, module = lookup["name"], lookup["module"]
        if module.endswith(("__main__", "__mp_main__")):
            return (
                f"needs {name!r} from `__main__`, the script or notebook that saved it. Move it "
                f"to a module in {source.folder.resolve()}, import it from there, and save the "
                "model again."
            )
        top = module.partition(".")[0]
        return f"needs {name!r}, which {module} does not have. {_SAME_VERSION.format(top)}"
    if "on a CUDA device" in str(error):
        return "holds tensors on a GPU that is not here. Call the module's `cpu()`, and save it."
    for finding in source.all_findings():
        if (versions := finding.fields).get("risky"):
            return (
                f"cannot be loaded with {versions['library']} {versions['installed']} "
                f"({describe(error)}). Install version {versions['saved']}, which saved it."
            )
    return (
        f"cannot be loaded ({describe(error)}). If it is cut short or damaged, save or copy it "
        "again; else install the versions of the libraries that it was made with."
    )


def _what_it_is(content: bytes) -> str:
    signs = {
        b"version https://git-lfs": "it is a Git LFS pointer, so run `git lfs pull`",
        b"PK": "it is a zip archive that is cut short or is not itself a model",
        b"\x1f\x8b": "it is compressed, and is cut short or holds no pickle",
        b"\x89HDF": "it is an HDF5 file, as from Keras, which can be exported to ONNX",
        b"binf": "it is in XGBoost's old binary format, so save it again as JSON",
    }
    known = (text for sign, text in signs.items() if content.startswith(sign))
    return next(known, "it is in no known model format")


class LoadedModel:
    """What `load_model` gives, and `Auditor` takes. `hash` is the SHA-256 of its files."""

    def __init__(self, adapter: Model, file_hash: str | None) -> None:
        self.adapter, self.hash = adapter, file_hash

    def predict(self, X: Any) -> Array:
        """One label per row of a table or an array."""
        frame, layout = as_frame(self.adapter, X, "X")
        adapter = self.adapter.taking(layout) if layout else self.adapter
        return adapter.predict(frame, "the rows given")

    def __repr__(self) -> str:
        return f"<LoadedModel: {self.adapter.description}>"


def load_model(
    path: str | os.PathLike[str],
    trust: bool = False,
    *,
    factory: Callable[[], Any] | str | None = None,
) -> LoadedModel:
    """Open any model file, or MLflow folder, that the command line takes.

    A format that can run code, such as a pickle, needs `trust=True`. `factory` returns the torch
    module for a file of weights.

    >>> import joblib
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from tempfile import TemporaryDirectory
    >>> tree = DecisionTreeClassifier().fit([[20], [80]], ["works", "retired"])
    >>> with TemporaryDirectory() as folder:
    ...     (file,) = joblib.dump(tree, f"{folder}/model.joblib")
    ...     model = load_model(file, trust=True)
    >>> model.predict([[70]]).tolist()
    ['retired']
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}. Give the path of a model file.")
    if not isinstance(trust, bool):  # The text "false" would else grant it.
        raise InputError(f"trust is {trust!r}. Give True or False.")
    file = Path(path).expanduser()
    return LoadedModel(*ModelFile(file, trust, ModelCode(file.parent, factory), True).open())
