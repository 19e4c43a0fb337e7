"""Works out what a candidate's budget promises a person, in terms that need no statistics.

The privacy claim gives the chance that the true value is reported, and the factor e^ε by which an
observer's odds can move. Both are computed from the candidate's stored rules, and the odds are
rounded up. The impact assessment adds the total over repeated collections, and says which hazards
of NIST SP 800-226 this audit checked. The formulas are the same rules, in words.

An observer's odds move by at most e^ε, so an even guess can become e^ε / (1 + e^ε) sure. Both are
rounded up. One of k categories is reported truly with the chance e^ε / (k - 1 + e^ε). For a number
that chance is taken at up to 2,001 true values. After n collections a person has spent nε and nδ.

A hazard counts as checked only where a limit on it covers every judged candidate. Checked does not
mean passed, so its note gives the worst verdict. The hazards of the system that collects the data
are always left to the team, since an audit does not see that system.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ldpaudit.gate.judging import worst_verdict
from ldpaudit.mechanisms.base import RandomizedResponse
from ldpaudit.mechanisms.rule_set import load_rule
from ldpaudit.mechanisms.rules import EncodedRule, NumericRule, Rule
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.registry import TARGETS
from ldpaudit.report import wording
from ldpaudit.report.rounding import format_percentage, format_percentages
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Check, Setup
from ldpaudit.text import counted, shortened

_MOST_ROWS, _MOST_TRUE_VALUES = 12, 2001
_EXAMPLE_COLLECTIONS = 10
_NEAR = 0.01
"""A continuous output counts as the true value within this share of the range."""


def _rules(candidate: Candidate) -> dict[str, Rule | None]:
    """Rebuild the stored rules by name. A user's mechanism and a plan's part come back as None."""
    return {stored["name"]: load_rule(stored) for stored in candidate.rules}


def _numeric_rules(candidate: Candidate, setup: Setup) -> dict[str, NumericRule | None]:
    """Find the rule of each number that is collected. It is None for a user's mechanism."""
    rules = _rules(candidate)
    return {
        name: rule if isinstance(rule := rules.get(name), NumericRule) else None
        for name, column in setup.private.items()
        if column.range and candidate.epsilon_by_column.get(name) and not candidate.plan
    }


class Odds(NamedTuple):
    """The most that an observer's odds between two sets of true values can move, in words."""

    factor: str
    meaning: str


def odds_bound(epsilon: float) -> Odds:
    """Give e^ε for an ε that needs no δ, and how sure it can make an even guess, rounded up."""
    if epsilon == 0:
        return Odds("nothing", "no value is collected")
    if epsilon > math.log(1e6):
        return Odds("over a million times", "next to no protection for the row as a whole")
    factor = math.exp(epsilon)
    shown = f"{math.ceil(100 * factor) / 100:.2f}" if factor < 100 else f"{math.ceil(factor):,}"
    tenths = math.ceil(1000 * factor / (1 + factor))
    belief = "all but certain" if tenths == 1000 else f"{tenths / 10:.1f}% sure"
    return Odds(f"{shown} times", f"a 50:50 guess can become {belief}")


def _pure_epsilon(candidate: Candidate, setup: Setup) -> float:
    """Compute the total ε that holds with δ = 0. It is infinite if that is not known."""
    if not candidate.delta_total:
        return candidate.epsilon_total
    epsilons = dict(candidate.epsilon_by_column)
    for name, rule in _numeric_rules(candidate, setup).items():
        per_element = rule.mechanism.pure_epsilon if rule else math.inf
        epsilons[name] = per_element * setup.private[name].elements
    return math.fsum(epsilons.values())


def observer_odds(candidates: Sequence[Candidate], setup: Setup) -> Odds:
    """Give a bound on the odds that holds for every one of the candidates.

    With a δ, the total ε does not say which candidate is weakest, so their pure ε decides.
    """
    epsilon, has_no_delta = max((_pure_epsilon(c, setup), not c.delta_total) for c in candidates)
    factor, meaning = odds_bound(epsilon)
    if any(None in _numeric_rules(candidate, setup).values() for candidate in candidates):
        if epsilon == math.inf:
            return Odds("not known", "the mechanism is your own, and declares a δ")
        meaning += "; as your own mechanism declares, without proof"
    elif not has_no_delta:
        meaning += f"; ε = {math.ceil(100 * epsilon) / 100:,.2f} with no δ"
    return Odds(factor, meaning)


def truthful_share(rule: NumericRule) -> tuple[float, float, float]:
    """Give the least and the greatest chance that a number is reported truly, over its range.

    A grid's nearest point counts as true, and so does a continuous output within 1% of the range.
    The third value is how far from the truth that may be.
    """
    domain, grid = rule.domain, rule.grid
    values = np.linspace(domain.low, domain.high, _MOST_TRUE_VALUES)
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
    return float(chances.min()), float(chances.max()), within


def _chance_of_truth(name: str, rule: Rule | None, epsilon: float, setup: Setup) -> str:
    """Say how likely one collected value is to be reported as it is."""
    if isinstance(rule, NumericRule):
        least, most, within = truthful_share(rule)
        nearness = f" (±{float(f'{within:.3g}'):.12g})" if within else ""
        return format_percentages([least, most]) + nearness
    if isinstance(rule, EncodedRule):
        true, other = map(format_percentage, (rule.mechanism.keep, rule.mechanism.other))
        return f"{true} in a set (each other value {other})"
    if categories := setup.private[name].categories if name in setup.private else setup.classes:
        return format_percentage(RandomizedResponse(size=len(categories), epsilon=epsilon).keep)
    return "not known"


def spent_after(collections: int, candidate: Candidate) -> tuple[float, float]:
    """Add up ε and δ over repeated collections, by basic composition."""
    return collections * candidate.epsilon_total, min(1.0, collections * candidate.delta_total)


class Claim(NamedTuple):
    """What one candidate promises a person. Candidates with equal claims share a row."""

    budgets: tuple[str, ...]
    """The ε of each column."""
    unprotected: tuple[str, ...]
    """The private columns, and in training the label, that this candidate leaves as they are."""
    total: tuple[float, float]
    """The ε and δ of one collection."""
    truthful: tuple[str, ...]
    """For each collected column, the chance that its true value is reported."""
    odds: Odds
    repeated: tuple[float, float]
    """The ε and δ of all collections."""


def _claim(candidate: Candidate, setup: Setup, collections: int) -> Claim:
    rules, budgets, truthful = _rules(candidate), [], []
    plan = candidate.plan or {}
    joint = [plan["columns"]] if candidate.asks else [p["columns"] for p in plan.get("parts", ())]
    for name, epsilon in candidate.epsilon_by_column.items():
        is_array = name in candidate.epsilon_per_element
        per_element = candidate.epsilon_per_element.get(name, epsilon)
        budget = f"{epsilon:g}" + f" ({per_element:g} per element)" * is_array
        together = next((names for names in joint if name in names and epsilon), [name])
        budget += " together" * (len(together) > 1)
        budgets.append(f"{', '.join(together)}: {budget if epsilon else 'not collected'}")
        if candidate.plan and name in candidate.plan["columns"]:
            truthful = ["no value, only a plan's response"]
        elif epsilon:
            chance = _chance_of_truth(name, rules.get(name), per_element, setup)
            truthful.append(f"{name}: {chance}" + " per element" * is_array)
    used = [*setup.private, setup.label] if candidate.stage == "training" else setup.private
    unprotected = tuple(name for name in used if name not in candidate.epsilon_by_column)
    total, repeated = spent_after(1, candidate), spent_after(collections, candidate)
    odds = observer_odds([candidate], setup)
    return Claim(tuple(dict.fromkeys(budgets)), unprotected, total, tuple(truthful), odds, repeated)


class PrivacySection:
    """The claims of the judged candidates, weakest first, and then those of the options."""

    def __init__(self, audit: Audit) -> None:
        setup, self.collections = audit.setup, audit.collections or _EXAMPLE_COLLECTIONS
        candidates = wording.judged_or_all(audit.candidates, audit)
        candidates.sort(key=lambda candidate: (-candidate.epsilon_total, -candidate.delta_total))
        kinds: dict[tuple[str, Claim], list[str]] = {}
        for candidate in candidates:
            key = candidate.stage.capitalize(), _claim(candidate, setup, self.collections)
            kinds.setdefault(key, []).append(candidate.kind)
        self.rows = [(stage, names, claim) for (stage, claim), names in kinds.items()][:_MOST_ROWS]
        """A stage or an option's role, the mechanisms that make the claim, and the claim."""
        self.left_out = len(kinds) - len(self.rows)
        """The number of claims with no row. None has a larger total ε than those shown."""
        for role, option in (("Recommended", audit.recommendation), ("Designed", audit.design)):
            if option:
                self.rows.append((role, [option.kind], _claim(option, setup, self.collections)))
                candidates.append(option)
        self.has_delta = any(candidate.delta_total for candidate in candidates)
        self.has_numbers = any(_numeric_rules(candidate, setup) for candidate in candidates)
        self.has_questions = any(candidate.asks for candidate in candidates)
        missing = (name for candidate in candidates for name in candidate.unprotected_missing)
        self.unprotected_missing = list(dict.fromkeys(missing))
        """The columns in which a candidate's rules leave a missing value missing."""


def formulas(candidates: Sequence[Candidate]) -> dict[tuple[str, str], list[str]]:
    """List each distinct rule once, as its columns and formula, with the candidates that use it."""
    rules: dict[tuple[str, str], list[str]] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.epsilon):
        user = f"{candidate.stage}, {candidate.kind} ({wording.total_budget(candidate)})"
        for formula in dict.fromkeys(candidate.formulas.values()):
            columns = [name for name, text in candidate.formulas.items() if text == formula]
            rules.setdefault((shortened(columns, 40), formula), []).append(user)
    return rules


Hazard = tuple[bool, str]
"""Whether this audit checked a hazard, and what it found or leaves to the team."""


def total_spent(judged: list[Candidate], collections: int | None) -> str:
    """Give the total budget for an impact assessment. At least one candidate must be judged."""
    weakest = max(judged, key=lambda candidate: (candidate.epsilon_total, candidate.delta_total))
    epsilon, delta = spent_after(collections or 1, weakest)
    when = f"after {counted(collections, 'collection')}" if collections else "for each collection"
    which = "the judged candidate" + " with the largest ε" * (len(judged) > 1)
    text = f"ε = {epsilon:g} and δ = {delta:g} {when}, under {which} ({weakest.name})."
    if (largest := max(spent_after(collections or 1, c)[1] for c in judged)) > delta:
        text += f" Under another, δ reaches {largest:g}."
    has_both_stages = len({candidate.stage for candidate in judged}) > 1
    return text + " Taking part in the other stage too spends more." * has_both_stages


def epsilon_hazard(audit: Audit) -> Hazard:
    if not (checks := [check for check in audit.checks if check.name == TOTAL_EPSILON.key]):
        return False, "No limit on ε was checked."
    verdict = "fail" if any(check.verdict == "fail" for check in checks) else "pass"
    collections = counted(audit.setup.collections, "collection")
    note = f"At most {checks[0].limit:g} in {collections}: {verdict}."
    return True, note + " That is the default limit." * checks[0].advisory


def delta_hazard(audit: Audit, judged: list[Candidate]) -> Hazard:
    if not judged:
        return False, "No candidate was judged."
    if delta := max(candidate.delta_total for candidate in judged):
        return False, f"Decide whether δ = {delta:g} in one collection is small enough."
    if any(finding.code == "own_mechanism" for finding in audit.findings):
        return False, "Your own mechanism declares that δ is 0, but that is not proved."
    return True, "δ is 0 for all that was judged."


def _binding(checks: list[Check], judged: list[Candidate]) -> list[Check]:
    """Keep the checks that are required and defined, if every judged candidate has such a check."""
    binding = [check for check in checks if check.estimate is not None and not check.advisory]
    covered = {check.candidate_key for check in binding}
    return binding if all(candidate.key in covered for candidate in judged) else []


def loss_hazard(audit: Audit, judged: list[Candidate]) -> Hazard:
    checks = [check for check in audit.checks if check.name in {m.key for m in TARGETS}]
    if not _binding(checks, judged):
        return False, "The loss is reported, but no limit on it covers all that was judged."
    return True, f"For this model's predictions alone: {worst_verdict(checks)}."


def bias_hazard(audit: Audit, judged: list[Candidate]) -> Hazard:
    checks = [check for check in audit.checks if check.grouping is not None]
    if not (binding := _binding(checks, judged)):
        return False, "No limit on groups covers all that was judged."
    names = list(dict.fromkeys(check.grouping for check in binding if check.grouping))
    note = f"For the groups of {shortened(names, 4)}: {worst_verdict(checks)}."
    return True, note + " Advisory groups may hide more." * bool(audit.advisory)
