"""The `[gate]` that `init` writes: limits that this model and these test rows can meet."""

from typing import Any

import tomlkit
from tomlkit.items import Table

from ldpaudit.audit.without_noise import WithoutNoise
from ldpaudit.gate.limits import Gate

_LIMITS = {"max_disparity": 0.2, "min_accuracy_ratio": 0.8, "max_accuracy_loss": 0.05}
_RECALL_LOSS = 0.1
_HALF_THE_ROOM = {"max_disparity": 0.1, "min_accuracy_ratio": 0.9, "max_recall_loss": 0.05}
"""Rows that settle these with no noise leave the other half of each limit for the noise."""


def proposed_gate(model: WithoutNoise, groups: list[str], selectors: dict[str, Any]) -> Table:
    """The gate's table, with a comment on each guess. `groups` are the audited groupings."""
    gate = tomlkit.table()

    def review(key: str, value: Any, question: str) -> None:
        gate.add(tomlkit.comment(f"REVIEW: {question}")).add(key, value)

    gate.add(tomlkit.comment("REVIEW: the gate judges the one candidate that you mean to deploy."))
    gate.update(selectors | _LIMITS)
    recall_loss, required = _what_the_rows_settle(model, groups)
    if required and required != groups:
        review("groups", required, "these have the rows to pass. The others are advisory.")
    question = "the largest allowed drop in recall, for any class in any group"
    if recall_loss == "auto":
        question += '. Some class has too few rows to require it, so "auto" is advisory at 0.1'
    review("max_recall_loss", recall_loss, question)
    checks = model.checks(Gate.model_validate({"min_accuracy": "majority"}))
    if all(check.verdict == "pass" for check in checks if check.name == "min_accuracy"):
        question = "to beat always answering the commonest class; or what the product needs"
        review("min_accuracy", "majority", question)
    else:
        note = "With no noise, the model does not surely beat always answering the commonest class,"
        gate.add(tomlkit.comment(note)).add(tomlkit.comment("so that limit is left out."))
    question = "the total per person, over all collections. Over 10 promises next to nothing"
    review("max_total_epsilon", 10, question)
    return gate


def _what_the_rows_settle(model: WithoutNoise, groups: list[str]) -> tuple[float | str, list[str]]:
    """The limit on recall and the groupings to require: the strictest choice that can pass."""
    choices: list[tuple[float | str, dict[str, Any]]] = [
        (_RECALL_LOSS, _HALF_THE_ROOM),
        ("auto", _HALF_THE_ROOM | {"max_recall_loss": False}),
        ("auto", {"max_recall_loss": False}),
    ]
    for recall_loss, limits in choices:
        checks = model.checks(Gate.model_validate(limits | {"better_than_chance": False}))
        unsettled = {check.grouping for check in checks if check.verdict != "pass"}
        required = [name for name in groups if name not in unsettled]
        if required and None not in unsettled:
            return recall_loss, required
    return "auto", []
