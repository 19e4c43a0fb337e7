"""What the audit needs from a model, whatever its library."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import AuditError, InputError, describe


class Model(ABC):
    """An adapter. It never changes the user's object."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @property
    def description(self) -> str:
        return type(self.original).__name__

    @property
    def input_count(self) -> int | None:
        return None

    def libraries(self) -> list[str]:
        """The top-level modules that the model comes from."""
        return [kind.__module__.partition(".")[0] for kind in type(self.original).__mro__]

    def fingerprint(self) -> str | None:
        """A SHA-256 of the model as it is in memory, where it can be serialised."""
        try:
            return hashlib.sha256(pickle.dumps(self.original)).hexdigest()
        except Exception:
            return None

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        """The model's inputs in order, spelled as in `columns`; None if it does not name them."""
        return None

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        """The categories that the model knows, by input."""
        return {}

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        """The labels that `predict` can give; None where only its answers can tell."""
        return None

    @abstractmethod
    def _predict(self, frame: pd.DataFrame) -> Any: ...

    def predict(self, frame: pd.DataFrame, doing: str) -> Array:
        """One label per row. `doing` tells the user, on a failure, which rows these were."""
        try:
            labels = np.asarray(self._predict(frame))
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The model failed to predict {doing} ({describe(error)}). Check that it takes "
                "these columns, and every value of the private columns' domains."
            ) from error
        if labels.shape not in ((len(frame),), (len(frame), 1)):
            raise InputError(
                f"The model gave an answer of shape {labels.shape} for {len(frame)} rows. It must "
                "give one label per row, not probabilities."
            )
        return labels.ravel()

    def why_not_retrainable(self) -> str | None:
        return f"{self.description} has no training recipe that can be repeated"

    def retrained(self, frame: pd.DataFrame, labels: Array, seed: int) -> "Model":
        """A fresh copy fitted on one thread, so that no result depends on the number of cores."""
        raise InputError(f"The model cannot be retrained: {self.why_not_retrainable()}.")
