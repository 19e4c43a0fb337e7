"""The lines of `audit.toml` that adopt a choice. They change the inference stage alone."""

from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from ldpaudit.gate.limits import Gate
from ldpaudit.mechanisms import Domain
from ldpaudit.mechanisms.plans.rule import PLAN
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.mechanisms.rule_set import RuleSet


def _inline(values: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update({key: value for key, value in values.items() if value is not None})
    return table


def adoption_lines(rule_set: RuleSet, domains: Mapping[str, Domain], gate: Gate) -> str:
    inference, mechanism, total = tomlkit.table(), rule_set.mechanism, rule_set.epsilon
    if mechanism not in MECHANISMS:
        note = "A file cannot name your own mechanism. In Python, give its class here."
        inference.add(tomlkit.comment(note))
    inference.update(mechanisms=[mechanism], epsilons=[total], budget="total")
    inference["shares"] = _inline({name: float(d.share * d.collect) for name, d in domains.items()})
    # Written even when empty, so that it replaces constants that are already there.
    inference["fill"] = _inline(rule_set.fills)
    if delta := max(rule.delta for rule in rule_set.rules):
        inference["delta"] = delta
    return _lines(inference, gate, mechanism, total)


def plan_lines(gate: Gate) -> str:
    path = tomlkit.item("plan.json").comment("once it is copied beside audit.toml")
    return _lines({"plan": path}, gate, PLAN, None)


def _lines(inference: Mapping[str, Any], gate: Gate, mechanism: str, total: float | None) -> str:
    epsilon = _inline({"inference": total, "training": gate.selectors("training")["epsilon"]})
    config = {"inference": inference, "gate": {"mechanism": mechanism, "epsilon": epsilon}}
    return "# Put these in place of the same keys.\n" + tomlkit.dumps(config)
