"""Accuracy and recall under privacy, with their intervals.

A loss or a gap stays put when a worse model lowers clean and private figures alike, so these are
compared whatever the gate judges.
"""

import math

from ldpaudit.binomial import lower_limit, upper_limit
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.groups import ClassRecall, Group, Grouping
from ldpaudit.schema.setup import Setup


def mean_of(value: float, rows: float, candidate: Candidate, setup: Setup) -> Estimate:
    """Limits for a mean score that has none stored. Scores of 0 and 1 vary most, by row or run."""
    if runs := getattr(candidate, "runs", None):
        rows = 1 / (1 / rows + 1 / runs)
    trials, alpha = max(1, math.floor(rows)), (1 - setup.confidence) / 2
    hits = min(max(value, 0), 1) * trials
    lower = lower_limit(math.floor(hits), trials, alpha)
    return Estimate.between(value, float(lower), float(upper_limit(math.ceil(hits), trials, alpha)))


def accuracy_of(group: Group, candidate: Candidate, setup: Setup) -> Estimate | None:
    if group.accuracy_private is None:
        return None
    if group.accuracy_private_limits:
        return Estimate.between(group.accuracy_private, *group.accuracy_private_limits)
    return mean_of(group.accuracy_private, group.rows, candidate, setup)


def recall_of(recall: ClassRecall, candidate: Candidate, setup: Setup) -> Estimate:
    if recall.private_limits:
        return Estimate.between(recall.private, *recall.private_limits)
    return mean_of(recall.private, recall.rows, candidate, setup)


def classes_of(
    group: Group, other: Group, grouping: Grouping, setup: Setup
) -> dict[str, ClassRecall]:
    """A group's classes of ten people or more, with those that an older result's rates imply.

    `other` is the same group in the other result.
    """
    is_counted = not (setup.weights or setup.person or grouping.corrected)
    classes = (_implied(group, other, setup) if is_counted else {}) | (group.classes or {})
    classes |= group.small_classes
    return {label: own for label, own in classes.items() if own.rows >= FEW_PEOPLE}


def _implied(group: Group, other: Group, setup: Setup) -> dict[str, ClassRecall]:
    clean, private, positive = group.recall_clean, group.recall_private, setup.positive
    if clean is None or private is None or positive is None:
        return {}
    share = _positive_share(group) if len(setup.classes) == 2 else None
    if share is None and (known := (other.classes or {}).get(positive)):
        share = known.rows / other.rows
    if share is None:
        return {}
    rows = round(share * group.rows)
    found = {positive: ClassRecall(rows=rows, clean=clean, private=private)}
    if len(setup.classes) == 2 and rows < group.rows:
        sides = {
            "clean": (group.accuracy_clean, clean),
            "private": (group.accuracy_private, private),
        }
        rest = {
            side: min(max(((accuracy or 0) - share * recall) / (1 - share), 0), 1)
            for side, (accuracy, recall) in sides.items()
        }
        (negative,) = set(setup.classes) - {positive}
        found[negative] = ClassRecall.model_validate({"rows": group.rows - rows, **rest})
    return found


def _positive_share(group: Group) -> float | None:
    """With two classes, accuracy = 1 - selection rate + share × (2 × recall - 1)."""
    for accuracy, selected, recall in (
        (group.accuracy_clean, group.selection_rate_clean, group.recall_clean),
        (group.accuracy_private, group.selection_rate_private, group.recall_private),
    ):
        if accuracy is None or selected is None or recall is None or abs(recall - 0.5) < 1e-6:
            continue
        share = (accuracy + selected - 1) / (2 * recall - 1)
        return share if 0 < round(share * group.rows) <= group.rows else None
    return None
