"""The two stages, each from its options to its candidates' records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ldpaudit.fairness.figures import figures
from ldpaudit.fairness.tally import Answers, Tally
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.mechanisms import Mechanism
from ldpaudit.mechanisms.channels import NumericChannel
from ldpaudit.mechanisms.plan import Plan, make_plan
from ldpaudit.mechanisms.registry import MECHANISMS, check_sampler
from ldpaudit.options import Confidence, Inference, Options, Seed
from ldpaudit.scanning import Scanner
from ldpaudit.schema import Finding, InferenceCandidate, TrainingCandidate
from ldpaudit.subject import Subject
from ldpaudit.survey import Request, Survey
from ldpaudit.training import findings as training_findings
from ldpaudit.training.runs import Recipe, Runner
from ldpaudit.training.sweep import sweep
from ldpaudit.training.trainer import Trainer
from ldpaudit.work.pieces import Work


class AuditOptions(Options):
    """The settings that both stages share."""

    title: str = "Local differential privacy audit"
    owner: str | None = None
    purpose: str | None = None
    version: str | None = None
    seed: Seed = 0
    confidence: Confidence = 0.95
    budget: Literal["per_column", "total"] = "per_column"


@dataclass(frozen=True)
class Stages:
    scanner: Scanner
    options: AuditOptions
    min_group_size: int
    work: Work = field(default_factory=Work)

    @property
    def subject(self) -> Subject:
        return self.scanner.subject

    def plan(self, mechanism: type[Mechanism], epsilon: float, delta: float) -> Plan:
        plan = make_plan(mechanism, epsilon, self.subject.domains, self.options.budget, delta=delta)
        if mechanism.name not in MECHANISMS:
            for channel in {id(c): c for c in plan.channels.values()}.values():
                if isinstance(channel, NumericChannel) and channel.epsilon:
                    check_sampler(channel.mechanism)
        return plan

    def plan_inference(self, options: Inference) -> list[Plan]:
        mechanisms = options.audited(any_numeric=bool(self.subject.numeric))
        return [self.plan(m, e, options.delta) for m in mechanisms for e in options.epsilons]

    def _candidate(self, plan: Plan, tally: Tally) -> dict[str, Any]:
        by_column, per_element, formulas = {}, {}, {}
        for name, columns in self.subject.layout.gather(plan.channels).items():
            channel = plan.channels[columns[0]]
            by_column[name], formulas[name] = channel.epsilon, channel.formula
            if len(columns) > 1:
                by_column[name], per_element[name] = plan.epsilon_of(columns), channel.epsilon
                formulas[name] = (
                    f"For each of the {len(columns)} elements on its own, at ε = "
                    f"{channel.epsilon:.12g} ({by_column[name]:.12g} for the array): "
                    f"{channel.formula}"
                )
        return {
            "mechanism": plan.mechanism,
            "epsilon": plan.epsilon,
            "epsilon_by_column": by_column,
            "epsilon_per_element": per_element,
            "epsilon_total": plan.epsilon_total,
            "delta_total": plan.delta_total,
            "formulas": formulas,
            **figures(tally, self.options.confidence, self.min_group_size),
        }

    def survey(
        self, plans: Sequence[Plan], *, regions: bool = False, trial: bool = False
    ) -> tuple[list[InferenceCandidate], Survey]:
        options = self.options
        request = Request(plans, options.seed, options.confidence, SAMPLED_ROWS * regions, trial)
        found = self.scanner.scan(request, self.work)
        candidates = [
            InferenceCandidate(
                method=own.method,
                method_note=own.note,
                utility=own.utility,
                region_mass=own.region_mass,
                **self._candidate(plan, own.tally),
            )
            for plan, own in zip(plans, found.candidates, strict=True)
        ]
        return candidates, found

    def about_mechanisms(self, options: Inference, plans: Sequence[Plan]) -> list[Finding]:
        findings = [
            Finding(
                code="own_mechanism",
                severity="warning",
                message=f"The mechanism {name} is the user's own. Its ε is as declared: the audit "
                "does not prove that it keeps that promise.",
            )
            for name in dict.fromkeys(plan.mechanism for plan in plans)
            if name not in MECHANISMS
        ]
        chosen = "mechanisms" in options.model_fields_set and options.mechanisms != ("rr",)
        if chosen and not self.subject.numeric:
            message = "No private column is numeric, so only the mechanism rr is audited."
            findings.append(Finding(code="only_rr", severity="info", message=message))
        return findings

    def train(
        self, trainer: Trainer, recipes: Sequence[Recipe], runs: int
    ) -> tuple[list[TrainingCandidate], list[Finding]]:
        subject = self.subject
        batches = sweep(Runner(subject, trainer, self.options.seed), recipes, runs, self.work)
        baseline_runs = next(batches)
        baseline = np.array([run.predictions for run in baseline_runs])
        candidates, findings = [], list(training_findings.about_baseline(subject, baseline_runs))
        for recipe, batch in zip(recipes, batches, strict=True):
            private = np.array([run.predictions for run in batch])
            collapsed = int(((np.ptp(private, axis=1) == 0) & (np.ptp(baseline, axis=1) > 0)).sum())
            candidates.append(
                TrainingCandidate(
                    setting=recipe.setting,
                    correction=recipe.correction,
                    runs=runs,
                    collapsed_runs=collapsed,
                    **self._candidate(
                        recipe.plan,
                        Tally.of(subject, Answers.of_training(subject, baseline, private)),
                    ),
                )
            )
            findings += training_findings.about_runs(recipe, batch)
        return candidates, findings
