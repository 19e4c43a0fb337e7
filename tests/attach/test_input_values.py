import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import FeatureHasher
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import ldpaudit
from ldpaudit import Categorical, InputError
from ldpaudit.models.files import ModelFile
from tests.attach.awkward import (
    AGE,
    KINDS,
    direct_predictions,
    found,
    hidden,
    predictions,
    saved,
    subject_of,
    table,
    two_steps,
)
from tests.models.people import NO_DESIGN, NO_TRAINING, RR, both_stages, infer

WRAPS = pytest.mark.parametrize("wrap", [lambda model: model, hidden], ids=["pipeline", "function"])


@WRAPS
@pytest.mark.parametrize("unknown", ["ignore", "error"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_csv_file_gives_the_users_direct_predictions(kind, unknown, wrap, tmp_path):
    model, test = two_steps(table(0, c=kind), unknown=unknown), table(1, c=kind)
    subject = subject_of(wrap(model), saved(test, "csv", tmp_path))
    assert predictions(subject) == direct_predictions(model, test)
    doubts = {"input_uncertain", "input_without_effect", "unseen_category"}
    assert not doubts & {finding.code for finding in subject.findings}


@WRAPS
def test_a_space_after_each_comma_fails_the_gate_as_the_users_frame_does(wrap, tmp_path):
    path = tmp_path / "people.csv"
    rows = table(0, rows=600, sex="spaced").itertuples(index=False)
    path.write_text("age,sex,y\n" + "".join(f"{age},{sex}, {y}\n" for age, sex, y in rows))
    frame = pd.read_csv(path)
    model, private = two_steps(frame), {"sex": Categorical(["Male", "Female", "Other"])}
    gate = ldpaudit.Gate(max_disparity=False, min_accuracy_ratio=False, min_utility=0.9)
    from_file, from_frame = (
        ldpaudit.Auditor(wrap(model), source, label="y", private=private).run(
            RR, NO_TRAINING, gate, design=NO_DESIGN
        )
        for source in (path, frame)
    )
    accuracy = from_file.inference[0].accuracy
    assert accuracy.clean == pytest.approx(model.score(frame[["age", "sex"]], frame.y))
    assert accuracy.clean - accuracy.private.value > 0.1
    assert from_file.inference == from_frame.inference
    assert from_file.verdict == "fail"


@WRAPS
@pytest.mark.parametrize(
    ("kind", "declared"),
    [
        ("spaced", ["Male", "Female", "Other"]),
        ("zero-filled", [1, 2, 10]),
        ("digits", [1, 2, 3]),
        ("intervals", ["(0, 20]", "(20, 50]", "(50, 100]"]),
        ("dates", ["2020-01-01", "2020-02-01", "2020-03-01"]),
    ],
)
def test_a_declared_category_that_no_row_has_is_given_like_the_rest(kind, declared, wrap, tmp_path):
    model, test = two_steps(table(0, c=kind)), table(1, c=kind)
    test = test[test.c != KINDS[kind][1]]
    subject = subject_of(wrap(model), saved(test, "csv", tmp_path), {"c": Categorical(declared)})
    rows = np.arange(len(test))
    noisy = subject.predict(rows, {"c": np.ones_like(rows)})
    assert noisy.tolist() == direct_predictions(model, test.assign(c=KINDS[kind][1]))


@pytest.mark.parametrize("kind", ["spaced", "decimal-like", "true", "intervals", "timestamps"])
def test_training_rows_domains_and_groups_follow_the_test_rows(kind, tmp_path):
    train, test = table(0, c=kind), table(1, c=kind)
    model = two_steps(train)
    paths = saved(test, "csv", tmp_path), saved(train, "csv", tmp_path, "train")
    result = both_stages(model, *paths, private=["c"], groups=["c"])
    accuracy = model.score(test[["age", "c"]], test.y)
    assert result.training[0].accuracy.clean == pytest.approx(accuracy)
    names = {group.name for group in result.inference[0].groupings["c"].groups}
    assert names == {str(value).strip().removesuffix(" 00:00:00") for value in KINDS[kind]}


def test_a_training_file_is_typed_like_the_test_frame(tmp_path):
    train, test = table(0, c="zero-filled"), table(1, c="zero-filled")
    subject = subject_of(hidden(two_steps(train)), test, train=saved(train, "csv", tmp_path))
    assert subject.train.features.c.tolist() == train.c.tolist()


@WRAPS
def test_every_file_of_a_folder_is_converted(wrap, tmp_path):
    model, test = two_steps(table(0, c="intervals")), table(1, c="intervals")
    for number, (_, part) in enumerate(test.groupby("c")):
        saved(part, "parquet", tmp_path, f"part-{number}")
    accuracy = model.score(test[["age", "c"]], test.y)
    result = infer(wrap(model), tmp_path, AGE, expected_accuracy=accuracy)
    assert result.inference[0].accuracy.clean == pytest.approx(accuracy)
    assert "input_without_effect" not in {finding.code for finding in result.findings}


@WRAPS
@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("zero-filled", lambda c: c.astype(int)),
        ("spaced", lambda c: c.str.strip()),
        ("true", lambda c: c == "true"),
        ("date text", pd.to_datetime),
    ],
)
def test_what_a_spreadsheet_has_changed_is_restored(kind, changed, wrap, tmp_path):
    model, test = two_steps(table(0, c=kind)), table(1, c=kind)
    subject = subject_of(wrap(model), saved(test.assign(c=changed(test.c)), "xlsx", tmp_path))
    assert predictions(subject) == direct_predictions(model, test)


@WRAPS
@pytest.mark.parametrize("keep", [True, False])
def test_none_and_empty_cells_are_missing_only_if_they_were_in_training(keep, wrap, tmp_path):
    written = table(0, rows=400, c="none").replace({"NA": ""})
    written.loc[:150, "c"] = "Other"
    frame = pd.read_csv(path := saved(written, "csv", tmp_path), keep_default_na=not keep)
    model = two_steps(frame)
    assert predictions(subject_of(wrap(model), path)) == direct_predictions(model, frame)


@WRAPS
def test_several_columns_that_the_model_refuses_at_first(wrap, tmp_path):
    kinds = {"a": "intervals", "b": "digits", "c": "spaced", "d": "codes", "e": "true"}
    model, test = two_steps(table(0, **kinds), unknown="error"), table(1, **kinds)
    subject = subject_of(wrap(model), saved(test, "csv", tmp_path))
    assert predictions(subject) == direct_predictions(model, test)


def test_a_question_mark_that_barely_matters_stays_a_category(tmp_path):
    def model(frame):
        return frame.c.isna() | (frame.c == "a") | ((frame.c == "?") & (frame.age == 80))

    test = table(0).assign(c=["a", "b", "?"] * 80)
    subject = subject_of(model, saved(test, "csv", tmp_path))
    assert predictions(subject) == model(test).tolist()


def test_unseen_categories_are_counted_behind_any_step():
    model, test = two_steps(table(0, c="spaced")), table(1, c="spaced")
    test.loc[:9, "c"] = "new"
    [finding] = found(subject_of(model, test), "unseen_category")
    assert finding.fields["rows"] == 10


def test_a_list_of_categories_that_a_step_maps_to_is_not_taken_for_the_inputs(tmp_path):
    def lowered(frame):
        return frame.assign(c=frame.c.map({" Male": "male", " Female": "female", " Other": "x"}))

    train, test = table(0, c="spaced"), table(1, c="spaced")
    model = make_pipeline(FunctionTransformer(lowered), two_steps(lowered(train)))
    for source in (test, saved(test, "csv", tmp_path)):
        assert predictions(subject_of(model, source)) == direct_predictions(model, test)


def test_lightgbm_behind_a_step_gets_its_ordered_and_unordered_categories(tmp_path):
    def typed(frame):
        ordered = pd.CategoricalDtype([6, 4, 5], ordered=True)
        return frame.astype({"a": ordered, "b": "category"})

    train, test = (typed(table(seed, a="codes", b="zero-filled")) for seed in (0, 1))
    first = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    booster = lightgbm.LGBMClassifier(n_estimators=10, min_data_per_group=5, verbose=-1)
    model = make_pipeline(first.set_output(transform="pandas"), booster)
    model.fit(train.drop(columns="y"), train.y)
    subject = subject_of(model, saved(test, "csv", tmp_path))
    assert predictions(subject) == direct_predictions(model, test)
    assert subject.test.features.dtypes.tolist() == test.drop(columns="y").dtypes.tolist()


def test_a_model_that_hashes_its_text_leaves_a_doubt(tmp_path):
    def hashed(frame):
        letters = [[*cell, cell[0] * 2] for cell in frame.c]
        return FeatureHasher(64, input_type="string").transform(letters)

    test = table(0, c="spaced")
    model = make_pipeline(FunctionTransformer(hashed), LogisticRegression())
    model.fit(test[["age", "c"]], test.y)
    subject = subject_of(model, saved(test, "csv", tmp_path))
    [doubt] = found(subject, "input_uncertain")
    assert (doubt.severity, doubt.fields["column"]) == ("serious", "c")
    assert predictions(subject_of(model, test)) == direct_predictions(model, test)
    accuracy = round(model.score(test[["age", "c"]], test.y), 2)
    confirmed = subject_of(model, saved(test, "csv", tmp_path), expected_accuracy=accuracy)
    assert [doubt.severity for doubt in found(confirmed, "input_uncertain")] == ["warning"]


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_columns_that_are_numbered(form, tmp_path):
    frame = table(0, c="codes").set_axis([0, 1, 2], axis=1)
    source = frame if form == "frame" else saved(frame, form, tmp_path)
    private = {0: AGE["age"]}
    subject = subject_of(lambda rows: rows[0] + rows[1] > 54, source, private, label=2)
    assert predictions(subject) == (frame[0] + frame[1] > 54).tolist()

    add = FunctionTransformer(lambda rows: (rows[0] + rows[1]).to_frame())
    model = make_pipeline(add, LogisticRegression()).fit(frame[[0, 1]], frame[2])
    auditor = ldpaudit.Auditor(
        model, source, label=2, features=[0, 1], private=private, train=source
    )
    result = auditor.run(RR, ldpaudit.Training(settings="labels", epsilons=2, runs=2), jobs=1)
    assert result.training[0].accuracy.clean == pytest.approx(model.score(frame[[0, 1]], frame[2]))


def test_inputs_that_never_move_the_output_are_named():
    test = table(0, c="spaced", d="spaced", e="codes")
    private = AGE | {"e": Categorical([4, 5, 6])}
    subject = subject_of(lambda f: (f.age > 50) & (f.c == " Male") | (f.d == "m"), test, private)
    idle = {f.fields["column"]: f.severity for f in found(subject, "input_without_effect")}
    assert idle == {"d": "warning", "e": "serious"}


def test_probing_asks_about_a_bounded_number_of_rows(tmp_path):
    def asked(rows):
        sizes = []

        def model(frame):
            sizes.append(len(frame))
            return (frame.age > 50) & (frame.c == "01")

        subject_of(model, saved(table(0, rows, c="zero-filled"), "csv", tmp_path))
        return sum(sizes) - rows

    assert asked(40_000) == pytest.approx(asked(2_000), rel=0.1)


def test_a_blank_column_is_refused_if_private_and_else_a_serious_finding(tmp_path):
    train = table(0, c="codes")
    model = make_pipeline(SimpleImputer(), LogisticRegression()).fit(train[["age", "c"]], train.y)
    for form in ("csv", "xlsx", "parquet"):
        with pytest.raises(InputError, match="private column 'age' is blank throughout the test"):
            subject_of(model, saved(train.assign(age=np.nan), form, tmp_path))
        subject = subject_of(model, saved(train.assign(c=np.nan), form, tmp_path))
        [finding] = found(subject, "blank_input")
        assert (finding.severity, finding.fields["column"]) == ("serious", "c")
    with pytest.raises(InputError, match="'age' is blank throughout the training"):
        subject_of(model, train, train=train.assign(age=np.nan))


@pytest.mark.parametrize(
    ("expected", "accepted"),
    [(2 / 3, True), (0.667, True), (0.67, True), (0.666, False), (0.7, False), (1, False)],
)
def test_expected_accuracy_holds_to_the_decimals_that_were_typed(expected, accepted):
    test = pd.DataFrame({"age": [20, 60, 70], "y": [0, 1, 0]})

    def run():
        auditor = ldpaudit.Auditor(
            lambda frame: frame.age > 50, test, label="y", private=AGE, expected_accuracy=expected
        )
        return auditor.run(RR, NO_TRAINING).inference[0].accuracy.clean

    if accepted:
        assert run() == pytest.approx(2 / 3)
    else:
        with pytest.raises(InputError, match=r"expected_accuracy is .* test rows is 0\.66"):
            run()


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "an empty cell in (line|row) 9, and the model takes no missing"),
        ("inf", "'inf' in (line|row) 9, and the model takes no infinite"),
        ("#DIV/0!", "('#DIV/0!' in line|an empty cell in row) 9, and the model takes no missing"),
        ("$3,489.42", r"'\$3,489.42' in (line|row) 9, so the model got it as text"),
        ("unknown", "'unknown' in (line|row) 9, so the model got it as text"),
    ],
)
def test_a_cell_that_the_model_refuses_is_named(cell, message, form, tmp_path):
    frame = table(0, pay="codes", gaps="codes")
    frame.loc[3, "gaps"] = np.nan
    columns = make_column_transformer((SimpleImputer(), ["gaps"]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(frame.drop(columns="y"), frame.y)
    frame = frame.astype({"pay": object})
    frame.loc[7, "pay"] = cell
    with pytest.raises(InputError, match=rf"^\S+test\.{form}: the column 'pay' .*{message}"):
        subject_of(model, saved(frame, form, tmp_path))


@pytest.mark.parametrize(("cell", "shown"), [(np.nan, "an empty cell"), (np.inf, "'inf'")])
def test_a_training_cell_that_stops_a_fit_is_named(cell, shown, tmp_path):
    test = table(0, pay="codes")
    model = LogisticRegression().fit(test[["age", "pay"]], test.y)
    train = test.astype({"pay": float})
    train.loc[7, "pay"] = cell
    train.to_csv(path := tmp_path / "train.csv", index=False)
    auditor = ldpaudit.Auditor(model, test, train=path, label="y", private=AGE)
    assert auditor.run(RR, NO_TRAINING).inference
    with pytest.raises(InputError, match=rf"train\.csv: the column 'pay' holds {shown} in line 9"):
        auditor.run(RR, ldpaudit.Training(settings="labels", epsilons=1, runs=2))


def test_a_column_of_amounts_is_named_whether_private_or_not(tmp_path):
    frame = table(0, pay="codes")
    model = LogisticRegression().fit(frame[["age", "pay"]], frame.y)
    path = saved(frame.assign(pay=frame.pay.map("${},489.42".format)), "csv", tmp_path)
    for private in (AGE, {"pay": ldpaudit.Numeric(0, 9000)}):
        with pytest.raises(InputError, match=r"column 'pay' .*'\$\d,489.42'.* in line 2"):
            subject_of(model, path, private)


@pytest.mark.parametrize("kind", ["spaced", "zero-filled", "decimal-like", "true"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "onnx"])
def test_other_libraries_get_their_values_too(library, kind, tmp_path):
    train, test = table(0, c=kind), table(1, c=kind)
    if library == "onnx":
        types = pytest.importorskip("skl2onnx.common.data_types")
        encode = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["c"]), remainder="passthrough"
        )
        model = make_pipeline(encode, LogisticRegression()).fit(train[["age", "c"]], train.y)
        ports = [
            ("age", types.FloatTensorType([None, 1])),
            ("c", types.StringTensorType([None, 1])),
        ]
        graph = pytest.importorskip("skl2onnx").convert_sklearn(model, initial_types=ports)
        (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
        audited = ModelFile(tmp_path / "model.onnx", False)
    else:
        train, test = train.astype({"c": "category"}), test.astype({"c": "category"})
        audited = model = (
            lightgbm.LGBMClassifier(n_estimators=10, verbose=-1)
            if library == "lightgbm"
            else pytest.importorskip("xgboost").XGBClassifier(
                n_estimators=5, enable_categorical=True
            )
        ).fit(train[["age", "c"]], train.y)
    subject = subject_of(audited, saved(test, "csv", tmp_path))
    assert predictions(subject) == direct_predictions(model, test)
