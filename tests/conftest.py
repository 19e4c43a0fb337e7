import compileall
import gc
import os
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from traceback import walk_tb

import pytest
from hypothesis import settings

# Test processes run side by side, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# LightGBM's estimators take every core all the same.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"

# A new Python may have no build of these yet.
EXTRAS = {"catboost", "onnx", "onnxruntime", "safetensors", "skl2onnx", "skorch", "torch"}


def pytest_addoption(parser):
    parser.addoption(
        "--require-extras",
        action="store_true",
        help="Stop if a model library is not installed, instead of skipping its tests.",
    )


def pytest_sessionstart(session):
    absent = sorted(name for name in EXTRAS if not PathFinder.find_spec(name))
    if absent and session.config.getoption("require_extras"):
        raise pytest.UsageError(f"Not installed: {', '.join(absent)}. Install the extra `dev`.")


def pytest_ignore_collect(collection_path, config):
    """For the quick tier, leave the other files unopened: importing them takes half a minute."""
    if config.getoption("markexpr") == "quick" and collection_path.match("test_*.py"):
        return "mark.quick" not in collection_path.read_text("utf-8")
    return None


def absent_extra(error):
    """The reason to skip, where this error comes from a library that cannot be had here."""
    seen = set()  # A chain of causes can loop.
    while error and not isinstance(error, ImportError) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    if not isinstance(error, ImportError):
        return None
    library = (error.name or "").partition(".")[0]
    # A test may also hide a library that is there, to see the message.
    if library in EXTRAS and not PathFinder.find_spec(library):
        return f"{library} is not installed"
    importers = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    if library == "sklearn" and any(name.startswith("skl2onnx") for name in importers):
        return "skl2onnx does not support this version of scikit-learn"
    return None


@contextmanager
def skipping_absent_extras():
    try:
        yield
    except Exception as error:
        if reason := absent_extra(error):
            pytest.skip(reason, allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_absent_extras():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_absent_extras():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_absent_extras():
        return (yield)


def pytest_configure(config):
    """Where Python writes no bytecode, every subprocess and worker would compile the package."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "ldpaudit", quiet=2)


def pytest_collection_finish():
    """The imported libraries stay to the end, so the collector need not search them again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Finds a real data set that the project may not ship, or skips the test."""

    def find(name):
        if not (DATA / name).is_file():
            pytest.skip(f"{name} is not in ../shared/data")
        return DATA / name

    return find
