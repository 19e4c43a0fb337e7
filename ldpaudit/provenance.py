"""The record of what was audited, with what, and when."""

import hashlib
import platform
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.tables import Table
from ldpaudit.data.values import as_text
from ldpaudit.mechanisms import Numeric
from ldpaudit.mechanisms.plan import Budget
from ldpaudit.models.estimator_parts import parts
from ldpaudit.options import Training
from ldpaudit.schema import PrivateColumn, Provenance, Setup
from ldpaudit.subject import Subject
from ldpaudit.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn")


def table_hash(table: Table) -> str:
    if table.file_hash is not None:
        return table.file_hash
    if table.layout.pixels:
        return _arrays_hash(table)
    try:
        cells = pd.util.hash_pandas_object(table.frame, index=False)
    except TypeError:  # Cells such as lists have no hash of their own.
        cells = pd.util.hash_pandas_object(table.frame.astype(str), index=False)
    return hashlib.sha256(repr(list(table.frame)).encode() + cells.to_numpy().tobytes()).hexdigest()


def _arrays_hash(table: Table) -> str:
    """An array at a time, since images have too many columns to take one by one."""
    digest = hashlib.sha256()
    for name, shape in table.layout.shapes.items():
        part = table.frame[table.layout.columns([name])]
        cells = part.to_numpy()
        digest.update(repr((name, len(cells), shape, cells.dtype.str)).encode())
        if cells.dtype.kind not in "biuf":
            cells = pd.util.hash_pandas_object(part, index=False).to_numpy()
        digest.update(np.ascontiguousarray(cells).data)
    return digest.hexdigest()


def with_files(hashes: Mapping[str, str | None], files: Mapping[str, str]) -> dict[str, str | None]:
    """Add the files that each role's rows name. Rows split off the test table count toward it."""
    joined = dict(hashes)
    for role, digest in files.items():
        table = role if hashes[role] else "test"
        joined[table] = hashlib.sha256(f"{joined[table]}{digest}".encode()).hexdigest()
    return joined


def settings_hash(training: Training, *others: object) -> str:
    """A `fit` function counts by its name, as its address differs from process to process."""
    fit = getattr(training.fit, "__qualname__", type(training.fit).__qualname__)
    return hashlib.sha256(repr((dict(training) | {"fit": fit}, *others)).encode()).hexdigest()


def provenance(subject: Subject, seed: int, hashes: dict[str, str | None]) -> Provenance:
    versions = {"ldpaudit": __version__, "python": platform.python_version()}
    recipe = subject.model.recipe
    trained_with = (
        [type(p).__module__.partition(".")[0] for p in parts(recipe.estimator) if hasattr(p, "fit")]
        if recipe
        else []
    )
    for name in (*_LIBRARIES, *subject.model.libraries(), *trained_with):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions["scikit-learn" if name == "sklearn" else name] = str(version)
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return Provenance(versions=versions, seed=seed, hashes=hashes, time=time)


def setup(subject: Subject, budget: Budget, confidence: float, min_group_size: int) -> Setup:
    classes = [as_text(value) for value in subject.classes.values]
    private = {}
    for name, columns in subject.layout.gather(subject.domains).items():
        domain = subject.domains[columns[0]]
        facts: dict[str, Any] = {"inferred": name in subject.inferred}
        if len(columns) > 1:
            facts |= {"elements": len(columns), "shape": list(subject.layout.shapes[name])}
        private[name] = (
            PrivateColumn(range=(domain.low, domain.high), integer=domain.integer, **facts)
            if isinstance(domain, Numeric)
            else PrivateColumn(categories=list(map(as_text, domain.categories)), **facts)
        )
    return Setup(
        model=subject.model.description,
        features=list(subject.layout.gather(subject.test.features.columns)),
        label=subject.label,
        classes=classes,
        classes_in_test=len(np.unique(subject.test.labels)),
        positive=None if subject.positive is None else classes[subject.positive],
        test_rows=len(subject.test),
        train_rows=None if subject.train is None else len(subject.train),
        dropped_rows=subject.dropped,
        private=private,
        budget=budget,
        confidence=confidence,
        min_group_size=min_group_size,
    )
