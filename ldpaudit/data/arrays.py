"""A torch Dataset as named arrays. It is read once, so a random transform is drawn once.

Arrays as table columns: one column per element, in row-major order.

Named arrays from `.npz` files, mappings and `(x, y)` pairs. Pickled data is never loaded.
"""

import io
import math
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.readers import base as limits
from ldpaudit.data.readers import headers
from ldpaudit.data.readers.base import ReadContext
from ldpaudit.errors import InputError, Problems, describe, listing
from ldpaudit.numerics import Array

Shape = tuple[int, ...]

_LEAST_PIXELS = 256


def element_names(name: str, shape: Shape) -> list[str]:
    """`x[0,0]`, `x[0,1]` and so on. An array with one value per row keeps its own name."""
    if math.prod(shape) == 1:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


@dataclass(frozen=True)
class Layout:
    """Which columns make up which array. It is empty for a table that did not come from arrays."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """The shape of one row of each array."""

    def __bool__(self) -> bool:
        return bool(self.shapes)

    @cached_property
    def wide(self) -> dict[str, list[str]]:
        """The columns of each array that has several elements."""
        several = {name: shape for name, shape in self.shapes.items() if math.prod(shape) > 1}
        return {name: element_names(name, shape) for name, shape in several.items()}

    @cached_property
    def pixels(self) -> frozenset[str]:
        """The columns of the arrays that are images: large, and with several axes to a row."""
        images = [n for n, s in self.shapes.items() if len(s) > 1 and math.prod(s) >= _LEAST_PIXELS]
        return frozenset(self.columns(images))

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {column: name for name, columns in self.wide.items() for column in columns}

    def columns(self, names: Iterable[str]) -> list[str]:
        return [column for name in names for column in self.wide.get(name, [name])]

    def gather(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """The columns under the names that the user knows them by."""
        found: dict[str, list[str]] = {}
        for column in columns:
            found.setdefault(self._owners.get(column, column), []).append(column)
        return found

    def only(self, names: Iterable[str]) -> "Layout":
        """The layout of some of the arrays, in the order given."""
        return Layout({name: self.shapes[name] for name in names if name in self.shapes})


_SUFFIXES = ("_test", "_train")


def open_npz(content: bytes, source: str) -> Mapping[str, Any]:
    """The file's arrays, each read only when it is asked for."""
    try:
        arrays = np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False)
    except (zipfile.BadZipFile, ValueError, OSError, EOFError, NotImplementedError) as error:
        raise InputError(
            f"{source} cannot be read as an .npz file ({describe(error)}). It may be cut short: "
            "save it again with numpy.savez."
        ) from None
    members = arrays.zip.infolist() if arrays.zip else []
    limits.check_bytes(sum(member.file_size for member in members), source)
    return arrays


class Respelled(Mapping[str, Any]):
    """The same arrays, with `X_test` going by `x_test` where `x` is needed. None is read here."""

    def __init__(self, arrays: Mapping[str, Any], context: ReadContext) -> None:
        stored = list(arrays)
        wanted = [
            name + end
            for name in context.names
            for end in ("", *_SUFFIXES)
            if name + end in stored or not any(name + e in stored for e in ("", *_SUFFIXES))
        ]
        self._arrays = arrays
        self._stored = dict(zip(headers.respelled(stored, wanted, context), stored, strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._arrays[self._stored[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def _is_split(stored: Sequence[str], names: Sequence[str]) -> bool:
    """Whether suffixes mark roles. The label tells, as `blood_test` may be an ordinary name."""
    stem = "".join(names[:1]).removesuffix("_test").removesuffix("_train")
    return any(stem + suffix in stored for suffix in _SUFFIXES)


def offered_names(stored: Sequence[str], names: Sequence[str], role: str) -> list[str]:
    suffix = f"_{role}" if _is_split(stored, names) else ""
    return list(dict.fromkeys(key.removesuffix(suffix) for key in stored))


def _keys(stored: Sequence[str], names: Sequence[str], role: str, source: str) -> dict[str, str]:
    """The array behind each name. Training takes `x_train` also where `x_test` is named."""
    split, keys = _is_split(stored, names), {}
    for name in names:
        stem = name.removesuffix("_test") if role == "train" else name
        choices = (f"{name}_{role}", f"{stem}_{role}", stem, name) if split else (name,)
        if present := [key for key in choices if key in stored]:
            keys[name] = present[0]
    if not keys:
        raise InputError(
            f"{source} has none of the arrays {listing(dict.fromkeys(names))}. It holds "
            f"{listing(stored, most=20) or 'no arrays'}."
        )
    mixed = split and all(any(key.endswith(end) for key in keys.values()) for end in _SUFFIXES)
    if mixed or len(set(keys.values())) < len(keys):
        raise InputError(
            f"{source}: the names {listing(keys)} stand for {listing(keys.values())}, which mixes "
            "test and training arrays or takes one twice. Name them all without the suffix, or "
            "all with the same one."
        )
    return keys


def flatten(
    arrays: Mapping[str, Any], names: Sequence[str], role: str, source: str
) -> tuple[pd.DataFrame, Layout]:
    """Those of the named arrays that exist, side by side as stored. The label is named first."""
    stored = list(arrays)
    keys = _keys(stored, names, role, source)
    problems, found = Problems(), {}
    for name in sorted(keys, key=lambda name: stored.index(keys[name])):
        with problems.collect(f"{source}: the array {keys[name]!r} "):
            found[name] = _checked(_load(arrays, keys[name]))
    if len({len(array) for array in found.values()}) > 1:
        lengths = ", ".join(f"{keys[name]!r} has {len(array)}" for name, array in found.items())
        problems.add(
            f"{source}: the arrays have different numbers of rows ({lengths}). Give each one "
            "entry per person along its first axis."
        )
    problems.raise_if_any()
    blocks = []
    for name, array in found.items():
        columns = element_names(name, array.shape[1:])
        # Images are read row by row, and everything else column by column.
        is_image = bool(Layout({name: array.shape[1:]}).pixels)
        cells = np.array(array.reshape(len(array), len(columns)), order="C" if is_image else "F")
        blocks.append(pd.DataFrame(cells, columns=columns, copy=False))
    return pd.concat(blocks, axis=1), Layout({name: a.shape[1:] for name, a in found.items()})


def _load(arrays: Mapping[str, Any], key: str) -> Array:
    try:
        value = arrays[key]
    except Exception as error:  # A damaged member fails in zlib, zipfile or numpy's own parser.
        if "allow_pickle" in str(error):
            raise InputError(
                "has the dtype object. Reading it could run code, so it is never loaded. Save it "
                "with a numeric or text dtype."
            ) from None
        raise InputError(f"cannot be read ({describe(error)}). Save the file again.") from None
    if isinstance(value, pd.DataFrame):
        raise InputError(
            "is a DataFrame, whose column names would be lost. Give one DataFrame that also "
            "holds the label, or give its `to_numpy()`."
        )
    if np.ma.is_masked(value):
        raise InputError("has masked values. Fill them with NaN, which counts as missing.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"is not a regular array ({describe(error)}). Give a numpy array whose rows all have "
            "the same shape."
        ) from None


def _checked(array: Array) -> Array:
    """The array in a dtype that pandas can work on."""
    kind = array.dtype.kind
    words = kind == "O" and array.ndim == 1 and pd.api.types.infer_dtype(array) == "string"
    if kind not in "biufUS" and not words:
        raise InputError(
            f"has the dtype {array.dtype}. Give a dense array of numbers, booleans or text, whose "
            "rows all have the same shape."
        )
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise InputError(f"has the shape {array.shape}. Give it a value, or several, for each row.")
    if kind == "S":
        return np.char.decode(array, "utf-8", "backslashreplace")
    if kind == "f" and array.itemsize != 4:
        return array.astype(np.float64, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


_NAMES = ("x", "y", "group")


def is_dataset(source: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.Dataset)


def dataset_arrays(dataset: Any, source: str) -> dict[str, Array]:
    """`x`, `y` and, where the items have a third part, `group`."""
    torch = sys.modules["torch"]
    streamed = isinstance(dataset, torch.utils.data.IterableDataset)
    items: list[list[Array]] = []
    try:  # The Dataset is the user's code, and may raise anything.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for item in dataset if streamed else (dataset[row] for row in range(len(dataset))):
                parts = item if isinstance(item, tuple | list) else ()
                parts = [p.detach().cpu().numpy() if torch.is_tensor(p) else p for p in parts]
                # Copied, since a Dataset may fill the same buffer for every item.
                items.append(list(map(np.array, parts)))
                if len(parts) not in (2, 3):
                    break
            else:
                stacked = list(map(np.stack, zip(*items, strict=True)))
    except Exception as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give a Dataset with a length whose "
            "items all have the same parts, in the same shapes."
        ) from error
    if not items:
        raise InputError(f"{source} is empty: it has no items. Give a Dataset with data.")
    if len(items[-1]) not in (2, 3):
        raise InputError(f"{source}: item {len(items) - 1} is not (x, y) or (x, y, group).")
    return dict(zip(_NAMES, stacked, strict=False))
