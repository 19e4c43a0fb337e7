"""Findings: what an audit tells its reviewer beside the checks, such as a guess or a risk.

Each kind of finding is declared as a `FindingKind` beside the code that detects it. The kind
builds the message from the finding's fields, so the wording is in one place.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from pydantic import Field
from pydantic_core import to_jsonable_python

from ldpaudit.schema.estimate import Record

Severity = Literal["serious", "warning", "info"]
SEVERITIES = get_args(Severity)
_Words = str | Callable[..., str]


class Finding(Record):
    """One fact for the reviewer. A serious one blocks a pass unless the gate accepts it."""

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
        """Return a copy that counts only against the candidates with these `Candidate.key`s."""
        return self.model_copy(update={"candidates": list(candidate_keys)})

    def __hash__(self) -> int:
        """Leave out the dict and the list, so that findings can be deduplicated by hashing."""
        return hash((self.code, self.severity, self.message))


@dataclass(frozen=True)
class FindingKind:
    """One kind of finding. Calling it with the fields gives a finding.

    A serious finding blocks a pass unless the gate accepts its code, so make a kind serious where
    it leaves the verdict in doubt, and only where that is worth stopping for. A kind with a fixed
    severity is declared by `serious`, `warning` or `info`.
    """

    code: str
    meaning: str
    """Its line in the manual."""
    severity: Severity | Callable[..., Severity]
    """A fixed severity, or a function that gets the fields by name."""
    words: _Words
    """Makes the message: a format string, or a function that gets the fields by name."""
    counts: tuple[str, ...] = ()
    """The fields that add up over parts of the test set."""

    def __post_init__(self) -> None:
        KINDS[self.code] = self

    @classmethod
    def serious(cls, code: str, meaning: str, words: _Words, counts: tuple[str, ...] = ()) -> Self:
        """Declare a kind that always blocks a pass unless it is accepted."""
        return cls(code, meaning, "serious", words, counts)

    @classmethod
    def warning(cls, code: str, meaning: str, words: _Words, counts: tuple[str, ...] = ()) -> Self:
        """Declare a kind that the reviewer should weigh, and that blocks nothing."""
        return cls(code, meaning, "warning", words, counts)

    @classmethod
    def info(cls, code: str, meaning: str, words: _Words, counts: tuple[str, ...] = ()) -> Self:
        """Declare a kind that only says what was done."""
        return cls(code, meaning, "info", words, counts)

    def __call__(self, **fields: Any) -> Finding:
        fields = to_jsonable_python(fields, fallback=lambda number: number.item())
        severity = self.severity if isinstance(self.severity, str) else self.severity(**fields)
        words = self.words.format if isinstance(self.words, str) else self.words
        return Finding(code=self.code, severity=severity, message=words(**fields), fields=fields)


KINDS: dict[str, FindingKind] = {}
"""The kinds by code. A kind is here only once the module that declares it has been imported."""


def confirmed(finding: Finding) -> Finding:
    """Rebuild a finding for an audit in which the user has set `expected_accuracy`.

    Some findings doubt that the model or its inputs were loaded as they were in training. They have
    a field `confirmed`, and setting it lowers their severity or changes their advice. Any other
    finding is returned as it is. Nothing is compared here: a separate check stops the audit if the
    model's accuracy is not the expected one.
    """
    if "confirmed" not in finding.fields:
        return finding
    return KINDS[finding.code](**finding.fields | {"confirmed": True})


def accuracy_advice(confirmed: bool) -> str:
    """Return the last sentence for a finding that `expected_accuracy` can settle."""
    if confirmed:
        return "The model's accuracy matches `expected_accuracy`."
    return "To confirm the model and its inputs, set `expected_accuracy` to the one you measured."


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Combine the findings that differ only in their counts, by adding the counts up.

    This joins the findings of a test set's files. Each is rebuilt from its code and fields alone,
    so `candidates`, `blocks` and `accepted` are not kept.
    """
    totals: dict[tuple[str, str], dict[str, Any]] = {}
    for finding in findings:
        counts = KINDS[finding.code].counts
        rest = {name: value for name, value in finding.fields.items() if name not in counts}
        total = totals.setdefault((finding.code, json.dumps(rest)), rest)
        total |= {name: total.get(name, 0) + finding.fields[name] for name in counts}
    return [KINDS[code](**fields) for (code, _), fields in totals.items()]
