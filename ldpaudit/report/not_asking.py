"""Puts the rival that asks nothing into words, for page one and for its section of the report."""

from typing import NamedTuple

from ldpaudit.gate.rejudging import stored_gate
from ldpaudit.gate.rival import Rivalry, rivalry, unscored_note
from ldpaudit.metrics.catalogue.accuracy import ACCURACY, BALANCED_ACCURACY
from ldpaudit.metrics.catalogue.scores import AUC, BRIER
from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY
from ldpaudit.metrics.measurements import Measurement, measurement
from ldpaudit.report import wording
from ldpaudit.report.topics import SELECTION_RATE, Topic, costliest
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Check

_SHOWN = ACCURACY, BALANCED_ACCURACY, AUC, BRIER, SELECTION_RATE, POPULATION_UTILITY


def stored_rivalry(audit: Audit) -> Rivalry | None:
    return rivalry(audit, stored_gate(audit))


def not_asking_topic(audit: Audit, found: Rivalry | None) -> Topic | None:
    """Give the rival's figures in the form of "What it costs", and say how it compares."""
    if (without := audit.without) is None:
        return None
    figures = [f"{round(1000 * without.accuracy.private.value):,} right"]
    if auc := AUC.read(without):
        figures.append(f"AUC {auc.value:.3f}")
    if selected := SELECTION_RATE.read(without):
        figures.append(f"{selected.value:.1%} selected")
    model = "Given constants instead, the model"
    if without.method == "refit":
        judged = wording.judged_among(audit.training, audit)
        hides_labels = any(audit.setup.label in c.epsilon_by_column for c in judged)
        model = f"A model refitted without private columns{', on true labels,' * hides_labels}"
    sentences = [f"{model} gets {', '.join(figures)}."]
    if found:
        note = unscored_note(audit, found.without_gain or found.matched)
        sentences.append(_standing(found, "is as accurate" if note else "does as well"))
        sentences += [note] if note else []
    return Topic("Not asking", sentences)


def _standing(found: Rivalry, as_good: str) -> str:
    """Say whether not asking does as well as the judged candidates, and meets their limits."""
    breaks = f"breaks {wording.name_list(found.broken, 2)}"
    if not (equals := found.without_gain or found.matched):
        if found.passes:
            return "That is worse, but meets the same limits."
        return f"That {breaks}." if found.broken else "That is worse."
    opening = f"That {as_good}"
    if len(equals) < len(found.compared):
        opening += f" as {len(equals):,} of {len(found.compared):,} candidates"
    if not found.without_gain:
        return f"{opening} on these figures, but {breaks}."
    if found.passes:
        return f"{opening}, and meets the same limits."
    return f"{opening}, though it too {breaks}." if found.broken else f"{opening}."


class NotAskingSection(NamedTuple):
    """The rival's figures beside those of one judged candidate."""

    topic: Topic
    candidate: Candidate
    """The one that page one describes under "What it costs"."""
    rows: list[tuple[Measurement, Measurement]]
    """For each metric that both have, the candidate's measurement and the rival's."""
    not_passed: list[Check]


def not_asking_section(audit: Audit) -> NotAskingSection | None:
    found = stored_rivalry(audit)
    if not (audit.without and (topic := not_asking_topic(audit, found))):
        return None
    candidate = costliest(wording.judged_among(audit.candidates, audit) or audit.candidates)
    pairs = [(measurement(candidate, m), measurement(audit.without, m)) for m in _SHOWN]
    checks = wording.worst_first(found.judgement.checks if found else [])
    return NotAskingSection(
        topic,
        candidate,
        [(theirs, ours) for theirs, ours in pairs if theirs.estimate and ours.estimate],
        [check for check in checks if check.verdict != "pass"],
    )
