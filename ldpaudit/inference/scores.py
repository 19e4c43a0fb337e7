"""Finds the model's scores for noisy test rows, from which the AUC and the Brier score follow.

Under a plan, each row is scored with every response, so nothing is left to chance. Under any other
mechanism, and for a plan with too many responses, a few noisy copies of each row are scored. Their
error is independent between rows, so the intervals count it as part of the rows' variance.

There are about 200,000 noisy copies in all, from 1 to 200 of each row. A plan is sampled too if
rows times responses exceed 5 million, and people are drawn at random if there are over a million
rows. With more than two classes, those products count the classes too. `scored_rows` gives the rows
that were used.
"""

import math

import numpy as np
import pandas as pd

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import private_values
from ldpaudit.inference.enumeration import Responses, combinations, response_chances
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.ranking import MOST_SCORES, RowScores, score_columns
from ldpaudit.numerics import Array, Floats, Ints

PREDICTIONS = 200_000
"""The noisy copies that are scored for one candidate, unless there are more rows than that."""
_MOST_COPIES = 200
_MOST_COMPARED_COLUMNS = 8


def clean_scores(subject: Subject) -> RowScores:
    """Score the test rows as they are."""
    return RowScores.of(subject.class_scores(np.arange(len(subject.test)), {}))


def noisy_scores(
    subject: Subject,
    rule_set: RuleSet,
    rng: np.random.Generator,
    total_rows: int | None = None,
    predictions: int = PREDICTIONS,
    kept: Responses | None = None,
) -> RowScores:
    """Score the test rows under a candidate's noise.

    Where they are one chunk of `total_rows` that are scored, they get their share of the budget.
    `kept` may hold the scores of these rows under the responses of earlier plans.
    """
    count = len(subject.test)
    share, most = count / (total_rows or count), MOST_SCORES / score_columns(subject.classes.width)
    responses = math.prod(len(rule.part.responses) for rule in rule_set.parts)
    if rule_set.parts and subject.repeatable and responses * count <= most * share:
        return _over_responses(subject, rule_set, kept or Responses(subject))
    # A row's copies follow its weight within its class, as its effect on the AUC does.
    labels = subject.test.labels
    effect = subject.weights / np.bincount(labels, subject.weights)[labels]
    wanted = np.ceil(min(predictions, most) * share * effect / effect.sum())
    copies = wanted.clip(1, _MOST_COPIES).astype(np.intp)
    rows = np.repeat(np.arange(count), copies)
    batches = np.array_split(rows, math.ceil(len(rows) / subject.batch_rows))
    scores = [
        _scores_of(subject, batch, rule_set.sample(private_values(subject, batch), rng))
        for batch in batches
    ]
    return RowScores.of(np.concatenate(scores), rows, 1 / copies[rows])


def _scores_of(subject: Subject, rows: Ints, values: dict[str, Array]) -> Floats:
    """Score noisy copies of rows. Where the values are discrete, many copies are equal, and the
    model scores each only once."""
    is_discrete = all(domain.integer for domain in subject.numeric.values())
    if not (subject.repeatable and is_discrete and len(values) <= _MOST_COMPARED_COLUMNS):
        return subject.class_scores(rows, values)
    keys = [subject.patterns[1][rows], *values.values()]
    kinds = pd.Series(rows).groupby(keys, sort=False, dropna=False).ngroup().to_numpy()
    first = np.unique(kinds, return_index=True)[1]
    return subject.class_scores(rows[first], {n: v[first] for n, v in values.items()})[kinds]


def _over_responses(subject: Subject, rule_set: RuleSet, responses: Responses) -> RowScores:
    """Score each row with every response of a plan, and give each its chance."""
    rows = np.arange(len(subject.test))
    values = combinations([rule.responses for rule in rule_set.parts])
    scores = responses.class_scores(values)
    chances = response_chances(subject, rule_set.parts)(rows)
    lines = np.repeat(rows, chances.shape[1])
    return RowScores.of(scores.reshape(len(lines), -1), lines, chances.ravel())
