"""A torch module that maps a float tensor to a score per class, or to one logit.

torch: an exported program, TorchScript, a whole module, or weights for a factory's module.
"""

import hashlib
import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.arrays import Shape
from ldpaudit.errors import InputError, describe
from ldpaudit.models import source as user_code
from ldpaudit.models.base import Model, is_instance
from ldpaudit.models.source import Source, importable, zip_members
from ldpaudit.models.structure import Member, Structure
from ldpaudit.numerics import Floats
from ldpaudit.schema.findings import FindingKind

NAME = "a torch file"

_OLD_FORMAT = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_PROGRAMS = ("models/model.json", "serialized_exported_program.json")
_ON_GPU = re.compile(rb'"type":\s*"cuda"')
_IN_TRAINING = FindingKind(
    "exported_in_training",
    "A `.pt2` had live dropout or batch statistics, which the audit turned off",
    "serious",
    "The torch program was exported in training mode. The audit turned off its dropout and batch "
    "statistics; the file, served as it is, predicts differently. Call the module's `eval()`, and"
    " export it again.",
)


def _kind(content: bytes) -> str | None:
    if content[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    names = zip_members(content)
    if any(name.endswith(_PROGRAMS) for name in names):
        return "exported"
    if any(name.endswith("/constants.pkl") for name in names):
        return "script"
    if any(name.endswith("/data.pkl") for name in names):
        return "pickle"
    return "pickle" if content.startswith(b"\x80") and _OLD_FORMAT in content[:32] else None


def matches(content: bytes) -> bool:
    return _kind(content) is not None


def load(source: Source) -> Any:
    kind, content = _kind(source.content), source.content
    if kind == "safetensors" and not source.factory:
        raise _needs_factory(source)
    source.need_trust(f"is {NAME}, and loading one runs any code in it")
    torch = source.library("torch", "torch")
    if kind == "safetensors":
        return _built(source, source.library("safetensors.torch", "torch").load(content))
    if kind == "pickle":
        source.is_pickle = True
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        if isinstance(saved, Mapping):
            return _built(source, saved)
    if source.factory:
        raise source.refusal("holds a whole model, not only weights. Leave `factory` out.")
    if kind == "pickle":
        return saved
    from ldpaudit.models.torch import programs as torch_programs

    if kind == "script":
        script = torch_programs.TorchScript(content)
        if script.traced_in_training():
            raise source.refusal(
                "was traced in training mode, with dropout or batch statistics fixed in it. Call "
                "the module's `eval()`, and trace it again."
            )
        return script
    archive = zipfile.ZipFile(io.BytesIO(content))
    program = next(name for name in archive.namelist() if name.endswith(_PROGRAMS))
    graph = archive.read(program)
    source.saved_by("torch", json.loads(graph).get("torch_version"))
    if _ON_GPU.search(graph) and not torch.cuda.is_available():
        raise source.refusal(
            "was exported on a GPU, and torch loads it only where there is one. Call the module's "
            "`cpu()`, and export it again."
        )
    exported = torch_programs.Exported(content)
    if exported.was_training:
        source.findings.append(_IN_TRAINING())
    return exported


def _needs_factory(source: Source) -> InputError:
    where = "to ldpaudit.load_model" if source.in_python else "under [model]"
    return source.refusal(
        f"holds only weights. Give the function that builds their module as `factory` {where}."
    )


def _built(source: Source, weights: Mapping[str, Any]) -> Any:
    import torch

    if not source.factory:
        raise _needs_factory(source)
    module = user_code.call(source.factory, source.folder, "factory")
    if not isinstance(module, torch.nn.Module):
        raise source.refusal(
            f"needs a torch module, but the factory gave a {type(module).__name__}. Correct it."
        )
    inner = [weights.get(key) for key in ("state_dict", "model_state_dict", "model")]
    if len(found := [part for part in inner if isinstance(part, Mapping)]) == 1:
        weights = found[0]
    try:
        module.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise source.refusal(
            f"does not fit the module from {user_code.name_of(source.factory)} "
            f"({describe(error)}). Name the factory that these weights were trained with."
        ) from error
    return module


_MOST_ROWS = 8192
# A network's activations grow with its input, and on a CPU they are fastest while in the cache.
_ELEMENTS_ON_CPU = 2**16
_ELEMENTS_ON_ACCELERATOR = 2**22
_PROBED_ELEMENTS = 2**20


class TorchModel(Model):
    needs_frame = True

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_instance(model, "torch", "nn.Module")

    @property
    def description(self) -> str:
        return f"torch module {type(self.original).__name__}"

    @property
    def reads_by_position(self) -> bool:
        return True

    @property
    def dtype(self) -> Any:
        """The torch dtype of its inputs."""
        floats = (p.dtype for p in self.original.parameters() if p.is_floating_point())
        return next(floats, sys.modules["torch"].float32)

    def row_shape(self, frame: pd.DataFrame) -> Shape:
        shapes = list(self.layout.shapes.values())
        return shapes[0] if len(shapes) == 1 else frame.shape[1:]

    def ends_in_softmax(self, frame: pd.DataFrame) -> bool:
        """Whether its scores are probabilities, which a loss must not take for logits."""
        scores = self._scores(frame.head(64))
        sums_to_one = np.allclose(scores.sum(axis=1), 1, atol=0.01)
        return bool(scores.shape[1] > 1 and scores.min() >= 0 and sums_to_one)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.original).encode())
        if is_instance(self.original, "ldpaudit.models.torch.programs", "_Saved"):
            digest.update(self.original.content)  # Its `repr` need not show its graph.
        for tensor in (*self.original.parameters(), *self.original.buffers()):
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        frame = frame.head(min(_MOST_ROWS, max(64, _PROBED_ELEMENTS // max(1, frame.shape[1]))))
        try:
            scores = self._scores(frame)
        except InputError:
            raise
        except Exception as error:
            if self.layout:
                raise InputError(
                    f"The torch module failed on {self._shapes()} ({describe(error)}). Give it "
                    "one array in the shape that it takes, with the channel axis if it has one."
                ) from error
            raise InputError(
                f"The torch module failed on the columns {list(frame.columns)} "
                f"({describe(error)}). Set `features` to its numeric inputs, in order, or give "
                "the `preprocess` that makes them."
            ) from error
        if scores.shape[1] == 1 and self._gives_probability(frame, scores):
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
        # The module need not take values so far from the data.
        script_error = sys.modules["torch"].jit.Error
        with suppress(ValueError, RuntimeError, IndexError, AssertionError, script_error):
            scores = self._scores(pd.DataFrame(np.vstack([100 * cells + 1, -100 * cells - 1])))
        return bool(scores.min() >= 0 and scores.max() <= 1)

    def structure(self, frame: pd.DataFrame) -> Structure:
        import torch

        from ldpaudit.models.torch.programs import Exported, read

        module, dtype, count = self.original, self.dtype, len(frame)
        if isinstance(module, Exported):
            module, dtype = module.inner, module.dtype
            count = min(max(count, self.original.fewest), self.original.most)
        cells = np.resize(
            frame.to_numpy(dtype=float, na_value=np.nan), (count, *self.row_shape(frame))
        )
        with self._evaluating(), importable(self.code_folders):
            network = read(module, torch.from_numpy(cells).to(self._device, dtype))
        return Structure((Member((), network),))

    @property
    def _device(self) -> Any:
        tensors = chain(self.original.parameters(), self.original.buffers())
        cpu = sys.modules["torch"].device("cpu")
        return next((t.device for t in tensors if t.is_floating_point()), cpu)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        from ldpaudit.models.torch.programs import own_precision

        modes = [(layer, layer.training) for layer in self.original.modules()]
        try:
            for layer, _ in modes:
                layer.training = False
            with sys.modules["torch"].no_grad(), own_precision():
                yield
        finally:
            for layer, mode in modes:
                layer.training = mode

    def _scores(self, frame: pd.DataFrame) -> Floats:
        import torch

        from ldpaudit.models.torch.programs import numpy_dtype

        module, device = self.original, self._device
        elements = _ELEMENTS_ON_CPU if device.type == "cpu" else _ELEMENTS_ON_ACCELERATOR
        size = min(_MOST_ROWS, max(1, elements // max(1, frame.shape[1])))
        shape, dtype = self.row_shape(frame), self.dtype
        plain = all(
            isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in set(frame.dtypes)
        )
        floats = numpy_dtype(dtype)
        cells = frame.to_numpy() if plain else frame.to_numpy(dtype=floats, na_value=np.nan)
        batches = (
            torch.from_numpy(np.array(cells[start : start + size], dtype=floats, order="C"))
            for start in range(0, len(cells), size)
        )
        with self._evaluating():
            parts = [
                module(batch.reshape(len(batch), *shape).to(device, dtype))
                .reshape(len(batch), -1)
                .cpu()
                for batch in batches
            ]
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
