"""The inference stage: the model stays as it is, and its inputs arrive randomised.

It makes a candidate of each mechanism and ε, and of any plan, has an `Evaluator` analyse them
together, and builds their records.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import isclose

from ldpaudit import stage
from ldpaudit.attach.asking import check_classes, check_same_inputs
from ldpaudit.attach.people import REPEATED_PEOPLE
from ldpaudit.attach.provenance import check_same_threshold
from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import check_client_reading
from ldpaudit.domains import Domain
from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.analysis import check_can_ask
from ldpaudit.inference.chunks import Evaluator, Query, Summary
from ldpaudit.inference.regions import SAMPLED_ROWS, decision_surface
from ldpaudit.mechanisms import MECHANISMS, Mechanism
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set, plan_rules
from ldpaudit.metrics.measuring import measure_all
from ldpaudit.metrics.tally import CORRECT
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.settings import Inference, Settings
from ldpaudit.stage import StageResult

_DEPLOYED_NOT_AUDITED = FindingKind.warning(
    "deployed_not_audited",
    "No candidate gives an input the ε at which it was already randomised",
    "The deployed system collects {column} at ε = {epsilon:g}, and no candidate does. Add that to "
    "the inference stage's `epsilons`.",
)
_DEPLOYED_WITH_GAPS = FindingKind.serious(
    "deployed_with_gaps",
    "An input that was already randomised has missing values, which no candidate would send",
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
    """The rules of one candidate. `domains` replace the subject's, to give other shares of ε."""
    domains, arrays = domains or subject.private, subject.layout.wide
    return make_rule_set(
        mechanism, epsilon, domains, budget, arrays=arrays, fills=subject.fills, delta=delta
    )


def checked_plan_rules(subject: Subject, plan: Plan) -> RuleSet:
    """The rules of a given plan, after checking that its audit would speak for the real system."""
    stage.refuse_arrays(subject)
    rules = plan_rules(plan, subject.domains)
    check_client_reading(plan, subject.test.private)
    if rule := rules.question:
        check_can_ask(subject)
        check_same_threshold(plan.provenance, subject.model)
        check_classes(rule.questions, [] if subject.classes.open else subject.classes.values)
        check_same_inputs(plan, rule.questions, subject, rule.responses)
    return rules


def _with_shares(domains: Mapping[str, Domain], options: Inference) -> dict[str, Domain]:
    """Apply the `shares` and `fill` of the inference settings to the domains."""
    problems, changed = Problems(), dict(domains)
    for name in {**options.shares, **options.fill}:
        with problems.collect(f"{'shares' if name in options.shares else 'fill'}: {name!r}: "):
            if name not in domains:
                raise InputError(f"this is not a private column. {suggestion(name, domains)}")
            share = options.shares.get(name, domains[name].share * domains[name].collect)
            changed[name] = domains[name].with_share(share, options.fill.get(name))
    problems.raise_if_any()
    return changed


def _not_audited(subject: Subject, candidates: Sequence[InferenceCandidate]) -> Iterator[Finding]:
    """Warn where no candidate is the deployed system that already randomised an input."""
    for name, column in subject.collected.items():
        spent = [c.epsilon_by_column.get(name, 0) for c in candidates if not c.plan]
        if name in subject.domains and not any(isclose(e, column.epsilon) for e in spent):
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
    scored: Sequence[int] = (),
) -> tuple[list[InferenceCandidate], Summary]:
    """Analyse some candidates together. Returns their records, and the summary behind them.

    `mechanisms` are all those of the audit, so that two with one name can be numbered. The
    candidates at the positions `scored` get the metrics of scores too, where those can be measured.
    """
    audit = settings.audit
    scored = () if stage.why_no_scores(evaluator.subject) else scored
    scored = [position for position in scored if not rule_sets[position].question]
    query = Query(rule_sets, audit.seed, audit.confidence, SAMPLED_ROWS * regions, worst, scored)
    summary = evaluator.evaluate(query, work)
    fields = [stage.rule_fields(rule_set, mechanisms) for rule_set in rule_sets]
    for record, rule_set, candidate in zip(fields, rule_sets, summary.candidates, strict=True):
        record["id"] = stage.candidate_id("inference", rule_set)
        record.update(vars(candidate), utility=dict(candidate.utility))
    records = measure_all(summary.tally, "inference", stage.evidence_of(settings), fields)
    # Where true values are estimated from responses, even the rows' own average is not exact.
    for record in records if evaluator.subject.copies else ():
        record["utility"]["average"] = record["utility"]["population"]
    return [InferenceCandidate(**record) for record in records], summary


class InferenceStage(stage.Stage):
    """Audits the candidates that the `[inference]` settings describe."""

    def __init__(self, evaluator: Evaluator, settings: Settings, options: Inference) -> None:
        self.evaluator, self.settings, self.options = evaluator, settings, options
        subject, self.budget = evaluator.subject, options.budget or settings.audit.budget
        self.domains = _with_shares(subject.private, options)
        self.mechanisms = options.audited(any_numeric=bool(subject.numeric))
        planned = [
            inference_rules(subject, kind, e, self.budget, options.delta, self.domains).checked()
            for kind in self.mechanisms
            for e in options.epsilons
        ]
        if options.plan:
            planned.append(checked_plan_rules(subject, options.plan))
        self._rule_sets = list({stage.candidate_id("inference", r): r for r in planned}.values())
        self._custom = [kind.name for kind in self.mechanisms if kind.name not in MECHANISMS]
        self.unhashed_code = "your own mechanism" if self._custom else None
        self.why_no_scores = stage.why_no_scores(subject)

    def run(self, work: Work, earlier: StageResult, scoring: Gate | None) -> StageResult:
        subject, options = self.evaluator.subject, self.options
        choices = enumerate(({"mechanism": r.mechanism}, r.epsilon) for r in self._rule_sets)
        scored = [at for at, choice in choices if scoring and scoring.selects("inference", *choice)]
        asked = self._rule_sets, work, self.mechanisms, options.regions
        candidates, summary = audit_rules(self.evaluator, self.settings, *asked, scored=scored)
        setup = earlier.setup.model_copy(update={"inference_budget": options.budget})
        findings = list(earlier.findings)
        if self.evaluator.parts:  # The subject is only a sample of the folder's rows.
            everyone = summary.tally.everyone
            whole = {
                "test_rows": summary.rows,
                "classes": everyone.classes,
                "classes_in_test": int((everyone.by_cell(CORRECT).rows > 0).sum()),
                "dropped_rows": summary.dropped,
            }
            setup = setup.model_copy(update=whole)
            findings = [finding for finding in findings if finding.code == REPEATED_PEOPLE.code]
        findings += [stage.CUSTOM_MECHANISM(mechanism=name) for name in self._custom]
        chosen = "mechanisms" in options.model_fields_set and options.mechanisms != ("rr",)
        findings += [stage.ONLY_RR()] if chosen and not subject.numeric else []
        findings += _not_audited(subject, candidates)
        regions = summary.regions()
        surface = decision_surface(subject.as_reported()) if regions else None
        if surface:  # Other files may have brought more classes.
            places = [*map(setup.classes.index, earlier.setup.classes), len(setup.classes)]
            classes = [[places[label] for label in line] for line in surface.classes]
            surface = surface.model_copy(update={"classes": classes})
        return StageResult(setup, findings + summary.findings, candidates, regions, surface)
