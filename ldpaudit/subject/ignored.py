"""Showing from a model's trees or weights that it ignores an input."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Floats
from ldpaudit.models import Model
from ldpaudit.models.structure import (
    LinearHead,
    Member,
    Network,
    TreeEnsemble,
    Unreadable,
    apply,
    dense,
    foreign,
)


def ignored_inputs(
    model: Model, rows: pd.DataFrame, changed: Mapping[str, Callable[[], pd.DataFrame]]
) -> set[str]:
    """The inputs that reach no split and no weight. None do if the model cannot be read.

    For each input to try, `changed` gives the `rows` with other values in it.
    """
    if not changed:
        return set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The model's own `predict` has given them already.
        try:
            members, before = model.structure(rows).members, model.inputs(rows)
        except Unreadable:
            return set()
        return {
            name
            for name, change in changed.items()
            if all(_ignores(member, before, model.inputs(change())) for member in members)
        }


def _ignores(member: Member, before: Any, after: Any) -> bool:
    try:
        prepared = [apply(member.steps, rows.copy()) for rows in (before, after)]
        used_before, used_after = map(partial(_used_features, member), prepared)
        if not np.array_equal(used_before, used_after, equal_nan=True):
            return False
        # Values that an encoder does not know leave its features constant too. So either no used
        # feature is constant, or the change must be seen to arrive in the unused ones.
        filled = np.nan_to_num(used_before, nan=-np.inf)
        if (filled != filled[0]).any(axis=0).all():
            return True
        numbers_before, numbers_after = map(_numbers, prepared)
        return not np.array_equal(numbers_before, numbers_after, equal_nan=True)
    except Unreadable:
        return False


def _used_features(member: Member, prepared: Any) -> Floats:
    """The prepared features that some tree splits on, or that have a weight other than 0."""
    scorer = member.scorer
    if isinstance(scorer, TreeEnsemble):
        split = np.unique(scorer.nodes.feature[scorer.nodes.feature >= 0])
        return np.asarray(foreign(scorer.encode, prepared, split), dtype=float)
    assert isinstance(scorer, LinearHead | Network)
    weights = scorer.layers[0].weights.T if isinstance(scorer, Network) else scorer.weights
    return dense(prepared, np.flatnonzero(weights.any(axis=0)))


def _numbers(prepared: Any) -> Floats:
    is_frame = isinstance(prepared, pd.DataFrame)
    return dense(prepared.select_dtypes(["number", "bool"]) if is_frame else prepared)
