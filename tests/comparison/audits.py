"""Small audits of a rule whose faults can be planted."""

from functools import cache

import numpy as np
import pandas as pd

from ldpaudit import Auditor, Categorical, Gate, Inference

PRIVATE = {"a": Categorical([0, 1]), "b": Categorical([0, 1])}


def people(rows=2400, seed=0, names=("north", "south", "east"), shares=None):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.integers(0, 2, rows) for name in ("a", "b", "side")})
    table["place"] = rng.choice(len(names), rows, p=shares)
    table["region"] = np.array(names, dtype=object)[table["place"]]
    table["x"], table["luck"] = rng.normal(size=rows), rng.random(rows)
    table["y"] = (table.x + 0.3 * (table.a - table.b) + rng.normal(0, 0.5, rows) > 0).astype(int)
    return table


def auditor(table=None, missed=0.0, **keywords):
    """The model misses a further share `missed` of the positives of the second region."""

    def model(rows):
        selected = rows.x + 0.3 * (rows.a - rows.b) > 0
        if missed:
            selected &= (rows.place != 1) | (rows.luck >= missed)
        return selected.astype(int)

    settings = {"private": PRIVATE, "groups": ["region"], "label": "y", "positive": 1} | keywords
    features = ["a", "b", "x"] + ["place", "luck"] * bool(missed)
    return Auditor(model, people() if table is None else table, features=features, **settings)


def audit(table=None, *, epsilons=2, gate=None, inference=None, **keywords):
    stage = Inference(**{"epsilons": epsilons, "regions": False} | (inference or {}))
    result = auditor(table, **keywords).run(stage, jobs=1)
    return result.judged(Gate(**gate)) if gate else result


@cache
def usual():
    return audit()


@cache
def sweep():
    return audit(epsilons=[1, 2, 4], groups=["region", "side", ["region", "side"]])


def messages(rows):
    return " | ".join(row.message for row in rows)
