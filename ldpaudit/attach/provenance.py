"""Records in a result or a plan what was audited, with which versions, and when.

A threshold is part of the decision that is audited. A plan keeps what matters to one decision, so
it records the threshold that it was made under, and a later audit compares that with the model's.
"""

import hashlib
import platform
import sys
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.domains import Numeric
from ldpaudit.errors import InputError
from ldpaudit.models import Model
from ldpaudit.models.sklearn.parts import parts
from ldpaudit.plans.plan import Origin
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import PrivateColumn, Provenance, Setup
from ldpaudit.schema.settings import Settings, Training
from ldpaudit.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn")

_OTHER_THRESHOLD = FindingKind.warning(
    "plan_for_other_threshold",
    "The plan was made under another `threshold`, or for another positive class",
    "The plan was made for {made_for}, and is audited here for {audited}. The figures are right "
    "for this decision, but a plan that is designed for it may need less ε.",
)


def settings_hash(training: Training, *others: object) -> str:
    """Hash the settings. A `fit` function counts by its name, as its address varies by process."""
    fit = getattr(training.fit, "__qualname__", type(training.fit).__qualname__)
    return hashlib.sha256(repr((dict(training) | {"fit": fit}, *others)).encode()).hexdigest()


def provenance(subject: Subject, seed: int, hashes: dict[str, str | None]) -> Provenance:
    """Record the time, the seed, the hashes, and the versions of the libraries in use."""
    versions = {"ldpaudit": __version__, "python": platform.python_version()}
    recipe = subject.model.recipe
    steps = parts(recipe.estimator) if recipe else []
    trained_with = [type(s).__module__.partition(".")[0] for s in steps if hasattr(s, "fit")]
    for name in (*_LIBRARIES, *subject.model.libraries(), *trained_with):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions["scikit-learn" if name == "sklearn" else name] = str(version)
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return Provenance(versions=versions, seed=seed, hashes=hashes, time=time)


def origin(method: str, model: Model, hashes: Mapping[str, str | None], **design: Any) -> Origin:
    """Record how a plan was made, and for which model.

    Beside the model's hash it holds a fingerprint, which is the same whether the model came as a
    file or as the loaded object, and any threshold.
    """
    design |= {"loaded_model": model.fingerprint()} | threshold_record(model)
    return Origin(made_by=f"ldpaudit {__version__}", method=method, model=hashes["model"], **design)


def setup(subject: Subject, settings: Settings) -> Setup:
    """Describe the model, the data and the private columns, for the result's `setup`."""
    classes = [as_text(value) for value in subject.classes.values]
    private = {}
    for name, columns in subject.layout.gather(subject.domains).items():
        domain = subject.domains[columns[0]]
        facts: dict[str, Any] = {"inferred": name in subject.inferred}
        if len(columns) > 1:
            facts |= {"elements": len(columns), "shape": list(subject.layout.shapes[name])}
        if isinstance(domain, Numeric):
            facts |= {"range": (domain.low, domain.high), "integer": domain.integer}
        else:
            facts["categories"] = list(map(as_text, domain.categories))
            facts["one_hot"] = domain.one_hot and list(domain.one_hot)
        private[name] = PrivateColumn(**facts)
    return Setup(
        model=subject.model.description,
        features=list(subject.layout.gather(subject.test.features.columns)),
        label=subject.label,
        classes=classes,
        classes_in_test=len(np.unique(subject.test.labels)),
        positive=None if subject.positive is None else classes[subject.positive],
        threshold=settings.data.threshold,
        has_scores=bool(subject.score_kind),
        test_rows=subject.row_count,
        person=settings.data.person,
        test_people=None if subject.persons is None else subject.people,
        train_rows=None if subject.train is None else len(subject.train),
        dropped_rows=subject.dropped,
        private=private,
        budget=settings.audit.budget,
        weights=settings.data.weights,
        already_randomised={name: column.epsilon for name, column in subject.collected.items()},
        collections=settings.audit.collections or 1,
        confidence=settings.audit.confidence,
        min_group_size=settings.data.min_group_size,
    )


def threshold_record(model: Model) -> dict[str, Any]:
    """Return the keys of a plan's provenance that state the threshold. Without one, it has none."""
    if not (model.threshold and model.scored_classes):
        return {}
    positive = as_text(model.scored_classes[model.threshold.positive])
    return {"threshold": model.threshold.value, "positive": positive}


def threshold_findings(origin: Origin, model: Model) -> Iterator[Finding]:
    """Yield a finding if the audit made this plan under another threshold than the model has."""
    made_for, audited = _in_words(origin.model_extra or {}), _in_words(threshold_record(model))
    if origin.made_by and made_for != audited:
        yield _OTHER_THRESHOLD(made_for=made_for, audited=audited)


def check_same_threshold(origin: Origin, model: Model) -> None:
    """Refuse to audit a plan that asks under another threshold than its `ask` would follow."""
    made_for, audited = _in_words(origin.model_extra or {}), _in_words(threshold_record(model))
    if made_for != audited:
        raise InputError(
            f"The plan writes its questions for {made_for}, and the audit is for {audited}. Set "
            "`threshold` and `positive` as the plan has them, or design another plan."
        )


def _in_words(record: dict[str, Any]) -> str:
    if "threshold" not in record:
        return "the model's `predict`"
    return f"a threshold of {record['threshold']} on the class {record.get('positive')}"
