"""Right answers over all rows."""

import numpy as np

from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Estimates, Evidence, Metric
from ldpaudit.metrics.tally import CORRECT, Breakdown
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.options import ShareOrMajority


def _private(sums: Breakdown, evidence: Evidence) -> Estimates:
    return intervals.level(sums.by_group(CORRECT), evidence.alpha).estimates()


def _loss(sums: Breakdown, evidence: Evidence) -> Estimates:
    return intervals.fall(sums.by_group(CORRECT), evidence.alpha).estimates()


def _balanced(sums: Breakdown, evidence: Evidence) -> Estimates:
    by_class = sums.by_cell(CORRECT)
    present = by_class.only(by_class.rows > 0)
    if len(present.rows) < 2:
        return [None] * sums.candidates
    return intervals.mean_of_levels(present, evidence.alpha)


def _clean_balanced(candidate: Candidate) -> float | None:
    recalls = [recall.clean for recall in candidate.classes.values()]
    return float(np.mean(recalls)) if len(recalls) > 1 and not candidate.rare_classes else None


AGAINST_MAJORITY = Metric(
    name="accuracy_against_majority",
    words="accuracy under privacy",
    heading="Accuracy",
    definition="Private accuracy, with the interval of its distance from always answering the "
    "commonest class.",
    overall=gaps.against_majority,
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
