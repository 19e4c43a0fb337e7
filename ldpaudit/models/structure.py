"""The inside of a model, in one form for all libraries, as the exact methods read it.

    rows -> transformers -> score function -> link -> class

A score function is a tree ensemble, a linear head or a ReLU network. With the transformers in front
of it, it is a `Member`. A `Structure` has one member, or several for a calibrated model, and says
how their scores choose a class. A model that does not fit this form raises `Unreadable`, and the
audit then enumerates or samples it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, logit, softmax

from ldpaudit.errors import describe
from ldpaudit.numerics import Array, Bools, Floats, Ints

_STABLE_LIBRARIES = ("ldpaudit", "builtins", "numpy", "pandas", "scipy")
"""An attribute that is missing from one of their objects is our bug, and not a version's change."""
_LINK_TOLERANCE = 1e-5
"""How far a link may be from the library's probabilities, which may be in single precision."""


class Unreadable(Exception):
    """No exact analysis applies to the model. The message is a clause that the result quotes."""


class ReadFailure(Unreadable):
    """A model of a supported kind raised an error while it was being read."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the model could not be read ({describe(error, cells=0)})")


def call_user_model(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a part of the user's model, and turn any error into a `ReadFailure`.

    The exact methods probe with made-up rows, which a model may refuse with any error.
    """
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        raise ReadFailure(error) from error


@contextmanager
def library_internals() -> Iterator[None]:
    """Raise a `ReadFailure` if a library's version lacks a private attribute or a saved field."""
    try:
        yield
    except (KeyError, ValueError) as error:
        raise ReadFailure(error) from error
    except AttributeError as error:
        if type(error.obj).__module__.partition(".")[0] in _STABLE_LIBRARIES:
            raise
        raise ReadFailure(error) from error


class Effect(Enum):
    """How a step's outputs depend on its inputs. All but `MIXES` make each from a single input."""

    AFFINE = auto()
    MONOTONE = auto()
    BINS = auto()
    """Constant on each of some intervals, and different between them."""
    ENCODES = auto()
    """Looks the value up as a category, which makes sense for a number once it has been binned."""
    MIXES = auto()
    """Affine in several inputs."""


@dataclass(frozen=True, eq=False)
class Step:
    """A transformer from outside scikit-learn, such as an ONNX node, with its effect stated."""

    name: str
    effect: Effect | None
    transform: Callable[[Any], Any]
    branches: Sequence[tuple["Step", ...]] = ()
    """The chains that all get its input, and whose outputs it lays side by side."""


def apply(steps: Sequence[Any], rows: Any) -> Any:
    """Pass rows through transformers in order. The outcome is called the prepared rows."""
    for step in steps:
        rows = call_user_model(step.transform, rows)
    return rows


def dense(prepared: Any, features: Ints | None = None) -> Floats:
    """Convert a frame, an array or a sparse matrix to floats, keeping all features or some."""
    chosen = slice(None) if features is None else features
    if sparse.issparse(prepared):
        return prepared.tocsr()[:, chosen].toarray().astype(float)
    if isinstance(prepared, pd.DataFrame):
        return call_user_model(prepared.iloc[:, chosen].to_numpy, dtype=float, na_value=np.nan)
    return call_user_model(np.asarray(prepared)[:, chosen].astype, float)


def output_of(function: Callable[[Any], Any], rows: Any) -> Floats:
    """Call a part of the user's model, and return its output as a matrix with a line per row."""
    output = call_user_model(function, rows)
    return np.asarray(output, dtype=float).reshape(len(output), -1)


def single_if_two(scores: Floats) -> Floats:
    """Replace two columns of class scores by their difference. Other widths stay as they are."""
    return np.diff(scores) if scores.shape[1] == 2 else scores


def by_class(shares: Array) -> Array:
    """Put the first class's probability before a lone column, which is the second class's."""
    return np.hstack([1 - shares, shares]) if shares.shape[1] == 1 else shares


def logistic(scores: Floats, scale: float = 1.0) -> Floats:
    """Turn log-odds into class probabilities: a sigmoid for one score, a softmax for several."""
    log_odds = scale * scores
    return softmax(log_odds, axis=1) if log_odds.shape[1] > 1 else by_class(expit(log_odds))


@dataclass(frozen=True, kw_only=True)
class ScoreFunction:
    """The part of a model that turns prepared rows into scores.

    Two classes have one score, which rises with the second class. More classes have one each.
    """

    scores: Callable[[Any], Floats]
    """The library's answer for prepared rows, by row and score."""
    probabilities: Callable[[Floats], Floats] | None = None
    """Turns scores into probabilities by row and class. None if that link is not known."""
    threshold: float = 0.0
    """The value of a single score at which the prediction changes."""
    votes: bool = False
    """Whether the scores are sums of class shares, as in a forest, and so have no intercept."""
    single_precision: bool = False
    """Whether the library adds the scores up in float32."""


@dataclass(frozen=True)
class Nodes:
    """One tree or many, as arrays by node. A value goes left if it is at most the threshold."""

    feature: Ints
    """The feature that the node splits on, or -1 at a leaf."""
    threshold: Floats
    left: Ints
    right: Ints
    missing_left: Bools
    values: Floats
    """What each leaf adds to each score."""
    sets: Mapping[int, Ints]
    """For each node that splits on categories, the codes that go left."""
    honours_markers: Any = True
    """By node, whether each of the `markers` counts as missing. A single tree may give one flag."""
    roots: Ints = field(default_factory=lambda: np.array([0]))
    """The first node of each tree."""
    markers: tuple[float, ...] = ()
    """The numbers that stand for a missing value besides NaN, in rising order."""

    @cached_property
    def category_set(self) -> Ints:
        """By node, the position of its set in `sets`, or -1 if it has none."""
        positions = np.full(len(self.feature), -1)
        positions[list(self.sets)] = np.arange(len(self.sets))
        return positions

    @cached_property
    def membership(self) -> Bools:
        """`sets` as a table by set and code. The last column stands for every unlisted code."""
        width = max((int(codes.max(initial=0)) for codes in self.sets.values()), default=0) + 2
        table = np.zeros((len(self.sets), width), dtype=bool)
        for line, codes in zip(table, self.sets.values(), strict=True):
            line[codes] = True
        return table

    def goes_left(self, nodes: Ints, values: Floats) -> Bools:
        """Say which values go left at their node. `nodes` is broadcast against `values`."""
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


Encode = Callable[[Any, Ints], Floats]
"""Gives the chosen features of prepared rows, exactly as the splits compare them."""


@dataclass(frozen=True, kw_only=True)
class TreeEnsemble(ScoreFunction):
    """Scores that are sums of leaf values, plus a constant."""

    nodes: Nodes
    encode: Encode


@dataclass(frozen=True, kw_only=True)
class LinearHead(ScoreFunction):
    """Scores that are linear in the prepared features, plus a constant."""

    weights: Floats
    """By score and feature."""


@dataclass(frozen=True)
class Layer:
    """An affine map, followed by a leaky ReLU whose slope may differ from unit to unit."""

    weights: Floats
    """By input and unit."""
    bias: Floats
    leak: Floats
    """Each unit's slope below 0: 0 for a ReLU, and 1 where there is no activation."""


def forward(layers: Sequence[Layer], features: Floats) -> Floats:
    """Run features through the layers, in the precision that the features have."""
    dtype = features.dtype
    for layer in layers:
        features = features @ layer.weights.astype(dtype) + layer.bias.astype(dtype)
        features = np.maximum(features, 0) + layer.leak.astype(dtype) * np.minimum(features, 0)
    return features


@dataclass(frozen=True, kw_only=True)
class Network(ScoreFunction):
    """A piecewise linear network. Its last layer gives scores; two classes may have one each."""

    layers: tuple[Layer, ...]
    labels: Sequence[Any]
    """What the model answers for each class."""

    @classmethod
    def of(cls, layers: Sequence[Layer], dtype: str, labels: Iterable[Any]) -> Self:
        """Make the network of a model that computes in `dtype`. Half precision is unreadable."""
        if dtype not in ("float32", "float64"):
            raise Unreadable(f"the network computes in {dtype}, which rounds too much")
        return cls(
            layers=tuple(layers),
            single_precision=dtype == "float32",
            labels=list(labels),
            scores=lambda rows: forward(layers, dense(rows)),
            probabilities=logistic,
        )


Link = Callable[[Sequence[Floats]], Floats]
"""A function from each member's scores to values by row, such as class probabilities."""


def link_of(function: Callable[[Floats], Floats]) -> Link:
    """Make a link of a function that takes the scores of the only member."""
    return lambda scores: function(scores[0])


@dataclass(frozen=True)
class Member:
    """A score function, behind the transformers that prepare its features."""

    steps: tuple[Any, ...]
    scorer: ScoreFunction


@dataclass(frozen=True)
class Structure:
    """One member, or several of one kind, and how their scores choose a class."""

    members: tuple[Member, ...]
    link: Link | None = None
    """Gives `merits` for a wrapper that calibrates the scores or moves the decision threshold."""
    probability_links: tuple[Link, ...] = ()
    """What may turn the scores into the model's probabilities. A `Threshold` finds which does."""

    @property
    def plain(self) -> bool:
        """Whether the one member's scores choose the class directly."""
        return self.link is None

    def merits(self, scores: Sequence[Floats]) -> Floats:
        """Turn each member's scores into a value by row and class. The greatest value wins."""
        if self.link:
            return self.link(scores)
        (values,), threshold = scores, self.members[0].scorer.threshold
        if values.shape[1] > 1:
            return values
        return np.hstack([np.full_like(values, threshold), values])


@dataclass(frozen=True)
class Threshold:
    """A decision between two classes: `positive`, once its probability is at least `value`.

    It replaces any threshold that the model holds. Exact methods follow it wherever the
    probabilities are a known function of the scores, which is not so for `SVC(probability=True)`.
    """

    value: float
    positive: int
    """A position among the classes."""

    def decide(self, probabilities: Array) -> Ints:
        """Choose each row's class position from its probabilities by class.

        They are compared in the precision that they have, as `p >= 0.35` does in numpy. So the
        float32 that stands for 0.35 reaches it, although it is a little less.
        """
        reached = probabilities[:, self.positive] >= self.value
        return np.where(reached, self.positive, 1 - self.positive)

    @property
    def log_odds(self) -> float:
        """The log-odds of the second class above which that class is chosen."""
        level = logit(self.value)
        return float(np.nextafter(level, -np.inf) if self.positive else -level)

    def merits(self, link: Link, scores: Sequence[Floats]) -> Floats:
        """Give the merits by which `positive` wins where its value from `link` reaches `value`."""
        values = link(scores)[:, self.positive]
        # Reaching it is enough, so the other class gets the number just below it.
        merits = np.full((len(values), 2), np.nextafter(self.value, -np.inf))
        merits[:, self.positive] = values
        return merits

    def applied_to(self, structure: Structure, rows: Any, probabilities: Array) -> Structure:
        """Make a model's structure choose its class by this threshold.

        The link is the one that gives the model's `probabilities` for these sample `rows`, which
        are in the form that the structure takes.
        """
        scores = [member.scorer.scores(apply(member.steps, rows)) for member in structure.members]
        agrees = partial(np.allclose, b=probabilities, rtol=0, atol=_LINK_TOLERANCE)
        links = [link for link in structure.probability_links if agrees(link(scores))]
        if len(links) != 1:
            raise Unreadable("the way from the model's scores to its probabilities is not known")
        return replace(structure, link=partial(self.merits, links[0]))


Reader = Callable[[Any, Any], ScoreFunction | None]
"""Reads a model, given a few prepared rows. It returns None for a class that it does not know."""


def read_member(
    readers: Iterable[Reader], model: Any, sample: Any, steps: tuple[Any, ...] = ()
) -> Structure:
    """Read a model that lies behind `steps`, with the first reader that knows its class."""
    prepared = apply(steps, sample)
    with library_internals():
        for reader in readers:
            if scorer := reader(model, prepared):
                links = (link_of(scorer.probabilities),) if scorer.probabilities else ()
                return Structure((Member(steps, scorer),), probability_links=links)
    raise Unreadable(f"{type(model).__name__} is not a tree or linear model that is understood")
