"""Turning a model file, an MLflow folder or an object in memory into its adapter.

A file's content alone chooses its format, from `_FORMATS`. The format's loader returns the
library's object, and `adapt` wraps that. This module also applies the user's code that a config
names beside the file, and explains why a file could not be loaded.

Only the caller grants trust, never a config. The formats that need none (LightGBM's text, XGBoost's
JSON and UBJSON, CatBoost's `.cbm`, ONNX, and skops with known types) run no code from the file. But
native libraries still parse them, so they are checked first, and are not a sandbox.

A model's hash is that of the bytes that were loaded. It covers `preprocess` too, and for a config's
function, its module's file. A function given in Python has no hash, so no checkpoints are kept.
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
from typing import Any

from sklearn.exceptions import InconsistentVersionWarning

from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.models import catboost, lightgbm, mlflow, onnx, pickles, torch, user_code, xgboost
from ldpaudit.models.base import LABELLING_FUNCTION, FunctionModel, Model, as_frame, is_instance
from ldpaudit.models.pickles import PICKLE, SKOPS
from ldpaudit.models.preprocessing import PreprocessedModel, joint_hash
from ldpaudit.models.sklearn import EstimatorModel, with_recipe
from ldpaudit.models.source import Factory, Format, Source
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Array

# Some torch files start like a pickle, so torch comes first.
_FORMATS = (torch.FILE, SKOPS, lightgbm.FILE, xgboost.FILE, catboost.FILE, onnx.FILE, PICKLE)
_ADAPTERS: dict[tuple[str, str], Callable[[Any], Model]] = {
    ("torch", "nn.Module"): TorchModel,
    ("lightgbm", "Booster"): lightgbm.LightGBMBooster,
    ("xgboost", "Booster"): xgboost.XGBoostBooster,
    ("mlflow.pyfunc", "PyFuncModel"): mlflow.PyfuncModel,
}
_NOT_MODELS = {
    b"version https://git-lfs": "it is a Git LFS pointer, so run `git lfs pull`",
    b"PK": "it is a zip archive that is cut short or is not itself a model",
    b"\x1f\x8b": "it is compressed, and is cut short or holds no pickle",
    b"\x89HDF": "it is an HDF5 file, as from Keras, which can be exported to ONNX",
    b"binf": "it is in XGBoost's old binary format, so save it again as JSON",
    b"": "it is in no known model format",
}
"""What to say of a file that no format matches, by how it starts."""
_SAME_VERSION = "Use the version of {} that the model was saved with, or save the model again."

Opened = tuple[Model, str | None]
"""A model's adapter, and its hash if it has one."""


@dataclass(repr=False, eq=False)
class LoadedModel:
    """A model that `load_model` has opened. Give it to `Auditor` as the model."""

    adapter: Model
    hash: str | None
    """The SHA-256 of the model's files."""

    def predict(self, X: Any) -> Array:
        """Predict one label for each row of a table or an array."""
        frame, layout = as_frame(self.adapter, X, "X")
        return self.adapter.with_layout(layout).predict(frame, "the rows given")

    def __repr__(self) -> str:
        return f"<LoadedModel: {self.adapter.description}>"


def open_model(
    source: Any, *, preprocess: Any = None, recipe: Any = None, hashed: bool = True
) -> Opened:
    """Return the adapter for a model, and the model's hash if it has one.

    `source` is a `ModelFile`, or a model in any form that `Auditor` takes. `preprocess` and
    `recipe` are `Auditor`'s too. With `hashed=False`, a model in memory is not hashed, which saves
    time for a caller that stores nothing.
    """
    for key, value in (("preprocess", preprocess), ("recipe", recipe)):
        if isinstance(value, str) and (key == "recipe" or user_code.is_name(value)):
            raise InputError(f"{key} is {value!r}. In Python, import the function and give that.")
    model, model_hash = _open(source, hashed)
    if isinstance(preprocess, str | os.PathLike):
        path = Path(preprocess).expanduser()
        preprocess = Source(path, False, path.parent, role="preprocess", in_python=True)
    if preprocess is not None:
        model, model_hash = _with_preprocess(model, model_hash, preprocess)
    return model if recipe is None else with_recipe(model, recipe), model_hash


def _open(source: Any, hashed: bool) -> Opened:
    if isinstance(source, str | os.PathLike):
        source = load_model(source)
    if isinstance(source, LoadedModel):
        return source.adapter, source.hash
    if isinstance(source, ModelFile):
        return source.open()
    if is_instance(source, "onnxruntime", "InferenceSession"):
        return _open_session(source)
    model = adapt(source).with_findings(pickles.unpickled_versions(source))
    return model, model.fingerprint() if hashed else None


def load_model(
    path: str | os.PathLike[str], trust: bool = False, *, factory: Factory | None = None
) -> LoadedModel:
    """Open any model file, or MLflow folder, that the command line takes.

    The file's content decides its format, never its name. Prefer this to loading the file
    yourself: it hashes the file, and notes whether another version of a library saved it.

    Parameters
    ----------
    path : str or path-like
        A file from joblib, pickle, skops, LightGBM, XGBoost, CatBoost, torch or ONNX, or the
        folder of an MLflow model.
    trust : bool, default False
        Whether the file may run code. Pickles, joblib files, torch files and MLflow pyfunc models
        need this, as they need `--trust-model` on the command line.
    factory : callable or str, optional
        For a file of torch weights, a function without arguments that returns the module that
        they fit. A string is `module:function`, imported from the file's folder.

    Returns
    -------
    LoadedModel
        The model to give to `Auditor`. Its `predict` gives one label per row, and its `hash` is
        the SHA-256 of its files.

    Raises
    ------
    InputError
        If the file is missing, damaged or of no known format, or needs trust or a library that it
        does not have.

    Examples
    --------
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
    if not isinstance(trust, bool):  # Otherwise the string "false" would grant it.
        raise InputError(f"trust is {trust!r}. Give True or False.")
    file = Path(path).expanduser()
    return LoadedModel(*ModelFile(file, trust, ModelCode(file.parent, factory), True).open())


def adapt(model: Any) -> Model:
    """Wrap a model in memory in the adapter for its library."""
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Give a fitted instance of it.")
    for (library, class_name), adapter in _ADAPTERS.items():
        if is_instance(model, library, class_name):
            return adapter(model)
    if callable(getattr(model, "predict", None)):
        return EstimatorModel(catboost.as_classifier(model) if catboost.is_plain(model) else model)
    if callable(model):
        return FunctionModel(model)
    remedy = f"Give a fitted estimator, a torch module, {LABELLING_FUNCTION}, or a file's path."
    raise InputError(f"The model is a {type(model).__name__}, which cannot predict. {remedy}")


@dataclass(frozen=True)
class ModelCode:
    """The user's functions, each as `module:function`, and the folder to import them from."""

    folder: Path
    factory: Factory | None = None
    recipe: str | None = None
    preprocess: str | None = None
    """This one may also be the path of a saved transformer, relative to the folder."""


@dataclass(frozen=True)
class ModelFile:
    """A saved model, the code that goes with it, and whether the user trusts them to run."""

    path: Path
    trusted: bool
    code: ModelCode | None = None
    in_python: bool = False

    def open(self) -> Opened:
        """Load the model. Return its adapter, and a hash of the very bytes that were loaded."""
        code = self.code or ModelCode(self.path.parent)
        folder, preprocess = code.folder, code.preprocess
        source = Source(self.path, self.trusted, folder, code.factory, in_python=self.in_python)
        function = preprocess if preprocess and user_code.is_name(preprocess) else None
        named = {"factory": code.factory, "recipe": code.recipe, "preprocess": function}
        for key, name in named.items():
            if isinstance(name, str):
                source.need_trust(f"comes with the {key} {name!r}, which is code to run")
        model, model_hash = _open_file(source)
        if function:
            model, model_hash = _with_named_preprocess(model, model_hash, function, folder)
        elif preprocess is not None:
            path = folder / Path(preprocess).expanduser()
            file = Source(path, self.trusted, folder, role="preprocess")
            model, model_hash = _with_preprocess(model, model_hash, file)
        if code.recipe is not None:
            model = with_recipe(model, user_code.call(code.recipe, "recipe", folder), code.recipe)
        return model, model_hash


def _with_preprocess(model: Model, model_hash: str | None, preprocess: Any) -> Opened:
    """Put a transformer, a function or a transformer's `Source` in front of the model.

    Return the whole, and a hash that covers both parts.
    """
    if not isinstance(preprocess, Source):
        model = model.with_findings(pickles.unpickled_versions(preprocess))
        whole = PreprocessedModel(preprocess, model)
        return whole, joint_hash(model_hash, whole.reader.fingerprint())
    file = preprocess
    if not (formats := [format_ for format_ in (SKOPS, PICKLE) if format_.matches(file.content)]):
        raise file.refusal("is not from skops, joblib or pickle. Save the transformer with one.")
    whole = PreprocessedModel(_load(file, formats[0]), model.with_findings(file.all_findings()))
    return whole, joint_hash(model_hash, file.digest.hexdigest())


def _with_named_preprocess(model: Model, model_hash: str | None, name: str, folder: Path) -> Opened:
    """Like `_with_preprocess`, for a config's `module:function`.

    A function without parameters returns the transformer. A function of the table is the
    transformer, and the hash then covers its module's file.
    """
    module, preprocess = user_code.find(name, folder, "preprocess")
    if inspect.isfunction(preprocess) and not inspect.signature(preprocess).parameters:
        preprocess = user_code.call(name, "preprocess", folder)
    whole, whole_hash = _with_preprocess(model, model_hash, preprocess)
    if not hasattr(preprocess, "transform") and (file := getattr(module, "__file__", None)):
        code_hash = hashlib.sha256(name.encode() + Path(file).read_bytes()).hexdigest()
        whole_hash = joint_hash(model_hash, code_hash)
    return whole, whole_hash


def _open_session(session: Any) -> Opened:
    """Open the graph of an `onnxruntime.InferenceSession`, under the rules for an ONNX file.

    A session cannot be read or sent to a worker. But it keeps the bytes or the path that it was
    made from, in order to start again under another provider.
    """
    content, file = getattr(session, "_model_bytes", None), getattr(session, "_model_path", None)
    if not content and not file:
        raise InputError("The InferenceSession does not hold its graph. Give the ONNX file's path.")
    path = Path(file or "of the InferenceSession")
    source = Source(path, False, path.parent, in_python=True)
    if content:
        source.content = content
        source.digest.update(content)
    if not onnx.FILE.matches(source.content):
        raise source.refusal("is not in the ONNX format. Give a model that is.")
    model = _load(source, onnx.FILE)
    model.runtime.users_session = session
    return model, source.digest.hexdigest()


def _open_file(source: Source) -> Opened:
    """Load a model file or an MLflow folder, and give the adapter what loading found out."""
    path = source.path
    names = mlflow.enter(source) if path.is_dir() or path.name == "MLmodel" else None
    loaded = _load(source, _format_of(source))
    try:
        if source.class_names is not None:
            loaded = EstimatorModel(loaded, source.class_names)
        model = loaded if isinstance(loaded, Model) else adapt(loaded)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if names and model.input_names(names) is None and model.input_count in (None, len(names)):
        model.signature = names
    model.code_folders = source.code_folders
    return model.with_findings(source.all_findings()), source.digest.hexdigest()


def _format_of(source: Source) -> Format:
    """Choose the format by the file's content, or raise an error that says what the file is."""
    if source.path.is_dir() and (source.path / "MLmodel").is_file():
        return mlflow.PYFUNC
    if not source.content.strip():
        raise source.refusal("is empty. Save or copy it again.")
    for format_ in _FORMATS:
        if format_.matches(source.content):
            if source.factory and format_ is not torch.FILE:
                raise source.refusal(f"is {format_.name}, not torch weights. Leave `factory` out.")
            return format_
    why = next(why for start, why in _NOT_MODELS.items() if source.content.startswith(start))
    kinds = "joblib.dump, pickle, skops, torch, ONNX, or the `save_model` of a boosting library"
    raise source.refusal(f"cannot be loaded: {why}. Give a file from {kinds}, or an MLflow folder.")


def _load(source: Source, format_: Format) -> Any:
    """Run a format's loader, explain any failure, and note which scikit-learn saved the file."""
    importlib.invalidate_caches()
    shown = dict(pickles.shown_warnings())
    with warnings.catch_warnings(record=True) as caught, user_code.importable(source.code_folders):
        warnings.simplefilter("always")
        try:
            loaded = format_.load(source)
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            why = _why_not_loaded(error, source)
            raise source.refusal(f"is {format_.name}, but {why}") from error
    pickles.shown_warnings().update(shown)  # A warning under other filters has cleared the record.
    for warning in caught:
        if isinstance(warning.message, InconsistentVersionWarning):
            source.is_pickle = True
            source.saved_by("scikit-learn", warning.message.original_sklearn_version)
    return loaded


def _why_not_loaded(error: BaseException, source: Source) -> str:
    """Explain a loader's error and give the remedy, as the rest of a sentence about the file.

    A pickle holds only the names of its functions and classes, so the usual cause is that one of
    them cannot be found here.
    """
    folder = source.folder.resolve()
    if isinstance(error, ModuleNotFoundError) and error.name:
        if (top := error.name.partition(".")[0]) in ("torch", "xgboost", "catboost"):
            source.library(top, top)
        if top != error.name:
            return f"needs the module {error.name}, which is absent. {_SAME_VERSION.format(top)}"
        remedy = f"Install it, or if it is your own, put {top}.py in {folder}."
        return f"needs the module {top}, which cannot be imported. {remedy}"
    # A failed lookup is worded in two ways, which each quote the attribute and its module.
    quoted = dict(re.findall(r"(attribute|module) '(.+?)'", str(error)))
    is_lookup = len(quoted) == 2 and str(error).startswith(("Can't get attribute", "module "))
    if isinstance(error, AttributeError) and is_lookup:
        name, module = quoted["attribute"], quoted["module"]
        if module.endswith(("__main__", "__mp_main__")):
            remedy = f"Move it to a module in {folder}, import it from there, and save it again."
            return f"needs {name!r} from `__main__`, the script or notebook that saved it. {remedy}"
        top = module.partition(".")[0]
        return f"needs {name!r}, which {module} does not have. {_SAME_VERSION.format(top)}"
    if "on a CUDA device" in str(error):
        return "holds tensors on a GPU that is not here. Call the module's `cpu()`, and save it."
    for finding in source.all_findings():
        if (versions := finding.fields).get("risky"):
            library = f"{versions['library']} {versions['installed']}"
            remedy = f"Install version {versions['saved']}, which saved it."
            return f"cannot be loaded with {library} ({describe(error)}). {remedy}"
    remedy = "save or copy it again; else install the library versions that it was made with"
    return f"cannot be loaded ({describe(error)}). If it is cut short or damaged, {remedy}."
