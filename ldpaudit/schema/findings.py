"""Findings: facts for the reviewer, as fields. Each kind is declared beside the code that finds it,
and is the one place that words it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import Field
from pydantic_core import to_jsonable_python

from ldpaudit.schema.estimate import Record

Severity = Literal["serious", "warning", "info"]
SEVERITIES = get_args(Severity)


class Finding(Record):
    code: str
    severity: Severity
    message: str
    fields: dict[str, Any] = Field(default_factory=dict)
    """The facts behind the message. Their names depend on the code."""
    blocks: Literal["fail", "inconclusive"] | None = None
    """The best verdict that this finding allows. Null unless it is serious and not accepted."""
    accepted: str | None = None
    """For a serious finding that the gate accepts, the reason that was given."""
    candidates: list[str] = []
    """The ids of the candidates that it is about. Empty where it is about the whole audit."""

    def about(self, *candidate_keys: str) -> "Finding":
        """The same finding, held against these candidates alone."""
        return self.model_copy(update={"candidates": list(candidate_keys)})

    def __hash__(self) -> int:
        return hash((self.code, self.severity, self.message))


@dataclass(frozen=True)
class FindingKind:
    """One kind of finding. Calling it with the fields gives a finding.

    A serious finding blocks a pass unless the gate accepts its code, so make a kind serious where
    it leaves the verdict in doubt, and only where that is worth stopping for.
    """

    code: str
    meaning: str
    """Its line in the manual."""
    severity: Severity | Callable[..., Severity]
    words: str | Callable[..., str]
    """A format string or a function. Like a function for `severity`, it gets the fields by name."""
    counts: tuple[str, ...] = ()
    """The fields that add up over parts of the test set."""

    def __post_init__(self) -> None:
        KINDS[self.code] = self

    def __call__(self, **fields: Any) -> Finding:
        fields = to_jsonable_python(fields, fallback=lambda number: number.item())
        severity = self.severity if isinstance(self.severity, str) else self.severity(**fields)
        words = self.words.format if isinstance(self.words, str) else self.words
        return Finding(code=self.code, severity=severity, message=words(**fields), fields=fields)


KINDS: dict[str, FindingKind] = {}
"""By code: those of the modules that have been imported."""


def serious_if_judged(judged: bool, **_: Any) -> Severity:
    return "serious" if judged else "warning"


def confirmed(finding: Finding) -> Finding:
    """The finding as it stands once `expected_accuracy` shows that the model is read rightly.

    That bears on the kinds that have a field `confirmed`.
    """
    if "confirmed" not in finding.fields:
        return finding
    return KINDS[finding.code](**finding.fields | {"confirmed": True})


def accuracy_advice(confirmed: bool) -> str:
    """The last sentence of a finding that `expected_accuracy` settles."""
    if confirmed:
        return "The model's accuracy matches `expected_accuracy`."
    return "To show that all is read rightly, set `expected_accuracy` to the one you measured."


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all those that differ in their counts alone, which are added."""
    totals: dict[tuple[str, str], dict[str, Any]] = {}
    for finding in findings:
        counts = KINDS[finding.code].counts
        rest = {name: value for name, value in finding.fields.items() if name not in counts}
        total = totals.setdefault((finding.code, json.dumps(rest)), rest)
        total |= {name: total.get(name, 0) + finding.fields[name] for name in counts}
    return [KINDS[code](**fields) for (code, _), fields in totals.items()]


def most_severe_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: SEVERITIES.index(finding.severity))
