"""The verdict of `ldpaudit verify`: whether a client's samples show that it runs a plan.

A client fails if it sends a response that the plan lacks, or if a test in `deviations` rejects it.
Not being rejected is no pass, since few samples reject nothing. To pass, the samples must reach
every leaf, and the upper confidence limit of the client's ε must be within a tolerance of the
plan's. Otherwise the verdict is inconclusive, and says how many draws would settle it.

That limit comes from Clopper-Pearson limits for each cell's chances, so rare responses need many
draws: a plan with 100 responses needs tens of millions, and one with a few needs thousands. It is
for a client that treats all the records of a cell alike, and is also given leaf by leaf. Samples
say nothing of values that were not tried, of a generator that can be predicted, of whether the
client keeps its answer, or of what else it sends.

For a plan that asks, that limit pools many cells and questions, and could hide a few that have no
noise. So every question of `inputs.csv` must also have had an untrue answer in each of its leaves.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import ndtri

from ldpaudit.clients.deviations import ALPHA, Draws, Samples, count_table, draws_by_case, rejected
from ldpaudit.clients.export import input_names, made_up_records, record_in_leaf
from ldpaudit.errors import InputError
from ldpaudit.numerics import Array, Floats, Ints, lower_limit, upper_limit
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.result import Verdict

_SIMULATED_WEIGHTS = 400_000
_INPUTS = "the inputs.csv that ldpaudit export writes"
_ABOUT_ANSWERS = (
    "The limit is for a client whose chances depend only on the true answer and the number of "
    "answers. Each question of inputs.csv with several answers got noise in each of its leaves."
)


@dataclass(frozen=True)
class ClientCheck:
    """The verdict on a client, with the sentences that explain it."""

    verdict: Verdict
    reasons: Sequence[str]
    epsilon_upper: float = math.inf
    """The upper confidence limit of the ε that the client spends."""


def check_client(plan: Plan, samples: Samples, tolerance: float = 0.25) -> ClientCheck:
    """Judge a client by its samples.

    To pass, the upper limit of its ε must be at most `tolerance` over the plan's ε.
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}. Give a finite number from 0.")
    cases = draws_by_case(plan, samples)
    parts = [draws for case in cases for draws in case]
    if impossible := list(_impossible(parts)):
        return ClientCheck("fail", impossible)
    if deviating := [words for case in cases for words in rejected(case, ALPHA / len(cases))]:
        return ClientCheck("fail", ["The client does not draw as the plan says.", *deviating])
    by_case = [[count_table(d.cells, d.responses, d.part.chances.shape) for d in c] for c in cases]
    reasons = list(_without_noise(plan, parts) if plan.questions else _unsampled(plan, parts))
    allowed, is_complete = plan.epsilon_total + tolerance, not reasons
    # One case spends the most, and only its limit has to hold, so the cases do not share `ALPHA`.
    limit = max(map(_epsilon_limit, by_case)) if is_complete else math.inf
    if limit < math.inf:
        spent = f"With {1 - ALPHA:.0%} confidence the client spends at most ε = {_up(limit)}."
        stated = f"The plan states {plan.epsilon_total:.6g}, and the tolerance is {tolerance:g}."
        reasons.append(f"{spent} {stated}")
    elif not reasons:
        reasons.append("A response was never seen in some cell, so ε has no upper limit yet.")
    reasons.insert(0, f"No test rejects the plan in {len(samples.responses):,} draws.")
    if limit <= allowed:
        assumed = _ABOUT_ANSWERS if plan.questions else _about_leaves(parts)
        return ClientCheck("pass", [*reasons, assumed], limit)
    fewest = min((int(counts.sum(axis=1).min()) for case in by_case for counts in case), default=0)
    reasons.append(_advice(plan, allowed, fewest, is_complete))
    return ClientCheck("inconclusive", reasons, limit)


def _inputs_by_case(plan: Plan) -> list[list[Draws]]:
    """Place the rows of `inputs.csv` as if they were samples, all with the response 0."""
    records = made_up_records(plan)
    written = {name: [record[name] for record in records] for name in records[0]}
    responses = np.zeros((len(records), len(plan.response_names)))
    rows = dict.fromkeys(written, np.arange(len(records)))
    return draws_by_case(plan, Samples(rows, written, responses))


def _questions_and_leaves(plan: Plan, draws: Draws) -> Iterator[tuple[str, int]]:
    """Yield each sample's question and leaf."""
    name = plan.question_name
    questions = (draws.samples.written[name][code] for code in draws.samples.inputs[name])
    return zip(questions, draws.leaves.tolist(), strict=True)


def _without_noise(plan: Plan, parts: Sequence[Draws]) -> Iterator[str]:
    """Describe the rows of `inputs.csv` whose question has had no untrue answer in their leaf.

    A question with one answer has no untrue one, so it only needs a sample.
    """
    tested: set[tuple[str, int]] = set()
    for draws in parts:
        is_enough = (draws.responses != draws.cells) | (len(draws.part.responses) == 1)
        tested.update(compress(_questions_and_leaves(plan, draws), is_enough))
    lacking = [
        draws.samples.shown(row, input_names(plan))
        for (draws,) in _inputs_by_case(plan)
        for row, pair in enumerate(_questions_and_leaves(plan, draws))
        if pair not in tested
    ]
    if lacking:
        problem = f"{len(lacking):,} row(s) of {_INPUTS} have no sample, or only true answers"
        yield f"{problem}, so the client's noise is untested there. One has {lacking[0]}."


def _unsampled(plan: Plan, parts: Sequence[Draws]) -> Iterator[str]:
    """Say how many leaves of each part no sample reaches, with a record that would reach one."""
    for draws in parts:
        if (unseen := np.flatnonzero(draws.draws_by_leaf == 0)).size:
            record = record_in_leaf(plan, draws.part, int(unseen[0]))
            lacking = ", ".join(f"{name} = {text!r}" for name, text in record.items())
            yield (
                f"In part {draws.number}, no sample reaches {len(unseen):,} of the "
                f"{len(draws.cell_of_leaf):,} leaves, so the client is untested there. Add samples "
                f"for every row of {_INPUTS}. One record that is lacking has {lacking}."
            )


def _up(epsilon: float) -> str:
    """Write ε rounded up to three decimals."""
    return f"{math.ceil(epsilon * 1000) / 1000:.3f}"


def _impossible(parts: Sequence[Draws]) -> Iterator[str]:
    """Describe, for each part, any responses that the plan never sends."""
    for draws in parts:
        part, sent = draws.part, draws.samples.responses[:, draws.number]
        if (rows := np.flatnonzero(sent != draws.responses)).size:
            yield (
                f"{draws.place}, the client sent {sent[rows[0]]:g} for "
                f"{draws.samples.shown(rows[0], part.columns)}. The plan's responses are the whole "
                f"numbers from 0 to {len(part.responses) - 1}, and {len(rows):,} draw(s) are not."
            )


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
        words += f" Without that assumption, {known}."
    return words


def _draws_needed(parts: Sequence[Draws], allowed: float, at_least: int) -> int | None:
    """Find a round number of draws per cell with which 19 in 20 honest clients would pass.

    It is found by simulation, and is None if no feasible number is enough.
    """
    tables = [draws.part.chances for draws in parts if min(draws.part.chances.shape) > 1]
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


def _advice(plan: Plan, allowed: float, fewest: int, is_complete: bool) -> str:
    """Say how many repeats of `inputs.csv` an honest client needs for a pass."""
    cases = _inputs_by_case(plan)
    # The case with the most answers needs the most draws, and has the fewest rows for each answer.
    # Where samples are lacking, other records are needed, and perhaps no more draws.
    if (needed := _draws_needed(cases[-1], allowed, 2 * fewest * is_complete)) is None:
        return "No feasible number of draws would be enough. Raise --tolerance."
    rarest = min(np.unique_counts(draws.cells).counts.min() for draws in cases[-1])
    repeats, rows = math.ceil(needed / rarest), sum(len(case[0].cells) for case in cases)
    if plan.questions:  # Enough that an untrue answer is all but sure wherever one is needed.
        true, other = plan.questions.weights
        pairs = Counter(pair for (draws,) in cases for pair in _questions_and_leaves(plan, draws))
        for_noise = math.log(100 * len(pairs)) / math.log1p(other / true)
        repeats = max(repeats, math.ceil(for_noise / min(pairs.values())))
    return (
        f"About {repeats * rows:,} draws are needed: {repeats:,} for each row of inputs.csv. That "
        f"gives every {'answer at least' if plan.questions else 'cell'} {needed:,}"
        + (f", where the fewest now is {fewest:,}." if fewest < needed else ".")
    )
