"""Scorers behind their transformers, and how their scores choose a class.

Why a model cannot be read, and which errors of other code say so.

Rows on their way through a model: prepared, as floats, and as scores.

Decision trees in one form for all libraries.

What gives a model's scores from prepared rows: trees, a linear head or a network.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, softmax

from ldpaudit.errors import describe
from ldpaudit.numerics import Array, Bools, Floats, Ints

_OWN_OBJECTS = ("ldpaudit", "builtins", "numpy", "pandas", "scipy")


class Unreadable(Exception):
    """Why no exact analysis applies, as a clause for the result."""


class ReadFailure(Unreadable):
    """A model of a kind that is understood failed when it was taken apart."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the model could not be read ({describe(error, cells=0)})")


def call_user_model(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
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


def apply(steps: Sequence[Any], rows: Any) -> Any:
    for step in steps:
        rows = call_user_model(step.transform, rows)
    return rows


def with_codes(frame: pd.DataFrame, known: Mapping[str, Any]) -> pd.DataFrame:
    """Each `category` column as its codes in the model's list, with NaN for any other value."""
    frame = frame.copy(deep=False)
    for name in frame.select_dtypes("category").columns:
        column = frame[name].cat
        codes = column.set_categories(known.get(name, column.categories)).cat.codes
        frame[name] = codes.where(codes >= 0)
    return frame


def dense(prepared: Any, features: Ints | None = None) -> Floats:
    """Prepared rows as floats, all features or some."""
    chosen = slice(None) if features is None else features
    if sparse.issparse(prepared):
        return prepared.tocsr()[:, chosen].toarray().astype(float)
    if isinstance(prepared, pd.DataFrame):
        return call_user_model(prepared.iloc[:, chosen].to_numpy, dtype=float, na_value=np.nan)
    return call_user_model(np.asarray(prepared)[:, chosen].astype, float)


def as_single(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(float)


def by_row(scores: Any) -> Floats:
    return np.asarray(scores, dtype=float).reshape(len(scores), -1)


@dataclass(frozen=True)
class Nodes:
    """Decision trees as flat arrays. A value goes left when it is at most the threshold."""

    feature: Ints
    """-1 at a leaf."""
    threshold: Floats
    left: Ints
    right: Ints
    missing_left: Bools
    honours_markers: Bools
    """Whether the split takes each of the `markers` for a missing value."""
    category_set: Ints
    """For a split on categories, its line of `sets`; else -1."""
    values: Floats
    """What each leaf adds to each score."""
    roots: Ints
    sets: Sequence[Ints]
    """The categories that go left."""
    markers: tuple[float, ...] = ()
    """The numbers that stand for a missing value, in rising order."""

    @classmethod
    def tree(
        cls,
        *,
        feature: Array,
        threshold: Array,
        left: Array,
        right: Array,
        missing_left: Array,
        values: Array,
        honours_markers: Array | bool = True,
        sets: Mapping[int, Ints] | None = None,
    ) -> Self:
        """One tree, whose root is its first node. `sets` is by node."""
        category_set = np.full(len(feature), -1)
        category_set[list(sets or {})] = np.arange(len(sets or {}))
        return cls(
            feature=np.asarray(feature, dtype=np.intp),
            threshold=np.asarray(threshold, dtype=float),
            left=np.asarray(left, dtype=np.intp),
            right=np.asarray(right, dtype=np.intp),
            missing_left=np.asarray(missing_left, dtype=bool),
            honours_markers=np.full(len(feature), honours_markers),
            category_set=category_set,
            values=np.asarray(values, dtype=float),
            roots=np.zeros(1, dtype=np.intp),
            sets=list((sets or {}).values()),
        )

    @classmethod
    def joined(cls, trees: Sequence[Self], markers: Iterable[float] = ()) -> Self:
        if not trees:
            raise Unreadable("the model has no trees")
        arrays = {
            field.name: np.concatenate([getattr(tree, field.name) for tree in trees])
            for field in fields(cls)
            if field.name not in ("sets", "markers")
        }
        sizes = [len(tree.feature) for tree in trees]
        arrays["roots"] = np.cumsum([0, *sizes[:-1]])
        for child in ("left", "right"):
            arrays[child] += np.repeat(arrays["roots"], sizes)
        earlier_sets = np.repeat(np.cumsum([0, *(len(tree.sets) for tree in trees[:-1])]), sizes)
        arrays["category_set"] += np.where(arrays["category_set"] < 0, 0, earlier_sets)
        return cls(
            **arrays,
            sets=[members for tree in trees for members in tree.sets],
            markers=tuple(sorted(markers)) if arrays["honours_markers"].any() else (),
        )

    @cached_property
    def membership(self) -> Bools:
        """The last column stands for every category that no set holds."""
        width = max(int(members.max(initial=0)) for members in self.sets) + 2
        table = np.zeros((len(self.sets), width), dtype=bool)
        for line, members in zip(table, self.sets, strict=True):
            line[members] = True
        return table

    def goes_left(self, nodes: Ints, values: Floats) -> Bools:
        """`nodes` may be a column, with a line of values for each."""
        left, missing = values <= self.threshold[nodes], np.isnan(values)
        if self.sets:
            lines = np.broadcast_to(self.category_set[nodes], values.shape)
            at = (lines >= 0) & ~missing
            codes = np.clip(values[at], -1, self.membership.shape[1] - 1).astype(np.intp)
            left[at] = self.membership[lines[at], codes]
        for marker in self.markers:
            missing |= self.honours_markers[nodes] & (values == marker)
        if missing.any():
            np.copyto(left, self.missing_left[nodes], where=missing)
        return left


def one_output(values: Array, output: int, outputs: int) -> Floats:
    """Leaf values of a tree that adds to a single score."""
    spread = np.zeros((len(values), outputs))
    spread[:, output] = values
    return spread


def bits_set(words: Array) -> Ints:
    """The positions of the ones in a bitset of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


@dataclass(frozen=True, kw_only=True)
class ScoreFunction:
    """Two classes have one score, which rises with the second. More have one each."""

    scores: Callable[[Any], Floats]
    """The library's own answer for prepared rows, by row and score."""
    probabilities: Callable[[Floats], Floats] | None
    """From scores, by row and class; None where that link is not known."""
    threshold: float = 0.0
    """The single score at which the prediction changes."""
    votes: bool = False
    """Whether scores are sums of class shares, as in a forest, and so start from 0."""
    single_precision: bool = False


@dataclass(frozen=True, kw_only=True)
class TreeEnsemble(ScoreFunction):
    nodes: Nodes
    encode: Callable[[Any, Ints], Floats]
    """Some features of prepared rows, exactly as the splits compare them."""


@dataclass(frozen=True, kw_only=True)
class LinearHead(ScoreFunction):
    weights: Floats
    """By score and feature."""


@dataclass(frozen=True)
class Layer:
    weights: Floats
    """By input and unit."""
    bias: Floats
    leak: Floats
    """Each unit's slope below 0: 0 for a ReLU, and 1 where there is no activation."""


def forward(layers: Sequence[Layer], features: Floats) -> Floats:
    """In the precision of the features."""
    dtype = features.dtype
    for layer in layers:
        features = features @ layer.weights.astype(dtype) + layer.bias.astype(dtype)
        features = np.maximum(features, 0) + layer.leak.astype(dtype) * np.minimum(features, 0)
    return features


@dataclass(frozen=True, kw_only=True)
class Network(ScoreFunction):
    """Its last layer gives the scores. Two classes may have one each."""

    layers: tuple[Layer, ...]
    labels: Sequence[Any]
    """What the model answers for each class."""

    @classmethod
    def of(cls, layers: Sequence[Layer], dtype: str, labels: Iterable[Any]) -> Self:
        if dtype not in ("float32", "float64"):
            raise Unreadable(f"the network computes in {dtype}, which rounds too much")
        return cls(
            layers=tuple(layers),
            single_precision=dtype == "float32",
            labels=list(labels),
            scores=lambda rows: forward(layers, dense(rows)),
            probabilities=logistic(),
        )


def boosted(
    nodes: Nodes,
    encode: Callable[[Any, Ints], Floats],
    margins: Callable[[Any], Any],
    scale: float = 1.0,
    *,
    single_precision: bool = False,
) -> TreeEnsemble:
    """Trees that add up log-odds. Where two classes have a score each, the difference decides."""
    paired = nodes.values.shape[1] == 2

    def scores(rows: Any) -> Floats:
        found = by_row(call_user_model(margins, rows))
        return np.diff(found) if paired else found

    return TreeEnsemble(
        nodes=replace(nodes, values=np.diff(nodes.values)) if paired else nodes,
        encode=encode,
        scores=scores,
        probabilities=logistic(scale),
        single_precision=single_precision,
    )


def logistic(scale: float = 1.0) -> Callable[[Floats], Floats]:
    """The link of log-odds: a sigmoid for one score, a softmax for several."""

    def link(scores: Floats) -> Floats:
        if scores.shape[1] > 1:
            return softmax(scale * scores, axis=1)
        second = expit(scale * scores)
        return np.hstack([1 - second, second])

    return link


Link = Callable[[Sequence[Floats]], Floats]
"""From each member's scores, by row."""


@dataclass(frozen=True)
class Member:
    """Trees, a linear head or a network, behind the transformers that prepare their features."""

    steps: tuple[Any, ...]
    scorer: ScoreFunction


@dataclass(frozen=True)
class Structure:
    """One member, or several of one kind, and how their scores choose a class."""

    members: tuple[Member, ...]
    link: Link | None = None
    """To merits by row and class, the greatest of which wins. None where the scores decide."""

    @property
    def plain(self) -> bool:
        return self.link is None

    def merits(self, scores: Sequence[Floats]) -> Floats:
        if self.link:
            return self.link(scores)
        (own,), threshold = scores, self.members[0].scorer.threshold
        return own if own.shape[1] > 1 else np.hstack([np.full_like(own, threshold), own])


def read_member(
    readers: Mapping[str, Callable[[Any, Any], ScoreFunction | None]],
    model: Any,
    sample: Any,
    steps: tuple[Any, ...] = (),
) -> Structure:
    """`readers` are by library. A user's subclass has none: it may predict in a way of its own."""
    kind, prepared = type(model), apply(steps, sample)
    reader = readers.get(kind.__module__.partition(".")[0])
    with library_insides():
        scorer = reader(model, prepared) if reader else None
    if scorer is None:
        raise Unreadable(f"{kind.__name__} is not a tree or linear model that is understood")
    return Structure((Member(steps, scorer),))
