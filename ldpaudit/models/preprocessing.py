"""The adapter for a model behind the user's `preprocess`, which turns raw rows into its input.

Noise is added to the raw columns, so the audit treats the two as one model. `preprocess` is a
fitted transformer or a function. It answers the questions about inputs, and the inner model those
about classes. A transformer that learns from data is fitted afresh in every training run, unless
it is a `FrozenEstimator`. The output is a table, an array or a sparse matrix with a row for each
row. The exact methods read a transformer as a pipeline's step, and a function as they would a
`FunctionTransformer`.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import InputError
from ldpaudit.models.base import FunctionModel, Model, as_frame, in_order
from ldpaudit.models.sklearn import EstimatorModel, refit
from ldpaudit.models.sklearn.parts import is_sampler, resamples
from ldpaudit.models.structure import Effect, Step, Structure, call_user_model
from ldpaudit.models.user_code import importable, running
from ldpaudit.numerics import Array

_OUTPUT = "the output of `preprocess`"
_transformer = partial(EstimatorModel, noun="`preprocess`")
"""Wraps a transformer, which names its inputs just as the first step of a pipeline does."""


def joint_hash(model: str | None, preprocess: str | None) -> str | None:
    """Combine the hashes of a model and its `preprocess`. If either has none, the pair has none."""
    return model and preprocess and hashlib.sha256((model + preprocess).encode()).hexdigest()


def _on_prepared_rows(name: str) -> Any:
    """Make a method that runs `preprocess` on a frame, and then calls the inner adapter's."""

    def method(self: "PreprocessedModel", frame: pd.DataFrame, *arguments: Any) -> Any:
        inner, rows = self.prepared(frame)
        return getattr(inner, name)(rows, *arguments)

    return method


class PreprocessedModel(Model):
    """`reader` is the adapter of `preprocess`, and `inner` is the adapter of the model."""

    def __init__(self, preprocess: Any, inner: Model) -> None:
        original = preprocess, inner.original
        if is_sampler(preprocess):
            problem = f"`preprocess` is the sampler {type(preprocess).__name__}. Leave it out, and"
            raise InputError(f"{problem} give a `recipe`: an imbalanced-learn pipeline with it.")
        if resamples(preprocess) and is_sampler(preprocess[-1]):
            # A pipeline has `transform` only if its last step does.
            preprocess = type(preprocess)([*preprocess.steps, ("after sampling", "passthrough")])
        self._is_transformer = callable(getattr(preprocess, "transform", None))
        if isinstance(preprocess, type) or not (self._is_transformer or callable(preprocess)):
            remedy = "Give a fitted transformer, or a function from the table to the model's input."
            raise InputError(f"`preprocess` is {preprocess!r:.80}. {remedy}")
        self._learns = self._is_transformer and hasattr(preprocess, "fit")
        self.reader: Model = (_transformer if self._is_transformer else FunctionModel)(preprocess)
        # The form of the transformer's output matters: to XGBoost, a sparse 0 is missing.
        self.inner = inner if inner.needs_frame else inner.replace(inputs=_unchanged)
        description = f"{inner.description}, after {self.reader.description}"
        super().__init__(original, description, self.reader.input_count)
        self.findings, self.code_folders = list(inner.findings), inner.code_folders

    def libraries(self) -> list[str]:
        return self.inner.libraries() + self.reader.libraries()

    def fingerprint(self) -> str | None:
        return joint_hash(self.inner.fingerprint(), self.reader.fingerprint())

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return self.reader.input_names(columns)

    def holds_threshold(self) -> bool:
        return self.inner.holds_threshold()

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        return self.reader.dropped_inputs(columns)

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return self.reader.vocabularies(frame)

    def category_lists(self) -> list[Vocabulary]:
        return self.reader.category_lists() + self.inner.category_lists()

    def inputs(self, frame: pd.DataFrame) -> Any:
        return self.reader.with_columns_of(self).inputs(frame)

    training_inputs = inputs

    @property
    def _function(self) -> Callable[[Any], Any]:
        return self.reader.original.transform if self._is_transformer else self.reader.original

    def prepared(self, frame: pd.DataFrame) -> tuple[Model, Any]:
        """Run `preprocess` on raw rows, and return what `handed_over` does for its output."""
        advice = "Check that it takes the raw columns, and every value in the private domains."
        with running("`preprocess` failed", advice, self.code_folders):
            rows = _row_for_row(self._function, self.inputs(frame.copy()))
        return self.handed_over(rows)

    def handed_over(self, rows: Any) -> tuple[Model, Any]:
        """Return the inner adapter, and the output of `preprocess` in the form that it takes."""
        if not self.inner.needs_frame:
            return self.inner, rows
        frame, layout = as_frame(self.inner, rows, _OUTPUT)
        return self.inner.with_layout(layout), frame

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        if not self.inner.needs_frame:
            return self.inner.classes(frame)
        inner, rows = self.prepared(frame)
        with importable(self.code_folders):
            # The list is shared, since the inner adapter may add a finding on its scores.
            inner = inner.replace(findings=self.findings, awaits_threshold=self.awaits_threshold)
            return inner.classes(rows)

    def structure(self, frame: pd.DataFrame) -> Structure:
        """Read the inner model, and put `preprocess` before the steps of each member."""
        inner, rows = call_user_model(self.prepared, frame)
        first = self.reader.original
        steps = [first if self._is_transformer else FunctionTransformer(first)]
        if inner.needs_frame:
            steps.append(Step("preprocess", Effect.AFFINE, partial(_as_inputs, inner)))
        inside = inner.structure(rows)
        members = (replace(member, steps=(*steps, *member.steps)) for member in inside.members)
        return replace(inside, members=tuple(members))

    _predict, _scores = _on_prepared_rows("_predict"), _on_prepared_rows("_scores")
    _class_scores = _on_prepared_rows("_class_scores")
    _are_logits = _on_prepared_rows("_are_logits")

    def why_preprocess_not_refittable(self) -> str | None:
        """Say why `preprocess` cannot be fitted again, or return None if it can or need not be."""
        reason = refit.why_not_refittable(self.reader.original) if self._learns else None
        return reason and f"`preprocess` must be fitted afresh, but {reason}"

    def why_not_retrainable(self) -> str | None:
        return self._trainable.why_not_retrainable() or self.why_preprocess_not_refittable()

    def fit_preprocess(
        self, frame: pd.DataFrame, labels: Array, seed: int
    ) -> tuple[Self, Any, Array]:
        """Fit a fresh copy of `preprocess` on these rows, if it is a transformer that learns.

        Return this model behind that copy, and the rows and labels on which to train the inner
        model. A sampler changes both.
        """
        with importable(self.code_folders):
            if not self._learns:
                return self, _row_for_row(self._function, self.inputs(frame)), labels
            step = self._blank_step(seed)
            rows, labels = refit.fit_transform(step, self.inputs(frame), labels, seed)
        rows = rows if resamples(step) else in_order(rows, frame.index)
        return self.replace(reader=_transformer(step)), rows, labels

    def retrained(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        fresh, rows, labels = self.fit_preprocess(frame, labels, seed)
        inner = self._trainable.retrained(rows, labels, seed)
        whole = PreprocessedModel(fresh.reader.original, inner)
        return whole.with_columns_of(self).replace(code_folders=self.code_folders)

    def blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """Return both parts as one flat pipeline, since the corrections look at its last step."""
        last, options = self._trainable.blank(seed)
        if type(last) is not Pipeline:
            last = Pipeline([("model", last)])
            options = {f"model__{key}": value for key, value in options.items()}
        first = self._blank_step(seed)
        kind = type(first) if resamples(first) else Pipeline
        before = [step for _, step in first.steps] if type(first) is kind else [first]
        steps = [(f"preprocess {number}", step) for number, step in enumerate(before)]
        return kind([*steps, *last.steps]), options

    @property
    def _trainable(self) -> Model:
        """The inner adapter with the recipe, which trains on the output of `preprocess`."""
        return self.inner.replace(recipe=self.recipe)

    def _blank_step(self, seed: int) -> Any:
        if self._learns:
            return refit.blank_like(self.reader.original, seed)[0]
        return FunctionTransformer(partial(_row_for_row, self._function))


def _as_inputs(inner: Model, output: Any) -> Any:
    """Convert the output of `preprocess` to what the inner adapter gives the user's object."""
    return inner.inputs(as_frame(inner, output, _OUTPUT)[0])


def _unchanged(rows: Any) -> Any:
    return rows


def _row_for_row(function: Callable[[Any], Any], rows: Any) -> Any:
    """Call `preprocess`, check that it gave one row for each row, and restore their order."""
    first = next(iter(rows.values())) if isinstance(rows, dict) else rows
    count, index = len(first), getattr(first, "index", None)
    prepared = function(rows)
    if prepared is None or getattr(prepared, "shape", (count,))[:1] != (count,):
        remedy = "It must return the model's input, and drop no row."
        raise InputError(f"`preprocess` did not give a row for each of {count:,} rows. {remedy}")
    return prepared if index is None else in_order(prepared, index)
