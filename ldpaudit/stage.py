"""What the inference stage and the training stage have in common.

A stage turns its settings into candidates, finds each candidate's predictions for the test rows,
and records their metrics. The functions here do that last step in the same way for both.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.errors import InputError
from ldpaudit.gate.limits import Gate
from ldpaudit.mechanisms.base import Encoding, Mechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.measuring import Fields
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.ranking import RowScores
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import Population, Predictions, Tally
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Ints, stream
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.schema.candidates import InferenceCandidate, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import RegionSummary, Setup, Surface
from ldpaudit.schema.settings import Settings


@dataclass(frozen=True)
class Answers:
    """What a model says of the test rows in each of its runs. A fixed model has one run."""

    classes: Ints
    """By run and row."""
    scores: list[RowScores]
    """By run, for the rows that are scored. It is empty where scores were not worked out."""
    kind: ScoreKind


@dataclass(frozen=True)
class StageResult:
    """What the stages that have run so far add to the result."""

    setup: Setup
    findings: list[Finding]
    """Including the findings that were handed in, which a stage may have corrected."""
    inference: list[InferenceCandidate] = field(default_factory=list)
    regions: RegionSummary | None = None
    surface: Surface | None = None
    training: list[TrainingCandidate] = field(default_factory=list)
    without: Answers | None = None
    """Those of the rival that collects no private column, which the training stage is handed."""
    baseline: Answers | None = None
    """Those of the copies that the training stage fitted on the clean rows."""


class Stage(ABC):
    """One half of an audit. Its constructor checks the settings, so bad ones stop it early."""

    unhashed_code: str | None = None
    """Describes user code that affects the results but has no hash. It rules out checkpoints."""

    why_no_scores: str | None = None
    """Why it cannot measure the metrics of scores, with the remedy."""

    @abstractmethod
    def run(self, work: Work, earlier: StageResult, scoring: Gate | None, /) -> StageResult:
        """Audit the candidates, and add them to the result of the earlier stages.

        Those that `scoring` selects get the metrics of scores too, if the stage can measure them.
        """


ASKS_NO_SCORES = "a plan that asks gives each person a class, and no score. Use a fixed plan."


def why_no_scores(subject: Subject, copies: ScoreKind | None = None) -> str | None:
    """Say why the scores of the model, or of its retrained `copies`, give no metrics."""
    if not (subject.score_kind if copies is None else copies):
        model = "the model gives" if copies is None else "the retrained copies give"
        return f"{model} labels alone. Give a model with probabilities or other scores."
    if subject.copies:
        return (
            "the model takes a column that was already randomised, so the scores of the true "
            "values are not known. Audit rows whose true values are known."
        )
    return None


def rows_to_score(subject: Subject, share: float, seed: int) -> Ints:
    """Draw about this share of the people, and return their test rows."""
    draws = stream(seed, "scored people").random(subject.people)
    return subject.rows_of(np.flatnonzero(draws < share))


def population_of(subject: Subject) -> Population:
    """The labels, groups, weights and people of a subject's test rows."""
    # A function's classes are the labels, which one file may hold as 1 and another as 1.0.
    classes = list(map(as_text, subject.classes.values))
    threshold = subject.model.threshold
    return Population(
        subject.test.labels,
        classes,
        subject.positive,
        subject.partitions,
        subject.weights if subject.copies or (subject.weights != 1).any() else None,
        subject.copies,
        subject.persons,
        threshold.positive if threshold and subject.positive is None else None,
    )


def tally_of(subject: Subject, predictions: Predictions) -> Tally:
    """Sum every score of one candidate over a subject's test rows."""
    return Tally.of(population_of(subject), predictions, SCORES)


def evidence_of(settings: Settings) -> Evidence:
    """The confidence and the smallest group size that the settings ask for."""
    return Evidence(1 - settings.audit.confidence, max(settings.data.min_group_size, FEW_PEOPLE))


def candidate_id(stage: str, rule_set: RuleSet, **choices: str) -> str:
    """A hash that identifies a candidate across audits: its stage, rules and other `choices`.

    A collected column's fill may follow the data, so it is left out: two audits' ids still match.
    """
    rules = [
        {key: value for key, value in rule.items() if key != "fill" or not rule["collect"]}
        for rule in rule_set.parameters["rules"]
    ]
    content = json.dumps([stage, rule_set.parameters | {"rules": rules}, choices], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def rule_fields(rule_set: RuleSet, mechanisms: Sequence[type[Mechanism | Encoding]] = ()) -> Fields:
    """The fields of a candidate's record that describe how it randomises.

    `namesake` numbers its mechanism, from 1, among the `mechanisms` that share its name.
    """
    rules, used = rule_set.rules, {type(rule.mechanism) for rule in rule_set.numeric.values()}
    alike = [kind for kind in mechanisms if kind.name == rule_set.mechanism]
    arrays = [rule for rule in rules if len(rule.columns) > len(rule.epsilon_by_name)]
    return rule_set.to_dict() | {
        "namesake": next((number for number, kind in enumerate(alike, 1) if kind in used), 1),
        "epsilon_by_column": {n: e for rule in rules for n, e in rule.epsilon_by_name.items()},
        "epsilon_per_element": {rule.name: rule.epsilon for rule in arrays},
        "fill_by_column": {name: fill for rule in rules for name, fill in rule.constants.items()},
        "epsilon_total": rule_set.epsilon_total,
        "delta_total": rule_set.delta_total,
        "formulas": {name: rule.formula for rule in rules for name in rule.epsilon_by_name},
    }


CUSTOM_MECHANISM = FindingKind.warning(
    "own_mechanism",
    "The ε of your own mechanism was tested on a grid, which cannot prove it",
    "The mechanism {mechanism} is the user's own. A test on a grid of inputs and outputs found "
    "nothing against its declared ε, but cannot prove it.",
)


ONLY_RR = FindingKind.info(
    "only_rr",
    "Mechanisms were named, but no private column is numeric",
    "No private column is numeric, so only the mechanism rr is audited.",
)


def refuse_arrays(subject: Subject) -> None:
    """Raise `InputError` if a private input is an array, for which there can be no plan."""
    if arrays := [name for name in subject.private if name not in subject.domains]:
        remedy = "Use a standard mechanism, or give its elements as the columns of a table."
        raise InputError(f"A plan is for columns, and {arrays[0]!r} is an array. {remedy}")
