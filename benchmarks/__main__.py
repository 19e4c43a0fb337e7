"""`python -m benchmarks DATA_FOLDER [NAME ...]`. Exits 1 when a target is missed."""

import argparse
from importlib import import_module
from pathlib import Path

from threadpoolctl import threadpool_limits

NAMES = [
    "exact_utility",
    "tree_cost",
    "network_cost",
    "cliffs",
    "growth",
    "adaptive_sampling",
    "tabular_training",
    "boosted_training",
    "torch_training",
    "plans",
    "questions",
    "monitoring",
    "scale",
    "workers",
    "whole_command",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="time baselines on a part, and scale")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark {unknown.pop()}")
    missed = False
    for name in arguments.names or NAMES:
        benchmark = import_module(f"benchmarks.{name}")
        with threadpool_limits(1):
            for figure in benchmark.measure(arguments.data, arguments.quick):
                print(figure, flush=True)
                missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
