"""Small audits through the command line, with every extra but torch. `make lowest` runs them."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np
import onnx
import pandas as pd
import skops.io
from catboost import CatBoostClassifier
from distributed import LocalCluster
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import ldpaudit

NUMBERS = ["age", "hours"]
CONFIG = """
[model]
path = "{model}"
[data]
test = "{test}"
{train}
label = "y"
groups = ["sex"]
{features}
[private.age]
range = [18, 80]
[inference]
mechanisms = ["laplace", "rr"]
epsilons = [1, 4]
[gate]
max_disparity = 1
min_accuracy_ratio = 0.1
max_recall_loss = false
epsilon = 4
"""


def people(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age, hours = rng.uniform(18, 80, 400).round(1), rng.integers(0, 60, 400)
    sex = rng.choice(["F", "M"], 400)
    score = (age - 49) / 15 + (hours - 30) / 20 + (sex == "F") + rng.normal(size=400)
    return pd.DataFrame({"age": age, "hours": hours, "sex": sex, "y": (score > 0.5).astype(int)})


def save_onnx(model: LogisticRegression, path: Path) -> None:
    make = onnx.helper
    arrays = {"weights": model.coef_.T, "intercept": model.intercept_}
    graph = make.make_graph(
        [make.make_node("Gemm", ["rows", *arrays], ["logit"])],
        "logistic",
        [make.make_tensor_value_info("rows", onnx.TensorProto.DOUBLE, [None, len(NUMBERS)])],
        [make.make_tensor_value_info("logit", onnx.TensorProto.DOUBLE, [None, 1])],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), path)


def models(train: pd.DataFrame, test: pd.DataFrame, folder: Path) -> Iterator[tuple[str, float]]:
    """The name of each saved model, and the accuracy that its own library gives it."""
    columns = make_column_transformer((OneHotEncoder(), ["sex"]), (StandardScaler(), NUMBERS))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(train.drop(columns="y"), train.y)
    joblib.dump(pipeline, folder / "pipeline.joblib")
    yield "pipeline.joblib", pipeline.score(test.drop(columns="y"), test.y)

    forest = RandomForestClassifier(5, max_depth=3, random_state=0).fit(train[NUMBERS], train.y)
    skops.io.dump(forest, folder / "forest.skops")
    yield "forest.skops", forest.score(test[NUMBERS], test.y)

    light = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(train[NUMBERS], train.y)
    light.booster_.save_model(folder / "lightgbm.txt")
    yield "lightgbm.txt", light.score(test[NUMBERS], test.y)

    boosted = XGBClassifier(n_estimators=5, n_jobs=1).fit(train[NUMBERS], train.y)
    joblib.dump(boosted, folder / "xgboost.joblib")
    yield "xgboost.joblib", boosted.score(test[NUMBERS], test.y)

    (folder / "mlflow").mkdir()
    boosted.save_model(folder / "mlflow/model.ubj")
    (folder / "mlflow/MLmodel").write_text("flavors:\n  xgboost:\n    data: model.ubj\n")
    yield "mlflow", boosted.score(test[NUMBERS], test.y)

    cats = CatBoostClassifier(5, one_hot_max_size=1, verbose=0, allow_writing_files=False)
    cats.fit(train.drop(columns="y"), train.y, cat_features=["sex"])
    cats.save_model(folder / "catboost.cbm")
    yield "catboost.cbm", cats.score(test.drop(columns="y"), test.y)

    logistic = LogisticRegression().fit(train[NUMBERS], train.y)
    save_onnx(logistic, folder / "logistic.onnx")
    yield "logistic.onnx", logistic.score(test[NUMBERS], test.y)


def command(*words: object, code: int = 0) -> None:
    line = [sys.executable, "-m", "ldpaudit", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode != code:
        sys.exit(f"{' '.join(line)} gave {done.returncode}:\n{done.stdout}{done.stderr}")


def audit(folder: Path, model: str, test: str, accuracy: float, *flags: object) -> None:
    retrained, is_onnx = (
        model.endswith((".joblib", ".skops", ".txt", ".cbm")),
        model.endswith(".onnx"),
    )
    config = CONFIG.format(
        model=model,
        test=test,
        train='train = "train.csv"' * retrained,
        features=f"features = {json.dumps(NUMBERS)}" * is_onnx,
    )
    (folder / "audit.toml").write_text(config + "[training]\nepsilons = 4\nruns = 2\n" * retrained)
    command("run", folder / "audit.toml", "--trust-model", "--format", "json", *flags)
    result = json.loads((folder / "reports/result.json").read_text("utf-8"))
    first = result["inference"][0]
    assert abs(first["accuracy"]["clean"] - accuracy) < 1e-9, (model, first["accuracy"], accuracy)
    assert first["method"] in ("trees", "linear"), (model, first["method_note"])
    assert bool(result["training"]) == retrained, model
    print(f"ok: {model} on {test}", flush=True)


def design_and_monitor(model: Path, test: pd.DataFrame, folder: Path) -> None:
    private = {"age": ldpaudit.Numeric(18, 80)}
    auditor = ldpaudit.Auditor(joblib.load(model), test, label="y", groups=["sex"], private=private)
    plan = auditor.design(epsilon=3)
    result = auditor.run(ldpaudit.Inference(plan=plan))
    command("export", plan.save(folder), "--out", folder / "client")
    # Enough rows to be read in pieces, from a client that always sends the same response.
    collected = pd.DataFrame({"response_0": 0, "sex": ["F", "M"] * 600_000})
    collected.to_csv(folder / "collected.csv", index=False)
    collected.to_parquet(folder / "collected", partition_cols=["sex"])
    for name in ("collected.csv", "collected"):
        assert ldpaudit.monitor(result, folder / name).verdict == "fail", name
    assert len(plan.estimate(plan.respond(test, seed=0)))
    print("ok: design, export, monitor and estimate")


def main(folder: Path) -> None:
    train, test = people(0), people(1)
    train.to_csv(folder / "train.csv", index=False)
    tables = ["test.csv", "test.xlsx", "test.parquet", "parts"]
    test.to_csv(folder / tables[0], index=False)
    test.to_excel(folder / tables[1], index=False)
    test.to_parquet(folder / tables[2])
    test.to_parquet(folder / tables[3], partition_cols=["sex"])
    accuracies = dict(models(train, test, folder))
    for position, (model, accuracy) in enumerate(accuracies.items()):
        audit(folder, model, tables[position % len(tables)], accuracy)

    model = "pipeline.joblib"
    audit(folder, model, tables[1], accuracies[model], "--jobs", 2)
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        audit(folder, model, tables[2], accuracies[model], "--scheduler", cluster.scheduler_address)

    result, pages = folder / "reports/result.json", folder / "pages"
    command("report", result, "--out", pages, "--format", "html,pdf,junit,markdown")
    assert "<svg" in (pages / "report.html").read_text("utf-8")
    assert (pages / "report.pdf").read_bytes().startswith(b"%PDF")
    command("gate", result, "--min-utility", 0.99, code=1)
    files = folder / model, folder / tables[0]
    command("init", *files, "--label", "y", "--trust-model", "--out", folder / "proposed.toml")
    command("run", "--help")
    command("run", "--no-such-flag", code=2)
    command("run", code=2)
    print("ok: report, gate, init and help")
    design_and_monitor(folder / model, test, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
