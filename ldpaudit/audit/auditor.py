"""`Auditor`, the entry point in Python.

It attaches to a model and its data once, checking both, and then answers any number of calls: a
whole audit, the design of a plan, or utility and robustness regions row by row.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd

from ldpaudit.attach import provenance
from ldpaudit.attach.attaching import named_by_text, open_subject, private_domains
from ldpaudit.attach.people import refuse_rare_categories
from ldpaudit.audit.result import Result
from ldpaudit.audit.steps import PreparedAudit, WithoutNoise, warn_of_broken_limits
from ldpaudit.data.groups import names_in
from ldpaudit.domains import Domain
from ldpaudit.errors import AuditError, InputError, Problems, WorkersLostError
from ldpaudit.gate.limits import Gate, check_limits
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.inference.sampling import ROW_PRECISION
from ldpaudit.inference.stage import Evaluator, checked_plan_rules, inference_rules
from ldpaudit.mechanisms import Mechanism, find_mechanism
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, plan_of
from ldpaudit.models import open_model
from ldpaudit.parallel.checkpoints import Checkpoints, Work
from ldpaudit.parallel.pool import open_pool
from ldpaudit.plans.plan import Plan
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.options import describing
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Settings, Training
from ldpaudit.search.design import PlanSearch
from ldpaudit.stage import refuse_arrays, why_no_scores

TableSource: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any] | str | os.PathLike[str]


@describing(DataOptions, AuditOptions)
class Auditor:
    """Audits what local differential privacy costs one classifier, on one test set.

    Making an auditor reads the data, checks it against the model and predicts every test row. Call
    `run` for a whole audit and `design` for a plan. `utility`, `regions` and `region_mass` answer
    row by row. The model and the data are never changed.

    Parameters
    ----------
    model : object or path
        A fitted estimator or pipeline, a booster, a torch module, an onnxruntime session, a
        function from a DataFrame (or from the arrays, where the data is arrays) to labels, the path
        of a model file that needs no trust, or what `load_model` returns.
    test : table, arrays or path
        A pandas, polars or pyarrow table; a mapping of names to arrays; a pair of arrays, which are
        named "x" and "y"; a torch Dataset of ("x", "y") or ("x", "y", "group") items; or the path
        of a data file. Arrays are named like columns. In place of the names of its columns,
        `groups` may hold each row's group.
    private : mapping or list of str, optional
        Each private column's `Numeric` or `Categorical` domain. With None for a domain, or a plain
        list of names, domains are inferred from the data and a finding says so. An array has one
        domain, and each of its elements is randomised as a column is. With no private column, only
        the training set's labels are randomised.
    train : table, arrays or path, optional
        The training set, in any form that `test` takes. Without it the training stage is skipped.
    preprocess : transformer or callable, optional
        A fitted transformer, or a function, from the raw table to the model's input. It comes after
        the noise. Each training run fits a transformer afresh.
    recipe : estimator or callable, optional
        An unfitted classifier, or a function that returns one, for the training stage.

    Raises
    ------
    InputError
        With every problem that was found in the arguments, the data and the model.

    Examples
    --------
    >>> import pandas as pd
    >>> from ldpaudit import Auditor, Numeric
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> people = pd.DataFrame({"age": [20, 30, 70, 80] * 25, "retired": [0, 0, 1, 1] * 25})
    >>> model = DecisionTreeClassifier().fit(people[["age"]], people["retired"])
    >>> auditor = Auditor(model, people, label="retired", private={"age": Numeric(0, 100)})

    The examples of the methods, and of `Result`, continue from this one.
    """

    def __init__(
        self,
        model: Any,
        test: TableSource,
        *,
        label: str,
        private: Mapping[str, Domain | None] | Sequence[str] | None = None,
        train: TableSource | None = None,
        preprocess: Any = None,
        recipe: Any = None,
        groups: Any = None,
        positive: Any = None,
        threshold: float | None = None,
        features: Sequence[str] | None = None,
        label_map: Mapping[Any, Any] | None = None,
        bands: Mapping[str, Sequence[float]] | None = None,
        weights: str | None = None,
        person: str | Literal[False] | None = None,
        already_randomised: Mapping[str, float | Mapping[str, Any]] | None = None,
        split: str | Mapping[str, Any] | None = None,
        drop_unlabelled: bool = False,
        expected_accuracy: float | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str | None = None,
        header_row: int | None = None,
        sheet: str | int | None = None,
        columns: Sequence[str] | None = None,
        images: str | None = None,
        image_size: int | Sequence[int] | None = None,
        image_channels: int | None = None,
        min_group_size: int = 30,
        seed: int = 0,
        confidence: float = 0.95,
        budget: Budget = "per_column",
        title: str | None = None,
        owner: str | None = None,
        purpose: str | None = None,
        version: str | None = None,
        lawful_basis: str | None = None,
        retention: str | None = None,
        collections: int | None = None,
        epsilon_rationale: str | None = None,
    ) -> None:
        arguments, problems = locals(), Problems()
        audit_keys = {key: arguments[key] for key in AuditOptions.model_fields}
        audit = AuditOptions.salvage(audit_keys, problems) or AuditOptions()
        # Only the table shows whether `groups` holds names or each row's group.
        keys = {key: arguments[key] for key in DataOptions.model_fields if key != "groups"}
        keys |= {key: named_by_text(keys[key]) for key in ("label", "features", "person")}
        data = DataOptions.salvage(keys, problems) or DataOptions(label=str(label))
        domains = dict.fromkeys(names_in(private))
        with problems.collect():
            domains = private_domains(private, trains=train is not None or split is not None)
        code = {"preprocess": preprocess, "recipe": recipe}
        self._attach((model, test, train), Settings(audit, data, domains), groups, problems, **code)

    @classmethod
    def _from_settings(cls, model: Any, test: Any, train: Any, settings: Settings) -> Self:
        """Make an auditor for the command line, whose config has been validated already."""
        auditor, problems = cls.__new__(cls), Problems()
        with problems.collect():
            private_domains(settings.private, trains=bool(train or settings.data.split))
        auditor._attach((model, test, train), settings, settings.data.groups, problems)
        return auditor

    def _attach(
        self, given: Sequence[Any], settings: Settings, groups: Any, problems: Problems, **code: Any
    ) -> None:
        """Open the model and the two tables. Raise their problems along with those found before."""
        (model, test, train), adapter, model_hash = given, None, None
        with problems.collect():
            adapter, model_hash = open_model(model, **code)
        attached = open_subject(adapter, test, train, settings, groups, problems)
        self._settings, self._read_whole = attached.settings, attached.whole
        self._hashes, audit = {"model": model_hash, **attached.hashes}, attached.settings.audit
        self._evaluator = Evaluator(attached.subject, audit.seed, audit.confidence, attached.parts)

    def _rules(self, mechanism: str | type[Mechanism], epsilon: float, delta: float) -> RuleSet:
        subject, budget = self._evaluator.subject, self._settings.audit.budget
        return inference_rules(subject, find_mechanism(mechanism), epsilon, budget, delta).checked()

    @cached_property
    def _every_row(self) -> Evaluator:
        """An evaluator of the test rows as the user gave them, with a folder read in one piece."""
        evaluator, options = self._evaluator, self._settings.audit
        self._require_private()
        subject = (self._read_whole() if self._read_whole else evaluator.subject).as_reported()
        if subject is evaluator.subject:
            return evaluator
        return Evaluator(subject, options.seed, options.confidence, None)

    def regions(self, *, sampled_rows: int = SAMPLED_ROWS) -> pd.DataFrame:
        """Find each row's robustness region: a box of private values that keeps its prediction.

        Parameters
        ----------
        sampled_rows : int, default 200
            How many rows get a region, where regions cannot be proved and must be sampled.

        Returns
        -------
        DataFrame
            By test row: `radius`, `proved`, `empty` and the box. The box is `NAME_lower` and
            `NAME_upper` for a numeric column, and `NAME_values` for a categorical one.

        Examples
        --------
        >>> auditor.regions().loc[0, ["age_lower", "age_upper"]].astype(float).round(2).tolist()
        [0.0, 50.0]
        """
        evaluator = self._every_row
        return evaluator.analysis.regions(sampled_rows).to_frame(evaluator.subject)

    def region_mass(
        self,
        mechanism: str | type[Mechanism],
        epsilon: float,
        *,
        delta: float = 1e-5,
        sampled_rows: int = SAMPLED_ROWS,
    ) -> pd.DataFrame:
        """Compute each test row's chance of staying inside its robustness region under the noise.

        For a proved region this is a lower bound on the row's utility, and its basis is "exact".
        For a sampled region it is an estimate with no limits, and its basis is "approximate".

        Parameters
        ----------
        mechanism : str or subclass of Mechanism
            A standard mechanism's name, or your own class. It randomises the numeric columns, and
            categorical ones get randomized response.
        epsilon : float
            The ε of each column, or the total where the auditor's `budget` is "total".
        delta : float, default 1e-5
            The δ of a mechanism that has one, such as "gaussian".
        sampled_rows : int, default 200
            How many rows get a region, where regions cannot be proved and must be sampled.

        Returns
        -------
        DataFrame
            `value`, `lower`, `upper` and `basis`, for each test row that has a region.

        Examples
        --------
        >>> print(auditor.region_mass("laplace", 2).loc[0, "value"].round(3))
        0.726
        """
        evaluator = self._every_row
        rule_set = self._rules(mechanism, epsilon, delta)
        regions = evaluator.analysis.regions(sampled_rows)
        mass = regions.mass(evaluator.subject, rule_set)
        limit, basis = (mass, "exact") if regions.proved else (float("nan"), "approximate")
        table = {"value": mass, "lower": limit, "upper": limit, "basis": basis}
        return pd.DataFrame(table, index=evaluator.subject.index[regions.rows])

    def utility(
        self,
        mechanism: str | type[Mechanism] | Plan,
        epsilon: float | None = None,
        *,
        delta: float = 1e-5,
        precision: float = ROW_PRECISION,
    ) -> pd.DataFrame:
        """Compute each test row's utility: the chance that its prediction survives the noise.

        Parameters
        ----------
        mechanism : str, subclass of Mechanism, or Plan
            A standard mechanism's name, or your own class. It randomises the numeric columns, and
            categorical ones get randomized response. With a plan, every test row is listed, also
            those that designed it.
        epsilon : float, optional
            The ε of each column, or the total where the auditor's `budget` is "total". A plan has
            its ε already, and takes none.
        delta : float, default 1e-5
            The δ of a mechanism that has one, such as "gaussian".
        precision : float, default 0.01
            Sampled values are within this distance of the truth, for all rows at once, at the
            auditor's confidence.

        Returns
        -------
        DataFrame
            By test row: `value`, its limits `lower` and `upper`, and the `basis` that they have.

        Examples
        --------
        The first row is 0.3 of the range from the model's cut, so it has 1 − exp(−2 × 0.3) / 2:

        >>> first = auditor.utility("laplace", 2).loc[0]
        >>> print(first["value"].round(3), first["basis"])
        0.726 exact
        """
        evaluator = self._every_row
        if not 0 < precision < 1:
            raise InputError(f"precision is {precision!r}. Give a number between 0 and 1.")
        if isinstance(mechanism, Plan) and epsilon is None:
            rule_set = checked_plan_rules(evaluator.subject, mechanism)
        elif isinstance(mechanism, Plan) or epsilon is None:
            raise InputError("Give either a mechanism and `epsilon`, or a plan alone.")
        else:
            rule_set = self._rules(mechanism, epsilon, delta)
        columns = evaluator.analysis.utility(rule_set, precision)
        table = dict(zip(("value", "lower", "upper", "basis"), columns, strict=True))
        return pd.DataFrame(table, index=evaluator.subject.index)

    def plan(
        self, mechanism: str | type[Mechanism], epsilon: float, *, delta: float = 1e-5
    ) -> Plan:
        """Turn a standard mechanism into a plan, on a grid, so that it can have a client.

        Parameters
        ----------
        mechanism : str or subclass of Mechanism
            A standard mechanism's name, or your own class. It randomises the numeric columns, and
            categorical ones get randomized response.
        epsilon : float
            The ε of each column, or the total where the auditor's `budget` is "total".
        delta : float, default 1e-5
            The δ of a mechanism that has one, such as "gaussian".

        Returns
        -------
        Plan
            Its ε is computed from its whole-number weights, and it has no δ.

        Examples
        --------
        >>> [len(part.responses) for part in auditor.plan("piecewise", epsilon=2).parts]
        [100]
        """
        self._require_private()
        refuse_arrays(self._evaluator.subject)
        refuse_rare_categories(self._evaluator.subject)
        rule_set = self._rules(mechanism, epsilon, delta)
        model = self._evaluator.subject.model
        origin = provenance.origin(rule_set.mechanism, model, self._hashes)
        return plan_of(rule_set, origin, self._settings.audit.collections or 1)

    def design(
        self,
        gate: Gate | None = None,
        *,
        epsilon: float | None = None,
        joint: bool = True,
        ask: bool = False,
        progress: Progress | None = None,
    ) -> Plan:
        """Design a plan for the model: the least ε that the gate accepts, or the best at one ε.

        The training rows design the plan, or else about half of the test rows do. The other test
        rows judge it. If only a lack of rows is in the way, the plan whose estimates meet the
        limits is returned, with a warning that names the rows needed.

        Parameters
        ----------
        gate : Gate, optional
            The limits that steer the plan. Without `epsilon`, one of them must be a target, such as
            `min_utility`.
        epsilon : float, optional
            The total to spend, within a `max_total_epsilon` that the gate requires. The plan is
            then returned whether or not it meets the limits. With no target, it has the best
            average utility that was found.
        joint : bool, default True
            Whether one response covers all the columns. False gives each column a part of its own,
            for values that are collected at different times, and needs more ε.
        ask : bool, default False
            Whether the plan asks each person one question, which the server makes from their public
            inputs. That usually needs less ε. It gives a class and no score, so AUC can have no
            limit.
        progress : callable, optional
            Called on the way, as `progress(step, done, total)`.

        Returns
        -------
        Plan

        Raises
        ------
        AuditError
            If no plan is accepted. The message says how near the best one came, and with `ask`,
            whether a fixed plan is accepted.

        Examples
        --------
        >>> plan = auditor.design(epsilon=2)
        >>> print(len(plan.parts[0].responses), f"{plan.parts[0].chances.max():.3f}")
        2 0.881
        """
        self._require_private()
        _check_types(gate=gate).raise_if_any()
        subject, options = self._evaluator.subject, Design(epsilon=epsilon, joint=joint, ask=ask)
        if gate:
            groupings = [partition.columns for partition in subject.partitions]
            has_positive, reason = subject.positive is not None, why_no_scores(subject)
            check_limits(gate, groupings, has_positive=has_positive, why_no_scores=reason)
            warn_of_broken_limits(self._evaluator.sample.subject, self._settings, gate, 3)
        attached = self._evaluator, self._settings, self._hashes
        designed = PlanSearch(*attached, gate, options, progress or silent).run()
        if designed.option is None:
            raise AuditError(designed.note)
        if designed.note:
            warnings.warn(designed.note, stacklevel=2)
        return Plan.model_validate(designed.option.plan)

    def _without_noise(self, step: int = 1) -> WithoutNoise:
        """Judge the clean model on one in `step` people, so that `init` writes limits it meets."""
        subject = self._evaluator.subject
        some = subject.only(subject.rows_of(np.arange(0, subject.people, step)))
        return WithoutNoise(some, self._settings)

    def _require_private(self) -> None:
        if not self._evaluator.subject.domains:
            raise InputError("This step randomises private columns. Declare one in `private`.")

    def run(
        self,
        inference: Inference | None = None,
        training: Training | None = None,
        gate: Gate | None = None,
        *,
        design: Design | None = None,
        jobs: int | None = None,
        scheduler: str | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Run a whole audit: measure the candidates of both stages, and judge them by the gate.

        Where the gate has a target, the audit also recommends a standard mechanism and designs a
        plan. Neither changes the verdict.

        Parameters
        ----------
        inference : Inference, optional
            The mechanisms and values of ε for the model's inputs.
        training : Training, optional
            Those for the training rows, and how the model is retrained on them.
        gate : Gate, optional
            The limits, and which candidates they judge.
        design : Design, optional
            Sets the designed plan's total ε, or turns designing off.
        jobs : int, optional
            The number of worker processes, or -1 for every core. By default, long work gets every
            core. The result does not depend on it.
        scheduler : str, optional
            The address of a Dask cluster, which takes the workers' place. So does an active client.
        checkpoints : path, optional
            A folder that keeps finished work, from which a later run of the same audit resumes.
        progress : callable, optional
            Called on the way, as `progress(step, done, total)`.

        Returns
        -------
        Result
            The verdict, with every measurement, check and finding.

        Raises
        ------
        InputError
            With every problem of the settings, before any work.

        Notes
        -----
        An unexpected exception in the design is raised with the finished audit as `audit_result`.

        Examples
        --------
        >>> from ldpaudit import Gate, Inference
        >>> gate = Gate(max_disparity=False, min_accuracy_ratio=False, min_utility=0.8)
        >>> result = auditor.run(Inference(mechanisms="laplace", epsilons=8), gate=gate, jobs=1)
        >>> result.verdict
        'pass'
        """
        problems = _check_types(inference=inference, training=training, gate=gate, design=design)
        if jobs is not None and not (isinstance(jobs, int) and (jobs >= 1 or jobs == -1)):
            problems.add(f"jobs is {jobs!r}. Give a whole number, 1 or more, or -1 for every core.")
        if jobs is not None and scheduler is not None:
            problems.add("`jobs` is for local workers and `scheduler` for a cluster. Give one.")
        problems.raise_if_any()
        attached = self._evaluator, self._read_whole, self._settings, self._hashes
        audit = PreparedAudit(*attached, inference, training, gate or Gate(), design or Design())
        key = audit.key() if checkpoints else None
        kept = Checkpoints(Path(checkpoints) if checkpoints and key else None, key or "")
        try:
            with open_pool(jobs, scheduler) as pool:
                return audit.perform(Work(pool, kept, progress or silent))
        except WorkersLostError as error:
            raise WorkersLostError(f"{error} {kept.how_to_resume}") from None


def _check_types(**arguments: object) -> Problems:
    """List the arguments that are neither None nor of the class that they are named after."""
    problems = Problems()
    for kind in (Inference, Training, Gate, Design):
        name = kind.__name__
        if not isinstance(value := arguments.get(name.lower()), kind | None):
            problems.add(f"{name.lower()} is {value!r}. Give ldpaudit.{name}(...).")
    return problems
