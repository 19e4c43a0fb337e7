"""Tables whose categories a file does not keep, and the checks that a model still gets them."""

import datetime

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ldpaudit

AGE = {"age": ldpaudit.Numeric(18, 80, levels=3)}
KINDS = {
    "spaced": [" Male", " Female", " Other"],
    "padded": ["a    ", "bb   ", "ccc  "],
    "zero-filled": ["01", "02", "10"],
    "digits": ["1", "2", "3"],
    "decimal-like": ["1.1", "1.10", "2.0"],
    "comma": ["1,5", "2,5", "3,5"],
    "true": ["true", "false", "false"],
    "booleans": [True, False, False],
    "none": ["None", "Some", "NA"],
    "codes": [4, 5, 6],
    "intervals": list(pd.cut([1, 30, 70], [0, 20, 50, 100])),
    "timestamps": list(pd.to_datetime(["2020-01-01", "2020-02-01", "2021-06-30"])),
    "dates": [datetime.date(2020, month, 1) for month in (1, 2, 3)],
    "date text": ["2020-01-01", "2020-02-01", "2021-06-30"],
}


def table(seed, rows=240, **kinds):
    """The label depends on the age and, strongly, on each column of one of the `KINDS`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.integers(18, 81, rows)})
    score = (frame.age - 49) / 15 + rng.normal(size=rows) / 2
    for name, kind in kinds.items():
        codes = rng.integers(3, size=rows)
        frame[name] = pd.Series([KINDS[kind][code] for code in codes])
        score += np.array([2, -2, 0])[codes]
    return frame.assign(y=(score > 0).astype(int))


def as_objects(frame):
    return frame.astype(object)


def two_steps(frame, *, unknown="ignore"):
    """Imputes in one `ColumnTransformer` with pandas output, and encodes in a second."""
    others = [name for name in frame if name not in ("age", "y")]
    text = [name for name in others if frame[name].dtype == "str"]
    impute = make_column_transformer(
        (SimpleImputer(), ["age"]),
        (SimpleImputer(strategy="most_frequent"), text),
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    encoders = [(OneHotEncoder(handle_unknown=unknown), [name]) for name in others]
    encode = make_column_transformer(*encoders, remainder="passthrough")
    model = make_pipeline(impute, encode, LogisticRegression(max_iter=500))
    return model.fit(frame.drop(columns="y"), frame.y)


def hidden(model):
    """The same model, as a function that shows nothing but its labels."""
    return lambda frame: model.predict(frame)


def saved(frame, form, folder, name="test"):
    path = folder / f"{name}.{form}"
    if form != "csv":  # Neither format has a type for the categories of `pd.cut`.
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("interval"), str))
    getattr(frame, "to_excel" if form == "xlsx" else f"to_{form}")(path, index=False)
    return path


def subject_of(model, test, private=AGE, **keywords):
    keywords.setdefault("label", "y")
    return ldpaudit.Auditor(model, test, private=private, **keywords)._evaluator.subject


def predictions(subject):
    return [subject.classes.values[code] for code in subject.clean]


def direct_predictions(model, frame):
    return model.predict(frame.drop(columns="y")).tolist()


def found(subject, code):
    return [finding for finding in subject.findings if finding.code == code]
