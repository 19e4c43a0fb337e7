"""A torch module's layers, from the operators that it runs on a few rows.

Plain modules, TorchScript and exported programs all come down to the same operators. A branch on
the data shows as an operator too, and is not understood.

Keeping torch from computing in less than a module's own precision.

Saved torch programs as ordinary modules. They reach a worker as their file's bytes.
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

from ldpaudit.models import builders as layers
from ldpaudit.models.builders import Chain, NotByRow
from ldpaudit.models.structure import Network, Unreadable, call_user_model
from ldpaudit.numerics import Floats


@contextmanager
def own_precision() -> Iterator[None]:
    """No autocast and no TF32, whatever the process has set. TF32 rounds 2049 to 2048.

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
    """The floats through which a table's cells reach a module of this dtype."""
    return "float64" if dtype == torch.float64 else "float32"


_SWITCHES = {"train": False, "training": False, "dropout_p": 0.0}


class _Saved(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)


class TorchScript(_Saved):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has deprecated the format.
            self.inner = torch.jit.load(io.BytesIO(content), map_location="cpu")

    def traced_in_training(self) -> bool:
        """A trace has the mode as a constant, where a script reads it from the module."""
        graph = self.inner.inlined_graph
        for node in graph.nodes():
            if "dropout" in node.kind() or node.kind() == "aten::batch_norm":
                values = list(node.inputs())
                is_norm = node.kind() == "aten::batch_norm"
                if is_norm and values[3].type().kind() == "NoneType":
                    continue
                if values[5 if is_norm else 2].toIValue() and (is_norm or values[1].toIValue()):
                    return True
        return False

    def forward(self, rows: Any) -> Any:
        return self.inner(rows)


class Exported(_Saved):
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
        switched = [_switch_off_training(node) for node in self.inner.graph.nodes]
        self.was_training = any(switched)
        self.inner.recompile()

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        """What `to` and `cpu` call. They would leave the graph and its constants behind."""
        super()._apply(convert, recurse)
        device = convert(torch.empty(0, device=self._device)).device
        if device != self._device:
            earlier, self._device = self.inner, device
            self._unpack(move_to_device_pass(torch.export.load(io.BytesIO(self.content)), device))
            # The tensors stay the same objects, as they may be trained or frozen by now.
            for name, tensor in chain(
                earlier.named_parameters(remove_duplicate=False),
                earlier.named_buffers(remove_duplicate=False),
            ):
                owner, _, attribute = name.rpartition(".")
                setattr(self.inner.get_submodule(owner), attribute, tensor)
        return self

    def forward(self, rows: Any) -> Any:
        """A short batch is filled up with its own rows."""
        answers = []
        for batch in rows.to(self.dtype).split(self.most):
            filled = batch[torch.arange(max(len(batch), self.fewest)) % len(batch)]
            answers.append(self.inner(filled).reshape(len(filled), -1)[: len(batch)])
        return torch.cat(answers)


def _switch_off_training(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if "batch_norm" in str(node.target) and given.get("running_mean") is None:
        return False  # It has only the batch's statistics, in either mode.
    if given.get("p") == 0:
        return False
    live = [name for name in _SWITCHES if given.get(name)]
    for name in live:
        if name in node.kwargs:
            node.update_kwarg(name, _SWITCHES[name])
        else:
            node.update_arg(names.index(name), _SWITCHES[name])
    return bool(live)


_VIEWS = {"view", "_unsafe_view", "squeeze", "unsqueeze", "detach", "alias"}
_PICKS = {"slice", "select", "index", "index_select"}
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm"}
# Not a sigmoid, which rounds large scores to the same 1, and then the first class wins.
_KEEP_THE_ORDER = {"_softmax", "_log_softmax"}

Call = tuple[Any, dict[str, Any], Any]
"""An operator, its arguments by name, and its result."""


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the calls that depend on the rows, and with them every tensor that does."""

    def __init__(self, rows: Any) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._reached = {id(rows)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, schema = func(*args, **(kwargs or {})), func._schema.arguments
        if any(id(leaf) in self._reached for leaf in tree_leaves((args, kwargs))):
            given = {argument.name: argument.default_value for argument in schema}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            self.calls.append((func, given, result))
            self._reached.update(id(leaf) for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


def read(module: Callable[[Any], Any], rows: Any) -> Network:
    """The module must be in evaluation."""
    with _Recorder(rows) as recorder:
        scores = call_user_model(module, rows)
    return _Reader(rows).network(recorder.calls, scores)


class _Reader:
    def __init__(self, rows: Any) -> None:
        self._count, self._dtypes = len(rows), {rows.dtype}
        self._chain = Chain(rows[0].numel())
        self._tensors = {id(rows): self._chain.inputs}
        self._memory = {id(rows): rows.untyped_storage().data_ptr()}
        self._squashed: dict[int, str] = {}
        """Tensors that keep only the order of a row's scores, and the operator that made them."""

    def network(self, calls: list[Call], scores: Any) -> Network:
        for operator, given, result in calls:
            self._follow(operator, given, tree_leaves(result)[0])
        if id(scores) not in self._tensors:
            raise Unreadable("the torch module computes its scores outside torch")
        dtype = max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        return self._chain.network(self._tensors[id(scores)], str(dtype).removeprefix("torch."))

    def _follow(self, operator: Any, given: dict[str, Any], result: Any) -> None:
        name = operator.overloadpacket.__name__.removesuffix("_")
        first = next(iter(given.values()))
        squashed = [self._squashed[id(t)] for t in tree_leaves(given) if id(t) in self._squashed]
        if name in _VIEWS or name in ("clone", "_to_copy"):
            found = self._tensor(first, name)
        elif squashed:
            raise _unknown(squashed[0])
        elif name in _KEEP_THE_ORDER:
            if result.ndim != 2 or result.shape[1] == 1 or given.get("dim", 1) not in (1, -1):
                raise _unknown(name)
            found, squashed = self._tensor(first, name), [name]
        else:
            found = self._applied(name, operator, given)
        if not result.is_floating_point():
            raise _unknown(f"conversion to {result.dtype}")
        if result.shape[:1] != (self._count,) or result[0].numel() != found.shape[1]:
            raise NotByRow(name)
        memory = result.untyped_storage().data_ptr()
        if operator._schema.is_mutable:  # Other views of the same memory have changed too.
            self._tensors = {k: t for k, t in self._tensors.items() if self._memory[k] != memory}
        self._dtypes.add(result.dtype)
        self._tensors[id(result)], self._memory[id(result)] = found, memory
        self._squashed |= {id(result): own for own in squashed}

    def _tensor(self, value: Any, name: str) -> Floats:
        if id(value) not in self._tensors:
            raise NotByRow(name)
        return self._tensors[id(value)]

    def _constant(self, value: Any, name: str, default: float = 0.0) -> Any:
        if id(value) in self._memory:
            raise _unknown(f"{name} of two varying tensors")
        if torch.is_tensor(value):
            return value.detach().cpu().double().numpy()
        return default if value is None else value

    def _applied(self, name: str, operator: Any, given: dict[str, Any]) -> Floats:
        def tensor(key: str = "self") -> Floats:
            return self._tensor(given[key], name)

        def constant(key: str, default: float = 0.0) -> Any:
            return self._constant(given[key], name, default)

        match name:
            case "relu":
                return self._chain.activated(tensor(), 0.0)
            case "leaky_relu":
                return self._chain.activated(tensor(), constant("negative_slope"))
            case "_prelu_kernel":
                return self._chain.activated(tensor(), constant("weight"))
            case "mm" | "mv":
                return layers.times(tensor(), constant("mat2" if name == "mm" else "vec"))
            case "addmm":
                product = layers.times(tensor("mat1"), constant("mat2"))
                return layers.scaled(product, given["alpha"], given["beta"] * constant("self"))
            case "add" | "sub" | "rsub":
                factor = given["alpha"] * (1 if name == "add" else -1)
                sides = ("other", "self") if name == "rsub" else ("self", "other")
                return self._sum(given[sides[0]], given[sides[1]], factor)
            case "mul":
                varying, fixed = sorted(given, key=lambda key: id(given[key]) not in self._memory)
                return layers.scaled(tensor(varying), constant(fixed))
            case "div" if not given.get("rounding_mode"):
                return layers.scaled(tensor(), 1 / constant("other"))
            case "neg":
                return -tensor()
            case "cat" if given["dim"] in (1, 1 - given["tensors"][0].ndim):
                return layers.joined([self._tensor(part, name) for part in given["tensors"]])
            case _ if name in _BATCH_NORMS and not given.get("training"):
                epsilon = given["eps" if "eps" in given else "epsilon"]
                stored = constant("running_mean"), constant("running_var"), epsilon
                learnt = constant("weight", 1.0), constant("bias")
                return layers.normalised(tensor("input"), *stored, *learnt)
            case _ if name in _PICKS:
                return self._picked(name, operator, given)
        raise _unknown(name)

    def _sum(self, first: Any, second: Any, factor: float) -> Floats:
        if id(second) not in self._memory:
            shift = factor * self._constant(second, "sum")
            return layers.scaled(self._tensor(first, "sum"), shift=shift)
        term = factor * self._tensor(second, "sum")
        if id(first) not in self._memory:
            return layers.scaled(term, shift=self._constant(first, "sum"))
        return layers.added(self._tensor(first, "sum"), term)

    def _picked(self, name: str, operator: Any, given: dict[str, Any]) -> Floats:
        """Run on the elements' own numbers, the operator shows which it takes."""
        source, *others = given.values()
        tensor = self._tensor(source, name)
        numbers = torch.arange(source.numel(), device=source.device).reshape(source.shape)
        taken = np.atleast_1d(operator(numbers, *others).cpu().numpy())
        row, element = np.divmod(taken.reshape(len(taken), -1), tensor.shape[1])
        if (row != np.arange(len(row))[:, None]).any() or (element != element[0]).any():
            raise NotByRow(name)
        return tensor[:, element[0]]


def _unknown(name: str) -> Unreadable:
    return Unreadable(f"the network's {name.lstrip('_')} is not understood")
