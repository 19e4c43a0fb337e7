"""MLflow model folders, and the adapter for MLflow's `python_function` (pyfunc) flavour.

If a folder has the flavour of a library that the audit knows, its `MLmodel` file is read only to
find the model's file, which then loads like any other. A folder with only the pyfunc flavour holds
the user's code, and needs the mlflow package to load and call it.

A signature orders the inputs of a model that has no names of its own. A folder with a `code` folder
needs trust, whatever its flavour. A pyfunc must return one label per row, and is always sampled.
"""

import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.errors import InputError, describe, listing
from ldpaudit.models.base import Model, as_array, cast_exactly, content_hash
from ldpaudit.models.source import Format, Source

# For each flavour, the key of its file, its library, and the key of that library's version.
_FLAVOURS = {
    "sklearn": ("pickled_model", "scikit-learn", "sklearn_version"),
    "lightgbm": ("data", "lightgbm", "lgb_version"),
    "xgboost": ("data", "xgboost", "xgb_version"),
    "catboost": ("data", "catboost", "catboost_version"),
    "onnx": ("data", "onnx", None),
    "pytorch": ("model_data", "torch", "pytorch_version"),
}
_PINNED = re.compile(r"^(scikit-learn|lightgbm|xgboost|catboost|torch)(?:-cpu)?==([\w.]+)", re.M)


def enter(source: Source) -> list[str]:
    """Move `source.path` from an MLflow folder to the model's file, or to a pyfunc's folder.

    Return the input names in the model's signature. Tensors have none.
    """
    folder = source.path if source.path.is_dir() else source.path.parent
    if not (folder / "MLmodel").is_file():
        remedy = "Give an MLflow model's folder, or the model's file."
        raise InputError(f"The model folder {folder} has no MLmodel file. {remedy}")
    source.path = folder / "MLmodel"
    yaml = source.library("yaml", "mlflow")
    content = source.read(source.path)
    try:
        document = yaml.safe_load(content)
        columns = json.loads((document.get("signature") or {}).get("inputs") or "[]")
        named = all(isinstance(c.get("name"), str) and c.get("type") != "tensor" for c in columns)
        source.path = _model_file(source, folder, document["flavors"])
    except InputError:
        raise
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise source.refusal(f"is damaged ({describe(error)}). Save or copy it again.") from error
    return [column["name"] for column in columns] if named else []


def _model_file(source: Source, folder: Path, flavours: dict[str, Any]) -> Path:
    """Choose a flavour and return its path. Note its code folder and the versions that saved it."""
    known = [*_FLAVOURS, "python_function"]
    if not (name := next((name for name in known if name in flavours), None)):
        raise source.refusal(f"has the flavours {listing(flavours)}. Use one of {listing(known)}.")
    # These two flavours may hold parts from other libraries.
    if name in ("sklearn", "python_function") and (folder / "requirements.txt").is_file():
        for library, version in _PINNED.findall((folder / "requirements.txt").read_text("utf-8")):
            source.saved_by(library, version)
    if name == "python_function":
        return folder
    flavour, general = flavours[name], flavours.get("python_function", {})
    if code := flavour.get("code") or general.get("code"):
        source.need_trust(f"comes with the folder {code!r}, which is code to run")
        source.code_folders.insert(0, source.within(folder, code).resolve())
    file_key, library, version_key = _FLAVOURS[name]
    source.saved_by(library, flavour.get(version_key))
    path = source.within(folder, flavour[file_key])
    if name == "pytorch" and path.is_dir():
        file = "model.pt2" if (path / "model.pt2").exists() else "model.pth"
        return source.within(folder, f"{flavour[file_key]}/{file}")
    return path


def _load_pyfunc(source: Source) -> "PyfuncModel":
    """Load a pyfunc folder. Every file in it counts toward the hash."""
    source.need_trust(f"is {PYFUNC.name}, and loading one runs its code")
    source.library("mlflow.pyfunc", "mlflow")
    source.is_pickle = True
    for file in sorted(source.path.rglob("*")):
        if file.is_file() and "__pycache__" not in file.relative_to(source.path).parts:
            source.read(file)
    return PyfuncModel(_FromFolder(source.path.resolve()))


PYFUNC = Format("an MLflow pyfunc model", _load_pyfunc)


class _FromFolder:
    """A pyfunc model that a worker loads from its folder, as its code may not be importable."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        loaded = importlib.import_module("mlflow.pyfunc").load_model(str(folder))
        self.predict, self.metadata = loaded.predict, loaded.metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return _FromFolder, (self._folder,)


class PyfuncModel(Model):
    """A pyfunc model: a black box that returns labels, and whose signature names its inputs."""

    needs_frame = True

    def __init__(self, original: Any) -> None:
        super().__init__(original, "MLflow pyfunc")
        schema = original.metadata.get_input_schema()
        self._specs = list(schema.inputs) if schema else []
        self._takes_tensor = bool(schema and schema.is_tensor_spec() and not self._specs[0].name)
        self.reads_by_position = self._takes_tensor

    def fingerprint(self) -> str:
        """Hash the metadata, which holds the identifier that MLflow gives each saved model."""
        return content_hash(self.original.metadata.to_yaml())

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        required = {str(spec.name): spec.required for spec in self._specs if spec.name is not None}
        return [name for name in required if required[name] or name in columns] or None

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Cast to the signature's types. MLflow turns no int64 into an int32 or a double."""
        if self._takes_tensor:
            (spec,) = self._specs
            cells = _as_type(as_array(frame), spec.type, "its input")
            return cells.reshape(len(frame), *spec.shape[1:])
        frame = frame.copy(deep=False)
        for spec in self._specs:
            if spec.name in frame and hasattr(spec.type, "to_numpy"):
                column = frame[spec.name]
                if isinstance(column.dtype, pd.CategoricalDtype):
                    frame[spec.name] = column = pd.Series(np.asarray(column), column.index)
                frame[spec.name] = _as_type(column, spec.type.to_numpy(), repr(spec.name))
        return super().inputs(frame)

    def _predict(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(self.inputs(frame))


def _as_type(cells: Any, dtype: np.dtype[Any], name: str) -> Any:
    """Cast between numeric types, never rounding to an integer. Leave the rest to MLflow."""
    are_numbers = cells.dtype.kind in "iuf" and dtype.kind in "iuf"
    if not are_numbers or (dtype.kind != "f" and pd.isna(cells).any()):
        return cells
    return cast_exactly(cells, dtype, name)
