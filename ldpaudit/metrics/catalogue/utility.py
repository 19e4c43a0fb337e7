"""How often a prediction survives (Zheng and Hu).

The inference stage bounds the average and the worst case for its own rows. The others are about
the people whom those rows stand for.
"""

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Estimates, Evidence, Metric
from ldpaudit.metrics.tally import SURVIVED, Breakdown
from ldpaudit.schema.candidates import InferenceCandidate

_COMPUTATION = "The limit lies within the error of the computation. Move the limit or ε a little."


def _population(sums: Breakdown, evidence: Evidence) -> Estimates:
    return intervals.level(sums.by_group(SURVIVED), evidence.alpha).estimates()


def _worst_class(sums: Breakdown, evidence: Evidence) -> Estimates:
    classes = sums.by_cell(SURVIVED)
    return gaps.over_classes(gaps.lowest, classes, intervals.level, evidence.alpha)


def _behind_worst_class(candidate: InferenceCandidate) -> str:
    label = min(candidate.utility_by_class.items(), key=lambda item: item[1])[0]
    note = f"Predictions of the class {label} survive least often."
    if (estimate := WORST_CLASS_UTILITY.read(candidate)) and estimate.lower == 0:
        note += f" A class that is predicted for under {FEW_PEOPLE} people could be worse."
    return note


POPULATION_UTILITY = Metric(
    name="population_utility",
    words="average utility",
    heading="Average utility",
    definition="The average utility, with an interval that counts the sampling of rows.",
    score=SURVIVED,
    overall=_population,
    stored_as="utility.population",
    stages=("inference",),
    section="utility",
    comparison="at least",
)

UTILITY = Metric(
    name="utility",
    words="average utility",
    heading="Average utility",
    definition="The chance that a row's prediction survives, on average. The gate judges it for "
    "the population, not for these rows alone.",
    given_for="candidate",
    stored_as="utility.average",
    stages=("inference",),
    section="utility",
    key="min_utility",
    stand_in=lambda _, c: POPULATION_UTILITY if POPULATION_UTILITY.is_stored_in(c) else None,
    comparison="at least",
    is_target=True,
    if_inconclusive=_COMPUTATION,
)

WORST_UTILITY = Metric(
    name="worst_utility",
    words="worst-case utility",
    heading="Worst-case utility",
    definition="The chance that a row's prediction survives, for the row where it is lowest.",
    given_for="candidate",
    stored_as="utility.worst",
    stages=("inference",),
    section="utility",
    key="min_worst_utility",
    comparison="at least",
    is_target=True,
    if_inconclusive=_COMPUTATION,
)

WORST_CLASS_UTILITY = Metric(
    name="worst_class_utility",
    words="utility of the worst class",
    heading="Utility of the worst class",
    definition="The lowest average utility among the rows of one predicted class. It stops a high "
    "average that is bought by never predicting the rare class.",
    score=SURVIVED,
    overall=_worst_class,
    stored_as="utility.worst_class",
    stages=("inference",),
    section="utility",
    key="min_class_utility",
    comparison="at least",
    is_target=True,
    behind_overall=_behind_worst_class,
)
