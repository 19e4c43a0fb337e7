"""Which candidate, grouping and group of the new result stands for each of the old.

The things that were compared, and how each came out.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.pooling import unpooled
from ldpaudit.errors import InputError
from ldpaudit.gate.rejudging import stored_gate
from ldpaudit.schema.candidates import Candidate, Group, Grouping
from ldpaudit.schema.result import Audit, Verdict

Kind = Literal["figure", "privacy", "check", "finding"]
LARGE_FALL = 0.1
"""A figure that is worse by more than this blocks a pass, even where that may be chance."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A row of `Comparison.to_frame`."""

    verdict: Verdict
    """Inconclusive where it may be a regression."""
    kind: Kind
    candidate: str | None = None
    name: str
    """Of the figure or the key."""
    grouping: str | None = None
    group: str | None = None
    label: str | None = None
    """The class, for a recall."""
    old: float | None = None
    new: float | None = None
    worse_by: float | None = None
    """Negative where it is better."""
    worse_by_lower: float | None = None
    worse_by_upper: float | None = None
    message: str

    @property
    def is_large_but_unsure(self) -> bool:
        return self.verdict == "inconclusive" and (self.worse_by or 0) > LARGE_FALL

    @property
    def title(self) -> str:
        parts = {"": self.name, "by ": self.grouping, "for ": self.group, "class ": self.label}
        return " ".join(word + part for word, part in parts.items() if part is not None)

    @property
    def line(self) -> str:
        return f"{self.message} ({self.candidate})" if self.candidate else self.message


@dataclass(frozen=True)
class Differences:
    """All that the outputs are made from."""

    title: str
    tolerance: float
    candidates: int
    rows: list[Difference]
    changes: list[str]

    @property
    def regressions(self) -> list[Difference]:
        return [row for row in self.rows if row.verdict == "fail"]

    @property
    def unsettled(self) -> list[Difference]:
        return [row for row in self.rows if row.verdict == "inconclusive"]

    @property
    def verdict(self) -> Verdict:
        if self.regressions:
            return "fail"
        return "inconclusive" if any(row.is_large_but_unsure for row in self.rows) else "pass"


# A plan's whole weights leave its ε a little under the round number.
_EPSILON_ROUNDING = 1e-4


@dataclass(frozen=True)
class Pair:
    old: Candidate
    new: Candidate

    @property
    def name(self) -> str:
        same = _named(self.old) == _named(self.new)
        return self.new.name if same else f"{self.new.name}, in place of {self.old.name}"


@dataclass(frozen=True)
class Matching:
    """Of the judged candidates."""

    pairs: list[Pair]
    dropped: list[Candidate]
    added: list[Candidate]


def exceeds(epsilon: float, other: float) -> bool:
    return epsilon > other + _EPSILON_ROUNDING


def same_rows(old: Audit, new: Audit) -> bool:
    test = old.provenance.hashes.get("test")
    return test is not None and test == new.provenance.hashes.get("test")


def require_related(old: Audit, new: Audit) -> None:
    was, now = old.setup, new.setup
    renamed = set(was.classes) == set(now.classes) and was.private.keys() & now.private.keys()
    if was.label != now.label and not renamed:
        reason = f"one predicts {was.label!r} and the other {now.label!r}"
    elif not set(was.features) & set(now.features):
        reason = "their models share no input"
    elif not {c.stage for c in old.candidates} & {c.stage for c in new.candidates}:
        reason = f"one audits {old.candidates[0].stage} and the other {new.candidates[0].stage}"
    else:
        return
    raise InputError(
        f"The results have nothing in common: {reason}. Give two audits of the same task."
    )


def judged(audit: Audit) -> list[Candidate]:
    """Those with checks; under a gate with no limits, those that it selects."""
    keys, gate = {c.candidate_key for c in (*audit.checks, *audit.unsettled)}, stored_gate(audit)
    return [c for c in audit.candidates if (c.key in keys if keys else gate.judges(c))]


def _role(candidate: Candidate) -> Hashable:
    """A candidate can take another's place only where the same things are randomised."""
    choices = candidate.choices
    return candidate.stage, choices.get("setting"), choices.get("serve")


def _series(candidate: Candidate) -> Hashable:
    return _role(candidate), candidate.mechanism, getattr(candidate, "correction", None)


def _named(candidate: Candidate) -> Hashable:
    """All that a result without ids says of it. Namesakes pair off in their order."""
    return _series(candidate), candidate.epsilon


def is_audited(candidate: Candidate, audit: Audit) -> bool:
    return _named(candidate) in map(_named, audit.candidates)


def match(old: Audit, new: Audit) -> Matching:
    """By id, then by name. What is left may be replaced by a candidate that is newly judged."""
    left, free = dict(enumerate(judged(old))), dict(enumerate(judged(new)))
    pairs: dict[int, Pair] = {}
    keys: list[Callable[[Candidate], Hashable]] = [lambda c: c.id, _named, _series, _role]
    for key in keys:
        for at, was in sorted(left.items(), key=lambda item: -item[1].epsilon_total):
            if key(was) is None or not (alike := [n for n in free if key(free[n]) == key(was)]):
                continue
            # The nearest ε that is no dearer, if there is one.
            totals = {n: free[n].epsilon_total for n in alike}
            ranks = [
                (exceeds(total, was.epsilon_total), abs(total - was.epsilon_total), n)
                for n, total in totals.items()
            ]
            pairs[at] = Pair(left.pop(at), free.pop(min(ranks)[-1]))
    return Matching([pairs[at] for at in sorted(pairs)], [*left.values()], [*free.values()])


def groupings_of(candidate: Candidate) -> dict[frozenset[str], Grouping]:
    """The order of a crossing's columns does not matter."""
    return {frozenset(grouping.columns): grouping for grouping in candidate.groupings.values()}


@dataclass(frozen=True)
class GroupingPair:
    old: Grouping
    new: Grouping

    @property
    def name(self) -> str:
        return " & ".join(self.new.columns)

    def groups(self) -> list[tuple[Group, Group | None]]:
        """Each old group, with the new one of the same values. A few people who join a group, as
        in "Male and others", do not make it another one."""

        def key(grouping: Grouping, group: Group) -> Hashable:
            return frozenset(zip(grouping.columns, map(unpooled, group.values), strict=True))

        now = {key(self.new, group): group for group in self.new.groups}
        return [(g, now.get(key(self.old, g))) for g in self.old.groups]

    def names_few_people(self, text: str) -> bool:
        """Only a result of an earlier release can hold such a group."""
        return any(group.rows < FEW_PEOPLE and group.name in text for group in self.new.groups)


def has_figures(group: Group | None) -> bool:
    return group is not None and not (group.small or group.swamped or group.rows < FEW_PEOPLE)


def shared_groupings(pair: Pair) -> list[GroupingPair]:
    now = groupings_of(pair.new)
    return [GroupingPair(was, now[k]) for k, was in groupings_of(pair.old).items() if k in now]
