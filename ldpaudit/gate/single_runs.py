"""Single training runs. A deployed model is one run, and a mean over runs can hide it."""

from collections.abc import Iterator, Sequence

from ldpaudit.gate.limits import Gate
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.schema.candidates import Candidate, Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding, FindingKind, serious_if_judged

_COLLAPSED = FindingKind(
    "collapsed_runs",
    "Runs gave a model that predicts one class",
    serious_if_judged,
    "For {candidate}, {collapsed} of {runs} runs gave a model that predicts one class for "
    "everyone.",
)
_OVER_LIMIT = FindingKind(
    "runs_over_limit",
    "Single runs exceed the disparity limit, though their mean does not",
    serious_if_judged,
    "For {candidate}, the disparity by {grouping} is within its limit on average, but {over} of "
    "{runs} single runs exceed it, reaching {largest:.3f}. Set max_runs_over_limit to judge that.",
)
CODES = (_OVER_LIMIT.code, _COLLAPSED.code)
# 0.8 - 0.6 is a little over 0.2 in floats, and a run right at the limit is not over it.
_ROUNDING = 1e-12


def runs_over_limit(grouping: Grouping, limit: float, confidence: float) -> Estimate | None:
    """The share of single training runs whose disparity on the test rows exceeds the limit."""
    if not grouping.run_disparities:
        return None
    runs, alpha = len(grouping.run_disparities), (1 - confidence) / 2
    over = sum(disparity > limit + _ROUNDING for disparity in grouping.run_disparities)
    if (
        grouping.corrected
    ):  # All runs share the noise of the responses, which no limit here allows for.
        return Estimate.approximate(over / runs)
    return Estimate.between(
        over / runs, float(lower_limit(over, runs, alpha)), float(upper_limit(over, runs, alpha))
    )


def with_shares(candidate: TrainingCandidate, gate: Gate, confidence: float) -> TrainingCandidate:
    """The candidate with each grouping's share of runs over this gate's disparity limit."""
    groupings = {}
    for name, grouping in candidate.groupings.items():
        limit = gate.max_disparity
        share = None if limit is False else runs_over_limit(grouping, limit, confidence)
        groupings[name] = grouping.model_copy(update={"runs_over_limit": share})
    return candidate.model_copy(update={"groupings": groupings})


def single_run_findings(
    candidates: Sequence[Candidate], gate: Gate, required: set[frozenset[str]]
) -> Iterator[Finding]:
    """`required` holds the columns of each grouping that must pass."""
    for candidate in (c for c in candidates if isinstance(c, TrainingCandidate)):
        judged = gate.judges(candidate)
        facts = {"candidate": candidate.name, "runs": candidate.runs}
        if collapsed := candidate.collapsed_runs:
            yield _COLLAPSED(**facts, judged=judged, collapsed=collapsed).about(candidate.key)
        for name, grouping in candidate.groupings.items():
            share, mean = grouping.runs_over_limit, grouping.disparity
            if share and share.value and mean and mean.value <= gate.max_disparity:
                over, largest = (
                    round(share.value * candidate.runs),
                    max(grouping.run_disparities or [0]),
                )
                # Where max_runs_over_limit is set, its check says how many such runs are too many.
                counts = frozenset(grouping.columns) in required and not gate.max_runs_over_limit
                yield _OVER_LIMIT(
                    **facts, judged=judged and counts, grouping=name, over=over, largest=largest
                ).about(candidate.key)
