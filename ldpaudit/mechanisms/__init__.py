"""What a candidate does to a record, from the mathematics of one column up to the whole record.

- `base` defines a mechanism on [0, 1], randomized response and an encoding.
- `standard` holds the built-in ones. This module finds them by name, and checks a user's class.
- `rules` applies a mechanism to one column, in that column's units.
- `rule_set` combines rules into the one value that an audit measures and stores. It also turns a
  plan into rules, and standard rules into a plan.
"""

import inspect

from ldpaudit.errors import InputError, suggestion
from ldpaudit.mechanisms import standard
from ldpaudit.mechanisms.base import Encoding, Mechanism, RandomizedResponse
from ldpaudit.mechanisms.standard import Gaussian, GridResponse

__all__ = ["Encoding", "Gaussian", "GridResponse", "Mechanism", "RandomizedResponse"]

DEFAULT_MECHANISMS = ("piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential")
"""This list never grows, so a config that names none keeps its candidates in later releases."""

MECHANISMS: dict[str, type[Mechanism]] = {
    kind.name: kind
    for kind in vars(standard).values()
    if isinstance(kind, type) and issubclass(kind, Mechanism) and "name" in vars(kind)
}
ENCODINGS: dict[str, type[Encoding]] = {kind.name: kind for kind in Encoding.__subclasses__()}


def find_for_training(choice: object) -> type[Mechanism] | type[Encoding]:
    """Like `find_mechanism`, but also accept an encoding's name, as training does."""
    if isinstance(choice, str) and choice in ENCODINGS:
        return ENCODINGS[choice]
    return find_mechanism(choice, *ENCODINGS)


def find_mechanism(choice: object, *also: str) -> type[Mechanism]:
    """Look up a built-in mechanism by name, or check that a user's class is a whole one.

    `also` has further names to suggest for an unknown one.
    """
    if isinstance(choice, str):
        if choice in ENCODINGS:
            fault = f"The mechanism {choice!r} gives rows that only a model trained on them knows"
            raise InputError(f'{fault}. Name it for training, with `serve` set to "private".')
        if choice not in MECHANISMS:
            known = [*MECHANISMS, *also]
            raise InputError(f"Unknown mechanism {choice!r}. {suggestion(choice, known)}")
        return MECHANISMS[choice]
    if not (isinstance(choice, type) and issubclass(choice, Mechanism)):
        remedy = "Give a name, or a subclass of ldpaudit.Mechanism (the class, not an instance)."
        raise InputError(f"{choice!r} is not a mechanism. {remedy}")
    name = getattr(choice, "name", None)
    if inspect.isabstract(choice) or not isinstance(name, str):
        raise InputError(f"{choice.__name__} must set `name` and define `sample` and `cdf`.")
    if MECHANISMS.get(name, choice) is not choice:
        raise InputError(f"{choice.__name__} takes the built-in name {name!r}. Rename it.")
    return choice
