"""ONNX trees and linear classifiers against brute force on onnxruntime's own answers."""

import numpy as np
import onnx
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile
from tests.inference.brute_force import CANDIDATES, Case
from tests.inference.lattice import half_steps, private, tables

ORDERED = ["LEQ", "LT", "GTE", "GT"]
MODES = [*ORDERED, "EQ", "NEQ", "MEMBER"]
# By position in the table: the cuts of `other`, `age` and `debt`, and the codes of `visits`.
CUTS = {0: [-0.5, 0.3], 1: range(22, 80, 4), 3: [-1, -0.5, 0, 1], 4: range(5)}


def case_of(graph, test, names, folder):
    onnx.save(graph, folder / "model")
    file = ModelFile(folder / "model", False)
    adapter = open_model(file)[0]
    adapter.classes(test.drop(columns="y"))
    return Case(file, test, private(*names), lambda rows: adapter.predict(rows, "rows"))


def check_trees(case):
    case.assert_exact("trees", case.by_cells(half_steps))
    case.assert_regions(half_steps, steps=2)


def piped(model, train, y, *steps):
    numbers = make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), *steps)
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["colour", "flag"]), (numbers, ["age", "other", "debt"])
    )
    train = train.astype(dict.fromkeys(["age", "other", "debt"], "float32")).drop(columns="visits")
    return to_onnx(make_pipeline(columns, model).fit(train, y), train[:1])


def mixed_tables(seed, classes):
    train, y, test = tables(seed, classes, gaps=True, colour=object)
    train, test = (t.fillna({"colour": "red"}) for t in (train, test))
    return train, y, test.drop(columns="visits")


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["RandomForestClassifier", "GradientBoostingClassifier"])
def test_converted_trees_behind_scalers_and_encoders(kind, classes, tmp_path):
    train, y, test = mixed_tables(classes, classes)
    model = getattr(ensemble, kind)(n_estimators=6, max_depth=5, random_state=0)
    case = case_of(piped(model, train, y), test, ["age", "colour"], tmp_path)
    case.assert_exact("trees", case.by_scanning())
    case.assert_regions()


@pytest.mark.parametrize("classes", [2, 3])
def test_trees_that_catboost_exports(classes, tmp_path):
    train, y, test = tables(4, classes, gaps=True)
    model = CatBoostClassifier(8, 0.4, 3, verbose=0, thread_count=1, allow_writing_files=False)
    model.fit(train, y).save_model(tmp_path / "exported", format="onnx")
    check_trees(case_of(onnx.load(tmp_path / "exported"), test, ["age", "debt"], tmp_path))


def random_branches(rng, trees, modes):
    """Full trees of seven branches, as (feature, mode, value, missing, true, false) by number."""
    for _ in range(trees):
        for at in range(7):
            feature = int(rng.choice(list(CUTS)))
            mode = str(rng.choice(modes[4:] if feature == 4 else ORDERED))
            value, missing = float(rng.choice(CUTS[feature])), int(rng.integers(2))
            yield feature, mode, value, missing, 2 * at + 1, 2 * at + 2


def by_id(rng, prefix, targets, low):
    """The attributes of the older operators, for six trees."""
    branches, lines = list(random_branches(rng, 6, MODES[:-1])), []
    # A set of categories, as a chain with one true child.
    branches[0], branches[2] = (4, "EQ", 1.0, 0, 1, 2), (4, "EQ", 3.0, 0, 1, 6)
    for tree in range(6):
        nodes = branches[7 * tree : 7 * tree + 7]
        lines += [(tree, at, f, f"BRANCH_{m}", *rest) for at, (f, m, *rest) in enumerate(nodes)]
        lines += [(tree, at, 0, "LEAF", 0.0, 0, 0, 0) for at in range(7, 15)]
    lines = [line for line in lines if line[:2] not in ((0, 5), (0, 11), (0, 12))]
    names = "treeids nodeids featureids modes values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in f"{names} truenodeids falsenodeids".split()]
    weights = [
        (*line[:2], target, rng.uniform(low, 1 / 6))
        for line in lines
        if line[3] == "LEAF"
        for target in targets
    ]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*lines, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, columns, strict=True))


def model_of(nodes, output, kind=TensorProto.FLOAT, version=3):
    graph = helper.make_graph(
        nodes,
        "trees",
        [helper.make_tensor_value_info("x", kind, [None, 5])],
        [onnx.ValueInfoProto(name=output)],
    )
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, ir_version=10, opset_imports=sets)


def ml_node(kind, outputs, **settings):
    return helper.make_node(kind, ["x"], outputs, domain="ai.onnx.ml", **settings)


@pytest.mark.parametrize(
    ("labels", "targets", "low", "settings", "output"),
    [
        ([0, 1], [0], 0, {}, "label"),
        ([1, 0], [1], 0, {}, "label"),
        ([0, 1], [0], 0, {}, "scores"),
        ([0, 1], [0], -1 / 6, {"base_values": [0.05], "post_transform": "LOGISTIC"}, "label"),
        ([0, 1], [0], -1 / 6, {"base_values": [0.05], "post_transform": "LOGISTIC"}, "scores"),
        ([0, 1], [0, 1], -1 / 6, {}, "label"),
        ([0, 1], [0, 1], -1 / 6, {"post_transform": "SOFTMAX"}, "scores"),
        ([2, 0, 1], [0, 1, 2], -1 / 6, {"base_values": [0.1, 0.0, -0.1]}, "label"),
    ],
)
def test_node_modes_and_the_conventions_of_two_classes(
    labels, targets, low, settings, output, tmp_path
):
    spec = by_id(np.random.default_rng(len(targets)), "class", targets, low) | settings
    node = ml_node("TreeEnsembleClassifier", ["label", "scores"], classlabels_int64s=labels, **spec)
    test = tables(1, len(labels), gaps=True)[2]
    test["visits"] = test.visits.where(test.index != 5)
    check_trees(case_of(model_of([node], output), test, ["age", "debt"], tmp_path))


def test_a_regressor_as_a_score_in_double_precision(tmp_path):
    spec = by_id(np.random.default_rng(3), "target", [0], -1 / 6)
    spec |= {"n_targets": 1, "aggregate_function": "AVERAGE", "base_values": [0.01]}
    nodes = [
        ml_node("TreeEnsembleRegressor", ["z"], **spec),
        helper.make_node("Sigmoid", ["z"], ["p"]),
    ]
    graph, test = model_of(nodes, "p", TensorProto.DOUBLE), tables(2, gaps=True)[2]
    check_trees(case_of(graph, test, ["age", "debt"], tmp_path))
    (found,) = case_of(graph, test, ["visits", "age"], tmp_path).audit(["laplace"], [1]).inference
    assert found.method == "sampling"
    assert "visits as categories" in found.method_note


def test_the_newer_operator(tmp_path):
    rng = np.random.default_rng(5)
    feature, mode, value, missing, *children = zip(*random_branches(rng, 9, MODES), strict=True)
    spec, tree = {}, np.arange(63) // 7
    for side, at in zip(("true", "false"), np.array(children), strict=True):
        spec[f"nodes_{side}leafs"] = (at >= 7).astype(int).tolist()
        spec[f"nodes_{side}nodeids"] = np.where(at >= 7, 8 * tree + at - 7, 7 * tree + at).tolist()
    members = [x for m, v in zip(mode, value, strict=True) if m == "MEMBER" for x in (v, 5, np.nan)]
    tensors = {
        "nodes_modes": np.array([MODES.index(m) for m in mode], np.uint8),
        "nodes_splits": np.float32(value),
        "membership_values": np.float32(members),
        "leaf_weights": np.float32(rng.normal(size=72)),
    }
    node = ml_node(
        "TreeEnsemble",
        ["scores"],
        n_targets=3,
        tree_roots=range(0, 63, 7),
        nodes_featureids=feature,
        nodes_missing_value_tracks_true=missing,
        leaf_targetids=(np.arange(72) // 8 % 3).tolist(),
        **spec,
        **{name: numpy_helper.from_array(values) for name, values in tensors.items()},
    )
    graph, test = model_of([node], "scores", version=5), tables(3, 3, gaps=True)[2]
    check_trees(case_of(graph, test, ["age", "debt"], tmp_path))


def assert_close(case, chances):
    """Single precision blurs a boundary by about a millionth of a range."""
    for key in (("laplace", 1.0), ("piecewise", 6.0), ("rr", 1.0)):
        (found,) = case.audit([key[0]], [key[1]]).inference
        assert (found.method, found.method_note) == ("linear", None)
        truth = chances[0][:, CANDIDATES.index(key)]
        np.testing.assert_allclose(case.auditor.utility(*key).value, truth, rtol=0, atol=2e-5)
    regions = case.auditor.regions()
    assert regions.proved.all()
    for row, region in regions[~regions["empty"]].iterrows():
        points = {}
        for name in case.private:
            if pd.isna(cell := case.rows[name][row]) or name == "colour":
                points[name] = np.array([cell] if pd.isna(cell) else region[f"{name}_values"])
            else:
                low, high = region[f"{name}_lower"], region[f"{name}_upper"]
                inward = (high - low) * np.r_[0, np.geomspace(1e-9, 0.5, 30)]
                points[name] = np.r_[low + inward, high - inward]
        assert (case.on_product([(row, points)])[0] == case.clean[row]).all()


@pytest.mark.parametrize(
    ("kind", "classes", "steps"),
    [
        ("LogisticRegression", 3, [PCA()]),
        ("RidgeClassifier", 2, [preprocessing.MinMaxScaler(clip=True)]),
        ("SGDClassifier", 2, [preprocessing.RobustScaler()]),
    ],
)
def test_linear_classifiers_on_one_column(kind, classes, steps, tmp_path):
    train, y, test = mixed_tables(6, classes)
    graph = piped(getattr(linear_model, kind)(random_state=0), train, y, *steps)
    case = case_of(graph, test, ["age", "colour"], tmp_path)
    assert_close(case, case.by_scanning())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_linear_classifier_on_two_columns(dtype, tmp_path):
    train, y, test = tables(7, rows=4)
    model = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    cells = train.to_numpy(dtype)
    graph = to_onnx(model.fit(cells, y), cells[:1], options={"zipmap": False})
    case = case_of(graph, test, ["age", "debt"], tmp_path)
    assert_close(case, case.by_slices())


def test_a_step_that_is_not_understood_matters_only_on_a_private_column(tmp_path):
    train, y, test = tables(8)
    train = train.astype("float32")
    steps = (preprocessing.PolynomialFeatures(), ["debt", "other"]), ("passthrough", ["age"])
    model = make_pipeline(make_column_transformer(*steps), linear_model.LogisticRegression())
    graph = to_onnx(model.fit(train, y), train[:1])
    for name, method in (("age", "linear"), ("debt", "sampling")):
        (found,) = case_of(graph, test, [name], tmp_path).audit(["laplace"], [1]).inference
        assert found.method == method, found.method_note
    assert "on debt is not understood" in found.method_note
