"""The responses that a plan would get from the test rows, which `monitor` compares with real ones.

After launch there are no raw values to audit again, so the result keeps these shares. Exact ones
could be solved for the number of people in a rare cell. Each is therefore rounded to what the ten
heaviest people can add to it, and `monitor` allows for that.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from ldpaudit.data.columns import match
from ldpaudit.data.groups import FEW_PEOPLE, OTHERS, Partition, is_pool, unpooled
from ldpaudit.inference.cells import private_values
from ldpaudit.inference.stage import Evaluator
from ldpaudit.mechanisms.rule_set import plan_rules
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.plans.plan import Plan
from ldpaudit.progress import silent
from ldpaudit.schema.candidates import ASKED_GROUP, ExpectedResponses
from ldpaudit.schema.data_settings import DataOptions


def expected_responses(
    plan: Plan, evaluator: Evaluator, options: DataOptions
) -> list[ExpectedResponses]:
    """Work out the shares for everyone, and for each full-size group of public columns.

    There are none where the model takes an already randomised column, as the true cells are then
    not known.
    """
    evaluator = evaluator.sample if plan.questions else evaluator
    subject = evaluator.subject
    if subject.copies:
        return []
    rules, rows = plan_rules(plan, subject.domains), np.arange(len(subject.test))
    hidden = {*subject.test.columns(subject.domains), *subject.private, *subject.collected}
    partitions = [Partition((), [()], np.zeros_like(rows))]
    partitions += [each for each in subject.partitions if hidden.isdisjoint(each.columns)]
    by_part = []  # For each part, a matrix by row and cell, and one by cell and outcome.
    for part in rules.parts:
        cells, shape = part.cells(private_values(subject)), (len(rows), len(part.part.weights))
        by_part.append((csr_array((np.ones(len(rows)), (rows, cells)), shape), part.part.chances))
    if (rule := rules.question) and plan.questions:
        answer = evaluator.analysis.responses.solve_questions(rule, silent)
        asked, width = answer.asked, len(plan.questions.classes)
        assert asked is not None
        places = match(subject.classes.values, plan.questions.classes)
        decided = answer.probabilities[:, : len(places)] @ (places[:, None] == np.arange(width))
        outcomes = np.hstack([decided * ~asked[:, None], decided * asked[:, None]])
        by_part = [(csr_array(outcomes), np.eye(2 * width))]
        partitions += [_those_asked(each, asked, plan.question_name) for each in partitions]
    persons = rows if subject.persons is None else subject.persons
    records = []
    for partition in partitions:
        shape = len(partition.values), len(rows)
        members = csr_array((subject.weights, (partition.codes, rows)), shape)
        by_person = csr_array((subject.weights, (partition.codes, persons)), shape)
        weight, squares = by_person.sum(axis=1), by_person.power(2).sum(axis=1)
        totals = [members @ cells for cells, _ in by_part]
        for group in _monitored(partition, (by_person != 0).sum(axis=1), options.min_group_size):
            # Kish's effective size, in tens so that no difference of sizes counts a few people.
            people = max(1, int(weight[group] ** 2 / squares[group]) // FEW_PEOPLE) * FEW_PEOPLE
            heaviest = np.sort(by_person[[group]].data)[-FEW_PEOPLE:].sum() / weight[group]
            steps = max(1, people // FEW_PEOPLE // math.ceil(heaviest * people / FEW_PEOPLE - 1e-9))
            shares = [
                _rounded((total[[group]] @ chances)[0] / weight[group], chances, steps)
                for total, (_, chances) in zip(totals, by_part, strict=True)
            ]
            columns, values = list(partition.columns), list(map(unpooled, partition.values[group]))
            bands = {name: list(options.bands[name]) for name in columns if name in options.bands}
            who = {"columns": columns, "values": values, "bands": bands}
            records.append(ExpectedResponses(**who, people=people, step=1 / steps, shares=shares))
    return records


def _those_asked(partition: Partition, asked: Bools, question: str) -> Partition:
    """Keep each group's people who are asked. The others go into a pool, which is not monitored."""
    values = [(*group, ASKED_GROUP) for group in partition.values]
    codes = np.where(asked, partition.codes, len(values))
    return Partition((*partition.columns, question), [*values, (OTHERS,)], codes)


def _monitored(partition: Partition, people: Ints, fewest: int) -> Iterator[int]:
    """Yield the groups that are large enough, and whose members a collected table can identify.

    A single column's group that has taken in a few others still counts, under its own name.
    """
    for group, values in enumerate(partition.values):
        named = [value for value in values if value != ASKED_GROUP]
        is_named = not is_pool(named) or (len(named) == 1 and named != [OTHERS])
        if is_named and people[group] >= max(fewest if values else 0, FEW_PEOPLE):
            yield group


def _rounded(shares: Floats, chances: Floats, steps: int) -> list[float]:
    """Divide each outcome's possible shares into equal steps, and give its step's middle."""
    least, unit = chances.min(axis=0), np.maximum(np.ptp(chances, axis=0), 1e-12) / steps
    places = np.floor((shares - least) / unit + 1e-9).clip(0, steps - 1)
    return list((least + (places + 0.5) * unit).tolist())
