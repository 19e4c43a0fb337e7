"""Finding the class for what a user gives as a mechanism: a built-in name, or a subclass."""

import inspect

from ldpaudit.errors import InputError, suggestion
from ldpaudit.mechanisms import standard
from ldpaudit.mechanisms.base import Encoding, Mechanism

DEFAULT_MECHANISMS = ("piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential")
"""This list never grows, so a config that names none keeps its candidates in later releases."""

MECHANISMS: dict[str, type[Mechanism]] = {
    kind.name: kind
    for kind in vars(standard).values()
    if isinstance(kind, type) and issubclass(kind, Mechanism) and "name" in vars(kind)
}
ENCODINGS: dict[str, type[Encoding]] = {kind.name: kind for kind in Encoding.__subclasses__()}


def find_mechanism(choice: object) -> type[Mechanism]:
    """Look up a built-in mechanism by name, or check that a user's class is a whole one."""
    if isinstance(choice, str):
        if choice in ENCODINGS:
            raise InputError(
                f"The mechanism {choice!r} gives rows that only a model trained on them knows. "
                'Name it for training, with `serve` set to "private".'
            )
        if choice not in MECHANISMS:
            raise InputError(f"Unknown mechanism {choice!r}. {suggestion(choice, MECHANISMS)}")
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


def find_for_training(choice: object) -> type[Mechanism] | type[Encoding]:
    """Like `find_mechanism`, but also accept an encoding's name, as training does."""
    if not isinstance(choice, str):
        return find_mechanism(choice)
    known: dict[str, type[Mechanism] | type[Encoding]] = {**MECHANISMS, **ENCODINGS}
    if choice not in known:
        raise InputError(f"Unknown mechanism {choice!r}. {suggestion(choice, known)}")
    return known[choice]
