"""Metrics of accuracy over all rows: its level, its loss, and whether it beats trivial answers.

A coin flip has no disparity, so the group checks alone would pass a useless model. That is why the
balanced accuracy must by default exceed 1/k, for the k classes in the test set.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Constraint, DesignSample, Estimates, Evidence, Metric
from ldpaudit.metrics.tally import CORRECT, Breakdown
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.options import ShareOrMajority


def _balanced(sums: Breakdown, evidence: Evidence) -> Estimates:
    """Estimate the mean recall of the classes that occur, if there are two or more."""
    by_class = sums.by_cell(CORRECT)
    present = by_class.only(by_class.rows > 0)
    if len(present.rows) < 2:
        return [None] * sums.candidates
    return intervals.mean_of_levels(present, evidence.alpha)


def _clean_balanced(candidate: Candidate) -> float | None:
    """Return the clean model's balanced accuracy, if the candidate stores every class's recall."""
    recalls = [recall.clean for recall in candidate.classes.values()]
    return float(np.mean(recalls)) if len(recalls) > 1 and not candidate.rare_classes else None


def _steer_level(sample: DesignSample, limit: float | Literal["majority"]) -> Iterator[Constraint]:
    bound = sample.majority if limit == "majority" else limit
    yield sample.target(CORRECT, sample.everyone, bound, sample.accuracy(sample.everyone))


def _steer_balanced(sample: DesignSample, _: bool) -> Iterator[Constraint]:
    """Keep the mean recall of the k classes above 1/k."""
    classes = sample.by_class(sample.everyone)
    if len(classes) > 1:
        weights, chance = np.mean(list(map(sample.mean, classes)), axis=0), 1 / len(classes)
        yield from sample.guard(CORRECT, weights, chance, weights @ sample.is_correct - chance, 0.1)


AGAINST_MAJORITY = Metric(
    name="accuracy_against_majority",
    words="accuracy under privacy",
    heading="Accuracy",
    definition="Private accuracy, with the interval of its lead over the commonest class.",
    overall=gaps.against_majority,
    clean_overall=lambda candidate: candidate.accuracy.clean,
    stored_as="accuracy.against_majority",
    section=None,
    comparison="above",
    threshold=lambda _, __, candidate: candidate.accuracy.majority or 0.0,
    explain_candidate=lambda _: "The limit is what always answering the commonest class gives.",
)

ACCURACY = Metric(
    name="accuracy_private",
    words="accuracy under privacy",
    heading="Accuracy",
    detail="private",
    definition='Private accuracy, where "majority" means above the commonest class\'s share.',
    overall=lambda sums, e: intervals.level(sums.by_group(CORRECT), e.alpha).estimates(),
    clean_overall=lambda candidate: candidate.accuracy.clean,
    stored_as="accuracy.private",
    key="min_accuracy",
    limit_type=ShareOrMajority,
    stand_in=lambda limit, _: AGAINST_MAJORITY if limit == "majority" else None,
    is_target=True,
    constraints=_steer_level,
)

ACCURACY_LOSS = Metric(
    name="accuracy_loss",
    words="overall accuracy loss",
    heading="Accuracy loss",
    detail="clean minus private",
    definition="Clean accuracy minus private accuracy.",
    overall=lambda sums, e: intervals.fall(sums.by_group(CORRECT), e.alpha).estimates(),
    key="max_accuracy_loss",
    is_target=True,
    constraints=lambda sample, loss: _steer_level(sample, sample.accuracy(sample.everyone) - loss),
    steering_order=-1,
)

BALANCED_ACCURACY = Metric(
    name="balanced_accuracy",
    words="balanced accuracy",
    detail="private",
    definition="The mean recall of the k classes, which must exceed 1/k.",
    overall=_balanced,
    clean_overall=_clean_balanced,
    key="better_than_chance",
    comparison="above",
    default=True,
    limit_type=bool,
    threshold=lambda _, setup, __: 1 / setup.classes_in_test,
    constraints=_steer_balanced,
    if_undefined="The test rows hold one class only. Add rows of the others.",
)
