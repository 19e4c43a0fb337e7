"""What privacy costs in right answers, and who bears it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.report.decision.topic import Topic, brief
from ldpaudit.schema.candidates import Candidate, InferenceCandidate
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted, shortened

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
