"""The share of single training runs whose disparity is over the gate's limit.

A deployed model is one run, and a mean over runs can hide a bad one. Unlike other metrics this
share depends on a limit, so it is worked out again whenever the gate changes.
"""

from ldpaudit.gate.limits import Gate
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.schema.candidates import Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Estimate


def runs_over_limit(grouping: Grouping, limit: float, confidence: float) -> Estimate | None:
    """Return the share of runs whose disparity exceeds `limit`, with a Clopper-Pearson interval."""
    if not grouping.run_disparities or limit is False:
        return None
    runs, alpha = len(grouping.run_disparities), (1 - confidence) / 2
    # 0.8 - 0.6 is a little over 0.2 in floats, and a run right at the limit is not over it.
    over = sum(disparity > limit + 1e-12 for disparity in grouping.run_disparities)
    if grouping.corrected:
        # All runs share the noise of the randomised responses, which the interval would ignore.
        return Estimate.approximate(over / runs)
    lower, upper = lower_limit(over, runs, alpha), upper_limit(over, runs, alpha)
    return Estimate.between(over / runs, float(lower), float(upper))


def with_runs_over_limit(
    candidate: TrainingCandidate, gate: Gate, confidence: float
) -> TrainingCandidate:
    """Return the candidate with each grouping's share of runs over this gate's disparity limit."""
    groupings = {}
    for name, grouping in candidate.groupings.items():
        share = runs_over_limit(grouping, gate.max_disparity, confidence)
        groupings[name] = grouping.model_copy(update={"runs_over_limit": share})
    return candidate.model_copy(update={"groupings": groupings})
