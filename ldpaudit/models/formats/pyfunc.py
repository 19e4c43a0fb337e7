"""MLflow's `python_function` flavour: the user's own code, which MLflow loads and calls."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.errors import InputError
from ldpaudit.models.base import Model, as_array, content_hash, is_instance
from ldpaudit.models.source import Source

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
