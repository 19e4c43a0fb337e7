"""The steps of one audit, in order.

`PreparedAudit` checks all the settings before any work. It then runs the stages, measures the rival
that asks nothing, looks for a recommendation and a plan, gathers the findings and has the gate
judge the candidates.

`WithoutNoise` judges the model with no noise at all, which shows the limits that no ε can meet. An
audit warns of those before its long work, and `init` does not propose them.
"""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.attach import provenance
from ldpaudit.attach.people import rare_categories, without_rare_names
from ldpaudit.attach.proxies import exposures, proxy_findings
from ldpaudit.attach.subject import Subject
from ldpaudit.audit.result import Result
from ldpaudit.audit.without import Rival
from ldpaudit.errors import AuditError, Problems, describe
from ldpaudit.gate.judging import BROKEN_WITHOUT_NOISE, group_findings, judge, with_runs_over_limit
from ldpaudit.gate.limits import Gate, Scope, check_gate, scoring_gate, settle_stages
from ldpaudit.gate.rejudging import training_advice
from ldpaudit.gate.rival import findings_with_no_gain
from ldpaudit.inference.expected import expected_responses
from ldpaudit.inference.stage import Evaluator, InferenceStage
from ldpaudit.metrics.measuring import measure
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import Predictions, Tally
from ldpaudit.parallel.checkpoints import Work, code_hash
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Advice, Check, NotAsking
from ldpaudit.schema.settings import Design, Inference, Settings, Training
from ldpaudit.search.design import Designed, PlanSearch, check_design
from ldpaudit.search.recommend import advise
from ldpaudit.search.split import held_out_rows, plan_findings
from ldpaudit.stage import ASKS_NO_SCORES, StageResult, evidence_of, population_of
from ldpaudit.training.stage import TrainingStage


class _Unchanged(Candidate):
    """A stand-in candidate that adds no noise, so that every prediction is the clean one."""

    stage = "inference"


class WithoutNoise:
    """Measures a candidate that changes no prediction, with the intervals that these rows give."""

    def __init__(self, subject: Subject, settings: Settings, *, by_groups: bool = True) -> None:
        """Without `by_groups`, only the figures for everyone are measured, which is quicker."""
        population, clean = population_of(subject), subject.clean
        unchanged = Predictions.of_probabilities(clean, np.eye(subject.classes.width)[clean])
        population = population if by_groups else replace(population, partitions=())
        tally = Tally.of(population, unchanged, SCORES)
        spent = {"epsilon": 0, "epsilon_by_column": {}, "epsilon_total": 0, "delta_total": 0}
        rules = {"mechanism": "no noise", "formulas": {}, **spent}
        self.candidate = _Unchanged(**measure(tally, "inference", evidence_of(settings), rules))
        self.setup = provenance.setup(subject, settings)

    def checks(self, gate: Gate) -> list[Check]:
        """Check the model against the gate's limits, whichever candidates the gate selects.

        As in a result, an inconclusive advisory check is left out if its estimate meets the limit.
        """
        return judge(gate.unselective(), self.setup, [self.candidate]).checks


def warn_of_broken_limits(
    subject: Subject, settings: Settings, gate: Gate, stacklevel: int
) -> None:
    """Warn of each limit that the model breaks by itself. The audit's result says so too."""
    # Groups matter only for metrics that compare the groups' clean predictions, such as parity.
    by_groups = any(metric.without_privacy for metric in gate.metrics("inference"))
    baseline = WithoutNoise(subject, settings, by_groups=by_groups)
    for finding in judge(gate.unselective(), baseline.setup, [baseline.candidate]).findings:
        if finding.code == BROKEN_WITHOUT_NOISE.code:
            warnings.warn(finding.message, stacklevel=stacklevel)


@dataclass
class PreparedAudit:
    """An audit whose settings have been checked, and which is ready to run."""

    evaluator: Evaluator
    read_whole: Callable[[], Subject] | None
    """Reads all the rows of a folder of Parquet files, of which the evaluator holds a sample."""
    settings: Settings
    hashes: dict[str, str | None]
    inference: Inference | None
    training: Training | None
    gate: Gate
    design: Design

    def __post_init__(self) -> None:
        """Fill in defaults, choose the test rows and build the stages, before any long work.

        The problems of both stages and the gate are raised together, as one `InputError`. Settings
        that need a private column where none is named are refused earlier, and so is a plan that
        holds out no rows.
        """
        self._all_rows = subject = self.evaluator.subject
        self.gate = self.gate.for_stage(self.inference)
        about = {"any_private": bool(subject.domains), "has_train": subject.train is not None}
        inference, training, self._skipped = settle_stages(self.inference, self.training, **about)
        self._follow([each.plan for each in (inference, training) if each.enabled and each.plan])
        subject, settings, problems = self.evaluator.subject, self.settings, Problems()
        self._inference = self._training = None
        with problems.collect():
            if inference.enabled:
                self._inference = InferenceStage(self.evaluator, settings, inference)
        with problems.collect():
            if training.enabled:
                both = inference.enabled
                self._training = TrainingStage(subject, settings, training, with_inference=both)
        self._stages = [stage for stage in (self._inference, self._training) if stage]
        with problems.collect():
            reasons = [ASKS_NO_SCORES if self.gate.judges_questions(inference) else None]
            reasons += [each.why_no_scores for each in self._stages]
            scope = Scope.of(
                inference,
                training,
                any_numeric=bool(subject.numeric),
                groupings=[partition.columns for partition in subject.partitions],
                has_positive=subject.positive is not None,
                confidence=settings.audit.confidence,
                why_no_scores=next(filter(None, reasons), None),
            )
            self._scoring = scoring_gate(self.gate, scope)
            check_gate(self.gate, scope)
        with problems.collect():
            check_design(self.design, self.gate)
        problems.raise_if_any()
        config = (settings.audit, settings.data, subject.private, inference, self.gate)
        self.hashes = {**self.hashes, "config": provenance.settings_hash(training, *config)}

    def _follow(self, plans: list[Plan]) -> None:
        """Count the collections that the audited plans allow, and keep the rows they hold out."""
        audit = self.settings.audit
        # ε adds up over collections, so count at least as many as a plan's client may answer.
        allowed = max((plan.collections for plan in plans), default=1)
        if allowed > (audit.collections or 1):
            audit = audit.model_copy(update={"collections": allowed})
            self.settings = replace(self.settings, audit=audit)
        if splits := [plan.provenance.split for plan in plans if plan.provenance.split]:
            # A plan must not be judged on the rows that designed it. They are dropped for every
            # candidate, so that the candidates can be compared.
            whole = self.read_whole() if self.read_whole else self._all_rows
            subject = held_out_rows(whole, splits, self.settings)
            self.evaluator = Evaluator(subject, audit.seed, audit.confidence, None)

    def key(self) -> str | None:
        """Return the hash of all that the work depends on, under which checkpoints are kept.

        It is None, with a warning, where some of the user's code cannot be hashed.
        """
        subject = self.evaluator.subject
        unhashed = ["the model"] if self.hashes["model"] is None else []
        unhashed += filter(None, (stage.unhashed_code for stage in self._stages))
        if unhashed:
            warnings.warn(
                f"No checkpoints are kept: there is no hash of {' or '.join(unhashed)}, so a later "
                "run could not tell whether it had changed.",
                stacklevel=3,
            )
            return None
        recipe = subject.model.recipe
        if (code := code_hash(subject.model.original, recipe and recipe.estimator)) is None:
            return None  # `code_hash` has given the warning.
        versions = provenance.provenance(subject, 0, {}).versions
        digest = hashlib.sha256(repr((self.hashes, versions, code)).encode())
        # Groups can be passed separately from the table, so the table's hash may not cover them.
        for codes in (subject.clean, *(partition.codes for partition in subject.partitions)):
            digest.update(codes.tobytes())
        digest.update(repr([partition.values for partition in subject.partitions]).encode())
        return digest.hexdigest()

    def _design_plan(self, work: Work) -> Designed:
        """Design a plan, if there is a target or an ε to design for and no plan was given.

        An `AuditError` from the design becomes a note in the result, and changes no verdict.
        """
        design, gate = self.design, self.gate
        is_wanted = design.enabled and (design.epsilon or gate.targets())
        is_given = any(stage and stage.plan for stage in (self.inference, self.training))
        if is_given or not is_wanted or not self._inference:
            return Designed()
        try:
            attached = self.evaluator, self.settings, self.hashes
            return PlanSearch(*attached, gate, design, work.progress).run()
        except AuditError as error:
            return Designed(note=str(error))

    def _measure(self, work: Work) -> tuple[StageResult, NotAsking | None]:
        """Run the stages. Between them comes the rival, which training compares its runs with."""
        evaluator, inference, training = self.evaluator, self._inference, self._training
        subject, scoring, rival = evaluator.subject, self._scoring, None
        measured = StageResult(provenance.setup(subject, self.settings), list(subject.findings))
        if inference:
            measured = inference.run(work, measured, scoring)
        if subject.domains:
            rival = Rival(evaluator, self.settings, training, work, bool(inference), bool(scoring))
            findings = [*measured.findings, *rival.findings]
            measured = replace(measured, findings=findings, without=rival.answers)
        if training:
            measured = training.run(work, measured, scoring)
        baseline = None if measured.inference else measured.baseline
        return measured, rival.record(baseline) if rival else None

    def _with_expected(self, candidate: Any) -> Any:
        """Give a plan the responses that `monitor` will expect of it."""
        if not candidate.plan:
            return candidate
        plan = Plan.model_validate(candidate.plan)
        expected = expected_responses(plan, self.evaluator, self.settings.data)
        return candidate.model_copy(update={"expected_responses": expected})

    def perform(self, work: Work) -> Result:
        """Run the stages, search for a standard mechanism and a plan, and judge the candidates.

        If the design crashes, the audit is still finished. The error is then raised with the result
        as its `audit_result`.
        """
        subject, gate, audit = self.evaluator.subject, self.gate, self.settings.audit
        if self._inference:
            warn_of_broken_limits(self.evaluator.sample.subject, self.settings, gate, 4)
        measured, without = self._measure(work)
        setup, inferred = measured.setup, list(map(self._with_expected, measured.inference))
        trained = [with_runs_over_limit(c, gate, audit.confidence) for c in measured.training]
        trained = list(map(self._with_expected, trained))
        candidates = [*inferred, *trained]
        recommendation, advice = None, Advice(note="The inference stage did not run.")
        if self._inference:
            recommendation, advice = advise(self._inference, gate, setup, inferred, work)
        try:
            designed, crash = self._design_plan(work), None
        except Exception as error:  # It is raised again below, once the result is complete.
            note = f"The design stopped on an unexpected error ({describe(error)})."
            designed, crash = Designed(note=note), error
        advice = advice.model_copy(update={"design_note": designed.note, "plans": designed.tried})
        exposure = exposures(subject.as_reported(), audit.seed)
        findings = [*measured.findings, *group_findings(candidates)]
        findings += plan_findings(candidates, self._all_rows, self.hashes, self.settings)
        findings += proxy_findings(exposure)
        result = Result(
            **audit.model_dump(include=set(Result.model_fields)),
            setup=setup,
            gate=gate.model_dump(mode="json"),
            provenance=provenance.provenance(subject, audit.seed, self.hashes),
            skipped=self._skipped,
            recommendation=recommendation,
            design=designed.option,
            advice=advice.model_copy(update={"training": training_advice(gate, setup, trained)}),
            exposure=exposure,
            inference=inferred,
            regions=measured.regions,
            surface=measured.surface,
            training=trained,
            without=without,
            **vars(judge(gate, setup, candidates, findings)),
        )
        result = result.model_copy(update={"findings": findings_with_no_gain(result, gate)})
        # A category that was inferred from the data, and that under ten test people hold, could
        # identify them. Its name is masked. Categories that the user declared keep their names.
        if rare := {name: at for name in subject.private if (at := rare_categories(subject, name))}:
            result = Result.model_validate(without_rare_names(result.to_dict(), rare))
        if crash is not None:
            vars(crash)["audit_result"] = result
            crash.add_note("Only the design failed. This error's `audit_result` holds the audit.")
            raise crash
        return result
