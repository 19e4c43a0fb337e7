"""Writes the topics of page one that describe the judged candidates.

They say what the verdict covers, what a device sends, what stays unprotected, what privacy costs,
the worst case and who loses most. When several candidates were judged, each topic describes the one
that is worst in its respect, so two topics may be about different candidates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ldpaudit.metrics.catalogue.scores import AUC_LOSS
from ldpaudit.metrics.catalogue.utility import UTILITY
from ldpaudit.metrics.measurements import GROUP_ACCURACY, Measurement, rates
from ldpaudit.metrics.metric import Metric
from ldpaudit.plans.plan import Plan
from ldpaudit.report.charts import interval_of
from ldpaudit.report.plans import sent_words
from ldpaudit.report.privacy import observer_odds
from ldpaudit.report.rounding import format_percentages
from ldpaudit.report.wording import brief, delta_after, name_list, not_asked_words
from ldpaudit.schema.candidates import Candidate, Change, InferenceCandidate
from ldpaudit.schema.result import PROXY, SURE_PROXY, Audit
from ldpaudit.text import counted, shortened

_MOST_BARS = 3
_DECISION_KEPT, _RANKING_LOST = 0.9, 0.02
"""With this utility and a larger loss of AUC, a plan keeps the decision but not the ranking."""
LOST_RANKING = "The plan keeps the decision but not the ranking."
SELECTION_RATE = Metric(
    name="selection_rate",
    words="share selected",
    definition="The share of all people who get the positive class.",
    clean_overall=lambda c: c.selection_rate.clean if c.selection_rate else None,
    stored_as="selection_rate.private",
    comparison="at least",
)


@dataclass
class Topic:
    """A heading of page one, with its sentences."""

    heading: str
    sentences: list[str]
    more: Sequence[str] = ()
    """Sentences that are added if the page has room, the most useful first."""

    @property
    def text(self) -> str:
        return " ".join(self.sentences)

    def __str__(self) -> str:
        return f"{self.heading}: {self.text}"


def total_words(candidate: Candidate) -> str:
    return f"a total ε of {candidate.epsilon_total:.4g}{delta_after(' and ', candidate)}"


def _least_private(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.epsilon_total)


def _collected(candidate: Candidate) -> list[str]:
    return [name for name, epsilon in candidate.epsilon_by_column.items() if epsilon]


def _plan_and_others(candidate: Candidate) -> tuple[Plan | None, list[str]]:
    """Give the candidate's plan, if it has one, and the collected columns that are in no plan."""
    plan = Plan.model_validate(candidate.plan) if candidate.plan else None
    return plan, [name for name in _collected(candidate) if not plan or name not in plan.columns]


def _randomising_words(candidates: Sequence[Candidate]) -> str:
    """Say which columns the least private of the candidates randomises, how, and at what ε."""
    candidate = _least_private(candidates)
    plan, others = _plan_and_others(candidate)
    planned = [name for name in _collected(candidate) if name not in others]
    # Beside a plan, a column can only be the label, which is sent by randomized response.
    method = "rr" if plan else brief(candidate.numbered_mechanism)
    if not plan and (candidate.stage, method) == ("training", "rr"):
        method += " (randomized response)"
    elif plan and planned:
        method = f"plan {plan.hash[:8]}" + (f" and {name_list(others)} by rr" if others else "")
    words = "no private column collected"
    if names := planned or others:
        words = f"{name_list(names)} randomised by {method}, at {total_words(candidate)} per person"
    count = len(candidates)
    return words if count == 1 else f"any of {count} ways to randomise, up to {words}"


def covered(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    """Say what the verdict covers: the model, the columns, the mechanism and the total ε."""
    heading = "What may be approved" if audit.verdict == "pass" else "What was judged"
    if not judged:
        return Topic(heading, ["Nothing: no check counts."])
    inference, training = ([c for c in judged if c.stage == s] for s in ("inference", "training"))
    model = f"{brief(audit.setup.model, 64)}, predicting {brief(audit.setup.label)}"
    if (threshold := audit.setup.threshold) is not None:
        answer = audit.setup.positive or audit.setup.classes[1]
        model += f" {brief(answer)} at threshold {threshold:g}"
    sentences = [f"Using {model}, with {_randomising_words(inference)}."] if inference else []
    serves = {candidate.choices["serve"] for candidate in training}
    if training:
        action = "Training and using" if serves == {"private"} else "Training"
        opening = f"Separately, {action.lower()} it" if inference else f"{action} {model},"
        sentences.append(f"{opening} with {_randomising_words(training)}.")
    for name, epsilon in audit.setup.already_randomised.items():
        sentences.append(f"Figures are estimates for the true {brief(name)}, which was randomised.")
        if name in audit.setup.private:
            audited = (c.epsilon_by_column[name] for c in inference if not c.plan)
            rule = f"rr with ε = {epsilon:g} for it"
            if any(math.isclose(value, epsilon) for value in audited):
                sentences.append(f"The candidate {rule} is the deployed system.")
            else:
                sentences.append(f"The deployed system, {rule}, was not judged.")
    more = [] if training else ["The model stays as it was trained, without noise."]
    if not inference and "private" not in serves:
        more = ["It is assumed to be used on clean data."]
    return Topic(heading, sentences, more)


def sent(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    """Say what leaves a person's device, and how sure an observer can become from it."""
    candidate = _least_private(judged)
    names, odds = _collected(candidate), observer_odds(judged, audit.setup)
    plan, others = _plan_and_others(candidate)
    randomised = f"a randomised {name_list(others)}"
    payload = f"{randomised}, which may be the true value" if others else "nothing private"
    if plan:
        payload = sent_words(plan) + (f", and {randomised}" if others else "")
    sentences = [f"A person's device sends {payload}."]
    if candidate.asks:
        sentences.append(f"Public inputs alone decide who is asked. {not_asked_words(candidate)}")
    # ε bounds what the response reveals, and nothing that the other inputs reveal.
    exposed = [e.column for e in audit.exposure if e.score >= SURE_PROXY and e.column in names]
    if protected := [name for name in names if name not in exposed]:
        opening = f"For {name_list(protected)}, an" if exposed else "An"
        if candidate.asks:
            opening = f"Whatever the server asks, {opening[0].lower()}{opening[1:]}"
        bound = f"observer's odds between two people move by at most {odds.factor}"
        sentences.append(f"{opening} {bound}: {odds.meaning}.")
    if exposed:
        sentences.append(f"No odds are promised for {name_list(exposed)}.")
    times, again = audit.collections or 1, "Each further collection spends that ε again."
    if plan and not others:
        draws = f"The client draws {counted(plan.collections, 'response')} per person."
        again = f"{draws} A lost store or another device spends that ε again."
    if names and times > 1:
        total = times * candidate.epsilon_total
        sentences.append(f"That is for one collection: {times:,} of them spend ε = {total:.4g}.")
    for other in (other for other in judged if other.asks and other is not candidate):
        sentences.append(f"Under the plan, it answers one question. {not_asked_words(other)}")
    return Topic("What is sent", sentences, [again] if names and (plan or times == 1) else [])


def unprotected(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    """Say what the noise does not hide: the other inputs, what they give away, and who answered."""
    setup, sentences = audit.setup, []
    # The columns that make groups come first, as a reviewer will ask about those.
    grouped = {name for grouping in judged[0].groupings.values() for name in grouping.columns}
    if others := sorted(setup.unprotected, key=lambda name: name not in grouped):
        count = counted(len(others), "other input")
        sentences.append(f"The model's {count}: {name_list(others, 3)}.")
    for verb, low, high in (("give", SURE_PROXY, math.inf), ("partly give", PROXY, SURE_PROXY)):
        if exposed := [e.column for e in audit.exposure if low <= e.score < high]:
            sentences.append(f"They {verb} away {name_list(exposed, 3)}.")
    training = [candidate for candidate in judged if candidate.stage == "training"]
    used = [*setup.private, setup.label]
    if raw := [name for name in used if any(name not in c.epsilon_by_column for c in training)]:
        sentences.append(f"In {'some ' * (len(training) > 1)}training, also {name_list(raw, 3)}.")
    missing = any(candidate.unprotected_missing for candidate in judged)
    sentences.append(f"Who answered and who did not{', and which values are missing' * missing}.")
    if any(candidate.asks for candidate in judged):
        sentences.append("A question shows the device where that person's decision changes.")
    more = ["What the model has already learnt."] if len(training) < len(judged) else []
    return Topic("Not protected", sentences, more)


def _opening(word: str, candidate: Candidate, judged: Sequence[Candidate]) -> str:
    """Start a sentence with `word`, after naming the candidate if it is the worst of several."""
    if len(judged) == 1:
        return word.capitalize()
    if [other.stage for other in judged].count(candidate.stage) == 1:
        return f"In {candidate.stage}, {word}"
    name = f"{candidate.stage}, {brief(candidate.series)}, ε = {candidate.epsilon:.4g}"
    return f"At worst ({name}), {word}"


def costliest(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.accuracy_loss.value)


def loses_ranking(candidate: Candidate) -> bool:
    """Whether it is a plan that keeps the model's decisions, but not the order of its scores."""
    utility, loss = UTILITY.read(candidate), AUC_LOSS.read(candidate)
    keeps_decision = bool(candidate.plan and utility and utility.value >= _DECISION_KEPT)
    return keeps_decision and loss is not None and loss.value > _RANKING_LOST


def _from_to(change: Change | None, form: str) -> str:
    return f"from {change.clean:{form}} to {change.private.value:{form}}" if change else ""


def _score_sentences(audit: Audit, candidate: Candidate, judged: Sequence[Candidate]) -> list[str]:
    """Give the change in the share selected, and the largest loss of AUC of any candidate."""
    losses = [(loss.value, c) for c in (candidate, *judged) if (loss := AUC_LOSS.read(c))]
    _, worst = max(losses, key=lambda pair: pair[0], default=(0, candidate))
    auc, selected = _from_to(worst.auc, ".3f"), _from_to(candidate.selection_rate, ".1%")
    if auc and worst is candidate:
        sentences = [f"AUC goes {auc}{selected and f', and the share selected {selected}'}."]
    else:
        sentences = [f"The share selected goes {selected}."] if selected else []
        sentences += [f"{_opening('AUC', worst, judged)} goes {auc}."] if auc else []
    if any(map(loses_ranking, judged)):
        sentences.append(LOST_RANKING)
    if any(other.asks for other in judged):
        sentences.append("The plan gives no scores and no training data.")
    elif audit.setup.has_scores is False:
        sentences.append("The model gives labels alone.")
    return sentences


def cost(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    """Count the right answers in 1,000, without privacy and with it, and give the score's loss."""
    candidate = costliest(judged)
    accuracy, more = candidate.accuracy, []
    clean, private = round(1000 * accuracy.clean), round(1000 * accuracy.private.value)
    right = f"{clean:,} get the right answer without privacy and {private:,} with it"
    sentences = [f"{_opening('of', candidate, judged)} 1,000 people, {right}."]
    sentences += _score_sentences(audit, candidate, judged)
    if dropped := sum(entry.rows for entry in audit.setup.dropped_rows if entry.table == "test"):
        sentences.append(f"That leaves out {counted(dropped, 'row')} of the test table.")
    if accuracy.majority is not None:
        majority = round(1000 * accuracy.majority)
        more.append(f"Always predicting the majority class gets {majority:,} right.")
    if utility := UTILITY.read(candidate):
        changed = round(1000 * (1 - utility.value))
        more.append(f"The answer changes, for better or worse, for {changed:,} people.")
    return Topic("What it costs", sentences, more)


def worst_case(judged: Sequence[InferenceCandidate]) -> Topic | None:
    """Say how often the test row with the least utility keeps its answer."""
    if not judged:
        return None
    candidate = min(judged, key=lambda candidate: candidate.utility.worst.value)
    worst, same = candidate.utility.worst, "the same answer as without privacy"
    # Only a plan's sum over its responses tells a chance of 0 from one too small to compute.
    if candidate.plan and worst.basis == "exact" and worst.value == 0:
        outcome = f"At least one tested person never gets {same}"
    else:
        chance = "about " * (worst.basis == "approximate") + format_percentages(interval_of(worst))
        outcome = f"The worst-off tested person gets {same} {chance} of the time"
    where = f"Under {brief(candidate.series)} at ε = {candidate.epsilon:.4g}: " * (len(judged) > 1)
    return Topic("Worst case", [f"{where}{outcome}."])


class People:
    """A group, a class or a class within a group, and the share who get the right answer."""

    def __init__(self, group: str, label: str, clean: float, private: float) -> None:
        self.names, self.label = list(filter(None, [group, label])), label
        self.name, self.loss = ", ".join(self.names), clean - private
        self.in_hundred = [round(100 * min(max(share, 0), 1)) for share in (clean, private)]
        """The right answers in 100, without privacy and with it."""


def _people(rate: Measurement, audit: Audit) -> People:
    assert rate.clean and rate.estimate  # noqa: PT018
    group = f"{brief(rate.grouping or '')} {brief(rate.group.name)}" if rate.group else ""
    label = "" if rate.label is None else f"{brief(audit.setup.label)} {brief(rate.label)}"
    return People(group, label, rate.clean.value, rate.estimate.value)


def _by_loss(candidate: Candidate, audit: Audit) -> list[People]:
    """List each class of each group that is large enough to name, from the largest loss down."""
    people = []
    not_passed = {check.grouping for check in audit.checks if check.verdict != "pass"}
    for name, grouping in candidate.groupings.items():
        # A crossing's many small groups would otherwise always hold the largest loss, by chance.
        if len(grouping.columns) > 1 and name in audit.advisory and name not in not_passed:
            continue
        for rate in rates(candidate, name):
            # A group's accuracy stands in where none of its classes has enough rows.
            lacks_classes = rate.group and not (rate.group.small or rate.group.classes)
            if rate.label is not None or (lacks_classes and rate.metric is GROUP_ACCURACY):
                people.append(_people(rate, audit))
    # A rare class can be too small to name in every group, or in those where it loses most.
    for whole in (_people(rate, audit) for rate in rates(candidate)):
        parts = (part.loss for part in people if part.label == whole.label)
        if whole.loss > max(parts, default=-1) + 1e-9:
            people.append(whole)
    return sorted(people, key=lambda some: -some.loss)


def losers(audit: Audit, judged: Sequence[Candidate]) -> tuple[Topic, list[People]]:
    """Say who loses most under any judged candidate, and choose the people for the bar chart."""
    ranked = [(candidate, _by_loss(candidate, audit)) for candidate in judged]
    candidate, people = max(ranked, key=lambda pair: pair[1][0].loss if pair[1] else -1)
    sentences = []
    if people and (worst := people[0]).loss >= 0.005:
        clean, private = worst.in_hundred
        who = f"{_opening('people', candidate, judged)} with {' and '.join(worst.names)}"
        right = f"{clean} in 100 get the right answer without privacy, and {private} with it"
        sentences.append(f"{who}: {right}.")
    elif people:
        sentences.append("Of the full-size groups, none lose as much as 1 right answer in 100.")
    if not candidate.groupings:
        sentences.append("No groups were named, so nothing is known about them.")
    if too_small := _too_few_rows(candidate):
        sentences.append(f"Too few rows to judge reliably: {shortened(too_small, 2)}.")
    everyone = People("Everyone", "", candidate.accuracy.clean, candidate.accuracy.private.value)
    topic = Topic("Who loses most", sentences or ["This is not known."])
    return topic, [everyone, *people[:_MOST_BARS]]


def _too_few_rows(candidate: Candidate) -> list[str]:
    """Name the rare classes, then the small groups, then the other groups' rare classes."""
    small_groups, small_classes = [], []
    for name, grouping in sorted(candidate.groupings.items(), key=lambda g: len(g[1].columns)):
        for group in (group for group in grouping.groups if not group.swamped):
            who = f"{brief(name)} {brief(group.name)}"
            large = {*(group.classes or {}), *group.swamped_classes}
            rare = [f"{who}, class {brief(c)}" for c in candidate.classes if c not in large]
            small_groups += [who] if group.small else []
            small_classes += [] if group.small else rare
    rare_classes = [f"class {brief(label)}" for label in candidate.rare_classes]
    return rare_classes + small_groups + small_classes
