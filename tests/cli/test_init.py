import json
import tomllib
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from typer.testing import CliRunner

from ldpaudit.cli import app
from tests.data.raw_files import MORE_DRUGS, first_lines


@pytest.fixture
def ldpaudit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def pipeline():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, LGBMClassifier(n_estimators=8, verbose=-1))


def audit(ldpaudit, model, data, label, *options, as_written=False):
    """Unless it runs `as_written`, the config loses the design of a plan, which is slow."""
    joblib.dump(model, "model.joblib")
    started = ldpaudit("init", "model.joblib", data, "--label", label, "--trust-model", *options)
    assert started.exit_code == 0, started.output
    with open("audit.toml", "rb") as file:
        config = tomllib.load(file)
    if not as_written:
        text = Path("audit.toml").read_text("utf-8")
        Path("audit.toml").write_text(text.replace("# ask = true", "enabled = false"), "utf-8")
    ran = ldpaudit("run", "audit.toml", "--trust-model", "--format", "json")
    assert ran.exit_code in (0, 1, 3), ran.output
    with open("reports/result.json") as file:
        return config, json.load(file)


def counts(result, name):
    return {g["values"][0]: g["rows"] for g in result["inference"][0]["groupings"][name]["groups"]}


@pytest.mark.parametrize(
    ("file", "label", "group", "private"),
    [
        ("stroke", "stroke", "gender", ["age", "gender", "bmi"]),
        ("adult", "income", "race", ["age", "race", "sex"]),
        ("acs_employment_mt", "ESR", "RAC1P", ["AGEP", "SEX", "RAC1P"]),
        ("diabetes_readmission", "readmitted", "race", ["age", "race", "gender"]),
    ],
)
def test_raw_files_go_from_init_to_a_report(ldpaudit, shared_data, file, label, group, private):
    path = shared_data(f"{file}.csv.gz")
    table = pd.read_csv(path, low_memory=False, usecols=lambda name: name not in MORE_DRUGS)
    target = (table[label] == 1).astype(int) if label == "ESR" else table[label]
    inputs = table.drop(columns=label)
    model = pipeline().fit(inputs[:5000], target[:5000])
    if len(table) > 20_000:  # The file's own first lines keep the test quick.
        Path("part.csv").write_bytes(first_lines(path, 2000))
        path, table = "part.csv", table[:2000]
    config, result = audit(ldpaudit, model, path, label, as_written=file in ("stroke", "adult"))

    assert list(config["private"]) == private
    assert {check["candidate"] for check in result["checks"]} == {
        f"inference, {config['gate']['mechanism']}, ε = 2"
    }
    kept = table[table[label].notna()]
    sizes = {str(name): rows for name, rows in kept[group].value_counts().items()}
    tiny = {name: sizes.pop(name) for name in list(sizes) if sizes[name] < 10}
    if tiny:
        smallest = min(sizes, key=sizes.get)
        sizes[f"{smallest} and others"] = sizes.pop(smallest) + sum(tiny.values())
    assert counts(result, group) == sizes
    if file == "stroke":
        assert "Other" not in json.dumps([config, result | {"design": None}])
    assert sum(d["rows"] for d in result["setup"]["dropped_rows"]) == len(table) - len(kept)
    expected = (model.predict(inputs.loc[kept.index]) == target[kept.index]).mean()
    assert result["inference"][0]["accuracy"]["clean"] == pytest.approx(expected)


@pytest.fixture
def people(ldpaudit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Person's age": rng.integers(18, 80, 400), "x": rng.normal(size=400)})
    table["sex"] = rng.choice(["f", 'm "1"'], 400)
    table["paid"] = np.where(table.x + rng.normal(size=400) > 0, "yes", "no")
    table.to_csv("people.csv", index=False)
    return table


def test_a_rare_spelling_of_a_label_is_left_for_the_user_to_add(ldpaudit, people):
    joblib.dump(pipeline().fit(people.drop(columns="paid"), people.paid), "model.joblib")
    people.loc[people.paid == "no", "paid"] = "unpaid"
    people.loc[0, "paid"] = "ask Ann"
    people.to_csv("people.csv", index=False)
    ran = ldpaudit("init", "model.joblib", "people.csv", "--label", "paid", "--trust-model")
    text = Path("audit.toml").read_text("utf-8")
    assert tomllib.loads(text)["data"]["label_map"] == {"unpaid": "no", "yes": "yes"}
    assert "Ann" not in text + ran.output


def test_unnamed_inputs_and_text_labels_are_guessed_and_marked(ldpaudit, people):
    inputs = people[["Person's age", "x"]].to_numpy()
    model = LogisticRegression().fit(inputs, (people.paid == "no").astype(int))
    config, result = audit(
        ldpaudit, model, "people.csv", "paid", "--train", "people.csv", as_written=True
    )
    assert config["data"]["features"] == ["Person's age", "x"]
    assert config["data"]["label_map"] == {"no": 1, "yes": 0}
    assert config["data"]["positive"] == "no"
    older = int((people["Person's age"] >= 40).sum())
    assert counts(result, "Person's age") == {"under 40": 400 - older, "40 and over": older}
    assert len(result["training"]) == 20  # Two of the three settings are also served with noise.


def test_init_overwrites_nothing_and_names_every_problem(ldpaudit, people):
    joblib.dump(LogisticRegression().fit(people[["x"]], people.paid), "model.joblib")
    with open("audit.toml", "w") as file:
        file.write("mine")
    refused = ldpaudit("init", "model.joblib", "absent.csv", "--label", "paid")
    assert refused.exit_code == 2
    assert all(word in refused.output for word in ("exists", "--trust-model", "absent.csv"))
    with open("audit.toml") as file:
        assert file.read() == "mine"


@pytest.mark.parametrize("header", ["none", "none, all words"])
def test_remedy_for_a_file_with_no_header_is_a_flag(ldpaudit, header):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"sex": rng.choice(["f", "m"], 200), "age": rng.integers(18, 80, 200)})
    rows["y"] = np.where(rows.age > 40, "yes", "no")
    model = pipeline().fit(rows[["sex", "age"]], rows.y)
    joblib.dump(model, "model.joblib")
    if header == "none, all words":
        rows["age"] = rows.age.astype("Int64").mask(rows.index == 0)
    rows.to_csv("test.csv", header=False, index=False)
    refused = ldpaudit("init", "model.joblib", "test.csv", "--label", "y", "--trust-model")
    assert (refused.exit_code, "--columns" in refused.stderr) == (2, True)
    assert "`" not in refused.stderr
    config, result = audit(ldpaudit, model, "test.csv", "y", "--columns", "sex, age, y")
    assert config["data"]["columns"] == ["sex", "age", "y"]
    assert counts(result, "sex") == rows.sex.value_counts().to_dict()


def test_reading_flags_reach_the_config(ldpaudit):
    rows = pd.DataFrame({"age": np.arange(20, 80) + 0.125, "sex": ["muž", "žena"] * 30})
    model = pipeline().fit(rows, rows.age > 50)
    table = rows.assign(y=rows.age > 50).to_csv(index=False, sep=":", decimal=",")
    with open("test.csv", "w", encoding="cp852") as file:
        file.write("Export\n" + table)
    keys = {"separator": ":", "decimal": ",", "thousands": "", "encoding": "cp852", "header_row": 2}
    flags = [part for key, value in keys.items() for part in (f"--{key.replace('_', '-')}", value)]
    config, result = audit(ldpaudit, model, "test.csv", "y", *flags)
    assert keys.items() <= config["data"].items()
    assert counts(result, "sex") == {"muž": 30, "žena": 30}
    wrong = ldpaudit("init", "model.joblib", "test.csv", "--label", "y", "--header-row", 0)
    assert (wrong.exit_code, "--header-row: " in wrong.stderr) == (2, True)


@pytest.mark.parametrize(("drop_first", "dtype"), [(False, bool), (True, int)])
def test_one_hot_columns_become_one_answer(ldpaudit, drop_first, dtype):
    rng = np.random.default_rng(0)
    answers = pd.DataFrame(
        {"sex": rng.choice(["F", "M"], 300), "marital_status": rng.choice(["a_1", "a_2", "b"], 300)}
    )
    frame = pd.get_dummies(answers, drop_first=drop_first, dtype=dtype)
    frame[["income_wage", "income_rent"]] = rng.integers(2, size=(300, 2))
    y = rng.random(300) < 0.2 + 0.6 * (answers.sex == "F")
    frame.assign(y=y).to_csv("test.csv", index=False)
    config, result = audit(ldpaudit, LogisticRegression().fit(frame, y), "test.csv", "y")
    first = "" if drop_first else "marital_status_a_1"
    assert config["private"] == {
        "sex": {
            "categories": ["other" if drop_first else "F", "M"],
            "one_hot": ["" if drop_first else "sex_F", "sex_M"],
        },
        "marital_status": {
            "categories": ["other" if drop_first else "a_1", "a_2", "b"],
            "one_hot": [first, "marital_status_a_2", "marital_status_b"],
        },
        "income_wage": {"categories": [0, 1]},
    }
    assert config["data"]["groups"] == ["sex"]
    assert counts(result, "sex")["M"] == (answers.sex == "M").sum()


def started(ldpaudit, model, classes):
    table = pd.DataFrame({"age": np.arange(300) % 60 + 20.5})
    table["y"] = np.arange(300) % 60 * classes // 60
    joblib.dump(model.fit(table[["age"]], table.y), "model.joblib")
    table.to_csv("test.csv", index=False)
    answer = ldpaudit("init", "model.joblib", "test.csv", "--label", "y", "--trust-model")
    assert answer.exit_code == 0, answer.output
    return Path("audit.toml").read_text()


@pytest.mark.parametrize(
    ("model", "classes", "offered"),
    [
        (GaussianNB(), 3, ["max_auc_loss"]),
        (RidgeClassifier(), 2, ["max_auc_loss"]),
        (OutputCodeClassifier(GaussianNB(), random_state=0), 3, []),
    ],
)
def test_only_keys_that_the_model_can_take_are_offered(ldpaudit, model, classes, offered):
    text = started(ldpaudit, model, classes)
    assert [key for key in ("threshold", "max_auc_loss") if f"# {key} = " in text] == offered


def test_the_commented_threshold_works_where_it_stands(ldpaudit):
    text = started(ldpaudit, GaussianNB(), 2).replace("# threshold = 0.5", "threshold = 0.15")
    assert tomllib.loads(text.replace("# max_auc_loss", "max_auc_loss"))["gate"]["max_auc_loss"]
    assert tomllib.loads(text.replace("# ask = ", "ask = "))["design"] == {"ask": True}
    Path("audit.toml").write_text(text.replace("# ask = true", "enabled = false"))
    ldpaudit("run", "audit.toml", "--trust-model", "--format", "json")
    assert json.loads(Path("reports/result.json").read_text())["setup"]["threshold"] == 0.15
