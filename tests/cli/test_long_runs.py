"""Workers, interruptions and the user's own code, through the real command line."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager, suppress

import psutil
import pytest
import tomlkit
from distributed import Client, LocalCluster

from ldpaudit.cli.terminal import Forecast
from ldpaudit.parallel.pool import Cores

RECIPE = """\
import os, pathlib, signal, time
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

HERE = pathlib.Path(__file__).parent

class Logged(GaussianNB):
    def fit(self, features, labels):
        with open(HERE / "fits", "a") as file:
            print(os.getpid(), file=file)
        fits = (HERE / "fits").read_text().split()
        if len(fits) == 2:
            time.sleep(0.5)  # Slow runs are handed out, and kept, one by one.
        if len(fits) == 5 and (HERE / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if len(fits) > 2 and (HERE / "hang").exists():
            time.sleep(600)
        return super().fit(features, labels)

def build():
    return Logged()

def with_lambda():
    return make_pipeline(FunctionTransformer(lambda frame: frame), Logged())
"""
TRAINING = '\n[training]\nsettings = ["labels"]\nepsilons = [4]\nruns = 3\n'


@pytest.fixture
def sweep(project):
    """One fit without the private columns and then six runs. Each notes its process."""
    (project.folder / "my_recipe.py").write_text(RECIPE)
    project.edit("[data]", 'recipe = "my_recipe:build"\n\n[data]\ntrain = "test.csv"')
    project.edit("", TRAINING)
    return project


@contextmanager
def started(project, *flags):
    words = ["-m", "ldpaudit", "run", project.config, "--trust-model", "--format", "json", *flags]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *words], **pipes, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(project, *flags):
    with started(project, *flags) as process:
        process.communicate()
    return process.returncode


def here(project, *flags):
    return project.call("run", project.config, "--trust-model", "--format", "json", *flags)


def fits(project):
    file = project.folder / "fits"
    return list(map(int, file.read_text().split())) if file.exists() else []


def result(project):
    return json.loads((project.out / "result.json").read_text())


def test_a_killed_run_resumes_and_removes_its_checkpoints(sweep):
    (sweep.folder / "kill").touch()
    assert finished(sweep, "--jobs", "1") == -signal.SIGKILL
    assert not (sweep.out / "result.json").exists()
    code = finished(sweep, "--jobs", "1")
    assert len(fits(sweep)) == 7 + 1  # Only the fit that was cut short is repeated.
    assert os.listdir(sweep.out) == ["result.json"]
    resumed = result(sweep)
    assert here(sweep, "--jobs", "1").exit_code == code
    assert result(sweep)["training"] == resumed["training"]


def test_an_edit_to_the_users_code_reuses_nothing(sweep, monkeypatch):
    monkeypatch.setattr("ldpaudit.parallel.checkpoints.clear", lambda _: None)
    here(sweep, "--jobs", "1")
    here(sweep, "--jobs", "1")
    assert len(fits(sweep)) == 7
    (sweep.folder / "my_recipe.py").write_text(RECIPE.replace("fit(features", "fit(-features"))
    here(sweep, "--jobs", "1")
    assert len(fits(sweep)) == 14


def test_a_recipe_with_a_lambda_runs(sweep):
    sweep.edit(":build", ":with_lambda")
    assert here(sweep, "--jobs", "1").exit_code in (0, 3)
    assert len(fits(sweep)) == 7


def busy_workers(sweep, process):
    while len(fits(sweep)) < 4:
        assert process.poll() is None
        time.sleep(0.05)
    return [psutil.Process(pid) for pid in set(fits(sweep)) - {process.pid}]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [
        (os.killpg, signal.SIGINT, 130),  # As a terminal does.
        (os.kill, signal.SIGTERM, 143),
        (os.killpg, signal.SIGHUP, 129),
        (os.kill, signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_no_workers_and_no_data(sweep, monkeypatch, send, number, code):
    (sweep.folder / "hang").touch()
    (temporary := sweep.folder / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with started(sweep, "--jobs", "2") as process:
        workers = busy_workers(sweep, process)
        send(process.pid, number)
        said = process.communicate(timeout=120)[1].decode()  # Workers hold the pipe too.
        assert (process.returncode, len(workers)) == (code, 2)
        psutil.wait_procs([worker for worker in workers if not has_ended(worker)], timeout=5)
        assert all(map(has_ended, workers))
    assert list(temporary.iterdir()) == []
    assert "Traceback" not in said
    assert ("Interrupted. There is no verdict.\n" in said) == (code > 0)


def test_a_second_command_is_refused_and_a_killed_worker_is_told(sweep):
    (sweep.folder / "hang").touch()
    with started(sweep, "--jobs", "2") as process:
        workers, kept = busy_workers(sweep, process), sweep.files()
        for words in (["run", sweep.config], ["demo"], ["report", "a"], ["gate", "a"]):
            second = sweep.call(*words, "--out", sweep.out)
            assert (second.exit_code, sweep.files()) == (2, kept)
            assert "Another ldpaudit command is writing" in second.stderr
        workers[0].kill()
        said = process.communicate(timeout=120)[1].decode()
    assert process.returncode == 2
    assert "A worker process was killed" in said
    assert f"{sweep.out / '.checkpoints'}: run the same audit again to resume" in said
    (sweep.folder / "hang").unlink()
    assert finished(sweep, "--jobs", "1") in (0, 3)
    assert len(fits(sweep)) == 4 + 5


def test_a_factorys_module_trains_on_two_workers(project, monkeypatch):
    import torch

    monkeypatch.setattr(
        "ldpaudit.parallel.checkpoints._SECONDS_PER_BATCH", 0
    )  # Else one batch stays here.
    workers, start = [], Cores._start
    monkeypatch.setattr(
        Cores, "_start", lambda cores, jobs: workers.append(jobs) or start(cores, jobs)
    )
    (project.folder / "my_net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear): ...\ndef build(): return Net(2, 2)\n"
    )
    torch.save(torch.nn.Linear(2, 2).state_dict(), project.folder / "weights.pt")
    project.edit('"model.joblib"', '"weights.pt"\nfactory = "my_net:build"')
    project.edit("[data]", '[data]\ntrain = "test.csv"\nfeatures = ["age", "zone"]')
    project.edit("", TRAINING + 'epochs = 1\ndevice = "cpu"\n')
    assert here(project, "--jobs", "2").exit_code in (0, 1, 3)
    assert (result(project)["training"][0]["runs"], workers) == (3, [2])


def test_a_scheduler_gives_the_local_result_and_names_a_module_that_it_lacks(sweep):
    keys = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": 50}
    dashboards = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**keys, **dashboards) as cluster:
        with Client(cluster) as client:
            client.run(exec, "import sys; sys.modules['sklearn.naive_bayes'] = None")
            outcome = here(sweep, "--scheduler", cluster.scheduler_address)
            client.run(exec, "import sys; del sys.modules['sklearn.naive_bayes']")
        assert outcome.exit_code == 2
        assert "A worker cannot load the model" in outcome.stderr
        sweep.edit('recipe = "my_recipe:build"', "")
        code = here(sweep, "--scheduler", cluster.scheduler_address).exit_code
    remote = result(sweep)
    assert here(sweep, "--jobs", "1").exit_code == code
    assert result(sweep)["training"] == remote["training"]


def test_the_recommended_lines_work_in_place_of_the_same_keys(project):
    project.edit("levels = 20", "levels = 20\ncollect = false")
    project.edit("", "\n[gate]\nmin_utility = 0.9\n\n[design]\nenabled = false\n")
    here(project)
    found = result(project)["recommendation"]
    settings, lines = (tomllib.loads(t) for t in (project.config.read_text(), found["toml"]))
    tables = {name: settings[name] | lines.get(name, {}) for name in settings}
    assert lines.keys() <= tables.keys()
    project.config.write_text(tomlkit.dumps(tables))
    here(project)
    assert result(project)["inference"][0]["utility"] == found["utility"]


@pytest.mark.parametrize(
    ("calls", "said"),
    [
        ([(5 * n, 10 * n) for n in range(11)], "about 20 seconds"),
        ([(0, 0), (0.1, 50), (60, 55)], "about 9 minutes"),
        ([(0, 0), (360, 1)], "about 10 hours"),
        ([(0, 0), (2, 50), (4, 100)], None),
    ],
    ids=["once", "checkpoints set no pace", "hours", "short"],
)
def test_a_long_step_is_forecast(calls, said, capsys):
    forecast = Forecast(iter(seconds for seconds, _ in calls).__next__)
    for _, done in calls:
        forecast("Runs", done, 100)
    line = f"Runs: 100 in all. At this pace, {said} more.\n"
    assert capsys.readouterr().err == (line if said else "")


def forecasts(times, capsys):
    """For pieces that finish at these times: each estimate, and the seconds that were left."""
    forecast, found = Forecast(iter([0, *times]).__next__), []
    for done, now in enumerate([0, *times]):
        forecast("Runs", done, len(times))
        if said := capsys.readouterr().err:
            number, unit = said.split()[-3:-1]
            found.append((int(number) * {"seconds": 1, "minutes": 60}[unit], times[-1] - now))
    return found


@pytest.mark.parametrize("instant", [0, 9], ids=["every run is fitted", "one baseline for all"])
def test_a_forecast_leaves_out_the_first_run_and_the_workers_start(instant, capsys):
    by_two_workers = [4 + 0.7 * (n // 2) + 0.1 * (n % 2) for n in range(69 - instant)]
    ((said, left),) = forecasts([1.5, *[4] * instant, *by_two_workers], capsys)
    assert said == pytest.approx(left, rel=0.15)


def test_a_forecast_that_is_far_off_is_corrected(capsys):
    first, *_, (said, left) = forecasts([*range(1, 21), *range(25, 925, 5)], capsys)
    assert first[0] < first[1] / 4
    assert left / 1.5 < said < left * 1.5
