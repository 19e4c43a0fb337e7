"""MLflow's `python_function` flavour: the user's own code, which MLflow loads and calls.

A local MLflow model folder. Only the `python_function` flavour needs the mlflow package.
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
from ldpaudit.models.base import Model, as_array, content_hash, is_instance
from ldpaudit.models.source import Source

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


def matches(path: Path) -> bool:
    return path.is_dir() or path.name == "MLmodel"


def enter(source: Source) -> list[str] | None:
    """Point the source at the model's file, or a pyfunc's folder. Returns the signature's names."""
    folder = source.path if source.path.is_dir() else source.path.parent
    if not (folder / "MLmodel").is_file():
        raise InputError(
            f"The model folder {folder} has no MLmodel file. Give an MLflow model's folder, or "
            "the model's file."
        )
    source.path = folder / "MLmodel"
    yaml = source.library("yaml", "mlflow")
    content = source.read(source.path)
    try:
        document = yaml.safe_load(content)
        names = _input_names(document)
        source.path = _model_file(source, folder, document["flavors"])
    except InputError:
        raise
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise source.refusal(f"is damaged ({describe(error)}). Save or copy it again.") from error
    return names


def _model_file(source: Source, folder: Path, flavours: dict[str, Any]) -> Path:
    name = next((name for name in _FLAVOURS if name in flavours), None)
    if name is None and "python_function" in flavours:
        _note_requirements(source, folder)
        return folder
    if name is None:
        known = listing([*_FLAVOURS, "python_function"])
        raise source.refusal(f"has the flavours {listing(flavours)}. Save it as one of {known}.")
    flavour, general = flavours[name], flavours.get("python_function", {})
    if code := flavour.get("code") or general.get("code"):
        source.need_trust(f"comes with the folder {code!r}, which is code to run")
        source.code_folders.insert(0, source.within(folder, code).resolve())
    file_key, library, version_key = _FLAVOURS[name]
    source.saved_by(library, flavour.get(version_key))
    if name == "sklearn":  # Its steps may come from other libraries.
        _note_requirements(source, folder)
    path = source.within(folder, flavour[file_key])
    if name == "pytorch" and path.is_dir():
        file = "model.pt2" if (path / "model.pt2").exists() else "model.pth"
        return source.within(folder, f"{flavour[file_key]}/{file}")
    return path


def _note_requirements(source: Source, folder: Path) -> None:
    if (file := folder / "requirements.txt").is_file():
        for library, version in _PINNED.findall(file.read_text("utf-8")):
            source.saved_by(library, version)


def _input_names(document: dict[str, Any]) -> list[str] | None:
    columns = json.loads((document.get("signature") or {}).get("inputs") or "[]")
    named = all(isinstance(c.get("name"), str) and c.get("type") != "tensor" for c in columns)
    return [column["name"] for column in columns] if columns and named else None


NAME = "an MLflow pyfunc model"


def load(source: Source) -> "PyfuncModel":
    source.need_trust(f"is {NAME}, and loading one runs its code")
    source.library("mlflow.pyfunc", "mlflow")
    source.is_pickle = True
    for file in sorted(source.path.rglob("*")):
        if file.is_file() and "__pycache__" not in file.relative_to(source.path).parts:
            source.read(file)
    return PyfuncModel(_FromFolder(source.path.resolve()))


class _FromFolder:
    """A worker loads it from the folder again, since its code may have no importable name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        loaded = importlib.import_module("mlflow.pyfunc").load_model(str(folder))
        self.predict, self.metadata = loaded.predict, loaded.metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return _FromFolder, (self._folder,)


class PyfuncModel(Model):
    needs_frame = True

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        schema = original.metadata.get_input_schema()
        self._specs = list(schema.inputs) if schema else []
        self._takes_tensor = bool(schema and schema.is_tensor_spec() and not self._specs[0].name)

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_instance(model, "mlflow.pyfunc", "PyFuncModel")

    @property
    def description(self) -> str:
        return "MLflow pyfunc"

    @property
    def reads_by_position(self) -> bool:
        return self._takes_tensor

    def fingerprint(self) -> str:
        """MLflow gives each model that it saves an identifier, which its metadata holds."""
        return content_hash(self.original.metadata.to_yaml())

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        names = [str(spec.name) for spec in self._specs if spec.name is not None]
        required = {str(spec.name) for spec in self._specs if spec.required}
        return [name for name in names if name in required or name in columns] or None

    def inputs(self, frame: pd.DataFrame) -> Any:
        """In the signature's types: MLflow itself turns no int64 into an int32 or a double."""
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
    """Anything but a change from numbers to numbers is left to MLflow, to convert or to refuse."""
    if cells.dtype.kind not in "iuf" or dtype.kind not in "iuf":
        return cells
    if dtype.kind == "f":
        return cells.astype(dtype)
    if pd.isna(cells).any():
        return cells
    if ((whole := cells.astype(dtype)) != cells).any():
        raise InputError(
            f"The MLflow model's signature has {dtype} for {name}, which got other numbers. If the "
            "column is private, set `integer` for it, so that the noise gives whole numbers. "
            "Otherwise save the model with a signature that has `double` there."
        )
    return whole
