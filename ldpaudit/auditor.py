"""The entry point: attach to a model and its data, then call the steps in order."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from ldpaudit.errors import InputError, Problems
from ldpaudit.inference.regions import SAMPLED_ROWS
from ldpaudit.inference.sampling import ROW_PRECISION
from ldpaudit.intake import Intake
from ldpaudit.mechanisms import Domain, Mechanism
from ldpaudit.mechanisms.plan import Budget
from ldpaudit.mechanisms.registry import find_mechanism
from ldpaudit.models import open_model
from ldpaudit.options import Gate, Inference, Training
from ldpaudit.planned_audit import PlannedAudit
from ldpaudit.progress import Progress, silent
from ldpaudit.result import Result
from ldpaudit.scanning import Parts, Scanner
from ldpaudit.stages import AuditOptions, Stages
from ldpaudit.subject import DataOptions
from ldpaudit.subject.arguments import private_domains
from ldpaudit.work.checkpoints import Checkpoints
from ldpaudit.work.pieces import Work
from ldpaudit.work.pool import open_pool

TableSource: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any] | str | os.PathLike[str]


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
        shared = {"title": title, "seed": seed, "confidence": confidence, "budget": budget}
        shared |= {"owner": owner, "purpose": purpose, "version": version}
        options = AuditOptions.salvage(shared, problems)
        keys = {
            "label": label,
            "positive": positive,
            "features": features,
            "label_map": label_map,
            "min_group_size": min_group_size,
            "split": split,
            "drop_unlabelled": drop_unlabelled,
            "separator": separator,
            "decimal": decimal,
            "thousands": thousands,
            "encoding": encoding,
            "header_row": header_row,
            "sheet": sheet,
            "columns": columns,
            "bands": bands,
            "images": images,
            "image_size": image_size,
            "image_channels": image_channels,
        }
        data = DataOptions.salvage(keys, problems) or DataOptions(label=str(label))

        intake = Intake(adapter, test, train, data, domains, private, groups)
        folder = intake.folder()
        sources = intake.read(folder.parts[0] if folder else test, problems)
        if options is None:
            raise problems.as_error()
        subject, self._data, hashes = intake.attach(sources, problems)
        self._hashes = {"model": model_hash, **hashes}
        parts, self._read_whole = None, None
        if folder:
            parts = Parts(folder.parts, folder.rows, self._data, intake.needed, intake.grouped)
            self._hashes["test"], self._read_whole = folder.file_hash, intake.whole
        scanner = Scanner(subject, options.seed, options.confidence, parts)
        self._stages = Stages(scanner, options, self._data.min_group_size)

    @cached_property
    def _every_row(self) -> Scanner:
        """For answers by row, which need a folder's files in one piece."""
        scanner, options = self._stages.scanner, self._stages.options
        if not scanner.subject.domains:
            raise InputError("This step randomises private columns. Declare one in `private`.")
        if self._read_whole is None:
            return scanner
        return Scanner(self._read_whole(), options.seed, options.confidence, None)

    def regions(self, *, sampled_rows: int = SAMPLED_ROWS) -> pd.DataFrame:
        """By test row: `radius`, `proved`, `empty` and the box.

        The box is `NAME_lower` and `NAME_upper` for a numeric column, and `NAME_values` for a
        categorical one. Regions that cannot be proved are sampled, for `sampled_rows` rows.
        """
        scanner = self._every_row
        return scanner.analysis.regions(sampled_rows).to_frame(scanner.subject)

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
        scanner = self._every_row
        plan = self._stages.plan(find_mechanism(mechanism), epsilon, delta)
        regions = scanner.analysis.regions(sampled_rows)
        mass = regions.mass(scanner.subject, plan)
        limit, basis = (mass, "exact") if regions.proved else (float("nan"), "approximate")
        table = {"value": mass, "lower": limit, "upper": limit, "basis": basis}
        return pd.DataFrame(table, index=scanner.subject.index[regions.rows])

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
        scanner = self._every_row
        if not 0 < precision < 1:
            raise InputError(f"precision is {precision!r}. Give a number between 0 and 1.")
        plan = self._stages.plan(find_mechanism(mechanism), epsilon, delta)
        columns = scanner.analysis.utility(plan, precision)
        table = dict(zip(("value", "lower", "upper", "basis"), columns, strict=True))
        return pd.DataFrame(table, index=scanner.subject.index)

    def run(
        self,
        inference: Inference | None = None,
        training: Training | None = None,
        gate: Gate | None = None,
        *,
        jobs: int | None = None,
        scheduler: str | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Run both stages and judge them.

        `jobs` is the number of worker processes; by default long work gets every core. A Dask
        cluster takes their place with `scheduler`, or when a client is active. The result depends
        on neither. Finished work is kept in the folder `checkpoints`, and a later run of the same
        audit resumes from it. `progress(step, done, total)` is called on the way.
        """
        _check_arguments(inference, training, gate, jobs, scheduler)
        audit = PlannedAudit(self._stages, self._data, self._hashes, inference, training, gate)
        key = audit.key if checkpoints else None
        kept = Checkpoints(Path(checkpoints) if checkpoints and key else None, key or "")
        with open_pool(jobs, scheduler) as pool:
            return audit.perform(Work(pool, kept, progress or silent))


def _check_arguments(
    inference: object, training: object, gate: object, jobs: object, scheduler: object
) -> None:
    problems = Problems()
    for given, kind in ((inference, Inference), (training, Training), (gate, Gate)):
        if given is not None and not isinstance(given, kind):
            name = kind.__name__
            problems.add(f"{name.lower()} is {given!r}. Give ldpaudit.{name}(...).")
    if jobs is not None and not (isinstance(jobs, int) and (jobs >= 1 or jobs == -1)):
        problems.add(f"jobs is {jobs!r}. Give a whole number, 1 or more, or -1 for every core.")
    if jobs is not None and scheduler is not None:
        problems.add("`jobs` is for local workers and `scheduler` for a cluster. Give one.")
    problems.raise_if_any()
