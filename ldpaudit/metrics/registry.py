"""Collects every `Metric` that a module of `catalogue/` declares, so none has to be listed."""

from ldpaudit.discovery import members_of
from ldpaudit.metrics import catalogue
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.tally import CORRECT, OVER_THRESHOLD, SELECTED, SURVIVED

METRICS = {member.name: member for member in members_of(catalogue) if isinstance(member, Metric)}
"""By name. Checks and the report's columns follow this order."""
_ALWAYS = CORRECT, SELECTED, OVER_THRESHOLD, SURVIVED
SCORES = list(dict.fromkeys([*_ALWAYS, *(m.score for m in METRICS.values())]))
"""The scores that are summed for every candidate."""
LIMITED = [metric for metric in METRICS.values() if metric.key]
"""The metrics that have a key in the gate."""
TARGETS = [metric for metric in METRICS.values() if metric.is_target]
"""The metrics whose limit starts a search for the least ε."""
