"""A LightGBM `Booster`, as `lightgbm.train` returns it.

What a fitted LightGBM booster remembers of its inputs and its training.

LightGBM's trees, read from its text format.

LightGBM's text format. It is checked first, as LightGBM aborts the process on a damaged one.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.data.columns import Vocabulary, match, meanings, shares_in
from ldpaudit.errors import InputError, listing
from ldpaudit.models.base import Model, as_array, is_instance
from ldpaudit.models.source import Source, check_tree
from ldpaudit.models.structure import (
    Nodes,
    Structure,
    TreeEnsemble,
    Unreadable,
    bits_set,
    boosted,
    dense,
    one_output,
    read_member,
    with_codes,
)
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import FindingKind, accuracy_advice

EARLY_STOPPING = (
    "early_stopping_round",
    "early_stopping_rounds",
    "early_stopping",
    "n_iter_no_change",
)
_HARDWARE = re.compile("(num_)?(machine|gpu)|mlist|workers|nodes|device")


def sections(text: str) -> list[dict[str, str]]:
    """The entries of a text model's header, and then of each tree."""
    return [
        {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}
        for block in text.partition("\nend of trees\n")[0].split("\nTree=")
    ]


def input_names(booster: Any, columns: Sequence[str]) -> list[str] | None:
    """LightGBM stores `a b` as `a_b`, and calls unnamed inputs `Column_0` and so on."""
    names = booster.feature_name()
    if names == [f"Column_{i}" for i in range(len(names))] and names[0] not in columns:
        return None
    by_stored = {column.replace(" ", "_"): column for column in columns}
    return [name if name in columns else by_stored.get(name, name) for name in names]


def _known_codes(booster: Any) -> dict[int, list[int]]:
    """By position, the codes of each categorical input. A number has a `[low:high]` there."""
    infos = sections(booster.model_to_string(num_iteration=1))[0]["feature_infos"].split()
    listed = {at: info for at, info in enumerate(infos) if re.fullmatch(r"[-\d:]+", info)}
    return {at: [int(code) for code in info.split(":")] for at, info in listed.items()}


def categorical_inputs(booster: Any) -> list[int]:
    """The positions of the inputs that were split as categories.

    The parameters omit those of a saved `Dataset`, and the header omits those with one value.
    """
    text = booster.model_to_string(num_iteration=1)
    found = re.search(r"^\[categorical_feature: ([\d,]+)\]$", text, re.MULTILINE)
    return sorted({*map(int, found[1].split(",") if found else []), *_known_codes(booster)})


def lacks_category_lists(booster: Any) -> bool:
    """Whether it may know `category` columns by their codes alone, as after `Dataset.save_binary`.

    Its own `predict` then takes the codes of the frame that it is given. A booster from an array
    with no names and no categories was trained on values.
    """
    is_plain_array = input_names(booster, []) is None and not categorical_inputs(booster)
    return booster.pandas_categorical is None and not is_plain_array


def _categories_of_frame(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    """For a booster that lacks the lists. Any other categorical input must hold the codes."""
    typed = {name: frame[name].dtype for name in frame.select_dtypes("category")}
    uncoded = [
        frame.columns[at]
        for at, codes in _known_codes(booster).items()
        if frame.columns[at] not in typed and not _holds_codes(frame.iloc[:, at].dropna(), codes)
    ]
    if uncoded:
        raise InputError(
            f"The LightGBM model knows the categories of {listing(uncoded)} only by their codes, "
            "and the data holds other values. Give a DataFrame with the `category` dtypes of "
            "training, or set the Booster's `pandas_categorical` to a list of the categories of "
            "each such column, in order, and save it again."
        )
    return {
        name: Vocabulary(list(kind.categories), category_dtype=True, ordered=bool(kind.ordered))
        for name, kind in typed.items()
    }


def _holds_codes(column: pd.Series, codes: list[int]) -> bool:
    """Rare categories may be unknown. But pandas' codes run from 0 without gaps."""
    known = column.isin(codes)
    if known.all() or 0 not in codes:
        return True
    seen = column[known].nunique()
    return bool((column == 0).any() and (known.mean() > 0.9 or seen > len(codes) / 2))


def category_lists(booster: Any) -> Iterator[Vocabulary]:
    """An ordered `category` column is kept as a number that runs over its codes."""
    split = categorical_inputs(booster) if booster.pandas_categorical else []
    ranges = sections(booster.model_to_string(num_iteration=1))[0]["feature_infos"].split()
    inputs = iter(enumerate(ranges))
    for values in booster.pandas_categorical or []:
        own = (at for at, span in inputs if at in split or span == f"[0:{len(values) - 1}]")
        at = next(own, None)
        yield Vocabulary(values, category_dtype=True, ordered=at is not None and at not in split)


def vocabularies(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    """The booster keeps one list per `category` column, in order, but not the columns' names."""
    if lacks_category_lists(booster):
        return _categories_of_frame(booster, frame)
    lists = booster.pandas_categorical or []
    if not lists:
        return {}
    columns = list(frame.columns)
    typed = [name for name in columns if isinstance(frame[name].dtype, pd.CategoricalDtype)]
    split = [columns[position] for position in categorical_inputs(booster)]
    # Ordered categories are split as numbers, so only their values can tell which they were.
    known = list(map(meanings, lists))
    fitting = [name for name in columns if max(shares_in(frame[name], known)) > 0.5]
    textual = [n for n in fitting if n in split or not pd.api.types.is_numeric_dtype(frame[n])]
    for names in (typed, split, textual, fitting):
        if len(names) == len(lists) and all(
            frame[name].isna().all() or (match(frame[name], values) >= 0).any()
            for name, values in zip(names, lists, strict=True)
        ):
            return {
                name: Vocabulary(values, category_dtype=True, ordered=name not in split)
                for name, values in zip(names, lists, strict=True)
            }
    raise InputError(
        f"The LightGBM model was trained with {len(lists)} `category` columns, and the data does "
        "not show which they are. Give a DataFrame or Parquet file with the training dtypes."
    )


def repeatable(params: dict[str, Any], seed: int) -> dict[str, Any]:
    """Settings that fit quietly, on one thread of this CPU, and the same way each time."""
    threads = ("num_threads", "num_thread", "nthread", "nthreads", "n_jobs")
    seeds = [key for key in params if key.endswith("seed") or key == "random_state"]
    hardware = filter(_HARDWARE.match, params)
    settings = dict.fromkeys((*threads, *seeds, *hardware, *EARLY_STOPPING, "verbose", "verbosity"))
    return {key: None for key in settings if key in params} | {
        "n_jobs": 1,
        "random_state": seed,
        "verbose": -1,
        "deterministic": True,
        # On one thread both ways add the rows in the same order, and this is seldom the slower.
        "force_col_wise": False,
        "force_row_wise": True,
    }


# In dense rows, and wherever zero is missing, LightGBM reads anything this near to 0 as 0.
_ZERO = float(np.float32(1e-35))
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    if type(model).__name__ not in ("Booster", "LGBMClassifier"):
        return None
    booster = getattr(model, "booster_", model)
    # Like `predict`, this stops at the best iteration.
    header, *blocks = sections(booster.model_to_string())
    outputs = int(header["num_tree_per_iteration"])
    trees = [_tree(block, i % outputs, outputs) for i, block in enumerate(blocks)]
    scale = float(header.get("objective", "").partition("sigmoid:")[2].split(" ")[0] or 1)
    if "average_output" in header:
        scale /= len(trees) / outputs
    nodes = Nodes.joined(trees, markers=[0.0])

    def encode(prepared: Any, features: Ints) -> Floats:
        if isinstance(prepared, pd.DataFrame):
            named = prepared.select_dtypes("category").columns
            prepared = with_codes(
                prepared, dict(zip(named, booster.pandas_categorical or [], strict=False))
            )
        values = dense(prepared, features)
        if sparse.issparse(prepared) and not nodes.markers:
            return values
        return np.where(np.abs(values) <= _ZERO, 0.0, values)

    return boosted(nodes, encode, partial(model.predict, raw_score=True), scale)


def _tree(entries: dict[str, str], output: int, outputs: int) -> Nodes:
    """The splits come first, then the leaves, which the format numbers -1, -2 and so on."""
    if entries.get("is_linear") == "1":
        raise Unreadable("LightGBM's linear trees vary within a cell")

    def whole(key: str) -> Ints:
        return np.array(entries.get(key, "").split(), dtype=np.int64)

    threshold = np.array(entries["threshold"].split(), dtype=float)
    leaves = np.array(entries["leaf_value"].split(), dtype=float)
    kind, splits = whole("decision_type"), len(threshold)
    on_categories, missing = kind & _CATEGORICAL > 0, (kind >> 2) & 3
    # Where training met nothing missing, NaN counts as 0.
    missing_left = np.where(missing == _NOTHING_MISSING, threshold >= 0, kind & _DEFAULT_LEFT > 0)
    bounds, words = whole("cat_boundaries"), whole("cat_threshold")
    sets = {
        int(node): bits_set(words[bounds[int(threshold[node])] : bounds[int(threshold[node]) + 1]])
        for node in np.flatnonzero(on_categories)
    }

    def padded(values: Any, filler: int = 0) -> Any:
        return np.concatenate([values, np.full(len(leaves), filler, dtype=values.dtype)])

    left, right = (whole(key) for key in ("left_child", "right_child"))
    return Nodes.tree(
        feature=padded(whole("split_feature"), -1),
        threshold=padded(threshold),
        left=padded(np.where(left < 0, splits + ~left, left)),
        right=padded(np.where(right < 0, splits + ~right, right)),
        missing_left=padded(missing_left & ~on_categories),
        honours_markers=padded((missing == _ZERO_MISSING) & ~on_categories),
        values=one_output(np.concatenate([np.zeros(splits), leaves]), output, outputs),
        sets=sets,
    )


NAME = "a LightGBM text model"

# A file must not send retraining to other machines, devices or files.
_PLACES = re.compile(
    r".*(machine|file|gpu|_port|device).*|tree_learner|time_out|data|valid|(in|out)put_.*"
)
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
_NO_WEIGHTS = FindingKind(
    "weights_not_saved",
    "A LightGBM text file holds no class or row weights for retraining",
    "info",
    "A LightGBM file keeps its settings, but no `class_weight` or row weights. If the model had "
    "any, retraining repeats them only with a `recipe`.",
)


def matches(content: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?tree\r?\n", content) is not None


def load(source: Source) -> Any:
    lightgbm = source.library("lightgbm", None)
    text = source.content.decode("utf-8-sig").replace("\r\n", "\n")
    _, ended, tail = text.partition("\nend of trees\n")[2].partition("\nend of parameters\n")
    if not ended:
        raise ValueError("its end is missing")
    source.note_boosters(source.content)
    header, *blocks = sections(text)
    if len(header["tree_sizes"].split()) != len(blocks):
        raise ValueError("some trees are missing")
    for block in blocks:
        _check(block, int(header["max_feature_idx"]) + 1)
    if tail := tail.strip():
        json.loads(tail.rpartition("pandas_categorical:")[2])
    # Without the sizes, LightGBM parses on one thread, where a fault is an exception.
    booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    if booster.params.get("forcedsplits_filename") or booster.params.get("forcedbins_filename"):
        booster.params = {}
    booster.params = {k: v for k, v in booster.params.items() if not _PLACES.fullmatch(k)}
    if not tail and categorical_inputs(booster):
        source.findings.append(_CODES(confirmed=False))
    source.findings.append(_NO_WEIGHTS())
    return booster


def _check(tree: dict[str, str], feature_count: int) -> None:
    leaves = int(tree["num_leaves"])
    splits = ("left_child", "right_child", "split_feature", "threshold", "decision_type")
    if len(tree["leaf_value"].split()) != leaves or any(
        len(tree[key].split()) != leaves - 1 for key in splits
    ):
        raise ValueError("a tree is incomplete")
    left, right, features = ([int(word) for word in tree[key].split()] for key in splits[:3])
    if min((*left, *right), default=0) < -leaves:
        raise ValueError("a tree refers to leaves that it does not have")
    check_tree(left, right, features, feature_count)


_CLASSIFYING = ("binary", "cross_entropy", "multiclass", "multiclassova")
_ROUNDS = re.compile(
    r"(num|n)_(iterations?|iter|trees?|rounds?|boost_round|estimators)|nrounds|max_iter"
)
_CATEGORIES = re.compile(r"(categorical|cat)_(features?|column)")


@dataclass(frozen=True)
class BoosterSettings:
    """How a booster was trained. A booster itself cannot be cloned."""

    params: dict[str, Any]
    rounds: int

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.params | {"n_estimators": self.rounds}


class BoosterModel(Model):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        found = re.search(r"^objective=(\w+)", original.model_to_string(1), re.MULTILINE)
        objective = found[1] if found else "custom"
        if objective not in _CLASSIFYING:
            raise InputError(
                f"The LightGBM Booster's objective is {objective!r}, so its classes are unknown. "
                "Give a binary or multiclass one, or a function from a DataFrame to labels."
            )
        self._lacks_lists = lacks_category_lists(original)

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_instance(model, "lightgbm", "Booster")

    @property
    def description(self) -> str:
        return "LightGBM Booster"

    @property
    def input_count(self) -> int:
        return self.original.num_feature()

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return input_names(self.original, columns) or self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return vocabularies(self.original, frame)

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        return list(range(max(2, self.original.num_model_per_iteration())))

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Trained without `category` columns, a booster would take their codes for values."""
        has_categories = self._lacks_lists and any(kind == "category" for kind in frame.dtypes)
        as_frame = self.original.pandas_categorical or has_categories
        return frame if as_frame else as_array(frame).astype(float)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_member({"lightgbm": read}, self.original, self.inputs(frame))

    def _scores(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(self.inputs(frame))

    def _predict(self, frame: pd.DataFrame) -> Any:
        scores = self._scores(frame)
        return (scores > 0.5).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)

    def _why_not_refittable(self) -> str | None:
        return None if self.original.params else "the Booster does not hold its parameters"

    def _blank(self, seed: int) -> tuple[BoosterSettings, dict[str, Any]]:
        booster = self.original
        given = booster.params | repeatable(booster.params, seed)
        params = {
            key: value
            for key, value in given.items()
            if value is not None and not _ROUNDS.fullmatch(key) and not _CATEGORIES.fullmatch(key)
        }
        rounds = (
            booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
        )
        categories = categorical_inputs(booster)
        return BoosterSettings(params, rounds), {"categorical_feature": categories}

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        import lightgbm

        settings, options = self._blank(seed)
        data = lightgbm.Dataset(self.inputs(frame), labels, **options)
        return BoosterModel(lightgbm.train(settings.params, data, num_boost_round=settings.rounds))
