"""Audit a classifier's utility and group accuracy under local differential privacy (LDP).

Attach a model to its test data with `Auditor`, and call `Auditor.run` to get a `Result` with a
verdict and a report. `Gate` holds the limits that decide the verdict. `Auditor.design` finds a
`Plan`, which is a mechanism made for the model. The names in `__all__` are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ldpaudit.errors import AuditError, InputError, VerdictError
from ldpaudit.version import __version__

if TYPE_CHECKING:
    from ldpaudit.audit.auditor import Auditor
    from ldpaudit.audit.result import Result, load
    from ldpaudit.clients.black_box import verify
    from ldpaudit.comparison.comparing import Comparison, compare
    from ldpaudit.comparison.monitoring import monitor
    from ldpaudit.domains import Categorical, Numeric
    from ldpaudit.gate.limits import Gate
    from ldpaudit.integrations.randomiser import Randomiser
    from ldpaudit.integrations.scorer import make_scorer
    from ldpaudit.mechanisms import Mechanism
    from ldpaudit.models.files import load_model
    from ldpaudit.plans.plan import Plan, load_plan
    from ldpaudit.schema.estimate import Estimate
    from ldpaudit.schema.settings import Design, Inference, Training

__all__ = [
    "AuditError",
    "Auditor",
    "Categorical",
    "Comparison",
    "Design",
    "Estimate",
    "Gate",
    "Inference",
    "InputError",
    "Mechanism",
    "Numeric",
    "Plan",
    "Randomiser",
    "Result",
    "Training",
    "VerdictError",
    "__version__",
    "compare",
    "load",
    "load_model",
    "load_plan",
    "make_scorer",
    "monitor",
    "verify",
]

# Loaded on first use, so that the command line starts without the numerical libraries.
_HOMES = {
    "audit.auditor": ("Auditor",),
    "audit.result": ("Result", "load"),
    "clients.black_box": ("verify",),
    "comparison.comparing": ("Comparison", "compare"),
    "comparison.monitoring": ("monitor",),
    "domains": ("Categorical", "Numeric"),
    "gate.limits": ("Gate",),
    "integrations.randomiser": ("Randomiser",),
    "integrations.scorer": ("make_scorer",),
    "mechanisms": ("Mechanism",),
    "models.files": ("load_model",),
    "plans.plan": ("Plan", "load_plan"),
    "schema.estimate": ("Estimate",),
    "schema.settings": ("Design", "Inference", "Training"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
