"""A column that is not collected tells the model nothing, not even that it is missing."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training

INPUTS = ["lab", "kind", "age"]
NO_GROUPS = {"max_disparity": False, "min_accuracy_ratio": False}


def patients(rows=600):
    """The lab value is mostly missing for the healthy, and says little else."""
    rng = np.random.default_rng(0)
    sick = rng.random(rows) < 0.5
    measured = rng.random((2, rows)) < np.where(sick, 0.95, 0.05)
    return pd.DataFrame(
        {
            "lab": np.where(measured[0], rng.random(rows) + 1, np.nan),
            "kind": np.where(measured[1], rng.integers(1, 3, rows), np.nan),
            "age": rng.random(rows) + 0.3 * sick,
            "y": sick,
        }
    )


def fitted(kind, table):
    model = LGBMClassifier(n_estimators=10, verbose=-1)
    if kind == "linear":
        model = make_pipeline(SimpleImputer(strategy="constant"), LogisticRegression())
    model.fit(table[INPUTS], table["y"])
    return (lambda rows: model.predict(rows)) if kind == "function" else model


@pytest.mark.parametrize("fills", [(None, None), (1.25, 2), (1, None), (2, 1)])
@pytest.mark.parametrize("kind", ["trees", "linear", "function"])
def test_utility_is_that_of_following_the_printed_rule(kind, fills):
    table, rng = patients(), np.random.default_rng(1)
    model = fitted(kind, table)
    private = {
        "lab": Numeric(1, 2, collect=False, fill=fills[0]),
        "kind": Categorical([1, 2], collect=False, fill=fills[1]),
        "age": Numeric(0, 1.3),
    }
    auditor = Auditor(model, table, label="y", private=private)
    (found,) = auditor.run(
        Inference(mechanisms="laplace", epsilons=2, regions=kind != "function")
    ).inference

    predict, rows = getattr(model, "predict", model), table.loc[table.index.repeat(200), INPUTS]
    sent = rows.assign(
        lab=fills[0] or rng.uniform(1, 2, len(rows)),
        kind=fills[1] or rng.integers(1, 3, len(rows)),
        age=np.clip(rng.laplace(rows["age"], 1.3 / 2), 0, 1.3),
    ).astype(float)
    kept = (predict(sent) == predict(rows)).mean()
    assert found.utility.average.value == pytest.approx(kept, abs=0.007)
    assert kept < 0.75
    assert (found.method == "sampling") == (kind == "function")
    assert found.epsilon_total == 2
    assert found.fill_by_column == {n: f for n, f in zip(INPUTS, fills, strict=False) if f}
    assert not found.region_mass or found.region_mass.average.value <= kept


def test_dropping_the_lab_value_is_not_recommended():
    table = patients(1500).assign(kind=1.0)
    auditor = Auditor(fitted("trees", table), table, label="y", private={"lab": Numeric(1, 2)})
    result = auditor.run(Inference(mechanisms="laplace"), gate=Gate(min_utility=0.9, **NO_GROUPS))
    without = result.advice.without_column["lab"]
    assert (without.meets_targets, without.utility.average.value < 0.7) == (False, True)
    assert result.recommendation is None


@pytest.mark.parametrize("fills", [(None, None), (1.5, 2)])
def test_training_learns_nothing_from_the_gaps(fills):
    table, seen = patients().assign(age=0.0), []

    class Watched(LGBMClassifier):
        def fit(self, x, y, **keywords):
            seen.append(x)
            return super().fit(x, y, **keywords)

    private = {
        "lab": Numeric(1, 2, collect=False, fill=fills[0]),
        "kind": Categorical([1, 2], collect=False, fill=fills[1]),
    }
    model = Watched(n_estimators=10, verbose=-1).fit(table[INPUTS], table["y"])
    result = Auditor(model, table, train=table, label="y", private=private).run(
        Inference(enabled=False), Training(settings="features", epsilons=1, runs=10), jobs=1
    )
    assert (
        result.training[0].accuracy.clean > 0.9 > 0.65 > result.training[0].accuracy.private.value
    )
    assert not seen[-1].isna().any(axis=None)
    if fills[0]:
        assert seen[-1].drop_duplicates().to_numpy().tolist() == [[1.5, 2, 0]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Numeric(0, 1, fill=1.5), "number from 0 to 1"),
        (lambda: Numeric(0, 1, collect=False, fill=2), "number from 0 to 1"),
        (lambda: Numeric(0, 1, collect=False, fill="a"), "number from 0 to 1"),
        (lambda: Numeric(0, 9, integer=True, collect=False, fill=0.5), "whole number"),
        (lambda: Categorical(["a", "b"], collect=False, fill="c"), "one of 'a', 'b'"),
    ],
)
def test_a_constant_outside_the_domain_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        make()
