"""Small random tables whose numbers lie on a lattice, so that a tree's cuts are known ahead."""

import numpy as np
import pandas as pd

from ldpaudit import Categorical, Numeric

COLOURS = ["red", "green", "blue"]
DOMAINS = {
    "age": Numeric(18, 82, levels=9),
    "debt": Numeric(-2, 2, levels=5),
    "visits": Numeric(0, 6, levels=4, integer=True),
    "colour": Categorical(COLOURS),
    "flag": Categorical([0, 1]),
}
_HALF_STEPS = {"age": np.arange(18, 83, 4.0), "debt": np.arange(-2, 2.1, 0.5)}


def private(*names):
    return {name: DOMAINS[name] for name in names}


def half_steps(row, name):
    return with_rounding(_HALF_STEPS.get(name, []))


def with_rounding(cuts):
    """Cuts, and the points at which single precision starts and stops rounding to each."""
    steps = np.array(cuts, dtype=np.float32)
    sides = [np.nextafter(steps, np.float32(end)).astype(float) for end in (-np.inf, np.inf)]
    return np.concatenate([steps, *((steps + side) / 2 for side in sides)])


def tables(seed, classes=2, *, gaps=False, colour=None, rows=8):
    """Training inputs, their labels, and test rows off the lattice, some outside the ranges."""
    rng, size = np.random.default_rng(seed), 300 + rows
    frame = pd.DataFrame(
        {
            "other": rng.normal(size=size),
            "age": 18.0 + 8 * rng.integers(0, 9, size),
            "flag": rng.integers(0, 2, size),
            "debt": rng.integers(-2, 3, size).astype(float),
            "visits": rng.integers(0, 7, size),
        }
    )
    colours = rng.choice(COLOURS, size)
    score = (frame.age - 50) / 16 - 0.7 * frame.debt + 0.3 * frame.visits + 0.6 * frame.other
    score += frame.flag + (colours == "green") + rng.normal(size=size)
    y = np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))
    if colour:
        frame.insert(2, "colour", pd.Series(colours).astype(colour))
    train, test = frame[:300].copy(), frame[300:].reset_index(drop=True)
    test["age"], test["debt"] = rng.uniform(18, 82, rows), rng.uniform(-2, 2, rows)
    test.loc[0, "age"], test.loc[1, "debt"], test.loc[1, "visits"] = 95.0, -3.5, 9
    if gaps:
        for row, name in enumerate(["age", "other", "debt", *(["colour"] if colour else [])]):
            test.loc[[row + 2, 6], name] = np.nan
            if name != "debt":  # There, a gap is new to the model.
                train.loc[rng.random(300) < 0.1, name] = np.nan
    return train, y[:300], test.assign(y=y[300:])
