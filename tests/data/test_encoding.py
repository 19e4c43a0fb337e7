"""A guessed code page is either confirmed or stops a pass, and Unicode needs no confirming."""

import tomllib

import chardet
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit.cli.init import write_config
from ldpaudit.data.tables import as_table
from ldpaudit.models.files import ModelFile
from ldpaudit.schema.data_settings import ReadOptions
from tests.models.people import NO_DESIGN, NO_TRAINING, clean_accuracy

pytestmark = pytest.mark.quick

CODE = "encoding_unconfirmed"
TOWNS = ["Kraków", "Łódź", "Opole"]
"""Read as cp1252, the first stays as it is and the second becomes £ódŸ."""
X = {"x": ldpaudit.Numeric(0, 9, levels=10)}


def people(**columns):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(0, 10, 900), "sex": rng.choice(["F", "M"], 900)})
    frame["y"] = (frame.x > 4).astype(int)
    return frame.assign(**{name: rng.choice(values, 900) for name, values in columns.items()})


def by_x(frame):
    return (frame.x > 4).astype(int)


def encoder_model(frame, column="town"):
    """It takes a misread town without an error, as it ignores unknown categories."""
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), [column]), remainder="passthrough"
    )
    model = make_pipeline(encoder, DecisionTreeClassifier(random_state=0))
    return model.fit(frame[["x", column]], frame.y)


def by_town():
    frame = people(town=TOWNS)
    return frame.assign(y=(frame.x > np.where(frame.town == "Łódź", 3, 4)).astype(int))


def audit(model, path, private=X, groups=("sex",), **keys):
    auditor = ldpaudit.Auditor(model, path, label="y", private=private, groups=groups, **keys)
    inference = ldpaudit.Inference(mechanisms=["rr"], epsilons=[9], regions=False)
    return auditor.run(inference, NO_TRAINING, design=NO_DESIGN)


def unconfirmed(result):
    return [(f.fields["table"], f.fields["columns"]) for f in result.findings if f.code == CODE]


@pytest.fixture
def saved(tmp_path):
    def save(frame, encoding="cp1250", name="test.csv"):
        frame.to_csv(tmp_path / name, index=False, encoding=encoding)
        return tmp_path / name

    return save


@pytest.fixture
def guessing(monkeypatch):
    """Fixes chardet's answer, so that no test depends on which tables it gets wrong."""
    return lambda name: monkeypatch.setattr(chardet, "detect", lambda *_, **__: {"encoding": name})


def test_misread_input_cannot_pass_until_the_encoding_is_set(saved, guessing):
    model, path = encoder_model(frame := by_town()), saved(frame)
    guessing("cp1252")
    result = audit(model, path)
    [finding] = [finding for finding in result.findings if finding.code == CODE]
    assert (result.verdict, finding.blocks) == ("inconclusive", "inconclusive")
    assert finding.fields["columns"] == ["town"]
    assert "`encoding`" in finding.message
    assert "£ód" not in finding.message
    mended = audit(model, path, encoding="cp1250")
    assert (mended.verdict, clean_accuracy(mended)) == ("pass", 1)


def test_the_models_categories_confirm_a_right_guess(saved, guessing):
    model, path = encoder_model(frame := by_town()), saved(frame.assign(home=frame.town))
    guessing("cp1250")
    result = audit(model, path, groups=["home"])
    assert (result.verdict, clean_accuracy(result)) == ("pass", 1)


def test_declared_categories_confirm_a_guess_and_inferred_ones_do_not(saved, guessing):
    path, keys = saved(people(town=TOWNS)), {"features": ["x", "town"]}
    declared = X | {"town": ldpaudit.Categorical(TOWNS)}
    guessing("cp1250")
    assert not unconfirmed(audit(by_x, path, declared, **keys))
    assert unconfirmed(audit(by_x, path, X | {"town": None}, **keys)) == [("test", ["town"])]
    guessing("cp1252")
    with pytest.raises(ldpaudit.InputError, match=r"`encoding`.*outside its declared categories"):
        audit(by_x, path, declared, **keys)


def test_misread_text_matters_only_in_a_column_that_is_used(saved, guessing):
    path = saved(people(town=TOWNS))
    guessing("cp1252")
    assert audit(by_x, path, features=["x"]).verdict == "pass"
    grouped = audit(by_x, path, features=["x"], groups=["town"], expected_accuracy=1)
    assert (grouped.verdict, unconfirmed(grouped)) == ("inconclusive", [("test", ["town"])])


def test_labels_are_confirmed_by_the_model_or_the_map(saved, guessing):
    frame = people()
    frame["y"] = np.array(["mały", "duży"])[frame.y]
    model, path = DecisionTreeClassifier().fit(frame[["x"]], frame.y), saved(frame)
    guessing("cp1250")
    assert audit(model, path).verdict == "pass"
    assert audit(by_x, path, features=["x"], label_map={"mały": 0, "duży": 1}).verdict == "pass"
    guessing("cp1252")
    with pytest.raises(ldpaudit.InputError, match=r"`encoding`.*the model does not know"):
        audit(model, path)


def test_misread_label_that_a_function_takes_for_a_new_class(saved, guessing):
    frame = people()
    path = saved(frame.assign(y=np.array(["no", "duży"])[frame.y]))
    guessing("cp1252")
    result = audit(
        lambda f: np.where(f.x > 4, "duży", "low"), path, features=["x"], label_map={"no": "low"}
    )
    assert unconfirmed(result) == [("test", ["y"])]


def test_misread_mark_of_a_split(saved, guessing):
    path, split = saved(people(town=TOWNS)), {"column": "town", "test": TOWNS}
    guessing("cp1252")
    assert unconfirmed(audit(by_x, path, features=["x"], split=split)) == [("test", ["town"])]


def test_misread_training_file(saved, guessing):
    model = encoder_model(frame := by_town())
    guessing("cp1252")
    assert unconfirmed(audit(model, frame, train=saved(frame))) == [("training", ["town"])]


def test_file_in_two_encodings_cannot_pass(saved):
    model, path = encoder_model(frame := by_town()), saved(frame[:450])
    path.write_bytes(path.read_bytes() + frame[450:].to_csv(index=False, header=False).encode())
    assert unconfirmed(audit(model, path)) == [("test", ["town"])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_needs_no_confirming(encoding, saved):
    result = audit(by_x, saved(people(town=TOWNS), encoding), groups=["town"])
    assert not unconfirmed(result)
    assert {group.name for group in result.inference[0].groupings["town"].groups} == set(TOWNS)


def test_utf8_is_recognised_however_late_its_first_accent(saved):
    table = as_table(saved(pd.DataFrame({"town": ["Opole"] * 60_000 + TOWNS}), "utf-8"), "test")
    assert (list(table.frame.town[-3:]), table.context.code_page, table.guesses) == (
        TOWNS,
        None,
        (),
    )


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1250", "Kraków,Łódź,Gdańsk,Poznań,Wrocław,Białystok"),
        ("cp1251", "Москва,Казань,Омск"),
        ("cp1252", "København,Næstved,Århus,Malmö"),
        ("cp1253", "Αθήνα,Πάτρα,Λάρισα"),
        ("gb18030", "北京市,上海市,广州市,重庆市,哈尔滨市"),
        ("cp932", "東京,大阪,さいたま"),
        ("cp949", "서울특별시,부산광역시,대전광역시"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_each_documented_code_page_can_be_detected(encoding, towns, saved):
    table = as_table(saved(pd.DataFrame({"town": towns.split(",") * 5}), encoding), "test")
    assert (table.context.code_page, set(table.frame.town)) == (encoding, set(towns.split(",")))


def test_init_declares_no_category_that_it_may_have_misread(saved, guessing, tmp_path):
    frame = by_town().rename(columns={"town": "nationality"})
    joblib.dump(encoder_model(frame, "nationality"), model := tmp_path / "model.joblib")
    path = saved(frame)

    def declared(out):
        write_config(ModelFile(model, True), {"test": path}, "y", None, ReadOptions(), out)
        return tomllib.loads(out.read_text("utf-8"))["private"]["nationality"].get("categories")

    guessing("cp1250")
    assert sorted(declared(tmp_path / "right.toml")) == sorted(TOWNS)
    guessing("cp1252")
    assert declared(tmp_path / "wrong.toml") is None
    assert '# encoding = "..."' in (tmp_path / "wrong.toml").read_text("utf-8")


def test_a_file_in_two_encodings_is_refused_with_the_line(tmp_path):
    rows = "München,1\nKöln,0\n" * 20
    (path := tmp_path / "test.csv").write_bytes(f"town,y\n{rows}".encode("cp1252") + rows.encode())
    with pytest.raises(ldpaudit.InputError, match=r"two encodings: line 42"):
        as_table(path, "test")
