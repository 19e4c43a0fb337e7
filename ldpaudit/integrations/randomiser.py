"""A scikit-learn transformer that simulates collection under LDP.

The arguments that say which noise to add: private columns with a mechanism and ε, or a plan.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ldpaudit.attach.attaching import private_domains
from ldpaudit.data.columns import Vocabulary, distinct_values
from ldpaudit.data.private import PrivateValues, fill_of, infer_domain, private_columns
from ldpaudit.data.readers.base import ReadContext
from ldpaudit.data.readers.typed_formats import from_memory
from ldpaudit.data.tables import Table, table_hash
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Domain, GridResponse, Mechanism, Numeric
from ldpaudit.mechanisms.domains import by_input
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.registry import find_for_training
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, encoded, make_rule_set
from ldpaudit.numerics import stream
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.rule import plan_rules
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.options import Delta, Epsilon, Options
from ldpaudit.schema.settings import PlanChoice, TrainingChoice
from ldpaudit.stage import checked

Private: TypeAlias = Mapping[Any, Domain | None] | Sequence[str] | None


class _Choice(Options):
    mechanism: TrainingChoice
    epsilon: Epsilon | None
    delta: Delta
    budget: Budget
    plan: PlanChoice | None


@dataclass(frozen=True)
class Noise:
    private: dict[str, Domain | None]
    """None for a domain that is to be inferred."""
    choice: _Choice

    @classmethod
    def of(cls, private: Private, **keywords: Any) -> "Noise":
        """Raises every problem that shows without the data."""
        choice, problems = _Choice(**keywords), Problems()
        if (choice.plan is None) == (choice.epsilon is None):
            problems.add("Give either `private` and `epsilon`, or a `plan`, which has its own ε.")
        own = {n: c.domain for n, c in choice.plan.columns.items()} if choice.plan else {}
        with problems.collect():
            if not (given := private_domains(own if private is None else private, trains=True)):
                raise InputError("private: no column is named. Declare one, or give a `plan`.")
        problems.raise_if_any()
        noise = cls({name: domain or own.get(name) for name, domain in given.items()}, choice)
        declared = {name: domain for name, domain in noise.private.items() if domain}
        if len(declared) == len(given):
            noise.rules(declared)
        return noise

    def rules(
        self,
        domains: Mapping[str, Domain],
        fills: Mapping[str, Any] | None = None,
        arrays: Mapping[str, Sequence[str]] | None = None,
    ) -> RuleSet:
        choice = self.choice
        if choice.plan:
            return plan_rules(choice.plan, domains)

        def under(kind: type[Mechanism]) -> RuleSet:
            assert choice.epsilon is not None
            return make_rule_set(
                kind,
                choice.epsilon,
                domains,
                choice.budget,
                arrays=arrays,
                fills=fills,
                delta=choice.delta,
            )

        kind = find_for_training(choice.mechanism)
        if issubclass(kind, Encoding):
            return encoded(under(GridResponse), kind)
        return checked(under(kind))


class Randomiser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Gives a table as it would arrive under LDP, to train or test a model with the noise.

    It is a simulation and protects nobody: it sees the true values, and its generator is not
    secure. To collect data, export a plan's client.

    >>> from ldpaudit import Numeric
    >>> people = pd.DataFrame({"age": [25, 40, 61], "town": ["Ayr", "Ely", "Rye"]})
    >>> noisy = Randomiser({"age": Numeric(0, 100)}, "piecewise", epsilon=2).fit_transform(people)
    >>> print(noisy["age"].dtype, noisy["age"].between(0, 100).all(), noisy["town"].tolist())
    float64 True ['Ayr', 'Ely', 'Rye']

    Args:
        private: Each private column's domain, as for `Auditor`. A number is a column's position.
        mechanism: A mechanism's name or class, or an encoding for one-hot answers.
        epsilon: For each column, or the total where `budget` is "total".
        random_state: With a whole number, the same table always gets the same noise, and any
            other table gets independent noise. Otherwise every call draws anew.
        plan: A `Plan` or its path, in the place of `private`, `mechanism` and `epsilon`.
        budget: "per_column" or "total".
        delta: Per column, for `gaussian`.

    Attributes:
        domains_: The private columns' domains, with those that `fit` inferred.
        fills_: What replaces each private column's missing values before the noise: its `fill`,
            or else the rounded median or the commonest category that `fit` saw. Empty for a plan.
        epsilon_total_: What one row spends.
    """

    def __init__(
        self,
        private: Private = None,
        mechanism: str | type[Mechanism] = "piecewise",
        epsilon: float | None = None,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        *,
        plan: Plan | str | os.PathLike[str] | None = None,
        budget: Budget = "per_column",
        delta: float = 1e-5,
    ) -> None:
        self.private, self.mechanism, self.epsilon = private, mechanism, epsilon
        self.random_state, self.plan, self.budget, self.delta = random_state, plan, budget, delta

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Checks the settings, and learns the columns, their fills and how categories are spelt."""
        keys = ("mechanism", "epsilon", "plan", "budget", "delta")
        frame = _by_text(given := self._checked(X, reset=True))
        self._takes_frame = isinstance(given, pd.DataFrame)
        named = _by_name(self.private, frame.columns)
        noise = Noise.of(named, **{key: getattr(self, key) for key in keys})
        self._plan, private = noise.choice.plan, noise.private
        self._require(frame, private)
        self._columns = list(frame.columns)
        self.domains_: dict[str, Domain] = {
            name: domain or infer_domain(name, frame[name].infer_objects())
            for name, domain in private.items()
        }
        # A later batch may lack a category, and must still spell it as the model has learnt it.
        self._spellings = {
            name: Vocabulary(distinct_values(frame[name]))
            for name, domain in by_input(self.domains_).items()
            if name in frame and not isinstance(domain, Numeric)
        }
        columns = {} if self._plan else self._read(Table(frame, "X"))
        self.fills_ = {name: fill_of([column], fewest=1) for name, column in columns.items()}
        self._rules = noise.rules(self.domains_, self.fills_)
        self.epsilon_total_ = self._rules.epsilon_total
        return self

    def transform(self, X: Any) -> Any:
        """A copy with the private columns randomised: a pandas DataFrame, or an array for one."""
        check_is_fitted(self)
        given = self._checked(X, reset=False)
        frame = _by_text(given)
        if set(frame.columns) != set(self._columns):  # scikit-learn has warned of it.
            frame.columns = self._columns
        table = Table(frame, "X")
        for name, values in self._drawn(table, self._generator(table)).items():
            if isinstance(domain := self.domains_.get(name), Numeric):
                values = values.astype(_number_dtype(frame[name].dtype, domain, values))
            frame[name] = values.set_axis(frame.index)
        # The later steps of a pipeline that was fitted on an array expect one.
        if isinstance(given, pd.DataFrame) and self._takes_frame:
            return frame.set_axis(given.columns, axis=1)
        return frame.to_numpy(dtype=object if _is_object_array(given) else None, copy=True)

    def _checked(self, X: Any, *, reset: bool) -> Any:
        context = ReadContext("X", [], ReadOptions())
        if isinstance(X, np.ndarray) or (frame := from_memory(X, context)) is None:
            # numpy would make text of all the numbers in rows that also hold text.
            has_text = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            dtype = object if has_text else None
            return validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False)
        return validate_data(self, frame, reset=reset, skip_check_array=True)

    @staticmethod
    def _require(frame: pd.DataFrame, private: Any) -> None:
        problems = Problems()
        for name in by_input(private):
            with problems.collect():
                Table(frame, "X").require(name, "a private column")
        if frame.columns.has_duplicates:
            problems.add("X has two columns of one name. Rename one.")
        problems.raise_if_any()

    def _generator(self, table: Table) -> np.random.Generator:
        """Named for the rows. A seed alone would give every batch, and every copy of this
        transformer in a worker, the same noise in its first row, its second, and so on."""
        state = self.random_state
        if isinstance(state, np.random.Generator):
            seed = int(state.integers(2**62))
        elif isinstance(state, Integral) and state >= 0:
            seed = int(state)
        else:
            seed = int(check_random_state(state).randint(2**62, dtype=np.int64))
        index = table.frame.index
        repeats = {"allow_duplicates": True} if isinstance(index, pd.MultiIndex) else {}
        levels = replace(table, frame=index.to_frame(index=False, **repeats))
        return stream(seed, "randomiser", table_hash(table), table_hash(levels))

    def _private_part(self, table: Table) -> pd.DataFrame:
        return table.frame[list(by_input(self.domains_))].reset_index(drop=True)

    def _read(self, table: Table) -> dict[str, PrivateValues]:
        frame, problems = self._private_part(table), Problems()
        (columns,) = private_columns([table], [frame], self.domains_, self._spellings, problems)
        problems.raise_if_any()
        return columns

    def _drawn(self, table: Table, rng: np.random.Generator) -> dict[str, pd.Series]:
        if self._plan:  # It reads values as its clients do, and refuses the same ones.
            seed = int(rng.integers(2**62))
            return dict(self._plan.randomise(self._private_part(table), seed).items())
        columns = self._read(table)
        drawn = self._rules.sample({name: own.values for name, own in columns.items()}, rng)
        return {
            column: pd.Series(values)
            for name, own in columns.items()
            for column, values in own.inputs(name, drawn[name]).items()
        }


def _by_name(private: Private, columns: pd.Index) -> Any:
    """As in a `ColumnTransformer`, a whole number that names no column is a position."""

    def name(key: Any) -> Any:
        is_position = isinstance(key, Integral) and str(key) not in columns
        return columns[key] if is_position and 0 <= int(key) < len(columns) else key

    if isinstance(private, Mapping):
        return {name(key): domain for key, domain in private.items()}
    return list(map(name, private)) if isinstance(private, list | tuple) else private


def _by_text(given: Any) -> pd.DataFrame:
    """A copy whose columns are named by text, as private columns are."""
    frame = pd.DataFrame(given, dtype=object if _is_object_array(given) else None, copy=True)
    return frame.set_axis([str(name) for name in frame.columns], axis=1)


def _is_object_array(given: Any) -> bool:
    return isinstance(given, np.ndarray) and given.dtype.kind not in "biuf"


def _number_dtype(own: Any, domain: Numeric, values: pd.Series) -> Any:
    """The column's own dtype, wherever that holds every output."""
    plain = getattr(own, "numpy_dtype", own)
    if plain.kind == "f":
        return own if np.finfo(plain).max >= max(-domain.low, domain.high) else float
    if plain.kind in "iu" and domain.integer and not (own is plain and values.hasnans):
        limits = np.iinfo(plain)
        if limits.min <= domain.low and domain.high <= limits.max:
            return own
    return values.dtype
