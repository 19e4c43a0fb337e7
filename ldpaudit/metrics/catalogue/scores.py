"""Metrics of a model's scores: how well they rank people, and how well they are calibrated.

A mechanism can keep nearly every decision and still spoil the ranking on either side of the
threshold. `metrics/ranking.py` computes these.
"""

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals
from ldpaudit.metrics.metric import Estimates, Evidence, Metric
from ldpaudit.metrics.ranking import ScoredRows
from ldpaudit.metrics.steering import steer_auc_loss
from ldpaudit.schema.candidates import Candidate

_TOO_FEW = f"Under two classes have {FEW_PEOPLE} people or more. Add test rows."


def _if_ranked(scored: ScoredRows, intervals: Intervals) -> Estimates:
    return intervals.estimates() if scored.has_auc[0] else [None] * len(scored.private)


def _loss(scored: ScoredRows, evidence: Evidence) -> Estimates:
    """A class that is too rare to rank could lose all its AUC, so the interval leaves that room."""
    loss = scored.auc_loss(evidence.alpha)
    upper = loss.upper + (1 - loss.upper) * scored.share_left_out
    return _if_ranked(scored, Intervals(loss.value, loss.lower, upper))


def _brier(scored: ScoredRows, evidence: Evidence) -> Estimates:
    if not scored.are_probabilities:
        return [None] * len(scored.private)
    return scored.brier(evidence.alpha).estimates()


def _explain_loss(candidate: Candidate) -> str:
    auc = candidate.auc
    note = f"The AUC goes from {auc.clean:.3f} to {auc.private.value:.3f}." if auc else ""
    if rare := candidate.rare_classes:
        note += f" The class {rare[0]} has under {FEW_PEOPLE} people, so its loss is not known."
    return note


AUC = Metric(
    name="auc",
    words="AUC under privacy",
    heading="AUC",
    detail="private",
    definition="The area under the ROC curve, where each person gets one noisy score. With more "
    "than two classes, the mean of each against the rest.",
    of_scores=lambda scored, evidence: _if_ranked(scored, scored.auc(evidence.alpha)),
    clean_overall=lambda candidate: candidate.auc.clean if candidate.auc else None,
    stored_as="auc.private",
    comparison="at least",
    if_undefined=_TOO_FEW,
)

AUC_LOSS = Metric(
    name="auc_loss",
    words="AUC loss",
    detail="clean minus private",
    definition="The clean AUC minus that of one noisy score for each person, over all rows.",
    of_scores=_loss,
    key="max_auc_loss",
    comparison="at most",
    is_target=True,
    constraints=steer_auc_loss,
    explain_candidate=_explain_loss,
    if_undefined=_TOO_FEW,
)

BRIER = Metric(
    name="brier",
    words="Brier score under privacy",
    heading="Brier score",
    detail="private",
    definition="The mean squared error of the predicted probabilities. It rises where calibration "
    "is lost.",
    of_scores=_brier,
    clean_overall=lambda candidate: candidate.brier.clean if candidate.brier else None,
    stored_as="brier.private",
    comparison="at most",
    if_undefined="The model's scores are not probabilities.",
)
