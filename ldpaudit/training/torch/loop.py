"""The built-in training loop. It never sees the test set, and its last step gives the model.

The process-wide state that a run sets, and puts back.

A table's rows as batches for a module. They are stored in their own dtype.

Where to train, and which shortcuts to try there.

Cross-entropy, plain or with the forward correction, on whatever a classifier returns.

A training step replayed as a CUDA graph, which spares launching each kernel from Python.
"""

import math
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ldpaudit.data.arrays import Shape
from ldpaudit.errors import InputError, describe
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models.torch.programs import numpy_dtype, own_precision
from ldpaudit.schema.settings import Training

# ruff: noqa: NPY002
# A user's module or training function may draw from any of the global generators.


@contextmanager
def isolated(seed: int, device: torch.device, threads: int) -> Iterator[None]:
    """Seeded generators, gradients on, and fixed precision and threads, as sums depend on them."""
    python, numpy, earlier = random.getstate(), np.random.get_state(), torch.get_num_threads()
    on_gpu = device.type == "cuda"
    with (
        torch.random.fork_rng([device.index] if on_gpu else [], device_type="cuda"),
        torch.cuda.device(device.index if on_gpu else -1),
        torch.inference_mode(False),
        torch.enable_grad(),
        own_precision(),
    ):
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            torch.set_num_threads(threads)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_num_threads(earlier)


def host_generators() -> bytes:
    """Something that changes whenever a random number is drawn outside the GPU."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


_STORED = {np.dtype(name) for name in ("bool", "u1", "i1", "i2", "i4", "i8", "f4", "f8")}


@dataclass(frozen=True)
class Inputs:
    cells: torch.Tensor
    """Never written to: it may be the table's own memory."""
    device: torch.device
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """A copy, rounded as the inputs of the model handed in are."""
        batch = self.cells.index_select(0, rows.to(self.cells.device))
        through = torch.promote_types(self.dtype, torch.float32)
        return batch.to(self.device).to(through).to(self.dtype)


def as_inputs(
    frame: pd.DataFrame, shape: Shape, device: torch.device, dtype: torch.dtype
) -> Inputs:
    kinds = set(frame.dtypes)
    try:
        as_stored = len(kinds) == 1 and kinds <= _STORED
        floats = numpy_dtype(dtype)
        cells = frame.to_numpy() if as_stored else frame.to_numpy(floats, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The training rows are not all numbers ({describe(error)}). A torch module takes "
            "numeric inputs."
        ) from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas hands out read-only arrays.
        tensor = torch.from_numpy(np.ascontiguousarray(cells)).reshape(len(cells), *shape)
    if device.type == "cuda" and tensor.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
        with suppress(torch.cuda.OutOfMemoryError):
            tensor = tensor.to(device)
    return Inputs(tensor, device, dtype)


_EXACT_IN_BFLOAT16 = 256


@dataclass(frozen=True)
class Speed:
    mixed_precision: bool = False
    channels_last: bool = False
    fused: bool = False
    graph: bool = False


PLAIN = Speed()


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    number = name.partition(":")[2]
    if int(number or 0) >= count:
        raise InputError(f'device: torch finds {count} GPU(s), so {name!r} is absent. Use "auto".')
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def _bears_bfloat16(inputs: Inputs) -> bool:
    """Its 8 bits suit pixels. In a table they would make one year of 2013 to 2019."""
    is_image = inputs.cells.ndim == 4
    return is_image and max(abs(float(end)) for end in inputs.cells.aminmax()) <= _EXACT_IN_BFLOAT16


def speeds(device: torch.device, inputs: Inputs) -> list[Speed]:
    """Fastest first. A run that fails at one starts again at the next."""
    if device.type != "cuda":
        return [PLAIN]
    # bfloat16 has the range of float32, so the tiny gradients at small ε need no scaling.
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    mixed = has_bfloat16 and inputs.dtype == torch.float32 and _bears_bfloat16(inputs)
    return [
        Speed(mixed, channels_last=True, fused=True, graph=True),
        Speed(mixed, channels_last=True, fused=True),
        Speed(mixed),
        *([PLAIN] if mixed else []),
    ]


def class_scores(outputs: Any) -> torch.Tensor:
    """A column per class, in at least single precision, from one logit too."""
    if isinstance(outputs, tuple):  # Auxiliary heads follow the main one.
        outputs = outputs[0]
    if not isinstance(outputs, torch.Tensor):
        raise TypeError(f"the module returned a {type(outputs).__name__}, not a tensor of scores")
    scores = outputs.reshape(len(outputs), -1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.cat([torch.zeros_like(scores), scores], dim=1) if scores.shape[1] == 1 else scores


class Loss:
    """The mean of -log (Pᵀp)[y] (Carey, Bhaila and Wu, equation 2). With no noise, P = I."""

    def __init__(self, noise: RandomizedResponse | None, *, probabilities: bool = False) -> None:
        self._noise, self._probabilities = noise, probabilities
        self.used = False

    def __call__(self, outputs: Any, labels: torch.Tensor) -> torch.Tensor:
        self.used = True
        scores = class_scores(outputs)
        if self._probabilities:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        log_p = scores.log_softmax(dim=1).gather(1, labels.reshape(-1, 1))
        if noise := self._noise:
            log_other = torch.full_like(log_p, math.log(noise.keep) - noise.epsilon)
            log_p = torch.logaddexp(log_p + math.log(noise.signal), log_other)
        return -log_p.mean()


Step = Callable[[torch.Tensor, torch.Tensor], None]

_WARM_UP = 3


class GraphedStep:
    """Each call is exactly one step. Batches of another size than `rows` are run as usual.

    Raises where the step cannot be recorded faithfully.
    """

    def __init__(self, step: Step, rows: int) -> None:
        self._step, self._rows, self._warmed = step, rows, 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        if len(inputs) != self._rows:
            self._step(inputs, labels)
        elif self._warmed < _WARM_UP:
            self._warm_up(inputs, labels)
        else:
            if self._graph is None:
                self._inputs, self._labels = inputs.clone(), labels.clone()
                self._graph = torch.cuda.CUDAGraph()
                # Where a capture fails, `graph` alone leaves its stream as the current one.
                with (
                    torch.cuda.stream(self._stream),
                    torch.cuda.graph(self._graph, stream=self._stream),
                ):
                    self._step(self._inputs, self._labels)
            self._inputs.copy_(inputs)
            self._labels.copy_(labels)
            self._graph.replay()

    def _warm_up(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self._warmed += 1
        before, mode = host_generators(), torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        try:
            if self._warmed == _WARM_UP:
                # A step that waits for a value fails here, more cleanly than inside a capture.
                torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(self._stream):
                self._step(inputs, labels)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        if host_generators() != before:
            raise RuntimeError("a graph would repeat the random numbers drawn on the CPU")


LEAST_STEPS = 1000


def batch_sizes(rows: int, size: int) -> list[int]:
    """One epoch's batches. A last row joins the batch before it, as batch norm needs two."""
    full, rest = divmod(rows, size)
    if rest == 1 and full:
        return [size] * (full - 1) + [size + 1]
    return [size] * full + [rest] * bool(rest)


def _optimiser(module: nn.Module, options: Training, speed: Speed) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    fused = speed.fused or None
    if options.optimiser == "sgd":
        return torch.optim.SGD(parameters, options.learning_rate or 0.01, 0.9, fused=fused)
    kind = torch.optim.AdamW if options.optimiser == "adamw" else torch.optim.Adam
    return kind(parameters, options.learning_rate or 0.001, fused=fused, capturable=speed.graph)


def train(
    module: nn.Module,
    inputs: Inputs,
    rows: torch.Tensor,
    labels: torch.Tensor,
    loss: Loss,
    options: Training,
    speed: Speed,
) -> None:
    """`labels[i]` belongs to the input `rows[i]`."""
    channels_last = speed.channels_last and inputs.cells.ndim == 4
    if channels_last:
        module.to(memory_format=torch.channels_last)
    optimiser, device = _optimiser(module, options, speed), inputs.device

    def plain_step(batch: torch.Tensor, targets: torch.Tensor) -> None:
        optimiser.zero_grad(set_to_none=True)
        with torch.autocast(
            device.type, torch.bfloat16, enabled=speed.mixed_precision, cache_enabled=False
        ):
            outputs = module(batch)
        loss(outputs, targets).backward()
        optimiser.step()

    sizes = batch_sizes(len(rows), options.batch_size)
    step: Step = GraphedStep(plain_step, sizes[0]) if speed.graph else plain_step
    for _ in range(options.epochs or math.ceil(LEAST_STEPS / len(sizes))):
        order = torch.randperm(len(rows)).to(device)
        for part, targets in zip(rows[order].split(sizes), labels[order].split(sizes), strict=True):
            batch = inputs.take(part)
            if channels_last:
                batch = batch.contiguous(memory_format=torch.channels_last)
            step(batch, targets)
