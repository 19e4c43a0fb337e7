"""What every stage is: it plans its candidates, runs them, and yields class probabilities."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.data.values import as_text
from ldpaudit.figures.figure import Evidence
from ldpaudit.figures.measuring import measure
from ldpaudit.figures.registry import SCORES
from ldpaudit.figures.tally import Population, Predictions, Tally
from ldpaudit.mechanisms.plans.rule import parts_of
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.parallel.pieces import Work
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.settings import Settings
from ldpaudit.schema.setup import Setup
from ldpaudit.subject import Subject

AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)


@dataclass(frozen=True)
class StageResult:
    fields: dict[str, Any]
    """What it adds to the result: its candidates under its own name, and anything else."""
    findings: list[Finding]
    """With those that were handed in, which it may have corrected."""
    setup: Setup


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
