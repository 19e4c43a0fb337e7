"""The adapter for a torch module that maps a float tensor to a score per class, or to one logit.

The module runs in batches on the device that it is on, in evaluation mode and in its full
precision. Its mode is restored afterwards. Its output counts as probabilities if it comes from a
softmax or a single sigmoid, and only ranks if there is a sigmoid for each class. Any other output
is taken for logits or log-probabilities. It is converted to double precision before it is cut.
"""

import hashlib
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.tables import Shape
from ldpaudit.errors import InputError
from ldpaudit.models.base import LABELLING_FUNCTION, Model, are_probabilities, is_instance
from ldpaudit.models.structure import Member, Structure, dense, link_of, logistic
from ldpaudit.models.user_code import importable, running
from ldpaudit.numerics import Floats

_MOST_ROWS = 8192
# A network's activations grow with its input, and on a CPU they are fastest while in the cache.
_ELEMENTS_ON_CPU = 2**16
_ELEMENTS_ON_ACCELERATOR = 2**22
_PROBED_ELEMENTS = 2**20


class TorchModel(Model):
    """A torch module, whose classes are 0, 1 and so on. A single logit is cut at 0."""

    needs_frame = True

    def __init__(self, original: Any) -> None:
        super().__init__(original, f"torch module {type(original).__name__}")
        self.reads_by_position = True

    @property
    def dtype(self) -> Any:
        """The torch dtype of its inputs."""
        floats = (p.dtype for p in self.original.parameters() if p.is_floating_point())
        return next(floats, sys.modules["torch"].float32)

    def row_shape(self, frame: pd.DataFrame) -> Shape:
        """Return the shape of one row of its input: the array's, or else a flat one."""
        shapes = list(self.layout.shapes.values())
        return shapes[0] if len(shapes) == 1 else frame.shape[1:]

    def fingerprint(self) -> str:
        """Hash the layers as torch prints them, and every parameter and buffer."""
        digest = hashlib.sha256(repr(self.original).encode())
        if is_instance(self.original, "ldpaudit.models.torch.programs", "_Saved"):
            digest.update(self.original.content)  # Its `repr` need not show its graph.
        for tensor in (*self.original.parameters(), *self.original.buffers()):
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        """Count the classes by running the module on some rows.

        A lone probability is refused, unless a threshold is going to cut it.
        """
        frame = frame.head(min(_MOST_ROWS, max(64, _PROBED_ELEMENTS // max(1, frame.shape[1]))))
        inputs = f"the columns {list(frame.columns)}"
        advice = "Set `features` to its numeric inputs, in order, or give its `preprocess`."
        if self.layout:
            inputs = self._shapes()
            advice = "Give it one array in the shape that it takes, with any channel axis."
        with running(f"The torch module failed on {inputs}", advice):
            scores = self._scores(frame)
        is_logit_expected = scores.shape[1] == 1 and not self.awaits_threshold
        if is_logit_expected and self._gives_probability(frame, scores):
            problem = "The torch module's one output stays between 0 and 1, so it is not a logit."
            raise InputError(f"{problem} Give it without its last sigmoid, or set `threshold`.")
        return list(range(max(2, scores.shape[1])))

    def _gives_probability(self, frame: pd.DataFrame, scores: Floats) -> bool:
        """Guess whether each output is a probability, from their range.

        A logit may lie within [0, 1] on a few rows, but hardly on rows far from them too.
        """
        if scores.min() < 0 or scores.max() > 1:
            return False
        cells = frame.head(64).to_numpy(dtype=float, na_value=np.nan)
        # The module need not take values so far from the data.
        script_error = sys.modules["torch"].jit.Error
        with suppress(ValueError, RuntimeError, IndexError, AssertionError, script_error):
            scores = self._scores(pd.DataFrame(np.vstack([100 * cells + 1, -100 * cells - 1])))
        return bool(scores.min() >= 0 and scores.max() <= 1)

    def _are_logits(self, frame: pd.DataFrame, output: Floats) -> bool:
        """Take all but the outputs of a softmax or a sigmoid for logits, a log-softmax's too."""
        is_softmax = output.shape[1] > 1 and are_probabilities(output)
        return not (is_softmax or self._gives_probability(frame, output))

    def structure(self, frame: pd.DataFrame) -> Structure:
        """Read the layers from the operators that the module runs on the sample rows."""
        from ldpaudit.models.torch.programs import read

        cells = dense(frame).reshape(len(frame), *self.row_shape(frame))
        with importable(self.code_folders):
            member = Member((), read(self.original, cells, self.dtype))
        return Structure((member,), probability_links=(link_of(logistic),))

    def _scores(self, frame: pd.DataFrame) -> Floats:
        """Run the module in batches, and return its output by row and score."""
        from ldpaudit.models.torch.programs import device_of, numpy_dtype, run

        is_on_cpu = device_of(self.original).type == "cpu"
        elements = _ELEMENTS_ON_CPU if is_on_cpu else _ELEMENTS_ON_ACCELERATOR
        size = min(_MOST_ROWS, max(1, elements // max(1, frame.shape[1])))
        plain = all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(frame.dtypes))
        floats = numpy_dtype(self.dtype)
        cells = frame.to_numpy() if plain else frame.to_numpy(dtype=floats, na_value=np.nan)
        output = run(self.original, cells, self.row_shape(frame), self.dtype, size)
        if not output.is_floating_point():
            remedy = f"Give one that returns a score per class or a logit, or {LABELLING_FUNCTION}."
            raise InputError(f"The torch module gives labels. {remedy}")
        scores = output.double().numpy()
        if np.isnan(scores).any():
            raise InputError("The torch module gave NaN scores. Fill in the missing inputs first.")
        return scores
