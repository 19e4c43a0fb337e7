"""What to give the model in the place of a column that is not collected."""

from typing import Any

import numpy as np

from ldpaudit.arrays import Ints
from ldpaudit.data.fills import rounded_in_range
from ldpaudit.mechanisms import Categorical
from ldpaudit.subject import Subject
from ldpaudit.subject.few_people import rare_categories

_QUANTILES = (0.5, 0.25, 0.75, 0.1, 0.9)
_MOST_CATEGORIES = 4


def likely_fills(subject: Subject, name: str, rows: Ints) -> list[Any]:
    """The declared constant, the median or the commonest value, some others, and None for a random
    one. Numbers are rounded to about a hundredth of their range."""
    domain, rows = subject.private[name], rows[subject.reported[rows]]
    columns = [subject.test.private[column] for column in subject.layout.columns([name])]
    values = np.concatenate([own.values[rows][~own.missing[rows]] for own in columns])
    fills = [] if domain.fill is None else [domain.fill]
    if isinstance(domain, Categorical):
        counts = np.bincount(values, minlength=len(domain.categories))
        rare = rare_categories(subject, name)  # A fill is published.
        commonest = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
        fills += [domain.categories[code] for code in commonest if code not in rare]
    elif values.size:
        points = np.quantile(np.clip(values, domain.low, domain.high), _QUANTILES)
        fills += rounded_in_range(points, domain).tolist()
    return list(dict.fromkeys([*fills, None]))
