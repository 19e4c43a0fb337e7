"""The whole decision, fitted to one short page."""

from dataclasses import dataclass, replace

from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.report.decision import advice, cost, privacy
from ldpaudit.report.decision.topic import Topic, brief, first_sentence
from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.wording import finding_text
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted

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
    topics = [privacy.covered(audit, judged), advice.reasons(audit)]
    topics.append(advice.passing(audit, judged))
    if judged:
        harshest, people = cost.harshest(audit, judged)
        bars = cost.bars(harshest, people)
        topics += [privacy.sent(audit, judged), privacy.unprotected(audit, judged)]
        topics += [cost.cost(audit, judged), cost.losers(harshest, people, judged)]
    better = advice.better_option(audit, judged)
    topics += [advice.loosened(audit), advice.accepted(audit)]
    topics += [advice.serious(audit), advice.next_step(audit, judged, better is not None)]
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
