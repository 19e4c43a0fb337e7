"""numba's cache saves time, and no state of it stops an audit."""

import errno
import os
import pickle
import runpy
import shutil

import numba
import pytest

from ldpaudit.inference.compiling import compiled


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Each call gives the kernel as a new process would have it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (source := tmp_path / "kernel.py").write_text("def twice(x): return 2 * x")
    return lambda: compiled(runpy.run_path(str(source), run_name=__name__)["twice"])


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[: len(old) // 2], lambda old: bytes(len(old))]
)
def test_a_damaged_cache_is_written_anew(fresh_kernel, tmp_path, suffix, damage):
    fresh_kernel()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert fresh_kernel()(21) == 42
    kernel = fresh_kernel()
    assert (kernel(21), sum(kernel.stats.cache_hits.values())) == (42, 1)


def test_a_kernel_runs_on_a_full_disk(fresh_kernel, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert fresh_kernel()(21) == 42


def test_a_kernel_runs_when_its_cache_folder_is_gone(fresh_kernel, tmp_path):
    kernel = fresh_kernel()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert kernel(21) == 42


def test_a_failed_save_does_not_revive_the_code_of_an_older_source(
    fresh_kernel, tmp_path, monkeypatch
):
    def no_room_for_code(source, target, replace=os.replace):
        if target.endswith(".nbc"):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    fresh_kernel()(1)
    (tmp_path / "kernel.py").write_text("def twice(x): return 20 * x")
    monkeypatch.setattr(os, "replace", no_room_for_code)
    assert [fresh_kernel()(1), fresh_kernel()(1)] == [20, 20]


@pytest.mark.parametrize("module", ["ldpaudit.inference.compiling", "ldpaudit.gone"])
def test_an_older_cache_that_names_a_missing_class_is_written_anew(fresh_kernel, tmp_path, module):
    fresh_kernel()(1)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(pickle.dumps(numba.__version__) + f"c{module}\nGone\n.".encode())
    assert fresh_kernel()(21) == 42
    kernel = fresh_kernel()
    assert (kernel(21), sum(kernel.stats.cache_hits.values())) == (42, 1)
