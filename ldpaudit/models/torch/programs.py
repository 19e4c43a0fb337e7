"""Working with the operators that a torch module runs. This module imports torch.

It has three parts:

- `run` calls a module in evaluation mode, and `full_precision` keeps its operators from computing
  in less than the module's precision.
- `TorchScript` and `Exported` wrap saved programs as ordinary modules.
- `read` finds a module's layers by recording the operators that it runs on a few rows. Plain
  modules and saved programs all come down to the same operators. A branch on the data shows as an
  operator too, and makes the module unreadable.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ldpaudit.models.layers import Affine, NetworkBuilder, NotByRow, concatenate
from ldpaudit.models.structure import Network, Unreadable, call_user_model
from ldpaudit.numerics import Array


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off autocast and TF32 within the block, whatever the process has set.

    TF32 rounds 2049 to 2048, so it would change predictions.

    From torch 2.9 there are two sets of switches. Reading an older one, as `cudnn.flags` does,
    raises unless the two sets agree, so both are set.
    """
    backends, cudnn = torch.backends, torch.backends.cudnn
    switches = []
    if hasattr(backends, "fp32_precision"):
        mkldnn = backends.mkldnn
        switches += [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        switches += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        for kernels in switches:
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
        chosen = [kernels for kernels in switches if kernels.fp32_precision != "none"]
        # Where the caller has left the two sets at odds, the newer one decides.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for kernels in chosen:
            kernels.fp32_precision = "ieee"
        yield


def numpy_dtype(dtype: torch.dtype) -> str:
    """Name the numpy type through which a table's cells reach a module of this torch dtype."""
    return "float64" if dtype == torch.float64 else "float32"


def device_of(module: Any) -> Any:
    """Return the device that holds the module's weights."""
    tensors = chain(module.parameters(), module.buffers())
    return next((t.device for t in tensors if t.is_floating_point()), torch.device("cpu"))


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Put every layer in evaluation mode within the block, without gradients."""
    with ExitStack() as stack, torch.no_grad(), full_precision():
        for layer in module.modules():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
        yield


def run(module: Any, cells: Array, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> Any:
    """Run a module on batches of `size` rows of this shape. Return its output by row and score."""
    device, parts = device_of(module), []
    with _evaluating(module):
        for start in range(0, len(cells), size):
            batch = np.array(cells[start : start + size], dtype=numpy_dtype(dtype), order="C")
            rows = torch.from_numpy(batch).reshape(len(batch), *shape).to(device, dtype)
            parts.append(module(rows).reshape(len(batch), -1).cpu())
    return torch.cat(parts)


_SWITCHES = {"train": False, "training": False, "dropout_p": 0.0}
"""The arguments that put an operator in training mode, and the values that turn that off."""


class _Saved(torch.nn.Module):  # type: ignore[misc]
    """A saved program. It cannot be pickled, so it reaches a worker as its file's bytes."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)


class TorchScript(_Saved):
    """A file from `torch.jit.save`, either scripted or traced."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has deprecated the format.
            self.inner = torch.jit.load(io.BytesIO(content), map_location="cpu")

    def traced_in_training(self) -> bool:
        """Check for dropout or batch norm that is fixed in training mode.

        A trace has the mode as a constant, while a script reads it from the module.
        """
        graph = self.inner.inlined_graph  # Its nodes are valid only while it is held.
        for node in graph.nodes():
            kind, values = node.kind(), list(node.inputs())
            # Dropout takes (input, p, train). Batch norm's running mean is at 3, its mode at 5.
            if "dropout" in kind and values[2].toIValue() and values[1].toIValue():
                return True
            has_statistics = kind == "aten::batch_norm" and values[3].type().kind() != "NoneType"
            if has_statistics and values[5].toIValue():
                return True
        return False

    def forward(self, rows: Any) -> Any:
        return self.inner(rows)


class Exported(_Saved):
    """A `.pt2` file from `torch.export.save`, with any training mode turned off.

    The program takes batches of `fewest` to `most` rows. This module takes any number.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        program = torch.export.load(io.BytesIO(content))
        names = program.graph_signature.user_inputs
        if len(names) != 1:
            raise ValueError(f"it takes {len(names)} inputs, and the audit gives one tensor")
        example = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"]
        self.dtype, size = example.dtype, example.shape[0]
        if not self.dtype.is_floating_point:
            raise ValueError(f"it takes {self.dtype}, and the audit gives floats")
        if isinstance(size, int):
            self.fewest = self.most = size
        else:
            limits = program.range_constraints[size.node.expr]
            self.fewest, self.most = max(1, int(limits.lower)), int(min(limits.upper, 2**31))
        self._device = example.device
        self._unpack(program)

    def _unpack(self, program: Any) -> None:
        self.inner = program.module()
        self.was_training = sum(map(_switch_off_training, self.inner.graph.nodes)) > 0
        self.inner.recompile()

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Move the graph and its constants too, when `to` or `cpu` moves the module."""
        super()._apply(convert, recurse)
        device = convert(torch.empty(0, device=self._device)).device
        if device != self._device:
            earlier, self._device = self.inner, device
            self._unpack(move_to_device_pass(torch.export.load(io.BytesIO(self.content)), device))
            # The tensors stay the same objects, as they may be trained or frozen by now.
            parameters = earlier.named_parameters(remove_duplicate=False)
            for name, tensor in (*parameters, *earlier.named_buffers(remove_duplicate=False)):
                owner, _, attribute = name.rpartition(".")
                setattr(self.inner.get_submodule(owner), attribute, tensor)
        return self

    def forward(self, rows: Any) -> Any:
        """Run the program in batches, filling up a short one by repeating its rows."""
        answers = []
        for batch in rows.to(self.dtype).split(self.most):
            filled = batch[torch.arange(max(len(batch), self.fewest)) % len(batch)]
            answers.append(self.inner(filled).reshape(len(filled), -1)[: len(batch)])
        return torch.cat(answers)


def _switch_off_training(node: Any) -> bool:
    """Put one node of an exported graph in evaluation mode, and say whether it was in training."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    named = dict(zip(names, node.args, strict=False)) | node.kwargs
    lacks_statistics = "batch_norm" in str(node.target) and named.get("running_mean") is None
    if lacks_statistics or named.get("p") == 0:
        return False  # It does the same in either mode.
    live = [name for name in _SWITCHES if named.get(name)]
    for name in live:
        if name in node.kwargs:
            node.update_kwarg(name, _SWITCHES[name])
        else:
            node.update_arg(names.index(name), _SWITCHES[name])
    return bool(live)


_VIEWS = {"view", "_unsafe_view", "squeeze", "unsqueeze", "detach", "alias"}
_PICKS = {"slice", "select", "index", "index_select"}
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm"}


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records each operator that depends on the rows, with its arguments by name and its result.

    The record keeps those tensors alive, so that their ids stay unique.
    """

    def __init__(self, rows: Any) -> None:
        super().__init__()
        self.calls: list[tuple[Any, dict[str, Any], Any]] = []
        self._reached = {id(rows)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, since skipping dynamo would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, schema = func(*args, **(kwargs or {})), func._schema.arguments
        if any(id(leaf) in self._reached for leaf in tree_leaves((args, kwargs))):
            named = {argument.name: argument.default_value for argument in schema}
            named |= dict(zip(named, args, strict=False)) | (kwargs or {})
            self.calls.append((func, named, result))
            self._reached.update(id(leaf) for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


def read(module: Any, cells: Array, dtype: torch.dtype) -> Network:
    """Read the layers of a module that takes `dtype`, by running it on some sample rows."""
    function, count = module, len(cells)
    if isinstance(module, Exported):
        function, dtype = module.inner, module.dtype
        count = min(max(count, module.fewest), module.most)
    rows = torch.from_numpy(np.resize(cells, (count, *cells.shape[1:])))
    rows = rows.to(device_of(module), dtype)
    with _evaluating(module), _Recorder(rows) as recorder:
        scores = call_user_model(function, rows)
    replay = _Replay(rows)
    for operator, arguments, result in recorder.calls:
        replay.follow(operator, arguments, tree_leaves(result)[0])
    if id(scores) not in replay.tensors:
        raise Unreadable("the torch module computes its scores outside torch")
    dtype = max(replay.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return replay.builder.network(replay.tensors[id(scores)], str(dtype).removeprefix("torch."))


class _Replay:
    """Repeats recorded operators symbolically, to give each tensor its `Affine`."""

    def __init__(self, rows: Any) -> None:
        self._count, self.dtypes = len(rows), {rows.dtype}
        self.builder = NetworkBuilder(rows[0].numel())
        self.tensors = {id(rows): self.builder.inputs}
        self._memory = {id(rows): rows.untyped_storage().data_ptr()}
        """The address of every tensor that depends on the rows, even one overwritten since."""
        self._squashed: dict[int, str] = {}
        """Tensors that keep only the order of a row's scores, and the operator that made them."""

    def follow(self, operator: Any, arguments: dict[str, Any], result: Any) -> None:
        """Work out the result of one call, or raise `Unreadable`."""
        name = operator.overloadpacket.__name__.removesuffix("_")
        first = next(iter(arguments.values()))
        taken = map(id, tree_leaves(arguments))
        squashed = [self._squashed[key] for key in taken if key in self._squashed]
        if name in _VIEWS or name in ("clone", "_to_copy"):
            tensor = self._tensor(first, name)
        elif squashed:
            raise _unknown(squashed[0])
        elif _keeps_the_order(name, arguments, result):
            tensor, squashed = self._tensor(first, name), [name]
        else:
            tensor = self._applied(name, operator, arguments)
        if not result.is_floating_point():
            raise _unknown(f"conversion to {result.dtype}")
        if result.shape[:1] != (self._count,) or result[0].numel() != tensor.width:
            raise NotByRow(name)
        memory = result.untyped_storage().data_ptr()
        if operator._schema.is_mutable:  # Other views of the same memory have changed too.
            self.tensors = {k: t for k, t in self.tensors.items() if self._memory[k] != memory}
        self.dtypes.add(result.dtype)
        self.tensors[id(result)], self._memory[id(result)] = tensor, memory
        self._squashed |= {id(result): maker for maker in squashed}

    def _tensor(self, value: Any, name: str) -> Affine:
        if id(value) not in self.tensors:
            raise NotByRow(name)
        return self.tensors[id(value)]

    def _applied(self, name: str, operator: Any, arguments: dict[str, Any]) -> Affine:
        """Apply an operator that computes something. The names are those of torch's ATen."""

        def varies(key: str) -> bool:
            return id(arguments[key]) in self._memory

        def tensor(key: str = "self") -> Affine:
            return self._tensor(arguments[key], name)

        def constant(key: str, default: float = 0.0) -> Any:
            if varies(key):
                raise _unknown(f"{name} of two varying tensors")
            if torch.is_tensor(value := arguments[key]):
                return value.detach().cpu().double().numpy()
            return default if value is None else value

        match name:
            case "relu":
                return self.builder.activated(tensor(), 0.0)
            case "leaky_relu" | "_prelu_kernel":  # The second argument is the slope.
                return self.builder.activated(tensor(), constant(list(arguments)[1]))
            case "mm" | "mv":
                return tensor() @ constant("mat2" if name == "mm" else "vec")
            case "addmm":
                product = tensor("mat1") @ constant("mat2")
                return product * arguments["alpha"] + arguments["beta"] * constant("self")
            case "add" | "sub" | "rsub":
                factor = arguments["alpha"] * (1 if name == "add" else -1)
                first, second = ("other", "self") if name == "rsub" else ("self", "other")
                if not varies(second):
                    return tensor(first) + factor * constant(second)
                return tensor(second) * factor + (tensor if varies(first) else constant)(first)
            case "mul":
                varying, fixed = ("self", "other") if varies("self") else ("other", "self")
                return tensor(varying) * constant(fixed)
            case "div" if not arguments.get("rounding_mode"):
                return tensor() * (1 / constant("other"))
            case "neg":
                return tensor() * -1
            case "cat" if arguments["dim"] in (1, 1 - arguments["tensors"][0].ndim):
                return concatenate([self._tensor(part, name) for part in arguments["tensors"]])
            case _ if name in _BATCH_NORMS and not arguments.get("training"):
                epsilon = arguments["eps" if "eps" in arguments else "epsilon"]
                stored = constant("running_mean"), constant("running_var"), epsilon
                return tensor("input").normalised(*stored, constant("weight", 1)) + constant("bias")
            case _ if name in _PICKS:
                return self._picked(name, operator, arguments)
        raise _unknown(name)

    def _picked(self, name: str, operator: Any, arguments: dict[str, Any]) -> Affine:
        """Apply an indexing operator. Run on the elements' positions, it shows which it takes."""
        source, *others = arguments.values()
        tensor = self._tensor(source, name)
        positions = torch.arange(source.numel(), device=source.device).reshape(source.shape)
        taken = np.atleast_1d(operator(positions, *others).cpu().numpy())
        row, element = np.divmod(taken.reshape(len(taken), -1), tensor.width)
        if (row != np.arange(len(row))[:, None]).any() or (element != element[0]).any():
            raise NotByRow(name)
        return Affine(tensor.matrix[:, element[0]])


def _keeps_the_order(name: str, arguments: dict[str, Any], result: Any) -> bool:
    """Check for a softmax over each row's scores, or a sigmoid on its only score.

    A sigmoid on several scores rounds large ones to the same 1, and then the first class wins.
    """
    if name in ("_softmax", "_log_softmax"):
        return result.ndim == 2 and result.shape[1] > 1 and arguments["dim"] in (1, -1)
    return name == "sigmoid" and result[0].numel() == 1


def _unknown(name: str) -> Unreadable:
    return Unreadable(f"the network's {name.lstrip('_')} is not understood")
