"""One job and many give the same result, or the audit stops."""

import importlib
import multiprocessing
import os
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from joblib import cpu_count
from lightgbm import LGBMClassifier
from sklearn import config_context, get_config
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from ldpaudit import Inference, InputError, Numeric, Training
from ldpaudit.parallel.pool import Payload, WorkerCheck, open_pool
from tests.parallel.audits import TABLE, auditor_of, comparable, local_cluster

INFERENCE = Inference(mechanisms="laplace", epsilons=2, regions=False)
TRAINING = Training(settings="labels", epsilons=2, runs=3, correction="none")
CODE = "SHIFT = {}\ndef shifted(frame):\n    return frame.assign(x=(frame.x + SHIFT) % 1)\n"


@pytest.fixture(autouse=True)
def runs_travel_alone(monkeypatch):
    """Quick runs would else make one batch, which stays in this process."""
    monkeypatch.setattr("ldpaudit.parallel.checkpoints._SECONDS_PER_BATCH", 0)


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """A module of the user's own. cloudpickle remembers by name which modules go by value."""
    (tmp_path / "worker_steps.py").write_text(CODE.format(0))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("worker_steps")
    del sys.modules["worker_steps"]


def edit(steps):
    with open(steps.__file__, "w") as file:
        file.write(CODE.format(0.25))
    importlib.reload(steps)


def audit_with(steps, inference=INFERENCE, **how):
    model = make_pipeline(FunctionTransformer(steps.shifted), LogisticRegression())
    model.fit(TABLE[["x", "z", "c"]], TABLE.y)
    return comparable(auditor_of(model, train=TABLE).run(inference, TRAINING, **how))


def test_pandas_output_with_a_category_passed_through(chunks):
    table = TABLE.assign(c=pd.Categorical(np.where(TABLE.c, 30, 7)))
    with config_context(transform_output="pandas"):
        front = make_column_transformer((StandardScaler(), ["x", "z"]), remainder="passthrough")
        model = make_pipeline(front, LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1))
        model.fit(table[["x", "z", "c"]], table.y)
        auditor = auditor_of(model, table, train=table, private={"x": Numeric(0, 1)})
        one, two = (comparable(auditor.run(INFERENCE, TRAINING, jobs=n)) for n in (1, 2))
        before = model.predict(table[["x", "z", "c"]])
    assert two == one
    assert (model.predict(table[["x", "z", "c"]]) != before).any()  # The setting matters.


def test_a_module_that_is_edited_and_reloaded_between_audits(chunks, steps):
    before = audit_with(steps, jobs=2)
    edit(steps)
    after = audit_with(steps, jobs=2)
    assert after == audit_with(steps, jobs=1)
    assert after["inference"] != before["inference"]


@pytest.mark.parametrize("stage", ["inference", "training"])
def test_a_global_that_workers_lack_stops_the_audit(stage, request, steps):
    if stage == "inference":
        request.getfixturevalue("chunks")
    steps.SHIFT, reached = 0.25, []
    with pytest.raises(InputError, match="predictions differ from this process's"):
        audit_with(steps, jobs=2, progress=lambda *said: reached.append(said[:2]))
    assert reached[-1] == {"inference": ("Test rows", 0), "training": ("Training runs", 1)}[stage]


def test_a_cluster_with_old_code_stops_the_audit(chunks, steps, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for number in range(2):
        TABLE[number:400:2].to_parquet(folder / f"{number}.parquet")
    with local_cluster(1) as cluster:
        audit_with(steps, scheduler=cluster.scheduler_address)
        edit(steps)
        with pytest.raises(InputError, match="restart a cluster's workers"):
            audit_with(steps, scheduler=cluster.scheduler_address)
        model = make_pipeline(FunctionTransformer(steps.shifted), LogisticRegression())
        auditor = auditor_of(model.fit(TABLE[["x", "z", "c"]], TABLE.y), folder)
        with pytest.raises(InputError, match="restart a cluster's workers"):
            auditor.run(INFERENCE, scheduler=cluster.scheduler_address)


def test_work_that_does_not_repeat_is_not_blamed_on_workers():
    counter = iter(range(9))
    probe = WorkerCheck(lambda: np.array([next(counter)]))
    with pytest.warns(UserWarning, match="will vary from audit to audit") as caught:
        list(map(probe.check, np.array([[7], [8]])))
    assert len(caught) == 1


def test_a_worker_with_another_version_is_refused(monkeypatch):
    payload = Payload.of(max, None)
    monkeypatch.setattr("ldpaudit.parallel.pool.__version__", "99")
    with pytest.raises(InputError, match="A worker has ldpaudit 99"):
        payload.perform(0, b"")


def test_workers_get_the_callers_state_and_end_with_the_audit(tmp_path, monkeypatch, request):
    import torch

    def state(*_):
        return os.getpid(), (
            get_config()["transform_output"],
            np.geterr()["divide"],
            pd.get_option("mode.string_storage"),
            torch.get_default_dtype(),
            os.getcwd(),
            os.environ["MY_SETTING"],
            str(tmp_path) in sys.path,
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MY_SETTING", "on")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with (
        config_context(transform_output="pandas"),
        np.errstate(divide="raise"),
        pd.option_context("mode.string_storage", "python"),
        open_pool(2, None) as pool,
    ):
        found = [value for _, value in pool.map(state, range(6), 6, 0, None)]
        assert [seen for _, seen in found] == [state()[1]] * 6
        cores = dict(pool.map(lambda *_: cpu_count(), range(6), 6, 0, None))
        assert set(cores.values()) == {max(1, cpu_count() // 2)}
    assert not any(psutil.pid_exists(pid) for pid, _ in found)


def test_a_process_that_may_start_none_does_the_work_itself(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    with open_pool(2, None) as pool, pytest.warns(UserWarning, match="n_jobs=1"):
        found = dict(pool.map(lambda *_: os.getpid(), range(2), 2, 0, None))
    assert found == {0: os.getpid(), 1: os.getpid()}


@pytest.mark.parametrize("correction", ["none", "forward"])
@pytest.mark.parametrize("kind", ["counts", "transform_input", "categories"])
def test_metadata_routing_changes_nothing(kind, correction):
    inputs, training = (
        TABLE[["x", "z", "c"]],
        TRAINING.model_copy(update={"correction": (correction,)}),
    )
    if kind == "categories":
        model = make_pipeline(LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1))
        model.fit(inputs, TABLE.y, lgbmclassifier__categorical_feature=["c"])
    else:
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(inputs, TABLE.y)
    plain = auditor_of(model, train=TABLE).run(INFERENCE, training, jobs=1)
    if kind == "transform_input":
        model.set_params(transform_input=["X_val"])
    with config_context(enable_metadata_routing=True):
        routed = auditor_of(model, train=TABLE).run(INFERENCE, training, jobs=1)
    assert routed.training == plain.training
