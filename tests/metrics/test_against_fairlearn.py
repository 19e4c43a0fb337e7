"""Private figures. Fairlearn gets each row once per class, weighted by its chance of that class."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, recall_score
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training
from ldpaudit.inference import stage as summary

LAPLACE = Inference(mechanisms="laplace", epsilons=3)


def people(classes, rows=900):
    rng = np.random.default_rng(classes)
    table = pd.DataFrame({"c": rng.integers(3, size=rows), "x": rng.random(rows)})
    table["g"], table["w"] = rng.choice(list("abc"), rows), rng.lognormal(table["x"] * 2, 0.5)
    score = table["c"] / 3 + table["x"] * (table["g"] != "a") + rng.normal(0, 0.25, rows)
    return table.assign(y=pd.qcut(score, classes, labels=False))


def tree(table):
    return DecisionTreeClassifier(max_depth=4, random_state=0).fit(table[["c", "x"]], table["y"])


def by_group(metric, table):
    return fairlearn.MetricFrame(
        metrics=lambda y, p, sample_weight: metric(y, p, sample_weight=sample_weight),
        y_true=table["y"],
        y_pred=table["p"],
        sensitive_features=table["g"],
        sample_params={"sample_weight": table["w"]},
    )


def positive_or_not(table):
    return table.assign(y=1 * (table["y"] == 1), p=1 * (table["p"] == 1))


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("classes", [2, 3])
def test_every_point_value(classes, weights):
    table = people(classes)
    model = tree(table)
    private = {"c": Categorical([0, 1, 2])}
    result = Auditor(
        model, table, label="y", positive=1, groups=["g"], private=private, weights=weights
    ).run(Inference(epsilons=np.log(3)))
    (found,), grouping = result.inference, result.inference[0].groupings["g"]

    clean = table.assign(p=model.predict(table[["c", "x"]]), w=table["w"] if weights else 1.0)
    noisy = pd.concat(
        clean.assign(
            was=clean["p"],
            p=model.predict(table[["c", "x"]].assign(c=sent)),
            w=clean["w"] * np.where(table["c"] == sent, 0.6, 0.2),
        )
        for sent in range(3)
    ).reset_index()
    same = pytest.approx
    accuracy = [by_group(accuracy_score, table) for table in (clean, noisy)]
    assert (found.accuracy.clean, found.accuracy.private.value) == same(
        [a.overall for a in accuracy]
    )
    change = (accuracy[1].by_group - accuracy[0].by_group).abs()
    assert grouping.disparity.value == same(change.max() - change.min())
    dummy = DummyClassifier().fit(clean, clean["y"], clean["w"])
    assert found.accuracy.majority == same(dummy.score(clean, clean["y"], clean["w"]))

    recalls = [partial(recall_score, labels=[label], average="macro") for label in range(classes)]
    pairs = [(by_group(recall, clean), by_group(recall, noisy)) for recall in recalls]
    assert found.recall_loss.value == same(max(a.overall - b.overall for a, b in pairs))
    assert grouping.recall_loss.value == same(
        max((a.by_group - b.by_group).max() for a, b in pairs)
    )
    for side, table in (("clean", positive_or_not(clean)), ("private", positive_or_not(noisy))):
        recall, false = (
            getattr(g, side).value for g in (grouping.recall_gap, grouping.false_positive_gap)
        )
        assert recall == same(by_group(fairlearn.true_positive_rate, table).difference())
        assert false == same(by_group(fairlearn.false_positive_rate, table).difference())
        odds = fairlearn.equalized_odds_difference(
            table["y"], table["p"], sensitive_features=table["g"], sample_weight=table["w"]
        )
        assert max(recall, false) == same(odds)
        selection = by_group(fairlearn.selection_rate, table).ratio()
        assert getattr(grouping.selection_ratio, side).value == same(selection)

    kept = accuracy_score(noisy["was"], noisy["p"], sample_weight=noisy["w"])
    assert (found.utility.average.value, found.utility.population.value) == same([kept, kept])
    each = recall_score(noisy["was"], noisy["p"], average=None, sample_weight=noisy["w"])
    assert found.utility.worst_class.value == same(each.min())
    frame = result.to_frame().iloc[0]
    assert frame["recall_gap[g]"] == grouping.recall_gap.private.value
    assert frame["worst_class_utility"] == found.utility.worst_class.value


def test_training_is_weighed_too():
    table = people(2)
    model = tree(table)
    auditor = Auditor(model, table, train=table.drop(columns="w"), label="y", weights="w")
    (found,) = auditor.run(training=Training(epsilons=50, runs=2), jobs=1).training
    expected = model.score(table[["c", "x"]], table["y"], table["w"])
    assert (found.accuracy.clean, found.accuracy.private.value) == pytest.approx([expected] * 2)


def utility_of(model, table, **options):
    options = {"private": {"x": Numeric(0, 1)}, "weights": "w"} | options
    return Auditor(model, table, label="y", **options).run(LAPLACE, jobs=1).inference[0]


def test_sampling_and_chunks_keep_the_weights(monkeypatch):
    table = people(2)
    model = tree(table)
    exact = utility_of(model, table)
    by_row = Auditor(model, table, label="y", private={"x": Numeric(0, 1)})
    mass = np.average(by_row.region_mass("laplace", 3)["value"], weights=table["w"])
    assert exact.region_mass.average.value == pytest.approx(mass)
    sampled = utility_of(
        lambda rows: model.predict(rows), table[["c", "x", "w", "y"]]
    ).utility.average
    assert sampled.lower <= exact.utility.average.value <= sampled.upper <= sampled.lower + 0.011
    monkeypatch.setattr(summary, "CHUNK_ROWS", 200)
    chunked = utility_of(model, table)
    assert chunked.utility.average.value == pytest.approx(exact.utility.average.value)
    assert chunked.region_mass.average.value == pytest.approx(mass)


def test_a_few_heavy_rows_leave_the_limit_unsettled():
    table, gate = people(2), Gate(min_accuracy=0.6)
    table["w"] = np.where(table.index < 3, 1e6, 1.0)

    def verdict(weights):
        auditor = Auditor(
            tree(table), table, label="y", private={"x": Numeric(0, 1)}, weights=weights
        )
        return next(
            c.verdict for c in auditor.run(LAPLACE, gate=gate).checks if c.name == "min_accuracy"
        )

    assert (verdict(None), verdict("w")) == ("pass", "inconclusive")


def test_a_row_of_weight_zero_is_left_out():
    table = people(2)
    table.loc[::3, "w"] = 0
    found = utility_of(tree(table), table, groups=table["g"].tolist())
    expected = utility_of(tree(table), table[table["w"] > 0], groups=table["g"].rename("group"))
    assert found == expected


@pytest.mark.parametrize("cell", [-1, np.nan, np.inf, "heavy"])
def test_a_weight_that_is_no_weight_is_refused(cell):
    table = people(2).astype({"w": object})
    table.loc[5, "w"] = cell
    with pytest.raises(InputError, match=f"weights in 'w' hold '?{cell}"):
        utility_of(tree(table), table)
