"""Collects every `Metric` that a module of `catalogue/` declares, so none has to be listed."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from ldpaudit.metrics import catalogue
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.tally import CORRECT, SELECTED, SURVIVED, THRESHOLDED


def _declared() -> Iterator[Metric]:
    """Import the catalogue's modules in alphabetical order, and yield their public metrics."""
    for module in pkgutil.iter_modules(catalogue.__path__, f"{catalogue.__name__}."):
        for name, value in vars(import_module(module.name)).items():
            if isinstance(value, Metric) and not name.startswith("_"):
                yield value


METRICS = {metric.name: metric for metric in _declared()}
"""By name. Checks and the report's columns follow this order."""
_ALWAYS = CORRECT, SELECTED, THRESHOLDED, SURVIVED
SCORES = list(dict.fromkeys([*_ALWAYS, *(m.score for m in METRICS.values())]))
"""The scores that are summed for every candidate."""
LIMITED = [metric for metric in METRICS.values() if metric.key]
"""The metrics that have a key in the gate."""
TARGETS = [metric for metric in METRICS.values() if metric.is_target]
"""The metrics whose limit starts a search for the least ε."""
