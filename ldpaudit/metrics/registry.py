"""Every figure that a module of `catalogue/` declares."""

from ldpaudit.discovery import members_of
from ldpaudit.metrics import catalogue
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.tally import CORRECT, SELECTED, SURVIVED

METRICS = {member.name: member for member in members_of(catalogue) if isinstance(member, Metric)}
SCORES = list(dict.fromkeys([CORRECT, SELECTED, SURVIVED, *(f.score for f in METRICS.values())]))
LIMITED = [figure for figure in METRICS.values() if figure.key]
TARGETS = [figure for figure in METRICS.values() if figure.is_target]
