"""Why the verdict is as it is, and what to do about it.

The whole decision, fitted to one short page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ldpaudit.gate.judging import BROKEN_WITHOUT_NOISE, meets, verdict_of
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import beside_verdict, stored_gate
from ldpaudit.report import topics as cost
from ldpaudit.report import topics as privacy
from ldpaudit.report.advice import cautions
from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.tables import format_estimate
from ldpaudit.report.topics import Topic, brief, first_sentence, some, total_words
from ldpaudit.report.wording import deciding_checks, figure_name, finding_text, limit_words
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Audit, Check, Option
from ldpaudit.schema.settings import AuditOptions, Inference
from ldpaudit.text import as_typed, counted, shortened

_EARLIER_RULES = (
    "An earlier release gave this verdict. Serious findings did not count, and recall and the "
    "total ε had no default limit."
)
_Choice = tuple[str, float, tuple[tuple[str, str], ...]]
"""What a candidate randomises and how, its ε, and the gate's other keys that select it."""


def _missed(check: Check, audit: Audit) -> str:
    figure = figure_name(check.figure) + (f" by {brief(check.grouping)}" if check.grouping else "")
    limit = limit_words(check)
    if check.estimate is None:
        return f"The {figure} cannot be measured. {check.note}"
    found = format_estimate(check.estimate, limit=check.limit)
    # A small group has no figures elsewhere on the page.
    where = f" That is {gap.where}." if (gap := audit.small_group_gap_of(check)) else ""
    return f"The {figure} is {found}, and must be {limit}.{where}"


def reasons(audit: Audit) -> Topic | None:
    """The check, or else the serious finding, that decided an audit which did not pass."""
    if audit.verdict == "pass":
        return None
    if not (deciding := deciding_checks(audit, len(audit.checks))):
        return Topic("Why", ["A serious finding blocks it."]) if audit.blocking_findings else None
    first, *others = deciding
    outcome = "failed" if audit.verdict == "fail" else "stayed unsettled"
    rest = [f"Besides, {counted(len(others), 'more check')} {outcome}."]
    return Topic("Why", [_missed(first, audit), *rest * bool(others)])


def serious(audit: Audit) -> Topic:
    """The findings that are not accepted, with those that decide the verdict first."""
    found = [f for f in beside_verdict(audit.findings) if not f.accepted]
    found.sort(key=lambda finding: (finding.severity == "serious", finding.blocks != "fail"))
    first, *others = [finding.message for finding in found] or ["None."]
    return Topic("Serious findings", [first], others)


def accepted(audit: Audit) -> Topic | None:
    """Every accepted finding that the audit raised, with the reason that was given."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for finding in audit.findings:
        if finding.accepted:
            openings = by_reason.setdefault((finding.code, finding.accepted), [])
            openings.append(first_sentence(finding.message))
    sentences = [
        f"{code}: {' '.join(openings)} Reason: “{reason}”"
        for (code, reason), openings in by_reason.items()
    ]
    return Topic("Accepted findings", sentences) if sentences else None


def loosened(audit: Audit) -> Topic | None:
    """Every default of the gate that was loosened or turned off."""
    if audit.gate_version == 1:
        return Topic("Earlier rules", [_EARLIER_RULES])
    gate, defaults, setup = stored_gate(audit), Gate(), audit.setup
    changes = []
    for figure in defaults.figures():
        limit, default = gate.limit(figure), defaults.limit(figure)
        if limit is False:
            changes.append(f"{figure.key} is off")
        elif limit is not True and not meets(limit, figure.comparison, default):
            changes.append(f"{figure.key} is {limit:g}, not {default:g}")
    if setup.confidence < (usual := AuditOptions.model_fields["confidence"].default):
        changes.append(f"confidence is {setup.confidence:g}, not {usual:g}")
    if setup.min_group_size > (usual := DataOptions.model_fields["min_group_size"].default):
        changes.append(f"min_group_size is {setup.min_group_size:,}, not {usual}")
    deltas = [r["delta"] for c in audit.candidates if audit.checks_of(c) for r in c.rules]
    if max(deltas, default=0) > (usual := Inference.model_fields["delta"].default):
        changes.append(f"delta is {max(deltas):g}, not {usual:g}")
    if _ignores_noise_at_both_ends(audit):
        changes.append('serve is "clean", so noise at both ends was not judged')
    changes += ["allow_inconclusive is on"] * gate.allow_inconclusive
    return Topic("Loosened limits", [f"{'; '.join(changes)}."]) if changes else None


def _ignores_noise_at_both_ends(audit: Audit) -> bool:
    """Whether inference and training randomise the inputs, and no check judges both at once."""
    served = {c.serve for c in audit.training if c.setting != "labels" and audit.checks_of(c)}
    return bool(audit.inference) and served == {"clean"}


def _passing_choices(candidates: Sequence[Candidate], audit: Audit) -> dict[_Choice, bool]:
    """By rising total ε, each way to select among candidates, and whether all it selects pass.

    `serve` is no part of a choice, since selecting clean rows would only hide a harm.
    """
    passes: dict[_Choice, bool] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.epsilon_total):
        keys = tuple((key, value) for key, value in candidate.choices.items() if key != "serve")
        choice = candidate.kind, candidate.epsilon, keys
        passes[choice] = passes.get(choice, True) and verdict_of(candidate, audit) == "pass"
    return passes


def passing(audit: Audit, judged: Sequence[Candidate]) -> Topic | None:
    """Where a stage leaves a choice of candidates: which of them pass, and how to select one."""
    gate, sentences, selectors = stored_gate(audit), [], []
    epsilons = {c.stage: gate.selectors(c.stage)["epsilon"] for c in judged}
    for stage, candidates in groupby(judged, lambda candidate: candidate.stage):
        if len(choices := _passing_choices(list(candidates), audit)) == 1:
            continue
        passed = [choice for choice, passes in choices.items() if passes]
        by_kind: dict[str, list[str]] = {}
        for kind, epsilon, _ in passed:
            by_kind.setdefault(brief(kind), []).append(f"{epsilon:.4g}")
        names = [f"{kind} at ε = {', '.join(values)}" for kind, values in by_kind.items()]
        count = f"In {stage}, {len(passed) or 'none'} of {len(choices)}"
        some_only = 0 < len(passed) < len(choices)
        sentences.append(f"{count}: {shortened(names, 3)}." if some_only else f"{count}.")
        if passed:
            _, epsilons[stage], keys = passed[0]
            selectors += [f"{key} = {as_typed(value)}" for key, value in keys]
    if selectors:
        by_stage = ", ".join(f"{stage} = {value!r}" for stage, value in epsilons.items() if value)
        lines = "; ".join([*selectors, f"epsilon = {{ {by_stage} }}"])
        sentences.append(f"To judge one alone, set in [gate]: {lines}.")
    return Topic("Which candidates pass", sentences) if sentences else None


def better_option(audit: Audit, judged: Sequence[Candidate]) -> Topic | None:
    """One that passes, where what was judged does not, or does with more ε."""
    inferring = [own for own in judged if own.stage == "inference"]
    holds = all(check.verdict == "pass" for check in audit.checks if check.stage == "inference")
    blamed = {key for finding in audit.blocking_findings for key in finding.candidates}
    holds = holds and not any(candidate.key in blamed for candidate in inferring)
    spent = min((own.epsilon_total for own in inferring), default=0.0)
    options: list[Option] = [own for own in (audit.design, audit.recommendation) if own]
    options = [
        o for o in options if o.verdict == "pass" and (not holds or o.epsilon_total < 0.95 * spent)
    ]
    if not options:
        return None
    best = min(options, key=lambda own: own.epsilon_total)
    what = (
        "A plan designed for this model (plan.json)"
        if best.plan
        else f"The mechanism {brief(best.series)}"
    )
    sentence = f"{what} passes the same limits at {total_words(best)}."
    if not best.epsilon_total:
        sentence = "Collecting no private column at all passes the same limits."
    warning = ["Serious findings would still block it."] if cautions(best, audit) else []
    # What was judged may yet pass, and then it is the more private.
    is_dearer = audit.verdict == "inconclusive" and best.epsilon_total > spent
    return Topic(
        f"{'Another' if is_dearer else 'A better'} option, not covered by this verdict",
        [sentence, *warning, "To use it, adopt it and audit again."],
    )


def next_step(audit: Audit, judged: Sequence[Candidate], has_better: bool) -> Topic:
    if audit.verdict == "pass":
        first = "Weigh the findings above, then sign" if beside_verdict(audit.findings) else "Sign"
        deploy = "Deploy exactly the rules in this report, with secure randomness."
        if any(own.plan for own in judged):
            deploy = "Check the plan's exported client with ldpaudit verify, then ship it." + (
                "" if all(own.plan for own in judged) else " Elsewhere follow this report's rules."
            )
        sentences = [f"{first} on the last page if you accept this.", deploy]
    elif blocking := [f for f in audit.blocking_findings if _decides(f, audit, has_better)]:
        codes = some(list(dict.fromkeys(finding.code for finding in blocking)))
        sentences = [
            "Do not deploy this." if audit.verdict == "fail" else "Do not approve it yet.",
            f"Resolve {codes}, or give a reason under accept in [gate], and audit again.",
        ]
    elif broken := [f for f in audit.findings if f.code == BROKEN_WITHOUT_NOISE.code]:
        keys = some(list(dict.fromkeys(finding.fields["key"] for finding in broken)))
        sentences = [
            "Do not deploy this." if audit.verdict == "fail" else "Do not approve it yet.",
            f"The model breaks {keys} with no noise at all, so change the model or that limit.",
        ]
    elif audit.verdict == "fail":
        remedy = (
            "Consider the better option."
            if has_better
            else "Change the mechanism, its ε or the model, and audit again."
        )
        sentences = ["Do not deploy this.", remedy]
    else:
        required = [check for check in audit.checks if not check.advisory]
        undefined = not required or any(check.estimate is None for check in required)
        data = "test rows" + " or training runs" * any(own.stage == "training" for own in judged)
        remedy = "Supply what the checks lack" if undefined else f"Add {data}, or raise ε"
        sentences = [f"Do not approve it yet. {remedy}, and audit again."]
    if audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive"):
        sentences.append("This result does not stop a pipeline, as allow_inconclusive is on.")
    return Topic("What to do next", sentences)


def _decides(finding: Finding, audit: Audit, has_better: bool) -> bool:
    """Whether dealing with this finding is the next step, rather than changing the candidate."""
    if finding.blocks != audit.verdict:
        return False
    return not finding.candidates or not (has_better or deciding_checks(audit, 1))


_MOST_WORDS = 345
_FRAME_WORDS = 52
"""Those of the template and the page's foot."""
_MOST_FINDINGS = 8

MEANINGS = {
    "pass": "Every required check meets the limit set for this audit.",
    "fail": "A check breaks its limit, or a serious finding shows harm.",
    "inconclusive": "The evidence does not show that the limits are met. This is not a pass.",
}


@dataclass(frozen=True)
class Decision:
    title: str
    meaning: str
    topics: list[Topic]
    bars: list[cost.People]
    better: Topic | None

    @property
    def words(self) -> int:
        topics = [*self.topics, *filter(None, [self.better])]
        texts = [self.title, self.meaning, *(f"{t.heading} {t.text}" for t in topics)]
        return _FRAME_WORDS + len(" ".join([*texts, *(f"{b.name} 1 2" for b in self.bars)]).split())

    def with_topic(self, place: int, topic: Topic) -> "Decision":
        return replace(self, topics=[*self.topics[:place], topic, *self.topics[place + 1 :]])


def decide(audit: Audit) -> Decision:
    judged, bars = split_by_gate(audit)[0], []
    topics = [privacy.covered(audit, judged), reasons(audit)]
    topics.append(passing(audit, judged))
    if judged:
        harshest, people = cost.harshest(audit, judged)
        bars = cost.bars(harshest, people)
        topics += [privacy.sent(audit, judged), privacy.unprotected(audit, judged)]
        topics += [cost.cost(audit, judged), cost.losers(harshest, people, judged)]
    better = better_option(audit, judged)
    topics += [loosened(audit), accepted(audit)]
    topics += [serious(audit), next_step(audit, judged, better is not None)]
    title, meaning = brief(audit.title, 120), MEANINGS[audit.verdict]
    return _fitted(Decision(title, meaning, list(filter(None, topics)), bars, better))


def told_in_full(audit: Audit) -> list[Topic]:
    """Page one's topics for a log, which has room for a line on each serious finding."""
    *before, serious, last = (decision := decide(audit)).topics
    found = [f for f in beside_verdict(audit.findings) if not f.accepted]
    each = [Topic(f.severity.capitalize(), [finding_text(f)]) for f in found[:_MOST_FINDINGS]]
    if rest := len(found[_MOST_FINDINGS:]):
        each.append(Topic("Serious", [f"And {rest:,} more, in the report."]))
    return [*before, *(each or [serious]), last, *filter(None, [decision.better])]


def _fitted(decision: Decision) -> Decision:
    """Serious findings get the room first, and a count stands for those that do not fit."""
    place = len(decision.topics) - 2
    serious = decision.topics[place]
    messages = [*serious.sentences, *serious.more]
    for shown in (*(messages[:n] for n in (3, 2, 1)), [first_sentence(messages[0])]):
        rest = len(messages) - len(shown)
        count = [f"See Findings for {counted(rest, 'more serious finding')}."] if rest else []
        decision = decision.with_topic(place, Topic(serious.heading, shown + count))
        if decision.words <= _MOST_WORDS:
            break
    while decision.words > _MOST_WORDS and len(decision.bars) > 2:
        decision = replace(decision, bars=decision.bars[:-1])
    for turn in range(2):
        for place, topic in enumerate(decision.topics):
            sentences = topic.sentences + topic.more[turn : turn + 1]
            if (
                fuller := decision.with_topic(place, replace(topic, sentences=sentences))
            ).words <= _MOST_WORDS:
                decision = fuller
    return decision
