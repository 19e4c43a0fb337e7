"""Named arrays as a table: from `.npz` files, mappings, `(x, y)` pairs and torch Datasets.

The audit works on columns, so each element of an array becomes a column, in row-major order. A
`Layout` remembers which columns belong together, so that the model gets its array back and the
report can use the array's name. Pickled data is never loaded.

The first axis of an array is the rows, and NaN is a missing value. Only the arrays that the audit
names are read. Nothing is scaled, so bytes keep the range from 0 to 255.
"""

import io
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.readers import base, typed_formats
from ldpaudit.errors import InputError, Problems, describe, listing
from ldpaudit.numerics import Array

Shape = tuple[int, ...]

_LEAST_PIXELS = 256
_SUFFIXES = ("_test", "_train")
_REMEDY = "Give a dense array of numbers, booleans or text, whose rows all have the same shape."


def element_names(name: str, shape: Shape) -> list[str]:
    """Name an array's columns `x[0,0]`, `x[0,1]` and so on, or just `x` if it has only one."""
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
        """Expand the names of arrays into those of their columns. Other names stay."""
        return [column for name in names for column in self.wide.get(name, [name])]

    def gather(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """Group columns under the names that the user knows: an element goes under its array."""
        by_array: dict[str, list[str]] = {}
        for column in columns:
            by_array.setdefault(self._owners.get(column, column), []).append(column)
        return by_array

    def only(self, names: Iterable[str]) -> "Layout":
        """Return the layout of some of the arrays, in the order given."""
        return Layout({name: self.shapes[name] for name in names if name in self.shapes})


def open_npz(content: bytes, source: str) -> Mapping[str, Any]:
    """Open an `.npz` file, whose arrays are then each read only when asked for."""
    with base.parsing(source, "an .npz file"):
        arrays = np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False)
    members = arrays.zip.infolist() if arrays.zip else []
    base.check_bytes(sum(member.file_size for member in members), source)
    return arrays


class NamedArrays:
    """A source's arrays, looked up by the names that the audit uses. Each is read on demand.

    A stored `X` answers to `x`. If the label's array ends in `_test` or `_train`, the source holds
    both sets, and `x` stands for `x_test` or `x_train` according to `role`. Only the label can
    tell, since `blood_test` may be an ordinary name.
    """

    def __init__(self, arrays: Mapping[str, Any], role: str, context: base.ReadContext) -> None:
        self._arrays, self._role, self._source = arrays, role, context.source
        stored, wanted = list(arrays), []
        for name in context.names:
            spellings = [name + end for end in ("", *_SUFFIXES)]
            wanted += [key for key in spellings if key in stored] or spellings
        self._stored = dict(zip(base.respelled(stored, wanted, context), stored, strict=True))
        label = "".join(context.names[:1]).removesuffix("_test").removesuffix("_train")
        self._has_both = any(label + suffix in self._stored for suffix in _SUFFIXES)
        suffix = f"_{role}" if self._has_both else ""
        self.offered = list(dict.fromkeys(key.removesuffix(suffix) for key in self._stored))

    def as_columns(self, names: Sequence[str]) -> tuple[pd.DataFrame, Layout]:
        """Put those of the named arrays that exist side by side, in the order they are stored."""
        keys, order = self._keys(names), list(self._stored)
        problems, arrays = Problems(), {}
        for name in sorted(keys, key=lambda name: order.index(keys[name])):
            with problems.collect(f"{self._source}: the array {keys[name]!r} "):
                arrays[name] = _load(self._arrays, self._stored[keys[name]])
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{keys[n]!r} has {len(array)}" for n, array in arrays.items())
            problems.add(
                f"{self._source}: the arrays have different numbers of rows ({lengths}). Give each "
                "one entry per person along its first axis."
            )
        problems.raise_if_any()
        layout, blocks = Layout({name: array.shape[1:] for name, array in arrays.items()}), []
        for name, array in arrays.items():
            columns = layout.columns([name])
            # Images are read row by row, and everything else column by column.
            memory_order: Any = "C" if columns[0] in layout.pixels else "F"
            cells = np.array(array.reshape(len(array), len(columns)), order=memory_order)
            blocks.append(pd.DataFrame(cells, columns=columns, copy=False))
        return pd.concat(blocks, axis=1), layout

    def _keys(self, names: Sequence[str]) -> dict[str, str]:
        """Find the array behind each name. Training takes `x_train` even if `x_test` is named."""
        keys, role = {}, self._role
        for name in names:
            stem = name.removesuffix("_test") if role == "train" else name
            choices = [f"{name}_{role}", f"{stem}_{role}", stem, name] if self._has_both else [name]
            if present := [key for key in choices if key in self._stored]:
                keys[name] = present[0]
        if not keys:
            raise InputError(
                f"{self._source} has none of the arrays {listing(dict.fromkeys(names))}. It holds "
                f"{listing(self._stored, most=20) or 'no arrays'}."
            )
        is_mixed = all(any(key.endswith(end) for key in keys.values()) for end in _SUFFIXES)
        if (self._has_both and is_mixed) or len(set(keys.values())) < len(keys):
            raise InputError(
                f"{self._source}: {listing(keys)} stand for {listing(keys.values())}, which mixes "
                "test and training arrays or takes one twice. Give all the same suffix, or none."
            )
        return keys


def _load(arrays: Mapping[str, Any], key: str) -> Array:
    """Read and check one array. An error's text continues a sentence that names the array."""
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
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"is not a regular array ({describe(error)}). {_REMEDY}") from None
    kind = array.dtype.kind
    words = kind == "O" and array.ndim == 1 and pd.api.types.infer_dtype(array) == "string"
    if kind not in "biufUS" and not words:
        raise InputError(f"has the dtype {array.dtype}. {_REMEDY}")
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise InputError(f"has the shape {array.shape}. Give it a value, or several, for each row.")
    is_double = kind == "f" and array.itemsize != 4
    return array.astype(np.float64, copy=False) if is_double else typed_formats.for_pandas(array)


def is_dataset(source: object) -> bool:
    """Whether it is a torch Dataset. This never imports torch."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.Dataset)


def dataset_arrays(dataset: Any, source: str) -> dict[str, Array]:
    """Read a torch Dataset into the arrays `x`, `y` and, for items of three parts, `group`.

    It must fit in memory. It is read once under a fixed seed, so a random transform is drawn once
    and is repeatable.
    """
    torch = sys.modules["torch"]
    streamed = isinstance(dataset, torch.utils.data.IterableDataset)
    items: list[list[Array]] = []
    try:  # The Dataset is the user's code, and may raise anything.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for item in dataset if streamed else (dataset[row] for row in range(len(dataset))):
                parts = item if isinstance(item, tuple | list) else ()
                parts = [p.detach().cpu().numpy() if torch.is_tensor(p) else p for p in parts]
                if len(parts) not in (2, 3):
                    raise TypeError(f"item {len(items)} is not (x, y) or (x, y, group)")
                # Copied, since a Dataset may fill the same buffer for every item.
                items.append(list(map(np.array, parts)))
        stacked = list(map(np.stack, zip(*items, strict=True)))
    except Exception as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give a Dataset with a length whose "
            "items all have the same parts, in the same shapes."
        ) from error
    if not items:
        raise InputError(f"{source} is empty: it has no items. Give a Dataset with data.")
    return dict(zip(("x", "y", "group"), stacked, strict=False))
