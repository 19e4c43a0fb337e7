"""One answer that the model takes as indicator columns."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Inference, InputError, Numeric, Training

RACES = ["a", "b", "c"]
COLUMNS = ["race_a", "race_b", "race_c"]
DROPPED = [None, "race_b", "race_c"]
QUICK = Inference(mechanisms="rr", epsilons=1)


def people(rows=300, one_hot=COLUMNS, dtype=int, seed=0):
    rng = np.random.default_rng(seed)
    race, age = rng.integers(3, size=rows), rng.uniform(0, 100, rows)
    frame = pd.DataFrame({"age": age, "hours": rng.integers(3, size=rows)})
    for code, column in enumerate(one_hot):
        if column:
            frame[column] = (race == code).astype(dtype)
    y = (age + 25 * race + 5 * frame.hours + rng.normal(0, 5, rows) > 80).astype(int)
    return frame.assign(y=y), race


def fitted(frame, model=None):
    model = model or DecisionTreeClassifier(max_depth=5, random_state=0)
    return model.fit(frame.drop(columns="y"), frame.y)


def auditor_of(frame, one_hot=COLUMNS, model=None, test=None, private=None, **keys):
    private = {"race": Categorical(RACES, one_hot=one_hot), **(private or {})}
    test = frame if test is None else test
    return Auditor(fitted(frame, model), test, label="y", private=private, **keys)


def as_race(frame, code, one_hot):
    new = {c: np.array(place == code, frame[c].dtype) for place, c in enumerate(one_hot) if c}
    return frame.drop(columns="y").assign(**new)


def chances(race, code, epsilon=1):
    return np.where(race == code, math.exp(epsilon), 1) / (2 + math.exp(epsilon))


@pytest.mark.parametrize(
    ("model", "one_hot", "dtype"),
    [
        (DecisionTreeClassifier(max_depth=5, random_state=0), COLUMNS, bool),
        (LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1), DROPPED, "uint8"),
        (make_pipeline(StandardScaler(), LogisticRegression()), DROPPED, float),
    ],
)
def test_utility_beside_a_number_is_exact(model, one_hot, dtype):
    frame, race = people(one_hot=one_hot, dtype=dtype)
    test, race = frame.head(8), race[:8]
    auditor = auditor_of(frame, one_hot, model, test, {"age": Numeric(0, 100)})
    found = auditor.utility("laplace", 1)

    edges = np.linspace(0, 100, 4001)
    ages = np.concatenate([[0], (edges[1:] + edges[:-1]) / 2, [100]])
    masses = np.diff(
        stats.laplace.cdf(edges, test.age.to_numpy()[:, None], 100), prepend=0, append=1
    )
    clean, expected = model.predict(test.drop(columns="y")), np.zeros(8)
    for code in range(3):
        rows = as_race(test, code, one_hot).take(np.repeat(range(8), len(ages)))
        same = model.predict(rows.assign(age=np.tile(ages, 8))).reshape(8, -1) == clean[:, None]
        expected += chances(race, code) * (masses * same).sum(axis=1)
    assert set(found.basis) == {"exact"}
    assert found.value.to_numpy() == pytest.approx(expected, abs=3e-4)
    regions = auditor.regions()
    assert regions.proved.all()
    assert all(RACES[code] in box for code, box in zip(race, regions.race_values, strict=True))


def test_a_missing_answer_is_enumerated_from_the_fill():
    frame, race = people()
    frame.loc[:19, COLUMNS] = 0
    model = fitted(frame)
    private, race[:20] = {"race": Categorical(RACES, one_hot=COLUMNS, fill=RACES[1])}, 1
    found = Auditor(model.predict, frame, label="y", private=private).utility("rr", 1)
    clean = model.predict(frame.drop(columns="y"))
    same = [model.predict(as_race(frame, code, COLUMNS)) == clean for code in range(3)]
    expected = sum(chances(race, code) * same[code] for code in range(3))
    assert found.value.tolist() == pytest.approx(list(expected))


@pytest.mark.parametrize("form", ["frame", "csv", "folder", "arrays"])
def test_an_audit_spends_epsilon_once_and_groups_by_the_answer(form, tmp_path):
    frame, race = people(dtype=bool)
    model, test = fitted(frame), frame
    if form == "csv":
        frame.to_csv(test := tmp_path / "test.csv", index=False)
    elif form == "folder":
        frame[:100].to_parquet((test := tmp_path) / "0.parquet", index=False)
        frame[100:].to_parquet(tmp_path / "1.parquet", index=False)
    elif form == "arrays":
        test = {name: column.to_numpy() for name, column in frame.items()}
    private = {"race": Categorical(RACES, one_hot=COLUMNS)}
    auditor = Auditor(model, test, label="y", private=private, groups="race")
    audit = auditor.run(QUICK, jobs=1).to_dict()
    (candidate,) = audit["inference"]
    assert (candidate["epsilon_by_column"], candidate["epsilon_total"]) == ({"race": 1}, 1)
    groups = {g["values"][0]: g["rows"] for g in candidate["groupings"]["race"]["groups"]}
    assert groups == dict(zip(RACES, np.bincount(race), strict=True))
    assert {proxy["column"] for proxy in audit["exposure"][0]["proxies"]} == {"age", "hours"}


def test_the_report_lists_no_indicator_as_unprotected(tmp_path):
    result = auditor_of(people(one_hot=DROPPED)[0], DROPPED).run(QUICK, jobs=1)
    result.save(tmp_path, formats=["html"])
    page = (tmp_path / "report.html").read_text()
    assert "gets as they are: age; hours." in page
    assert "one-hot in race_b; race_c" in page


def test_the_training_rows_are_grouped_by_the_answer_too():
    (frame, _), (train, race) = people(), people(seed=1)
    subject = auditor_of(frame, train=train, groups="race")._evaluator.subject
    assert subject.train_partitions[0].codes.tolist() == race.tolist()


def test_a_fill_sets_every_indicator():
    frame, _ = people()
    model = fitted(frame)
    private = {"race": Categorical(RACES, one_hot=COLUMNS, collect=False, fill="c")}
    found = Auditor(model, frame, label="y", private=private).utility("rr", 1)
    same = model.predict(as_race(frame, 2, COLUMNS)) == model.predict(frame.drop(columns="y"))
    assert found.value.tolist() == same.tolist()
    assert not same.all()


@pytest.mark.parametrize("model", [LogisticRegression(), DecisionTreeClassifier(random_state=0)])
def test_training_matches_a_pipeline_that_encodes_the_answer_itself(model):
    frame, race = people()
    raw = frame.drop(columns=COLUMNS).assign(race=np.array(RACES)[race])
    encoder = make_column_transformer(
        ("passthrough", ["age", "hours"]), (OneHotEncoder(), ["race"])
    )
    plain = fitted(raw, make_pipeline(encoder, clone(model)))
    auditors = [
        auditor_of(frame, model=model, train=frame),
        Auditor(plain, raw, label="y", private={"race": Categorical(RACES)}, train=raw),
    ]
    training = Training(settings="features", epsilons=1, runs=3, correction="none")
    results = [a.run(Inference(enabled=False), training, jobs=1).to_dict() for a in auditors]
    one, other = (stored["training"][0]["accuracy"]["private"]["value"] for stored in results)
    assert one == pytest.approx(other)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ([1, 1, 0], "index 5 has more than one set"),
        ([1, np.nan, 0], "index 5 has only some blank"),
        ([0, 0.5, 0], "holds 0.5 in 'race_b'"),
    ],
)
def test_a_row_that_is_no_single_answer_is_refused(row, words):
    frame, _ = people(dtype=float)
    frame.loc[5, COLUMNS] = row
    with pytest.raises(InputError, match=words):
        auditor_of(frame, groups="race")


@pytest.mark.parametrize(
    ("one_hot", "other", "words"),
    [
        (COLUMNS[1:], {}, "2 entries for 3 categories"),
        ([None, "", "race_c"], {}, "drop at most one"),
        (["race_a", "race_b", "race_x"], {}, "'race_x' is not among the model's inputs"),
        (COLUMNS, {"race_b": None}, "More than one private answer covers 'race_b'"),
        (["race_a", "race_b", "race"], {}, "Give the answer another name"),
    ],
)
def test_a_faulty_declaration_is_refused(one_hot, other, words):
    with pytest.raises(InputError, match=words):
        auditor_of(people()[0], one_hot, private=other)


@pytest.mark.parametrize("one_hot", [COLUMNS, DROPPED])
def test_a_plan_takes_either_form_and_gives_the_indicators(one_hot, tmp_path):
    frame, race = people(one_hot=one_hot, dtype=bool)
    auditor, columns = auditor_of(frame, one_hot), list(filter(None, one_hot))
    plan = ldpaudit.load_plan(auditor.plan("rr", 1).save(tmp_path))
    assert json.loads(plan.to_json())["columns"]["race"]["one_hot"] == one_hot

    answers = frame.drop(columns=columns).assign(race=np.array(RACES)[race])
    responses = plan.respond(frame, seed=1)
    assert (responses == plan.respond(answers.to_dict("records"), seed=1)).all()
    with pytest.raises(ldpaudit.InputError, match="name one category"):
        plan.cells([dict.fromkeys(columns, 1)])
    expected = pd.DataFrame({c: responses[:, 0] == one_hot.index(c) for c in columns})
    pd.testing.assert_frame_equal(plan.decode(responses), expected.astype(int))
    pd.testing.assert_frame_equal(plan.randomise(frame, seed=1), frame.assign(**expected))
    from_answers = plan.randomise(answers, seed=1)
    assert list(from_answers) == ["age", "hours", "y", *columns]
    assert (from_answers[columns] == expected).all(axis=None)

    candidates = auditor.run(Inference(plan=plan, mechanisms="rr", epsilons=1), jobs=1).to_dict()
    one, other = (candidate["utility"]["average"]["value"] for candidate in candidates["inference"])
    assert one == pytest.approx(other, abs=1e-6)
    swapped = auditor_of(frame, [one_hot[0], one_hot[2], one_hot[1]])
    with pytest.raises(InputError, match="other `one_hot` columns"):
        swapped.run(Inference(plan=plan), jobs=1)


def test_a_plan_with_a_missing_response_is_audited_as_it_decodes():
    frame, _ = people(dtype=float)
    frame.loc[:29, [*COLUMNS, "y"]] = [np.nan] * 3 + [1]

    def model(rows):
        return rows.race_a.isna().astype(int)

    private = {"race": Categorical(RACES, one_hot=COLUMNS)}
    auditor = Auditor(model, frame, label="y", private=private)
    part = {"columns": ["race"], "cells": {"cell": 0}, "responses": [{"race": None}]}
    stored = auditor.plan("rr", 1).to_dict() | {"parts": [part | {"weights": [[1]]}]}
    plan = ldpaudit.Plan.model_validate(stored)
    (candidate,) = auditor.run(Inference(plan=plan), jobs=1).to_dict()["inference"]
    expected = (model(plan.randomise(frame)) == frame.y).mean()
    assert candidate["accuracy"]["private"]["value"] == pytest.approx(expected)
