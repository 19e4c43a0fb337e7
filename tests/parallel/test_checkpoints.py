import errno
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from ldpaudit import Inference, InputError
from ldpaudit.inference import stage as evaluation
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.parallel import checkpoints
from ldpaudit.parallel.checkpoints import Checkpoints, code_hash
from ldpaudit.training.runs import Runner
from tests.parallel.audits import INFERENCE, MODEL, TABLE, audit, auditor_of, comparable


@pytest.fixture
def performed(monkeypatch, chunks):
    """The chunks and training runs that are really computed."""
    seen, summarise, perform = [], evaluation.summarise, Runner.perform
    monkeypatch.setattr(evaluation, "summarise", lambda *a: seen.append("chunk") or summarise(*a))
    monkeypatch.setattr(Runner, "perform", lambda *a: seen.append("run") or perform(*a))
    return seen


KILLED = """
import json, os, signal, sys
import ldpaudit.inference.stage
from ldpaudit.inference import stage as evaluation
from ldpaudit.training.runs import Runner
from tests.parallel.audits import audit, comparable

ldpaudit.inference.stage.CHUNK_ROWS, runs, perform = 200, [], Runner.perform
Runner.perform = lambda *a: runs.append(1) or perform(*a)

def progress(step, done, total):
    if sys.argv[2] == "kill" and step == "Training runs" and done > 1:
        print(done, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

result = comparable(audit(jobs=1, checkpoints=sys.argv[1], progress=progress))
print(json.dumps([len(runs), result]))
"""


def test_a_killed_audit_resumes_to_the_same_result(chunks, tmp_path):
    def run(how):
        command = [sys.executable, "-c", KILLED, tmp_path, how]
        return subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])

    killed = run("kill")
    assert killed.returncode == -9
    runs, resumed = json.loads(run("finish").stdout)
    assert runs == 18 - int(killed.stdout)
    whole = comparable(audit(jobs=1))
    assert resumed | {"provenance": None} == whole | {"provenance": None}


def test_only_damaged_pieces_are_redone(performed, tmp_path):
    whole = comparable(audit(jobs=1, checkpoints=tmp_path))
    first, second, third, fourth, *_ = files = sorted(tmp_path.iterdir())
    assert len(files) == len(performed) == 6 + 1 + 18  # One run is without the private columns.
    content = bytearray(first.read_bytes())
    content[content.index(b'"value"') + 12] ^= 1  # Some bytes of a zip's headers mean nothing.
    first.write_bytes(content)
    second.write_bytes(second.read_bytes()[:100])
    third.write_bytes(fourth.read_bytes())
    performed.clear()
    assert comparable(audit(jobs=1, checkpoints=tmp_path)) == whole
    assert len(performed) == 3


@pytest.mark.parametrize(
    "change", ["model", "data", "groups", "seed", "version", "option", "function"]
)
def test_changed_inputs_reuse_nothing(change, performed, tmp_path, monkeypatch):
    def run(**keys):
        auditor_of(**keys).run(
            INFERENCE.model_copy(update={"regions": False}), jobs=1, checkpoints=tmp_path
        )

    changes = {
        "model": {
            "model": clone(MODEL)
            .set_params(learning_rate=0.11)
            .fit(TABLE[["x", "z", "c"]], TABLE.y)
        },
        "data": {"test": TABLE.assign(y=[1 - TABLE.y[0], *TABLE.y[1:]])},
        "groups": {"groups": TABLE.g[::-1].set_axis(TABLE.index)},
        "seed": {"seed": 1},
        "function": {"model": lambda frame: frame.c},
    }
    run(**{"groups": {"groups": TABLE.g}, "function": changes["function"]}.get(change, {}))
    if change == "version":
        monkeypatch.setattr("ldpaudit.attach.provenance.__version__", "99")
    with np.errstate(**{"under": "warn"} if change == "option" else {}):
        run(**changes.get(change, {}))
    assert len(performed) == 12


def test_damage_at_any_byte_is_told_or_harmless(tmp_path, recwarn):
    kept = Checkpoints(tmp_path, "audit")
    kept.save("piece", np.arange(3))
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for place, byte in enumerate(whole):
        for changed in (b"", bytes([byte ^ 1]), bytes([byte ^ 8]), bytes([byte ^ 255])):
            file.write_bytes(whole[:place] + (changed and changed + whole[place + 1 :]))
            found = kept.load("piece", [])
            assert found is None or found.tolist() == [0, 1, 2]
    assert "done again" in str(recwarn.pop(UserWarning).message)


def test_our_fault_is_not_taken_for_damage(tmp_path, monkeypatch):
    kept = Checkpoints(tmp_path, "audit")
    kept.save("piece", 1)
    monkeypatch.delattr(checkpoints, "json")
    with pytest.raises(NameError):
        kept.load("piece", [])


def test_code_with_no_hash_says_that_nothing_is_kept():
    with pytest.warns(UserWarning, match="No checkpoints are kept"):
        assert code_hash(MODEL, lambda: None) is None


def test_a_model_or_mechanism_with_no_hash_says_that_nothing_is_kept(tmp_path):
    class Custom(MECHANISMS["laplace"]):
        name = "own"

    inference = Inference(mechanisms=[Custom], epsilons=1, regions=False)
    with pytest.warns(UserWarning, match="no hash of the model or your own mechanism"):
        auditor_of(lambda frame: frame.c).run(inference, jobs=1, checkpoints=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_folder_stops_the_audit_before_its_work(performed, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write checkpoints"):
        audit(checkpoints=tmp_path / "file" / "below")
    assert performed == []


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", full)
    with pytest.raises(InputError, match="No space left"):
        audit(jobs=1, checkpoints=tmp_path)
