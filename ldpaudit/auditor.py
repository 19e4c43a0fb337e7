"""The entry point: attach to a model and its data, then call the steps in order."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

from ldpaudit import provenance
from ldpaudit.advice.recommending import advise
from ldpaudit.errors import InputError, Problems
from ldpaudit.inference.analysis import Analysis
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.inference.sampling import ROW_PRECISION
from ldpaudit.inference.surface import decision_surface
from ldpaudit.mechanisms import Domain, Mechanism
from ldpaudit.mechanisms.plan import Budget
from ldpaudit.mechanisms.registry import find_mechanism
from ldpaudit.models import open_model
from ldpaudit.options import Gate, Inference, Training
from ldpaudit.progress import Progress, silent
from ldpaudit.result import Result
from ldpaudit.schema import Finding, InferenceCandidate, TrainingCandidate
from ldpaudit.stages import AuditOptions, Stages
from ldpaudit.subject import DataOptions, attach
from ldpaudit.subject.arguments import names_in, private_domains
from ldpaudit.subject.sources import (
    implied_features,
    read_images,
    read_sources,
    select_rows,
    with_groups,
)
from ldpaudit.training.planning import plan_training
from ldpaudit.training.trainers import about_training
from ldpaudit.verdict.findings import about_figures, most_severe_first
from ldpaudit.verdict.gate import judge
from ldpaudit.verdict.proxies import about_proxies, exposures
from ldpaudit.verdict.scope import Scope, check_gate, settle_stages
from ldpaudit.verdict.single_runs import about_runs, with_shares
from ldpaudit.verdict.training_advice import training_advice

TableSource: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any] | str | os.PathLike[str]

_MOST_NAMED_GROUPS = 100


class Auditor:
    """Audits one classifier on one test set. The model and the data are never changed.

    Args:
        model: A fitted estimator or pipeline, a LightGBM booster, a torch module, or a function
            from a DataFrame (or from the arrays, where the data is arrays) to labels.
        test: A pandas, polars or pyarrow table; a mapping of names to arrays; a pair of
            arrays, "x" and "y"; a torch Dataset of ("x", "y") or ("x", "y", "group") items; or the
            path of a data file. Arrays are named like columns.
        label: The column of true labels.
        private: Each private column's `Numeric` or `Categorical` domain. With None for a domain,
            or a plain list of names, domains are inferred from the data and a finding says so.
            An array has one domain, and each of its elements is randomised as a column is.
            With no private column, only the training set's labels are randomised.
        train: The training set, like `test`. Without it the training stage is skipped.
        groups: Columns and crossings, such as `["sex", ["sex", "race"]]`, or each row's group.
        positive: The class that counts as being selected.
        features: The model's inputs in order, where it does not name them.
        label_map: The model's class for each label that is spelled another way.
        bands: The edges at which to cut a numeric group column, such as `{"age": [40]}`.
        split: The column that marks the rows of `test` as "test" or "train"; or a mapping with
            that `column` and the values for `test` and `train`.
        drop_unlabelled: Leave out, and count, the rows with no label. Otherwise they are an error.
        separator, decimal, thousands, encoding, header_row, sheet, columns: How to read a table,
            where that cannot be told from it.
        images, image_size, image_channels: A column of image files, which are the model's input;
            the side, or height and width, to resize them to; and 3 for colour or 1 for grey.
        min_group_size: Smaller groups are advisory, and show their count only.
        budget: Whether a given ε is `"per_column"` or the `"total"` per person.
    """

    def __init__(
        self,
        model: Any,
        test: TableSource,
        *,
        label: str,
        private: Mapping[str, Domain | None] | Sequence[str] | None = None,
        train: TableSource | None = None,
        groups: Any = None,
        positive: Any = None,
        features: Sequence[str] | None = None,
        label_map: Mapping[Any, Any] | None = None,
        bands: Mapping[str, Sequence[float]] | None = None,
        split: str | Mapping[str, Any] | None = None,
        drop_unlabelled: bool = False,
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
    ) -> None:
        problems = Problems()
        adapter, model_hash, domains = None, None, {}
        with problems.collect():
            adapter, model_hash = open_model(model)
        with problems.collect():
            domains = private_domains(private, trains=train is not None or split is not None)
        given = {"title": title, "seed": seed, "confidence": confidence, "budget": budget}
        given |= {"owner": owner, "purpose": purpose, "version": version}
        options = AuditOptions.salvage(given, problems)
        keys: dict[str, Any] = {"label": label, "positive": positive, "features": features}
        keys |= {"label_map": label_map, "min_group_size": min_group_size, "split": split}
        keys |= {"drop_unlabelled": drop_unlabelled, "separator": separator, "decimal": decimal}
        keys |= {"thousands": thousands, "encoding": encoding, "header_row": header_row}
        keys |= {"sheet": sheet, "columns": columns, "bands": bands}
        keys |= {"images": images, "image_size": image_size, "image_channels": image_channels}
        data = DataOptions.salvage(keys, problems) or DataOptions(label=str(label))
        own_names = adapter.input_names([]) if adapter else None
        implied = implied_features(test, data, any_private=bool(domains))
        if implied and not data.features and not own_names:
            data = data.model_copy(update={"features": tuple(implied)})

        needed = names_in([domains or private, own_names, data.images])
        named = names_in(groups) if isinstance(groups, str | list | tuple) else []
        named = named if len(named) < _MOST_NAMED_GROUPS else []  # Else they are the rows' values.
        sources = read_sources(test, train, data, needed, named, problems)
        if "test" not in sources.tables or options is None:
            raise problems.as_error()
        self._hashes = {"model": model_hash, "test": None, "train": None}
        self._hashes |= {role: provenance.table_hash(t) for role, t in sources.tables.items()}
        data = with_groups(sources, data, groups, problems)
        select_rows(sources, data, problems)
        self._hashes = provenance.with_files(self._hashes, read_images(sources, data, problems))

        subject = attach(adapter, sources, data, domains, problems)
        self._subject, self._options, self._data = subject, options, data
        self._analysis = Analysis(subject, options.seed, options.confidence)
        self._stages = Stages(subject, self._analysis, options, data.min_group_size)

    def _need_private(self) -> None:
        if not self._subject.domains:
            raise InputError("This step randomises private columns. Declare one in `private`.")

    def regions(self, *, sampled_rows: int = SAMPLED_ROWS) -> pd.DataFrame:
        """By test row: `radius`, `proved`, `empty` and the box.

        The box is `NAME_lower` and `NAME_upper` for a numeric column, and `NAME_values` for a
        categorical one. Regions that cannot be proved are sampled, for `sampled_rows` rows.
        """
        self._need_private()
        return self._analysis.regions(sampled_rows).to_frame(self._subject)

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
        """
        self._need_private()
        plan = self._stages.plan(find_mechanism(mechanism), epsilon, delta)
        regions = self._analysis.regions(sampled_rows)
        mass = regions.mass(self._subject, plan)
        limit, basis = (mass, "exact") if regions.proved else (float("nan"), "approximate")
        table = {"value": mass, "lower": limit, "upper": limit, "basis": basis}
        return pd.DataFrame(table, index=self._subject.index[regions.rows])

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
        """
        self._need_private()
        if not 0 < precision < 1:
            raise InputError(f"precision is {precision!r}. Give a number between 0 and 1.")
        plan = self._stages.plan(find_mechanism(mechanism), epsilon, delta)
        columns = self._analysis.utility(plan, precision)
        table = dict(zip(("value", "lower", "upper", "basis"), columns, strict=True))
        return pd.DataFrame(table, index=self._subject.index)

    def run(
        self,
        inference: Inference | None = None,
        training: Training | None = None,
        gate: Gate | None = None,
        *,
        jobs: int | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Run both stages and judge them.

        `jobs` is the number of worker processes for training; by default long work gets every
        core. The result does not depend on it. `progress(step, done, total)` is called on the way.
        """
        subject, options, problems = self._subject, self._options, Problems()
        _check_arguments(inference, training, gate, jobs)
        gate, progress = gate or Gate(), progress or silent
        inference, training, skipped = settle_stages(
            inference,
            training,
            any_private=bool(subject.domains),
            has_train=subject.train is not None,
        )

        plans, sweep = [], None
        with problems.collect():
            plans = self._stages.plan_inference(inference) if inference.enabled else []
        with problems.collect():
            sweep = plan_training(subject, training, options.budget) if training.enabled else None
        with problems.collect():
            scope = Scope.of(
                inference,
                training,
                any_numeric=bool(subject.numeric),
                groupings=[partition.columns for partition in subject.partitions],
                has_positive=subject.positive is not None,
                confidence=options.confidence,
            )
            check_gate(gate, scope)
        problems.raise_if_any()

        inferred: list[InferenceCandidate] = []
        trained: list[TrainingCandidate] = []
        findings: list[Finding] = list(subject.findings)
        regions = None
        if plans:
            inferred, regions, noticed = self._stages.infer(plans, inference, progress)
            findings += noticed
        if sweep:
            trained, noticed = self._stages.train(*sweep, training.runs, jobs, progress)
            trained = [with_shares(c, gate, options.confidence) for c in trained]
            findings += [*noticed, *about_runs(trained, gate)]
        findings += about_training(training)
        findings += about_figures([*inferred, *trained])

        setup = provenance.setup(
            subject, options.budget, options.confidence, self._data.min_group_size
        )
        recommendation, advice = advise(self._stages, inference, gate, setup, inferred, progress)
        exposure = exposures(subject, options.seed)
        findings += about_proxies(exposure)
        settings = (options, self._data, subject.domains, inference, gate)
        hashes = self._hashes | {"config": provenance.settings_hash(training, *settings)}
        return Result(
            title=options.title,
            owner=options.owner,
            purpose=options.purpose,
            version=options.version,
            setup=setup,
            gate=gate.model_dump(mode="json"),
            provenance=provenance.provenance(subject, options.seed, hashes),
            skipped=skipped,
            regions=regions,
            inference=inferred,
            training=trained,
            recommendation=recommendation,
            advice=advice.model_copy(update={"training": training_advice(gate, setup, trained)}),
            exposure=exposure,
            surface=decision_surface(subject) if regions else None,
            findings=most_severe_first(findings),
            **judge(gate, setup, [*inferred, *trained]),
        )


def _check_arguments(inference: object, training: object, gate: object, jobs: object) -> None:
    problems = Problems()
    for given, kind in ((inference, Inference), (training, Training), (gate, Gate)):
        if given is not None and not isinstance(given, kind):
            name = kind.__name__
            problems.add(f"{name.lower()} is {given!r}. Give ldpaudit.{name}(...).")
    if jobs is not None and not (isinstance(jobs, int) and (jobs >= 1 or jobs == -1)):
        problems.add(f"jobs is {jobs!r}. Give a whole number, 1 or more, or -1 for every core.")
    problems.raise_if_any()
