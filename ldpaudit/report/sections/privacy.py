"""What a budget promises a person, in terms that need no statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ldpaudit.gate.rejudging import unprotected_gaps
from ldpaudit.mechanisms.base import RandomizedResponse
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.stored_rules import encodings, numeric_rules, truthful_share
from ldpaudit.report.tables import Cell, Column, Table, format_number
from ldpaudit.schema.candidates import Candidate, TrainingCandidate
from ldpaudit.schema.result import Audit, Setup
from ldpaudit.text import counted, shortened

_MOST_ROWS = 12
_MOST_NAMES = 6
_EXAMPLE_COLLECTIONS = 10
_MILLION = math.log(1e6)


@dataclass(frozen=True)
class PrivacySection:
    table: Table
    left_out: int
    """Budgets with no row. None has a larger total ε than those shown."""
    has_delta: bool
    has_numbers: bool
    open_gaps: list[str]
    """The columns in which an earlier release's rules leave a missing value missing."""
    own_mechanisms: list[str]
    inferred: list[str]
    unprotected: list[str]
    exposure: Table
    unread: int
    """Unprotected inputs that an earlier release did not try as proxies."""


def privacy_section(audit: Audit) -> PrivacySection:
    judged, not_judged = split_by_gate(audit)
    collections = audit.collections or _EXAMPLE_COLLECTIONS
    alike: dict[tuple[Cell, ...], list[str]] = {}
    candidates = sorted(judged or not_judged, key=lambda c: (-c.epsilon_total, -c.delta_total))
    for candidate in candidates:
        stage = candidate.stage.capitalize()
        alike.setdefault((Cell(stage), *_claim(candidate, audit.setup, collections)), []).append(
            candidate.kind
        )
    rows = [
        [Cell(stage.text, shortened(list(dict.fromkeys(names)), _MOST_NAMES)), *claim]
        for (stage, *claim), names in list(alike.items())[:_MOST_ROWS]
    ]
    if option := audit.recommendation:
        rows.append([Cell("Recommended", option.kind), *_claim(option, audit.setup, collections)])
        candidates.append(option)
    if design := audit.design:
        rows.append([Cell("Designed", design.mechanism), *_claim(design, audit.setup, collections)])
    setup = audit.setup
    unprotected = setup.unprotected
    columns = [
        Column("Judged candidate" if judged else "Candidate, not judged", 13),
        Column("ε of each column", 17),
        Column("ε per person", 9),
        Column("True value is reported", 27),
        Column("An observer's odds move by at most", 25),
        Column(f"ε after {counted(collections, 'collection')}", 11),
    ]
    return PrivacySection(
        table=Table(columns, rows),
        left_out=max(0, len(alike) - _MOST_ROWS),
        has_delta=any(candidate.delta_total for candidate in candidates),
        has_numbers=any(numeric_rules(candidate, setup) for candidate in candidates),
        open_gaps=list(dict.fromkeys(n for c in candidates for n in unprotected_gaps(c, setup))),
        own_mechanisms=[f.message for f in audit.findings if f.code == "own_mechanism"],
        inferred=[name for name, column in setup.private.items() if column.inferred],
        unprotected=unprotected,
        exposure=_exposure(audit),
        unread=max((len(unprotected[found.inputs_tried :]) for found in audit.exposure), default=0),
    )


def spent_after(collections: int, candidate: Candidate) -> tuple[float, float]:
    """ε and δ, by basic composition."""
    return collections * candidate.epsilon_total, min(1.0, collections * candidate.delta_total)


def odds_bound(epsilon: float) -> Cell:
    """e^ε for an ε that needs no δ, rounded up, and where it can take an even guess."""
    if epsilon == 0:
        return Cell("nothing", "no value is collected")
    if epsilon > _MILLION:
        return Cell("over a million times", "next to no protection for the row as a whole")
    factor = math.exp(epsilon)
    shown = f"{math.ceil(100 * factor) / 100:.2f}" if factor < 100 else f"{math.ceil(factor):,}"
    tenths = math.ceil(1000 * factor / (1 + factor))
    belief = "all but certain" if tenths == 1000 else f"{tenths / 10:.1f}% sure"
    return Cell(f"{shown} times", f"a 50:50 guess can become {belief}")


def _pure_epsilon(candidate: Candidate, setup: Setup) -> float:
    """The ε that holds with no δ. Infinite where that is not known."""
    if not candidate.delta_total:
        return candidate.epsilon_total
    rules = numeric_rules(candidate, setup)
    if None in rules.values():
        return math.inf
    return math.fsum(
        rule.mechanism.pure_epsilon * setup.private[name].elements
        if (rule := rules.get(name))
        else epsilon
        for name, epsilon in candidate.epsilon_by_column.items()
    )


def observer_odds(candidates: Sequence[Candidate], setup: Setup) -> Cell:
    """A bound that holds for each of them. With a δ, the total ε does not say which is weakest."""
    weakest = max(candidates, key=lambda own: (_pure_epsilon(own, setup), not own.delta_total))
    bound = odds_bound(pure := _pure_epsilon(weakest, setup))
    if any(None in numeric_rules(candidate, setup).values() for candidate in candidates):
        if pure == math.inf:
            return Cell("not known", "the mechanism is your own, and declares a δ")
        return Cell(bound.text, f"{bound.detail}; as your own mechanism declares, unproved")
    if not weakest.delta_total:
        return bound
    return Cell(bound.text, f"{bound.detail}; ε = {math.ceil(100 * pure) / 100:,.2f} with no δ")


def _truthful(rule: NumericRule | None) -> str:
    if rule is None:
        return "not known"
    share = truthful_share(rule)
    chances = " to ".join(dict.fromkeys(map(percentage, (share.least, share.most))))
    return chances + (f" (±{float(f'{share.within:.3g}'):.12g})" if share.within else "")


def _claim(candidate: Candidate, setup: Setup, collections: int) -> list[Cell]:
    by_column, per_element = candidate.epsilon_by_column, candidate.epsilon_per_element
    budgets, kept, rules = [], [], numeric_rules(candidate, setup)
    encoded = encodings(candidate)
    for name, epsilon in by_column.items():
        own = per_element.get(name, epsilon)
        each = f" ({own:g} per element)" if name in per_element else ""
        budgets.append(f"{name}: {epsilon:g}{each}" if epsilon else f"{name}: not collected")
        if candidate.plan and name in candidate.plan["columns"]:
            kept = ["no value, only a plan's response"]
        elif name in rules:
            kept.append(f"{name}: {_truthful(rules[name])}{' per element' if each else ''}")
        elif encoding := encoded.get(name):
            true, other = percentage(encoding.keep), percentage(encoding.other)
            kept.append(f"{name}: {true} in a set (each other value {other})")
        elif epsilon and (size := _categories(name, setup)):
            keep = percentage(RandomizedResponse(size=size, epsilon=own).keep)
            kept.append(f"{name}: {keep}{' per element' if each else ''}")
    used = [*setup.private, *([setup.label] if isinstance(candidate, TrainingCandidate) else [])]
    bare = [name for name in used if name not in by_column]
    total, delta = candidate.epsilon_total, candidate.delta_total
    repeated, repeated_delta = spent_after(collections, candidate)
    return [
        Cell(
            shortened(budgets, _MOST_NAMES),
            f"unprotected: {shortened(bare, _MOST_NAMES)}" if bare else "",
        ),
        Cell(f"{total:g}", f"δ = {delta:g}"),
        Cell(shortened(kept, _MOST_NAMES) or "–"),
        observer_odds([candidate], setup),
        Cell(f"{repeated:g}", f"δ = {repeated_delta:g}" if delta else ""),
    ]


def _categories(name: str, setup: Setup) -> int:
    """0 for a number."""
    if name in setup.private:
        return len(setup.private[name].categories or [])
    return len(setup.classes) if name == setup.label else 0


def percentage(share: float) -> str:
    if share > 0.999:
        return "over 99.9%"
    return "under 0.1%" if share < 0.001 else f"{100 * share:.1f}%"


def _exposure(audit: Audit) -> Table:
    table = Table(
        [
            Column("Private column", 18),
            Column("Score of all other inputs together", 30),
            Column("Proxies", 30, "each gives it away in part, even alone"),
            Column("Next best, alone", 24),
        ]
    )
    for found in audit.exposure:
        named = [(f"{p.column} ({format_number(p.score)})", p.flagged) for p in found.proxies]
        table.rows.append(
            [
                Cell(found.column),
                Cell(format_number(found.score), found.measure),
                Cell("; ".join(text for text, flagged in named if flagged) or "none found"),
                Cell("; ".join(text for text, flagged in named if not flagged) or "–"),
            ]
        )
    return table
