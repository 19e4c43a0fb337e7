"""A function from a DataFrame to labels."""

from typing import Any

import pandas as pd

from ldpaudit.models.base import Model


class FunctionModel(Model):
    @staticmethod
    def accepts(model: Any) -> bool:
        return callable(model)

    @property
    def description(self) -> str:
        return f"function {getattr(self.original, '__name__', type(self.original).__name__)}"

    def fingerprint(self) -> None:
        """A function is pickled by name, which says nothing of what it does."""

    def _predict(self, frame: pd.DataFrame) -> Any:
        return self.original(frame)
