"""A candidate's channels: one mechanism and one ε, spread over the private columns."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ldpaudit.mechanisms.base import Mechanism, check_epsilon
from ldpaudit.mechanisms.channels import CategoricalChannel, Channel, NumericChannel
from ldpaudit.mechanisms.domains import INFERENCE_LEVELS, Categorical, Domain, Numeric
from ldpaudit.mechanisms.response import RandomizedResponse
from ldpaudit.mechanisms.uncollected import AnyCategory, AnyNumber

Budget = Literal["per_column", "total"]


@dataclass(frozen=True)
class Plan:
    """How each column is randomised. Columns are independent, so their ε and δ add up."""

    mechanism: str
    epsilon: float
    channels: Mapping[str, Channel]

    @property
    def epsilon_by_column(self) -> dict[str, float]:
        return {name: channel.epsilon for name, channel in self.channels.items()}

    @property
    def epsilon_total(self) -> float:
        return self.epsilon_of(self.channels)

    def epsilon_of(self, columns: Iterable[str]) -> float:
        return _tidy_sum([self.channels[name].epsilon for name in columns])

    @property
    def delta_total(self) -> float:
        return _tidy_sum([channel.delta for channel in self.channels.values()])


def _tidy_sum(parts: list[float]) -> float:
    """Three times 0.1 is 0.3, not 0.30000000000000004."""
    return float(f"{math.fsum(parts):.15g}")


def make_plan(
    mechanism: type[Mechanism],
    epsilon: float,
    domains: Mapping[str, Domain],
    budget: Budget,
    *,
    delta: float = 1e-5,
    default_levels: int = INFERENCE_LEVELS,
) -> Plan:
    epsilon = check_epsilon(epsilon)
    shares = math.fsum(domain.share for domain in domains.values() if domain.collect)

    def channel(domain: Domain) -> Channel:
        if not domain.collect and isinstance(domain, Numeric):
            return NumericChannel(
                domain, AnyNumber(epsilon=0.0, levels=domain.levels or default_levels)
            )
        if not domain.collect and isinstance(domain, Categorical):
            return CategoricalChannel(AnyCategory(size=len(domain.categories), epsilon=0.0))
        own = epsilon * domain.share / shares if budget == "total" else epsilon
        if isinstance(domain, Numeric):
            levels = domain.levels or default_levels
            return NumericChannel(domain, mechanism(epsilon=own, delta=delta, levels=levels))
        return CategoricalChannel(RandomizedResponse(size=len(domain.categories), epsilon=own))

    # The elements of an array have one domain, and so one channel, which holds no random state.
    distinct = {id(domain): domain for domain in domains.values()}
    made = {key: channel(domain) for key, domain in distinct.items()}
    return Plan(mechanism.name, epsilon, {name: made[id(d)] for name, d in domains.items()})
