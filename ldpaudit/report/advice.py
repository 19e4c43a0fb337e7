"""The recommendation, the designed plan and the advice on training, in words.

A plan's cells and responses in words.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import gap_findings
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import Part, Values, leaves
from ldpaudit.plans.plan import Plan
from ldpaudit.report.tables import delta_after
from ldpaudit.schema.candidates import collected_by, served
from ldpaudit.schema.result import Audit, Option, TrainingAdvice
from ldpaudit.text import counted, end_with_period, shortened

_MOST_CATEGORIES = 4


def value_words(value: Any) -> str:
    if value is None:
        return "missing"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def response_words(response: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value_words(value)}" for name, value in response.items())


def _condition(name: str, values: Values, column: Column) -> str:
    if not values.any_present:
        return f"{name} missing"
    if column.categories is None:
        ends = ("over", values.above), ("up to", values.at_most)
        words = " and ".join(f"{word} {end:.12g}" for word, end in ends if math.isfinite(end))
    else:
        inside = [own for code, own in enumerate(column.categories) if code in (values.codes or ())]
        outside = [own for own in column.categories if own not in inside]
        listed = [value_words(own) for own in (inside if len(inside) <= len(outside) else outside)]
        rest = len(listed) - _MOST_CATEGORIES
        words = " or ".join(listed[:_MOST_CATEGORIES] + [f"{rest} others"] * (rest > 0))
        words = words if len(inside) <= len(outside) or not words else f"not {words}"
    return f"{name} {words or 'present'}{' (or missing)' if values.missing else ''}"


def cell_words(plan: Plan, part: Part) -> list[list[str]]:
    """For each cell, who is in each of its leaves, the simplest first."""
    found: list[list[str]] = [[] for _ in part.weights]
    for cell, path in leaves(part.cells, plan.columns):
        conditions = (_condition(name, own, plan.columns[name]) for name, own in path.items())
        found[cell].append(", ".join(conditions) or "everyone")
    return [sorted(own, key=len) for own in found]


def sent_words(plan: Plan, listed: Callable[[Sequence[str]], str]) -> str:
    """What leaves a person's device. `listed` words several names."""
    parts = [part for part in plan.parts if len(part.responses) > 1]
    if len(parts) == 1:
        count, columns = len(parts[0].responses), listed(parts[0].columns)
        return f"a code with {count} possible values in the place of {columns}"
    names = [name for part in parts for name in part.columns]
    return f"{len(parts)} short codes in the place of {listed(names)}" if parts else "nothing"


def describe_recommendation(audit: Audit) -> list[str]:
    """What to deploy, or why nothing is recommended; then the advice on training."""
    option = audit.recommendation
    if option:
        lines = [
            _describe_option(option, outdone=_is_outdone(option, audit)),
            _own_verdict(option, audit),
            *cautions(option, audit),
        ]
    elif audit.advice.note:
        lines = [f"No recommendation for inference. {end_with_period(audit.advice.note)}"]
    else:
        lines = []
    return lines + describe_design(audit) + _training_advice(audit.advice.training)


def describe_design(audit: Audit) -> list[str]:
    if (design := audit.design) is None:
        note = audit.advice.design_note
        return [f"No plan was designed. {end_with_period(note)}"] if note else []
    outcome = {
        "pass": "passes every check",
        "inconclusive": "meets the targets, but " * design.meets_targets + "is inconclusive",
        "fail": "fails",
    }[design.verdict]
    return [
        f"A plan designed for this model, plan.json, has a total ε of {design.epsilon_total:.4g}. "
        f"On {counted(design.held_out_rows, 'test row')} that it never saw, it {outcome}.",
        *filter(None, [audit.advice.design_note]),
        *cautions(design, audit),
    ]


def _is_outdone(option: Option, audit: Audit) -> bool:
    """Whether a plan passes with less ε."""
    plans = [c for c in audit.inference if c.plan and verdict_of(c, audit) == "pass"]
    plans += [audit.design] if audit.design and audit.design.verdict == "pass" else []
    return any(plan.epsilon_total < option.epsilon_total for plan in plans)


def _describe_option(option: Option, *, outdone: bool = False) -> str:
    """The mechanism, the budget and its split. Only a pass is to be deployed."""
    spent = {name: epsilon for name, epsilon in option.epsilon_by_column.items() if epsilon}
    delta = delta_after(" and ", option.delta_total)
    split = shortened([f"{epsilon:.4g} for {name}" for name, epsilon in spent.items()], most=8)
    choice = f"{option.series} at a total ε of {option.epsilon_total:g}{delta} per person: {split}."
    if option.verdict == "pass" and outdone:
        sentence = f"The best standard mechanism needs more ε than the plan. It is {choice}"
    elif option.verdict == "pass":
        nothing = "no private column is needed: the total ε is 0."
        sentence = f"For inference, {f'deploy {choice}' if spent else nothing}"
    else:
        sentence = (
            "For inference, nothing was found that passes every check. The least that meets the "
            f"targets is {choice if spent else 'to collect no private column.'}"
        )
    if left_out := [name for name in option.epsilon_by_column if name not in spent]:
        given = shortened([f"{fill_words(option, name)} for {name}" for name in left_out], most=8)
        sentence += f" In the place of what is not collected, the model gets {given}."
    return sentence


def cautions(option: Option, audit: Audit) -> list[str]:
    """The serious findings that would block an audit which adopts the option."""
    lines = [finding.message for finding in option.findings]
    if codes := dict.fromkeys(f.code for f in audit.blocking_findings if not f.candidates):
        lines.append(f"Until they are resolved, these findings block it too: {', '.join(codes)}.")
    return lines + [finding.message for finding in gap_findings(audit, [option])]


def fill_words(option: Option, column: str) -> str:
    fill = option.fill_by_column.get(column)
    if isinstance(fill, float):
        return f"{fill:.12g}"
    return "a random value" if fill is None else f"“{fill}”"


def _own_verdict(option: Option, audit: Audit) -> str:
    counts = Counter(check.verdict for check in option.checks)
    tally = f"{counts['pass']:,} of {counted(len(option.checks), 'check')} passed"
    outcome = {
        "pass": f"passes ({tally})",
        "inconclusive": f"is inconclusive, which is not a pass ({tally})",
        "fail": f"fails ({tally})",
    }[option.verdict]
    return (
        f"Audited on its own under the same limits, this choice {outcome}. That is separate from "
        f"the audit's verdict ({audit.verdict}), which covers the judged candidates only."
    )


def _training_advice(advice: Sequence[TrainingAdvice]) -> list[str]:
    def subject(one: TrainingAdvice) -> str:
        what = "labels and features" if one.setting == "both" else one.setting
        how = collected_by(what, one.mechanism)
        return f"randomised {how}, correction {one.correction}{served(one.serve)}"

    passing = [
        f"{one.epsilon:g} (total {one.epsilon_total:g}) with {subject(one)}"
        for one in advice
        if one.epsilon is not None
    ]
    others = [subject(one) for one in advice if one.epsilon is None]
    lines = []
    if passing:
        lines.append(f"For training, the smallest audited ε that passes is {'; '.join(passing)}.")
    if others:
        lines.append(f"For training, no audited ε passes with {'; '.join(others)}.")
    return lines
