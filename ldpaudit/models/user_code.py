"""Importing and running the user's code: factories, recipes, `preprocess` and the model's classes.

A config names a function as `module:function`, and the module may lie beside the config. That
folder is on `sys.path` only while the code runs, so that it cannot affect the rest of the process.
Importing runs code, so callers first make sure that the user trusts it. Modules from that folder
go to the workers with the model, so what they use at module level must be picklable.
"""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ldpaudit.errors import AuditError, InputError, describe

_imported: set[str] = set()
"""The top-level modules that `find` has imported from a user's folder."""


@contextmanager
def importable(folders: Sequence[Path], *, first: bool = False) -> Iterator[None]:
    """Put the folders on `sys.path` within the block: last, to hide no library, unless `first`.

    Workers cannot import a module that came from these folders, so cloudpickle is told to send it
    along by value.
    """
    entries = [str(folder) for folder in folders if first or str(folder) not in sys.path]
    place = 0 if first else len(sys.path)
    sys.path[place:place], before = entries, set(sys.modules) if entries else set()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
            for name in sys.modules.keys() - before:
                if "." not in name and _lies_at(sys.modules[name], Path(entry, name)):
                    cloudpickle.register_pickle_by_value(sys.modules[name])


def _lies_at(module: ModuleType, place: Path) -> bool:
    is_file = getattr(module, "__file__", None) == f"{place}.py"
    return is_file or str(place) in getattr(module, "__path__", ())


@contextmanager
def running(failure: str, advice: str, folders: Sequence[Path] = ()) -> Iterator[None]:
    """Run the user's code with `folders` importable, and turn its errors into an `InputError`.

    The message is `failure`, then the error with any rows of data hidden, then `advice`.
    """
    try:
        with importable(folders):
            yield
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure} ({describe(error)}). {advice}") from error


def is_name(text: str) -> bool:
    """Check whether the text has the form `module:function`."""
    module, _, function = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), function))


def name_of(function: Any) -> str:
    """Name a function, a callable object or a `module:function` in a message."""
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def find(name: str, folder: Path, role: str) -> tuple[ModuleType, Any]:
    """Import `module:function`, looking in `folder` first, and return the module and function.

    `role` is the config key that gave the name, for error messages.
    """
    if not is_name(name):
        example = f"'train:build' for the function build in {folder / 'train.py'}"
        raise InputError(f"The {role} is {name!r}. Write it as module:function, such as {example}.")
    module_name, _, function = name.partition(":")
    folder = folder.resolve()
    _forget_namesake(module_name.partition(".")[0], folder, role)
    advice = f"It must be a function in a module that is installed or lies in {folder}."
    with running(f"The {role} {name!r} failed", advice), importable([folder], first=True):
        module = importlib.import_module(module_name)
        return module, getattr(module, function)


def call(function: Any, role: str, folder: Path = Path()) -> Any:
    """Call a function without arguments. A `module:function` is first imported from `folder`."""
    failure, folders = f"The {role} {name_of(function)!r} failed", []
    if isinstance(function, str):
        function, folders = find(function, folder, role)[1], [folder.resolve()]
    advice = "It must be a function without arguments."
    with running(failure, advice), importable(folders, first=True):
        return function()


def _forget_namesake(name: str, folder: Path, role: str) -> None:
    """Make sure that importing `name` gives the folder's module, and not one loaded earlier.

    A module from another config's folder is unloaded. Any other is in use, which is an error.
    """
    spec = PathFinder.find_spec(name, [str(folder)])
    if spec is None or spec.origin is None:
        return
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != spec.origin:
        if name not in _imported:
            raise InputError(f"The {role}'s module {name!r} is named like one in use. Rename it.")
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
            del sys.modules[loaded]
    _imported.add(name)
