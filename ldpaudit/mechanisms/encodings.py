"""Encodings: ways to collect one of k categories with a response that can point to several.

A response "supports" each value that it is evidence for, such as those whose bit is 1. The model
gets 1 in the indicator column of every supported value, so it must be trained on such rows. The
encodings are from Wang et al. (2017), and subset selection is from Ye and Barg (2018). These are
the chances that a response supports the true value (`keep`) and each other value (`other`):

    unary          1/2                            1 / (e^ε + 1)
    rappor         e^(ε/2) / (e^(ε/2) + 1)        1 / (e^(ε/2) + 1)
    subset         p = w·e^ε / (w·e^ε + k - w)    (w - p) / (k - 1)
    local_hashing  e^ε / (e^ε + g - 1)            1/g

The subset's size w is k / (e^ε + 1), rounded and at least 1. The number of buckets g is e^ε + 1,
rounded, and stops growing at ε = 22.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit

from ldpaudit.mechanisms.base import RandomizedResponse, check_epsilon
from ldpaudit.numerics import Bools, Ints

# Up to here, the best number of hash values fits 32 bits.
_MOST_HASH_EPSILON = 22


@dataclass(frozen=True, kw_only=True)
class Encoding(ABC):
    """An ε-LDP encoding of `size` values. Unless overridden, it sends independent bits."""

    name: ClassVar[str]

    size: int
    epsilon: float

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)

    @abstractmethod
    def _chances(self) -> tuple[float, float]:
        """Compute `keep` and `other`."""

    @property
    def keep(self) -> float:
        """The chance that the response supports the true value."""
        return self._chances()[0]

    @property
    def other(self) -> float:
        """The chance that it supports any one of the other values."""
        return self._chances()[1]

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """Draw a response for each true code: by row and value, whether it supports that value."""
        true = codes[:, None] == np.arange(self.size)
        return rng.random(true.shape) < np.where(true, self.keep, self.other)

    @property
    def formula(self) -> str:
        return (
            f"Unary encoding: send {self.size} bits, drawn independently. The true value's is 1 "
            f"with probability {self.keep:.10g}, and each other with probability {self.other:.10g}"
        )


class OptimisedUnary(Encoding):
    """Unary encoding with the chances that give frequency estimates the least variance."""

    name = "unary"

    def _chances(self) -> tuple[float, float]:
        return 0.5, float(expit(-self.epsilon))


class SymmetricUnary(Encoding):
    """Unary encoding that flips every bit with the same chance: basic RAPPOR, used once."""

    name = "rappor"

    def _chances(self) -> tuple[float, float]:
        return float(expit(self.epsilon / 2)), float(expit(-self.epsilon / 2))


class SubsetSelection(Encoding):
    """Sends a subset of a fixed size, which is e^ε times as likely if it has the true value."""

    name = "subset"

    @property
    def chosen(self) -> int:
        """The size of the subset."""
        return max(1, round(self.size * float(expit(-self.epsilon))))

    def _chances(self) -> tuple[float, float]:
        keep = 1 / (1 + (self.size / self.chosen - 1) * math.exp(-self.epsilon))
        return keep, (self.chosen - keep) / (self.size - 1)

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """Take the first few values in a random order, with the true one put first or last."""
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
    """Hashes the value into a few buckets, and applies randomized response to the bucket.

    A hash drawn from all functions puts each other value in the reported bucket independently, so
    the supported values can be simulated as independent bits.
    """

    name = "local_hashing"

    @property
    def buckets(self) -> int:
        return round(math.exp(min(self.epsilon, _MOST_HASH_EPSILON))) + 1

    def _chances(self) -> tuple[float, float]:
        return RandomizedResponse(size=self.buckets, epsilon=self.epsilon).keep, 1 / self.buckets

    @property
    def formula(self) -> str:
        return (
            f"Local hashing: draw a random hash function from the {self.size} values to "
            f"{self.buckets} buckets. Send it, and the true value's bucket with probability "
            f"{self.keep:.10g}, else another drawn evenly"
        )


ENCODINGS: dict[str, type[Encoding]] = {kind.name: kind for kind in Encoding.__subclasses__()}
