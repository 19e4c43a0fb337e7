"""Which estimators fit the same on counted distinct rows as on the rows repeated.

Each kind listed here has a test of that. Many do not: LightGBM and histogram boosting bin by rows,
and forests draw rows.
"""

from typing import Any

import numpy as np
from sklearn import naive_bayes, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier

from ldpaudit.models.sklearn.logistic import solver_of

# Each with the settings that must keep their defaults.
_CLASSIFIERS: dict[type, tuple[str, ...]] = {
    LogisticRegression: ("class_weight",),
    naive_bayes.BernoulliNB: (),
    naive_bayes.CategoricalNB: (),
    naive_bayes.GaussianNB: ("var_smoothing",),
    naive_bayes.MultinomialNB: (),
    DecisionTreeClassifier: (
        "min_samples_split",
        "min_samples_leaf",
        "class_weight",
        "splitter",
        "max_features",
        "monotonic_cst",
        "categorical_features",
    ),
}
# These learn only which values occur.
_BLIND_TO_COUNTS: dict[type, tuple[str, ...]] = {
    preprocessing.OneHotEncoder: ("min_frequency", "max_categories"),
    preprocessing.OrdinalEncoder: ("min_frequency", "max_categories"),
    preprocessing.MinMaxScaler: (),
    preprocessing.MaxAbsScaler: (),
}


def _is_among(step: Any, kinds: dict[type, tuple[str, ...]]) -> bool:
    if type(step) not in kinds:
        return False
    if type(step) is LogisticRegression and solver_of(step) != "lbfgs":
        return False
    given, default = step.get_params(), type(step)().get_params()
    return all(np.array_equal(given.get(key), default.get(key)) for key in kinds[type(step)])


def _is_blind(step: Any) -> bool:
    if type(step) is ColumnTransformer:
        return all(map(_is_blind, [step.remainder, *(part for _, part, _ in step.transformers)]))
    return step in (None, "drop", "passthrough") or _is_among(step, _BLIND_TO_COUNTS)


def weight_arguments(estimator: Any) -> list[str] | None:
    """The arguments of `fit` that must all get the counts; None where rows must be repeated."""
    if type(estimator) is not Pipeline:
        return ["sample_weight"] if _is_among(estimator, _CLASSIFIERS) else None
    *steps, (last, classifier) = estimator.steps
    counting = [name for name, step in steps if not _is_blind(step)]
    scalers_only = all(type(estimator[name]) is preprocessing.StandardScaler for name in counting)
    if not (scalers_only and _is_among(classifier, _CLASSIFIERS)):
        return None
    return [f"{name}__sample_weight" for name in (*counting, last)]
