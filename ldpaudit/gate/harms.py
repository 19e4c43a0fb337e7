"""Harms that a candidate's figures show and that no default limit measures.

Each is a serious finding, and fails the audit unless the gate accepts it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ldpaudit.gate.limits import Gate
from ldpaudit.schema.candidates import Accuracy, Candidate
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
