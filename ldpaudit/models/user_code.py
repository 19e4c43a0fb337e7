"""Importing the user's own modules. Callers make sure first that the user trusts them."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ldpaudit.errors import InputError, describe

_imported: set[str] = set()


def make_importable(folder: Path) -> None:
    """Last on the path, so that it hides no library; and for good, as workers inherit the path."""
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)
    importlib.invalidate_caches()


def call(name: str, folder: Path, role: str) -> Any:
    """What the function `module:function` returns."""
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        raise InputError(
            f"The {role} is {name!r}. Write it as module:function, such as 'train:build' for the "
            "function build in train.py beside the config."
        )
    make_importable(folder)
    entry = str(folder.resolve())
    _make_way(module.partition(".")[0], entry, role)
    sys.path.insert(0, entry)
    try:
        return getattr(importlib.import_module(module), function)()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {role} {name!r} failed ({describe(error)}). It must be a function without "
            f"arguments, in a module that is installed or lies in {entry}."
        ) from error
    finally:
        sys.path.remove(entry)


def _make_way(top: str, folder: str, role: str) -> None:
    """Python would hand back a module of the same name that it already has."""
    own = PathFinder.find_spec(top, [folder])
    if own is None or own.origin is None:
        return
    if top in sys.modules and getattr(sys.modules[top], "__file__", None) != own.origin:
        if top not in _imported:
            raise InputError(
                f"The {role}'s module {top!r} has the name of one that is in use. Rename it."
            )
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    _imported.add(top)
