"""Which rows design a plan, and which judge it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from ldpaudit.audit.design.cells import FEWEST_ROWS
from ldpaudit.data.rows import Rows
from ldpaudit.errors import InputError
from ldpaudit.parallel.seeds import stream
from ldpaudit.stages.inference.chunks import Evaluator
from ldpaudit.subject import Subject
from ldpaudit.subject.few_people import with_pooled_groups
from ldpaudit.subject.people import PEOPLE_IN_TRAINING

_MOST_ROWS = 12_000


@dataclass(frozen=True)
class DesignRows:
    designing: Subject
    judging: Subject
    source: Literal["train", "test"]
    hashes: tuple[str, ...]
    """Of the table that the design rows came from."""


def content_hash(rows: Rows) -> str:
    """Of all labels and private values together, whatever the file's format and the rows' order."""
    table = pd.DataFrame(
        {i: rows.private[name].values for i, name in enumerate(sorted(rows.private))}
    )
    with np.errstate(over="ignore"):  # Numbers near the largest float then count as infinite.
        table = table.round(9)
    each = pd.util.hash_pandas_object(table.assign(label=rows.labels), index=False)
    return hashlib.sha256(np.sort(each.to_numpy()).tobytes()).hexdigest()


def design_rows(
    evaluator: Evaluator, hashes: Mapping[str, str | None], seed: int, *, judged: bool
) -> DesignRows:
    """The training rows if there are any, and else half of the test rows."""
    subject, tested, rng = evaluator.subject, evaluator.sample.subject, stream(seed, "design rows")
    train, test_hash = subject.train, content_hash(subject.as_reported().test)
    source: Literal["train", "test"] = "train"
    shares_people = any(finding.code == PEOPLE_IN_TRAINING.code for finding in subject.findings)
    # A training set with the test set's rows or people would judge its own plan.
    if train is None or (judged and (shares_people or content_hash(train) == test_hash)):
        order, most = rng.permutation(tested.people), _MOST_ROWS * tested.people // tested.row_count
        first, rest = map(np.sort, np.split(order, [min(len(order) // 2, max(1, most))]))
        designing, judging, source, own_hash = (
            tested.only(tested.rows_of(first)).as_reported(),
            tested.only(tested.rows_of(rest)),
            "test",
            test_hash,
        )
    else:
        count, judging, own_hash = len(train), tested, content_hash(train)
        whole = replace(
            subject,
            test=train,
            index=pd.RangeIndex(count),
            weights=np.ones(count),
            partitions=subject.train_partitions,
            clean=train.labels,
            copies=None,
            persons=None,
        )
        some = whole.only(np.sort(rng.permutation(count)[:_MOST_ROWS]))
        designing = replace(some, clean=some.predict(np.arange(len(some.test)), {}))
    if len(designing.test) < FEWEST_ROWS:
        raise InputError(
            f"A design needs {FEWEST_ROWS} rows for each cell, and has {len(designing.test)} in "
            "all. Add test rows, or give a training set."
        )
    return DesignRows(
        designing, with_pooled_groups(judging), source, (own_hash, *filter(None, [hashes[source]]))
    )
