"""An audit whose settings have been checked, and its steps in order."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from ldpaudit import provenance
from ldpaudit.advice.recommending import advise
from ldpaudit.errors import Problems
from ldpaudit.inference.surface import decision_surface
from ldpaudit.mechanisms.plan import Plan
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.options import Gate, Inference, Training
from ldpaudit.result import Result
from ldpaudit.schema import InferenceCandidate, TrainingCandidate
from ldpaudit.stages import Stages
from ldpaudit.subject import DataOptions
from ldpaudit.training.planning import plan_training
from ldpaudit.training.trainers import about_training
from ldpaudit.verdict.findings import about_figures, most_severe_first
from ldpaudit.verdict.gate import judge
from ldpaudit.verdict.proxies import about_proxies, exposures
from ldpaudit.verdict.scope import Scope, check_gate, settle_stages
from ldpaudit.verdict.single_runs import about_runs, with_shares
from ldpaudit.verdict.training_advice import training_advice
from ldpaudit.work.code_hash import code_hash
from ldpaudit.work.pieces import Work


class PlannedAudit:
    def __init__(
        self,
        stages: Stages,
        data: DataOptions,
        hashes: Mapping[str, str | None],
        inference: Inference | None,
        training: Training | None,
        gate: Gate | None,
    ) -> None:
        """Raises every problem that the settings have, before any work."""
        subject, options, problems = stages.subject, stages.options, Problems()
        inference, training, self._skipped = settle_stages(
            inference,
            training,
            any_private=bool(subject.domains),
            has_train=subject.train is not None,
        )
        self._stages, self._inference, self._training = stages, inference, training
        self._gate = gate or Gate()
        self._plans: list[Plan] = []
        self._sweep = None
        with problems.collect():
            self._plans = stages.plan_inference(inference) if inference.enabled else []
        with problems.collect():
            self._sweep = (
                plan_training(subject, training, options.budget) if training.enabled else None
            )
        with problems.collect():
            scope = Scope.of(
                inference,
                training,
                any_numeric=bool(subject.numeric),
                groupings=[partition.columns for partition in subject.partitions],
                has_positive=subject.positive is not None,
                confidence=options.confidence,
            )
            check_gate(self._gate, scope)
        problems.raise_if_any()
        settings = (options, data, subject.domains, inference, self._gate)
        self._hashes = {**hashes, "config": provenance.settings_hash(training, *settings)}

    @property
    def key(self) -> str | None:
        """What checkpoints are filed under. None where a result rests on code with no hash."""
        subject = self._stages.subject
        own_mechanism = any(plan.mechanism not in MECHANISMS for plan in self._plans)
        if self._hashes["model"] is None or self._training.fit or own_mechanism:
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

    def perform(self, work: Work) -> Result:
        stages, gate = replace(self._stages, work=work), self._gate
        subject, options = stages.subject, stages.options
        setup = provenance.setup(subject, options.budget, options.confidence, stages.min_group_size)
        inferred: list[InferenceCandidate] = []
        trained: list[TrainingCandidate] = []
        findings, regions = list(subject.findings), None
        if self._plans:
            inferred, found = stages.survey(self._plans, regions=self._inference.regions)
            if stages.scanner.parts:  # The subject is only the first of them.
                by_class = found.candidates[0].tally.by_class
                whole = {
                    "test_rows": found.rows,
                    "classes": [name for (name,) in by_class.values],
                    "classes_in_test": int((by_class.correct.rows > 0).sum()),
                    "dropped_rows": found.dropped,
                }
                setup, findings = setup.model_copy(update=whole), []
            findings += stages.about_mechanisms(self._inference, self._plans) + found.findings
            regions = found.regions()
        if self._sweep:
            trained, noticed = stages.train(*self._sweep, self._training.runs)
            trained = [with_shares(candidate, gate, options.confidence) for candidate in trained]
            findings += [*noticed, *about_runs(trained, gate), *about_training(self._training)]
        findings += about_figures([*inferred, *trained])

        recommendation, advice = advise(
            stages, self._inference, gate, setup, inferred, work.progress
        )
        exposure = exposures(subject, options.seed)
        return Result(
            title=options.title,
            owner=options.owner,
            purpose=options.purpose,
            version=options.version,
            setup=setup,
            gate=gate.model_dump(mode="json"),
            provenance=provenance.provenance(subject, options.seed, self._hashes),
            skipped=self._skipped,
            regions=regions,
            inference=inferred,
            training=trained,
            recommendation=recommendation,
            advice=advice.model_copy(update={"training": training_advice(gate, setup, trained)}),
            exposure=exposure,
            surface=decision_surface(subject) if regions else None,
            findings=most_severe_first([*findings, *about_proxies(exposure)]),
            **judge(gate, setup, [*inferred, *trained]),
        )
