"""The verdict of `ldpaudit verify`: whether a client's samples show that it runs a plan.

A client fails if it sends a response that the plan lacks, or if a test in `deviations` rejects it.
Not being rejected is no pass, since few samples reject nothing. To pass, the samples must reach
every leaf, and the upper confidence limit of the client's ε must be within a tolerance of the
plan's. Otherwise the verdict is inconclusive, and says how many draws would settle it.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtri

from ldpaudit.clients.deviations import ALPHA, Draws, Samples, count_table, deviations
from ldpaudit.clients.export import made_up_records, record_in_leaf
from ldpaudit.errors import InputError
from ldpaudit.numerics import Array, Floats, Ints, lower_limit, upper_limit
from ldpaudit.plans.plan import Plan

_SIMULATED_WEIGHTS = 400_000


@dataclass(frozen=True)
class ClientCheck:
    """The verdict on a client, with the sentences that explain it."""

    verdict: Literal["pass", "fail", "inconclusive"]
    reasons: Sequence[str]
    epsilon_upper: float = math.inf
    """The upper confidence limit of the ε that the client spends."""

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "inconclusive": 3}[self.verdict]


def check_client(plan: Plan, samples: Samples, tolerance: float = 0.25) -> ClientCheck:
    """Judge a client by its samples.

    To pass, the upper limit of its ε must be at most `tolerance` over the plan's ε.
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}. Give a finite number from 0.")
    if impossible := _impossible(plan, samples):
        return ClientCheck("fail", impossible)
    parts = [Draws(plan, number, samples) for number in range(len(plan.parts))]
    if deviating := deviations(parts, samples):
        return ClientCheck("fail", ["The client does not draw as the plan says.", *deviating])
    by_cell = [count_table(d.cells, d.responses, d.part.chances.shape) for d in parts]
    reasons = [_unsampled(plan, draws) for draws in parts if not draws.draws_by_leaf.all()]
    allowed = plan.epsilon_total + tolerance
    limit = math.inf if reasons else _epsilon_limit(by_cell)
    if limit < math.inf:
        reasons.append(
            f"With {1 - ALPHA:.0%} confidence the client spends at most ε = {_up(limit)}. The plan "
            f"states {plan.epsilon_total:.6g}, and the tolerance is {tolerance:g}."
        )
    elif not reasons:
        reasons.append("A response was never seen in some cell, so ε has no upper limit yet.")
    reasons.insert(0, f"No test rejects the plan in {len(samples.responses):,} draws.")
    if limit <= allowed:
        return ClientCheck("pass", [*reasons, _about_leaves(parts)], limit)
    fewest = min(int(counts.sum(axis=1).min()) for counts in by_cell)
    # Where leaves lack samples, other records are needed, and perhaps no more draws.
    has_every_leaf = all(draws.draws_by_leaf.all() for draws in parts)
    needed = _draws_needed(plan, allowed, 2 * fewest * has_every_leaf)
    return ClientCheck("inconclusive", [*reasons, _advice(plan, needed, fewest)], limit)


def _unsampled(plan: Plan, draws: Draws) -> str:
    """Say how many leaves of a part no sample reaches, and give a record that would reach one."""
    unseen = np.flatnonzero(draws.draws_by_leaf == 0)
    record = record_in_leaf(plan, draws.part, int(unseen[0]))
    return (
        f"In part {draws.number}, no sample reaches {len(unseen):,} of the "
        f"{len(draws.cell_of_leaf):,} leaves, so the client is untested there. Add samples for "
        "every row of the inputs.csv that ldpaudit export writes. One record that is lacking has "
        + ", ".join(f"{name} = {text!r}" for name, text in record.items())
        + "."
    )


def _up(epsilon: float) -> str:
    """Write ε rounded up to three decimals."""
    return f"{math.ceil(epsilon * 1000) / 1000:.3f}"


def _impossible(plan: Plan, samples: Samples) -> list[str]:
    """Describe, for each part, any responses that the plan never sends."""
    reasons = []
    for number, (part, sent) in enumerate(zip(plan.parts, samples.responses.T, strict=True)):
        if (rows := np.flatnonzero(~np.isin(sent, range(len(part.responses))))).size:
            reasons.append(
                f"In part {number}, the client sent {sent[rows[0]]:g} for "
                f"{samples.shown(rows[0], part.columns)}. The plan's responses are the whole "
                f"numbers from 0 to {len(part.responses) - 1}, and {len(rows):,} draw(s) are not."
            )
    return reasons


def _alpha(tables: Sequence[Array]) -> float:
    """The error rate that each confidence limit may have.

    A part's true ε is the ratio of two chances. Only the limits of those two have to hold,
    whichever they are, so `ALPHA` is shared among two limits for each part and not among all the
    cells.
    """
    return ALPHA / 2 / max(len(tables), 1)


def _largest_ratio(most: Floats, least: Floats) -> Floats:
    """The largest log ratio between two cells that limits by cell and response allow."""
    with np.errstate(divide="ignore"):
        return np.log(most.max(axis=-2) / least.min(axis=-2)).max(axis=-1)


def _epsilon_limit(tables: Sequence[Ints]) -> float:
    """The upper confidence limit of the total ε, from each part's counts by cell and response."""
    tables, total = [table for table in tables if min(table.shape) > 1], 0.0
    for table in tables:
        counts = (table, table.sum(axis=1, keepdims=True), _alpha(tables))
        total += float(_largest_ratio(upper_limit(*counts), lower_limit(*counts)))
    return total


def _about_leaves(parts: Sequence[Draws]) -> str:
    """State what the limit assumes, and give the limit that holds if leaves may differ."""
    words = "The limit is for a client that treats all the records of a cell alike."
    if any(len(d.cell_of_leaf) > len(d.part.weights) for d in parts):
        shapes = {d: (len(d.cell_of_leaf), len(d.part.responses)) for d in parts}
        limit = _epsilon_limit([count_table(d.leaves, d.responses, shapes[d]) for d in parts])
        known = f"it is {_up(limit)}" if limit < math.inf else "there are too few draws for a limit"
        words += f" Leaf by leaf, {known}."
    return words


def _draws_needed(plan: Plan, allowed: float, at_least: int) -> int | None:
    """Find a round number of draws per cell with which 19 in 20 honest clients would pass.

    It is found by simulation, and is None if no feasible number is enough.
    """
    tables = [part.chances for part in plan.parts if min(part.chances.shape) > 1]
    trials = int(np.clip(_SIMULATED_WEIGHTS // (1 + sum(table.size for table in tables)), 3, 200))
    rng, z = np.random.default_rng(0), -ndtri(_alpha(tables))

    def suffices(draws: int) -> bool:
        total = np.zeros(trials)
        for chances in tables:
            # The normal approximation, on the arcsine scale: exact limits are slow at these sizes.
            counts = rng.multinomial(draws, chances, (trials, len(chances)))
            most, least = (
                np.arcsin(np.sqrt(np.clip((counts + side / 2) / draws, 0, 1)))
                + side * z / math.sqrt(4 * draws)
                for side in (1, -1)
            )
            total += _largest_ratio(*np.sin(np.clip([most, least], 0, math.pi / 2)) ** 2)
        return bool(np.mean(total <= allowed) >= 0.95)

    rounds = [n * 10**power for power in range(12) for n in (10, 15, 20, 30, 50, 70)]
    rounds = [draws for draws in rounds if draws >= at_least]
    at = bisect_left(rounds, True, key=suffices)
    return rounds[at] if at < len(rounds) else None


def _advice(plan: Plan, needed: int | None, fewest: int) -> str:
    """Turn the draws that each cell needs into a number of repeats of `inputs.csv`."""
    if needed is None:
        return "No feasible number of draws would be enough. Raise --tolerance."
    records = made_up_records(plan)
    rarest = min(np.unique_counts(cells).counts.min() for cells in plan.cells(records).T)
    repeats = math.ceil(needed / rarest)
    return (
        f"About {repeats * len(records):,} draws are needed: {repeats:,} for each row of "
        f"inputs.csv. That gives every cell {needed:,}"
        + (f", where the fewest now is {fewest:,}." if fewest < needed else ".")
    )
