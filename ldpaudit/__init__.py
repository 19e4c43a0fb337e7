"""Audit a classifier's utility and group accuracy under local differential privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ldpaudit.errors import AuditError, InputError, VerdictError
from ldpaudit.version import __version__

if TYPE_CHECKING:
    from ldpaudit.auditor import Auditor
    from ldpaudit.estimate import Estimate
    from ldpaudit.mechanisms import Categorical, Mechanism, Numeric
    from ldpaudit.options import Gate, Inference, Training
    from ldpaudit.result import Result, load

__all__ = [
    "AuditError",
    "Auditor",
    "Categorical",
    "Estimate",
    "Gate",
    "Inference",
    "InputError",
    "Mechanism",
    "Numeric",
    "Result",
    "Training",
    "VerdictError",
    "__version__",
    "load",
]

# Loaded on first use, so that the command line starts without the numerical libraries.
_HOMES = {
    "auditor": ("Auditor",),
    "estimate": ("Estimate",),
    "mechanisms": ("Categorical", "Mechanism", "Numeric"),
    "options": ("Gate", "Inference", "Training"),
    "result": ("Result", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
