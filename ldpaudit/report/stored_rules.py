"""How often a randomised number is the true one.

A stored candidate's rules, built again so that the report can say what they do.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from ldpaudit.mechanisms import Numeric
from ldpaudit.mechanisms.domains import INFERENCE_LEVELS
from ldpaudit.mechanisms.encodings import ENCODINGS, Encoding
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Setup

_LEVELS = re.compile(r"(\d+) evenly spaced points")


def numeric_rules(candidate: Candidate, setup: Setup) -> dict[str, NumericRule | None]:
    """For each number that is collected, the rule of one element.

    None stands for a user's own mechanism, which a result cannot hold.
    """
    if candidate.plan:
        return {}
    ranges = {
        name: column.range
        for name, column in setup.private.items()
        if column.range and candidate.epsilon_by_column.get(name)
    }
    stored = {rule["name"]: rule for rule in candidate.rules}
    elements = sum(setup.private[name].elements for name in ranges)
    rules: dict[str, NumericRule | None] = dict.fromkeys(ranges)
    for name, ends in ranges.items():
        rule = stored.get(name) or {
            "mechanism": candidate.mechanism,
            "delta": candidate.delta_total / elements,
            "levels": _levels(candidate.formulas.get(name, "")),
        }
        if (kind := MECHANISMS.get(rule["mechanism"])) and "cdf_hash" not in rule:
            epsilon = candidate.epsilon_per_element.get(name, candidate.epsilon_by_column[name])
            delta = {"delta": rule["delta"]} if kind.uses_delta else {}
            mechanism = kind(epsilon=epsilon, levels=rule["levels"], **delta)
            domain = Numeric(*ends, integer=setup.private[name].integer)
            rules[name] = NumericRule(name, (name,), domain, mechanism)
    return rules


def encodings(candidate: Candidate) -> dict[str, Encoding]:
    """For each one-hot answer that one collects."""
    return {
        rule["name"]: kind(size=len(rule["categories"]), epsilon=rule["epsilon"])
        for rule in candidate.rules
        if "categories" in rule and (kind := ENCODINGS.get(rule["mechanism"]))
    }


def _levels(formula: str) -> int:
    """A result without `rules` has a grid's size in its formula alone."""
    found = _LEVELS.search(formula)
    return int(found[1]) if found else INFERENCE_LEVELS


_MOST_VALUES = 2001
_NEAR = 0.01


@dataclass(frozen=True)
class TruthfulShare:
    """The least and the greatest chance, over the true values in the range."""

    least: float
    most: float
    within: float
    """How far from the true value a report may lie and still count; 0 where it is exact."""


def truthful_share(rule: NumericRule) -> TruthfulShare:
    """A grid counts its nearest point, and a continuous output 1% of the range either way."""
    domain, grid = rule.domain, rule.grid
    values = np.linspace(domain.low, domain.high, _MOST_VALUES)
    if domain.integer:
        values = np.unique(np.rint(values))
    if grid is None:
        within = 0.0 if domain.integer else _NEAR * domain.span
        chances = rule.mass(values, values - within, values + within)
    else:
        nearest = grid[np.rint(domain.to_unit(values) * (len(grid) - 1)).astype(np.intp)]
        within = domain.span / (len(grid) - 1) / 2
        if domain.integer:  # Points that are at most 1 apart round to every whole number.
            within = 0.0 if within <= 0.5 else math.floor(within + 0.5)
        chances = rule.mass(values, nearest, nearest)
    return TruthfulShare(float(chances.min()), float(chances.max()), within)
