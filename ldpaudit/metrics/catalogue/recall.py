"""Metrics of the errors within each true class, since accuracy can hide the loss of a rare class.

The gap in recall is equal opportunity. With the gap in false positive rates it is equalised odds
(Hardt, Price and Srebro 2016). The gap in precision is predictive parity. The share of training
runs over the disparity limit is declared here too, since a deployed model is one run and not their
mean. It depends on a limit, so the gate computes it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Constraint, DesignSample, Metric
from ldpaudit.metrics.tally import CORRECT, SELECTED, Classes
from ldpaudit.numerics import Bools
from ldpaudit.schema.candidates import Candidate, Grouping
from ldpaudit.schema.options import ShareOrAuto

_AUTO_LIMIT = 0.1
_FEWEST_TO_STEER = 100
"""A plan steered by a smaller class of a group fits those rows, and does worse on others."""


def _explain_overall(candidate: Candidate) -> str:
    """Name the class that loses the most recall, and the rarest class."""
    label, recall = max(candidate.classes.items(), key=lambda item: item[1].loss)
    rarest, fewest = min(candidate.classes.items(), key=lambda item: item[1].rows)
    note = f"The class {label} fares worst: its recall goes {recall.change}."
    if rare := candidate.rare_classes:
        return f"{note} The class {rare[0]} has under {FEW_PEOPLE} people, so it may fare worse."
    return f"{note} The rarest class, {rarest}, has {fewest.rows:,} people."


def _explain_groups(grouping: Grouping) -> str:
    """Name the class and group that lose the most recall."""
    group, label, recall = max(grouping.cells, key=lambda cell: cell[2].loss)
    return f"The class {label} fares worst in the group {group}: its recall goes {recall.change}."


def _explain_precision_gap(grouping: Grouping) -> str:
    """Name the groups behind the gap, and any that counts but has no precision to show."""
    note = gaps.explain_rate("precision", grouping)
    for group in grouping.groups:
        if group.counts_in_gap("precision") and group.precision_private is None:
            few = f"Under {FEW_PEOPLE} people of {group.name} are still selected"
            return f"{note} {few}, or are on one side of the label, so it could be any size."
    return note


def _steer_loss(sample: DesignSample, limit: float | Literal["auto"]) -> Iterator[Constraint]:
    """Limit the fall in recall of every class, overall and within each group.

    An advisory check is judged on its estimate, so it needs to be cleared by half a width only,
    which allows for the judging rows being other rows.
    """
    classes = sample.by_class(sample.everyone)
    cells = [c for groups in sample.groupings for group in groups for c in sample.by_class(group)]
    if limit == "auto":
        limit, widths = _AUTO_LIMIT, 0.5
        steering = [cell for cell in cells if cell.sum() >= _FEWEST_TO_STEER] + classes
        steering = [rows for rows in steering if sample.weights @ rows]
    else:
        widths, steering = 1, [*classes, *filter(sample.is_full_size, cells)]
    for rows in steering:
        recall = sample.accuracy(rows)
        yield sample.target(CORRECT, rows, recall - limit, recall, widths)


def _rate_gap(rate: str, classes: Classes, **fields: Any) -> Metric:
    """Declare the gap between groups in the selection rate among the rows of those `classes`.

    `rate` is the name under which a group stores that rate.
    """

    def steer(sample: DesignSample, limit: float, a: Bools, b: Bools) -> Iterator[Constraint]:
        rows = (sample.labels == sample.positive) == (classes == "positive")
        if sample.is_full_size(a & rows) and sample.is_full_size(b & rows):
            weights = sample.mean(a & rows) - sample.mean(b & rows)
            yield from sample.guard(SELECTED, weights, -limit, limit, 0.15)

    return Metric(
        score=SELECTED,
        by_groups=gaps.Gap(SELECTED, intervals.level, gaps.difference, classes),
        without_privacy=gaps.Gap(SELECTED, intervals.clean_level, gaps.difference, classes),
        by_class=True,
        needs_positive=True,
        pair_constraints=steer,
        explain_grouping=partial(gaps.explain_rate, rate),
        **fields,
    )


RECALL_LOSS = Metric(
    name="recall_loss",
    words="largest loss of recall",
    detail="of any class",
    definition='The largest fall in a class\'s recall, overall or in a group, where "auto" is '
    "advisory at 0.1.",
    overall=partial(gaps.worst_class, CORRECT, intervals.fall, highest=True),
    by_groups=gaps.HighestCell(CORRECT, intervals.fall),
    by_class=True,
    key="max_recall_loss",
    default="auto",
    auto_limit=_AUTO_LIMIT,
    limit_type=ShareOrAuto,
    is_target=True,
    constraints=_steer_loss,
    explain_grouping=_explain_groups,
    explain_candidate=_explain_overall,
    if_undefined="No group has enough rows of any one class. Add test rows.",
)

RECALL_GAP = _rate_gap(
    "recall",
    "positive",
    name="recall_gap",
    words="gap in recall",
    definition="The highest group's private recall minus the lowest (equal opportunity).",
    key="max_recall_gap",
    steering_order=1,
    if_undefined="Under two groups have enough rows of the positive class. Add test rows.",
)

FALSE_POSITIVE_GAP = _rate_gap(
    "false_positive_rate",
    "negative",
    name="false_positive_gap",
    words="gap in false positive rates",
    definition="The highest group's private false positive rate minus the lowest.",
    key="max_false_positive_gap",
    steering_order=2,
    if_undefined="Under two groups have enough rows outside the positive class. Add test rows.",
)

PRECISION_GAP = Metric(
    name="precision_gap",
    words="gap in precision",
    definition="The highest group's private precision minus the lowest (predictive parity).",
    score=SELECTED,
    by_groups=gaps.PrecisionGap(),
    without_privacy=gaps.PrecisionGap(clean=True),
    needs_positive=True,
    key="max_precision_gap",
    pair_constraints=gaps.steer_precision,
    steering_order=3,
    explain_grouping=_explain_precision_gap,
    if_undefined="Under two groups have enough people who are selected, or a column was already "
    "randomised, which leaves precision unknown. Add test rows whose true values are known.",
)

RUNS_OVER_LIMIT = Metric(
    name="runs_over_limit",
    words="share of training runs over the disparity limit",
    heading="Share of runs over the limit",
    definition="The share of single training runs whose disparity exceeds `max_disparity`.",
    stored_for="grouping",
    stages=("training",),
    section="stages",
    key="max_runs_over_limit",
    if_inconclusive="More training runs would settle it.",
)
