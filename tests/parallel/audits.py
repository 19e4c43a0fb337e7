"""A small audit with several chunks and many training runs."""

import numpy as np
import pandas as pd
from distributed import LocalCluster
from lightgbm import LGBMClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, Training

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.random(1200), "z": rng.normal(size=1200).round(1)})
TABLE["c"] = rng.integers(2, size=1200)
TABLE["g"] = np.where(np.arange(1200) < 1100, rng.choice(["a", "b"], 1200), "late")
TABLE["y"] = (3 * TABLE.x + TABLE.z + TABLE.c + rng.logistic(size=1200) > 2).astype(int)
MODEL = LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1).fit(TABLE[["x", "z", "c"]], TABLE.y)
PRIVATE = {"x": Numeric(0, 1), "c": Categorical([0, 1])}
INFERENCE = Inference(mechanisms=["laplace", "rr"], epsilons=[1, 3])
TRAINING = Training(settings="both", epsilons=[1, 2], runs=6, serve="clean")


def auditor_of(model=MODEL, test=TABLE, **keys):
    keys = {"private": PRIVATE, "groups": ["g"], "positive": 1} | keys
    return Auditor(model, test, label="y", **keys)


def audit(model=MODEL, seed=0, **how):
    return auditor_of(model, train=TABLE, seed=seed).run(INFERENCE, TRAINING, Gate(), **how)


def local_cluster(workers, **keys):
    dashboards = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    keys |= {"threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": 50}
    return LocalCluster(n_workers=workers, **keys, **dashboards)


def comparable(result):
    found = result.to_dict()
    del found["provenance"]["time"]
    return found


def numbers(value):
    """Every number in a result, in order, but for the AUCs and Brier scores, which are sampled."""
    if isinstance(value, dict):
        value = [part for key, part in value.items() if not key.startswith(("auc", "brier"))]
    if isinstance(value, list):
        return [number for part in value for number in numbers(part)]
    return [value] if isinstance(value, float | int) else []
