"""Metrics of utility: the chance that a row's prediction survives the noise (Zheng and Hu).

The inference stage computes the average and the worst case for the test rows themselves. The other
two estimate utility for the population that those rows were drawn from. `min_utility` is judged on
the population's average, and on that of the rows only in a stored result that lacks it. The worst
class stops a high average that is bought by never predicting the rare class.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Constraint, DesignSample, Metric
from ldpaudit.metrics.tally import SURVIVED
from ldpaudit.schema.candidates import InferenceCandidate

_COMPUTATION = "The limit lies within the error of the computation. Move the limit or ε a little."


def _explain_worst_class(candidate: InferenceCandidate) -> str:
    label = min(candidate.utility_by_class.items(), key=lambda item: item[1])[0]
    note = f"Predictions of the class {label} survive least often."
    if (estimate := WORST_CLASS_UTILITY.read(candidate)) and estimate.lower == 0:
        note += f" A class that is predicted for under {FEW_PEOPLE} people could be worse."
    return note


def _steer_classes(sample: DesignSample, limit: float) -> Iterator[Constraint]:
    """Ask for that utility among the rows of each predicted class."""
    for label in np.unique(sample.clean):
        yield sample.target(SURVIVED, sample.clean == label, limit, 1)


def _steer_rows(sample: DesignSample, limit: float) -> Iterator[Constraint]:
    """Ask for that utility in every single row, with a little to spare."""
    identity = sparse.eye_array(len(sample.clean), format="csr")
    for row in range(len(sample.clean)):
        yield Constraint(SURVIVED, identity[[row]], limit + 0.005, 0.01)


_utility_metric = partial(Metric, score=SURVIVED, stages=("inference",), section="utility")

POPULATION_UTILITY = _utility_metric(
    name="population_utility",
    words="average utility",
    definition="The average utility, with an interval that counts the sampling of rows.",
    overall=lambda sums, e: intervals.level(sums.by_group(SURVIVED), e.alpha).estimates(),
    stored_as="utility.population",
)

UTILITY = _utility_metric(
    name="utility",
    words="average utility",
    definition="The average chance that a row's prediction survives the noise.",
    stored_for="candidate",
    stored_as="utility.average",
    key="min_utility",
    stand_in=lambda _, c: POPULATION_UTILITY if POPULATION_UTILITY.is_stored_in(c) else None,
    is_target=True,
    constraints=lambda sample, limit: [sample.target(SURVIVED, sample.everyone, limit, 1)],
    steering_order=-2,
    if_inconclusive=_COMPUTATION,
)

WORST_UTILITY = _utility_metric(
    name="worst_utility",
    words="worst-case utility",
    definition="The lowest chance that any test row's prediction survives the noise.",
    stored_for="candidate",
    is_worst_row=True,
    stored_as="utility.worst",
    key="min_worst_utility",
    is_target=True,
    constraints=_steer_rows,
    if_inconclusive=_COMPUTATION,
)

WORST_CLASS_UTILITY = _utility_metric(
    name="worst_class_utility",
    words="utility of the worst class",
    definition="The lowest average utility among the rows of one predicted class.",
    overall=partial(gaps.worst_class, SURVIVED, intervals.level, highest=False),
    stored_as="utility.worst_class",
    key="min_class_utility",
    is_target=True,
    constraints=_steer_classes,
    steering_order=-2,
    explain_candidate=_explain_worst_class,
)
