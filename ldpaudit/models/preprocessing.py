"""A model behind the user's `preprocess`, which turns the raw table into the model's input."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.models.adapters import FunctionModel
from ldpaudit.models.base import Model, as_frame, in_order
from ldpaudit.models.sklearn import refit
from ldpaudit.models.sklearn.adapter import EstimatorModel
from ldpaudit.models.sklearn.parts import is_sampler, resamples
from ldpaudit.models.sklearn.pipelines import Effect, Step
from ldpaudit.models.source import importable
from ldpaudit.models.structure import Structure, call_user_model
from ldpaudit.numerics import Array

_OUTPUT = "the output of `preprocess`"


class _Transformer(EstimatorModel):
    """A transformer says what it takes just as the first step of a pipeline does."""

    noun = "`preprocess`"


class _Handover(Step):
    """It lays values out, and changes none."""

    name, effect = "preprocess", Effect.AFFINE

    def __init__(self, model: Model) -> None:
        self._model = model

    def transform(self, rows: Any) -> Any:
        return self._model.inputs(as_frame(self._model, rows, _OUTPUT)[0])


def joint_hash(model: str | None, preprocess: str | None) -> str | None:
    """Behind another `preprocess`, it is another model."""
    return model and preprocess and hashlib.sha256((model + preprocess).encode()).hexdigest()


class PreprocessedModel(Model):
    def __init__(self, preprocess: Any, inner: Model) -> None:
        super().__init__((preprocess, inner.original))
        if is_sampler(preprocess):
            raise InputError(
                f"`preprocess` is the sampler {type(preprocess).__name__}, which transforms no "
                "row for the model. Leave it out, and give a `recipe` that is imbalanced-learn's "
                "`make_pipeline(sampler, classifier)`."
            )
        if resamples(preprocess) and is_sampler(preprocess[-1]):
            # A pipeline has `transform` only if its last step does.
            preprocess = type(preprocess)([*preprocess.steps, ("after sampling", "passthrough")])
        self._is_transformer = callable(getattr(preprocess, "transform", None))
        if isinstance(preprocess, type) or not (self._is_transformer or callable(preprocess)):
            raise InputError(
                f"`preprocess` is {preprocess!r:.80}. Give a fitted transformer, or a function "
                "from the table to the model's input."
            )
        self._learns = self._is_transformer and hasattr(preprocess, "fit")
        self.reader = (_Transformer if self._is_transformer else FunctionModel)(preprocess)
        self.inner = inner if inner.needs_frame else inner.taking_rows_as_given()
        self._by_shape: dict[Any, Model] = {(): self.inner}
        self.findings, self.code_folders = list(inner.findings), inner.code_folders

    @property
    def description(self) -> str:
        return f"{self.inner.description}, after {self.reader.description}"

    @property
    def input_count(self) -> int | None:
        return self.reader.input_count

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        return self.reader.dropped_inputs(columns)

    def libraries(self) -> list[str]:
        return self.inner.libraries() + self.reader.libraries()

    def fingerprint(self) -> str | None:
        return joint_hash(self.inner.fingerprint(), self.reader.fingerprint())

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return self.reader.input_names(columns)

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return self.reader.vocabularies(frame)

    def category_lists(self) -> list[Vocabulary]:
        return self.reader.category_lists() + self.inner.category_lists()

    def inputs(self, frame: pd.DataFrame) -> Any:
        return self.reader.taking(self.layout).labelled(self.labels).inputs(frame)

    @property
    def _function(self) -> Callable[[Any], Any]:
        return self.reader.original.transform if self._is_transformer else self.reader.original

    def prepared(self, frame: pd.DataFrame) -> tuple[Model, Any]:
        """The model's own adapter, and the rows as that takes them."""
        try:
            with importable(self.code_folders):
                rows = _row_for_row(self._function, self.inputs(frame.copy()))
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"`preprocess` failed ({describe(error)}). Check that it takes the raw columns, "
                "and every value of the private columns' domains."
            ) from error
        return self.handed_over(rows)

    def handed_over(self, rows: Any) -> tuple[Model, Any]:
        if not self.inner.needs_frame:
            return self.inner, rows
        frame, layout = as_frame(self.inner, rows, _OUTPUT)
        # A copy of an ONNX adapter opens a session of its own, so each is kept.
        if (shape := tuple(layout.shapes.values())) not in self._by_shape:
            self._by_shape[shape] = self.inner.taking(layout)
        return self._by_shape[shape], frame

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        if not self.inner.needs_frame:
            return self.inner.classes(frame)
        inner, rows = self.prepared(frame)
        inner = inner.taking(inner.layout)
        inner.findings = self.findings  # Its answers may show how they are read.
        with importable(self.code_folders):
            return inner.classes(rows)

    def structure(self, frame: pd.DataFrame) -> Structure:
        inner, rows = call_user_model(self.prepared, frame)
        first = self.reader.original
        steps = (
            first if self._is_transformer else FunctionTransformer(first),
            *([_Handover(inner)] if inner.needs_frame else []),
        )
        found = inner.structure(rows)
        members = (replace(member, steps=(*steps, *member.steps)) for member in found.members)
        return replace(found, members=tuple(members))

    def _predict(self, frame: pd.DataFrame) -> Any:
        inner, rows = self.prepared(frame)
        return inner._predict(rows)

    def _scores(self, frame: pd.DataFrame) -> Any | None:
        inner, rows = self.prepared(frame)
        return inner._scores(rows)

    def why_not_fitted_afresh(self) -> str | None:
        reason = refit.why_not_refittable(self.reader.original) if self._learns else None
        return reason and f"`preprocess` must be fitted afresh, but {reason}"

    def why_not_retrainable(self) -> str | None:
        of_model = None if self.recipe else self.inner.why_not_retrainable()
        return of_model or self.why_not_fitted_afresh()

    def _blank_step(self, seed: int) -> Any:
        if self._learns:
            return refit.blank_like(self.reader.original, seed)[0]
        return FunctionTransformer(partial(_row_for_row, self._function))

    def afresh(
        self, frame: pd.DataFrame, labels: Array, seed: int
    ) -> tuple["PreprocessedModel", Any, Array]:
        """The same model behind a transformer fitted on these rows, and the rows and labels that
        the transformer hands on for training."""
        with importable(self.code_folders):
            if not self._learns:
                return self, _row_for_row(self._function, self.inputs(frame)), labels
            step = self._blank_step(seed)
            rows, labels = refit.fit_transform(step, self.inputs(frame), labels, seed)
        fresh = copy.copy(self)
        fresh.reader = _Transformer(step)
        return fresh, rows if resamples(step) else in_order(rows, frame.index), labels

    def retrained(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        fresh, rows, labels = self.afresh(frame, labels, seed)
        with importable(self.code_folders):
            if self.recipe:
                inner = self.recipe(rows, labels, seed, Layout())
            else:
                inner = self.inner.retrained(rows, labels, seed)
        whole = PreprocessedModel(fresh.reader.original, inner)
        whole.code_folders = self.code_folders
        return whole.taking(self.layout).labelled(self.labels)

    def blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """One flat pipeline, since the corrections look at its last step."""
        last, options = (self.recipe.blank(seed), {}) if self.recipe else self.inner.blank(seed)
        if type(last) is not Pipeline:
            last = Pipeline([("model", last)])
            options = {f"model__{key}": value for key, value in options.items()}
        first = self._blank_step(seed)
        kind = type(first) if resamples(first) else Pipeline
        before = [step for _, step in first.steps] if type(first) is kind else [first]
        steps = [(f"preprocess {number}", step) for number, step in enumerate(before)]
        return kind([*steps, *last.steps]), options

    def training_inputs(self, frame: pd.DataFrame) -> Any:
        return self.inputs(frame)


def _row_for_row(function: Callable[[Any], Any], rows: Any) -> Any:
    given = next(iter(rows.values())) if isinstance(rows, dict) else rows
    count, index = len(given), getattr(given, "index", None)
    prepared = function(rows)
    if prepared is None or getattr(prepared, "shape", (count,))[:1] != (count,):
        raise InputError(
            f"`preprocess` did not give a row for each of {count:,} rows. It must return the "
            "model's input, and drop no row."
        )
    return prepared if index is None else in_order(prepared, index)
