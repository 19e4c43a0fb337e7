"""Test rows that are also training rows, on which a model looks better than it is."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import binom, gamma, hypergeom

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
    training row has one among the others. A training table that was repeated counts once."""
    patterns = _patterns(test, train)
    in_test, in_train = (
        np.bincount(part, minlength=patterns.max() + 1) for part in np.split(patterns, [len(test)])
    )
    matched, identical = int(in_test[in_train > 0].sum()), np.array_equal(in_test, in_train)
    share = matched / len(test)
    for by_chance, p_value in (
        _by_duplicates(matched, in_test, in_train // np.gcd.reduce(in_train)),
        _by_distinct_rows(matched, in_test, int((in_train > 0).sum())),
    ):
        if identical or (share - by_chance >= _LEAST_EXCESS and p_value < _FALSE_ALARMS):
            yield ROWS_IN_TRAINING(share=share, by_chance=by_chance, identical=identical)
            return


def _by_duplicates(matched: int, in_test: Ints, in_train: Ints) -> tuple[float, float]:
    """The share of matches that each table's duplicates explain, and the p-value of `matched`."""
    test_rows, train_rows = in_test.sum(), in_train.sum()
    # The test set's own rate of duplicates stands in where the training set's were removed.
    by_chance = max(counts[counts > 1].sum() / counts.sum() for counts in (in_train, in_test))
    # Fisher's exact test. Duplicates are not independent, so the training rows count for fewer, by
    # the variance of Good and Turing's estimate (Esty, 1983).
    singles, doubles = (in_train == 1).sum(), (in_train == 2).sum()
    inflation = max(2, 1 + 2 * doubles / max(1, singles * (1 - singles / train_rows)))
    effective = int(train_rows / inflation)
    twins = round(by_chance * effective)
    return by_chance, hypergeom.sf(matched - 1, test_rows + effective, matched + twins, test_rows)


def _by_distinct_rows(matched: int, in_test: Ints, distinct_in_train: int) -> tuple[float, float]:
    """Likewise, by a bound that copies of training rows cannot inflate, as oversampling would.

    Common rows turn up first, so a table's chance of holding a new row's twin grows at most in
    proportion to its distinct rows. The test set's own twins, which come in pairs, give the rate.
    """
    test_rows = in_test.sum()
    most_twins = 2 * gamma.isf(_FALSE_ALARMS, in_test[in_test > 1].sum() / 2 + 1)
    scale = max(1, distinct_in_train / np.count_nonzero(in_test))
    by_chance = min(1.0, float(scale * most_twins / test_rows))
    return by_chance, binom.sf(matched - 1, test_rows, by_chance)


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
