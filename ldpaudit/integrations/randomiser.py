"""`Randomiser`, a scikit-learn transformer that simulates collection under LDP.

It reads a table and applies the rules as an audit does, so a pipeline that starts with it trains on
the same kind of rows that the audit measured. Most of this module keeps scikit-learn's conventions:
a table comes back in its own shape, names and types.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ldpaudit.attach.attaching import private_domains
from ldpaudit.data.columns import Vocabulary, distinct_values
from ldpaudit.data.readers.base import ReadContext
from ldpaudit.data.readers.typed_formats import from_memory
from ldpaudit.data.rows import PrivateValues, fill_of, infer_domain, private_columns
from ldpaudit.data.tables import Table, table_hash
from ldpaudit.domains import Domain, Numeric, by_input
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Mechanism, find_for_training
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set, plan_rules
from ldpaudit.numerics import stream
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.options import Delta, Epsilon, Options
from ldpaudit.schema.settings import PlanChoice, TrainingChoice

Private: TypeAlias = Mapping[Any, Domain | None] | Sequence[str] | None


def named_table(X: Any) -> pd.DataFrame | None:
    """Convert a pandas, polars or pyarrow table. Anything else, such as an array, gives None."""
    return None if isinstance(X, np.ndarray) else from_memory(X, ReadContext("X"))


class Noise(Options):
    """The arguments that choose the noise, which `Randomiser` and `make_scorer` share."""

    mechanism: TrainingChoice
    epsilon: Epsilon | None
    delta: Delta
    budget: Budget
    plan: PlanChoice | None

    def domains(self, private: Private) -> dict[str, Domain | None]:
        """Give each private column its domain, or None for one that must be inferred.

        This raises every problem that can be seen without the data.
        """
        problems, planned = Problems(), self.plan.domains if self.plan else {}
        if (self.plan is None) == (self.epsilon is None):
            problems.add("Give either `private` and `epsilon`, or a `plan`, which has its own ε.")
        with problems.collect():
            if not (named := private_domains(planned if private is None else private, trains=True)):
                raise InputError("private: no column is named. Declare one, or give a `plan`.")
        problems.raise_if_any()
        domains = {name: domain or planned.get(name) for name, domain in named.items()}
        if all(domains.values()):
            self.rules({name: domain for name, domain in domains.items() if domain})
        return domains

    def rules(self, domains: Mapping[str, Domain], **keywords: Any) -> RuleSet:
        """Build the rules for these domains. `keywords` go to `make_rule_set`."""
        if self.plan:
            return plan_rules(self.plan, domains)
        assert self.epsilon is not None
        kind, keywords = find_for_training(self.mechanism), keywords | {"delta": self.delta}
        return make_rule_set(kind, self.epsilon, domains, self.budget, **keywords).checked()


class Randomiser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Transform a table into what would arrive under LDP, to train or test with the noise.

    It is a simulation and protects nobody: it sees the true values, and its generator is not
    secure. To collect data, export a plan's client. Serve and audit a pipeline without this step,
    since rows then arrive with their noise.

    Names, order, index and dtypes stay, but a numeric private column of integers becomes a float
    unless its domain is `integer`. The grid of `rr` and `exponential` is that of inference. It
    passes scikit-learn's estimator checks, except the two that want a row's output to be the same
    in another batch or order.

    Parameters
    ----------
    private : dict or list, optional
        Each private column's domain, as for `Auditor`. A number is a column's position.
    mechanism : str or type, default "piecewise"
        A mechanism's name or class, or the name of an encoding for one-hot answers.
    epsilon : float, optional
        The ε of each column, or the total where `budget` is "total".
    random_state : int, RandomState or Generator, optional
        With a whole number, the same table always gets the same noise, and any other table gets
        independent noise. Otherwise every call draws anew.
    plan : Plan, str or path, optional
        A plan to follow, in the place of `private`, `mechanism` and `epsilon`.
    budget : {"per_column", "total"}, default "per_column"
        What `epsilon` stands for.
    delta : float, default 1e-5
        The δ of each column, for `gaussian`.

    Attributes
    ----------
    domains_ : dict
        The private columns' domains, including those that `fit` inferred.
    fills_ : dict
        What replaces each private column's missing values before the noise: its `fill`, or else
        the rounded median or the commonest category that `fit` saw. It is empty for a plan.
    epsilon_total_ : float
        What one row spends.

    Examples
    --------
    >>> from ldpaudit import Numeric
    >>> people = pd.DataFrame({"age": [25, 40, 61], "town": ["Ayr", "Ely", "Rye"]})
    >>> noisy = Randomiser({"age": Numeric(0, 100)}, "piecewise", epsilon=2).fit_transform(people)
    >>> print(noisy["age"].dtype, noisy["age"].between(0, 100).all(), noisy["town"].tolist())
    float64 True ['Ayr', 'Ely', 'Rye']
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
        """Check the settings, and learn the columns, their fills and how categories are spelled.

        Parameters
        ----------
        X : DataFrame, other table, or array
            The true values.
        y : ignored
            Labels are not randomised.

        Returns
        -------
        Randomiser
            This transformer.

        Examples
        --------
        >>> randomiser = Randomiser({"age": Numeric(0, 100)}, epsilon=2).fit(people)
        >>> randomiser.epsilon_total_
        2.0
        """
        frame = _by_text(data := self._checked(X, reset=True))
        self._takes_frame = isinstance(data, pd.DataFrame)
        noise = Noise(**{key: getattr(self, key) for key in Noise.model_fields})
        if noise.plan:
            noise.plan.require_fixed("`Randomiser`")
        private = noise.domains(_by_name(self.private, frame.columns))
        _require(frame, private)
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
        columns = {} if noise.plan else self._read(Table(frame, "X"))
        self.fills_ = {name: fill_of([column], fewest=1) for name, column in columns.items()}
        self._rules = noise.rules(self.domains_, fills=self.fills_)
        self.epsilon_total_ = self._rules.epsilon_total
        return self

    def transform(self, X: Any) -> Any:
        """Randomise the private columns of a table, and leave the others as they are.

        Parameters
        ----------
        X : DataFrame, other table, or array
            The true values, in the columns that `fit` saw.

        Returns
        -------
        DataFrame or ndarray
            A copy. It is a pandas DataFrame if `fit` and this call both got a table.

        Examples
        --------
        >>> Randomiser({"age": Numeric(0, 100)}, epsilon=2).fit(people).transform(people).shape
        (3, 2)
        """
        check_is_fitted(self)
        data = self._checked(X, reset=False)
        frame = _by_text(data)
        if set(frame.columns) != set(self._columns):  # scikit-learn has warned of it.
            frame.columns = self._columns
        table = Table(frame, "X")
        for name, values in self._drawn(table, self._generator(table)).items():
            if isinstance(domain := self.domains_.get(name), Numeric):
                values = values.astype(_number_dtype(frame[name].dtype, domain, values))
            frame[name] = values.set_axis(frame.index)
        # The later steps of a pipeline that was fitted on an array expect one.
        if isinstance(data, pd.DataFrame) and self._takes_frame:
            return frame.set_axis(data.columns, axis=1)
        return frame.to_numpy(dtype=object if _is_object_array(data) else None, copy=True)

    def _checked(self, X: Any, *, reset: bool) -> Any:
        """Validate X as scikit-learn does, and return it as a DataFrame or an array."""
        if (frame := named_table(X)) is None:
            # numpy would make text of all the numbers in rows that also hold text.
            has_text = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            dtype = object if has_text else None
            return validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False)
        return validate_data(self, frame, reset=reset, skip_check_array=True)

    def _generator(self, table: Table) -> np.random.Generator:
        """Make a generator from the seed and the table's contents.

        A seed alone would give every batch, and every copy of this transformer in a worker, the
        same noise in its first row, its second, and so on.
        """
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
        """Read the private columns as an audit does."""
        frame, problems = self._private_part(table), Problems()
        (columns,) = private_columns([table], [frame], self.domains_, self._spellings, problems)
        problems.raise_if_any()
        return columns

    def _drawn(self, table: Table, rng: np.random.Generator) -> dict[str, pd.Series]:
        """Draw the randomised values of the model's private inputs."""
        # A plan reads values as its clients do, and refuses the same ones.
        if plan := self._rules.plan:
            return dict(plan.randomise(self._private_part(table), int(rng.integers(2**62))).items())
        columns = self._read(table)
        drawn = self._rules.sample({name: read.values for name, read in columns.items()}, rng)
        inputs = (read.inputs(name, drawn[name]) for name, read in columns.items())
        return {column: pd.Series(values) for each in inputs for column, values in each.items()}


def _require(frame: pd.DataFrame, private: Any) -> None:
    """Refuse a table that lacks a private column, or that has two columns of one name."""
    problems = Problems()
    for name in by_input(private):
        with problems.collect():
            Table(frame, "X").require(name, "a private column")
    if frame.columns.has_duplicates:
        problems.add("X has two columns of one name. Rename one.")
    problems.raise_if_any()


def _by_name(private: Private, columns: pd.Index) -> Any:
    """Replace positions by names. As in a `ColumnTransformer`, a whole number can be a position."""

    def name(key: Any) -> Any:
        is_position = isinstance(key, Integral) and str(key) not in columns
        return columns[key] if is_position and 0 <= int(key) < len(columns) else key

    if isinstance(private, Mapping):
        return {name(key): domain for key, domain in private.items()}
    return list(map(name, private)) if isinstance(private, list | tuple) else private


def _by_text(data: Any) -> pd.DataFrame:
    """Copy the data into a DataFrame whose columns are named by text, as private columns are."""
    frame = pd.DataFrame(data, dtype=object if _is_object_array(data) else None, copy=True)
    return frame.set_axis([str(name) for name in frame.columns], axis=1)


def _is_object_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind not in "biuf"


def _number_dtype(dtype: Any, domain: Numeric, values: pd.Series) -> Any:
    """Keep the column's dtype if it can hold every output, and otherwise choose one that can."""
    plain = getattr(dtype, "numpy_dtype", dtype)
    if plain.kind == "f":
        return dtype if np.finfo(plain).max >= max(-domain.low, domain.high) else float
    if plain.kind in "iu" and domain.integer and not (dtype is plain and values.hasnans):
        limits = np.iinfo(plain)
        if limits.min <= domain.low and domain.high <= limits.max:
            return dtype
    return values.dtype
