"""Whatever stands before its encoder, and however its table is saved, a model predicts the same."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)

from tests.attach.awkward import (
    KINDS,
    as_objects,
    direct_predictions,
    hidden,
    predictions,
    saved,
    subject_of,
    table,
)

NAMES = ["a", "b", "c"]


def by_name(*steps):
    columns = make_column_transformer(*steps, remainder="passthrough")
    return columns.set_params(verbose_feature_names_out=False).set_output(transform="pandas")


def imputed(kinds):
    text = [name for name in NAMES if isinstance(KINDS[kinds[name]][0], str)]
    return by_name((SimpleImputer(strategy="most_frequent"), text))


STEPS = [
    imputed,
    lambda _: by_name((StandardScaler(), ["age"])),
    lambda _: FunctionTransformer(lambda frame: frame[frame.columns[::-1]]),
    lambda _: FunctionTransformer(lambda frame: frame.assign(age=frame.age / 10)),
    lambda _: make_pipeline(FunctionTransformer(), "passthrough", FunctionTransformer()),
]
LAST_STEPS = [
    FunctionTransformer(),
    FunctionTransformer(as_objects),
    FunctionTransformer(lambda frame: frame.astype(str)),
]
ENCODERS = [
    lambda: OneHotEncoder(handle_unknown="ignore"),
    lambda: OneHotEncoder(handle_unknown="ignore", drop="first"),
    OneHotEncoder,
    lambda: OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    lambda: make_union(TargetEncoder()),
]
CLASSIFIERS = [
    lambda: LogisticRegression(max_iter=1000),
    lambda: RandomForestClassifier(5, random_state=0),
    lambda: LGBMClassifier(n_estimators=10, learning_rate=0.4, verbose=-1),
]


@pytest.mark.parametrize("seed", range(19))
def test_clean_predictions_match_the_users(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    kinds = {name: pick(list(KINDS)) for name in NAMES}
    train, test = table(seed, **kinds), table(seed + 1000, rows=120, **kinds)
    encoders = [(make_pipeline(pick(LAST_STEPS), pick(ENCODERS)()), [name]) for name in NAMES]
    model = make_pipeline(
        *(pick(STEPS)(kinds) for _ in range(rng.integers(3))),
        make_column_transformer(*encoders, remainder="passthrough", sparse_threshold=0),
        pick(CLASSIFIERS)(),
    )
    np.random.seed(seed)  # noqa: NPY002 - TargetEncoder shuffles its folds.
    expected = direct_predictions(model.fit(train.drop(columns="y"), train.y), test)
    audited = pick([model, hidden(model)])
    for form in ("csv", "xlsx", "parquet"):
        subject = subject_of(audited, saved(test, form, tmp_path))
        assert predictions(subject) == expected, (form, kinds)
