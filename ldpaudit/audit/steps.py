"""An audit whose settings have been checked, and its steps in order.

The model judged with no noise, which shows what no ε can achieve.

An audit says so before its long work, and `init` proposes only limits that can be met.
"""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ldpaudit.attach import provenance
from ldpaudit.attach.people import rare_categories, without_rare_names
from ldpaudit.attach.proxies import about_proxies, exposures
from ldpaudit.attach.subject import Subject
from ldpaudit.audit.result import Result
from ldpaudit.errors import AuditError, Problems, describe, suggestion
from ldpaudit.gate.findings import group_findings
from ldpaudit.gate.judging import BROKEN_WITHOUT_NOISE, judge
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import training_advice
from ldpaudit.gate.scope import Scope, check_gate, settle_stages
from ldpaudit.gate.single_runs import with_shares
from ldpaudit.inference.chunks import Evaluator
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.metrics.measuring import measure
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import Predictions, Tally
from ldpaudit.parallel.checkpoints import Work, code_hash
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import KINDS, Finding
from ldpaudit.schema.result import Advice, Check
from ldpaudit.schema.settings import Design, Inference, Settings, Training
from ldpaudit.search.design import Designed, PlanSearch
from ldpaudit.search.recommend import advise
from ldpaudit.search.split import held_out_rows, plan_findings
from ldpaudit.search.trials import has_target
from ldpaudit.stage import Stage, StageResult, evidence_of, population_of
from ldpaudit.training.stage import TrainingStage


class _Unchanged(Candidate):
    stage = "inference"


class WithoutNoise:
    """The figures of a candidate that changes no prediction, with the intervals of these rows."""

    def __init__(self, subject: Subject, settings: Settings, *, by_groups: bool = True) -> None:
        people, clean = population_of(subject), subject.clean
        unchanged = Predictions.of_probabilities(clean, np.eye(subject.classes.width)[clean])
        tally = Tally.of(people if by_groups else replace(people, partitions=()), unchanged, SCORES)
        spent = {"epsilon": 0, "epsilon_by_column": {}, "epsilon_total": 0, "delta_total": 0}
        given = {"mechanism": "no noise", "formulas": {}, **spent}
        self._candidate = _Unchanged(**measure(tally, "inference", evidence_of(settings), given))
        self._setup = provenance.setup(subject, settings)

    def checks(self, gate: Gate) -> list[Check]:
        """The checks that count under the gate's limits."""
        return judge(gate.unselective(), self._setup, [self._candidate]).checks

    def broken_limits(self, gate: Gate) -> list[Finding]:
        findings = judge(gate.unselective(), self._setup, [self._candidate]).findings
        return [finding for finding in findings if finding.code == BROKEN_WITHOUT_NOISE.code]


def warn_of_broken_limits(subject: Subject, settings: Settings, gate: Gate) -> None:
    """Warn of each limit that the model breaks by itself. The audit's result says so too."""
    by_groups = any(figure.without_privacy for figure in gate.figures("inference"))
    for finding in WithoutNoise(subject, settings, by_groups=by_groups).broken_limits(gate):
        warnings.warn(finding.message, stacklevel=4)


class PlannedAudit:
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
        """Raises every problem that the settings have, before any work.

        `read_whole` gives all the rows of a folder, of which the evaluator holds a sample.
        """
        subject, problems = evaluator.subject, Problems()
        self._all_rows, self._settings = subject, settings
        self._gate = (gate or Gate()).for_stage(inference)
        self._design = design or Design()
        self._is_given_a_plan = any(own and own.plan for own in (inference, training))
        inference, training, self._skipped = settle_stages(
            inference,
            training,
            any_private=bool(subject.domains),
            has_train=subject.train is not None,
        )
        plans = [stage.plan for stage in (inference, training) if stage.enabled and stage.plan]
        most = max((plan.collections for plan in plans), default=1)
        if most > (settings.audit.collections or 1):
            audit = settings.audit.model_copy(update={"collections": most})
            self._settings = settings = replace(settings, audit=audit)
        if splits := [plan.provenance.split for plan in plans if plan.provenance.split]:
            # Every candidate is judged on the same rows, so that their figures can be compared.
            subject = held_out_rows(
                read_whole() if read_whole else subject, splits, settings.data.person or None
            )
            evaluator = Evaluator(subject, settings.audit.seed, settings.audit.confidence, None)
        self._subject, self._evaluator = subject, evaluator
        stages: dict[str, Callable[[], Stage]] = {
            "inference": lambda: InferenceStage(evaluator, settings, inference),
            "training": lambda: TrainingStage(
                subject, settings, training, with_inference=inference.enabled
            ),
        }
        self._stages: dict[str, Stage] = {}
        for name, plan in stages.items():
            if all(skipped.stage != name for skipped in self._skipped):
                with problems.collect():
                    self._stages[name] = plan()
        with problems.collect():
            scope = Scope.of(
                inference,
                training,
                any_numeric=bool(subject.numeric),
                groupings=[partition.columns for partition in subject.partitions],
                has_positive=subject.positive is not None,
                confidence=settings.audit.confidence,
            )
            check_gate(self._gate, scope)
        for code in self._gate.accept.keys() - KINDS.keys():
            problems.add(f"accept: no finding has the code {code!r}. {suggestion(code, KINDS)}")
        problems.raise_if_any()
        given = (settings.audit, settings.data, subject.private, inference, self._gate)
        self._hashes = {**hashes, "config": provenance.settings_hash(training, *given)}

    def key(self) -> str | None:
        """What checkpoints are filed under. None, with a warning, where some code has no hash."""
        subject = self._subject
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
            return None
        versions = provenance.provenance(subject, 0, {}).versions
        digest = hashlib.sha256(repr((self._hashes, versions, code)).encode())
        # Groups may come apart from the table.
        for codes in (subject.clean, *(partition.codes for partition in subject.partitions)):
            digest.update(codes.tobytes())
        digest.update(repr([partition.values for partition in subject.partitions]).encode())
        return digest.hexdigest()

    def _designed(self, work: Work) -> Designed:
        """A design that cannot be made is a note, since it must not change the verdict."""
        options, gate = self._design, self._gate
        wanted = options.enabled and (options.epsilon or has_target(gate))
        if not wanted or "inference" not in self._stages or self._is_given_a_plan:
            return Designed(None, None, [])
        try:
            search = PlanSearch(
                self._evaluator, self._settings, self._hashes, gate, options, work.progress
            )
            return search.run()
        except AuditError as error:
            return Designed(None, str(error), [])

    def perform(self, work: Work) -> Result:
        subject, gate, options = self._subject, self._gate, self._settings.audit
        if "inference" in self._stages:
            warn_of_broken_limits(self._evaluator.sample.subject, self._settings, gate)
        found = StageResult(provenance.setup(subject, self._settings), list(subject.findings))
        for stage in self._stages.values():
            found = stage.run(work, found)
        setup, inferred = found.setup, found.inference
        trained = [with_shares(c, gate, options.confidence) for c in found.training]
        candidates = [*inferred, *trained]
        recommendation, advice = None, Advice(note="The inference stage did not run.")
        if isinstance(inference := self._stages.get("inference"), InferenceStage):
            recommendation, advice = advise(inference, gate, setup, inferred, work)
        fault = None
        try:
            designed = self._designed(work)
        except Exception as error:  # It is raised again below, once the result is complete.
            note = f"The design stopped on an unexpected error ({describe(error)})."
            designed, fault = Designed(None, note, []), error
        exposure = exposures(subject.as_reported(), options.seed)
        findings = [
            *found.findings,
            *group_findings(candidates),
            *plan_findings(
                candidates, self._all_rows, self._hashes, self._settings.data.person or None
            ),
            *about_proxies(exposure),
        ]
        result = Result(
            **options.model_dump(include=set(Result.model_fields)),
            setup=setup,
            gate=gate.model_dump(mode="json"),
            provenance=provenance.provenance(subject, options.seed, self._hashes),
            skipped=self._skipped,
            recommendation=recommendation,
            design=designed.option,
            advice=advice.model_copy(
                update={
                    "training": training_advice(gate, setup, trained),
                    "design_note": designed.note,
                    "plans": designed.tried,
                }
            ),
            exposure=exposure,
            inference=inferred,
            regions=found.regions,
            surface=found.surface,
            training=trained,
            without=found.without,
            **vars(judge(gate, setup, candidates, findings)),
        )
        if rare := {name: at for name in subject.private if (at := rare_categories(subject, name))}:
            result = Result.model_validate(without_rare_names(result.to_dict(), rare))
        if fault is not None:
            vars(fault)["audit_result"] = result
            fault.add_note("Only the design failed. This error's `audit_result` holds the audit.")
            raise fault
        return result
