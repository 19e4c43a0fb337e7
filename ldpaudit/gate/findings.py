"""What the figures show that no check does.

Harms that a candidate's figures show and that no default limit measures.

Each is a serious finding, and fails the audit unless the gate accepts it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.pooling import is_pool
from ldpaudit.errors import listing
from ldpaudit.gate.limits import Gate
from ldpaudit.schema.candidates import Accuracy, Candidate, Grouping
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.text import counted

_NOTABLE_FALL = 0.1
_ROUNDING = 1e-9

_Cases = Iterator[tuple[float, dict[str, Any]]]
"""How bad each case is, and its facts."""


def _kind(code: str, meaning: str, template: str) -> FindingKind:
    def words(candidate: str, others: int, **facts: Any) -> str:
        rest = f" The same holds for {counted(others, 'more judged candidate')}." if others else ""
        return f"For {candidate}, {template.format(**facts)}{rest}"

    return FindingKind(code, meaning, "serious", words)


BELOW_MAJORITY = _kind(
    "below_majority",
    "Privacy takes a judged candidate from above the accuracy of always answering the commonest "
    "class to below it",
    "accuracy is {private:.3f} ({clean:.3f} without privacy). Always answering the commonest "
    "class gives {majority:.3f}.",
)
SELECTION_RATIO_FELL = _kind(
    "selection_ratio_fell",
    "A judged candidate surely lowers the selection ratio by over 0.1",
    "the ratio of selection rates by {grouping} falls from {clean:.3f} to {private:.3f}.",
)


def guards_majority(gate: Gate, accuracy: Accuracy) -> bool:
    """Whether a fall below the majority class would block a pass, so a search must avoid it."""
    return BELOW_MAJORITY.code not in gate.accept and accuracy.clean > (accuracy.majority or 0)


def _below_majority(candidate: Candidate) -> _Cases:
    clean, private = candidate.accuracy.clean, candidate.accuracy.private.value
    majority = candidate.accuracy.majority or 0
    if private + _ROUNDING < majority < clean - _ROUNDING:
        yield majority - private, {"private": private, "clean": clean, "majority": majority}


def _selection_ratio_fell(candidate: Candidate) -> _Cases:
    for name, grouping in candidate.groupings.items():
        clean, private = grouping.selection_ratio.clean, grouping.selection_ratio.private
        if (
            clean
            and private
            and (fall := (clean.lower or 0) - (private.upper or 0)) > _NOTABLE_FALL
        ):
            yield fall, {"grouping": name, "clean": clean.value, "private": private.value}


_HARMS: dict[FindingKind, Callable[[Candidate], _Cases]] = {
    BELOW_MAJORITY: _below_majority,
    SELECTION_RATIO_FELL: _selection_ratio_fell,
}
CODES = [kind.code for kind in _HARMS]


def serious_harms(judged: Sequence[Candidate]) -> Iterator[Finding]:
    """One finding for each stage and harm, which words the worst case and lists all of them."""
    for _, of_stage in groupby(judged, lambda candidate: candidate.stage):
        candidates = list(of_stage)
        for kind, find in _HARMS.items():
            if cases := [(size, facts, c) for c in candidates for size, facts in find(c)]:
                _, facts, worst = max(cases, key=lambda case: case[0])
                keys = dict.fromkeys(candidate.key for *_, candidate in cases)
                yield kind(candidate=worst.name, others=len(keys) - 1, **facts).about(*keys)


_NOTABLE_GAP = 0.05
_FOUR_FIFTHS = 0.8


def _about_small_groups(grouping: str, small: int, groups: int, pools: list[str], **_: bool) -> str:
    advisory = (
        f"{small} of the {groups} groups of {grouping} have too few rows for a required check, "
        "so their checks are advisory."
    )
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
    "({low:.3f}) than for {highest} ({high:.3f}). The disparity checks judge what privacy changes, "
    "not this gap.",
)
_SELECTION_GAP = FindingKind(
    "clean_selection_gap",
    "The selection ratio is under four fifths before any privacy",
    "warning",
    "By {grouping}, with no privacy at all, the lowest selection rate of {model} is {ratio:.3f} of "
    "the highest, which is under four fifths.",
)


def group_findings(candidates: Sequence[Candidate]) -> Iterator[Finding]:
    # Clean figures are the same for all candidates of a stage, and inference comes first.
    first = candidates[0]
    model = "the model" if first.stage == "inference" else "the retrained model"
    for name, grouping in first.groupings.items():
        crossing = len(grouping.columns) > 1
        if not crossing:
            yield from _before_privacy(name, grouping, model)
        small, count = sum(group.small for group in grouping.groups), len(grouping.groups)
        pools = [group.name for group in grouping.groups if is_pool(group.values)]
        if small or pools:
            yield _SMALL_GROUPS(
                grouping=name, crossing=crossing, small=small, groups=count, pools=pools
            )
        if swamped := sum(group.swamped for group in grouping.groups):
            yield _SWAMPED_GROUPS(grouping=name, crossing=crossing, swamped=swamped, groups=count)


def _before_privacy(name: str, grouping: Grouping, model: str) -> Iterator[Finding]:
    accuracies = [
        (g.accuracy_clean, g.name) for g in grouping.groups if g.accuracy_clean is not None
    ]
    if accuracies and max(accuracies)[0] - min(accuracies)[0] >= _NOTABLE_GAP:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        yield _ACCURACY_GAP(
            grouping=name, model=model, lowest=lowest, low=low, highest=highest, high=high
        )
    ratio = grouping.selection_ratio.clean
    if ratio is not None and ratio.upper is not None and ratio.upper < _FOUR_FIFTHS:
        yield _SELECTION_GAP(grouping=name, model=model, ratio=ratio.value)
