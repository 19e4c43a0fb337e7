"""The things that were compared, and how each came out."""

from dataclasses import dataclass
from typing import Literal

from ldpaudit.schema.checks import Verdict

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
