"""What a fitted LightGBM booster remembers of its inputs and its training."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.values import match, meanings, shares_in
from ldpaudit.errors import InputError, listing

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
