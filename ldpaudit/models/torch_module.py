"""A torch module that maps a float tensor to a score per class, or to one logit."""

import hashlib
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Floats
from ldpaudit.errors import InputError, describe
from ldpaudit.models.base import Model

_BATCH = 8192


class TorchModel(Model):
    @staticmethod
    def accepts(model: Any) -> bool:
        return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)

    @property
    def description(self) -> str:
        return f"torch module {type(self.original).__name__}"

    @property
    def reads_by_position(self) -> bool:
        return True

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.original).encode())
        for tensor in (*self.original.parameters(), *self.original.buffers()):
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        try:
            scores = self._scores(frame.head(_BATCH))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The torch module failed on the columns {list(frame.columns)} "
                f"({describe(error)}). Set `features` to its numeric inputs, in order."
            ) from error
        if scores.shape[1] == 1 and self._gives_probability(frame.head(_BATCH), scores):
            raise InputError(
                "The torch module's single output stays between 0 and 1, but is read as a logit, "
                "so every row would be class 1. Give the module without its last sigmoid."
            )
        return list(range(max(2, scores.shape[1])))

    def _gives_probability(self, frame: pd.DataFrame, scores: Floats) -> bool:
        """A logit may be within [0, 1] on a few rows, but hardly on rows far from them too."""
        if scores.min() < 0 or scores.max() > 1:
            return False
        cells = frame.head(64).to_numpy(dtype=float, na_value=np.nan)
        with suppress(Exception):  # The module need not take values so far from the data.
            scores = self._scores(pd.DataFrame(np.vstack([100 * cells + 1, -100 * cells - 1])))
        return bool(scores.min() >= 0 and scores.max() <= 1)

    def _scores(self, frame: pd.DataFrame) -> Floats:
        import torch

        module = self.original
        weight = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(0))
        inputs = torch.tensor(frame.to_numpy(dtype=np.float32, na_value=np.nan))
        modes = [(layer, layer.training) for layer in module.modules()]
        try:
            for layer, _ in modes:
                layer.training = False
            with torch.no_grad():
                parts = [
                    module(batch.to(weight.device, weight.dtype)).reshape(len(batch), -1).cpu()
                    for batch in inputs.split(_BATCH)
                ]
        finally:
            for layer, mode in modes:
                layer.training = mode
        if not parts[0].is_floating_point():
            raise InputError(
                "The torch module gives labels. Give one that returns a score per class or one "
                "logit, or a function from a DataFrame to labels."
            )
        scores = torch.cat(parts).double().numpy()
        if np.isnan(scores).any():
            raise InputError("The torch module gave NaN scores. Fill in the missing inputs first.")
        return scores

    def _predict(self, frame: pd.DataFrame) -> Any:
        scores = self._scores(frame)
        return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)
