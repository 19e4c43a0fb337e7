"""Audit a classifier's utility and group accuracy under local differential privacy (LDP).

Attach a model to its test data with `Auditor`, and call `Auditor.run` to get a `Result` with a
verdict and a report. `Gate` holds the limits that decide the verdict. `Auditor.design` finds a
`Plan`, which is a mechanism made for the model. The names in `__all__` are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ldpaudit.errors import AuditError as AuditError
from ldpaudit.errors import InputError as InputError
from ldpaudit.errors import VerdictError as VerdictError
from ldpaudit.version import __version__ as __version__

if TYPE_CHECKING:  # `X as X` tells a type checker that the name is public.
    from ldpaudit.audit.auditor import Auditor as Auditor
    from ldpaudit.audit.result import Result as Result
    from ldpaudit.audit.result import load as load
    from ldpaudit.clients.black_box import verify as verify
    from ldpaudit.comparison.comparing import Comparison as Comparison
    from ldpaudit.comparison.comparing import compare as compare
    from ldpaudit.comparison.monitoring import monitor as monitor
    from ldpaudit.domains import Categorical as Categorical
    from ldpaudit.domains import Numeric as Numeric
    from ldpaudit.gate.limits import Gate as Gate
    from ldpaudit.integrations.randomiser import Randomiser as Randomiser
    from ldpaudit.integrations.scorer import make_scorer as make_scorer
    from ldpaudit.mechanisms import Mechanism as Mechanism
    from ldpaudit.models.files import load_model as load_model
    from ldpaudit.plans.plan import Plan as Plan
    from ldpaudit.plans.plan import load_plan as load_plan
    from ldpaudit.schema.estimate import Estimate as Estimate
    from ldpaudit.schema.settings import Design as Design
    from ldpaudit.schema.settings import Inference as Inference
    from ldpaudit.schema.settings import Training as Training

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

__all__ = ["AuditError", "InputError", "VerdictError", "__version__"]
__all__ += [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
