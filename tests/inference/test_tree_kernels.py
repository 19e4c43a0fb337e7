"""The compiled kernels on many rows and columns, and when they give way to sampling."""

import itertools
import subprocess
import sys
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.special import softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, Numeric
from ldpaudit.inference import cells, trees
from ldpaudit.inference import method as base
from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.trees import labelling

MODELS = {
    "boosting": lambda: LGBMClassifier(n_estimators=12, min_child_samples=3, verbose=-1, n_jobs=1),
    "tied votes": lambda: RandomForestClassifier(4),
    "shares": lambda: RandomForestClassifier(4, min_samples_leaf=2),
    "calibrated": lambda: CalibratedClassifierCV(
        RandomForestClassifier(2), method="isotonic", cv=2
    ),
}


def whole(size):
    return Numeric(0, size - 1, integer=True, levels=size, fill=0)


def by_brute_force(model, features, sizes):
    """By row and every value of each private column: whether the prediction stays."""
    points = np.array(list(itertools.product(*map(range, sizes.values()))))
    frame = features.loc[features.index.repeat(len(points))].reset_index(drop=True)
    for name, values in zip(sizes, points.T, strict=True):
        frame[name] = np.tile(values, len(features)).astype(float)
    found = model.predict(frame).reshape(len(features), -1)
    return (found == model.predict(features)[:, None]).reshape(-1, *sizes.values())


def assert_agrees(model, features, sizes, categorical=()):
    private = {n: whole(k) for n, k in sizes.items()}
    private |= {n: Categorical(range(sizes[n]), fill=0) for n in categorical}
    auditor = Auditor(model, features.assign(y=features.index % 2), label="y", private=private)
    stays, true = by_brute_force(model, features, sizes), features[list(sizes)].fillna(0).to_numpy()
    for epsilon in (0.5, 3):
        truth = []
        for same, values in zip(stays, true, strict=True):
            pairs = zip(sizes.values(), values, strict=True)
            chances = [softmax(epsilon * (np.arange(size) == value)) for size, value in pairs]
            truth.append((reduce(np.multiply.outer, chances) * same).sum())
        np.testing.assert_allclose(auditor.utility("rr", epsilon).value, truth, rtol=0, atol=1e-12)
    (candidate,) = auditor.run(Inference(mechanisms=["laplace"], epsilons=[1])).inference
    assert candidate.method == "trees"

    for same, (row, box) in zip(stays, auditor.regions().iterrows(), strict=True):
        if box["empty"]:  # The fill alone changes the prediction.
            assert not same[tuple(true[row].astype(int))]
            continue
        sides = [
            box[f"{name}_values"]
            if name in categorical
            else range(int(box[f"{name}_lower"]), int(box[f"{name}_upper"]) + 1)
            for name in sizes
        ]
        assert same[np.ix_(*sides)].all()
        for axis, (name, side) in enumerate(zip(sizes, sides, strict=True)):
            beside = range(sizes[name]) if name in categorical else (side[0] - 1, side[-1] + 1)
            for value in set(beside) & set(range(sizes[name])) - set(side):
                assert not same[np.ix_(*sides[:axis], [value], *sides[axis + 1 :])].all()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kind", MODELS)
def test_many_rows_in_many_batches_agree_with_brute_force(kind, classes, monkeypatch):
    rng = np.random.default_rng([classes, *kind.encode()])
    if classes > 2:  # Nothing fits at once, and little is kept.
        monkeypatch.setattr(trees, "_SCORES_AT_ONCE", 20_000)
        monkeypatch.setattr(trees, "_LINKED_SCORES_AT_ONCE", 50_000)
        monkeypatch.setattr(cells, "_NUMBERS_AT_ONCE", 3000)
        monkeypatch.setattr(base, "BYTES_KEPT", 30_000)
        monkeypatch.setattr(labelling, "_TIES_KEPT", 3)
    sizes = {"a": 5, "colour": 3, "b": 4, "c": 3, "flag": 2, "d": 3}
    frame = pd.DataFrame({n: rng.integers(k, size=400) for n, k in sizes.items()}, dtype=float)
    frame["other"] = rng.integers(60, size=400) / 10
    y = (frame.sum(axis=1) + rng.normal(size=400)) // 3 % classes
    frame[["a", "other"]] = frame[["a", "other"]].mask(rng.random((400, 2)) < 0.1)
    model = MODELS[kind]()
    getattr(model, "estimator", model).set_params(random_state=0)
    assert_agrees(model.fit(frame, y), frame[:70], sizes, ("colour", "flag"))


def test_the_parity_of_nine_columns_has_corners_that_outgrow_a_byte():
    frame = pd.DataFrame(itertools.product([0, 1], repeat=9), columns=list("abcdefghi"))
    model = DecisionTreeClassifier(random_state=0).fit(frame, frame.sum(axis=1) % 2)
    assert_agrees(model, frame[:4], dict.fromkeys(frame, 2))


def smooth(columns, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((rows, 6)), columns=list("abcdef"))
    y = (frame.sum(axis=1) + rng.normal(0, 0.3, rows) > 3).astype(int)
    model = LGBMClassifier(n_estimators=18, num_leaves=8, verbose=-1, n_jobs=1).fit(frame, y)
    private = {name: Numeric(0, 1) for name in frame.columns[:columns]}
    return model, frame.assign(y=y), private


def test_cells_that_cost_more_than_sampling_give_way_to_it():
    model, table, private = smooth(5, 3000)
    inference = Inference(mechanisms=["laplace"], epsilons=[9], regions=False)
    (many,) = Auditor(model, table, label="y", private=private).run(inference).inference
    assert many.method == "sampling"
    assert "would take longer than 2,000 draws a row" in many.method_note
    (few,) = Auditor(model, table[:3], label="y", private=private).run(inference).inference
    assert few.method == "trees"


def test_a_further_epsilon_neither_labels_nor_predicts(monkeypatch):
    model, table, private = smooth(3, 200)
    auditor, fresh = (Auditor(model, table, label="y", private=private) for _ in range(2))
    expected = fresh.utility("piecewise", 2.5)
    auditor.utility("laplace", 1)
    monkeypatch.setattr(labelling, "sweep", None)
    monkeypatch.setattr(base, "Weighing", None)
    monkeypatch.setattr(model, "predict", None)
    pd.testing.assert_frame_equal(auditor.utility("piecewise", 2.5), expected)


def test_the_self_check_sees_one_altered_row_among_more_than_it_probes():
    model, table, private = smooth(1, 15_000)
    predict, odd = model.predict, table.a[7777]

    def altered(frame, **options):
        return predict(frame, **options) if options else predict(frame) ^ (frame.a == odd).values

    model.predict = altered
    auditor = Auditor(model, table, label="y", private=private)
    result = auditor.run(Inference(mechanisms=["laplace"], epsilons=[9], regions=False))
    assert result.inference[0].method == "sampling"
    assert "self_check_failed" in {finding.code for finding in result.findings}


def test_a_kernel_runs_where_no_cache_can_be_written():
    found = {}
    exec(compile("def twice(x): return 2 * x", "<nowhere>", "exec"), found)
    assert compiled(found["twice"])(21) == 42


def test_an_audit_without_trees_does_not_load_numba():
    script = """
import sys, pandas, ldpaudit, ldpaudit.cli
table = pandas.DataFrame({"x": range(10), "y": [0] * 5 + [1] * 5})
private = {"x": ldpaudit.Numeric(0, 9, integer=True)}
auditor = ldpaudit.Auditor(lambda frame: (frame.x > 4) * 1, table, label="y", private=private)
assert auditor.regions().proved.all() and auditor.utility("rr", 1).basis[0] == "exact"
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
