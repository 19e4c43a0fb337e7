"""Seeded networks whose boundaries wind through the domain, and brute force for two columns."""

import warnings
from itertools import pairwise

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import LabelBinarizer, OneHotEncoder, StandardScaler

from tests.inference.brute_force import CANDIDATES, GRIDS, below, grid_weights, unit

NUMBERS = ["other", "age", "flag", "debt", "visits"]


def with_weights(weights, biases, names=None):
    model = MLPClassifier([len(bias) for bias in biases[:-1]])
    model.coefs_, model.intercepts_ = ([np.array(a, float) for a in x] for x in (weights, biases))
    inputs, outputs = len(weights[0]), len(biases[-1])
    model.n_layers_, model.n_outputs_, model.n_features_in_ = len(weights) + 1, outputs, inputs
    model.out_activation_ = "logistic" if outputs == 1 else "softmax"
    model.classes_ = np.arange(max(2, outputs))
    model._label_binarizer = LabelBinarizer().fit(model.classes_)
    if names is not None:
        model.feature_names_in_ = np.array(list(names), dtype=object)
    return model


def pipeline(train, y, seed, hidden=(12, 10), *, steps=(), activation="relu"):
    """Hardly trained, so that its classes alternate along a column."""
    parts = [(make_pipeline(SimpleImputer(add_indicator=True), *steps, StandardScaler()), NUMBERS)]
    parts += [(OneHotEncoder(handle_unknown="ignore"), ["colour"])] * ("colour" in train)
    network = MLPClassifier(hidden, activation, max_iter=1, random_state=seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = make_pipeline(make_column_transformer(*parts, sparse_threshold=0), network)
        model.fit(train, y)
    features = model[0].transform(train)
    for weights in network.coefs_:
        weights *= 2
    for weights, bias in zip(network.coefs_, network.intercepts_, strict=True):
        bias -= np.median(features @ weights + bias, axis=0)
        features = features @ weights + bias
        features = np.maximum(features, 0) if activation == "relu" else features
    return model


def random_network(seed, sizes, names):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=shape) / shape[0] ** 0.5 for shape in pairwise(sizes)]
    features, biases = rng.random((500, sizes[0])), []
    for matrix in weights:
        biases.append(-np.median(features @ matrix, axis=0))
        features = np.maximum(features @ matrix + biases[-1], 0)
    return with_weights(weights, biases, names)


def on_a_lattice(case, cells):
    """Bounds on the chance of the clean class, by row and candidate, from `predict` alone.

    For two continuous columns. A cell counts if its corners agree, and is open otherwise.
    """
    bounds = np.zeros((2, len(case.rows), len(CANDIDATES)))
    for row in case.rows.index:
        true = {name: unit(d, case.rows[name][row]) for name, d in case.private.items()}
        edges = {n: np.unique(np.r_[np.linspace(0, 1, cells), _around(t)]) for n, t in true.items()}
        grids = {name: np.linspace(0, 1, d.levels) for name, d in case.private.items()}
        blocks = [
            (row, {n: case.private[n].low + x * case.private[n].span for n, x in points.items()})
            for points in (edges, grids)
        ]
        kept, on_grid = (labels == case.clean[row] for labels in case.on_product(blocks))
        kept = np.pad(kept, 1, "edge")  # The ends of a range are cells of their own.
        corners = np.array([kept[1:, 1:], kept[1:, :-1], kept[:-1, 1:], kept[:-1, :-1]])
        sure, possible = corners.all(axis=0) * 1.0, corners.any(axis=0) * 1.0
        for position, candidate in enumerate(CANDIDATES):
            if candidate[0] in GRIDS:
                first, second = (grid_weights(*candidate, true[n], len(grids[n])) for n in true)
                bounds[:, row, position] = first @ on_grid @ second
                continue
            first, second = (
                np.diff(below(*candidate, true[n], edges[n]), prepend=0, append=1) for n in true
            )
            bounds[:, row, position] = first @ sure @ second, first @ possible @ second
    return bounds


def _around(t):
    offsets = np.geomspace(1e-9, 0.02, 20)
    return np.clip(t + np.r_[offsets, -offsets], 0, 1)


def assert_safe_regions(case, draws=400):
    """No corner or inner point of a box or a ball changes the prediction."""
    rng, regions = np.random.default_rng(0), case.auditor.regions()
    assert regions.proved.all()
    assert (regions.radius > 0).any()
    live = np.repeat(np.flatnonzero(~regions["empty"]), draws)
    rows, regions = case.rows.iloc[live], regions.iloc[live]
    box, ball = rows.copy(), rows.copy()
    for name, domain in case.private.items():
        if not hasattr(domain, "low"):
            chosen = [
                rng.choice(allowed) if allowed else None for allowed in regions[f"{name}_values"]
            ]
            box[name] = rows[name].where(rows[name].isna(), chosen).astype(rows[name].dtype)
            continue
        share = rng.uniform(-1, 2, len(live)).clip(0, 1)
        true, reach = rows[name].clip(domain.low, domain.high), regions.radius * domain.span
        around = (true - reach).clip(lower=domain.low), (true + reach).clip(upper=domain.high)
        sides = regions[f"{name}_lower"], regions[f"{name}_upper"]
        for frame, (low, high) in ((box, sides), (ball, around)):
            if domain.integer:
                low, high = (
                    np.minimum(np.ceil(low), true.round()),
                    np.maximum(high // 1, true.round()),
                )
            values = (low + share * (high - low)).clip(low, high)
            frame[name] = values.round() if domain.integer else values
    for frame in (box, ball):
        assert np.array_equal(case.predict(frame), case.clean[live])
