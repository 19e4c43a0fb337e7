"""Metrics of a model's scores: how well they rank people, and how well they are calibrated.

A mechanism can keep nearly every decision and still spoil the ranking on either side of the
threshold. `metrics/ranking.py` computes these.

The designer's linear program needs sums over rows, and AUC is a sum over pairs of rows. So a limit
on it steers by its expansion to first order about the clean model. That is accurate where little is
lost, which is where limits lie. The gate judges the true AUC, on other rows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals
from ldpaudit.metrics.metric import Constraint, DesignSample, Estimates, Evidence, Metric
from ldpaudit.metrics.ranking import ScoredRows
from ldpaudit.numerics import Array, Floats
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


def change_in_auc(weights: Floats, chances: Floats, clean: Floats, noisy: Array) -> Array:
    """Return what each response does to the AUC, by row and response, as a mean over the rows.

    `chances` has each row's probability of truly being in each class, `clean` the model's scores by
    row and class, and `noisy` its scores by row, response and class.

    A positive row adds to the AUC the share of negative rows that score below it, and a negative
    row the share of positive rows above it: their placement values (DeLong et al. 1988). Here a row
    counts as both, by its chances, and only its score moves. That makes a proper scoring rule,
    under which the best response is the one that leaves the row's score where it was.
    """
    shares = np.average(chances, axis=0, weights=weights)
    classes = np.flatnonzero((shares > 0) & (shares < 1))
    classes = classes[-1:] if clean.shape[1] == 2 else classes  # Two classes have one AUC.
    changes = np.zeros(noisy.shape[:2], np.float32)
    for code in classes:
        # Rounded alike, so that a response which leaves a score as it was ties with it.
        before, after = (scores[..., code].astype(np.float32) for scores in (clean, noisy))
        balance = chances[:, code] / shares[code], (1 - chances[:, code]) / (1 - shares[code])
        order = np.argsort(before)
        ranked, scores = before[order], np.column_stack([before, after])
        lower, not_higher = ranked.searchsorted(scores), ranked.searchsorted(scores, "right")
        for sign, as_one, as_other in ((1, *balance), (-1, *balance[::-1])):
            below = np.append(0, np.cumsum((weights * as_other)[order])) / weights.sum()
            placements = (below[lower] + below[not_higher]) / 2  # A tie counts as a half.
            changes += sign * as_one[:, None] * (placements[:, 1:] - placements[:, :1])
    return changes / max(len(classes), 1)


def _steer_loss(sample: DesignSample, limit: float) -> Iterator[Constraint]:
    """Keep the mean change in AUC above minus the limit.

    Its interval is about as wide as that of a mean over twice the rows of the rarest class.
    """
    rarest = min(rows.mean() for rows in sample.by_class(sample.everyone))
    fewer = replace(sample, judged_per_row=sample.judged_per_row * min(2 * rarest, 1))
    yield fewer.target(change_in_auc, sample.everyone, -limit, 0)


AUC = Metric(
    name="auc",
    words="AUC under privacy",
    heading="AUC",
    detail="private",
    definition="The area under the ROC curve, where each person gets one noisy score.",
    of_scores=lambda scored, evidence: _if_ranked(scored, scored.auc(evidence.alpha)),
    clean_overall=lambda candidate: candidate.auc.clean if candidate.auc else None,
    stored_as="auc.private",
    if_undefined=_TOO_FEW,
)

AUC_LOSS = Metric(
    name="auc_loss",
    words="AUC loss",
    detail="clean minus private",
    definition="The clean AUC minus that of one noisy score for each person.",
    of_scores=_loss,
    key="max_auc_loss",
    is_target=True,
    constraints=_steer_loss,
    explain_candidate=_explain_loss,
    if_undefined=_TOO_FEW,
)

BRIER = Metric(
    name="brier",
    words="Brier score under privacy",
    heading="Brier score",
    detail="private",
    definition="The mean squared error of the predicted probabilities.",
    of_scores=_brier,
    clean_overall=lambda candidate: candidate.brier.clean if candidate.brier else None,
    stored_as="brier.private",
    comparison="at most",
    if_undefined="The model's scores are not probabilities.",
)
