"""The steps of one audit, in order.

`PreparedAudit` checks all the settings before any work. It then runs the stages, measures the rival
that asks nothing, looks for a recommendation and a plan, gathers the findings and has the gate
judge the candidates.

`WithoutNoise` judges the model with no noise at all, which shows the limits that no ε can meet. An
audit warns of those before its long work, and `init` does not propose them.
"""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ldpaudit.attach import provenance
from ldpaudit.attach.people import rare_categories, without_rare_names
from ldpaudit.attach.proxies import exposures, proxy_findings
from ldpaudit.attach.subject import Subject
from ldpaudit.audit.result import Result
from ldpaudit.audit.without import Rival
from ldpaudit.errors import AuditError, Problems, describe
from ldpaudit.gate.findings import group_findings, with_runs_over_limit
from ldpaudit.gate.judging import BROKEN_WITHOUT_NOISE, judge
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import training_advice
from ldpaudit.gate.rival import findings_with_no_gain
from ldpaudit.gate.scope import Scope, check_gate, judges_questions, scoring_gate, settle_stages
from ldpaudit.inference.chunks import Evaluator
from ldpaudit.inference.expected import expected_responses
from ldpaudit.inference.stage import InferenceStage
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
from ldpaudit.stage import ASKS_NO_SCORES, Stage, StageResult, evidence_of, population_of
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
        tally = Tally.of(
            population if by_groups else replace(population, partitions=()), unchanged, SCORES
        )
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


class PreparedAudit:
    """An audit whose settings have been checked, and which is ready to run.

    "Planned" means prepared. It does not refer to a `Plan`, the mechanism designed for a model.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        read_whole: Callable[[], Subject] | None,
        settings: Settings,
        hashes: Mapping[str, str | None],
        inference: Inference | None,
        training: Training | None,
        gate: Gate | None,
        design: Design | None,
    ) -> None:
        """Fill in defaults, choose the test rows and build the stages, before any long work.

        The problems of both stages and the gate are raised together, as one `InputError`. Settings
        that need a private column where none is named are refused earlier, and so is a plan that
        holds out no rows.

        Where the test set is a folder of Parquet files, the evaluator holds only a sample, and
        `read_whole` reads all the rows. Otherwise it is None.
        """
        subject, problems, audit = evaluator.subject, Problems(), settings.audit
        self._all_rows, self._person = subject, settings.data.person or None
        self._gate, self._design = (gate or Gate()).for_stage(inference), design or Design()
        self._is_given_a_plan = any(stage and stage.plan for stage in (inference, training))
        any_private, has_train = bool(subject.domains), subject.train is not None
        inference, training, self._skipped = settle_stages(
            inference, training, any_private=any_private, has_train=has_train
        )
        plans = [stage.plan for stage in (inference, training) if stage.enabled and stage.plan]
        # ε adds up over collections, so count at least as many as a plan's client may answer.
        allowed = max((plan.collections for plan in plans), default=1)
        if allowed > (audit.collections or 1):
            settings = replace(settings, audit=audit.model_copy(update={"collections": allowed}))
        if splits := [plan.provenance.split for plan in plans if plan.provenance.split]:
            # A plan must not be judged on the rows that designed it. They are dropped for every
            # candidate, so that the candidates can be compared.
            subject = held_out_rows(read_whole() if read_whole else subject, splits, self._person)
            evaluator = Evaluator(subject, audit.seed, audit.confidence, None)
        self._evaluator, self._settings = evaluator, settings
        skipped = {skipped.stage for skipped in self._skipped}
        self._stages: dict[str, Stage] = {}
        with problems.collect():
            if "inference" not in skipped:
                self._stages["inference"] = InferenceStage(evaluator, settings, inference)
        with problems.collect():
            if "training" not in skipped:
                stage = TrainingStage(subject, settings, training, with_inference=inference.enabled)
                self._stages["training"] = stage
        with problems.collect():
            reasons = [ASKS_NO_SCORES if judges_questions(self._gate, inference) else None]
            reasons += [each.why_no_scores for each in self._stages.values()]
            scope = Scope.of(
                inference,
                training,
                any_numeric=bool(subject.numeric),
                groupings=[partition.columns for partition in subject.partitions],
                has_positive=subject.positive is not None,
                confidence=settings.audit.confidence,
                why_no_scores=next(filter(None, reasons), None),
            )
            self._scoring = scoring_gate(self._gate, scope)
            check_gate(self._gate, scope)
        with problems.collect():
            check_design(self._design, self._gate)
        problems.raise_if_any()
        config = (settings.audit, settings.data, subject.private, inference, self._gate)
        self._hashes = {**hashes, "config": provenance.settings_hash(training, *config)}

    def key(self) -> str | None:
        """Return the hash of all that the work depends on, under which checkpoints are kept.

        It is None, with a warning, where some of the user's code cannot be hashed.
        """
        subject = self._evaluator.subject
        unhashed = ["the model"] if self._hashes["model"] is None else []
        unhashed += filter(None, (stage.unhashed_code for stage in self._stages.values()))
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
        digest = hashlib.sha256(repr((self._hashes, versions, code)).encode())
        # Groups can be passed separately from the table, so the table's hash may not cover them.
        for codes in (subject.clean, *(partition.codes for partition in subject.partitions)):
            digest.update(codes.tobytes())
        digest.update(repr([partition.values for partition in subject.partitions]).encode())
        return digest.hexdigest()

    def _design_plan(self, work: Work) -> Designed:
        """Design a plan, if there is a target or an ε to design for and no plan was given.

        An `AuditError` from the design becomes a note in the result, and changes no verdict.
        """
        evaluator, settings = self._evaluator, self._settings
        design, gate = self._design, self._gate
        wanted = design.enabled and (design.epsilon or gate.targets())
        if not wanted or "inference" not in self._stages or self._is_given_a_plan:
            return Designed()
        try:
            return PlanSearch(evaluator, settings, self._hashes, gate, design, work.progress).run()
        except AuditError as error:
            return Designed(note=str(error))

    def _measure(self, work: Work) -> tuple[StageResult, NotAsking | None]:
        """Run the stages. Between them comes the rival, which training compares its runs with."""
        evaluator, settings, scoring = self._evaluator, self._settings, self._scoring
        subject, stages = evaluator.subject, self._stages
        measured = StageResult(provenance.setup(subject, settings), list(subject.findings))
        if "inference" in stages:
            measured = stages["inference"].run(work, measured, scoring)
        training, rival = cast(TrainingStage | None, stages.get("training")), None
        if subject.domains:
            flags = {"has_inference": "inference" in stages, "is_thorough": scoring is not None}
            rival = Rival(evaluator, settings, training, work, **flags)
            findings = [*measured.findings, *rival.findings]
            measured = replace(measured, findings=findings, without=rival.answers)
        if training:
            measured = training.run(work, measured, scoring)
        measured = replace(measured, inference=self._with_expected(measured.inference))
        measured = replace(measured, training=self._with_expected(measured.training))
        baseline = None if measured.inference else measured.baseline
        return measured, rival.record(baseline) if rival else None

    def _with_expected(self, candidates: Sequence[Any]) -> list[Any]:
        """Give each plan the responses that `monitor` will expect of it."""
        completed = list(candidates)
        for place, candidate in enumerate(candidates):
            if candidate.plan:
                plan = Plan.model_validate(candidate.plan)
                expected = expected_responses(plan, self._evaluator, self._settings.data)
                completed[place] = candidate.model_copy(update={"expected_responses": expected})
        return completed

    def perform(self, work: Work) -> Result:
        """Run the stages, search for a standard mechanism and a plan, and judge the candidates.

        If the design crashes, the audit is still finished. The error is then raised with the result
        as its `audit_result`.
        """
        subject, gate, audit_settings = self._evaluator.subject, self._gate, self._settings.audit
        if "inference" in self._stages:
            warn_of_broken_limits(self._evaluator.sample.subject, self._settings, gate, 4)
        measured, without = self._measure(work)
        setup = measured.setup
        trained = [
            with_runs_over_limit(c, gate, audit_settings.confidence) for c in measured.training
        ]
        candidates = [*measured.inference, *trained]
        recommendation, advice = None, Advice(note="The inference stage did not run.")
        if isinstance(inference := self._stages.get("inference"), InferenceStage):
            recommendation, advice = advise(inference, gate, setup, measured.inference, work)
        try:
            designed, crash = self._design_plan(work), None
        except Exception as error:  # It is raised again below, once the result is complete.
            note = f"The design stopped on an unexpected error ({describe(error)})."
            designed, crash = Designed(note=note), error
        advice = advice.model_copy(update={"design_note": designed.note, "plans": designed.tried})
        exposure = exposures(subject.as_reported(), audit_settings.seed)
        findings = [*measured.findings, *group_findings(candidates)]
        findings += plan_findings(candidates, self._all_rows, self._hashes, self._person)
        findings += proxy_findings(exposure)
        result = Result(
            **audit_settings.model_dump(include=set(Result.model_fields)),
            setup=setup,
            gate=gate.model_dump(mode="json"),
            provenance=provenance.provenance(subject, audit_settings.seed, self._hashes),
            skipped=self._skipped,
            recommendation=recommendation,
            design=designed.option,
            advice=advice.model_copy(update={"training": training_advice(gate, setup, trained)}),
            exposure=exposure,
            inference=measured.inference,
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
