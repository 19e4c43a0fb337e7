"""Which rows design a plan, and which judge it, in the design and in any later audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ldpaudit.audit.design.cells import FEWEST_ROWS
from ldpaudit.audit.design.findings import HELD_OUT, tests_on_training_rows
from ldpaudit.audit.design.split import design_side, new_split, obstacle_to
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.plans.plan import RowSplit
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.settings import Settings
from ldpaudit.schema.setup import DroppedRows
from ldpaudit.stages.inference.chunks import Evaluator
from ldpaudit.subject import Subject
from ldpaudit.subject.few_people import with_pooled_groups

_MOST_ROWS = 12_000


@dataclass(frozen=True)
class DesignRows:
    designing: Subject
    judging: Subject
    split: RowSplit | None
    """Of the test rows. None where the training rows design."""


def design_rows(subject: Subject, settings: Settings) -> DesignRows:
    """The training rows if there are any, and else about half of the test rows."""
    train, seed = subject.train, settings.audit.seed
    if train is None or tests_on_training_rows(subject):
        share = min(0.5, float(f"{_MOST_ROWS / subject.row_count:.1g}"))
        split = new_split(subject, settings.data.person or None, share, seed)
        designs = design_side(split, subject)
        source = subject.only(np.flatnonzero(designs)).as_reported()
        judging = subject.only(np.flatnonzero(~designs))
    else:
        split, judging = None, subject
        source = replace(
            subject,
            test=train,
            index=pd.RangeIndex(len(train)),
            weights=np.ones(len(train)),
            partitions=subject.train_partitions,
            clean=train.labels,
            copies=None,
            persons=train.person_hashes,  # `only` numbers them.
        )
    if len(source.test) < FEWEST_ROWS or not judging.row_count:
        raise InputError(
            f"A design needs {FEWEST_ROWS} rows for each cell and others to judge it, and has "
            f"{len(source.test)} and {judging.row_count}. Add test rows, or give a training set."
        )
    chosen = stream(seed, "design rows").permutation(len(source.test))[:_MOST_ROWS]
    designing = source.only(np.sort(chosen))
    if split is None:
        designing = replace(designing, clean=designing.predict(np.arange(len(chosen)), {}))
    sample = Evaluator(judging, seed, settings.audit.confidence, None).sample.subject
    return DesignRows(designing, with_pooled_groups(sample), split)


def held_out_rows(subject: Subject, splits: Sequence[RowSplit], person: str | None) -> Subject:
    """Without the test rows that may have designed a plan. A split that cannot be found again is
    left to `plan_findings`."""
    found_again = [split for split in splits if not obstacle_to(split, subject, person)]
    sides = [design_side(split, subject) for split in found_again]
    if not np.any(sides):
        return subject
    kept = subject.only(np.flatnonzero(~np.any(sides, axis=0)))
    if not kept.row_count:
        raise InputError(
            "The plan holds out none of these test rows: any of them may have designed it. Audit "
            "it on more rows."
        )
    count = subject.row_count - kept.row_count
    dropped = DroppedRows(table="test", rows=count, reason="they may have designed the plan")
    kept = replace(
        kept,
        train=subject.train,
        train_partitions=subject.train_partitions,
        dropped=[*subject.dropped, dropped],
        findings=[*subject.findings, HELD_OUT(rows=kept.row_count, left_out=count)],
    )
    return with_pooled_groups(kept)
