"""Finds the gate's limit for a figure, so that it is drawn and rounded against that limit."""

from ldpaudit.schema import Audit

_GATE_KEYS = {
    "disparity": "max_disparity",
    "accuracy_ratio": "min_accuracy_ratio",
    "selection_ratio": "min_selection_ratio",
    "accuracy_loss": "max_accuracy_loss",
    "utility": "min_utility",
    "runs_over_limit": "max_runs_over_limit",
    "worst_utility": "min_worst_utility",
}


def limit_of(figure: str, audit: Audit) -> float | None:
    """None where the figure is shown only."""
    for check in (*audit.checks, *audit.unsettled):
        if check.figure == figure:
            return check.limit
    limit = audit.gate.get(_GATE_KEYS.get(figure, ""))
    # `false` turns a check off, and is an int to Python.
    return None if isinstance(limit, bool) or not isinstance(limit, int | float) else float(limit)
