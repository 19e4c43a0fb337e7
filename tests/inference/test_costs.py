"""Methods are chosen by what they would cost, and progress moves while they work."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from ldpaudit import Auditor, Categorical, Inference, Numeric
from ldpaudit.inference import method as costs
from ldpaudit.inference.linear import terms as convolution
from tests.inference.brute_force import Case
from tests.inference.networks import assert_safe_regions, random_network

UNIT = Numeric(0, 1, levels=5)


def logistic(rows, numeric, categories=0, classes=2):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((1000, numeric + 1))).add_prefix("x")
    scores = (frame.to_numpy() - 0.5) @ rng.normal(size=(numeric + 1, classes))
    model, private = LogisticRegression(), dict.fromkeys(frame.columns[:-1], UNIT)
    if categories:
        frame["kind"] = np.arange(1000) % categories
        scores += rng.normal(0, 0.1, (categories, classes))[frame.kind]
        encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
        model = make_pipeline(encoder, model)
        private["kind"] = Categorical(range(categories))
    y = scores.argmax(axis=1)
    return Case(model.fit(frame, y), frame.assign(y=y)[:rows], private)


def test_bounds_that_would_cost_more_than_sampling_are_given_up_at_once(monkeypatch):
    points, bounds = [], convolution._bounds

    def counted(dists, rows, levels, margin, size):
        points.append(size * len(levels))
        return bounds(dists, rows, levels, margin, size)

    monkeypatch.setattr(convolution, "_bounds", counted)
    (candidate,) = logistic(500, 20).audit(["laplace"], [2]).inference
    assert "over the budget" in candidate.method_note
    assert sum(points) < 500 * costs.PLAIN_DRAWS / 4


def test_many_categories_beside_two_columns_are_bounded_around_the_exact_answer():
    found = logistic(1000, 2, 100).auditor.run(
        Inference(mechanisms="laplace", epsilons=2, regions=False)
    )
    assert (found.inference[0].method, found.inference[0].utility.worst.basis) == (
        "linear",
        "bounded",
    )
    few = logistic(4, 2, 100)
    exact = few.auditor.utility("laplace", 2)
    assert set(exact.basis) == {"exact"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ldpaudit.inference.linear.terms.FREE", 0)
        bounded = few.auditor.utility("laplace", 2)
    assert set(bounded.basis) == {"bounded"}
    assert exact.value.between(bounded.lower, bounded.upper).all()


@pytest.mark.parametrize("classes", [2, 4])
def test_many_categories_beside_one_column_stay_exact(classes, monkeypatch):
    monkeypatch.setattr("ldpaudit.inference.method.FREE_PREDICTIONS", 0)
    case = logistic(3, 1, 12, classes)
    truth = case.by_scanning()
    case.assert_exact("linear", truth)
    case.assert_regions()


def test_a_boundary_that_would_cost_more_than_sampling_is_not_traced(monkeypatch):
    monkeypatch.setattr(costs, "allowance", lambda *_: 1000)
    rows = pd.DataFrame(np.random.default_rng(0).random((5, 3)), columns=list("abc"))
    model = random_network(0, [3, 16, 16, 1], "abc")
    case = Case(model, rows.assign(y=model.predict(rows)), dict.fromkeys("ab", UNIT))
    (candidate,) = case.audit(["laplace"], [30]).inference
    assert "would cost more to find" in candidate.method_note
    assert_safe_regions(case)


def test_outputs_are_listed_when_enough_candidates_share_the_cost(monkeypatch):
    monkeypatch.setattr("ldpaudit.inference.method.FREE_PREDICTIONS", 0)
    rows = pd.DataFrame({"a": [0.2, 0.8], "b": [0.5, 0.6], "y": [0, 1]})
    private = dict.fromkeys("ab", Numeric(0, 1))
    auditor = Auditor(lambda frame: 1 * (frame.a > frame.b), rows, label="y", private=private)
    for epsilons, method in (
        ([30], "sampling"),
        ([1, 2, 3, 4], "enumeration"),
        ([9], "enumeration"),
    ):
        result = auditor.run(Inference(mechanisms="rr", epsilons=epsilons, regions=False))
        assert {candidate.method for candidate in result.inference} == {method}


@pytest.mark.parametrize(("numeric", "step"), [(3, "linear"), (20, "sampling")])
def test_progress_moves_within_a_single_candidate(numeric, step):
    calls = []
    logistic(300, numeric).auditor.run(
        Inference(mechanisms="laplace", epsilons=2, regions=False),
        progress=lambda *call: calls.append(call),
    )
    done = [count for name, count, _ in calls if name == f"Inference by {step}"]
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, 300)
    assert len(set(done)) > 3


def test_the_cache_keeps_a_whole_series_or_none_of_it():
    cache, made = costs.Cache(100), []

    def make(key, sizes):
        made.append(key)
        yield from (np.zeros(size, np.uint8) for size in sizes)

    def get(key, *sizes):
        assert [len(item) for item in cache.get(key, make(key, sizes))] == list(sizes)

    for _ in range(2):
        get("fits", 30, 30)
        get("too large for the rest", 30, 30, 1)
        get("fits the rest", 40)
    assert made == ["fits", "too large for the rest", "fits the rest", "too large for the rest"]
