"""The privacy that a candidate spends. It is a metric so that the gate can limit it."""

from ldpaudit.metrics.metric import Metric
from ldpaudit.schema.options import EpsilonOrAuto

TOTAL_EPSILON = Metric(
    name="epsilon_total",
    words="total ε",
    definition='The total ε per person times `collections`, where "auto" is advisory at 10.',
    stored_for="candidate",
    section=None,
    key="max_total_epsilon",
    default="auto",
    auto_limit=10.0,
    limit_type=EpsilonOrAuto,
    per_collection=True,
)
