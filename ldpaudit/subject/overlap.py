"""Test rows that are also training rows, on which a model looks better than it is."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from ldpaudit.arrays import Ints
from ldpaudit.data.rows import Rows
from ldpaudit.schema.findings import Finding, FindingKind

_MOST_COLUMNS = 256
_LEAST_EXCESS = 0.02
_FALSE_ALARMS = 1e-3

ROWS_IN_TRAINING = FindingKind(
    "test_rows_in_training",
    "More test rows [are training rows](data.md#test-rows-that-are-training-rows) than chance "
    "duplicates explain",
    "serious",
    lambda share, by_chance, identical: (
        (
            "The test set and the training set hold the same rows. "
            if identical
            else f"{share:.0%} of the test rows equal a training row, where chance duplicates "
            f"explain {by_chance:.0%}. "
        )
        + "A model does better on rows that it has seen, so the figures may be too good. Test it "
        "on rows that were kept out of training."
    ),
)


def overlap_findings(test: Rows, train: Rows) -> Iterator[Finding]:
    """In an honest split, a test row has a twin among the training rows about as often as a
    training row has one among the others."""
    patterns = _patterns(test, train)
    in_test, in_train = (
        np.bincount(part, minlength=patterns.max() + 1) for part in np.split(patterns, [len(test)])
    )
    matched = int(in_test[in_train > 0].sum())
    # The test set's own rate of duplicates stands in where the training set's were removed.
    by_chance = max(counts[counts > 1].sum() / counts.sum() for counts in (in_train, in_test))
    # Fisher's exact test. Duplicates are not independent, so the training rows count for fewer, by
    # the variance of Good and Turing's estimate (Esty, 1983).
    singles, doubles = (in_train == 1).sum(), (in_train == 2).sum()
    inflation = max(2, 1 + 2 * doubles / max(1, singles * (1 - singles / len(train))))
    effective = int(len(train) / inflation)
    twins = round(by_chance * effective)
    p_value = hypergeom.sf(matched - 1, len(test) + effective, matched + twins, len(test))
    share, identical = matched / len(test), np.array_equal(in_test, in_train)
    if identical or (share - by_chance >= _LEAST_EXCESS and p_value < _FALSE_ALARMS):
        yield ROWS_IN_TRAINING(share=share, by_chance=by_chance, identical=identical)


def _patterns(test: Rows, train: Rows) -> Ints:
    """A code for each test row and then each training row, the same for equal inputs and labels.

    A spread of the columns is enough to tell wide rows, such as images, apart.
    """
    step = -(-test.features.shape[1] // _MOST_COLUMNS)
    features = pd.concat([rows.features.iloc[:, ::step] for rows in (test, train)])
    with np.errstate(over="ignore"):  # One table may have been saved in single precision.
        features = features.astype(dict.fromkeys(features.select_dtypes("float64"), "float32"))
    labels = np.concatenate([test.labels, train.labels])
    return Rows(features, labels, {}).patterns([], labels)[1]
