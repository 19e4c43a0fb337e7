"""Pairing the candidates, groupings and groups of two results, and the record of a difference.

Two audits of one task rarely list the same things in the same order. Candidates are paired by
what they are, groupings by their columns, and groups by their values.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

from ldpaudit.data.groups import FEW_PEOPLE, unpooled
from ldpaudit.errors import InputError
from ldpaudit.gate.rejudging import stored_gate
from ldpaudit.schema.candidates import Candidate, Group, Grouping
from ldpaudit.schema.result import Audit, Verdict

LARGE_FALL = 0.1
"""A metric that is worse by more than this blocks a pass, even where that may be chance."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One thing that was compared, and how it came out. It is a row of `Comparison.to_frame`."""

    verdict: Verdict
    """It is "fail" for a regression, and "inconclusive" for something that may be one."""
    kind: Literal["figure", "privacy", "check", "finding"]
    candidate: str | None = None
    name: str
    """The name of the metric, the key or the finding."""
    grouping: str | None = None
    group: str | None = None
    label: str | None = None
    """The class, for a recall."""
    old: float | None = None
    new: float | None = None
    worse_by: float | None = None
    """It is negative where the new result is better."""
    worse_by_lower: float | None = None
    worse_by_upper: float | None = None
    message: str

    @property
    def blocks_pass(self) -> bool:
        """Whether it is unsure, but too large to let a comparison pass."""
        return self.verdict == "inconclusive" and (self.worse_by or 0) > LARGE_FALL

    @property
    def title(self) -> str:
        """What was compared, such as "recall_private by sex for Female class 1"."""
        parts = {"": self.name, "by ": self.grouping, "for ": self.group, "class ": self.label}
        return " ".join(word + part for word, part in parts.items() if part is not None)


def exceeds(epsilon: float, other: float) -> bool:
    """Return whether one ε is larger than another by more than the rounding of a plan's weights."""
    return epsilon > other + 1e-4


def same_rows(old: Audit, new: Audit) -> bool:
    """Return whether the two audits are known to have had the same test set."""
    test = old.provenance.hashes.get("test")
    return test is not None and test == new.provenance.hashes.get("test")


def require_related(old: Audit, new: Audit) -> None:
    """Raise an `InputError` if the two results are not audits of the same task."""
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
    remedy = "Give two audits of the same task."
    raise InputError(f"The results have nothing in common: {reason}. {remedy}")


@dataclass(frozen=True)
class Pair:
    """A judged candidate of the old result, and the new one that stands for it."""

    old: Candidate
    new: Candidate

    @property
    def name(self) -> str:
        same = identity(self.old) == identity(self.new)
        return self.new.name if same else f"{self.new.name}, in place of {self.old.name}"

    @property
    def groupings(self) -> dict[str, str]:
        """The new name of each old grouping that both have. Their columns may be in any order."""
        new = {frozenset(grouping.columns): name for name, grouping in self.new.groupings.items()}
        old = {name: frozenset(grouping.columns) for name, grouping in self.old.groupings.items()}
        return {name: new[columns] for name, columns in old.items() if columns in new}


def _role(candidate: Candidate) -> Hashable:
    """What a candidate randomises. It can take another's place only if that is the same."""
    return candidate.stage, candidate.choices.get("setting"), candidate.choices.get("serve")


def _series(candidate: Candidate) -> Hashable:
    return _role(candidate), candidate.mechanism, getattr(candidate, "correction", None)


def identity(candidate: Candidate) -> Hashable:
    """Return what names a candidate: its stage, its choices and its ε."""
    return _series(candidate), candidate.epsilon


def _judged(audit: Audit) -> list[Candidate]:
    """List the candidates with checks or, under a gate with no limits, those that it selects."""
    keys, gate = {c.candidate_key for c in (*audit.checks, *audit.unsettled)}, stored_gate(audit)
    return [c for c in audit.candidates if (c.key in keys if keys else gate.judges(c))]


def match(old: Audit, new: Audit) -> tuple[list[Pair], list[Candidate], list[Candidate]]:
    """Pair the judged candidates. Returns the pairs, then the old and the new ones left over.

    They are paired by id, then by name, then as the same series at another ε, and last as anything
    that randomises the same things. Among several, the nearest total ε that is no larger is taken.
    """
    left, free = dict(enumerate(_judged(old))), dict(enumerate(_judged(new)))
    pairs: dict[int, Pair] = {}
    keys: list[Callable[[Candidate], Hashable]] = [lambda c: c.id, identity, _series, _role]
    for key in keys:
        for at, was in sorted(left.items(), key=lambda item: -item[1].epsilon_total):
            alike = {n: c for n, c in free.items() if key(c) == key(was)}
            rises = {n: c.epsilon_total - was.epsilon_total for n, c in alike.items()}
            ranks = [(exceeds(rise, 0), abs(rise), n) for n, rise in rises.items()]
            if ranks and key(was) is not None:
                pairs[at] = Pair(left.pop(at), free.pop(min(ranks)[-1]))
    return [pairs[at] for at in sorted(pairs)], [*left.values()], [*free.values()]


def match_groups(old: Grouping, new: Grouping) -> list[tuple[Group, Group | None]]:
    """Pair each old group with the new one that has the same values, if there is one.

    A few people who are pooled with a group, as in "Male and others", do not make it another one.
    """

    def key(grouping: Grouping, group: Group) -> Hashable:
        return frozenset(zip(grouping.columns, map(unpooled, group.values), strict=True))

    partners = {key(new, group): group for group in new.groups}
    return [(group, partners.get(key(old, group))) for group in old.groups]


def is_measured(group: Group | None) -> bool:
    """Return whether the group exists and is large enough to have rates that may be shown."""
    return group is not None and not (group.small or group.swamped or group.rows < FEW_PEOPLE)
