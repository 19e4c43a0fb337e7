"""A Dask cluster that fails, and what it holds afterwards."""

import gc
import os
import subprocess
import sys
import time

import pytest
from distributed import Client

from ldpaudit import AuditError
from ldpaudit.parallel.pool import open_pool
from tests.parallel.audits import audit, comparable, local_cluster

CLUSTER = """
from distributed import LocalCluster
cluster = LocalCluster(
    n_workers=1, threads_per_worker=1, processes=False, protocol="tcp://", host="127.0.0.1",
    dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0", silence_logs=50,
)
print(cluster.scheduler_address, flush=True)
input()
"""


def test_a_lost_scheduler_says_how_to_resume(chunks, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:

        def kill_midway(step, done, total):
            if step == "Test rows" and done:
                cluster.kill()

        address = cluster.stdout.readline().strip()
        with pytest.raises(AuditError, match=r"scheduler was lost.* again to resume"):
            audit(scheduler=address, checkpoints=tmp_path, progress=kill_midway)
    assert list(tmp_path.iterdir())
    assert comparable(audit(jobs=1, checkpoints=tmp_path)) == comparable(audit(jobs=1))


def test_workers_keep_no_data_and_a_piece_that_kills_them_is_told():
    def held():
        gc.collect()
        return sum(type(item).__name__ == "Payload" for item in gc.get_objects())

    strict = {"scheduler_kwargs": {"allowed_failures": 0}}
    with local_cluster(1, **strict) as cluster, Client(cluster), open_pool(None, None) as pool:
        assert all(count for _, count in pool.map(lambda *_: held(), range(3), 3, 0, None))
        for _ in range(200):  # The scheduler tells the worker in its own time.
            if not (left := sum(pool.client.run(held).values())):
                break
            time.sleep(0.1)
        assert left == 0
        with pytest.raises(AuditError, match="kept dying on one piece"):
            list(pool.map(lambda *_: os._exit(1), range(1), 1, 0, None))
