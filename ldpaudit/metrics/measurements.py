"""A flat view of the numbers that candidates hold: candidate × metric × grouping × group.

`result.json` nests its numbers by candidate, grouping, group and class. The gate, `compare`,
`to_frame`, MLflow and the report read them through this module, so that they need not know that
layout, and so that a metric which is added to the catalogue reaches all of them.

- `measurements` lists the catalogue's metrics, for everyone and for each grouping.
- `measurement` looks one of those up.
- `rates` lists what is stored for single groups and classes, such as one group's accuracy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.schema.candidates import Candidate, Group, Grouping
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Direction


@dataclass(frozen=True)
class Measurement:
    """One metric of one candidate: for everyone, across a grouping, or for one group or class."""

    candidate: Candidate
    metric: Metric
    estimate: Estimate | None
    """The value under privacy. It is None where the metric is undefined or was not measured."""
    clean: Estimate | None = None
    """The value without noise, if the metric has one. A bare number is `approximate`."""
    grouping: str | None = None
    group: Group | None = None
    label: str | None = None
    """The true class, for the recall of one class."""
    rows: int = 0
    """The number of people in the group or class, for a rate."""

    @property
    def record(self) -> Candidate | Grouping:
        """The grouping that this is about, or else the candidate."""
        return self.candidate if self.grouping is None else self.candidate.groupings[self.grouping]


def measurement(candidate: Candidate, metric: Metric, grouping: str | None = None) -> Measurement:
    """Look up one metric, for everyone or across the named grouping."""
    record = candidate if grouping is None else candidate.groupings[grouping]
    clean = metric.read(record, clean=True) if metric.without_privacy else None
    if clean is None and grouping is None:
        clean = _estimate(metric.clean_overall(candidate))
    return Measurement(candidate, metric, metric.read(record), clean, grouping)


def measurements(*candidates: Candidate) -> Iterator[Measurement]:
    """List the metrics that each candidate holds: first for everyone, then for each grouping.

    A metric that was measured and is undefined is listed, with no estimate. One that a candidate
    does not hold is left out.
    """
    for candidate in candidates:
        metrics = [metric for metric in METRICS.values() if metric.applies_to(candidate.stage)]
        for metric in metrics:
            if metric.of_candidates and metric.is_stored_in(candidate):
                yield measurement(candidate, metric)
        for name, grouping in candidate.groupings.items():
            for metric in metrics:
                if metric.of_groupings and metric.is_stored_in(grouping):
                    yield measurement(candidate, metric, name)


def _rate(name: str, comparison: Direction = "at least") -> Metric:
    return Metric(name=name, words=name.replace("_", " "), definition="", comparison=comparison)


GROUP_ACCURACY, RECALL = _rate("accuracy"), _rate("recall")
_FALSE_POSITIVE_RATE = _rate("false_positive_rate", "at most")
RATES = [GROUP_ACCURACY, _rate("selection_rate"), RECALL, _FALSE_POSITIVE_RATE, _rate("precision")]
"""What every group stores. Without a `label`, the recall is that of the positive class."""


def rates(candidate: Candidate, grouping: str | None = None) -> Iterator[Measurement]:
    """List the rates of each group in the named grouping, or else the recall of each class.

    A group has the `RATES`, the recall of each of its classes, and any metric of the catalogue that
    it stores as `NAME_clean` and `NAME_private`, with optional `NAME_private_limits`. Undefined
    rates are left out, and so is every group or class of under ten people.
    """
    groups = [None] if grouping is None else candidate.groupings[grouping].groups
    for group in (group for group in groups if group is None or group.rows >= FEW_PEOPLE):
        rate = partial(Measurement, candidate, grouping=grouping, group=group)
        stored = dict(group or ())
        for metric in (*RATES, *METRICS.values()):
            limits = stored.get(f"{metric.name}_private_limits")
            if private := _estimate(stored.get(f"{metric.name}_private"), limits):
                clean = _estimate(stored.get(f"{metric.name}_clean"))
                yield rate(metric, private, clean, rows=stored["rows"])
        classes = (group.classes or {}) | group.small_classes if group else candidate.classes
        for label, recall in classes.items():
            if recall.rows >= FEW_PEOPLE:
                private = _estimate(recall.private, recall.private_limits)
                yield rate(RECALL, private, _estimate(recall.clean), label=label, rows=recall.rows)


def _estimate(value: float | None, limits: tuple[float, float] | None = None) -> Estimate | None:
    if value is None:
        return None
    return Estimate.between(value, *limits) if limits else Estimate.approximate(value)
