"""A LightGBM `Booster`, as `lightgbm.train` returns it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import InputError
from ldpaudit.models.base import Model, as_array, is_instance
from ldpaudit.models.lightgbm import facts
from ldpaudit.models.lightgbm.structure import read
from ldpaudit.models.structure import Structure, read_member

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
        self._lacks_lists = facts.lacks_category_lists(original)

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
        return facts.input_names(self.original, columns) or self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return facts.vocabularies(self.original, frame)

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
        given = booster.params | facts.repeatable(booster.params, seed)
        params = {
            key: value
            for key, value in given.items()
            if value is not None and not _ROUNDS.fullmatch(key) and not _CATEGORIES.fullmatch(key)
        }
        rounds = (
            booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
        )
        categories = facts.categorical_inputs(booster)
        return BoosterSettings(params, rounds), {"categorical_feature": categories}

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        import lightgbm

        settings, options = self._blank(seed)
        data = lightgbm.Dataset(self.inputs(frame), labels, **options)
        return BoosterModel(lightgbm.train(settings.params, data, num_boost_round=settings.rounds))
