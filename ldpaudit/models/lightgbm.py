"""LightGBM: the adapter for a `Booster`, its text file, and its trees.

Nearly everything here reads the text that `model_to_string` gives, which is also the file format.
The adapter for scikit-learn uses the same functions for the booster inside an `LGBMClassifier`.

Categories need the most care. A booster splits on integer codes. If it was trained from pandas, it
keeps a list of categories for each `category` column, in order, but not those columns' names. One
that was trained from `Dataset.save_binary` has no lists. Like its own `predict`, the audit then
takes the codes of the frame's `category` columns, which must have the dtypes of training.

A Booster's scores are what its `predict` gives, which only rank under `multiclassova`. It is
retrained from the parameters that it holds, on one CPU thread, and without class or row weights.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.data.columns import Vocabulary, match, shares_in
from ldpaudit.errors import InputError, listing
from ldpaudit.models import trees
from ldpaudit.models.base import Model, as_array, library_class
from ldpaudit.models.source import Format, Source
from ldpaudit.models.structure import Nodes, Structure, TreeEnsemble, Unreadable, dense, read_member
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import FindingKind, accuracy_advice

_CLASSIFYING = ("binary", "cross_entropy", "multiclass", "multiclassova")
# LightGBM has several names for most parameters. These patterns match all the names of a kind.
EARLY_STOPPING = re.compile("early_stopping(_rounds?)?|n_iter_no_change")
_ARGUMENTS = re.compile(
    "(num|n)_(iterations?|iter|trees?|rounds?|boost_round|estimators)|nrounds|max_iter"
    "|(categorical|cat)_(features?|column)"
)
"""The number of rounds and the categorical inputs, which are arguments and not parameters."""
_HOW_IT_RUNS = re.compile(
    "(num_|n)threads?|n_jobs|.*seed|random_state|verbose|verbosity"
    "|((num_)?(machine|gpu)|mlist|workers|nodes|device).*"
)
# A file must not send retraining to other machines, devices or files.
_PLACES = re.compile(
    ".*(machine|file|gpu|_port|device).*|tree_learner|time_out|data|valid|(in|out)put_.*"
)
# In dense rows, and wherever zero is missing, LightGBM reads anything this near to 0 as 0.
_ZERO = float(np.float32(1e-35))
# The flags in a split's `decision_type`, and the values of its next two bits.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1

_CODES = FindingKind(
    "category_codes",
    "A LightGBM file does not list its categories, so values were taken as codes. It is serious "
    "unless `expected_accuracy` confirms the reading",
    lambda confirmed: "warning" if confirmed else "serious",
    lambda confirmed: (
        "The LightGBM file splits on categories but does not list them, so the data's values were "
        "taken as their codes. If it was trained from pandas, the file is cut short. "
        + accuracy_advice(confirmed)
    ),
)
_NO_WEIGHTS = FindingKind.info(
    "weights_not_saved",
    "A LightGBM text file holds no class or row weights for retraining",
    "A LightGBM file holds no class or row weights. Retraining repeats any only with a `recipe`.",
)


@dataclass(frozen=True)
class BoosterSettings:
    """How a booster was trained. It stands in for an unfitted estimator, as none can be cloned."""

    params: dict[str, Any]
    rounds: int

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.params | {"n_estimators": self.rounds}


class LightGBMBooster(Model):
    """A `Booster`, as `lightgbm.train` returns it. Its classes are 0, 1 and so on."""

    _threshold = 0.5

    def __init__(self, original: Any) -> None:
        super().__init__(original, "LightGBM Booster", original.num_feature())
        objective = _header(original).get("objective", "custom").partition(" ")[0]
        trees.check_objective(self.description, objective, _CLASSIFYING)
        self._lacks_lists = _lacks_category_lists(original)

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return input_names(self.original, columns) or self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return vocabularies(self.original, frame)

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        return list(range(max(2, self.original.num_model_per_iteration())))

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Give an array to a booster that had no `category` columns: it would read their codes."""
        has_categories = self._lacks_lists and any(kind == "category" for kind in frame.dtypes)
        takes_frame = self.original.pandas_categorical or has_categories
        return frame if takes_frame else as_array(frame).astype(float)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_member([read], self.original, self.inputs(frame))

    def _scores(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(self.inputs(frame))

    def _why_not_refittable(self) -> str | None:
        return None if self.original.params else "the Booster does not hold its parameters"

    def _blank(self, seed: int) -> tuple[BoosterSettings, dict[str, Any]]:
        booster = self.original
        params = booster.params | repeatable(booster.params, seed)
        params = {k: v for k, v in params.items() if v is not None and not _ARGUMENTS.fullmatch(k)}
        rounds = max(0, booster.best_iteration) or booster.current_iteration()
        return BoosterSettings(params, rounds), {"categorical_feature": categorical_inputs(booster)}

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        import lightgbm

        settings, options = self._blank(seed)
        data = lightgbm.Dataset(self.inputs(frame), labels, **options)
        return LightGBMBooster(lightgbm.train(settings.params, data, settings.rounds))


def repeatable(params: dict[str, Any], seed: int) -> dict[str, Any]:
    """Return the changes to `params` that make a fit quiet and repeatable, on one CPU thread.

    A parameter that must go is set to None.
    """
    dropped = [k for k in params if _HOW_IT_RUNS.fullmatch(k) or EARLY_STOPPING.fullmatch(k)]
    # On one thread both ways add the rows in the same order, and by row is seldom the slower.
    order = {"deterministic": True, "force_col_wise": False, "force_row_wise": True}
    return dict.fromkeys(dropped) | {"n_jobs": 1, "random_state": seed, "verbose": -1} | order


def _sections(text: str) -> list[dict[str, str]]:
    """Parse a text model into the `key=value` entries of its header, and then of each tree."""
    blocks = text.partition("\nend of trees\n")[0].split("\nTree=")
    return [dict(line.partition("=")[::2] for line in block.split("\n")) for block in blocks]


def _header(booster: Any) -> dict[str, str]:
    return _sections(booster.model_to_string(num_iteration=1))[0]


def input_names(booster: Any, columns: Sequence[str]) -> list[str] | None:
    """Return the booster's input names as `columns` spells them, or None if it was given none.

    LightGBM stores `a b` as `a_b`, and calls unnamed inputs `Column_0` and so on.
    """
    names = booster.feature_name()
    if names == [f"Column_{i}" for i in range(len(names))] and names[0] not in columns:
        return None
    by_stored = {column.replace(" ", "_"): column for column in columns}
    return [name if name in columns else by_stored.get(name, name) for name in names]


def _known_codes(booster: Any) -> dict[int, list[int]]:
    """Return the codes that training saw, by the position of each categorical input.

    The header lists these as `0:2:1`, where a numeric input has `[low:high]`.
    """
    infos = _header(booster)["feature_infos"].split()
    listed = {at: info for at, info in enumerate(infos) if re.fullmatch(r"[-\d:]+", info)}
    return {at: [int(code) for code in info.split(":")] for at, info in listed.items()}


def categorical_inputs(booster: Any) -> list[int]:
    """Return the positions of the inputs that were split as categories.

    The parameters omit those of a saved `Dataset`, and the header omits those with one value, so
    both are read.
    """
    text = booster.model_to_string(num_iteration=1)
    listed = re.search(r"^\[categorical_feature: ([\d,]+)\]$", text, re.MULTILINE)
    return sorted({*map(int, listed[1].split(",") if listed else []), *_known_codes(booster)})


def _lacks_category_lists(booster: Any) -> bool:
    """Check whether it may know `category` columns by codes alone, as after `Dataset.save_binary`.

    Its `predict` then takes the codes of the frame that it is given. A booster from an array with
    no names and no categories was trained on values.
    """
    is_plain_array = input_names(booster, []) is None and not categorical_inputs(booster)
    return booster.pandas_categorical is None and not is_plain_array


def vocabularies(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    """Work out which of the frame's columns each of the booster's category lists belongs to.

    Four guesses are tried in turn: the `category` columns, the inputs that were split as
    categories, the text columns whose values fit a list, and all columns whose values fit. Ordered
    categories are split as numbers, so only their values can tell which they were.
    """
    if _lacks_category_lists(booster):
        return _categories_of_frame(booster, frame)
    if not (lists := booster.pandas_categorical):
        return {}
    typed = list(frame.select_dtypes("category"))
    split = [frame.columns[position] for position in categorical_inputs(booster)]
    known = list(map(Vocabulary, lists))
    fitting = [name for name in frame if max(shares_in(frame[name], known)) > 0.5]
    textual = [n for n in fitting if n in split or not pd.api.types.is_numeric_dtype(frame[n])]
    for names in (typed, split, textual, fitting):
        paired = dict(zip(names, lists, strict=False))
        fits = (frame[n].isna().all() or (match(frame[n], paired[n]) >= 0).any() for n in paired)
        if len(names) == len(lists) and all(fits):
            return {name: _typed(paired[name], ordered=name not in split) for name in paired}
    problem = f"The data does not show which are the LightGBM model's {len(lists)} category columns"
    raise InputError(f"{problem}. {trees.GIVE_DTYPES}.")


def _categories_of_frame(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    """Take the categories from the frame's dtypes, for a booster that lacks the lists.

    A categorical input that is not a `category` column must already hold the codes.
    """
    typed = {name: frame[name].dtype for name in frame.select_dtypes("category")}
    codes = {frame.columns[at]: known for at, known in _known_codes(booster).items()}
    untyped = [name for name in codes if name not in typed]
    if uncoded := [name for name in untyped if not _holds_codes(frame[name].dropna(), codes[name])]:
        problem = f"The LightGBM model knows {listing(uncoded)} only by their codes, not by value."
        remedy = "or set the Booster's `pandas_categorical` to their lists and save it again"
        raise InputError(f"{problem} {trees.GIVE_DTYPES}, {remedy}.")
    return {name: _typed(kind.categories, bool(kind.ordered)) for name, kind in typed.items()}


def _typed(categories: Iterable[Any], ordered: bool) -> Vocabulary:
    return Vocabulary(list(categories), category_dtype=True, ordered=ordered)


def _holds_codes(column: pd.Series, codes: list[int]) -> bool:
    """Guess whether a column holds the codes that the booster knows, and not the raw values.

    The booster may not know a rare category. But if its codes include 0, they may be pandas', and
    then the column must have a 0 and mostly known codes.
    """
    known = column.isin(codes)
    if known.all() or 0 not in codes:
        return True
    seen = column[known].nunique()
    return bool((column == 0).any() and (known.mean() > 0.9 or seen > len(codes) / 2))


def category_lists(booster: Any) -> Iterator[Vocabulary]:
    """Yield the booster's category lists, each marked as ordered or not.

    An ordered `category` column is stored as a numeric input whose range is that of its codes.
    """
    split = categorical_inputs(booster) if booster.pandas_categorical else []
    inputs = enumerate(_header(booster)["feature_infos"].split())
    for values in booster.pandas_categorical or []:
        span = f"[0:{len(values) - 1}]"
        at = next((at for at, info in inputs if at in split or info == span), None)
        yield _typed(values, ordered=at is not None and at not in split)


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    """Read the trees of a `Booster` or an `LGBMClassifier`, up to the best iteration."""
    if library_class(model, "lightgbm") not in ("Booster", "LGBMClassifier"):
        return None
    booster = getattr(model, "booster_", model)
    header, *blocks = _sections(booster.model_to_string())
    outputs = int(header["num_tree_per_iteration"])
    converted = [_tree(block, i % outputs, outputs) for i, block in enumerate(blocks)]
    nodes = trees.join(converted, markers=[0.0])
    scale = float(header.get("objective", "").partition("sigmoid:")[2].split(" ")[0] or 1)
    if "average_output" in header:
        scale /= len(blocks) / outputs

    def encode(prepared: Any, features: Ints) -> Floats:
        if isinstance(prepared, pd.DataFrame):
            names, lists = prepared.select_dtypes("category"), booster.pandas_categorical or []
            prepared = trees.with_codes(prepared, dict(zip(names, lists, strict=False)))
        values = dense(prepared, features)
        if sparse.issparse(prepared) and not nodes.markers:
            return values
        return np.where(np.abs(values) <= _ZERO, 0.0, values)

    return trees.boosted(nodes, encode, partial(model.predict, raw_score=True), scale)


def _tree(entries: dict[str, str], output: int, outputs: int) -> Nodes:
    """Convert one tree. Its splits come first, then its leaves (-1, -2... in the text)."""
    if entries.get("is_linear") == "1":
        raise Unreadable("LightGBM's linear trees vary within a cell")

    def numbers(key: str, dtype: type = np.int64) -> Array:
        return np.array(entries.get(key, "").split(), dtype=dtype)

    def padded(values: Array, filler: int = 0) -> Array:
        return np.concatenate([values, np.full(len(leaves), filler, dtype=values.dtype)])

    threshold, leaves = numbers("threshold", float), numbers("leaf_value", float)
    kind, splits = numbers("decision_type"), len(threshold)
    on_categories, missing = kind & _CATEGORICAL > 0, (kind >> 2) & 3
    # Where training met nothing missing, NaN counts as 0.
    missing_left = np.where(missing == _NOTHING_MISSING, threshold >= 0, kind & _DEFAULT_LEFT > 0)
    # The threshold of a categorical split is the number of its bitset.
    bitsets = np.split(numbers("cat_threshold"), numbers("cat_boundaries")[1:])
    left, right = numbers("left_child"), numbers("right_child")
    categorical = np.flatnonzero(on_categories)
    return Nodes(
        feature=padded(numbers("split_feature"), -1),
        threshold=padded(threshold),
        left=padded(np.where(left < 0, splits + ~left, left)),
        right=padded(np.where(right < 0, splits + ~right, right)),
        missing_left=padded(missing_left & ~on_categories),
        values=trees.one_output(np.concatenate([np.zeros(splits), leaves]), output, outputs),
        sets={int(i): trees.bits_set(bitsets[int(threshold[i])]) for i in categorical},
        honours_markers=padded((missing == _ZERO_MISSING) & ~on_categories),
    )


def _load(source: Source) -> Any:
    """Load a text model. It is checked first, as LightGBM aborts the process on a damaged one."""
    lightgbm = source.library("lightgbm")
    text = source.content.decode("utf-8-sig").replace("\r\n", "\n")
    _, ended, tail = text.partition("\nend of trees\n")[2].partition("\nend of parameters\n")
    if not ended:
        raise ValueError("its end is missing")
    source.note_boosters(source.content)
    header, *blocks = _sections(text)
    if len(header["tree_sizes"].split()) != len(blocks):
        raise ValueError("some trees are missing")
    for block in blocks:
        _check(block, int(header["max_feature_idx"]) + 1)
    if tail := tail.strip():
        json.loads(tail.rpartition("pandas_categorical:")[2])
    # Without the sizes, LightGBM parses on one thread, where a fault is an exception.
    booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    if booster.params.get("forcedsplits_filename") or booster.params.get("forcedbins_filename"):
        booster.params = {}  # It cannot be retrained without those files.
    booster.params = {k: v for k, v in booster.params.items() if not _PLACES.fullmatch(k)}
    if not tail and categorical_inputs(booster):
        source.findings.append(_CODES(confirmed=False))
    source.findings.append(_NO_WEIGHTS())
    return booster


def _check(tree: dict[str, str], feature_count: int) -> None:
    """Raise a `ValueError` unless a saved tree is complete and its indices are in range."""
    leaves = int(tree["num_leaves"])
    by_split = ("left_child", "right_child", "split_feature", "threshold", "decision_type")
    lengths = {len(tree[key].split()) for key in by_split}
    if len(tree["leaf_value"].split()) != leaves or lengths != {leaves - 1}:
        raise ValueError("a tree is incomplete")
    left, right, features = ([int(word) for word in tree[key].split()] for key in by_split[:3])
    if min((*left, *right), default=0) < -leaves:
        raise ValueError("a tree refers to leaves that it does not have")
    trees.check_tree(left, right, features, feature_count)


FILE = Format("a LightGBM text model", _load, re.compile(rb"(\xef\xbb\xbf)?tree\r?\n").match)
