"""A torch Dataset as named arrays. It is read once, so a random transform is drawn once."""

import sys
from itertools import count
from typing import Any

import numpy as np

from ldpaudit.arrays import Array
from ldpaudit.errors import InputError, describe

_NAMES = ("x", "y", "group")


def is_dataset(source: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.Dataset)


def dataset_arrays(dataset: Any, source: str) -> dict[str, Array]:
    """`x`, `y` and, where the items have a third part, `group`."""
    torch = sys.modules["torch"]
    streamed = isinstance(dataset, torch.utils.data.IterableDataset)
    parts: list[list[Array]] = []
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            items = dataset if streamed else (dataset[row] for row in range(len(dataset)))
            for row, item in zip(count(), items):
                if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                    raise InputError(f"{source}: item {row} is not (x, y) or (x, y, group).")
                parts = parts or [[] for _ in item]
                for part, value in zip(parts, item, strict=True):
                    is_tensor = isinstance(value, torch.Tensor)
                    # Copied, since a Dataset may fill the same buffer for every item.
                    part.append(np.array(value.detach().cpu().numpy() if is_tensor else value))
        arrays = dict(zip(_NAMES, map(np.stack, parts), strict=False))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give a Dataset with a length whose "
            "items all have the same parts, in the same shapes."
        ) from error
    if not arrays:
        raise InputError(f"{source} is empty: it has no items. Give a Dataset with data.")
    return arrays
