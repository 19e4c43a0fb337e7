"""Whether the new audit asks less than the old one did."""

import math
from collections.abc import Iterator
from typing import Any

from ldpaudit.audit.compare.differences import Difference
from ldpaudit.audit.compare.matching import (
    GroupingPair,
    Matching,
    Pair,
    groupings_of,
    has_figures,
    is_audited,
    same_rows,
    shared_groupings,
)
from ldpaudit.data.pooling import is_pool
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.figures.figure import Figure
from ldpaudit.gate.consistency import later_keys, stored_gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.groups import Group
from ldpaudit.schema.result import Audit
from ldpaudit.text import as_typed, stopped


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


def _is_looser(figure: Figure, was: Any, now: Any, old: Audit, new: Audit) -> bool:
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
            yield _failed("accept", f"The finding {code} is newly accepted: {stopped(reason)}")
