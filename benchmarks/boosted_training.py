"""70 LightGBM runs on Adult, against a loop that fits each from scratch with the general loss.

ldpaudit's time is that of one audit with its intervals, without attaching. About two thirds of it
is LightGBM's own boosting.
"""

import time
from collections.abc import Iterator
from functools import partial
from importlib.resources import as_file, files
from itertools import product
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.base import clone

import ldpaudit
from benchmarks.figure import Figure
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.training.forward import class_logits, forward_loss, prior_scores

_TRAINING_ROWS, _EPSILONS, _RUNS = 32_561, [1, 2], 10
_SETTINGS = {"n_estimators": 60, "learning_rate": 0.15, "verbose": -1, "n_jobs": 1}
_SETTINGS |= {"force_col_wise": True, "deterministic": True}
_AGES = np.linspace(17, 90, 10).round().astype(int)


def _adult() -> tuple[pd.DataFrame, pd.DataFrame]:
    with as_file(files("ldpaudit.demo") / "adult.csv.gz") as path:
        table = pd.read_csv(path).drop(columns=["fnlwgt", "education"])
    text = table.drop(columns="income").select_dtypes(exclude="number")
    table = table.astype(dict.fromkeys(text, "category"))
    return table[:_TRAINING_ROWS], table[_TRAINING_ROWS:]


def _objective(noise: RandomizedResponse, scores: np.ndarray, data: Any) -> tuple[Any, Any]:
    _, gradient, curvature = forward_loss(class_logits(scores), data.get_label().astype(int), noise)
    return gradient[:, 1], curvature[:, 1]


def _plain_run(
    model: Any, x: pd.DataFrame, y: Any, test: pd.DataFrame, setting: str, epsilon: float, seed: int
) -> Any:
    rng, noise = np.random.default_rng(seed), RandomizedResponse(size=2, epsilon=epsilon)
    if setting in ("features", "both"):
        levels = np.rint((x["age"].to_numpy() - 17) / 73 * 9).astype(int)
        sex = noise.sample(x["sex"].cat.codes.to_numpy(), rng)
        x = x.assign(
            age=_AGES[RandomizedResponse(size=10, epsilon=epsilon).sample(levels, rng)],
            sex=pd.Categorical.from_codes(sex, dtype=x["sex"].dtype),
        )
    if setting in ("clean", "features"):
        return clone(model).fit(x, y).predict(test)
    y = noise.sample(y, rng)
    (start,) = prior_scores(y, noise)
    forward_loss = {
        "objective": partial(_objective, noise),
        "metric": "None",
        "feature_pre_filter": False,
    }
    data = lightgbm.Dataset(x, y, init_score=np.full(len(y), start))
    return lightgbm.train(_SETTINGS | forward_loss, data).predict(test, raw_score=True) + start > 0


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    train, test = _adult()
    x, y = train.drop(columns="income"), (train["income"] == ">50K").to_numpy(int)
    model = lightgbm.LGBMClassifier(**_SETTINGS).fit(x, train["income"])
    sex = ldpaudit.Categorical(["Female", "Male"])
    private = {"age": ldpaudit.Numeric(17, 90, integer=True), "sex": sex}
    groups = ["sex", "race", ["sex", "race"]]
    auditor = ldpaudit.Auditor(
        model, test, train=train, label="income", positive=">50K", groups=groups, private=private
    )
    started = time.process_time()
    training = ldpaudit.Training(epsilons=_EPSILONS, runs=_RUNS)
    auditor.run(ldpaudit.Inference(enabled=False), training, jobs=1)
    seconds = time.process_time() - started

    distinct, plain_runs = test[x.columns].drop_duplicates(), 2 if quick else _RUNS
    started = time.process_time()
    for setting, epsilon in [("clean", 1), *product(["labels", "features", "both"], _EPSILONS)]:
        for seed in range(plain_runs):
            _plain_run(model, x, y, distinct, setting, epsilon, seed)
    baseline = (time.process_time() - started) * _RUNS / plain_runs
    detail = f"{seconds:.1f} s against {baseline:.1f} s"
    yield Figure("Adult LightGBM, 70 runs: training speed", baseline / seconds, 1.7, detail)
