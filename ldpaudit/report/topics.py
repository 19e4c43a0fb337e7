"""What the verdict covers, what is sent, and what that leaves unprotected.

A heading and its sentences, and the short forms of users' names that they hold.

What privacy costs in right answers, and who bears it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.gate.rejudging import unprotected_gaps
from ldpaudit.plans.plan import Plan
from ldpaudit.report.advice import sent_words
from ldpaudit.report.sections.privacy import observer_odds
from ldpaudit.report.tables import delta_after
from ldpaudit.schema.candidates import Candidate, InferenceCandidate, TrainingCandidate
from ldpaudit.schema.result import PROXY, SURE_PROXY, Audit
from ldpaudit.text import counted, shortened


@dataclass(frozen=True)
class Topic:
    heading: str
    sentences: list[str]
    more: list[str] = field(default_factory=list)
    """Said where the page has room, the most telling first."""

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def brief(name: str, width: int = 40) -> str:
    words = name.split()
    short = " ".join(words[: width // 8]) if len(words) > width // 8 else name
    return short[: width - 1] + "…" if len(short) > width or short != name else name


def first_sentence(message: str, most_words: int = 30) -> str:
    words = message.partition(". ")[0].removesuffix(".").split()
    return " ".join(words[:most_words]) + ("…" if len(words) > most_words else ".")


def some(names: Sequence[str], most: int = 4) -> str:
    shown = list(map(brief, names if len(names) <= most else names[: most - 1]))
    shown += [f"{len(names) - len(shown):,} more"] * (len(shown) < len(names))
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


_MOST_BARS = 3


@dataclass(frozen=True)
class People:
    """Some people, and the share of them who get the right answer."""

    group: str
    label: str | None
    clean: float
    private: float

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.group, self.label]))

    @property
    def loss(self) -> float:
        return self.clean - self.private

    @property
    def in_hundred(self) -> tuple[int, int]:
        clean, private = (round(100 * min(max(own, 0), 1)) for own in (self.clean, self.private))
        return clean, private


def _opening(word: str, candidate: Candidate, judged: Sequence[Candidate]) -> str:
    if len(judged) == 1:
        return word.capitalize()
    name = f"{candidate.stage}, {brief(candidate.series)}, ε = {candidate.epsilon:.4g}"
    return f"At worst ({name}), {word}"


def cost(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    candidate = max(judged, key=lambda own: own.accuracy_loss.value)
    accuracy, opening = candidate.accuracy, _opening("of", candidate, judged)
    clean, private = (round(1000 * own) for own in (accuracy.clean, accuracy.private.value))
    sentences = [
        f"{opening} 1,000 people, {clean:,} get the right answer without privacy "
        f"and {private:,} with it."
    ]
    if dropped := sum(own.rows for own in audit.setup.dropped_rows if own.table == "test"):
        sentences.append(f"That leaves out {counted(dropped, 'row')} of the test table.")
    more = []
    if accuracy.majority is not None:
        more.append(
            f"Always answering the commonest class gives {round(1000 * accuracy.majority):,}."
        )
    if isinstance(candidate, InferenceCandidate):
        changed = round(1000 * (1 - candidate.utility.average.value))
        more.append(f"The answer changes, for better or worse, for {changed:,}.")
    return Topic("What it costs", sentences, more)


def by_loss(candidate: Candidate, audit: Audit) -> list[People]:
    """Each class of each group that can be named, from the largest loss down."""
    found, label = [], brief(audit.setup.label)
    failed = {check.grouping for check in audit.checks if check.verdict != "pass"}
    for name, grouping in candidate.groupings.items():
        # A crossing's many small groups would else always hold the largest loss, by chance.
        if len(grouping.columns) > 1 and name in audit.advisory and name not in failed:
            continue
        for group in (g for g in grouping.groups if not g.small):
            who = f"{brief(name)} {brief(group.name)}"
            for value, rates in (group.classes or {}).items():
                found.append(People(who, f"{label} {brief(value)}", rates.clean, rates.private))
            if not group.classes and None not in (
                both := (group.accuracy_clean, group.accuracy_private)
            ):
                found.append(People(who, None, *both))  # type: ignore[arg-type]
        found += [
            People(f"{brief(name)} {brief(g.name)}", f"{label} {brief(c)}", r.clean, r.private)
            for g in grouping.groups
            for c, r in g.small_classes.items()
        ]
    # A rare class can be too small to name in every group, or in those where it loses most.
    for value, own in candidate.classes.items():
        whole = People("", f"{label} {brief(value)}", own.clean, own.private)
        parts = (part.loss for part in found if part.label == whole.label)
        if own.rows >= FEW_PEOPLE and whole.loss > max(parts, default=-1) + 1e-9:
            found.append(whole)
    return sorted(found, key=lambda own: -own.loss)


def harshest(audit: Audit, judged: Sequence[Candidate]) -> tuple[Candidate, list[People]]:
    """The candidate under which some people lose most, and all its people by their loss."""
    each = [(own, by_loss(own, audit)) for own in judged]
    return max(each, key=lambda pair: max((own.loss for own in pair[1]), default=-1))


def losers(candidate: Candidate, people: list[People], judged: Sequence[Candidate]) -> Topic:
    sentences = []
    if people and (worst := people[0]).loss >= 0.005:
        clean, private = worst.in_hundred
        who = " and ".join(filter(None, [worst.group, worst.label]))
        sentences.append(
            f"{_opening('people', candidate, judged)} with {who}: {clean} in 100 get the right "
            f"answer without privacy, and {private} with it."
        )
    elif people:
        sentences.append("Of the full-size groups, none lose as much as 1 right answer in 100.")
    if not candidate.groupings:
        sentences.append("No groups were named, so nothing is known about them.")
    if thin := _too_few_rows(candidate):
        sentences.append(f"Too few rows to judge surely: {shortened(thin, 2)}.")
    return Topic("Who loses most", sentences or ["This is not known."])


def _too_few_rows(candidate: Candidate) -> list[str]:
    """Rare classes, small groups, and the other groups' rare classes. Single columns go first."""
    groupings = sorted(candidate.groupings.items(), key=lambda item: len(item[1].columns))
    groups = [
        (f"{brief(name)} {brief(group.name)}", group)
        for name, grouping in groupings
        for group in grouping.groups
        if not group.swamped
    ]
    rare = [f"class {brief(label)}" for label in candidate.rare_classes]
    return (
        rare
        + [name for name, group in groups if group.small]
        + [
            f"{name}, class {brief(label)}"
            for name, group in groups
            for label in candidate.classes
            if not group.small and label not in {*(group.classes or {}), *group.swamped_classes}
        ]
    )


def bars(candidate: Candidate, people: list[People]) -> list[People]:
    everyone = People("Everyone", None, candidate.accuracy.clean, candidate.accuracy.private.value)
    return [everyone, *people[:_MOST_BARS]]


def _collected(candidate: Candidate) -> list[str]:
    return [name for name, epsilon in candidate.epsilon_by_column.items() if epsilon]


def total_words(candidate: Candidate) -> str:
    delta = delta_after(" and ", candidate.delta_total)
    return f"a total ε of {candidate.epsilon_total:.4g}{delta}"


def _way(candidate: Candidate) -> str:
    if not (names := _collected(candidate)):
        return "no private column collected"
    by = brief(candidate.numbered_mechanism)
    if candidate.plan:
        plan = Plan.model_validate(candidate.plan)
        by = f"plan {plan.hash[:8]}"
        if others := [name for name in names if name not in plan.columns]:
            names = [name for name in names if name not in others]
            names, by = (names, f"{by} and {some(others)} by rr") if names else (others, "rr")
    return f"{some(names)} randomised by {by}, at {total_words(candidate)} per person"


def _ways(candidates: Sequence[Candidate]) -> str:
    dearest = max(candidates, key=lambda own: own.epsilon_total)
    if len(candidates) == 1:
        return _way(dearest)
    return f"any of {len(candidates)} ways to randomise, up to {_way(dearest)}"


def covered(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    heading = "What may be approved" if audit.verdict == "pass" else "What was judged"
    if not judged:
        return Topic(heading, ["Nothing: no check counts."])
    inferring, training = ([c for c in judged if c.stage == s] for s in ("inference", "training"))
    model = f"{brief(audit.setup.model, 64)}, predicting {brief(audit.setup.label)}"
    sentences = [f"Using {model}, with {_ways(inferring)}."] if inferring else []
    serves = {c.serve for c in training if isinstance(c, TrainingCandidate)}
    served = serves == {"private"}
    if training:
        action = f"Training{' and using' * served} {'it' if inferring else model + ','}"
        sentences.append(f"{'Apart from that: ' * bool(inferring)}{action} with {_ways(training)}.")
    for name, epsilon in audit.setup.already_randomised.items():
        sentences.append(f"Figures are estimates for the true {brief(name)}, which was randomised.")
        if name in audit.setup.private:
            spent = (c.epsilon_by_column[name] for c in inferring if not c.plan)
            sentences.append(
                f"The candidate rr with ε = {epsilon:g} for it is the deployed system."
                if any(math.isclose(own, epsilon) for own in spent)
                else f"The deployed system, rr with ε = {epsilon:g} for it, was not judged."
            )
    more = [] if training else ["The model stays as it was trained, without noise."]
    if not inferring and "private" not in serves:
        more = ["It is assumed to be used on clean data."]
    return Topic(heading, sentences, more)


def sent(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    dearest = max(judged, key=lambda own: own.epsilon_total)
    names, odds = _collected(dearest), observer_odds(judged, audit.setup)
    what = (
        f"a randomised {some(names)}, which may be the true value" if names else "nothing private"
    )
    if dearest.plan:
        plan = Plan.model_validate(dearest.plan)
        others = [name for name in names if name not in plan.columns]
        what = sent_words(plan, some) + (f", and a randomised {some(others)}" if others else "")
    sentences = [f"A person's device sends {what}."]
    # ε bounds what the response tells, and nothing that the other inputs tell.
    exposed = [e.column for e in audit.exposure if e.score >= SURE_PROXY and e.column in names]
    if kept := [name for name in names if name not in exposed]:
        about = f"For {some(kept)}, an" if exposed else "An"
        sentences.append(
            f"{about} observer's odds between two people move by at most {odds.text}: "
            f"{odds.detail}."
        )
    if exposed:
        sentences.append(f"No odds are promised for {some(exposed)}.")
    times, again = audit.collections or 1, "Each further collection spends that ε again."
    if dearest.plan and not others:
        again = (
            f"The plan's client draws {counted(plan.collections, 'response')} for a person, and "
            "then repeats the last. A lost store or another device spends that ε again."
        )
    if names and times > 1:
        total = times * dearest.epsilon_total
        sentences.append(f"That is for one collection: {times:,} of them spend ε = {total:.4g}.")
        return Topic("What is sent", sentences, [again] if dearest.plan else [])
    return Topic("What is sent", sentences, [again] if names else [])


def unprotected(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    setup, sentences, more = audit.setup, [], []
    # The columns that make groups are those that a reviewer will ask about.
    grouped = {name for own in judged[0].groupings.values() for name in own.columns}
    if others := sorted(setup.unprotected, key=lambda name: name not in grouped):
        sentences.append(f"The model's {counted(len(others), 'other input')}: {some(others, 3)}.")
    for verb, low, high in (("give", SURE_PROXY, math.inf), ("partly give", PROXY, SURE_PROXY)):
        if exposed := [e.column for e in audit.exposure if low <= e.score < high]:
            sentences.append(f"They {verb} away {some(exposed, 3)}.")
    trained = [own for own in judged if own.stage == "training"]
    used = [*setup.private, setup.label]
    if bare := [n for n in used if any(n not in own.epsilon_by_column for own in trained)]:
        sentences.append(f"In {'some ' * (len(trained) > 1)}training, also {some(bare, 3)}.")
    gaps = any(unprotected_gaps(candidate, setup) for candidate in judged)
    sentences.append(f"Who answered and who did not{', and which values are missing' * gaps}.")
    if len(trained) < len(judged):
        more.append("What the model has already learnt.")
    return Topic("Not protected", sentences, more)
