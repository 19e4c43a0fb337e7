"""What the readers of tree models share: laying trees out as `Nodes`, and checking saved ones.

scikit-learn, LightGBM and XGBoost store a tree as arrays by node, so their readers make `Nodes`
of each and `join` them. CatBoost and ONNX store trees in other forms, so their readers describe
one node at a time, and `build` walks the trees from their roots.

A booster does not hold an offset that it was trained with (LightGBM's `init_score`, XGBoost's
`base_margin`, CatBoost's `baseline`). The audit reads the trees alone, as `predict` does when it is
given no offset.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ldpaudit.errors import InputError
from ldpaudit.models import structure
from ldpaudit.models.base import LABELLING_FUNCTION
from ldpaudit.models.structure import Encode, Nodes, TreeEnsemble, Unreadable
from ldpaudit.numerics import Array, Floats, Ints

MOST_NODES = 5_000_000
GIVE_DTYPES = "Give a DataFrame or Parquet file with the training dtypes"
"""The remedy where a booster does not show which categories it knows."""


def join(trees: Sequence[Nodes], markers: Iterable[float] = ()) -> Nodes:
    """Lay the trees end to end. `markers` are the numbers that stand for a missing value."""
    if not trees:
        raise Unreadable("the model has no trees")

    def joined(field: str, dtype: type) -> Array:
        return np.concatenate([getattr(tree, field) for tree in trees]).astype(dtype, copy=False)

    sizes = [len(tree.feature) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    offsets = np.repeat(roots, sizes)
    honours = np.concatenate([np.full(len(tree.feature), tree.honours_markers) for tree in trees])
    return Nodes(
        feature=joined("feature", np.intp),
        threshold=joined("threshold", float),
        left=joined("left", np.intp) + offsets,
        right=joined("right", np.intp) + offsets,
        missing_left=joined("missing_left", bool),
        values=joined("values", float),
        sets={roots[i] + at: tree.sets[at] for i, tree in enumerate(trees) for at in tree.sets},
        honours_markers=honours,
        roots=roots,
        markers=tuple(sorted(markers)) if honours.any() else (),
    )


class TreeSplit(NamedTuple):
    """An inner node, as a reader describes it to `build`."""

    feature: Hashable
    """The position of an input, or any key that stands for a feature derived from the inputs."""
    threshold: float
    missing_left: bool
    left: Any
    right: Any


class Category(NamedTuple):
    """The key of a feature that comes from an input which the model looks up as a category."""

    position: int
    among: tuple[float, ...] | None = None
    """If given, the feature is 1 where the input has one of these values, and otherwise 0."""


def build(
    roots: Iterable[Any], expand: Callable[[Any], Any], leaves: Floats, categories: Iterable[int]
) -> tuple[Nodes, Sequence[Any]]:
    """Walk trees breadth first. Return their `Nodes`, and the key of each feature in those.

    A node may be any object. `expand` describes it as a `TreeSplit`, or gives a leaf's line in
    `leaves`, which has the values by leaf and score.

    `categories` are the positions of the categorical inputs. The real splits are on features
    derived from those, which may not vary on the rows that the analysis probes. So each such input
    also gets a tree of one categorical split that adds nothing, to show that it is not a number.
    """
    numbers: dict[Hashable, int] = {}
    lines: list[tuple[int, float, bool, int]] = []
    starts = []
    for root in roots:
        starts.append(len(lines))
        pending = [root]
        for node in pending:
            if isinstance(split := expand(node), TreeSplit):
                number = numbers.setdefault(split.feature, len(numbers))
                child = starts[-1] + len(pending)
                lines.append((number, split.threshold, split.missing_left, child))
                pending += (split.left, split.right)
            else:
                lines.append((-1, 0.0, False, split))
            if len(lines) > MOST_NODES:
                raise Unreadable(f"the trees have over {MOST_NODES:,} nodes")
    if not numbers:
        raise Unreadable("the model's trees have no splits")
    sets = {}
    for position in sorted(set(categories)):
        sets[len(lines)] = np.zeros(1, dtype=np.intp)
        number = numbers.setdefault(Category(position), len(numbers))
        lines += [(number, 0.0, False, len(lines) + 1), *[(-1, 0.0, False, len(leaves))] * 2]

    # The target of a split is its left child, and the target of a leaf is its line of values.
    feature, threshold, missing_left, target = map(np.array, zip(*lines, strict=True))
    left, right = np.where(feature < 0, -1, [target, target + 1])
    values = np.vstack([leaves, np.zeros(leaves.shape[1])])[np.where(feature < 0, target, -1)]
    nodes = join([Nodes(feature, threshold, left, right, missing_left, values, sets, False)])
    return replace(nodes, roots=np.array([*starts, *sets])), list(numbers)


def boosted(nodes: Nodes, encode: Encode, margins: Any, scale: float = 1.0) -> TreeEnsemble:
    """Make an ensemble whose trees add up to a margin, which times `scale` is the log-odds.

    `margins` is the library's function from prepared rows to raw scores.
    """
    return TreeEnsemble(
        nodes=replace(nodes, values=structure.single_if_two(nodes.values)),
        encode=encode,
        scores=lambda rows: structure.single_if_two(structure.output_of(margins, rows)),
        probabilities=partial(structure.logistic, scale=scale),
    )


def one_output(values: Floats, output: int, outputs: int) -> Floats:
    """Spread the leaf values of a tree that adds to one score over all scores, with zeros."""
    return np.where(np.arange(outputs) == output, values[:, None], 0.0)


def bits_set(words: Array) -> Ints:
    """Return the positions of the ones in a bitset of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def as_single(values: Floats) -> Floats:
    """Round to single precision, as most libraries do before they compare with a threshold."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(float)


def with_codes(frame: pd.DataFrame, known: Mapping[str, Any]) -> pd.DataFrame:
    """Replace each `category` column by its codes in the model's list, or NaN if not listed."""
    frame = frame.copy(deep=False)
    for name in frame.select_dtypes("category").columns:
        column = frame[name].cat
        codes = column.set_categories(known.get(name, column.categories)).cat.codes
        frame[name] = codes.where(codes >= 0)
    return frame


def check_objective(description: str, objective: str, classifying: Sequence[str]) -> None:
    """Refuse a booster whose objective is not one of those that classify."""
    if objective not in classifying:
        problem = f"The {description}'s objective is {objective!r}, so its classes are unknown."
        raise InputError(f"{problem} Give a binary or multiclass one, or {LABELLING_FUNCTION}.")


def check_tree(left: list[int], right: list[int], features: list[int], feature_count: int) -> None:
    """Raise if a saved tree's indices are out of range or form a loop. A negative child is a leaf.

    The native libraries follow the indices unchecked, and would crash the process.
    """
    inner = [child for child in (*left, *right) if child >= 0]
    is_tree = len(set(inner)) == len(inner) and all(0 < child < len(left) for child in inner)
    has_inputs = all(0 <= feature < feature_count for feature in features)
    if not (is_tree and has_inputs and len(left) == len(right) == len(features)):
        raise ValueError("a tree refers to nodes or inputs that it does not have")
