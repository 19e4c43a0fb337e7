"""Finding what the modules of a folder declare, so that adding a file is all that it takes."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType


def members_of(package: ModuleType) -> Iterator[object]:
    """Import a package's modules in alphabetical order, and yield their public values."""
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        members = vars(import_module(module.name))
        yield from (value for name, value in members.items() if not name.startswith("_"))
