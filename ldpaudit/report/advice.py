"""Puts the options beside the verdict into words: not asking, the recommendation and the design.

The verdict covers none of these options. Each was judged separately under the same limits, and the
sentences say so, so that a reader cannot mistake an option's pass for the audit's.
"""

from collections.abc import Sequence

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import missing_value_findings, stored_gate
from ldpaudit.gate.rival import Rivalry, rivalry, unscored_note
from ldpaudit.metrics.catalogue.accuracy import ACCURACY, ACCURACY_LOSS, BALANCED_ACCURACY
from ldpaudit.metrics.catalogue.scores import AUC, BRIER
from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY, UTILITY, WORST_UTILITY
from ldpaudit.metrics.measurements import measurement
from ldpaudit.metrics.registry import TARGETS
from ldpaudit.report import wording
from ldpaudit.report.metric_tables import limit_of
from ldpaudit.report.topics import SELECTION_RATE, Topic, costliest
from ldpaudit.schema.candidates import Candidate, collected_by, served
from ldpaudit.schema.result import Audit, Option, TrainingAdvice
from ldpaudit.text import counted, end_with_period, shortened

_OUTCOMES = {
    "pass": "passes",
    "inconclusive": "is inconclusive, which is not a pass",
    "fail": "fails",
}
_RIVAL_METRICS = ACCURACY, BALANCED_ACCURACY, AUC, BRIER, SELECTION_RATE, POPULATION_UTILITY
_OPTION_METRICS = ACCURACY_LOSS, UTILITY, WORST_UTILITY
_TRY_ASKING = (
    "A plan that asks each person one question often needs less ε, but gives no scores and no "
    "training data. To design one, set ask = true in [design]."
)


def describe_recommendation(audit: Audit) -> list[str]:
    """Say what to deploy or why nothing is recommended, then describe the design and training."""
    lines = []
    if option := audit.recommendation:
        passed = sum(check.verdict == "pass" for check in option.checks)
        verdict = (
            f"Under the same limits, this choice {_OUTCOMES[option.verdict]} ({passed:,} of "
            f"{counted(len(option.checks), 'check')} passed). That is separate from the audit's "
            f"verdict ({audit.verdict}), which covers the judged candidates only."
        )
        lines = [_describe_option(option, audit), verdict, *cautions(option, audit)]
    elif audit.advice.note:
        lines = [f"No recommendation for inference. {end_with_period(audit.advice.note)}"]
    return lines + describe_design(audit) + _describe_training(audit.advice.training)


def plan_words(design: Option) -> str:
    """Name a designed plan by its kind, to open a sentence."""
    return "A plan that asks one question" if design.asks else "A plan designed for this model"


def describe_asking(candidate: Candidate) -> list[str]:
    """Say in one paragraph what sets a plan that asks apart. Other candidates need none."""
    if not candidate.asks:
        return []
    return [
        f"Public inputs alone decide who is asked. {wording.not_asked_words(candidate)} The ε "
        "holds whatever the server asks, but a question shows the device where that person's "
        "decision changes. Training and score figures do not apply. A new model needs a new audit."
    ]


def describe_design(audit: Audit) -> list[str]:
    """Give the designed plan's ε and its verdict on held-out rows, or say why there is no plan."""
    design, note = audit.design, audit.advice.design_note
    if design is None:
        return [f"No plan was designed. {end_with_period(note)}"] if note else []
    outcome = "passes every check" if design.verdict == "pass" else _OUTCOMES[design.verdict]
    if design.verdict == "inconclusive" and design.meets_targets:
        outcome = f"meets the targets, but {outcome}"
    return [
        f"{plan_words(design)}, plan.json, has a total ε of {design.epsilon_total:.4g}. "
        f"On {counted(design.held_out_rows, 'test row')} that it never saw, it {outcome}.",
        *filter(None, [note]),
        *cautions(design, audit),
        *describe_asking(design),
        *[_TRY_ASKING] * bool(design.epsilon_total and not design.asks),
    ]


def cautions(option: Option, audit: Audit) -> list[str]:
    """List the serious findings that would block an audit which adopts the option."""
    lines = [finding.message for finding in option.findings]
    if codes := dict.fromkeys(f.code for f in audit.blocking_findings if not f.candidates):
        lines.append(f"Until they are resolved, these findings block it too: {', '.join(codes)}.")
    return lines + [finding.message for finding in missing_value_findings(audit, [option])]


def fill_words(option: Candidate, column: str) -> str:
    """Say what the model gets for a column that the option does not collect."""
    fill = option.fill_by_column.get(column)
    if isinstance(fill, float):
        return f"{fill:.12g}"
    return "a random value" if fill is None else f"“{fill}”"


def _describe_option(option: Option, audit: Audit) -> str:
    """Give the mechanism and each column's ε. Only a pass that no plan beats is to be deployed."""
    spent = {name: epsilon for name, epsilon in option.epsilon_by_column.items() if epsilon}
    delta = wording.delta_after(" and ", option)
    split = shortened([f"{epsilon:.4g} for {name}" for name, epsilon in spent.items()], most=8)
    choice = f"{option.series} at a total ε of {option.epsilon_total:g}{delta} per person: {split}."
    plans = [c for c in audit.inference if c.plan and verdict_of(c, audit) == "pass"]
    plans += [audit.design] if audit.design and audit.design.verdict == "pass" else []
    if option.verdict != "pass":
        sentence = (
            "For inference, nothing was found that passes every check. The most private option "
            f"that meets the targets is {choice if spent else 'to collect no private column.'}"
        )
    elif any(plan.epsilon_total < option.epsilon_total for plan in plans):
        sentence = f"The best standard mechanism needs more ε than the plan. It is {choice}"
    elif spent:
        sentence = f"For inference, deploy {choice}"
    else:
        sentence = "For inference, no private column is needed: the total ε is 0."
    if left_out := [name for name in option.epsilon_by_column if name not in spent]:
        fills = shortened([f"{fill_words(option, name)} for {name}" for name in left_out], most=8)
        sentence += f" For the columns that are not collected, the model gets {fills}."
    return sentence


def _describe_training(advice: Sequence[TrainingAdvice]) -> list[str]:
    """For each way to train, give the smallest audited ε that passes, or say that none does."""
    passing, failing = [], []
    for entry in advice:
        columns = "labels and features" if entry.setting == "both" else entry.setting
        method = f"{collected_by(columns, entry.mechanism)}, correction {entry.correction}"
        method = f"randomised {method}{served(entry.serve)}"
        if entry.epsilon is None:
            failing.append(method)
        else:
            passing.append(f"{entry.epsilon:g} (total {entry.epsilon_total:g}) with {method}")
    found = {"the smallest audited ε that passes is": passing, "no audited ε passes with": failing}
    return [f"For training, {words} {'; '.join(ways)}." for words, ways in found.items() if ways]


class OptionSection:
    """The recommendation beside the options of collecting less, on the targets of the search."""

    def __init__(self, audit: Audit) -> None:
        advice, targets = audit.advice, {metric: limit_of(metric, audit) for metric in TARGETS}
        self.limits = {m: v for m, v in targets.items() if v is not None or m in _OPTION_METRICS}
        """The metrics that have a column. Utility and the loss of accuracy always have one."""
        options: dict[str, Option | None] = {"Recommended": audit.recommendation}
        options["Closest tried, not recommended"] = advice.closest
        options |= {f"Do not collect {name}": o for name, o in advice.without_column.items()}
        self.rows = [
            (name, option, {m: m.judged_by(targets[m], option).read(option) for m in self.limits})
            for name, option in options.items()
            if option
        ]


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


class NotAskingSection:
    """The rival's figures beside those of the candidate under "What it costs" on page one."""

    def __init__(self, audit: Audit, rival: Candidate) -> None:
        found = stored_rivalry(audit)
        self.topic = not_asking_topic(audit, found)
        self.candidate = costliest(wording.judged_or_all(audit.candidates, audit))
        pairs = [(measurement(self.candidate, m), measurement(rival, m)) for m in _RIVAL_METRICS]
        self.rows = [(ours, theirs) for ours, theirs in pairs if ours.estimate and theirs.estimate]
        self.not_passed = wording.not_passed(found.judgement.checks if found else [])
