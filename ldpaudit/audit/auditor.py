"""The entry point: attach to a model and its data, then call the steps in order."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import pandas as pd

from ldpaudit.attach import provenance
from ldpaudit.attach.attaching import named_by_text, names_in, open_subject, private_domains
from ldpaudit.attach.people import refuse_rare_categories
from ldpaudit.audit.result import Result
from ldpaudit.audit.steps import PlannedAudit, WithoutNoise, warn_of_broken_limits
from ldpaudit.errors import AuditError, InputError, Problems, WorkersLostError
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import check_limits
from ldpaudit.inference.chunks import Evaluator
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.inference.sampling import ROW_PRECISION
from ldpaudit.inference.stage import inference_rules
from ldpaudit.mechanisms import Domain, Mechanism
from ldpaudit.mechanisms.registry import find_mechanism
from ldpaudit.mechanisms.rule_set import Budget, RuleSet
from ldpaudit.models import open_model
from ldpaudit.parallel.checkpoints import Checkpoints, Work
from ldpaudit.parallel.pool import open_pool
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.rule import plan_of
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.options import describing
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Settings, Training
from ldpaudit.search.design import PlanSearch
from ldpaudit.stage import checked, refuse_arrays

TableSource: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any] | str | os.PathLike[str]


@describing(DataOptions, AuditOptions)
class Auditor:
    """Audits one classifier on one test set. The model and the data are never changed.

    >>> from ldpaudit import Numeric
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> people = pd.DataFrame({"age": [20, 30, 70, 80] * 25, "retired": [0, 0, 1, 1] * 25})
    >>> model = DecisionTreeClassifier().fit(people[["age"]], people["retired"])
    >>> auditor = Auditor(model, people, label="retired", private={"age": Numeric(0, 100)})

    The examples of the methods and of `Result` go on from this one.

    Args:
        model: A fitted estimator or pipeline, a booster, a torch module, an onnxruntime session, a
            function from a DataFrame (or from the arrays, where the data is arrays) to labels, the
            path of a model file that needs no trust, or what `load_model` gives.
        test: A pandas, polars or pyarrow table; a mapping of names to arrays; a pair of
            arrays, "x" and "y"; a torch Dataset of ("x", "y") or ("x", "y", "group") items; or the
            path of a data file. Arrays are named like columns.
        private: Each private column's `Numeric` or `Categorical` domain. With None for a domain,
            or a plain list of names, domains are inferred from the data and a finding says so.
            An array has one domain, and each of its elements is randomised as a column is.
            With no private column, only the training set's labels are randomised.
        train: The training set, like `test`. Without it the training stage is skipped.
        preprocess: A fitted transformer, or a function, from the raw table to the model's input.
            It comes after the noise. Each training run fits a transformer afresh.
        recipe: An unfitted classifier, or a function that returns one, for the training stage.
        groups: Here it may also hold each row's group.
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
        given, problems = locals(), Problems()
        audit = AuditOptions.salvage(
            {key: given[key] for key in AuditOptions.model_fields}, problems
        )
        # Only the table shows whether `groups` holds names or each row's group.
        keys = {key: given[key] for key in DataOptions.model_fields if key != "groups"}
        keys |= {key: named_by_text(keys[key]) for key in ("label", "features", "person")}
        data = DataOptions.salvage(keys, problems) or DataOptions(label=str(label))
        domains = dict.fromkeys(names_in(private))
        with problems.collect():
            domains = private_domains(private, trains=train is not None or split is not None)
        settings = Settings(audit or AuditOptions(), data, domains)
        code = {"preprocess": preprocess, "recipe": recipe}
        self._attach(model, test, train, settings, groups, problems, **code)

    @classmethod
    def _from_settings(cls, model: Any, test: Any, train: Any, settings: Settings) -> Self:
        """For the command line, whose config has been validated already."""
        auditor, problems = cls.__new__(cls), Problems()
        with problems.collect():
            private_domains(settings.private, trains=bool(train or settings.data.split))
        auditor._attach(model, test, train, settings, settings.data.groups, problems)
        return auditor

    def _attach(
        self,
        model: Any,
        test: Any,
        train: Any,
        settings: Settings,
        groups: Any,
        problems: Problems,
        **code: Any,
    ) -> None:
        adapter, model_hash = None, None
        with problems.collect():
            adapter, model_hash = open_model(model, **code)
        attached = open_subject(adapter, test, train, settings, groups, problems)
        self._settings, self._read_whole = attached.settings, attached.whole
        self._hashes = {"model": model_hash, **attached.hashes}
        audit = self._settings.audit
        self._evaluator = Evaluator(attached.subject, audit.seed, audit.confidence, attached.parts)

    def _rules(self, mechanism: str | type[Mechanism], epsilon: float, delta: float) -> RuleSet:
        subject, budget = self._evaluator.subject, self._settings.audit.budget
        return checked(inference_rules(subject, find_mechanism(mechanism), epsilon, budget, delta))

    @cached_property
    def _every_row(self) -> Evaluator:
        """For answers by row, which need a folder's files in one piece."""
        evaluator, options = self._evaluator, self._settings.audit
        self._require_private()
        subject = (self._read_whole() if self._read_whole else evaluator.subject).as_reported()
        if subject is evaluator.subject:
            return evaluator
        return Evaluator(subject, options.seed, options.confidence, None)

    def regions(self, *, sampled_rows: int = SAMPLED_ROWS) -> pd.DataFrame:
        """By test row: `radius`, `proved`, `empty` and the box.

        The box is `NAME_lower` and `NAME_upper` for a numeric column, and `NAME_values` for a
        categorical one. Regions that cannot be proved are sampled, for `sampled_rows` rows.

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
        """By test row, the chance of staying in its box: `value`, `lower`, `upper`, `basis`.

        It is a lower bound on utility where the basis is `exact`, and otherwise an estimate.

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
        mechanism: str | type[Mechanism],
        epsilon: float,
        *,
        delta: float = 1e-5,
        precision: float = ROW_PRECISION,
    ) -> pd.DataFrame:
        """By test row, the chance that its prediction survives: `value`, `lower`, `upper`, `basis`.

        Sampled values are within ±`precision` of the truth, for all rows at once.
        The first row is 0.3 of the range from the model's cut, so it has 1 − exp(−2 × 0.3) / 2:

        >>> first = auditor.utility("laplace", 2).loc[0]
        >>> print(first["value"].round(3), first["basis"])
        0.726 exact
        """
        evaluator = self._every_row
        if not 0 < precision < 1:
            raise InputError(f"precision is {precision!r}. Give a number between 0 and 1.")
        rule_set = self._rules(mechanism, epsilon, delta)
        columns = evaluator.analysis.utility(rule_set, precision)
        table = dict(zip(("value", "lower", "upper", "basis"), columns, strict=True))
        return pd.DataFrame(table, index=evaluator.subject.index)

    def plan(
        self, mechanism: str | type[Mechanism], epsilon: float, *, delta: float = 1e-5
    ) -> Plan:
        """A standard candidate on its grid, as a plan. Its ε is that of its weights, with no δ.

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
        progress: Progress | None = None,
    ) -> Plan:
        """A plan for this model: the least total ε that the gate accepts, or the best at `epsilon`.

        It is designed on the training rows, or else on about half of the test rows, and judged on
        the others. Where only a lack of rows is in the way, it is the plan whose estimates meet the
        limits, with a warning that names the rows needed. Otherwise, where none is accepted, an
        `AuditError` says how near it came.

        >>> plan = auditor.design(epsilon=2)
        >>> print(len(plan.parts[0].responses), f"{plan.parts[0].chances.max():.3f}")
        2 0.881
        """
        self._require_private()
        _check_kinds(gate=gate).raise_if_any()
        subject, options = self._evaluator.subject, Design(epsilon=epsilon, joint=joint)
        if gate:
            groupings = [partition.columns for partition in subject.partitions]
            check_limits(gate, groupings, has_positive=subject.positive is not None)
            warn_of_broken_limits(self._evaluator.sample.subject, self._settings, gate)
        search = PlanSearch(
            self._evaluator, self._settings, self._hashes, gate, options, progress or silent
        )
        if (found := search.run()).option is None:
            raise AuditError(found.note)
        if found.note:
            warnings.warn(found.note, stacklevel=2)
        return Plan.model_validate(found.option.plan)

    def _without_noise(self) -> WithoutNoise:
        """For `init`, which proposes only limits that the model can meet."""
        return WithoutNoise(self._evaluator.subject, self._settings)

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
        """Run both stages and judge them. Where the gate has a target, design a plan too.

        `jobs` is the number of worker processes; by default long work gets every core. A Dask
        cluster takes their place with `scheduler`, or when a client is active. The result depends
        on neither. Finished work is kept in the folder `checkpoints`, and a later run of the same
        audit resumes from it. `progress(step, done, total)` is called on the way.
        An unexpected exception in the design is raised with the finished audit as `audit_result`.

        >>> gate = Gate(max_disparity=False, min_accuracy_ratio=False, min_utility=0.8)
        >>> result = auditor.run(Inference(mechanisms="laplace", epsilons=8), gate=gate, jobs=1)
        >>> result.verdict
        'pass'
        """
        _check_workers(
            jobs,
            scheduler,
            _check_kinds(inference=inference, training=training, gate=gate, design=design),
        )
        audit = PlannedAudit(
            self._evaluator,
            self._read_whole,
            self._settings,
            self._hashes,
            inference,
            training,
            gate,
            design,
        )
        key = audit.key() if checkpoints else None
        kept = Checkpoints(Path(checkpoints) if checkpoints and key else None, key or "")
        try:
            with open_pool(jobs, scheduler) as pool:
                return audit.perform(Work(pool, kept, progress or silent))
        except WorkersLostError as error:
            raise WorkersLostError(f"{error} {kept.how_to_resume}") from None


def _check_kinds(**arguments: object) -> Problems:
    problems = Problems()
    for kind in (Inference, Training, Gate, Design):
        name = kind.__name__
        if not isinstance(given := arguments.get(name.lower()), kind | None):
            problems.add(f"{name.lower()} is {given!r}. Give ldpaudit.{name}(...).")
    return problems


def _check_workers(jobs: object, scheduler: object, problems: Problems) -> None:
    if jobs is not None and not (isinstance(jobs, int) and (jobs >= 1 or jobs == -1)):
        problems.add(f"jobs is {jobs!r}. Give a whole number, 1 or more, or -1 for every core.")
    if jobs is not None and scheduler is not None:
        problems.add("`jobs` is for local workers and `scheduler` for a cluster. Give one.")
    problems.raise_if_any()
