"""Findings that follow from the candidates' numbers, about things that no check measures.

- `serious_harms` finds harm that no default limit would stop. It fails the audit unless accepted.
- `single_run_findings` finds bad training runs that the mean over runs hides, and
  `runs_over_limit` gives their share.
- `group_findings` notes small groups, and gaps that the model has before any privacy.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.pooling import is_pool
from ldpaudit.errors import listing
from ldpaudit.gate.limits import Gate
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.schema.candidates import Accuracy, Candidate, Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.text import counted

_NOTABLE_FALL = 0.1
_NOTABLE_GAP = 0.05
_FOUR_FIFTHS = 0.8
_ROUNDING = 1e-9


def _harm(code: str, meaning: str, template: str) -> FindingKind:
    """Declare a serious finding that words its worst candidate and counts the others."""

    def words(candidate: str, others: int, **facts: Any) -> str:
        rest = f" The same holds for {counted(others, 'more judged candidate')}." if others else ""
        return f"For {candidate}, {template.format(**facts)}{rest}"

    return FindingKind(code, meaning, "serious", words)


BELOW_MAJORITY = _harm(
    "below_majority",
    "Privacy takes accuracy below that of always answering the commonest class",
    "accuracy is {private:.3f} ({clean:.3f} without privacy). Always answering the commonest "
    "class gives {majority:.3f}.",
)
SELECTION_RATIO_FELL = _harm(
    "selection_ratio_fell",
    "A judged candidate surely lowers the selection ratio by over 0.1",
    "the ratio of selection rates by {grouping} falls from {clean:.3f} to {private:.3f}.",
)
HARMS = BELOW_MAJORITY, SELECTION_RATIO_FELL


def guards_majority(gate: Gate, accuracy: Accuracy) -> bool:
    """Return whether a fall below the majority class would block a pass."""
    return BELOW_MAJORITY.code not in gate.accept and accuracy.clean > (accuracy.majority or 0)


def _harms(candidate: Candidate) -> Iterator[tuple[FindingKind, float, dict[str, Any]]]:
    """List each harm that the candidate does, with its size and the fields of its finding."""
    clean, private = candidate.accuracy.clean, candidate.accuracy.private.value
    majority = candidate.accuracy.majority or 0
    if private + _ROUNDING < majority < clean - _ROUNDING:
        facts: dict[str, Any] = {"private": private, "clean": clean, "majority": majority}
        yield BELOW_MAJORITY, majority - private, facts
    for name, grouping in candidate.groupings.items():
        before, after = grouping.selection_ratio.clean, grouping.selection_ratio.private
        if before and after and (fall := (before.lower or 0) - (after.upper or 0)) > _NOTABLE_FALL:
            facts = {"grouping": name, "clean": before.value, "private": after.value}
            yield SELECTION_RATIO_FELL, fall, facts


def serious_harms(judged: Sequence[Candidate]) -> Iterator[Finding]:
    """Give one finding for each stage and harm. It words the worst case, and lists all cases."""
    for stage, kind in product(("inference", "training"), HARMS):
        cases = [(c, *harm) for c in judged if c.stage == stage for harm in _harms(c)]
        if cases := [case for case in cases if case[1] is kind]:
            worst, *_, facts = max(cases, key=lambda case: case[2])
            keys = dict.fromkeys(candidate.key for candidate, *_ in cases)
            yield kind(candidate=worst.name, others=len(keys) - 1, **facts).about(*keys)


COLLAPSED_RUNS = FindingKind(
    "collapsed_runs",
    "Runs gave a model that predicts one class",
    lambda judged, **_: "serious" if judged else "warning",
    "For {candidate}, {collapsed} of {runs} runs gave a model that always predicts one class.",
)
RUNS_OVER_LIMIT = FindingKind(
    "runs_over_limit",
    "Single runs exceed the disparity limit, though their mean does not",
    lambda judged, **_: "serious" if judged else "warning",
    "For {candidate}, the disparity by {grouping} is within its limit on average, but {over} of "
    "{runs} single runs exceed it, reaching {largest:.3f}. Set max_runs_over_limit to judge that.",
)


def single_run_findings(
    candidates: Sequence[Candidate], gate: Gate, binding: set[frozenset[str]]
) -> Iterator[Finding]:
    """Find bad single runs. `binding` holds the columns of each grouping that must pass."""
    for candidate in (c for c in candidates if isinstance(c, TrainingCandidate)):
        facts: dict[str, Any] = {"candidate": candidate.name, "runs": candidate.runs}
        judged = gate.judges(candidate)
        if collapsed := candidate.collapsed_runs:
            yield COLLAPSED_RUNS(**facts, judged=judged, collapsed=collapsed).about(candidate.key)
        for name, grouping in candidate.groupings.items():
            share, mean = grouping.runs_over_limit, grouping.disparity
            if share and share.value and mean and mean.value <= gate.max_disparity:
                # Where max_runs_over_limit is set, its check says how many such runs are too many.
                counts = frozenset(grouping.columns) in binding and not gate.max_runs_over_limit
                over, runs = round(share.value * candidate.runs), grouping.run_disparities or [0]
                found = facts | {"grouping": name, "over": over, "largest": max(runs)}
                yield RUNS_OVER_LIMIT(**found, judged=counts and judged).about(candidate.key)


def _about_small_groups(grouping: str, small: int, groups: int, pools: list[str], **_: bool) -> str:
    advisory = f"{small} of the {groups} groups of {grouping} are too small for a required check."
    pooled = f"By {grouping}, groups of under {FEW_PEOPLE} people are pooled in {listing(pools)}."
    return " ".join([advisory] * bool(small) + [pooled] * bool(pools))


_SMALL_GROUPS = FindingKind(
    "small_groups",
    "Groups are too small for a required check, or were [pooled](gate.md#advisory-groups)",
    lambda crossing, small, **_: "warning" if small and not crossing else "info",
    _about_small_groups,
)
_SWAMPED_GROUPS = FindingKind(
    "swamped_groups",
    "The noise of an already randomised column leaves groups with no figures",
    lambda crossing, **_: "info" if crossing else "warning",
    "The noise of the randomised responses swamps {swamped} of the {groups} groups of {grouping}, "
    "so no check of that grouping can pass.",
)
_ACCURACY_GAP = FindingKind(
    "clean_accuracy_gap",
    "Groups differ by 0.05 or more in accuracy before any privacy",
    "info",
    "By {grouping}, with no privacy at all, the accuracy of {model} is lower for {lowest} "
    "({low:.3f}) than for {highest} ({high:.3f}). The checks judge only what privacy changes.",
)
_SELECTION_GAP = FindingKind(
    "clean_selection_gap",
    "The selection ratio is under four fifths before any privacy",
    "warning",
    "By {grouping}, with no privacy at all, the lowest selection rate of {model} is {ratio:.3f} of "
    "the highest, which is under four fifths.",
)


def group_findings(candidates: Sequence[Candidate]) -> Iterator[Finding]:
    """Note the small, pooled and swamped groups, and the gaps between groups without noise."""
    # Clean values are the same for all candidates of a stage, and inference comes first.
    first = candidates[0]
    model = "the model" if first.stage == "inference" else "the retrained model"
    for name, grouping in first.groupings.items():
        if not (crossing := len(grouping.columns) > 1):
            yield from _before_privacy(grouping, {"grouping": name, "model": model})
        small = sum(group.small for group in grouping.groups)
        pools = [group.name for group in grouping.groups if is_pool(group.values)]
        facts = {"grouping": name, "crossing": crossing, "groups": len(grouping.groups)}
        if small or pools:
            yield _SMALL_GROUPS(**facts, small=small, pools=pools)
        if swamped := sum(group.swamped for group in grouping.groups):
            yield _SWAMPED_GROUPS(**facts, swamped=swamped)


def _before_privacy(grouping: Grouping, facts: dict[str, str]) -> Iterator[Finding]:
    """Note where groups already differ in accuracy or in selection rate with no noise at all."""
    accuracies = [(a, g.name) for g in grouping.groups if (a := g.accuracy_clean) is not None]
    if accuracies and max(accuracies)[0] - min(accuracies)[0] >= _NOTABLE_GAP:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        yield _ACCURACY_GAP(**facts, lowest=lowest, low=low, highest=highest, high=high)
    ratio = grouping.selection_ratio.clean
    if ratio and ratio.upper is not None and ratio.upper < _FOUR_FIFTHS:
        yield _SELECTION_GAP(**facts, ratio=ratio.value)


def runs_over_limit(grouping: Grouping, limit: float, confidence: float) -> Estimate | None:
    """Return the share of runs whose disparity exceeds `limit`, with a Clopper-Pearson interval.

    Unlike other metrics, it depends on a limit, so it is worked out again when the gate changes.
    """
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
