"""Why a model cannot be read, and which errors of other code say so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ldpaudit.errors import describe

_OWN_OBJECTS = ("ldpaudit", "builtins", "numpy", "pandas", "scipy")


class Unreadable(Exception):
    """Why no exact analysis applies, as a clause for the result."""


class ReadFailure(Unreadable):
    """A model of a kind that is understood failed when it was taken apart."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the model could not be read ({describe(error, cells=0)})")


def foreign(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a part of the user's model, which may refuse made-up rows with any error."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        raise ReadFailure(error) from error


@contextmanager
def library_insides() -> Iterator[None]:
    """Another version of a library may lack an attribute of its objects, or a saved field."""
    try:
        yield
    except (KeyError, ValueError) as error:
        raise ReadFailure(error) from error
    except AttributeError as error:
        if type(error.obj).__module__.partition(".")[0] in _OWN_OBJECTS:
            raise
        raise ReadFailure(error) from error
