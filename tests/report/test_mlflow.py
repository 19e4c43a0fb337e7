"""Flat metrics, and MLflow's default store."""

import math
import runpy
import sys
from pathlib import Path

import pytest

import ldpaudit
from tests.comparison.audits import audit, people, sweep, usual
from tests.released.test_results import VERDICTS, unpack

NAMES = ("a b", "a_b", "a/b", "..", "<=50K", "東京", "é" * 300, "é" * 301, "a.b", "a--b")


@pytest.fixture(scope="module")
def working_folder(tmp_path_factory):
    """One for all tests, since MLflow takes seconds to set up its database there."""
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture
def mlflow(working_folder, monkeypatch):
    monkeypatch.chdir(working_folder)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    return mlflow


def test_names_say_what_the_figures_are():
    metrics, candidate = usual().metrics(), usual().inference[0]
    region, at = candidate.groupings["region"], "inference/rr/eps_2"
    assert metrics[f"{at}/accuracy_private_lower"] == candidate.accuracy.private.lower
    assert metrics[f"{at}/by_region/disparity"] == region.disparity.value
    assert metrics[f"{at}/by_region/group_east/recall_private"] == region.groups[0].recall_private
    assert (metrics["passed"], metrics["checks/pass"]) == (1, len(usual().checks))
    shared = {name: value for name, value in metrics.items() if name.startswith(at)}
    assert {name: sweep().metrics()[name] for name in [*shared][:9]} == dict([*shared.items()][:9])


@pytest.mark.parametrize("name", VERDICTS)
def test_each_candidate_of_a_released_result_has_finite_floats(name, tmp_path):
    result = ldpaudit.load(unpack(name, tmp_path))
    metrics = result.metrics()
    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    totals = [n for n in metrics if n.endswith("/epsilon_total") and "/eps_" in n]
    assert len(totals) == len(result.candidates)


def test_a_real_store_takes_awkward_names_and_the_files(mlflow):
    table = people(1200, names=NAMES).rename(columns={"region": "région (%)"})
    table.loc[:2, "région (%)"] = "hamlet"
    table["Side"] = table["b"]
    result = audit(table, groups=["région (%)", "side", "Side"], min_group_size=1)
    with mlflow.start_run() as run:
        result.log_mlflow("markdown")
    stored = mlflow.get_run(run.info.run_id).data
    assert stored.metrics == result.metrics()
    assert len({name.casefold() for name in stored.metrics}) == len(stored.metrics)
    by_group = [n for n in stored.metrics if "/group_" in n and n.endswith("/accuracy_private")]
    assert len(by_group) == len(NAMES) + 2 + 2
    assert stored.tags["ldpaudit.verdict"] == result.verdict
    folder = mlflow.artifacts.download_artifacts(run_id=run.info.run_id, artifact_path="ldpaudit")
    assert ldpaudit.load(folder).checks == result.checks
    assert Path(folder, "summary.md").is_file()


def test_without_mlflow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ldpaudit.AuditError, match=r"ldpaudit\[mlflow\]"):
        usual().log_mlflow()


def test_the_example_logs_its_choice_and_catches_a_worse_model(mlflow, capsys):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "model_selection.py"))
    assert mlflow.last_active_run().data.tags["ldpaudit.verdict"] == "pass"
    assert names["comparison"].regressions[0].group == "country"
    assert "Comparison: FAIL" in capsys.readouterr().out
