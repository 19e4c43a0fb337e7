"""What a candidate does to a record, from the mathematics of one column up to the whole record.

- `base` defines a mechanism on [0, 1], randomized response and an encoding.
- `standard` holds the built-in ones, and `registry` finds them by name.
- `rules` applies a mechanism to one column, in that column's units.
- `rule_set` combines rules into the one value that an audit measures and stores. It also turns a
  plan into rules, and standard rules into a plan.
"""

from ldpaudit.mechanisms.base import Mechanism, RandomizedResponse
from ldpaudit.mechanisms.standard import Gaussian, GridResponse

__all__ = ["Gaussian", "GridResponse", "Mechanism", "RandomizedResponse"]
