"""Single training runs. A deployed model is one run, and a mean over runs can hide it."""

from collections.abc import Iterator, Sequence

from ldpaudit.binomial import lower_limit, upper_limit
from ldpaudit.estimate import Estimate
from ldpaudit.options import Gate
from ldpaudit.schema import Finding, Grouping, TrainingCandidate
from ldpaudit.verdict.scope import selects

CODES = ("runs_over_limit", "collapsed_runs")
# 0.8 - 0.6 is a little over 0.2 in floats, and a run right at the limit is not over it.
_ROUNDING = 1e-12


def runs_over_limit(grouping: Grouping, limit: float, confidence: float) -> Estimate | None:
    """The share of single training runs whose disparity on the test rows exceeds the limit."""
    if not grouping.run_disparities:
        return None
    runs, risk = len(grouping.run_disparities), (1 - confidence) / 2
    over = sum(disparity > limit + _ROUNDING for disparity in grouping.run_disparities)
    return Estimate.between(
        over / runs, float(lower_limit(over, runs, risk)), float(upper_limit(over, runs, risk))
    )


def with_shares(candidate: TrainingCandidate, gate: Gate, confidence: float) -> TrainingCandidate:
    """The candidate with each grouping's share of runs over this gate's disparity limit."""
    groupings = {}
    for name, grouping in candidate.groupings.items():
        limit = gate.max_disparity
        share = None if limit is False else runs_over_limit(grouping, limit, confidence)
        groupings[name] = grouping.model_copy(update={"runs_over_limit": share})
    return candidate.model_copy(update={"groupings": groupings})


def about_runs(candidates: Sequence[TrainingCandidate], gate: Gate) -> Iterator[Finding]:
    for candidate in candidates:
        judged = selects(gate, "training", candidate.setting, candidate.epsilon)
        if candidate.collapsed_runs:
            yield Finding(
                code="collapsed_runs",
                severity="serious" if judged else "warning",
                message=f"For {candidate.name}, {candidate.collapsed_runs} of {candidate.runs} "
                "runs gave a model that predicts one class for everyone.",
            )
        for name, grouping in candidate.groupings.items():
            share, mean = grouping.runs_over_limit, grouping.disparity
            if share and share.value and mean and mean.value <= gate.max_disparity:
                yield Finding(
                    code="runs_over_limit",
                    severity="serious" if judged else "warning",
                    message=f"For {candidate.name}, the disparity by {name} is within its limit "
                    f"on average, but {round(share.value * candidate.runs)} of {candidate.runs} "
                    f"single runs exceed it, reaching {max(grouping.run_disparities or [0]):.3f}. "
                    "Set max_runs_over_limit to judge that.",
                )
