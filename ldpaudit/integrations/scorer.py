"""`make_scorer`: one figure of an audit as a scikit-learn scorer.

It lets a hyperparameter search choose the model that does best under the noise. Each call runs the
inference stage on the fold for one candidate, so the score is what an audit would report. It skips
the regions, the proxies, the search and the probing of the inputs, and the score has no interval.
The chosen model still needs an audit on rows that did not choose it.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from ldpaudit.attach.attaching import attach
from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import names_in
from ldpaudit.data.loading import load_data
from ldpaudit.domains import by_input
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.inference.stage import Evaluator, audit_rules, checked_plan_rules
from ldpaudit.integrations.randomiser import Noise, Private, Randomiser, named_table
from ldpaudit.mechanisms import Mechanism, find_mechanism
from ldpaudit.mechanisms.rule_set import Budget
from ldpaudit.metrics.catalogue.utility import WORST_UTILITY
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.models import open_model
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.settings import AuditOptions, Settings
from ldpaudit.stage import ASKS_NO_SCORES, why_no_scores

_LABEL, _WEIGHTS = "(y)", "(sample_weight)"


def make_scorer(
    figure: str,
    private: Private = None,
    mechanism: str | type[Mechanism] = "piecewise",
    epsilon: float | None = None,
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    groups: str | Sequence[str | Sequence[str]] | None = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    positive: Any = 1,
    threshold: float | None = None,
    min_group_size: int = 30,
    budget: Budget = "per_column",
    delta: float = 1e-5,
    seed: int = 0,
) -> "Scorer":
    """Make a scorer, for `GridSearchCV` and the like, from one figure of an audit.

    The score is what an audit would give for one mechanism and ε, or for a plan. Higher is better,
    so a loss or a gap is negated. Where a pipeline starts with a `Randomiser`, the scorer's noise
    takes that step's place.

    Parameters
    ----------
    figure : str
        "accuracy", "utility", "auc", "auc_loss", "brier", or the name of any other figure of the
        inference stage.
    private : dict or list, optional
        Each private column's domain, as for `Auditor`.
    mechanism : str or type, default "piecewise"
        A mechanism's name or class.
    epsilon : float, optional
        The ε of each column, or the total where `budget` is "total".
    plan : Plan, str or path, optional
        A plan to score under, in the place of `private`, `mechanism` and `epsilon`.
    groups : str or list, optional
        The columns of X that define groups. The worst grouping gives the score.
    bands : dict, optional
        The edges that cut a numeric group column into bands, as for `Auditor`.
    positive : default 1
        The positive class, for a figure that needs one.
    threshold : float, optional
        For two classes: answer `positive` when its probability is at least this.
    min_group_size : int, default 30
        The fewest rows with which a group counts.
    budget : {"per_column", "total"}, default "per_column"
        What `epsilon` stands for.
    delta : float, default 1e-5
        The δ of each column, for `gaussian`.
    seed : int, default 0
        The seed for any sampling.

    Returns
    -------
    callable
        `scorer(estimator, X, y, sample_weight=None)`, which returns a float.

    Examples
    --------
    Every row is 0.3 of the range from this model's cut, so it scores 1 − exp(−2 × 0.3) / 2.

    >>> from ldpaudit import Numeric
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = pd.DataFrame({"age": [20, 80] * 25}), [0, 1] * 25
    >>> scorer = make_scorer("accuracy", {"age": Numeric(0, 100)}, "laplace", epsilon=2)
    >>> round(scorer(DecisionTreeClassifier().fit(X, y), X, y), 3)
    0.726
    """
    # A search turns a scorer's error into NaN, so all that can be checked is checked here.
    problems, metric = Problems(), None
    with problems.collect():
        metric = _find_metric(figure, has_groups=bool(names_in(groups)))
    with problems.collect():
        find_mechanism(mechanism)
        noise = Noise(mechanism=mechanism, epsilon=epsilon, plan=plan, budget=budget, delta=delta)
        domains = noise.domains(private)
    audit = AuditOptions.salvage({"seed": seed}, problems)
    if threshold is None and not (metric and metric.needs_positive):
        positive = None
    keys = {"label": _LABEL, "groups": groups, "bands": bands, "min_group_size": min_group_size}
    data = DataOptions.salvage(keys | {"positive": positive, "threshold": threshold}, problems)
    problems.raise_if_any()
    assert metric and audit and data  # noqa: PT018
    if metric.needs_scores and noise.plan and noise.plan.questions:
        raise InputError(f"The figure {metric.name!r} cannot be measured: {ASKS_NO_SCORES}")
    return Scorer(metric.name, noise, Settings(audit, data, domains))


def _find_metric(name: Any, *, has_groups: bool) -> Metric:
    """Look up an inference metric by name, and check that it has any groups that it needs."""
    known = {metric.name: metric for metric in METRICS.values() if metric.applies_to("inference")}
    known = {"accuracy": known["accuracy_private"], **known}
    if not isinstance(name, str) or name not in known:
        raise InputError(f"{name!r} is no figure of the inference stage. {suggestion(name, known)}")
    if not known[name].of_candidates and not has_groups:
        raise InputError(f"The figure {name!r} compares groups. Name a column of X in `groups`.")
    return known[name]


@dataclass(frozen=True, repr=False)
class Scorer:
    """What `make_scorer` returns. It holds only settings, so a search can send it to workers."""

    figure: str
    noise: Noise
    settings: Settings

    def __repr__(self) -> str:
        noise = self.noise
        under = noise.plan or f"{find_mechanism(noise.mechanism).name} at ε = {noise.epsilon:g}"
        return f"<ldpaudit scorer: {self.figure} under {under}>"

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Audit the fitted estimator on these rows, and return the signed figure."""
        metric, audit = METRICS[self.figure], self.settings.audit
        model, randomiser = self._as_served(estimator)
        subject = self._subject(model, X, y, sample_weight)
        subject = replace(subject, fills={**subject.fills, **_learnt_fills(randomiser, subject)})
        if metric.needs_scores and (reason := why_no_scores(subject)):
            raise InputError(f"The figure {metric.name!r} cannot be measured: {reason}")
        if self.noise.plan:
            rules = checked_plan_rules(subject, self.noise.plan)
        else:
            arrays = subject.layout.wide
            rules = self.noise.rules(subject.private, fills=subject.fills, arrays=arrays)
        evaluator = Evaluator(subject, audit.seed, audit.confidence, None)
        wanted: Any = {"worst": metric is WORST_UTILITY, "scored": [0] * metric.needs_scores}
        (candidate,), _ = audit_rules(evaluator, self.settings, [rules], Work(), **wanted)
        records = [candidate] if metric.of_candidates else []
        groupings = candidate.groupings.values() if metric.by_groups else ()
        estimates = [metric.read(record) for record in (*records, *groupings)]
        if None in estimates:
            raise InputError(
                f"These {subject.people:,} rows give no {metric.words}. {metric.if_undefined} A "
                f"group counts from `min_group_size`, {self.settings.data.min_group_size} rows."
            )
        sign = -1 if metric.comparison == "at most" else 1
        return min(sign * float(estimate.value) for estimate in estimates if estimate)

    def _as_served(self, estimator: Any) -> tuple[Any, Randomiser | None]:
        """Split off a leading `Randomiser`, which belongs to training and would add noise twice."""
        estimator = getattr(estimator, "best_estimator_", estimator)
        if not isinstance(estimator, Pipeline) or not isinstance(first := estimator[0], Randomiser):
            return estimator, None
        covered = by_input(self.settings.private)
        if others := [n for n in by_input(getattr(first, "domains_", {})) if n not in covered]:
            raise InputError(
                f"The pipeline's Randomiser also randomises {listing(others)}, which the scorer "
                "would leave clean. Give both the same private columns."
            )
        return estimator[1:], first

    def _subject(self, estimator: Any, X: Any, y: Any, sample_weight: Any) -> Subject:
        """Attach the estimator to X and y, as `Auditor` does for a model and a test table."""
        model, _ = open_model(estimator, hashed=False)
        private, options = self.settings.private, self.settings.data
        if (frame := named_table(X)) is None:
            table: Any = _arrays(X, whole=list(private) == ["x"])
            features = list(table)
        else:
            features = [str(name) for name in frame.columns]
            table = frame.set_axis(features, axis=1)
            labels = dict(zip(features, frame.columns, strict=True))
            model = model.with_column_labels({n: key for n, key in labels.items() if n != key})
        rows, problems = len(table[features[0]]), Problems()
        table[_LABEL] = _one_column("y", y, rows)
        settled: dict[str, Any] = {} if model.input_names(features) else {"features": (*features,)}
        if sample_weight is not None:
            table[_WEIGHTS] = _one_column("sample_weight", sample_weight, rows)
            settled["weights"] = _WEIGHTS
        options = options.model_copy(update=settled)
        data = load_data(table, None, options, features, options.groups, problems)
        data = replace(data, tables=[replace(data.tables[0], name="X")])
        return attach(model, data, private, problems, inspected=False)


def _learnt_fills(randomiser: Any, subject: Subject) -> dict[str, Any]:
    """The fills that a pipeline's `Randomiser` learnt, for domains that are the same here."""
    domains = getattr(randomiser, "domains_", {})
    same = [n for n, d in domains.items() if replace(d, fill=None) == subject.private.get(n)]
    return {name: randomiser.fills_[name] for name in same if name in randomiser.fills_}


def _one_column(name: str, values: Any, rows: int) -> Any:
    """Flatten labels or weights. As in scikit-learn, a table with one column is accepted."""
    array = np.asarray(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} has the shape {array.shape}. Give one value for each row of X.")
    return array.ravel()


def _arrays(X: Any, *, whole: bool) -> dict[str, Any]:
    """Name an array as "x" if it is private as a whole, and otherwise its columns by position."""
    array = np.asarray(X)
    if whole:
        return {"x": array}
    if array.ndim != 2:
        raise InputError(
            f"X is a {type(X).__name__} that is no table. Give a DataFrame or a dense 2-D array, "
            'or declare the whole array private, as "x".'
        )
    columns = pd.DataFrame(array).infer_objects()
    return {str(name): column.to_numpy() for name, column in columns.items()}
