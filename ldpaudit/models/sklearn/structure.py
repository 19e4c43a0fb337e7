"""Reading the `Structure` of a scikit-learn estimator.

The first half goes down through pipelines, searches, calibration and moved thresholds, collecting
the transformers and the link. The second half reads the classifier at the bottom: trees, forests,
boosting, linear models and `MLPClassifier`. Boosters from other libraries have their own readers.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from ldpaudit.models import catboost, lightgbm, structure, xgboost
from ldpaudit.models.base import library_class, margins_by_class
from ldpaudit.models.sklearn.parts import THRESHOLDED, active_steps, is_library_pipeline
from ldpaudit.models.structure import Nodes, Structure, Unreadable, apply, call_user_model, dense
from ldpaudit.models.trees import as_single, bits_set, boosted, join, one_output
from ldpaudit.numerics import Array, Floats, Ints

_NUMERIC_SPLIT, _BITSET_SPLIT = 0, 1
_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")
_LOGISTIC = ("LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")
_OTHER_LINEAR = ("Perceptron", "RidgeClassifier", "RidgeClassifierCV", "SGDClassifier", "LinearSVC")


@structure.library_internals()
def read_structure(model: Any, sample: Any, steps: tuple[Any, ...] = ()) -> Structure:
    """Read an estimator that lies behind `steps`, given a few rows in the form that those take.

    The structure has one probability link if `predict_proba` is understood, and otherwise none.
    """
    kind = library_class(model, "sklearn")
    if is_library_pipeline(model):
        return read_structure(model.steps[-1][1], sample, steps + active_steps(model.steps[:-1]))
    if kind == "FrozenEstimator":
        return read_structure(model.estimator, sample, steps)
    if kind and hasattr(model, "best_estimator_"):
        return read_structure(model.best_estimator_, sample, steps)
    if kind == "CalibratedClassifierCV":
        return _calibrated(model, sample, steps)
    if kind in THRESHOLDED:
        return _thresholded(model, sample, steps)
    readers = (_classifier, lightgbm.read, xgboost.read, catboost.read)
    plain = structure.read_member(readers, model, sample, steps)
    scorer = plain.members[0].scorer
    if (link := scorer.probabilities) and hasattr(model, "predict_proba"):
        rows, actual = apply(steps, sample), partial(call_user_model, model.predict_proba)
        # Votes are read from `predict_proba`, so there is nothing to compare.
        if scorer.votes or np.allclose(link(scorer.scores(rows)), actual(rows), rtol=0, atol=1e-6):
            return plain
    return replace(plain, probability_links=())


def _method(model: Any, inside: Structure, name: str) -> structure.Link:
    """Return the model's method of this name, as a function of the scores in its structure."""
    if name == "predict_proba" and inside.probability_links:
        return inside.probability_links[0]
    if name == "decision_function" and not inside.members[0].scorer.votes:
        return lambda scores: scores[0]
    raise Unreadable(f"the {name} of {type(model).__name__} is not understood")


class _FromScores(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Stands in for `model` inside a calibrator, and takes the model's scores in place of rows."""

    def __init__(self, model: Any, inside: Structure, dtype: Any) -> None:
        self.model, self.inside, self.dtype, self.classes_ = model, inside, dtype, model.classes_

    @available_if(lambda self: hasattr(self.model, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, scores: Floats) -> Floats:
        values = _method(self.model, self.inside, "predict_proba")([scores])
        return values.astype(self.dtype, copy=False)

    @available_if(lambda self: hasattr(self.model, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, scores: Floats) -> Floats:
        values = _method(self.model, self.inside, "decision_function")([scores])
        return values[:, 0] if values.shape[1] == 1 else values


def _calibrated(model: Any, sample: Any, steps: tuple[Any, ...]) -> Structure:
    """Read a `CalibratedClassifierCV` as one member per fold, whose probabilities are averaged.

    Versions differ in which method they calibrate, and on what scale. So each fold's real
    `predict_proba` does the work, around a stand-in for its estimator.
    """
    rows, folds, members = apply(steps, sample), [], []
    for fold in map(copy, model.calibrated_classifiers_):
        inner = fold.estimator
        inside = read_structure(inner, sample, steps)
        if list(inner.classes_) != list(model.classes_) or not inside.plain:
            raise Unreadable("a calibrated model lacks a class, or is itself a wrapper")
        # Probabilities are clipped to their precision before they become log-odds.
        has_probabilities = bool(inside.probability_links)
        dtype = call_user_model(inner.predict_proba, rows).dtype if has_probabilities else float
        fold.estimator = _FromScores(inner, inside, dtype)
        folds.append(fold)
        members.append(member := inside.members[0])
        # A method that is not understood shows now, and not in the middle of the analysis.
        fold.predict_proba(member.scorer.scores(apply(member.steps, sample)))
    if len({type(member.scorer) for member in members}) > 1:
        raise Unreadable("the calibrated models are of different kinds")

    def probabilities(scores: Sequence[Floats]) -> Floats:
        each = [call_user_model(fold.predict_proba, scores[i]) for i, fold in enumerate(folds)]
        return np.mean(each, axis=0)

    return Structure(tuple(members), probabilities, probability_links=(probabilities,))


def _thresholded(model: Any, sample: Any, steps: tuple[Any, ...]) -> Structure:
    """Read a wrapper that predicts its positive class once one method reaches a threshold."""
    inner, name = getattr(model, "estimator_", model.estimator), model.response_method
    inside = read_structure(inner, sample, steps)
    if name == "auto":
        name = "predict_proba" if hasattr(inner, "predict_proba") else "decision_function"
    method, is_probability = _method(inner, inside, name), name == "predict_proba"
    if type(model).__name__ == "FixedThresholdClassifier":
        threshold, label = model.threshold, model.pos_label
    else:
        threshold, label = model.best_threshold_, model._curve_scorer._get_pos_label()
    if threshold == "auto":
        threshold = 0.5 if is_probability else 0.0
    positive = 1 if label is None else list(inner.classes_).index(label)

    link = method if is_probability else lambda scores: margins_by_class(method(scores))
    rule = structure.Threshold(float(threshold), positive)
    return replace(inside, link=partial(rule.merits, link))


def _classifier(model: Any, sample: Any) -> structure.ScoreFunction | None:
    """Read one of scikit-learn's classifiers that is not a wrapper."""
    kind = library_class(model, "sklearn")
    if kind in (*_TREES, "RandomForestClassifier", "ExtraTreesClassifier"):
        return _voting(model, [model] if kind in _TREES else model.estimators_)
    if kind == "BaggingClassifier" and library_class(model.estimators_[0], "sklearn") in _TREES:
        return _voting(model, model.estimators_, model.estimators_features_)
    if kind == "GradientBoostingClassifier":
        return _boosting(model)
    if kind == "HistGradientBoostingClassifier":
        return _histogram_boosting(model)
    if kind == "MLPClassifier":
        return _network(model, sample)
    # With more classes, SVC lets pairs of them vote, which no single score per class describes.
    two_class_svc = kind == "SVC" and model.kernel == "linear" and len(model.classes_) == 2
    if kind not in (*_LOGISTIC, *_OTHER_LINEAR) and not two_class_svc:
        return None
    weights = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    return structure.LinearHead(
        weights=np.atleast_2d(weights).astype(float),
        scores=partial(structure.output_of, model.decision_function),
        probabilities=structure.logistic if kind in _LOGISTIC else _sgd_link(model),
    )


def _sgd_link(model: Any) -> Callable[[Floats], Floats] | None:
    """Borrow an `SGDClassifier`'s `predict_proba`, which reads only its loss and its scores."""
    if type(model).__name__ != "SGDClassifier" or not hasattr(model, "predict_proba"):
        return None
    stand_in = copy(model)
    stand_in.decision_function = lambda s: np.array(s[:, 0] if s.shape[1] == 1 else s)
    return partial(call_user_model, stand_in.predict_proba)


def _network(model: Any, sample: Any) -> structure.Network:
    if (leak := {"relu": 0.0, "identity": 1.0}.get(model.activation)) is None:
        raise Unreadable(f"the network's activation, {model.activation}, is not piecewise linear")
    leaks = [leak] * (len(model.coefs_) - 1) + [1.0]
    layers = [
        structure.Layer(weights.astype(float), bias.astype(float), np.full(len(bias), slope))
        for weights, bias, slope in zip(model.coefs_, model.intercepts_, leaks, strict=True)
    ]
    dtypes = [model.coefs_[0].dtype, *getattr(sample, "dtypes", [getattr(sample, "dtype", None)])]
    single = any(dtype == np.float32 for dtype in dtypes)
    return structure.Network.of(layers, "float32" if single else "float64", model.classes_)


def _tree(fitted: Any, values: Array, features: Array | None = None) -> Nodes:
    """Convert a `tree_`. `features` maps its feature numbers to the ensemble's, if they differ."""
    left, right = fitted.children_left, fitted.children_right
    feature = fitted.feature if features is None else features[np.maximum(fitted.feature, 0)]
    feature, sets = np.where(left >= 0, feature, -1), _left_categories(fitted)
    return Nodes(feature, fitted.threshold, left, right, fitted.missing_go_to_left, values, sets)


def _left_categories(fitted: Any) -> dict[int, Ints]:
    """Return the codes that go left, by node. Trees split on categories since version 1.10."""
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
    """Encode the categorical columns as a tree or a forest does before it predicts."""
    encodes = _has_categories(model)
    return call_user_model(model._preprocess_X, rows, reset=False) if encodes else rows


def _single_precision(prepared: Any, features: Ints) -> Floats:
    return as_single(dense(prepared, features))


def _voting(model: Any, members: list[Any], features: Sequence[Any] = ()) -> structure.TreeEnsemble:
    """Read trees whose class shares are averaged. A score is the sum of a class's shares.

    For bagging, `features` has the inputs that each tree was given.
    """
    classes, count = len(model.classes_), len(members)
    scored = slice(1, None) if classes == 2 else slice(None)
    # Bagged trees each encode their categories separately, so each gets a block of features.
    in_blocks, numbers = features and any(map(_has_categories, members)), features
    if in_blocks:
        numbers = list(np.arange(count * len(features[0])).reshape(count, -1))
    trees = []
    for position, member in enumerate(members):
        shares = np.zeros((member.tree_.node_count, classes))
        # A bagged tree may have seen only some of the classes.
        seen = member.classes_.astype(int) if features else slice(None)
        shares[:, seen] = member.tree_.value[:, 0]
        trees.append(_tree(member.tree_, shares[:, scored], numbers[position] if numbers else None))

    def encode(prepared: Any, chosen: Ints) -> Floats:
        if in_blocks:
            cells, pairs = np.asarray(prepared), zip(members, features, strict=True)
            prepared = np.hstack([_with_codes(tree, cells[:, inputs]) for tree, inputs in pairs])
        return _single_precision(_with_codes(model, prepared), chosen)

    def probabilities(scores: Floats) -> Floats:
        return np.hstack([count - scores, scores] if classes == 2 else [scores]) / count

    return structure.TreeEnsemble(
        nodes=join(trees),
        encode=encode,
        scores=lambda rows: call_user_model(model.predict_proba, rows)[:, scored] * count,
        probabilities=probabilities,
        threshold=count / 2,
        votes=True,
    )


def _boosting(model: Any) -> structure.TreeEnsemble:
    """Read a `GradientBoostingClassifier` that starts from a constant."""
    is_prior = library_class(model.init_, "sklearn") == "DummyClassifier"
    if model.init_ != "zero" and not (is_prior and model.init_.strategy == "prior"):
        raise Unreadable("the boosting starts from a model of its own, which varies within a cell")
    trees = []
    for (_, output), member in np.ndenumerate(model.estimators_):
        values = model.learning_rate * member.tree_.value[:, 0, 0]
        trees.append(_tree(member.tree_, one_output(values, output, model.estimators_.shape[1])))
    scale = 2.0 if model.loss == "exponential" else 1.0
    return boosted(join(trees), _single_precision, model.decision_function, scale)


def _histogram_boosting(model: Any) -> structure.TreeEnsemble:
    """Read a `HistGradientBoostingClassifier`, which compares in double precision."""
    trees = []
    for stage in model._predictors:
        for output, predictor in enumerate(stage):
            nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
            is_split = nodes["is_leaf"] == 0
            on_categories = np.flatnonzero(is_split & (nodes["is_categorical"] == 1))
            sets = {int(i): bits_set(bitsets[nodes["bitset_idx"][i]]) for i in on_categories}
            feature = np.where(is_split, nodes["feature_idx"], -1)
            splits = nodes["num_threshold"], nodes["left"], nodes["right"]
            values = one_output(nodes["value"], output, len(stage))
            trees.append(Nodes(feature, *splits, nodes["missing_go_to_left"], values, sets))

    # With categories, the model encodes them and moves them to the front.
    steps = [] if model._preprocessor is None else [model._preprocessor]

    def encode(prepared: Any, features: Ints) -> Floats:
        return dense(apply(steps, prepared), features)

    return boosted(join(trees), encode, model.decision_function)
