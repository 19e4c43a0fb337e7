"""Compiles the kernels with numba, and caches the compiled code where that is possible.

The first audit that needs the kernels takes about ten seconds longer, and each later process half a
second. The compiled code is kept in the package's folder or, if that is read-only, in the user's
cache; `NUMBA_CACHE_DIR` names another place. A damaged cache is written anew. With nowhere to
write, or a full disk, every process compiles for itself.

numba's cache notices a change in a kernel's own file only, so a kernel never calls one from another
file.
"""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# What reading a cache file raises when it is unreadable, cut short or overwritten, or when an
# older release left it and it names a class or a module that is gone.
_DAMAGED = (OSError, EOFError, UnpicklingError, ValueError, AttributeError, ImportError)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """The cache only saves time, so a kernel that it cannot load or store is compiled."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except _DAMAGED:
            with suppress(OSError):
                self.flush()  # An empty index lets the newly compiled kernel be stored.
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except _DAMAGED:
            # numba writes the index first, which may now name the code of an older source file.
            with suppress(OSError):
                self.flush()


def compiled(function: Kernel, **options: Any) -> Kernel:
    """Mark a function to be compiled on first use.

    The code is cached beside the source or, failing that, in the user's cache folder.
    """
    kernel = njit(function, error_model="numpy", **options)
    with suppress(RuntimeError, OSError):  # Neither is writable, so each process compiles.
        kernel._cache = _OptionalCache(function)  # `cache=True` sets this to numba's own class.
    return cast(Kernel, kernel)


def inner(function: Kernel) -> Kernel:
    """Compile a kernel that allocates nothing. Counting references would double its time."""
    return compiled(function, _nrt=False)
