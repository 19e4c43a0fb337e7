"""Comparing what two audits spend and what they ask for, apart from their measurements.

It is a regression if people are less protected than they were, if the new audit asks less than the
old one did, or if it has a new serious finding. No tolerance applies to these. `other_changes`
lists whatever else differs, which never decides the verdict.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ldpaudit.comparison import matching
from ldpaudit.comparison.matching import Difference, Pair, exceeds, is_measured, same_rows
from ldpaudit.data.groups import FEW_PEOPLE, is_pool
from ldpaudit.gate.limits import binding_groupings
from ldpaudit.gate.rejudging import later_keys, stored_gate
from ldpaudit.schema.candidates import Candidate, Grouping
from ldpaudit.schema.result import Audit, PrivateColumn
from ldpaudit.text import as_typed, end_with_period, shortened


def _failed(name: str, message: str, kind: Any = "check", **place: Any) -> Difference:
    return Difference(verdict="fail", kind=kind, name=name, message=message, **place)


def _spent(
    name: str, words: str, was: float, now: float, pair: Pair | None = None, *, rose: bool = True
) -> Difference:
    """Record a change in a part of the privacy budget, which fails if it `rose`."""
    message = f"The {words} {'rose' if rose else 'went'} from {was:g} to {now:g}."
    row = _failed(name, message, kind="privacy", old=was, new=now, worse_by=now - was)
    return replace(row, verdict="fail" if rose else "pass", candidate=pair.name if pair else None)


def _risen_columns(pair: Pair) -> list[tuple[str, float, float]]:
    """List each column whose ε rose, with its old and its new ε."""
    was, now = pair.old.epsilon_by_column, pair.new.epsilon_by_column
    return [(c, was[c], now[c]) for c in was if c in now and exceeds(now[c], was[c])]


def _columns_may_rise(pair: Pair) -> bool:
    """A lower total may be spread in another way, and a joint plan gives each column the total."""
    return bool(pair.new.plan) or exceeds(pair.old.epsilon_total, pair.new.epsilon_total)


def protection(old: Audit, new: Audit, pairs: list[Pair]) -> Iterator[Difference]:
    """Compare each pair's total ε, and report every other loss of privacy.

    Those are more collections, an input that is no longer private, a column that was already
    randomised and now has a larger ε, and a rise in a candidate's δ or in the ε of one column.
    """
    before, after = old.collections_per_person, new.collections_per_person
    if after > before:
        yield _spent("collections", "number of collections", before, after)
    for name, column in old.setup.private.items():
        if {name, *(column.one_hot or ())}.intersection(new.setup.unprotected):
            change = "was private, and now reaches the model with no noise: its ε is infinite"
            yield _failed(f"epsilon[{name}]", f"{name} {change}.", "privacy")
    for name, was in old.setup.already_randomised.items():
        if exceeds(now := new.setup.already_randomised.get(name, 0), was):
            words = f"ε at which {name} was collected"
            yield _spent(f"already_randomised[{name}]", words, was, now)
    for pair in pairs:
        was, now = pair.old.epsilon_total, pair.new.epsilon_total
        yield _spent("epsilon_total", "total ε", was, now, pair, rose=exceeds(now, was))
        if not exceeds(now, was) and not _columns_may_rise(pair):
            for name, was, now in _risen_columns(pair):
                yield _spent(f"epsilon[{name}]", f"ε of {name}", was, now, pair)
        if pair.new.delta_total > pair.old.delta_total * (1 + 1e-9):
            yield _spent("delta_total", "total δ", pair.old.delta_total, pair.new.delta_total, pair)


def _loosened(key: str, was: object, now: object, effect: str = "") -> Difference:
    return _failed(key, f"{key} was loosened from {as_typed(was)} to {as_typed(now)}{effect}.")


def loosened_limits(old: Audit, new: Audit) -> Iterator[Difference]:
    """Report each limit that was dropped, loosened or made advisory."""
    before, after = stored_gate(old), stored_gate(new)
    # Both limits become numbers for the same rows, since "majority" depends on the rows.
    audit = old if new.candidates[0].accuracy.majority is None else new
    for metric in before.metrics():
        key, was, now = metric.key, getattr(before, metric.key), getattr(after, metric.key)
        if now is False:
            yield _failed(key, f"The check {key} = {as_typed(was)} was dropped.")
            continue
        _, old_limit = before.threshold(metric, audit.candidates[0], audit.setup)
        _, limit = after.threshold(metric, audit.candidates[0], audit.setup)
        is_looser = limit > old_limit if metric.comparison == "at most" else limit < old_limit
        if is_looser or (after.is_advisory(metric) and not before.is_advisory(metric)):
            yield _loosened(key, was, now)
        if metric.needs_positive and old.setup.positive != new.setup.positive:
            classes = f"the class {new.setup.positive} in place of {old.setup.positive}"
            yield _failed(key, f"The check {key} now judges {classes}.")
    for key, change in _changed(old.gate, new.gate):
        if key in later_keys(old):
            yield _failed(key, f"{change} Only a later ldpaudit can tell whether that is looser.")
    if after.allow_inconclusive and not before.allow_inconclusive:
        yield _loosened("allow_inconclusive", False, True)


def weaker_evidence(old: Audit, new: Audit) -> Iterator[Difference]:
    """Report each setting outside the gate that makes a pass easier to get."""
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


def dropped_checks(old: Audit, new: Audit, dropped: list[Candidate]) -> Iterator[Difference]:
    """Report the `dropped` candidates, and the groupings and groups that are no longer judged."""
    for candidate in dropped:
        is_audited = matching.identity(candidate) in map(matching.identity, new.candidates)
        how = "the gate no longer judges it" if is_audited else "it is not audited"
        message = f"A candidate's checks were dropped, since {how} and none took its place."
        yield _failed("candidate", message, candidate=candidate.name)
    # All candidates of a result have the same groups.
    pair, now_advisory = Pair(old.candidates[0], new.candidates[0]), _binding(old) - _binding(new)
    for name, grouping in pair.old.groupings.items():
        if name not in pair.groupings:
            message = f"The checks by {name} were dropped, since that grouping is not audited."
            yield _failed("groups", message, grouping=name)
        elif frozenset(grouping.columns) in now_advisory:
            message = f"The checks by {name} had to pass, and are now advisory."
            yield _failed("groups", message, grouping=name)
    for name, new_name in pair.groupings.items():
        yield from _lost_groups(pair.old.groupings[name], pair.new.groupings[new_name], old, new)


def _binding(audit: Audit) -> set[frozenset[str]]:
    groupings = audit.candidates[0].groupings.values()
    return binding_groupings(stored_gate(audit), [grouping.columns for grouping in groupings])


def _lost_groups(before: Grouping, after: Grouping, old: Audit, new: Audit) -> Iterator[Difference]:
    """Report each group that was judged and no longer is.

    That is only inconclusive in two cases. On other rows, a group within four standard deviations
    of the least size may fall under it by chance. On the same rows, bands that were cut anew have
    other names, and no check is lost unless there are fewer of them.
    """
    counts = [sum(map(is_measured, grouping.groups)) for grouping in (before, after)]
    were_cut_anew = same_rows(old, new) and counts[1] >= counts[0]
    sizes_are_fixed, name = same_rows(old, new) and not after.corrected, " & ".join(after.columns)
    has_pool = any(is_pool(group.values) for group in after.groups)
    for was, now in matching.match_groups(before, after):
        if is_measured(was) and not is_measured(now):
            is_far = was.rows - new.setup.min_group_size > 4 * math.sqrt(was.rows)
            # To name a group that was pooled would say that it has under ten people.
            group = None if (now.rows < FEW_PEOPLE if now else has_pool) else was.name
            who = "A group" if group is None else f"The group {group}"
            state = "is gone or pooled" if now is None else "has too few rows to judge"
            message = f"{who} of {name} was judged, and now {state}."
            row = _failed("group", message, grouping=name, group=group)
            is_sure = (sizes_are_fixed or is_far) and not were_cut_anew
            yield row if is_sure else replace(row, verdict="inconclusive")


def new_findings(old: Audit, new: Audit) -> Iterator[Difference]:
    """Report the serious findings and the acceptances that the old result did not have.

    A known code about another column is new, since one acceptance covers all columns. An old
    finding with no fields at all stands for every column.
    """
    before, after = (
        {(f.code, str(f.fields.get("column"))): f for f in a.findings if f.severity == "serious"}
        for a in (old, new)
    )
    any_column = {finding.code for finding in before.values() if not finding.fields}
    for (code, column), finding in after.items():
        if (code, column) not in before and code not in any_column:
            yield _failed(code, f"The serious finding {code} is new. {finding.message}", "finding")
    for code, reason in stored_gate(new).accept.items():
        if code not in stored_gate(old).accept:
            message = f"The finding {code} is newly accepted: {end_with_period(reason)}"
            yield _failed("accept", message)


_HASHED = {"model": "model", "test": "test data", "train": "training data", "config": "config"}
_LISTED_APART = {"features", "classes", "private"}
_NOT_SETTINGS = {"classes_in_test", "test_people", "dropped_rows", "has_scores"}
"""With `_LISTED_APART`, the fields of the setup that are not reported as changes of value."""


def other_changes(
    old: Audit, new: Audit, pairs: list[Pair], added: list[Candidate], said: set[str]
) -> Iterator[str]:
    """Describe what else differs. `said` has the keys that a regression has named already."""
    if old.verdict != new.verdict:
        yield f"The audit's own verdict went from {old.verdict} to {new.verdict}."
    for key, words in _HASHED.items():
        if old.provenance.hashes.get(key) != new.provenance.hashes.get(key):
            yield f"The {words} changed."
        elif key == "model" and old.provenance.hashes.get(key) is None:
            yield "The model has no hash, so it may have changed."
    yield from (line for key, line in _changed(_settings(old), _settings(new)) if key not in said)
    yield from _added_or_removed("Model inputs", old.setup.features, new.setup.features)
    yield from _added_or_removed("Classes", old.setup.classes, new.setup.classes)
    yield from _added_or_removed("Private columns", old.setup.private, new.setup.private)
    for name, column in new.setup.private.items():
        if (before := old.setup.private.get(name)) and (change := _domain_change(before, column)):
            yield f"The domain of {name} {change}."
    shared = Pair(old.candidates[0], new.candidates[0]).groupings.values()
    yield from _added_or_removed("Groupings", shared, new.candidates[0].groupings)
    yield from _added_or_removed("Judged candidates", [], [candidate.name for candidate in added])
    yield from dict.fromkeys(line for pair in pairs for line in _rule_changes(pair))
    for field, words in {"recommendation": "recommendation", "design": "designed plan"}.items():
        options = getattr(old, field), getattr(new, field)
        was, now = (f"{option.epsilon_total:.4g}" if option else "none" for option in options)
        if was != now:
            yield f"The total ε of the {words} went from {was} to {now}."
    known, codes = ([f.code for f in a.findings if f.severity == "serious"] for a in (old, new))
    yield from _added_or_removed("Serious findings", known, [c for c in codes if c in known])
    if old.candidates[0].id is None:
        yield "An earlier release wrote the old result, and only the figures it has are compared."
    versions = _changed(old.provenance.versions, new.provenance.versions)
    yield from (f"The version of {line}" for _, line in versions)


def _settings(audit: Audit) -> dict[str, Any]:
    """Collect the settings whose changes are reported, under their keys in the config."""
    setup = audit.setup.model_dump(mode="json", exclude=_LISTED_APART | _NOT_SETTINGS)
    runs = min((candidate.runs for candidate in audit.training), default=None)
    gate = stored_gate(audit).model_dump(mode="json")
    return setup | {"seed": audit.provenance.seed, "runs": runs} | gate


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """List each key whose value differs, with a sentence that says so."""
    for key in {**old, **new}:
        if (was := as_typed(old.get(key))) != (now := as_typed(new.get(key))):
            yield key, f"{key} went from {was} to {now}."


def _added_or_removed(words: str, old: Iterable[str], new: Iterable[str]) -> Iterator[str]:
    for verb, names, others in (("added", new, set(old)), ("removed", old, set(new))):
        if changed := [name for name in dict.fromkeys(names) if name not in others]:
            yield f"{words} {verb}: {shortened(changed, most=6)}."


def _domain_change(old: PrivateColumn, new: PrivateColumn) -> str | None:
    """Say how a domain changed. No category is named, since it may hold very few people."""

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


def _rule_changes(pair: Pair) -> Iterator[str]:
    """Say how the new candidate's rules differ from those of the one that it stands for."""
    old, new = pair.old, pair.new
    if pair.name != new.name:
        yield f"The candidate {old.name} was replaced by {new.name}."
    elif old.plan != new.plan:
        yield f"The plan of {new.name} is another one."
    elif old.id != new.id if old.id and new.id else old.epsilon_by_column != new.epsilon_by_column:
        yield f"The rules of {new.stage}, {new.kind} changed."
    if old.asks != new.asks:
        change = "now asks" if new.asks else "no longer asks"
        yield f"The candidate {new.name} {change} each person a question from the server."
    if old.asked is not None and new.asked is not None and abs(old.asked - new.asked) >= 0.001:
        yield f"The share of people asked went from {old.asked:.1%} to {new.asked:.1%}."
    was, now = ((candidate.plan or {}).get("collections", 1) for candidate in (old, new))
    if old.plan and new.plan and was != now:
        yield f"The collections that the plan's client allows went from {was} to {now}."
    for column, was, now in _risen_columns(pair) if _columns_may_rise(pair) else ():
        yield f"In {new.name}, the ε of {column} alone rose from {was:g} to {now:g}."
