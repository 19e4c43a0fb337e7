"""Spreading an audit's work over processes, and keeping what is finished.

A stage hands its pieces of work to `checkpoints.Work`, which skips those that an earlier run
finished. `pool` runs the rest here, on local workers or on a Dask cluster, and sees that a worker
gives the same results as this process would.
"""
