import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from ldpaudit import Auditor, Categorical, Inference, InputError, Numeric, Training
from ldpaudit.report.pages import render_html

pytestmark = pytest.mark.quick

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": rng.integers(18, 80, 600),
        "sex": rng.choice(["Female", "Male"], 600),
        "town": rng.choice(["New Town", "Old Town"], 600),
    }
)
PEOPLE["y"] = np.where(
    PEOPLE.age + 20 * (PEOPLE.sex == "Male") > rng.normal(60, 9, 600), "Yes", "No"
)
MODEL = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["sex"]), remainder="passthrough"),
    LogisticRegression(max_iter=500),
).fit(PEOPLE[["age", "sex"]], PEOPLE.y)
PRIVATE = {"age": Numeric(18, 80), "sex": Categorical(["Female", "Male"])}


def audit(table, model=MODEL, training=None, **keys):
    auditor = Auditor(model, table, label="y", **{"private": PRIVATE} | keys)
    return auditor.run(Inference(mechanisms="rr", epsilons=2, regions=False), training)


def counts(result, name):
    return {group.name: group.rows for group in result.inference[0].groupings[name].groups}


def messy(columns):
    table = PEOPLE.copy()
    for name in columns:
        table.loc[::4, name] = table[name][::4].str.upper()
        table.loc[1::7, name] = " " + table[name][1::7].str.lower().str.replace(" ", "  ")
    return table


@pytest.mark.parametrize("form", ["frame", "category", "csv"])
def test_case_and_spaces_in_categories_give_the_clean_result(form, tmp_path):
    table = messy(["sex", "town", "y"])
    if form == "category":
        table = table.astype({"sex": "category", "town": "category"})
    if form == "csv":
        table.to_csv(table := tmp_path / "messy.csv", index=False)
    result = audit(table, groups=["sex", "town"])
    assert result.inference == audit(PEOPLE, groups=["sex", "town"]).inference
    guesses = " ".join(f.message for f in result.findings if f.code == "input_guess")
    assert "column sex" in guesses
    assert "column town" in guesses


def test_a_function_gets_the_declared_spelling_from_a_file_and_a_finding_for_the_rest(tmp_path):
    def model(frame):
        return MODEL.predict(frame[["age", "sex"]])

    messy(["sex", "town", "y"]).to_csv(tmp_path / "messy.csv", index=False)
    result = audit(tmp_path / "messy.csv", model)
    assert result.inference == audit(PEOPLE, model).inference
    assert [f.message[:4] for f in result.findings if f.code == "mixed_spellings"] == ["town"]


def test_bands_put_an_edge_in_the_band_above_and_gaps_in_missing():
    table = PEOPLE.assign(years=PEOPLE.age.where(PEOPLE.index >= 40))
    result = audit(table, groups=["years", ["years", "sex"]], bands={"years": [40, 65]})
    assert counts(result, "years") == {
        "under 40": (table.years < 40).sum(),
        "40 to under 65": table.years.between(40, 64).sum(),
        "65 and over": (table.years >= 65).sum(),
        "(missing)": 40,
    }
    older_men = ((table.years >= 65) & (table.sex == "Male")).sum()
    assert counts(result, "years & sex")["65 and over & Male"] == older_men


def test_a_split_column_gives_the_result_of_two_files_and_counts_the_rest(tmp_path):
    part = np.repeat(["train", "Test", "validation"], [350, 200, 50])
    PEOPLE.assign(part=part).to_csv(tmp_path / "all.csv", index=False)
    training = Training(settings="labels", epsilons=2, runs=2)
    result = audit(tmp_path / "all.csv", training=training, split="part", groups=["sex"])
    expected = audit(PEOPLE[350:550], training=training, train=PEOPLE[:350], groups=["sex"])
    assert result.candidates == expected.candidates
    assert [dropped.rows for dropped in result.setup.dropped_rows] == [50]
    assert "Left out: 50 rows" in render_html(result)


def test_unlabelled_rows_are_an_error_unless_dropped_and_counted():
    table = PEOPLE.assign(y=PEOPLE.y.where(PEOPLE.index >= 7))
    with pytest.raises(InputError, match="drop_unlabelled"):
        audit(table)
    result = audit(table, drop_unlabelled=True)
    assert result.inference == audit(PEOPLE[7:]).inference
    assert (result.setup.test_rows, result.setup.dropped_rows[0].rows) == (593, 7)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"groups": ["id"]}, "'id'.*identifier"),
        ({"private": ["id"], "model": lambda frame: np.full(len(frame), "No")}, "'id'.*identifier"),
        ({"private": {"age": Categorical(range(10_001))}}, "10,001 categories"),
        ({"groups": ["sex"], "bands": {"sex": [1]}}, "Bands need numbers"),
        ({"bands": {"age": [40]}}, "not in `groups`"),
        ({"groups": ["age"], "bands": {"age": [50, 40]}}, "rising order"),
        ({"split": "town"}, "no row has 'test'"),
        ({"split": {"column": "town", "tset": "x"}}, "Did you mean 'test'"),
        ({"split": "town", "train": PEOPLE}, "Keep one"),
    ],
)
def test_bad_keys_name_their_remedy(keys, message):
    with pytest.raises(InputError, match=message):
        audit(PEOPLE.assign(id=[f"p{i}" for i in range(600)]), **keys)


def test_too_many_groups_are_refused():
    table = pd.concat([PEOPLE] * 20).assign(a=np.arange(12_000) % 120, b=np.arange(12_000) // 120)
    with pytest.raises(InputError, match="over 10,000 groups"):
        audit(table, groups=[["a", "b"]])


def test_full_width_letters_and_digits_read_as_plain_ones(tmp_path):
    table = PEOPLE.astype({"age": str})
    table.loc[0, ["age", "sex"]] = [
        "".join(chr(ord(c) + 0xFEE0) for c in table.loc[0, name]) for name in ("age", "sex")
    ]
    table.to_csv(tmp_path / "wide.csv", index=False)
    expected = audit(PEOPLE, groups=["sex"]).inference
    assert audit(tmp_path / "wide.csv", groups=["sex"]).inference == expected


def test_a_word_among_numbers_is_named_with_its_column(tmp_path):
    PEOPLE.assign(age=["about 22", *PEOPLE.age[1:]]).to_csv(tmp_path / "dirty.csv", index=False)
    with pytest.raises(InputError, match="'age' is mostly numbers, but holds 'about 22'"):
        audit(tmp_path / "dirty.csv", private=["sex"])


def test_patterns_of_many_columns_are_the_distinct_rows_in_order_of_appearance():
    rng = np.random.default_rng(0)
    table = (
        pd.DataFrame(rng.integers(50, size=(60, 40)))
        .add_prefix("c")
        .sample(300, replace=True, random_state=0)
    )
    table = table.reset_index(drop=True)
    labelled = table.assign(y=table["c0"] % 2)
    auditor = Auditor(lambda rows: rows["c0"] % 2, labelled, label="y", private=["c0"])
    first_rows, patterns = auditor._evaluator.subject.test.patterns([])
    assert list(first_rows) == list(table.drop_duplicates().index)
    assert (table.to_numpy()[first_rows][patterns] == table.to_numpy()).all()
