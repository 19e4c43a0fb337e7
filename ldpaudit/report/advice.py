"""Puts the advice beside the verdict into words: the recommendation, the design and training.

The verdict covers none of these options. Each was judged separately under the same limits, and the
sentences say so, so that a reader cannot mistake an option's pass for the audit's.
"""

from collections.abc import Sequence

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import missing_value_findings
from ldpaudit.report.wording import delta_after, not_asked_words
from ldpaudit.schema.candidates import Candidate, collected_by, served
from ldpaudit.schema.result import Audit, Option, TrainingAdvice
from ldpaudit.text import counted, end_with_period, shortened

_OUTCOMES = {
    "pass": "passes",
    "inconclusive": "is inconclusive, which is not a pass",
    "fail": "fails",
}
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
            f"Audited separately under the same limits, this choice {_OUTCOMES[option.verdict]} "
            f"({passed:,} of {counted(len(option.checks), 'check')} passed). That is separate from "
            f"the audit's verdict ({audit.verdict}), which covers the judged candidates only."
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
        f"Public inputs alone decide who is asked. {not_asked_words(candidate)} The ε holds "
        "whatever the server asks, but a question shows the device where that person's decision "
        "changes. Training and score figures do not apply, and a new model needs a new audit."
    ]


def describe_design(audit: Audit) -> list[str]:
    """Give the designed plan's ε and its verdict on held-out rows, or say why there is no plan."""
    design, note = audit.design, audit.advice.design_note
    if design is None:
        return [f"No plan was designed. {end_with_period(note)}"] if note else []
    outcome = {
        "pass": "passes every check",
        "inconclusive": "meets the targets, but " * design.meets_targets + "is inconclusive",
        "fail": "fails",
    }[design.verdict]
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
    delta = delta_after(" and ", option)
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
    lines = []
    if passing:
        lines.append(f"For training, the smallest audited ε that passes is {'; '.join(passing)}.")
    if failing:
        lines.append(f"For training, no audited ε passes with {'; '.join(failing)}.")
    return lines
