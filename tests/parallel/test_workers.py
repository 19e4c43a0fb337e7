import os
import signal
import threading
from functools import partial

import pytest
from distributed import Client
from sklearn import config_context, get_config

from ldpaudit import InputError
from ldpaudit.parallel.pool import Pool
from tests.parallel.audits import INFERENCE, TABLE, audit, auditor_of, comparable, local_cluster


def outputs_set_on(pool):
    with config_context(transform_output="pandas"):
        found = pool.map(lambda *_: (os.getpid(), get_config()), range(2), 2, 0, None)
        return [config["transform_output"] for _, (pid, config) in found if pid != os.getpid()]


def test_what_cannot_be_sent_to_workers_is_done_here_with_a_warning():
    job = partial(lambda *_: os.getpid(), threading.Lock())
    with pytest.warns(UserWarning, match="cannot be sent to workers"):
        found = list(Pool(2).map(job, range(2), 2, 0, None))
    assert found == [(0, os.getpid()), (1, os.getpid())]


def test_one_worker_two_workers_and_a_cluster_that_loses_a_worker_agree(chunks, tmp_path):
    alone = comparable(audit(jobs=1))
    assert comparable(audit(jobs=2)) == alone
    for number in range(2):
        TABLE[number:400:2].to_parquet(tmp_path / f"{number}.parquet")
    from_folder = auditor_of(test=tmp_path)

    with local_cluster(2) as cluster:
        assert comparable(audit(scheduler=cluster.scheduler_address)) == alone
        with Client(cluster) as client:
            done = client.run(lambda dask_worker: dask_worker.state.executed_count)
            assert min(done.values()) > 0
            assert (
                from_folder.run(INFERENCE).inference == from_folder.run(INFERENCE, jobs=1).inference
            )
            assert outputs_set_on(Pool(client=client)) == ["pandas"] * 2
            victims = list(client.run(os.getpid).values())[:1]

            def kill_midway(step, done, total):
                if step == "Test rows" and 0 < done < total and victims:
                    os.kill(victims.pop(), signal.SIGKILL)

            assert comparable(audit(progress=kill_midway)) == alone
            assert not victims


def test_jobs_and_a_scheduler_exclude_each_other():
    with pytest.raises(InputError, match="Give one"):
        audit(jobs=2, scheduler="tcp://127.0.0.1:1")
