"""Domains and mechanisms: the mathematics of randomising one column."""

from ldpaudit.mechanisms.base import Mechanism, RandomizedResponse
from ldpaudit.mechanisms.domains import Categorical, Domain, Numeric
from ldpaudit.mechanisms.standard.grid import Exponential, GridResponse
from ldpaudit.mechanisms.standard.noise import Gaussian, Laplace, Piecewise, SquareWave

__all__ = [
    "Categorical",
    "Domain",
    "Exponential",
    "Gaussian",
    "GridResponse",
    "Laplace",
    "Mechanism",
    "Numeric",
    "Piecewise",
    "RandomizedResponse",
    "SquareWave",
]
