"""The built-in training loop for torch modules, with its loss and its shortcuts for a GPU.

`train` runs shuffled mini-batches for a fixed number of epochs. It never sees the test set, and the
weights after its last step are the model.

On a GPU, a small step spends most of its time in launching kernels from Python. So the loop records
one step as a CUDA graph and replays it, with a fused optimiser and, for images, bfloat16 and the
channels-last layout. Not every module allows these. `speeds` lists the combinations to try, and the
trainer moves on to the next when one fails. A graph replays kernels and not Python, so a module
that changes its behaviour by counting its calls needs a `fit` function.

A module is otherwise trained and scored in the dtype of its parameters, whatever autocast and TF32
settings the calling process has.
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

from ldpaudit.data.tables import Shape
from ldpaudit.errors import InputError, describe
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models.torch.programs import full_precision, numpy_dtype
from ldpaudit.schema.settings import Training

# ruff: noqa: NPY002
# A user's module or training function may draw from any of the global generators.

LEAST_STEPS = 1000
"""Without `epochs`, the loop runs the fewest whole epochs that make this many steps."""
_WARM_UP = 3
"""The ordinary steps that are taken before one is recorded as a graph."""
_EXACT_IN_BFLOAT16 = 256
"""bfloat16 holds every whole number up to this one."""
_STORED = {np.dtype(name) for name in ("bool", "u1", "i1", "i2", "i4", "i8", "f4", "f8")}
"""The dtypes that torch can share with numpy, so that rows need no converted copy."""

Step = Callable[[torch.Tensor, torch.Tensor], None]
"""One step of the optimiser, on a batch of inputs and their labels."""


@contextmanager
def isolated(seed: int, device: torch.device, threads: int) -> Iterator[None]:
    """Make a block repeatable, and restore the process's state afterwards.

    This seeds the global generators and turns gradients on. It also fixes the precision and the
    number of threads, since floating-point sums depend on both.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    earlier_threads, on_gpu = torch.get_num_threads(), device.type == "cuda"
    with (
        torch.random.fork_rng([device.index] if on_gpu else [], device_type="cuda"),
        torch.cuda.device(device.index if on_gpu else -1),
        torch.inference_mode(False),
        torch.enable_grad(),
        full_precision(),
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
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_num_threads(earlier_threads)


def host_generators() -> bytes:
    """Return the state of the CPU's generators, which changes with every number drawn there."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@dataclass(frozen=True)
class Inputs:
    """A table's rows as a tensor, converted to the module's device and dtype a batch at a time."""

    cells: torch.Tensor
    """It may share its memory with the user's table, so it is never written to."""
    device: torch.device
    dtype: torch.dtype

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """Copy some rows as a batch, rounded in the same way as the audited model's inputs."""
        batch = self.cells.index_select(0, rows.to(self.cells.device))
        through = torch.promote_types(self.dtype, torch.float32)
        return batch.to(self.device).to(through).to(self.dtype)


def as_inputs(rows: pd.DataFrame, shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    """Wrap a frame's rows, and move them to the GPU if they take under half of its free memory."""
    dtypes, floats = set(rows.dtypes), numpy_dtype(dtype)
    as_stored = len(dtypes) == 1 and dtypes <= _STORED
    try:
        cells = rows.to_numpy() if as_stored else rows.to_numpy(floats, na_value=np.nan)
    except (TypeError, ValueError) as error:
        fault = f"The training rows are not all numbers ({describe(error)})"
        raise InputError(f"{fault}. A torch module takes numeric inputs.") from error
    with warnings.catch_warnings(action="ignore"):  # pandas hands out read-only arrays.
        tensor = torch.from_numpy(np.ascontiguousarray(cells)).reshape(len(cells), *shape)
    if device.type == "cuda" and tensor.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
        with suppress(torch.cuda.OutOfMemoryError):
            tensor = tensor.to(device)
    return Inputs(tensor, device, dtype)


@dataclass(frozen=True)
class Speed:
    """The shortcuts that the loop takes. `fused` is the optimiser, and `graph` a CUDA graph."""

    mixed_precision: bool = False
    channels_last: bool = False
    fused: bool = False
    graph: bool = False


PLAIN = Speed()


def choose_device(name: str) -> torch.device:
    """Resolve the `device` setting. "auto" is the current GPU if there is one, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    number = name.partition(":")[2]
    if int(number or 0) >= count:
        raise InputError(f'device: torch finds {count} GPU(s), so {name!r} is absent. Use "auto".')
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def _bears_bfloat16(inputs: Inputs) -> bool:
    """Say whether the inputs are images with small values, for which 8 significant bits will do.

    A table could lose too much: bfloat16 rounds all the years from 2013 to 2019 to 2016.
    """
    is_image = inputs.cells.ndim == 4
    return is_image and max(abs(float(end)) for end in inputs.cells.aminmax()) <= _EXACT_IN_BFLOAT16


def speeds(device: torch.device, inputs: Inputs) -> list[Speed]:
    """List the combinations of shortcuts to try on this device, the fastest first."""
    if device.type != "cuda":
        return [PLAIN]
    # bfloat16 has the range of float32, so the tiny gradients at small ε need no scaling.
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    mixed = has_bfloat16 and inputs.dtype == torch.float32 and _bears_bfloat16(inputs)
    fast = [Speed(mixed, channels_last=True, fused=True, graph=graph) for graph in (True, False)]
    return [*fast, Speed(mixed_precision=True), PLAIN] if mixed else [*fast, PLAIN]


def class_scores(outputs: Any, *, probabilities: bool = False) -> torch.Tensor:
    """Turn a module's output into one column per class, in at least single precision.

    A single logit becomes two columns, of which the first is 0. With `probabilities`, a single
    output is the second class's probability, and the first column is the rest.
    """
    if isinstance(outputs, tuple):  # Auxiliary heads follow the main one.
        outputs = outputs[0]
    if not isinstance(outputs, torch.Tensor):
        raise TypeError(f"the module returned a {type(outputs).__name__}, not a tensor of scores")
    scores = outputs.reshape(len(outputs), -1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if scores.shape[1] > 1:
        return scores
    return torch.cat([1 - scores if probabilities else torch.zeros_like(scores), scores], dim=1)


class Loss:
    """A batch's mean cross-entropy, with the forward correction if the labels have `noise`.

    That is the mean of -log (Pᵀp)[y], where p is the class probabilities and P the noise's
    distortion matrix (Carey, Bhaila and Wu, equation 2). `probabilities` says that the module ends
    in a softmax or a single sigmoid. `used` records whether the loss was ever called.
    """

    def __init__(self, noise: RandomizedResponse | None, *, probabilities: bool = False) -> None:
        self._noise, self._probabilities, self.used = noise, probabilities, False

    def __call__(self, outputs: Any, labels: torch.Tensor) -> torch.Tensor:
        self.used = True
        scores = class_scores(outputs, probabilities=self._probabilities)
        if self._probabilities:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        log_p = scores.log_softmax(dim=1).gather(1, labels.reshape(-1, 1))
        if noise := self._noise:
            log_other = torch.full_like(log_p, math.log(noise.keep) - noise.epsilon)
            log_p = torch.logaddexp(log_p + math.log(noise.signal), log_other)
        return -log_p.mean()


class GraphedStep:
    """Wraps a training step so that it is recorded once as a CUDA graph, and then replayed.

    Each call is exactly one step. The first few warm up on a side stream, as a capture requires.
    A graph has a fixed batch size, `rows`, so other batches take the ordinary step. A call raises
    `RuntimeError` if a replay would not do what the step does.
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
                side = self._stream
                with torch.cuda.stream(side), torch.cuda.graph(self._graph, stream=side):
                    self._step(self._inputs, self._labels)
            self._inputs.copy_(inputs)
            self._labels.copy_(labels)
            self._graph.replay()

    def _warm_up(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        """Take an ordinary step, and check that it needs nothing from the CPU."""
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


def batch_sizes(rows: int, size: int) -> list[int]:
    """Split an epoch into batches. A lone last row joins the one before, as batch norm needs 2."""
    full, rest = divmod(rows, size)
    if rest == 1 and full:
        return [size] * (full - 1) + [size + 1]
    return [size] * full + [rest] * bool(rest)


def _optimiser(module: nn.Module, options: Training, speed: Speed) -> torch.optim.Optimizer:
    """Build the optimiser that the settings name, over the parameters that are not frozen."""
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
    """Train the module in place on some `rows` of the inputs. `labels[i]` belongs to `rows[i]`."""
    channels_last = speed.channels_last and inputs.cells.ndim == 4
    if channels_last:
        module.to(memory_format=torch.channels_last)
    optimiser, device = _optimiser(module, options, speed), inputs.device

    def plain_step(batch: torch.Tensor, targets: torch.Tensor) -> None:
        optimiser.zero_grad(set_to_none=True)
        mixed = speed.mixed_precision
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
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
