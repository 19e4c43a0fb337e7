import gzip

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit.data.tables import as_table
from tests.data.raw_files import first_lines
from tests.models.people import clean_accuracy, codes, infer

X = {"x": ldpaudit.Numeric(0, 9, levels=2)}


def high(frame):
    return frame.x > 4


@pytest.fixture
def csv(tmp_path):
    def write(content):
        path = tmp_path / "test.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def counts(result):
    [grouping] = result.inference[0].groupings.values()
    return {group.name: group.rows for group in grouping.groups}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", "a", "b", ""], {"a": 2, "b": 1, "(missing)": 1}),
        (["NA", "NA", "None", ""], {"NA": 2, "None": 1, "(missing)": 1}),
        (["01", "01", "1", "2"], {"01": 2, "1": 1, "2": 1}),
        (["1", "1.0", "2", "N/A"], {"1": 2, "2": 1, "(missing)": 1}),
        (["é", "é", "男", "a"], {"a": 1, "é": 2, "男": 1}),
    ],
)
def test_groups_in_a_file(cells, expected, csv):
    path = csv("x,g,y\n" + "".join(f"{i},{cell},{i % 2}\n" for i, cell in enumerate(cells)) * 10)
    assert counts(infer(high, path, X, groups=["g"])) == {g: 10 * n for g, n in expected.items()}


@pytest.mark.parametrize("kind", [list, np.array, pd.Categorical, pd.Series])
def test_groups_row_by_row_even_when_one_is_named_like_a_column(kind):
    test = pd.DataFrame({"x": [1, 2, 7, 8] * 10, "a": 0, "y": [0, 1, 1, 1] * 10})
    result = infer(high, test, X, groups=kind(["a", "a", "b", None] * 10))
    assert counts(result) == {"a": 20, "b": 10, "(missing)": 10}


def test_series_of_groups_is_lined_up_by_index():
    test = pd.DataFrame({"x": [1, 7, 8] * 10, "y": [1, 1, 0] * 10}, index=range(5, 35))
    groups = pd.Series(["wrong", "right", "wrong"] * 10 + ["absent"], index=range(34, 3, -1))
    result = infer(high, test, X, groups=groups, min_group_size=1)
    found = result.inference[0].groupings["group"].groups
    assert {g.name: g.accuracy_clean for g in found} == {"right": 1, "wrong": 0}
    with pytest.raises(ldpaudit.InputError, match=r"(?s)seed.*index does not cover"):
        infer(high, test, X, groups=groups.reset_index(drop=True), seed=-1)


def test_missing_number_is_a_gap_that_only_the_clean_prediction_sees(csv):
    path = csv("x,y\nN/A,1\n3,0\n,1\n")
    result = infer(lambda frame: frame.x.isna(), path, X)
    assert result.inference[0].accuracy.clean == 1
    assert result.inference[0].accuracy.private.value == pytest.approx(1 / 3)
    assert any("missing in 2 of 3" in finding.message for finding in result.findings)


@pytest.mark.parametrize("categories", [["01", "02"], ["NA", "2"]])
def test_declared_categories_are_not_read_as_numbers(categories, csv):
    first, second = categories
    path = csv(f"x,y\n{first},1\n{second},0\n")
    result = infer(lambda frame: frame.x == first, path, {"x": ldpaudit.Categorical(categories)})
    assert clean_accuracy(result) == 1
    assert result.inference[0].utility.average.value == pytest.approx(np.e / (1 + np.e))


def test_word_that_may_mean_missing_is_pointed_out_when_the_model_cannot_tell(csv):
    path = csv("x,region,y\n1,NA,1\n7,EU,0\n")
    result = infer(lambda frame: frame.region == "NA", path, X)
    assert clean_accuracy(result) == 1
    assert "missing_words_as_text" in codes(result)


def test_two_spellings_of_a_private_category_are_refused_in_a_frame():
    table = pd.DataFrame({"x": ["Male", "male", "Female"], "y": [1, 1, 0]})
    private = {"x": ldpaudit.Categorical(["Male", "Female"])}
    with pytest.raises(ldpaudit.InputError, match=r"several ways \('Male', 'male'\)"):
        infer(lambda frame: frame.x == "Male", table, private)


@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda t: t.encode("utf-8-sig"), lambda t: gzip.compress(t.encode())],
)
@pytest.mark.parametrize("word", ["São Tomé", "×÷§", "男", "a,b\nc"])
def test_cells_are_read_as_written(word, encode, csv):
    table = as_table(csv(encode(f'g,y\r\n"{word}",1\r\n\r\n')), "test")
    assert table.frame.to_dict("list") == {"g": [word], "y": ["1"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n1,0\n2\n", "line 3 has 1 cells"),
        ("x,x,y\n1,2,0\n", "two columns named 'x'"),
        ("x,y\n1,0\n2,\n", "missing in 1 rows, the first being line 3"),
        ("x,y\n1,0\nten,1\n", r"has a range, but holds text or categories \('ten'\)"),
        (b"PAR1 cut short", "cannot be read as Parquet"),
        (gzip.compress(b"x,y\n1,0\n", mtime=0)[:-6], "cannot be read as gzip"),
    ],
)
def test_damaged_file_is_named(content, message, csv):
    with pytest.raises(ldpaudit.InputError, match=rf"test\.csv.*{message}"):
        infer(high, csv(content), X)


@pytest.mark.parametrize(
    ("name", "label", "private"),
    [
        ("stroke", "stroke", "bmi"),
        ("adult", "income", "age"),
        ("diabetes_readmission", "readmitted", "time_in_hospital"),
        ("acs_income_ca2018", "PINCP", "AGEP"),
    ],
)
def test_raw_file_is_read_as_pandas_read_it_for_training(name, label, private, shared_data, csv):
    path = csv(first_lines(shared_data(f"{name}.csv.gz"), 600))
    frame = pd.read_csv(path)
    features = frame.drop(columns=label)
    text = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder())
    columns = make_column_transformer(
        (text, make_column_selector(dtype_exclude="number")), remainder=SimpleImputer()
    )
    tree = DecisionTreeClassifier(min_samples_leaf=2, random_state=0)
    model = make_pipeline(columns, tree).fit(features, frame[label])
    domain = {private: ldpaudit.Numeric(0, 100, levels=2)}
    from_file, from_frame = (infer(model, source, domain, label=label) for source in (path, frame))
    assert clean_accuracy(from_file) == pytest.approx(model.score(features, frame[label]))
    assert from_file.inference == from_frame.inference
