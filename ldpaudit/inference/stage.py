"""The inference stage: the model stays as it is, and its inputs arrive randomised."""

from collections.abc import Iterator, Mapping, Sequence
from math import isclose

from ldpaudit.attach.people import REPEATED_PEOPLE
from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import check_client_reading
from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.inference.chunks import Evaluator, Query, Summary
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.inference.surface import decision_surface
from ldpaudit.mechanisms import Domain, Mechanism
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set
from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY
from ldpaudit.metrics.tally import CORRECT
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.plans.rule import plan_rules
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.settings import Inference, Settings
from ldpaudit.stage import (
    ONLY_RR,
    OWN_MECHANISM,
    Stage,
    StageResult,
    candidate_id,
    candidate_record,
    checked,
    namesake,
    refuse_arrays,
)

_DEPLOYED_NOT_AUDITED = FindingKind(
    "deployed_not_audited",
    "No candidate gives an input the ε at which it was already randomised",
    "warning",
    "The deployed system collects {column} at ε = {epsilon:g}, and no candidate does. Add that to "
    "the inference stage's `epsilons`.",
)
_DEPLOYED_WITH_GAPS = FindingKind(
    "deployed_with_gaps",
    "An input that was already randomised has missing values, which no candidate would send",
    "serious",
    "The deployed system left {column} missing in some test rows, so its ε does not cover whether "
    "a value is missing. Every candidate replaces such a value by `fill` before the noise, so none "
    "is that system. Make the deployed system do so too.",
)


def inference_rules(
    subject: Subject,
    mechanism: type[Mechanism],
    epsilon: float,
    budget: Budget,
    delta: float,
    domains: Mapping[str, Domain] | None = None,
) -> RuleSet:
    """For the subject's private columns, or for those with other shares."""
    domains, arrays = domains or subject.private, subject.layout.wide
    return make_rule_set(
        mechanism, epsilon, domains, budget, arrays=arrays, fills=subject.fills, delta=delta
    )


def _with_shares(domains: Mapping[str, Domain], options: Inference) -> dict[str, Domain]:
    """The domains under the stage's own `shares` and `fill`."""
    problems, changed = Problems(), dict(domains)
    for name in {**options.shares, **options.fill}:
        with problems.collect(f"{'shares' if name in options.shares else 'fill'}: {name!r}: "):
            if name not in domains:
                raise InputError(f"this is not a private column. {suggestion(name, domains)}")
            share = options.shares.get(name, domains[name].share * domains[name].collect)
            changed[name] = domains[name].with_share(share, options.fill.get(name))
    problems.raise_if_any()
    return changed


def _with_estimated_average(candidate: InferenceCandidate) -> InferenceCandidate:
    """Where true values are estimated from responses, even the rows' own average is not exact."""
    utility = candidate.utility.model_copy(update={"average": POPULATION_UTILITY.read(candidate)})
    return candidate.model_copy(update={"utility": utility})


def _not_audited(subject: Subject, candidates: Sequence[InferenceCandidate]) -> Iterator[Finding]:
    for name, column in subject.collected.items():
        spent = [c.epsilon_by_column.get(name, 0) for c in candidates if not c.plan]
        if name in subject.domains and not any(isclose(own, column.epsilon) for own in spent):
            yield _DEPLOYED_NOT_AUDITED(column=name, epsilon=column.epsilon)
        if name in subject.domains and subject.test.private[name].missing.any():
            yield _DEPLOYED_WITH_GAPS(column=name)


def audit_rules(
    evaluator: Evaluator,
    settings: Settings,
    rule_sets: Sequence[RuleSet],
    work: Work,
    mechanisms: Sequence[type[Mechanism]] = (),
    regions: bool = False,
    *,
    worst: bool = True,
) -> tuple[list[InferenceCandidate], Summary]:
    """`mechanisms` are all those of the audit, among which namesakes are numbered."""
    audit = settings.audit
    query = Query(rule_sets, audit.seed, audit.confidence, SAMPLED_ROWS * regions, worst)
    found = evaluator.evaluate(query, work)
    candidates = [
        candidate_record(
            InferenceCandidate,
            rule_set,
            own.tally,
            settings,
            id=candidate_id("inference", rule_set),
            namesake=namesake(rule_set, mechanisms),
            method=own.method,
            method_note=own.note,
            utility=dict(own.utility),
            region_mass=own.region_mass,
        )
        for rule_set, own in zip(rule_sets, found.candidates, strict=True)
    ]
    if evaluator.subject.copies:
        candidates = list(map(_with_estimated_average, candidates))
    return candidates, found


class InferenceStage(Stage):
    def __init__(self, evaluator: Evaluator, settings: Settings, options: Inference) -> None:
        self.evaluator, self.settings, self.options = evaluator, settings, options
        subject, self.budget = evaluator.subject, options.budget or settings.audit.budget
        self.domains = _with_shares(subject.private, options)
        self.mechanisms = options.audited(any_numeric=bool(subject.numeric))
        planned = [
            checked(
                inference_rules(
                    subject, mechanism, epsilon, self.budget, options.delta, self.domains
                )
            )
            for mechanism in self.mechanisms
            for epsilon in options.epsilons
        ]
        if options.plan:
            refuse_arrays(subject)
            planned.append(plan_rules(options.plan, subject.domains))
            check_client_reading(options.plan, subject.test.private)
        self._rule_sets = list({candidate_id("inference", own): own for own in planned}.values())
        self._own = [kind.name for kind in self.mechanisms if kind.name not in MECHANISMS]
        self.unhashed_code = "your own mechanism" if self._own else None

    def audit(
        self, rule_sets: Sequence[RuleSet], work: Work, *, regions: bool = False
    ) -> tuple[list[InferenceCandidate], Summary]:
        return audit_rules(self.evaluator, self.settings, rule_sets, work, self.mechanisms, regions)

    def run(self, work: Work, so_far: StageResult) -> StageResult:
        subject, options = self.evaluator.subject, self.options
        candidates, found = self.audit(self._rule_sets, work, regions=options.regions)
        setup = so_far.setup.model_copy(update={"inference_budget": options.budget})
        findings = list(so_far.findings)
        if self.evaluator.parts:  # The subject is only a sample of their rows.
            everyone = found.candidates[0].tally.everyone
            whole = {
                "test_rows": found.rows,
                "classes": everyone.classes,
                "classes_in_test": int((everyone.by_cell(CORRECT).rows > 0).sum()),
                "dropped_rows": found.dropped,
            }
            setup = setup.model_copy(update=whole)
            findings = [finding for finding in findings if finding.code == REPEATED_PEOPLE.code]
        findings += [OWN_MECHANISM(mechanism=name) for name in self._own]
        chosen = "mechanisms" in options.model_fields_set and options.mechanisms != ("rr",)
        findings += [ONLY_RR()] if chosen and not subject.numeric else []
        findings += _not_audited(subject, candidates)
        regions = found.regions()
        surface = decision_surface(subject.as_reported()) if regions else None
        if surface:  # Other files may have brought more classes.
            places = [*map(setup.classes.index, so_far.setup.classes), len(setup.classes)]
            classes = [[places[label] for label in line] for line in surface.classes]
            surface = surface.model_copy(update={"classes": classes})
        return StageResult(setup, findings + found.findings, candidates, regions, surface)
