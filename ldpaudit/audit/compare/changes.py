"""What else differs between two results. None of it decides the verdict."""

from collections.abc import Iterator, Mapping
from typing import Any

from ldpaudit.audit.compare.matching import Matching, Pair, groupings_of
from ldpaudit.audit.compare.privacy import columns_may_rise, dearer_columns
from ldpaudit.gate.consistency import stored_gate
from ldpaudit.schema.result import Audit
from ldpaudit.schema.setup import PrivateColumn
from ldpaudit.text import as_typed, shortened

_HASHED = {"model": "model", "test": "test data", "train": "training data", "config": "config"}
_SETUP = {
    "model",
    "label",
    "positive",
    "test_rows",
    "train_rows",
    "budget",
    "inference_budget",
    "weights",
    "person",
    "already_randomised",
    "collections",
    "confidence",
    "min_group_size",
}
_MOST_NAMES = 6


def other_changes(old: Audit, new: Audit, matching: Matching, said: set[str]) -> Iterator[str]:
    """`said` has the keys that a regression has named already."""
    if old.verdict != new.verdict:
        yield f"The audit's own verdict went from {old.verdict} to {new.verdict}."
    for key, words in _HASHED.items():
        was, now = (audit.provenance.hashes.get(key) for audit in (old, new))
        if was != now:
            yield f"The {words} changed."
        elif was is None and key == "model":
            yield "The model has no hash, so it may have changed."
    yield from _keys(_settings(old), _settings(new), said)
    yield from _lists("Model inputs", old.setup.features, new.setup.features)
    yield from _lists("Classes", old.setup.classes, new.setup.classes)
    yield from _lists("Private columns", [*old.setup.private], [*new.setup.private])
    for name, column in new.setup.private.items():
        if (before := old.setup.private.get(name)) and (change := _domain(before, column)):
            yield f"The domain of {name} {change}."
    known = groupings_of(old.candidates[0])
    added = [g.columns for key, g in groupings_of(new.candidates[0]).items() if key not in known]
    yield from _lists("Groupings", [], [" & ".join(columns) for columns in added])
    yield from _lists("Judged candidates", [], [candidate.name for candidate in matching.added])
    yield from dict.fromkeys(line for pair in matching.pairs for line in _rules(pair))
    for words, options in (
        ("recommendation", (old.recommendation, new.recommendation)),
        ("designed plan", (old.design, new.design)),
    ):
        was, now = (f"{option.epsilon_total:.4g}" if option else "none" for option in options)
        if was != now:
            yield f"The total ε of the {words} went from {was} to {now}."
    serious = [[f.code for f in a.findings if f.severity == "serious"] for a in (old, new)]
    yield from _lists("Serious findings", serious[0], [c for c in serious[1] if c in serious[0]])
    if old.candidates[0].id is None:
        yield "An earlier release wrote the old result, and only the figures it has are compared."
    yield from _keys(_versions(old), _versions(new), set())


def _settings(audit: Audit) -> dict[str, Any]:
    return {
        **audit.setup.model_dump(mode="json", include=_SETUP),
        "seed": audit.provenance.seed,
        "runs": min((candidate.runs for candidate in audit.training), default=None),
        **stored_gate(audit).model_dump(mode="json"),
    }


def _versions(audit: Audit) -> dict[str, str]:
    return {f"The version of {name}": own for name, own in audit.provenance.versions.items()}


def _keys(old: Mapping[str, Any], new: Mapping[str, Any], said: set[str]) -> Iterator[str]:
    for key in {**old, **new}:
        if key not in said and (was := as_typed(old.get(key))) != (now := as_typed(new.get(key))):
            yield f"{key} went from {was} to {now}."


def _lists(words: str, old: list[str], new: list[str]) -> Iterator[str]:
    for verb, own, others in (("added", new, set(old)), ("removed", old, set(new))):
        if names := [name for name in dict.fromkeys(own) if name not in others]:
            yield f"{words} {verb}: {shortened(names, _MOST_NAMES)}."


def _domain(old: PrivateColumn, new: PrivateColumn) -> str | None:
    """Categories go unnamed, since one may be a group of very few people."""

    def words(column: PrivateColumn) -> str:
        if column.range is None:
            return f"{len(column.categories or [])} categories"
        low, high = column.range
        return f"[{low:.12g}, {high:.12g}]" + " in whole numbers" * column.integer

    if words(old) != words(new):
        return f"went from {words(old)} to {words(new)}"
    if set(old.categories or []) != set(new.categories or []):
        return "has other categories"
    return None if (old.shape, old.one_hot) == (new.shape, new.one_hot) else "has another shape"


def _rules(pair: Pair) -> Iterator[str]:
    old, new = pair.old, pair.new
    if pair.name != new.name:
        yield f"The candidate {old.name} was replaced by {new.name}."
    elif old.plan != new.plan:
        yield f"The plan of {new.name} is another one."
    else:
        # Another release may word the same rule in another way.
        has_ids = old.id is not None and new.id is not None
        if old.id != new.id if has_ids else old.epsilon_by_column != new.epsilon_by_column:
            yield f"The rules of {new.stage}, {new.kind} changed."
    if columns_may_rise(pair):
        for column, (was, now) in dearer_columns(pair).items():
            yield f"In {new.name}, the ε of {column} alone rose from {was:g} to {now:g}."
