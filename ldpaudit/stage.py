"""What both stages refuse, and say, about the mechanisms and plans that they are given.

What every stage is: it plans its candidates, runs them, and yields class probabilities.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Mechanism
from ldpaudit.mechanisms.base import check_epsilon_spent, check_sampler
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.measuring import measure
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import Population, Predictions, Tally
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.plans.rule import parts_of
from ldpaudit.schema.candidates import Candidate, InferenceCandidate, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import RegionSummary, Setup, Surface
from ldpaudit.schema.settings import Settings

AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)


@dataclass(frozen=True)
class StageResult:
    """What the stages that have run so far add to the result."""

    setup: Setup
    findings: list[Finding]
    """With those that were handed in, which a stage may have corrected."""
    inference: list[InferenceCandidate] = field(default_factory=list)
    regions: RegionSummary | None = None
    surface: Surface | None = None
    training: list[TrainingCandidate] = field(default_factory=list)
    without: TrainingCandidate | None = None


class Stage(ABC):
    """Making one plans its candidates, and raises every problem of its settings before any work."""

    unhashed_code: str | None = None
    """Names any code with no hash that its figures rest on. Then no checkpoints are kept."""

    @abstractmethod
    def run(self, work: Work, so_far: StageResult) -> StageResult: ...


def population_of(subject: Subject) -> Population:
    # A function's classes are the labels, which one file may hold as 1 and another as 1.0.
    classes = list(map(as_text, subject.classes.values))
    return Population(
        subject.test.labels,
        classes,
        subject.positive,
        subject.partitions,
        subject.weights if subject.copies or (subject.weights != 1).any() else None,
        subject.copies,
        subject.persons,
    )


def tally_of(subject: Subject, predictions: Predictions) -> Tally:
    return Tally.of(population_of(subject), predictions, SCORES)


def evidence_of(settings: Settings) -> Evidence:
    return Evidence(1 - settings.audit.confidence, max(settings.data.min_group_size, FEW_PEOPLE))


def candidate_id(stage: str, rule_set: RuleSet, **choices: str) -> str:
    """`choices` are what else sets the stage's candidates apart.

    A collected column's fill may follow the data, so it is left out: two audits' ids still match.
    """
    rules = [
        {key: value for key, value in rule.items() if key != "fill" or not rule["collect"]}
        for rule in rule_set.parameters["rules"]
    ]
    content = json.dumps([stage, rule_set.parameters | {"rules": rules}, choices], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def candidate_record(
    kind: type[AnyCandidate], rule_set: RuleSet, tally: Tally, settings: Settings, **own: Any
) -> AnyCandidate:
    rules = rule_set.rules
    given = {
        **rule_set.parameters,
        "epsilon_by_column": {name: rule.epsilon_total for rule in rules for name in rule.names},
        "epsilon_per_element": {
            rule.name: rule.epsilon for rule in rules if len(rule.columns) > len(rule.names)
        },
        "fill_by_column": {name: fill for rule in rules for name, fill in rule.fills.items()},
        "epsilon_total": rule_set.epsilon_total,
        "delta_total": rule_set.delta_total,
        "formulas": {name: rule.formula for rule in rules for name in rule.names},
        "plan": next((part.plan.to_dict() for part in parts_of(rule_set)), None),
    }
    return kind(**measure(tally, kind.stage, evidence_of(settings), given | own))


OWN_MECHANISM = FindingKind(
    "own_mechanism",
    "The ε of your own mechanism was tested on a grid, which cannot prove it",
    "warning",
    "The mechanism {mechanism} is the user's own. A test on a grid of inputs and outputs found "
    "nothing against its declared ε, but cannot prove it.",
)


ONLY_RR = FindingKind(
    "only_rr",
    "Mechanisms were named, but no private column is numeric",
    "info",
    "No private column is numeric, so only the mechanism rr is audited.",
)


def checked(rule_set: RuleSet) -> RuleSet:
    """Refuses a user's mechanism that does not do as it says."""
    if rule_set.mechanism not in MECHANISMS:
        for mechanism in {
            r.name: r.mechanism for r in rule_set.numeric.values() if r.epsilon
        }.values():
            check_sampler(mechanism)
            check_epsilon_spent(mechanism)
    return rule_set


def namesake(rule_set: RuleSet, mechanisms: Sequence[type[Mechanism] | type[Encoding]]) -> int:
    """Its mechanism's number among those of that name."""
    alike = [kind for kind in mechanisms if kind.name == rule_set.mechanism]
    used = {type(rule.mechanism) for rule in rule_set.numeric.values()}
    return next((number for number, kind in enumerate(alike, 1) if kind in used), 1)


def refuse_arrays(subject: Subject) -> None:
    if arrays := [name for name in subject.private if name not in subject.domains]:
        raise InputError(
            f"A plan is for columns, and {arrays[0]!r} is an array. Use a standard mechanism, or "
            "give its elements as the columns of a table."
        )
