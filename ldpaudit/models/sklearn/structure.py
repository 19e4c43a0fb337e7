"""scikit-learn's trees, ensembles, linear classifiers and networks."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import ensemble, linear_model, svm, tree
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.neural_network import MLPClassifier

from ldpaudit.models.structure import (
    Layer,
    LinearHead,
    Network,
    Nodes,
    ScoreFunction,
    TreeEnsemble,
    Unreadable,
    apply,
    as_single,
    bits_set,
    boosted,
    by_row,
    call_user_model,
    dense,
    logistic,
    one_output,
)
from ldpaudit.numerics import Array, Floats, Ints

_NUMERIC_SPLIT, _BITSET_SPLIT = 0, 1
_TREES = (tree.DecisionTreeClassifier, tree.ExtraTreeClassifier)
_FORESTS = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
_LOGISTIC = (
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    LinearDiscriminantAnalysis,
)
_LINEAR = (
    *_LOGISTIC,
    linear_model.Perceptron,
    linear_model.RidgeClassifier,
    linear_model.RidgeClassifierCV,
    linear_model.SGDClassifier,
    svm.LinearSVC,
)


def read(model: Any, sample: Any) -> ScoreFunction | None:
    kind = type(model)
    if kind in _TREES:
        return _voting(model, [model])
    if kind in _FORESTS:
        return _voting(model, model.estimators_)
    if kind is ensemble.BaggingClassifier and type(model.estimators_[0]) in _TREES:
        return _voting(model, model.estimators_, model.estimators_features_)
    if kind is ensemble.GradientBoostingClassifier:
        return _boosting(model)
    if kind is ensemble.HistGradientBoostingClassifier:
        return _histogram_boosting(model)
    if kind is MLPClassifier:
        return _network(model, sample)
    # With more classes, SVC lets pairs of them vote, which no single score per class describes.
    two_class_svc = kind is svm.SVC and model.kernel == "linear" and len(model.classes_) == 2
    if kind in _LINEAR or two_class_svc:
        weights = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
        return LinearHead(
            weights=np.atleast_2d(weights).astype(float),
            scores=lambda rows: by_row(call_user_model(model.decision_function, rows)),
            probabilities=logistic() if kind in _LOGISTIC else _sgd_link(model),
        )
    return None


def _sgd_link(model: Any) -> Callable[[Floats], Floats] | None:
    """Its `predict_proba` depends on the loss, and reads nothing but the scores."""
    if type(model) is not linear_model.SGDClassifier or not hasattr(model, "predict_proba"):
        return None
    stand_in = copy(model)
    stand_in.decision_function = lambda scores: np.array(
        scores[:, 0] if scores.shape[1] == 1 else scores
    )
    return partial(call_user_model, stand_in.predict_proba)


def _network(model: Any, sample: Any) -> Network:
    if (leak := {"relu": 0.0, "identity": 1.0}.get(model.activation)) is None:
        raise Unreadable(f"the network's activation, {model.activation}, is not piecewise linear")
    leaks = [leak] * (len(model.coefs_) - 1) + [1.0]
    layers = [
        Layer(weights.astype(float), bias.astype(float), np.full(len(bias), own))
        for weights, bias, own in zip(model.coefs_, model.intercepts_, leaks, strict=True)
    ]
    dtypes = [model.coefs_[0].dtype, *getattr(sample, "dtypes", [getattr(sample, "dtype", None)])]
    single = any(dtype == np.float32 for dtype in dtypes)
    return Network.of(layers, "float32" if single else "float64", model.classes_)


def _single_precision(prepared: Any, features: Ints) -> Floats:
    return as_single(dense(prepared, features))


def _nodes(fitted: Any, values: Array, features: Array | None = None) -> Nodes:
    is_split = fitted.children_left >= 0
    feature = np.maximum(fitted.feature, 0)
    return Nodes.tree(
        feature=np.where(is_split, feature if features is None else features[feature], -1),
        threshold=fitted.threshold,
        left=fitted.children_left,
        right=fitted.children_right,
        missing_left=fitted.missing_go_to_left,
        values=values,
        sets=_left_categories(fitted),
    )


def _left_categories(fitted: Any) -> dict[int, Ints]:
    """The codes that go left, by node. Trees split on categories since version 1.10."""
    kinds = np.asarray(getattr(fitted, "split_kind", []))
    sets = {}
    for node in map(int, np.flatnonzero(kinds > _NUMERIC_SPLIT)):
        words = fitted._left_cat_bitset[node]
        if kinds[node] == _BITSET_SPLIT:
            sets[node] = bits_set(words)
            continue
        # An extra tree keeps only a seed, and sends a code left where its lowbias32 hash is odd.
        mixed = np.arange(fitted._n_categories[fitted.feature[node]], dtype=np.uint32) ^ words[0]
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
        sets[node] = np.flatnonzero(mixed & 1)
    return sets


def _has_categories(model: Any) -> bool:
    return getattr(model, "is_categorical_", None) is not None


def _with_codes(model: Any, rows: Any) -> Any:
    return (
        call_user_model(model._preprocess_X, rows, reset=False) if _has_categories(model) else rows
    )


def _voting(model: Any, members: list[Any], features: list[Array] | None = None) -> TreeEnsemble:
    """`features` are those that each bagged tree was given."""
    classes, count = len(model.classes_), len(members)
    scored = slice(1, None) if classes == 2 else slice(None)
    # Bagged trees each encode their own categories, so each gets a block of features to itself.
    in_blocks = bool(features) and any(map(_has_categories, members))
    numbers = features
    if features and in_blocks:
        numbers = list(np.arange(count * len(features[0])).reshape(count, -1))
    trees = []
    for position, member in enumerate(members):
        shares = np.zeros((member.tree_.node_count, classes))
        # A bagged tree numbers its own features, and may have seen only some of the classes.
        seen = member.classes_.astype(int) if features else slice(None)
        shares[:, seen] = member.tree_.value[:, 0]
        trees.append(
            _nodes(member.tree_, shares[:, scored], numbers[position] if numbers else None)
        )

    def encode(prepared: Any, chosen: Ints) -> Floats:
        if features and in_blocks:
            cells, pairs = np.asarray(prepared), zip(members, features, strict=True)
            prepared = np.hstack([_with_codes(tree, cells[:, given]) for tree, given in pairs])
        return _single_precision(_with_codes(model, prepared), chosen)

    def probabilities(scores: Floats) -> Floats:
        return np.hstack([count - scores, scores] if classes == 2 else [scores]) / count

    return TreeEnsemble(
        nodes=Nodes.joined(trees),
        encode=encode,
        scores=lambda rows: call_user_model(model.predict_proba, rows)[:, scored] * count,
        probabilities=probabilities,
        threshold=count / 2,
        votes=True,
    )


def _boosting(model: Any) -> TreeEnsemble:
    start = model.init_
    if start != "zero" and not (type(start) is DummyClassifier and start.strategy == "prior"):
        raise Unreadable("the boosting starts from a model of its own, which varies within a cell")
    outputs = model.estimators_.shape[1]
    trees = [
        _nodes(
            member.tree_,
            one_output(model.learning_rate * member.tree_.value[:, 0, 0], output, outputs),
        )
        for stage in model.estimators_
        for output, member in enumerate(stage)
    ]
    scale = 2.0 if model.loss == "exponential" else 1.0
    return boosted(Nodes.joined(trees), _single_precision, model.decision_function, scale)


def _histogram_boosting(model: Any) -> TreeEnsemble:
    trees = []
    for stage in model._predictors:
        for output, predictor in enumerate(stage):
            nodes, is_split = predictor.nodes, predictor.nodes["is_leaf"] == 0
            sets = {
                int(node): bits_set(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
                for node in np.flatnonzero(is_split & (nodes["is_categorical"] == 1))
            }
            trees.append(
                Nodes.tree(
                    feature=np.where(is_split, nodes["feature_idx"], -1),
                    threshold=nodes["num_threshold"],
                    left=nodes["left"],
                    right=nodes["right"],
                    missing_left=nodes["missing_go_to_left"],
                    values=one_output(nodes["value"], output, len(stage)),
                    sets=sets,
                )
            )

    # With categories, the model encodes them and moves them to the front.
    steps = [] if model._preprocessor is None else [model._preprocessor]

    def encode(prepared: Any, features: Ints) -> Floats:
        return dense(apply(steps, prepared), features)

    return boosted(Nodes.joined(trees), encode, model.decision_function)
