"""Linear stand-ins for AUC and precision, with which limits on them steer the design of a plan.

The designer's linear program needs sums over rows. AUC is a sum over pairs of rows and precision is
a ratio, so each is expanded to first order about the clean model. That is accurate where little is
lost, which is where limits lie. Like all constraints these only steer: the gate judges the true
figures, on other rows.
"""

from collections.abc import Iterator

import numpy as np

from ldpaudit.metrics.metric import Constraint, DesignSample
from ldpaudit.metrics.tally import SELECTED
from ldpaudit.numerics import Array, Bools, Floats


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


def steer_auc_loss(sample: DesignSample, limit: float) -> Iterator[Constraint]:
    """Keep the mean change in AUC above minus the limit.

    Its interval is about as wide as that of a mean over twice the rows of the rarest class.
    """
    rarest = min(rows.mean() for rows in sample.by_class(sample.everyone))
    yield sample.target(change_in_auc, sample.everyone, -limit, 0, share=min(2 * rarest, 1))


def steer_precision_gap(
    sample: DesignSample, limit: float, a: Bools, b: Bools
) -> Iterator[Constraint]:
    """Keep the precision of group `a` within `limit` below that of group `b`.

    Selecting one more row moves its group's precision toward that row's label, by the row's share
    of those selected. The rows that the clean model selects add up to no move at all.
    """
    selected, is_positive = sample.clean == sample.positive, sample.labels == sample.positive
    if not (sample.is_full_size(a & selected) and sample.is_full_size(b & selected)):
        return
    gap, weights = 0.0, np.zeros(len(selected))
    for sign, group in ((1, a), (-1, b)):
        precision = sample.mean(group & selected) @ is_positive
        gap += sign * precision
        share_selected = sample.mean(group) @ selected
        weights += sign * sample.mean(group) * (is_positive - precision) / share_selected
    if weights.any():
        # The interval's width comes from the selected rows alone.
        variance = float(np.average(selected, weights=weights**2))
        yield from sample.guard(SELECTED, weights, -limit - gap, limit, variance)
