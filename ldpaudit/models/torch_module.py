"""A torch module that maps a float tensor to a score per class, or to one logit."""

import hashlib
import sys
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
        layers = [type(layer).__name__ for layer in self.original.children()]
        if scores.shape[1] == 1 and layers[-1:] == ["Sigmoid"] and scores.min() >= 0:
            raise InputError(
                "The torch module ends in a Sigmoid, but a single output is read as a logit, so "
                "every row would be class 1. Give the module without that last layer."
            )
        return list(range(max(2, scores.shape[1])))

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
        scores = torch.cat(parts).double().numpy()
        if np.isnan(scores).any():
            raise InputError("The torch module gave NaN scores. Fill in the missing inputs first.")
        return scores

    def _predict(self, frame: pd.DataFrame) -> Any:
        scores = self._scores(frame)
        return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)
