"""Keeps the rows that designed a plan apart from those that judge it, now and in later audits.

Where there is a training set that does not overlap the test set, its rows design and all the test
rows judge. At most 12,000 rows design. Without one, the test rows are split by a keyed hash.

A row's side depends on the key, its label, the inputs that the model uses and its place among its
duplicates, or else on its person. The plan keeps the key, so a later audit finds the same split
even after rows were dropped, added or reordered, unused columns were changed, or the file was saved
in another format. That costs a fresh test set about half of its rows too. The key comes from the
seed, and so says nothing about any row. A plan holds nothing by which to recognise training rows.

Where an audit cannot be sure that a plan is new to its test rows, `plan_findings` says so.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.util import hash_array, hash_pandas_object

from ldpaudit.attach.people import PEOPLE_IN_TRAINING, ROWS_IN_TRAINING, with_pooled_groups
from ldpaudit.attach.provenance import threshold_findings
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text, parsed, value_codes
from ldpaudit.data.rows import Rows
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError
from ldpaudit.inference.stage import Evaluator
from ldpaudit.mechanisms.rule_set import plan_rules
from ldpaudit.numerics import Array, Bools, Floats, stream
from ldpaudit.plans.plan import Origin, Plan, RowSplit
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows
from ldpaudit.schema.settings import Settings
from ldpaudit.search.cells import FEWEST_ROWS

_Hashes = Mapping[str, str | None]

_MOST_DESIGN_ROWS = 12_000
_MOST_PUBLIC_COLUMNS = 64
_PROBED_ROWS = 2_000
_MOST_COVERAGE, _FALSE_ALARMS = 0.5, 1e-6

_HELD_OUT = FindingKind.info(
    "held_out_rows",
    "The plan was designed on test rows, so the audit uses only [those that it holds "
    "out](plans.md#which-rows-judge-a-plan)",
    "Every figure is for the {rows:,} test rows that the plan holds out. The other {left_out:,} "
    "may have designed it. A plan that is designed on a training set is judged on all test rows.",
)
_SPLIT_LOST = FindingKind.serious(
    "plan_split_lost",
    "The audit cannot tell which test rows may have designed the plan",
    "The test rows that designed the plan cannot be told from others here: {reason}. The figures "
    "may be too good. Design it again, or accept this finding if none of these people designed it.",
)
_UNCHECKED = FindingKind.warning(
    "design_rows_unchecked",
    "The plan was designed on training rows, and the audit has none to compare the test rows with",
    "The plan was designed on {rows:,} training rows, and holds nothing by which to recognise "
    "them. Give that training set as `train`, so that the audit can check that no test row is one.",
)
_BEATS_THE_MODEL = FindingKind.serious(
    "plan_beats_the_model",
    "A plan from training rows makes the model surely more accurate than true values do, as it "
    "would on the rows that designed it",
    "Accuracy is {private:.3f} under the plan and only {clean:.3f} with the true values, so these "
    "test rows may have designed it. Design it again, or accept this finding if none of them did.",
)
_SEEN_ROWS = FindingKind.serious(
    "plan_saw_test_rows",
    "The plan was designed on rows of this test set, which flatter it",
    "The plan was designed on {rows:,} rows of a table that this test set overlaps, so its figures "
    "here may be too good. Audit it on other rows, or design it again.",
)
_OTHER_MODEL = FindingKind.warning(
    "plan_for_another_model",
    "The plan names another model's hash",
    lambda hash, training_rows: (
        "The plan was made for another model, or for this one saved in another way: its hash was "
        f"{hash}. The figures here are for this model, for which a new design may need less ε."
        + " The plan was designed on that model's training rows, which it cannot recognise. The "
        "figures hold only if none of them is a test row now." * training_rows
    ),
)
_SAME_COUNT = FindingKind.serious(
    "test_rows_may_be_design_rows",
    "The test set has exactly as many rows as the earlier training set that designed the plan",
    "The plan was designed on {rows:,} training rows of another model. The test set has exactly "
    "that many and `train` has not, so it may be that training set, which would flatter the plan. "
    "Audit it on other rows, or accept this finding if these did not design it.",
)
_DECODED = FindingKind.serious(
    "decoded_rows",
    "Every test row's private values are a response of the audited plan, so they seem to be its "
    "output",
    "Every test row holds one of the few responses of the plan {plan}, so they seem to be its "
    "output. Randomising that again hides what the plan costs. Audit rows with the true values.",
)


def design_rows(subject: Subject, settings: Settings) -> tuple[Subject, Subject, RowSplit | None]:
    """Return the rows that design, the rows that judge, and the split of the test rows, if any.

    The training rows design, unless there are none or they overlap the test rows. Then about half
    of the test rows do.
    """
    train, seed, split = subject.train, settings.audit.seed, None
    if train is None or _overlaps_training(subject):
        split = _new_split(subject, settings)
        designs = design_side(split, subject)
        source = subject.only(np.flatnonzero(designs)).as_reported()
        judging = subject.only(np.flatnonzero(~designs))
    else:
        judging = subject
        source = replace(
            subject,
            test=train,
            index=pd.RangeIndex(len(train)),
            weights=np.ones(len(train)),
            partitions=subject.train_partitions,
            clean=train.labels,  # The predictions follow below, for the chosen rows only.
            copies=None,
            persons=train.person_hashes,  # `only` numbers them.
        )
    if len(source.test) < FEWEST_ROWS or not judging.row_count:
        raise InputError(
            f"A design needs {FEWEST_ROWS} rows for each cell and others to judge it, and has "
            f"{len(source.test)} and {judging.row_count}. Add test rows, or give a training set."
        )
    chosen = stream(seed, "design rows").permutation(len(source.test))[:_MOST_DESIGN_ROWS]
    designing = source.only(np.sort(chosen))
    if split is None:
        designing = replace(designing, clean=designing.predict(np.arange(len(chosen)), {}))
    sample = Evaluator(judging, seed, settings.audit.confidence, None).sample.subject
    return designing, with_pooled_groups(sample), split


def held_out_rows(subject: Subject, splits: Sequence[RowSplit], settings: Settings) -> Subject:
    """Drop the test rows that may have designed a plan with one of these splits.

    A split that cannot be found again drops nothing, and is reported by `plan_findings`.
    """
    sides = [design_side(s, subject) for s in splits if not _why_lost(s, subject, settings)]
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
    findings = [*subject.findings, _HELD_OUT(rows=kept.row_count, left_out=count)]
    kept = replace(kept, train=subject.train, train_partitions=subject.train_partitions)
    return with_pooled_groups(replace(kept, dropped=[*subject.dropped, dropped], findings=findings))


def _overlaps_training(subject: Subject) -> bool:
    """Whether the test set has rows or people of the training set."""
    return any(f.code in (ROWS_IN_TRAINING.code, PEOPLE_IN_TRAINING.code) for f in subject.findings)


def _new_split(subject: Subject, settings: Settings) -> RowSplit:
    """Draw a key, and choose what is hashed: the person, or else the inputs that the model uses."""
    rng = stream(settings.audit.seed, "row split")
    key = int(rng.integers(2**31))
    share = min(0.5, float(f"{_MOST_DESIGN_ROWS / subject.row_count:.1g}"))
    if person := settings.data.person:
        return RowSplit(key=key, design_share=share, person=person)
    inputs = (*subject.test.columns(subject.domains), *_used_inputs(subject, rng))
    return RowSplit(key=key, design_share=share, columns=inputs)


def _used_inputs(subject: Subject, rng: np.random.Generator) -> list[str]:
    """Return the unprotected inputs that change some prediction when they are shuffled.

    A model may be handed a row number that it ignores, and that must not move a row to the other
    side. Of a wide table, a spread of the columns is enough to tell the rows apart.
    """
    names = subject.unprotected
    if len(names) > _MOST_PUBLIC_COLUMNS:
        # These are too many to try, so what may be a row number is left out untried.
        spread = subject.test.features[names[:: len(names) // _MOST_PUBLIC_COLUMNS]]
        return [name for name in spread if not _may_number_rows(spread[name])]
    rows, others = rng.integers(len(subject.test), size=(2, _PROBED_ROWS))
    frame, other = (subject.test.inputs(some, {}) for some in (rows, others))

    def is_used(name: str) -> bool:
        changed = frame.copy()
        changed[name] = other[name]
        classes = subject.classes.encode(subject.model.predict(changed, "randomised rows"))
        return bool((classes != subject.clean[rows]).any())

    return list(filter(is_used, names))


def _may_number_rows(column: pd.Series) -> bool:
    return column.is_unique and (column.dtype.kind != "f" or bool((column % 1 == 0).all()))


def _why_lost(split: RowSplit, subject: Subject, settings: Settings) -> str | None:
    """Say why a split cannot be found again in these rows, with the audit's `person` column."""
    if split.person and split.person != settings.data.person:
        return f"it was split by {split.person!r}, and `person` does not name that column"
    if absent := [name for name in split.columns if name not in subject.test.features]:
        return f"it was split by the column {absent[0]!r}, which this model does not take"
    if not split.person and subject.people < subject.row_count:
        return "it was split by row, so a person with several rows may be on both sides"
    return None


def design_side(split: RowSplit, subject: Subject) -> Bools:
    """Mark the test rows that may have designed the plan. All others are held out.

    Stored plans rest on this hash, so it must never change.
    """
    rows = subject.as_reported()
    identities = [rows.test.person_hashes] if split.person else _row_identities(split, rows)
    hashes = _combined([np.full(len(rows.test), split.key), *identities])
    designs = hashes / 2.0**64 < split.design_share
    if subject.copies is None:
        return designs
    # The copies of an already randomised row go with it.
    return np.isin(subject.copies.person, subject.copies.person[subject.reported][designs])


def _row_identities(split: RowSplit, subject: Subject) -> list[Array]:
    """Return each row's hash, and its place among the rows with that hash."""
    test = subject.test
    labels = _cell_hashes(pd.Series(subject.classes.values, dtype=object))[test.labels]
    hashes = _combined([labels, *(_cell_hashes(test.features[name]) for name in split.columns)])
    # Duplicates may still differ in group or weight. Sorting by those makes their order fixed.
    groups = [
        np.unique(list(map(repr, partition.values)), return_inverse=True)[1][partition.codes]
        for partition in subject.partitions
    ]
    in_order = pd.Series(hashes).take(np.lexsort([subject.weights, *groups[::-1]]))
    return [hashes, in_order.groupby(in_order).cumcount().sort_index().to_numpy(np.int64)]


def _combined(columns: Iterable[Array | None]) -> Array:
    """Hash several columns into one number for each row."""
    table = pd.DataFrame(dict(enumerate(columns)))
    return hash_array(hash_pandas_object(table, index=False).to_numpy())


def _cell_hashes(column: pd.Series) -> Array:
    """Hash a column so that a value is the same in any dtype or file: 1, 1.0, "1" and True."""
    if column.dtype.kind in "biuf":
        return _number_hashes(column.to_numpy(float, na_value=np.nan))
    codes = value_codes(column)
    distinct = column.iloc[np.unique(codes, return_index=True)[1]]
    pairs = zip(distinct, distinct.isna(), strict=True)
    values = [np.nan if is_missing else parsed(value) for value, is_missing in pairs]
    is_number = [isinstance(value, int | float) for value in values]
    cells = np.array([as_text(value) for value in values], dtype=object)
    numbers = np.array([v if kept else 0 for v, kept in zip(values, is_number, strict=True)], float)
    return np.where(is_number, _number_hashes(numbers), hash_array(cells))[codes]


def _number_hashes(numbers: Floats) -> Array:
    """Hash numbers. Fractions count to about five digits, as a file may have been rounded."""
    with np.errstate(over="ignore"):
        single = numbers.astype(np.float32) + np.float32(0)
    bits = single.view(np.uint32).astype(np.uint64)
    coarse = (bits + np.uint64(128)) >> np.uint64(8) << np.uint64(8)
    kept = np.where(single == np.round(single), bits, coarse)
    return hash_array(np.where(np.isnan(single), np.uint64(1), kept))


def plan_findings(
    candidates: Sequence[Candidate], subject: Subject, hashes: _Hashes, settings: Settings
) -> Iterator[Finding]:
    """Yield what may flatter the audited plans, or shows that they were made for another model.

    `subject` has all the test rows, also those that a plan does not hold out.
    """
    for candidate in filter(_fits_these_labels, candidates):
        accuracy = candidate.accuracy
        yield _BEATS_THE_MODEL(private=accuracy.private.value, clean=accuracy.clean)
    stored = [candidate.plan for candidate in candidates if candidate.plan]
    for plan in (Plan.model_validate(p) for i, p in enumerate(stored) if p not in stored[:i]):
        origin = plan.provenance
        yield from _about_design_rows(origin, subject, hashes["test"], settings)
        yield from threshold_findings(origin, subject.model)
        if origin.model and origin.model != hashes["model"]:
            loaded = getattr(origin, "loaded_model", None)
            if loaded is None or loaded != subject.model.fingerprint():
                from_training = _is_from_training_rows(origin)
                yield _OTHER_MODEL(hash=origin.model[:12], training_rows=from_training)
                rows, train = subject.row_count, subject.train
                is_same_count = origin.design_rows == rows < _MOST_DESIGN_ROWS
                if from_training and is_same_count and train is not None and len(train) != rows:
                    yield _SAME_COUNT(rows=rows)
        if _rows_are_decoded(subject.as_reported(), plan):
            yield _DECODED(plan=plan.hash[:12])


def _rows_are_decoded(subject: Subject, plan: Plan) -> bool:
    """Whether every test row holds a response to each part, and true values hardly would."""
    domains, coverage = subject.domains, 1.0
    for rule in plan_rules(plan, domains).parts:
        held = {name: subject.test.private[name].values for name in rule.columns}
        rows, responses = _records(held, domains), _records(rule.responses, domains)
        if len(rows.merge(responses)) < len(rows):
            return False
        size = math.prod(_domain_size(domains[name], rule.responses[name]) for name in held)
        coverage *= min(1, len(responses) / size)
    return coverage <= _MOST_COVERAGE and coverage ** len(subject.test) < _FALSE_ALARMS


def _records(columns: Mapping[str, Array], domains: Mapping[str, Domain]) -> pd.DataFrame:
    """Return the distinct rows, in single precision as a file may be, with one code for a gap."""
    codes = {n: c.clip(-1) for n, c in columns.items() if isinstance(domains[n], Categorical)}
    return pd.DataFrame({**columns, **codes}).astype("float32").drop_duplicates()


def _domain_size(domain: Domain, responses: Array) -> float:
    """Count a domain's values.

    A range counts in steps of the responses' last decimal, as true values may be that coarse.
    """
    if not isinstance(domain, Numeric):
        return len(domain.categories)
    for decimals in range(7):
        if np.allclose(responses, responses.round(decimals), rtol=1e-12, atol=0, equal_nan=True):
            return float(domain.span * 10**decimals + 1)
    return math.inf


def _content_hash(rows: Rows) -> str:
    """Hash all labels and private values, as the `design_tables` of a stored plan hold them."""
    table = pd.DataFrame(dict(enumerate(rows.private[n].values for n in sorted(rows.private))))
    with np.errstate(over="ignore"):  # Numbers near the largest float then count as infinite.
        table = table.round(9)
    each = hash_pandas_object(table.assign(label=rows.labels), index=False)
    return hashlib.sha256(np.sort(each.to_numpy()).tobytes()).hexdigest()


def _about_design_rows(
    origin: Origin, subject: Subject, test_hash: str | None, settings: Settings
) -> Iterator[Finding]:
    """Yield a finding if the rows that designed a plan may be among the test rows."""
    if origin.split:
        if reason := _why_lost(origin.split, subject, settings):
            yield _SPLIT_LOST(reason=reason)
    elif origin.design_tables:
        if {test_hash, _content_hash(subject.as_reported().test)} & set(origin.design_tables):
            yield _SEEN_ROWS(rows=origin.design_rows or 0)
    elif origin.design_rows and subject.train is None:
        yield _UNCHECKED(rows=origin.design_rows)
    elif origin.design_rows and _overlaps_training(subject):
        yield _SEEN_ROWS(rows=origin.design_rows)


def _fits_these_labels(candidate: Candidate) -> bool:
    """Whether a plan from training rows surely raises accuracy, and not merely by favouring the
    commonest class. Such a plan has no split, so this is the only sign of its own design rows."""
    if not candidate.plan or candidate.stage != "inference":
        return False
    origin = Origin(**candidate.plan.get("provenance", {}))
    raises_recall = sum(recall.loss for recall in candidate.classes.values()) < 0
    raises_accuracy = (candidate.accuracy_loss.upper or 0) < 0
    return _is_from_training_rows(origin) and raises_accuracy and raises_recall


def _is_from_training_rows(origin: Origin) -> bool:
    return bool(origin.design_rows) and not (origin.split or origin.design_tables)
