"""Seeded plans with awkward names and categories, odd records, and a plan's rules done by hand."""

import math

import numpy as np

from ldpaudit import Plan
from ldpaudit.plans.columns import try_read

NAMES = ["age", "__proto__", "constructor", "response_0", "größe 😀", "a\u2028b", 'x"); //', "n,m"]
CATEGORIES = [
    ["NA", "None", "null", "x", "nan"],
    ["01", "1", "1.0", "002"],
    [1, 2, 3, 999],
    [0.5, -1.25, 1e21],
    [True, False],
    [1, "1", "true"],
    ["__proto__", "constructor", "😀", "a\u2028b", "</script>", "'''\"\"\"\\", "${x}`", "l\nm"],
    ["1,5", "2.5", "1,000"],
    ["=1+1", "-", " a", "a", "a b", "#DIV/0!"],
]
RANGES = [(0, 100), (-1, 1), (17, 90), (0, 1e-6), (-1e15, 1e15)]
ODD = [None, math.nan, math.inf, -math.inf, "", " ", "NaN", "Infinity", "0x10", "1_0", "١", "1e999"]
ODD += [True, False, " TRUE\t", "1.", ".5", "+1", "-0", "1e1", "1\n", "\xa01", "1,5", 10**30, -0.0]
ODD += [-(10**400), [1], {"a": 1}, "toString", "A", " a ", "1 2"]


def plan_with(columns, *parts):
    """Each part is its columns, its tree and its weights."""
    stored = [
        {
            "columns": names,
            "cells": cells,
            "responses": [dict.fromkeys(names)] * len(weights[0]),
            "weights": weights,
        }
        for names, cells, weights in parts
    ]
    return {"format_version": 1, "epsilon_total": 1000, "columns": columns, "parts": stored}


def random_plan(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    columns = {}
    for name in rng.permutation(NAMES)[: rng.integers(1, 5)].tolist():
        low, high = pick(RANGES)
        numeric = {"range": [low, high], "integer": bool(high > 1 and rng.random() < 0.5)}
        columns[name] = pick([numeric, {"categories": pick(CATEGORIES)}])

    def tree(left, depth, found):
        """`left` has, for each column, what can still come: its values, and whether missing."""
        name = pick(list(left))
        (values, missing), side = left[name], pick(["yes", "no"])
        if depth == 0 or rng.random() < 0.1 or len(values) < 2 - missing:
            found.append({})
            return found[-1]
        if not values:
            return tree(left, depth - 1, found)
        if len(values) == 1 or (missing and rng.random() < 0.2):
            question, side, yes, no = {}, "no", values, []
        elif "range" in columns[name]:
            cut = float(f"{rng.uniform(*values):.{pick([2, 4, 17])}g}")
            if not values[0] < cut < values[1]:
                return tree(left, depth - 1, found)
            question, yes, no = {"at_most": cut}, [values[0], cut], [cut, values[1]]
        else:
            at = rng.integers(1, len(values))
            question, yes, no = {"among": values[:at]}, values[:at], values[at:]
        return {"column": name, **question, "missing": side} | {
            answer: tree(left | {name: (kept, missing and side == answer)}, depth - 1, found)
            for answer, kept in (("yes", yes), ("no", no))
        }

    parts = []
    for names in np.array_split(list(columns), rng.integers(1, len(columns) + 1)):
        names, found = names.tolist(), []
        whole = {n: (columns[n].get("range") or columns[n]["categories"], True) for n in names}
        cells = tree(whole, 5, found)
        count, width = rng.integers(1, min(len(found), 6) + 1), rng.integers(1, 5)
        for leaf, cell in zip(found, rng.permutation(len(found)) % count, strict=True):
            leaf["cell"] = int(cell)
        total = pick([20, 1000, 3 * 2**30, 2**32])
        shares = rng.dirichlet(np.full(width, 5), count)
        parts.append((names, cells, (1 + rng.multinomial(total - width, shares)).tolist()))
    stored = plan_with(columns, *parts)
    for part in stored["parts"]:
        part["responses"] = [
            {
                n: pick([None, *(columns[n].get("range") or columns[n]["categories"])])
                for n in part["columns"]
            }
            for _ in part["responses"]
        ]
    return Plan.model_validate(stored)


def questions(node):
    if "cell" not in node:
        yield node
        yield from questions(node["yes"])
        yield from questions(node["no"])


def odd_records(plan, count=100, readable=True):
    """Unless they must be `readable`, some values are refused and some keys are absent."""
    rng, stored = np.random.default_rng(0), plan.to_dict()
    asked = [question for part in stored["parts"] for question in questions(part["cells"])]
    pools = {}
    for name, column in stored["columns"].items():
        cuts = [q["at_most"] for q in asked if q["column"] == name and "at_most" in q]
        usual = [*column.get("categories", column.get("range")), *cuts]
        usual += [math.nextafter(cut, math.inf) for cut in cuts]
        both = (ODD, usual + [f" {value}" for value in usual])
        refused = [try_read(pool, column.get("categories"))[1] for pool in both]
        pools[name] = [
            [
                v
                for v, no in zip(*pair, strict=True)
                if not (no and (readable or rng.random() < 0.8))
            ]
            for pair in zip(both, refused, strict=True)
        ]
    return [
        {
            name: (pool := both[rng.integers(2)])[rng.integers(len(pool))]
            for name, both in pools.items()
            if readable or rng.random() < 0.97
        }
        for _ in range(count)
    ]


def spent(plan):
    """In whole numbers, but for the last logarithm."""
    return sum(
        max(math.log(max(column) / min(column)) for column in zip(*part.weights, strict=True))
        for part in plan.parts
    )


def reached(plan, part, records):
    """By record and leaf, whether the record meets all of that leaf's conditions."""
    values = {n: plan.columns[n].read([r.get(n) for r in records]).tolist() for n in part.columns}

    def answer(question, value):
        categories = plan.columns[question.column].categories
        if math.isnan(value) if categories is None else value < 0:
            return question.missing == "yes"
        if question.among is not None:
            return categories[value] in question.among
        return question.at_most is None or value <= question.at_most

    def walk(node, meets):
        if hasattr(node, "cell"):
            return [(node.cell, meets)]
        yes = np.array([answer(node, value) for value in values[node.column]])
        return walk(node.yes, meets & yes) + walk(node.no, meets & ~yes)

    cells, meets = zip(*walk(part.cells, np.ones(len(records), dtype=bool)), strict=True)
    return np.array(cells), np.column_stack(meets)
