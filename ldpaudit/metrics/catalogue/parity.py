"""Metrics that compare groups: whether the noise costs one group more than another.

The two on accuracy are the 80% rule as Carey, Bhaila and Wu (2023) apply it. The ratio catches one
group gaining what another loses, which the disparity of absolute changes misses. The selection
ratio is the four-fifths rule of 29 CFR 1607.4(D), which is a different thing.
"""

from collections.abc import Iterator

from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.gaps import Gap
from ldpaudit.metrics.metric import Constraint, DesignSample, Metric
from ldpaudit.metrics.tally import CORRECT, SELECTED
from ldpaudit.numerics import Bools
from ldpaudit.schema.candidates import Grouping


def _explain_disparity(grouping: Grouping) -> str:
    least, most = gaps.ends(grouping, lambda g: getattr(g.accuracy_change, "value", 0.0), "+.3f")
    return f"Accuracy changes most for {most} and least for {least}."


def _explain_accuracy_ratio(grouping: Grouping) -> str:
    kept = gaps.ends(grouping, lambda g: (g.accuracy_private or 0) / (g.accuracy_clean or 1), ".1%")
    return f"The share of clean accuracy kept is lowest for {kept[0]} and highest for {kept[1]}."


def _steer_change(sample: DesignSample, limit: float, a: Bools, b: Bools) -> Iterator[Constraint]:
    """Keep the two groups' changes in accuracy close, which keeps their sizes close too."""
    weights = sample.mean(a) - sample.mean(b)
    return sample.guard(CORRECT, weights, float(weights @ sample.is_correct) - limit, limit, 0.05)


def _steer_kept(sample: DesignSample, limit: float, a: Bools, b: Bools) -> Iterator[Constraint]:
    """Have group `a` keep at least `limit` times the share of accuracy that group `b` keeps."""
    if (clean_a := sample.accuracy(a)) and (clean_b := sample.accuracy(b)):
        weights = sample.mean(a) / clean_a - limit * sample.mean(b) / clean_b
        yield from sample.guard(CORRECT, weights, 0, 1 - limit, 0.05)


def _steer_rate(sample: DesignSample, limit: float, a: Bools, b: Bools) -> Iterator[Constraint]:
    """Have group `a` selected at least `limit` times as often as group `b`."""
    room = (1 - limit) * (sample.mean(b) @ (sample.clean == sample.positive))
    return sample.guard(SELECTED, sample.mean(a) - limit * sample.mean(b), 0, room, 0.15)


DISPARITY = Metric(
    name="disparity",
    words="disparity in accuracy change",
    heading="Disparity",
    definition="The largest absolute change in a group's accuracy, minus the smallest.",
    by_groups=Gap(CORRECT, lambda sums, a: intervals.change(sums, a).absolute(), gaps.difference),
    key="max_disparity",
    default=0.20,
    pair_constraints=_steer_change,
    explain_grouping=_explain_disparity,
)

ACCURACY_RATIO = Metric(
    name="accuracy_ratio",
    words="ratio of kept accuracy",
    definition="The smallest share of clean accuracy that a group keeps, over the largest.",
    by_groups=Gap(CORRECT, intervals.kept, gaps.ratio, is_defined=lambda sums: sums.clean_mean > 0),
    key="min_accuracy_ratio",
    default=0.80,
    pair_constraints=_steer_kept,
    explain_grouping=_explain_accuracy_ratio,
    if_undefined="A group has no accuracy to keep, so the ratio is undefined.",
)

SELECTION_RATIO = Metric(
    name="selection_ratio",
    words="ratio of selection rates",
    definition="The lowest group's rate of the `positive` class, over the highest.",
    score=SELECTED,
    by_groups=Gap(SELECTED, intervals.level, gaps.ratio),
    without_privacy=Gap(SELECTED, intervals.clean_level, gaps.ratio),
    needs_positive=True,
    key="min_selection_ratio",
    pair_constraints=_steer_rate,
    explain_grouping=lambda grouping: gaps.explain_rate("selection_rate", grouping),
    if_undefined="No group is ever selected, so the ratio is undefined.",
)
