import os
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes run side by side, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Finds a real data set that the project may not ship, or skips the test."""

    def find(name):
        if not (DATA / name).is_file():
            pytest.skip(f"{name} is not in ../shared/data")
        return DATA / name

    return find
