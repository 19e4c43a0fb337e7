"""Right answers over all rows."""

from dataclasses import replace

import numpy as np

from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Evidence, Metric
from ldpaudit.metrics.tally import CORRECT, Breakdown
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.options import ShareOrMajority


def _private(sums: Breakdown, evidence: Evidence) -> Estimate:
    return intervals.level(sums.by_group(CORRECT), evidence.alpha).estimate()


def _loss(sums: Breakdown, evidence: Evidence) -> Estimate:
    return intervals.fall(sums.by_group(CORRECT), evidence.alpha).estimate()


def _against_majority(sums: Breakdown, evidence: Evidence) -> Estimate:
    """The majority's share comes from the same rows, so each row is paired with itself: a constant
    answer takes the place of the clean score, for each class in turn."""
    classes = sums.by_cell(CORRECT)
    products = sums.products_with_whole_people()[:, classes.rows > 0]
    classes = classes.only(classes.rows > 0)
    everyone = sums.by_group(CORRECT).only(np.zeros(len(classes.rows), dtype=np.intp))
    moments = everyone.moments.copy()
    moments[[1, 4]], moments[3] = products, classes.moments[0]
    constant = np.broadcast_to(classes.weight, everyone.clean.shape)
    paired = replace(everyone, clean=constant, moments=moments)
    gain, majority = gaps.lowest(paired, intervals.change, evidence.alpha), paired.clean_mean.max()
    assert gain.lower is not None and gain.upper is not None  # noqa: PT018
    lower, upper = max(0.0, majority + gain.lower), min(1.0, majority + gain.upper)
    return Estimate.between(everyone.private_mean[0], lower, upper)


def _balanced(sums: Breakdown, evidence: Evidence) -> Estimate | None:
    by_class = sums.by_cell(CORRECT)
    present = by_class.only(by_class.rows > 0)
    return intervals.mean_of_levels(present, evidence.alpha) if len(present.rows) > 1 else None


def _clean_balanced(candidate: Candidate) -> float | None:
    recalls = [recall.clean for recall in candidate.classes.values()]
    return float(np.mean(recalls)) if len(recalls) > 1 and not candidate.rare_classes else None


AGAINST_MAJORITY = Metric(
    name="accuracy_against_majority",
    words="accuracy under privacy",
    heading="Accuracy",
    definition="Private accuracy, with the interval of its distance from always answering the "
    "commonest class.",
    overall=_against_majority,
    clean_overall=lambda candidate: candidate.accuracy.clean,
    stored_as="accuracy.against_majority",
    section=None,
    comparison="above",
    threshold=lambda _, __, candidate: candidate.accuracy.majority or 0.0,
    behind_overall=lambda _: "The limit is the accuracy of always answering the commonest class.",
)

ACCURACY = Metric(
    name="accuracy_private",
    words="accuracy under privacy",
    heading="Accuracy",
    detail="private",
    definition='Private accuracy, over all rows. "majority" means above always answering the '
    "commonest class.",
    overall=_private,
    clean_overall=lambda candidate: candidate.accuracy.clean,
    stored_as="accuracy.private",
    key="min_accuracy",
    comparison="at least",
    limit_type=ShareOrMajority,
    stand_in=lambda limit, _: AGAINST_MAJORITY if limit == "majority" else None,
    is_target=True,
)

ACCURACY_LOSS = Metric(
    name="accuracy_loss",
    words="overall accuracy loss",
    heading="Accuracy loss",
    detail="clean minus private",
    definition="Clean accuracy minus private, over all rows.",
    overall=_loss,
    key="max_accuracy_loss",
    comparison="at most",
    is_target=True,
)

BALANCED_ACCURACY = Metric(
    name="balanced_accuracy",
    words="balanced accuracy",
    heading="Balanced accuracy",
    detail="private",
    definition="The mean recall of the k classes in the test set. It must exceed 1/k, because a "
    "coin flip has no disparity.",
    overall=_balanced,
    clean_overall=_clean_balanced,
    key="better_than_chance",
    comparison="above",
    default=True,
    limit_type=bool,
    threshold=lambda _, setup, __: 1 / setup.classes_in_test,
    if_undefined="The test rows hold one class only. Add rows of the others.",
)
