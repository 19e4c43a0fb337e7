"""Responses that support any number of k values (Wang et al. 2017; Ye and Barg 2018)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit

from ldpaudit.mechanisms.base import check_epsilon
from ldpaudit.numerics import Bools, Ints

# Up to here, the best number of hash values fits 32 bits.
_MOST_HASH_EPSILON = 22


@dataclass(frozen=True, kw_only=True)
class Encoding(ABC):
    name: ClassVar[str]

    size: int
    epsilon: float

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)

    @property
    @abstractmethod
    def keep(self) -> float:
        """The chance that the response supports the true value."""

    @property
    @abstractmethod
    def other(self) -> float:
        """That for each of the others."""

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """By row and value, whether the response supports it."""
        true = codes[:, None] == np.arange(self.size)
        return rng.random(true.shape) < np.where(true, self.keep, self.other)

    @property
    def formula(self) -> str:
        return (
            f"Unary encoding: send {self.size} bits, drawn independently. The true value's is 1 "
            f"with probability {self.keep:.10g}, and each other with probability {self.other:.10g}"
        )


class OptimisedUnary(Encoding):
    name = "unary"

    @property
    def keep(self) -> float:
        return 0.5

    @property
    def other(self) -> float:
        return float(expit(-self.epsilon))


class SymmetricUnary(Encoding):
    """Basic RAPPOR for one collection."""

    name = "rappor"

    @property
    def keep(self) -> float:
        return float(expit(self.epsilon / 2))

    @property
    def other(self) -> float:
        return float(expit(-self.epsilon / 2))


class SubsetSelection(Encoding):
    name = "subset"

    @property
    def chosen(self) -> int:
        return max(1, round(self.size * float(expit(-self.epsilon))))

    @property
    def keep(self) -> float:
        return 1 / (1 + (self.size / self.chosen - 1) * math.exp(-self.epsilon))

    @property
    def other(self) -> float:
        return (self.chosen - self.keep) / (self.size - 1)

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """The first few in a random order, with the true value put first or last."""
        keys = rng.random((len(codes), self.size))
        keys[np.arange(len(codes)), codes] = np.where(rng.random(len(codes)) < self.keep, -1, 2)
        return keys.argsort(axis=1).argsort(axis=1) < self.chosen

    @property
    def formula(self) -> str:
        return (
            f"Subset selection: send {self.chosen} of the {self.size} values. The true one is "
            f"among them with probability {self.keep:.10g}, and the rest are drawn evenly from "
            "the others"
        )


class LocalHashing(Encoding):
    """A hash drawn from all functions puts each other value in the reported bucket on its own, so
    the supported values are independent bits."""

    name = "local_hashing"

    @property
    def buckets(self) -> int:
        return round(math.exp(min(self.epsilon, _MOST_HASH_EPSILON))) + 1

    @property
    def keep(self) -> float:
        return 1 / (1 + (self.buckets - 1) * math.exp(-self.epsilon))

    @property
    def other(self) -> float:
        return 1 / self.buckets

    @property
    def formula(self) -> str:
        return (
            f"Local hashing: draw a random hash function from the {self.size} values to "
            f"{self.buckets} buckets. Send it, and the true value's bucket with probability "
            f"{self.keep:.10g}, else another drawn evenly"
        )


ENCODINGS: dict[str, type[Encoding]] = {
    kind.name: kind for kind in (OptimisedUnary, SymmetricUnary, SubsetSelection, LocalHashing)
}
