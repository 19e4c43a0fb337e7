"""Keeping torch from computing in less than a module's own precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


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
