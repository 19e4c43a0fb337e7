import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, InputError, Numeric, Training
from ldpaudit.training.runs import Collection
from ldpaudit.training.stage import training_rules

PRIVATE = {"a": Categorical([0, 1, 2], share=2), "x": Numeric(0, 30, levels=4, fill=20)}


def table_of(rows, missing=False):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "a": rng.choice(3, rows, p=[0.5, 0.3, 0.2]).astype(float),
            "x": rng.uniform(-3, 33, rows),
            "other": np.arange(rows) % 2,
        }
    )
    table["y"] = (rng.random(rows) < 0.3 + 0.2 * table["a"]).astype(int)
    if missing:
        table.loc[rng.random(rows) < 0.2, "a"] = np.nan
        table.loc[rng.random(rows) < 0.2, "x"] = np.nan
    return table


def auditor_of(table, private=PRIVATE):
    model = DecisionTreeClassifier(max_depth=2).fit(table.drop(columns="y"), table["y"])
    return Auditor(model, table, train=table, label="y", private=private)


def collection_of(table, setting, epsilon):
    subject = auditor_of(table)._evaluator.subject
    return Collection(subject.train, "y", training_rules(subject, setting, epsilon, "total"))


def joint_counts(frame, values):
    """Counts over every combination of `values`, last column fastest."""
    seen = frame[list(values)].value_counts()
    return np.array([seen.get(cell, 0) for cell in itertools.product(*values.values())])


def materialised(collection, sample):
    data = collection.training_set(sample).repeated(np.random.default_rng(0))
    frame, labels = collection.train.inputs(data.rows, data.replaced), data.labels
    return frame.assign(y=labels)


@pytest.mark.parametrize("missing", [False, True])
def test_it_equals_the_explicit_kronecker_formula(missing):
    collection = collection_of(table_of(2000, missing), "both", 4)
    sample = collection.collect(np.random.default_rng(1))
    values = {"other": [0, 1], "a": [0, 1, 2], "x": [0, 10, 20, 30], "y": [0, 1]}
    matrices = [
        np.eye(2),
        special.softmax(2 * np.eye(3), axis=0),
        special.softmax(np.eye(4), axis=0),
        special.softmax(np.eye(2), axis=0),
    ]
    noisy = joint_counts(materialised(collection, sample), values)
    expected = np.linalg.solve(functools.reduce(np.kron, matrices), noisy)
    assert noisy.sum() == 2000
    assert collection.unbiased_counts(sample).ravel() == pytest.approx(expected)

    rebuilt, negative = collection.reconstruct(sample, np.random.default_rng(2))
    counts, clipped = joint_counts(materialised(collection, rebuilt), values), expected.clip(0)
    assert counts.sum() == 2000
    assert np.abs(counts - clipped * 2000 / clipped.sum()).max() < 1
    assert negative == pytest.approx(-expected.clip(None, 0).sum() / 2000)
    assert negative > 0


@pytest.mark.parametrize("setting", ["features", "both"])
def test_with_no_noise_the_rows_come_back_on_their_grid(setting):
    table = table_of(500, missing=True)
    collection, rng = collection_of(table, setting, 1000), np.random.default_rng(0)
    rebuilt = materialised(collection, collection.reconstruct(collection.collect(rng), rng)[0])
    expected = table.assign(x=(table["x"] / 10).round() * 10).fillna({"a": 0, "x": 20})
    assert sorted(rebuilt.values.tolist()) == sorted(expected.values.tolist())


def test_a_collection_is_not_reused_for_a_grid_of_another_size():
    # A column that is not collected has a level for each whole number only under `rr`.
    private = {"a": Categorical([0, 1, 2]), "x": Numeric(0, 4, integer=True, collect=False)}
    auditor = auditor_of(table_of(200).assign(x=np.arange(200) % 5), private)
    keys = {"settings": "features", "epsilons": 1, "runs": 2, "correction": "none"}

    def accuracies(*mechanisms):
        result = auditor.run(Inference(enabled=False), Training(mechanisms=mechanisms, **keys))
        return [candidate.accuracy.private.value for candidate in result.training]

    assert accuracies("rr", "laplace") == accuracies("rr") + accuracies("laplace")


def test_the_estimate_is_unbiased():
    table, rng = table_of(4000), np.random.default_rng(0)
    collection = collection_of(table, "both", 6)
    truth = joint_counts(
        table.assign(x=(table["x"] / 10).round()),
        {"other": [0, 1], "a": [0, 1, 2], "x": [0, 1, 2, 3], "y": [0, 1]},
    )
    found = np.array([collection.unbiased_counts(collection.collect(rng)) for _ in range(400)])
    found = found.reshape(400, -1)
    assert (np.abs(found.mean(axis=0) - truth) < 4 * found.std(axis=0) / 20).all()


def corrections(auditor, **options):
    training = Training(epsilons=1, runs=1, **options)
    result = auditor.run(Inference(enabled=False), training, jobs=1)
    return [candidate.correction for candidate in result.training]


@pytest.mark.parametrize(("rows", "expected"), [(479, "none"), (480, "reconstruct")])
def test_auto_reconstructs_from_ten_rows_per_cell(rows, expected):
    # `both` has 2 × 3 × 4 × 2 cells. With `labels`, the raw `x` makes every row a pattern.
    found = corrections(auditor_of(table_of(rows)), settings=["both", "labels"])
    assert found == [expected, "none"]


def test_corrections_can_be_compared_and_are_not_repeated():
    choices = ["auto", "reconstruct", "none"]
    found = corrections(auditor_of(table_of(480)), settings="both", correction=choices)
    assert found == ["reconstruct", "none"]


def test_a_table_past_the_budget_is_refused_and_auto_avoids_it():
    auditor = auditor_of(table_of(100), {name: Numeric(0, 30, levels=5000) for name in "ax"})
    with pytest.raises(InputError, match="100,000,000 cells"):
        corrections(auditor, settings="both", correction="reconstruct")
    assert corrections(auditor, settings="both") == ["none"]
