"""Which estimators surely fit the same whatever their seed.

Two seeds that agree would prove nothing, since a tree may break a tie the same way twice. So only
known kinds with known settings count, and any other is fitted again for each seed.
"""

from typing import Any

from sklearn import naive_bayes, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline

from ldpaudit.models.sklearn.logistic import solver_of
from ldpaudit.stages.training.forward_models import is_plain_lightgbm

_NEVER_DRAW = (
    naive_bayes.BernoulliNB,
    naive_bayes.CategoricalNB,
    naive_bayes.GaussianNB,
    naive_bayes.MultinomialNB,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
)
_FULL_BATCH_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky")

_ROWS_FOR_BINS = 200_000
"""LightGBM's default. Of more rows, it draws a sample to place its bins."""
_LIGHTGBM_ANY_VALUE = {
    *("n_estimators", "learning_rate", "num_leaves", "max_depth", "max_bin", "num_class"),
    *("min_child_samples", "min_child_weight", "min_data_in_leaf", "min_split_gain"),
    *("reg_alpha", "reg_lambda", "lambda_l1", "lambda_l2", "monotone_constraints"),
    *("class_weight", "is_unbalance", "scale_pos_weight", "cat_feature", "subsample_for_bin"),
    *("importance_type", "metric", "n_jobs", "random_state", "verbose"),
    *("deterministic", "force_col_wise", "force_row_wise"),
}
_LIGHTGBM_ONLY = {
    "objective": ("binary", "multiclass"),
    "boosting_type": ("gbdt",),
    "colsample_bytree": (1,),
    "subsample": (1,),
    "subsample_freq": (0,),
}


def ignores_seed(estimator: Any, rows: int) -> bool:
    """Of an unfitted estimator, or a step of one, that will get so many rows."""
    kind = type(estimator)
    if kind is Pipeline:
        return all(ignores_seed(step, rows) for _, step in estimator.steps)
    if kind is ColumnTransformer:
        steps = [estimator.remainder, *(step for _, step, _ in estimator.transformers)]
        by_code = any(callable(columns) for *_, columns in estimator.transformers)
        return not by_code and all(ignores_seed(step, rows) for step in steps)
    if kind is LogisticRegression:
        return solver_of(estimator) in _FULL_BATCH_SOLVERS
    if kind is SimpleImputer:
        return isinstance(estimator.strategy, str)
    if is_plain_lightgbm(estimator):
        given = {key: value for key, value in estimator.get_params().items() if value is not None}
        return rows <= given.get("subsample_for_bin", _ROWS_FOR_BINS) and all(
            key in _LIGHTGBM_ANY_VALUE or value in _LIGHTGBM_ONLY.get(key, ())
            for key, value in given.items()
        )
    return estimator is None or kind is str or kind in _NEVER_DRAW
