"""Assembles page one of the report: the whole decision, in under 350 words.

`topics` describes the judged candidates. This module adds why the verdict is as it is, which
limits were loosened, which findings matter and what to do next, and then fits it all on one page.
The terminal and `summary.md` print the same topics.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

from ldpaudit.gate.judging import BROKEN_WITHOUT_NOISE, meets, verdict_of
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import beside_verdict, stored_gate
from ldpaudit.gate.rival import Rivalry
from ldpaudit.report import topics, wording
from ldpaudit.report.advice import cautions, not_asking_topic, plan_words, stored_rivalry
from ldpaudit.report.rounding import format_estimate
from ldpaudit.report.topics import People, Topic
from ldpaudit.report.wording import brief, name_list
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Audit, Option
from ldpaudit.schema.settings import AuditOptions, Inference
from ldpaudit.text import as_typed, counted, shortened

_MOST_WORDS = 344
_SPARE_WORDS = 10
"""Optional sentences leave this many of those words unused."""
_FRAME_WORDS, _LEGEND_WORDS = 29, 8
"""The words that the template and the page's footer add, and those of the bars' legend."""
_MOST_FINDINGS = 8
_MEANINGS = {
    "pass": "Every required check meets its limit.",
    "fail": "A limit is broken, or harm was found.",
    "inconclusive": "The evidence does not show that the limits are met. This is not a pass.",
}
_EARLIER_RULES = (
    "An earlier release gave this verdict. Serious findings did not count, and recall and the "
    "total ε had no default limit."
)


class PageOne:
    """The contents of page one. Its last two topics are the serious findings and the next step."""

    def __init__(self, audit: Audit) -> None:
        self.title, self.meaning = brief(audit.title, 120), _MEANINGS[audit.verdict]
        self.bars: list[People] = []
        judged, rivalry = wording.judged_among(audit.candidates, audit), stored_rivalry(audit)
        parts = [topics.covered(audit, judged), _why(audit), _passing_candidates(audit, judged)]
        if judged:
            losers, self.bars = topics.losers(audit, judged)
            parts += [topics.sent(audit, judged), topics.unprotected(audit, judged)]
            parts += [topics.cost(audit, judged), not_asking_topic(audit, rivalry)]
            parts += [topics.worst_case(wording.judged_among(audit.inference, audit)), losers]
        options = [o for o in (audit.design, audit.recommendation) if o and o.verdict == "pass"]
        best = min(options, key=lambda option: option.epsilon_total, default=None)
        self.better = _better_option(audit, best, rivalry)
        """An option that passes, which is set apart because the verdict does not cover it."""
        # The first serious finding gets the room first, then the bars, the other findings and the
        # optional sentences.
        wordings = list(_ways_to_shorten(_open_findings(audit)))
        findings = Topic("Serious findings", wordings[2])  # This has the first finding in full.
        parts += [_loosened_limits(audit), _accepted_findings(audit), findings]
        parts.append(_next_step(audit, rivalry, best if self.better else None))
        self.topics = list(filter(None, parts))

        while self.room < 0 and self.bars:
            # Everyone's bar alone would compare nothing.
            del self.bars[-1 if len(self.bars) > 2 else 0 :]
        for sentences in wordings:
            findings.sentences = sentences
            if self.room >= 0:
                break
        for turn in range(2):
            for topic in self.topics:
                if topic.more[turn:] and len(topic.more[turn].split()) <= self.room - _SPARE_WORDS:
                    topic.sentences.append(topic.more[turn])

    @property
    def room(self) -> int:
        """The number of words that still fit on the page. It is negative if the page overflows."""
        texts = [self.title, self.meaning, *(f"{bar.name} 1 2" for bar in self.bars)]
        texts += [f"{t.heading} {t.text}" for t in (*self.topics, self.better) if t]
        frame = _FRAME_WORDS + _LEGEND_WORDS * bool(self.bars)
        return _MOST_WORDS - frame - len(" ".join(texts).split())


def topics_for_logs(audit: Audit) -> list[Topic]:
    """Give page one's topics for a log, which has room for a line on each serious finding."""
    page, findings = PageOne(audit), _open_findings(audit)
    *opening, no_findings, next_step = page.topics
    texts = wording.first_few(list(map(wording.finding_text, findings)), _MOST_FINDINGS)
    lines = [Topic(f.severity.capitalize(), [t]) for f, t in zip(findings, texts, strict=False)]
    return [*opening, *(lines or [no_findings]), next_step, *filter(None, [page.better])]


def _open_findings(audit: Audit) -> list[Finding]:
    """List the findings that a summary must show, apart from the accepted ones."""
    return [finding for finding in beside_verdict(audit.findings) if not finding.accepted]


def _ways_to_shorten(findings: list[Finding]) -> Iterable[list[str]]:
    """Yield ever shorter wordings of the findings. A count stands for those that are left out."""
    findings = sorted(findings, key=lambda f: (f.severity == "serious", f.blocks != "fail"))
    messages = [finding.message for finding in findings] or ["None."]
    openings = ([_first_sentence(messages[0], most_words)] for most_words in (30, 15))
    for shown in (messages[:3], messages[:2], messages[:1], *openings):
        rest = len(messages) - len(shown)
        yield shown + [f"See Findings for {counted(rest, 'more serious finding')}."] * (rest > 0)


def _first_sentence(message: str, most_words: int = 30) -> str:
    words = message.partition(". ")[0].removesuffix(".").split()
    return " ".join(words[:most_words]) + ("…" if len(words) > most_words else ".")


def _why(audit: Audit) -> Topic | None:
    """Name the check, or else the serious finding, that decided an audit which did not pass."""
    if audit.verdict == "pass":
        return None
    if not (deciding := wording.deciding_checks(audit)):
        codes = name_list(list(dict.fromkeys(f.code for f in audit.blocking_findings)))
        return Topic("Why", [f"A serious finding blocks it: {codes}."]) if codes else None
    check, *others = deciding
    metric = wording.metric_words(check.figure)
    metric += f" by {brief(check.grouping)}" if check.grouping else ""
    if check.estimate is None:
        sentences = [f"The {metric} cannot be measured. {check.note}"]
    else:
        value = format_estimate(check.estimate, check.limit)
        sentences = [f"The {metric} is {value}, and must be {wording.limit_words(check)}."]
        sentences += ["The whole range must meet that."] * (check.verdict == "inconclusive")
        if gap := audit.small_group_gap_of(check):  # The rest of the page omits small groups.
            sentences.append(f"That is {gap.where}.")
    if others:
        outcome = "failed" if audit.verdict == "fail" else "came out inconclusive"
        sentences.append(f"Also, {counted(len(others), 'check')} {outcome}.")
    return Topic("Why", sentences)


def _passing_candidates(audit: Audit, judged: Sequence[Candidate]) -> Topic | None:
    """Where a stage has a choice of candidates, say which pass and how to select one."""
    gate, sentences, selectors = stored_gate(audit), [], []
    epsilons = {c.stage: gate.selectors(c.stage)["epsilon"] for c in judged}
    for stage, candidates in groupby(judged, lambda candidate: candidate.stage):
        # A choice passes if every candidate that it selects passes. `serve` is no part of a choice,
        # since selecting clean rows would only hide a harm.
        choices: dict[tuple[str, float, tuple[tuple[str, str], ...]], bool] = {}
        for candidate in sorted(candidates, key=lambda candidate: candidate.epsilon_total):
            keys = tuple(item for item in candidate.choices.items() if item[0] != "serve")
            choice = candidate.kind, candidate.epsilon, keys
            choices[choice] = choices.get(choice, True) and verdict_of(candidate, audit) == "pass"
        if len(choices) == 1:
            continue
        passed = [choice for choice, passes in choices.items() if passes]
        by_kind: dict[str, list[str]] = {}
        for kind, epsilon, _ in passed:
            by_kind.setdefault(brief(kind), []).append(f"{epsilon:.4g}")
        names = [f"{kind} at ε = {', '.join(values)}" for kind, values in by_kind.items()]
        count = f"In {stage}, {len(passed) or 'none'} of {len(choices)}"
        is_mixed = 0 < len(passed) < len(choices)
        sentences.append(f"{count}: {shortened(names, 3)}." if is_mixed else f"{count}.")
        if passed:
            _, epsilons[stage], keys = passed[0]
            selectors += [f"{key} = {as_typed(value)}" for key, value in keys]
    if selectors:
        by_stage = ", ".join(f"{stage} = {value!r}" for stage, value in epsilons.items() if value)
        lines = "; ".join([*selectors, f"epsilon = {{ {by_stage} }}"])
        sentences.append(f"To judge one alone, set in [gate]: {lines}.")
    return Topic("Which candidates pass", sentences) if sentences else None


def _loosened_limits(audit: Audit) -> Topic | None:
    """Name every default that was loosened or turned off."""
    if audit.gate_version == 1:
        return Topic("Earlier rules", [_EARLIER_RULES])
    gate, defaults, setup = stored_gate(audit), Gate(), audit.setup
    changes = []
    for metric in defaults.metrics():
        limit, default = gate.limit(metric), defaults.limit(metric)
        if limit is False:
            changes.append(f"{metric.key} is off")
        elif limit is not True and not meets(limit, metric.comparison, default):
            changes.append(f"{metric.key} is {limit:g}, not {default:g}")
    if setup.confidence < (usual := AuditOptions.model_fields["confidence"].default):
        changes.append(f"confidence is {setup.confidence:g}, not {usual:g}")
    if setup.min_group_size > (usual := DataOptions.model_fields["min_group_size"].default):
        changes.append(f"min_group_size is {setup.min_group_size:,}, not {usual}")
    deltas = [r["delta"] for c in wording.judged_among(audit.candidates, audit) for r in c.rules]
    if max(deltas, default=0) > (usual := Inference.model_fields["delta"].default):
        changes.append(f"delta is {max(deltas):g}, not {usual:g}")
    serves = {c.serve for c in wording.judged_among(audit.training, audit) if c.setting != "labels"}
    if audit.inference and serves == {"clean"}:
        changes.append('serve is "clean", so noise at both ends was not judged')
    if gate.allow_inconclusive:
        changes.append("allow_inconclusive is on")
    return Topic("Loosened limits", [f"{'; '.join(changes)}."]) if changes else None


def _accepted_findings(audit: Audit) -> Topic | None:
    """Name every accepted finding that the audit raised, with the reason that was given."""
    said: dict[tuple[str, str | None], list[str]] = {}
    for found in (finding for finding in audit.findings if finding.accepted):
        said.setdefault((found.code, found.accepted), []).append(_first_sentence(found.message))
    sentences = [f"{code}: {' '.join(said[code, why])} Reason: “{why}”" for code, why in said]
    return Topic("Accepted findings", sentences) if sentences else None


def _better_option(audit: Audit, best: Option | None, found: Rivalry | None) -> Topic | None:
    """Offer an option that passes, if the judged inference does not or spends clearly more ε."""
    inference = wording.judged_among(audit.inference, audit)
    blamed = {key for finding in audit.blocking_findings for key in finding.candidates}
    passes = all(check.verdict == "pass" for check in audit.checks if check.stage == "inference")
    passes = passes and not any(candidate.key in blamed for candidate in inference)
    spent = min((candidate.epsilon_total for candidate in inference), default=0.0)
    if best is None or (passes and best.epsilon_total >= 0.95 * spent):
        return None
    if found and found.passes and not best.epsilon_total:
        return None  # The topic on not asking has said so.
    name = f"{plan_words(best)} (plan.json)" if best.plan else f"The mechanism {brief(best.series)}"
    sentence = f"{name} passes the same limits at {topics.total_words(best)}."
    if not best.epsilon_total:
        sentence = "Collecting no private column at all passes the same limits."
    warning = ["It gives no scores and no training data."] if best.asks else []
    if best.auc and topics.loses_ranking(best):
        warning = [f"Its AUC is {best.auc.private.value:.3f}.", topics.LOST_RANKING]
    warning += ["Serious findings would still block it."] if cautions(best, audit) else []
    # An inconclusive candidate may yet pass, and would then be the more private of the two.
    spends_more = audit.verdict == "inconclusive" and best.epsilon_total > spent
    heading = f"{'Another' if spends_more else 'A better'} option, not covered by this verdict"
    return Topic(heading, [sentence, *warning, "Adopt it, and audit again."])


def _next_step(audit: Audit, found: Rivalry | None, better: Option | None) -> Topic:
    """Say whether to sign and deploy, or else what to change before the next audit."""
    # The search may have found constants that pass, where the rival does not.
    is_free = better and not better.epsilon_total
    judged = wording.judged_among(audit.candidates, audit)
    suffices = found and (found.passes or (audit.verdict == "pass" and found.without_gain))
    first = ["First consider not asking."] if suffices else []
    if audit.verdict == "pass" and (suffices or is_free):
        sentences = ["Do not sign yet.", *(first or ["First consider the better option."])]
        sentences.append("Collect only if you have another use for the answers.")
    elif audit.verdict == "pass":
        sign = "Weigh the findings above, then sign" if beside_verdict(audit.findings) else "Sign"
        if found and found.matched:
            sign = "Weigh not asking and the findings above, then sign"
        deploy = "Deploy exactly the rules in this report, with secure randomness."
        if plans := sum(bool(candidate.plan) for candidate in judged):
            deploy = "Check the exported client with ldpaudit verify, then ship it."
            deploy += " For the rest, follow this report's formulas." * (plans < len(judged))
            deploy += " A new model needs a new audit." * any(c.asks for c in judged)
        sentences = [f"{sign} on the last page if you accept this.", deploy]
    else:
        stop = "Do not deploy this." if audit.verdict == "fail" else "Do not approve it yet."
        sentences = [stop, *first, _remedy(audit, judged, better is not None)]
    if audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive"):
        sentences.append("This result does not stop a pipeline, as allow_inconclusive is on.")
    return Topic("What to do next", sentences)


def _remedy(audit: Audit, judged: Sequence[Candidate], has_better: bool) -> str:
    """Choose the first thing to change in an audit that did not pass."""
    blocking = [finding for finding in audit.findings if finding.blocks == audit.verdict]
    if has_better or wording.deciding_checks(audit):
        # The candidate has to change anyway, and the findings about it may then go away.
        blocking = [finding for finding in blocking if not finding.candidates]
    if blocking:
        codes = name_list(list(dict.fromkeys(finding.code for finding in blocking)))
        return f"Resolve {codes}, or give a reason under accept in [gate], and audit again."
    if broken := [f for f in audit.findings if f.code == BROKEN_WITHOUT_NOISE.code]:
        keys = name_list(list(dict.fromkeys(finding.fields["key"] for finding in broken)))
        return f"The model breaks {keys} with no noise at all, so change the model or that limit."
    if audit.verdict == "fail":
        change = "Change the mechanism, its ε or the model, and audit again."
        return "Consider the better option." if has_better else change
    required = [check for check in audit.checks if not check.advisory]
    if not required or any(check.estimate is None for check in required):
        return "Supply what the checks lack, and audit again."
    runs = " or training runs" * any(candidate.stage == "training" for candidate in judged)
    return f"Add test rows{runs}, or raise ε, and audit again."
