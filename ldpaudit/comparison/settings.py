"""What else differs between two results. None of it decides the verdict.

Whether people are less protected than they were. No tolerance applies.

Whether the new audit asks less than the old one did.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ldpaudit.comparison.matching import (
    Difference,
    GroupingPair,
    Matching,
    Pair,
    exceeds,
    groupings_of,
    has_figures,
    is_audited,
    same_rows,
    shared_groupings,
)
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.pooling import is_pool
from ldpaudit.gate.rejudging import later_keys, stored_gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.metrics.metric import Metric
from ldpaudit.schema.candidates import Group
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Audit, PrivateColumn
from ldpaudit.text import as_typed, end_with_period, shortened


def _spent(
    name: str, words: str, was: float, now: float, rose: bool, pair: Pair | None
) -> Difference:
    return Difference(
        verdict="fail" if rose else "pass",
        kind="privacy",
        candidate=pair.name if pair else None,
        name=name,
        old=was,
        new=now,
        worse_by=now - was,
        message=f"The {words} {'rose' if rose else 'went'} from {was:g} to {now:g}.",
    )


def dearer_columns(pair: Pair) -> dict[str, tuple[float, float]]:
    was, now = pair.old.epsilon_by_column, pair.new.epsilon_by_column
    return {c: (was[c], now[c]) for c in was if c in now and exceeds(now[c], was[c])}


def columns_may_rise(pair: Pair) -> bool:
    """A lower total may be spread in another way, and a joint plan gives each column the total."""
    return bool(pair.new.plan) or exceeds(pair.old.epsilon_total, pair.new.epsilon_total)


def budgets(pair: Pair) -> Iterator[Difference]:
    was, now = pair.old.epsilon_total, pair.new.epsilon_total
    yield _spent("epsilon_total", "total ε", was, now, exceeds(now, was), pair)
    if not exceeds(now, was) and not columns_may_rise(pair):
        for column, (was, now) in dearer_columns(pair).items():
            yield _spent(f"epsilon[{column}]", f"ε of {column}", was, now, True, pair)
    was, now = pair.old.delta_total, pair.new.delta_total
    if now > was * (1 + 1e-9):
        yield _spent("delta_total", "total δ", was, now, True, pair)


def protection(old: Audit, new: Audit) -> Iterator[Difference]:
    """What a candidate's own total does not show: more collections, a column that is no longer
    private, and a column that was collected with more ε."""
    before, after = old.collections_per_person, new.collections_per_person
    if after > before:
        yield _spent("collections", "number of collections", before, after, True, None)
    exposed = set(new.setup.unprotected)
    for name, column in old.setup.private.items():
        if exposed & {name, *(column.one_hot or ())}:
            message = (
                f"{name} was private, and now reaches the model with no noise: its ε is infinite."
            )
            yield Difference(
                verdict="fail", kind="privacy", name=f"epsilon[{name}]", message=message
            )
    for name, was in old.setup.already_randomised.items():
        if exceeds(now := new.setup.already_randomised.get(name, 0), was):
            words = f"ε at which {name} was collected"
            yield _spent(f"already_randomised[{name}]", words, was, now, True, None)


def _failed(name: str, message: str, **place: Any) -> Difference:
    return Difference(verdict="fail", kind="check", name=name, message=message, **place)


def _loosened(key: str, was: object, now: object, effect: str = "") -> Difference:
    return _failed(key, f"{key} was loosened from {as_typed(was)} to {as_typed(now)}{effect}.")


def loosened_checks(old: Audit, new: Audit, matching: Matching) -> Iterator[Difference]:
    yield from _limits(old, new)
    yield from _evidence(old, new)
    for candidate in matching.dropped:
        how = "the gate no longer judges it" if is_audited(candidate, new) else "it is not audited"
        message = f"A candidate's checks were dropped, since {how} and none took its place."
        yield _failed("candidate", message, candidate=candidate.name)
    yield from _groupings(old, new)
    # All candidates of a result have the same groups.
    for groupings in shared_groupings(Pair(old.candidates[0], new.candidates[0])):
        yield from _lost_groups(groupings, old, new)


def _limits(old: Audit, new: Audit) -> Iterator[Difference]:
    before, after = stored_gate(old), stored_gate(new)
    for figure in before.figures():
        was, now = getattr(before, figure.key), getattr(after, figure.key)
        if now is False:
            yield _failed(figure.key, f"The check {figure.key} = {as_typed(was)} was dropped.")
        elif _is_looser(figure, before.limit(figure), after.limit(figure), old, new) or (
            after.is_advisory(figure) and not before.is_advisory(figure)
        ):
            yield _loosened(figure.key, was, now)
        if figure.needs_positive and now is not False and old.setup.positive != new.setup.positive:
            classes = f"the class {new.setup.positive} in place of {old.setup.positive}"
            yield _failed(figure.key, f"The check {figure.key} now judges {classes}.")
    for key in later_keys(old):
        if as_typed(was := old.gate[key]) != as_typed(now := new.gate.get(key)):
            yield _failed(
                key,
                f"{key} went from {as_typed(was)} to {as_typed(now)}, and only a later ldpaudit "
                "can tell whether that is looser.",
            )
    if after.allow_inconclusive and not before.allow_inconclusive:
        yield _loosened("allow_inconclusive", False, True)


def _is_looser(figure: Metric, was: Any, now: Any, old: Audit, new: Audit) -> bool:
    """Both limits become numbers for the same rows, as "majority" depends on them."""
    audit = old if new.candidates[0].accuracy.majority is None else new
    candidate = audit.candidates[0]
    before, after = (
        figure.judged_by(limit, candidate).threshold(limit, audit.setup, candidate)
        for limit in (was, now)
    )
    return after > before if figure.comparison == "at most" else after < before


def _evidence(old: Audit, new: Audit) -> Iterator[Difference]:
    was, now = old.setup, new.setup
    if now.confidence < was.confidence:
        yield _loosened("confidence", was.confidence, now.confidence)
    if now.min_group_size > was.min_group_size and old.candidates[0].groupings:
        sizes = was.min_group_size, now.min_group_size
        yield _loosened("min_group_size", *sizes, ", which judges fewer groups")
    if was.person and not now.person:
        yield _loosened("person", was.person, now.person, ", which takes each row for a person")
    if same_rows(old, new):
        for name in sorted(was.already_randomised.keys() - now.already_randomised.keys()):
            message = f"The randomised column {name} is now taken as true, which hides disparity."
            yield _failed(f"already_randomised[{name}]", message)


def _groupings(old: Audit, new: Audit) -> Iterator[Difference]:
    was, now = groupings_of(old.candidates[0]), groupings_of(new.candidates[0])
    before, after = (
        binding_groupings(stored_gate(audit), [grouping.columns for grouping in own.values()])
        for audit, own in ((old, was), (new, now))
    )
    for columns, grouping in was.items():
        name = " & ".join(grouping.columns)
        if columns not in now:
            message = f"The checks by {name} were dropped, since that grouping is not audited."
            yield _failed("groups", message, grouping=name)
        elif columns in before - after:
            message = f"The checks by {name} had to pass, and are now advisory."
            yield _failed("groups", message, grouping=name)


def _lost_groups(groupings: GroupingPair, old: Audit, new: Audit) -> Iterator[Difference]:
    """On other rows, a group near the least size may drop under it by chance. Bands that are cut
    anew lose their names, but no checks unless they are fewer."""
    counts = [sum(map(has_figures, own.groups)) for own in (groupings.old, groupings.new)]
    were_cut_anew = same_rows(old, new) and counts[1] >= counts[0]

    def is_no_chance(group: Group) -> bool:
        spare = group.rows - new.setup.min_group_size
        return (same_rows(old, new) and not groupings.new.corrected) or spare > 4 * math.sqrt(
            group.rows
        )

    has_pool = any(is_pool(group.values) for group in groupings.new.groups)
    for was, now in groupings.groups():
        if has_figures(now) or not has_figures(was):
            continue
        # To name a group that was pooled would say that it has under ten people.
        is_unnamed = now.rows < FEW_PEOPLE if now else has_pool
        who = "A group" if is_unnamed else f"The group {was.name}"
        state = "is gone or pooled" if now is None else "has too few rows to judge"
        yield Difference(
            verdict="fail" if is_no_chance(was) and not were_cut_anew else "inconclusive",
            kind="check",
            name="group",
            grouping=groupings.name,
            group=None if is_unnamed else was.name,
            message=f"{who} of {groupings.name} was judged, and now {state}.",
        )


def new_findings(old: Audit, new: Audit) -> Iterator[Difference]:
    """Serious findings and acceptances that the old result did not have.

    A known finding about another column is new, since one acceptance covers them all.
    """

    def serious(audit: Audit) -> dict[tuple[str, str], Finding]:
        findings = (finding for finding in audit.findings if finding.severity == "serious")
        return {(f.code, str(f.fields.get("column"))): f for f in findings}

    known = serious(old)
    # The first release stored no fields, so its findings stand for every column.
    any_column = {finding.code for finding in known.values() if not finding.fields}
    for key, finding in serious(new).items():
        if key not in known and finding.code not in any_column:
            message = f"The serious finding {finding.code} is new. {finding.message}"
            yield Difference(verdict="fail", kind="finding", name=finding.code, message=message)
    for code, reason in stored_gate(new).accept.items():
        if code not in stored_gate(old).accept:
            yield _failed(
                "accept", f"The finding {code} is newly accepted: {end_with_period(reason)}"
            )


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
