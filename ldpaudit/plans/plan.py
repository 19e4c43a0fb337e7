"""Opening `plan.json`.

A plan: what it holds, what it spends, and running it on a table.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import ConfigDict, Field, StrictInt, StrictStr, ValidationError, model_validator

from ldpaudit.atomic_files import write_file
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms.domains import Domain, check_apart, tidy_sum
from ldpaudit.numerics import Ints
from ldpaudit.plans.columns import Column, Frozen, Number
from ldpaudit.plans.parts import MOST_DEPTH, Part, find_cells, leaves
from ldpaudit.plans.tables import (
    as_frame,
    indicator_columns,
    read_responses,
    set_indicators,
    spelled_like,
)
from ldpaudit.text import one_line

FORMAT_VERSION = 1
MOST_WEIGHTS = 1_000_000
_ROUNDING = 2e-7


class RowSplit(Frozen):
    """How the test rows were split for a design. An audit of the plan repeats the split."""

    key: Annotated[StrictInt, Field(ge=0, lt=2**63)]
    """It comes from the seed, not from the data."""
    design_share: Annotated[float, Field(gt=0, lt=1)]
    columns: tuple[StrictStr, ...] = ()
    """The inputs that are hashed with the label, where there is no `person`."""
    person: StrictStr | None = None


class Origin(Frozen):
    """Where a plan came from. A client ignores it."""

    model_config = ConfigDict(extra="allow")

    made_by: StrictStr | None = None
    method: StrictStr | None = None
    """Either "design", or the standard mechanism that it was made from."""
    model: StrictStr | None = None
    """The hash of the model that it was made for."""
    design_rows: StrictInt | None = None
    split: RowSplit | None = None
    """Where the design rows were test rows."""
    design_tables: tuple[StrictStr, ...] = ()
    """Only in plans of earlier releases: hashes of the table that the design rows came from."""


class Plan(Frozen):
    """What a client runs and a reviewer approves. The client finds its cell in each part, draws
    a response by that cell's weights, and sends its number.

    >>> plan = auditor.plan("piecewise", epsilon=2)
    >>> print(f"{plan.epsilon_total:.3f}")
    2.000
    >>> plan.respond([{"age": 30}, {"age": None}]).shape
    (2, 1)
    """

    format_version: Literal[1]
    epsilon_total: Annotated[Number, Field(ge=0)]
    """The sum over the parts of the largest log ratio within a column of `weights`."""
    collections: Annotated[StrictInt, Field(ge=1)] = 1
    """How many responses a client draws for one person, each of which spends `epsilon_total`."""
    columns: Annotated[dict[str, Column], Field(min_length=1)]
    provenance: Origin = Origin()
    parts: tuple[Part, ...]

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Column],
        parts: list[Part],
        provenance: Origin,
        collections: int = 1,
    ) -> Self:
        total = tidy_sum(part.epsilon for part in parts)
        return cls(
            format_version=1,
            epsilon_total=total,
            collections=collections,
            columns=dict(columns),
            parts=tuple(parts),
            provenance=provenance,
        )

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        read = Counter(name for part in self.parts for name in part.columns)
        if wrong := [
            name for name in {**self.columns, **read} if read[name] != 1 or name not in self.columns
        ]:
            raise ValueError(f"{listing(wrong)} must be in `columns` and in exactly one part")
        check_apart({name: column.indicators for name, column in self.columns.items()})
        if sum(len(part.weights) * len(part.responses) for part in self.parts) > MOST_WEIGHTS:
            raise ValueError(f"it has over {MOST_WEIGHTS:,} weights, which is the limit")
        for number, part in enumerate(self.parts):
            try:
                self._check(part)
            except ValueError as error:
                raise ValueError(f"in part {number}, {error}") from None
        spent = tidy_sum(part.epsilon for part in self.parts)
        if self.epsilon_total < spent - _ROUNDING * len(self.parts):
            raise ValueError(
                f"it claims a total ε of {self.epsilon_total:.9g}, but spends {spent:.9g}"
            )
        self.__dict__["epsilon_total"] = spent
        return self

    def _check(self, part: Part) -> None:
        columns = {name: self.columns[name] for name in part.columns}
        if {cell for cell, _ in leaves(part.cells, columns)} != set(range(len(part.weights))):
            raise ValueError("its leaves must name each row of `weights`, and no other")
        for response in part.responses:
            if response.keys() != columns.keys():
                raise ValueError("each response must give a value for each of its columns")
            for name, value in response.items():
                if value is not None and not columns[name].holds(value):
                    raise ValueError(f"the response {value!r} is outside the domain of {name!r}")

    @property
    def domains(self) -> dict[str, Domain]:
        """Each private column's domain, as `Auditor` takes it in `private`."""
        return {name: column.domain for name, column in self.columns.items()}

    def to_dict(self) -> dict[str, Any]:
        """The contents of `plan.json`."""
        return self.model_dump(mode="json", exclude_defaults=True) | {
            "provenance": self.provenance.model_dump(mode="json", exclude_unset=True)
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    @property
    def hash(self) -> str:
        """Of what the plan does, so without its provenance."""
        content = json.dumps(self.to_dict() | {"provenance": None}, sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `plan.json` under that name, or into that folder."""
        file = Path(path) / "plan.json" if Path(path).is_dir() else Path(path)
        write_file(file, self.to_json().encode())
        return file

    def cells(self, frame: Any) -> Ints:
        """By row and part, the cell of each record."""
        frame = as_frame(frame, self.columns)
        values = {name: column.read_from(frame, name) for name, column in self.columns.items()}
        return np.column_stack([find_cells(p.cells, values, self.columns) for p in self.parts])

    def respond(self, frame: Any, seed: int | None = None) -> Ints:
        """By row and part, the response's number. The draws are secure unless there is a `seed`.

        Every call draws afresh, as a simulation needs. To collect data, export a client.
        """
        rng = None if seed is None else np.random.default_rng(seed)
        each = zip(self.parts, self.cells(frame).T, strict=True)
        return np.column_stack([part.draw(cells, rng) for part, cells in each])

    def decode(self, responses: Any) -> pd.DataFrame:
        """The private columns as the model gets them, from responses by row and part.

        A table's columns `response_0`, `response_1` and so on are found by name, and its index is
        kept. Without those names, the columns are the parts in order.
        """
        sizes = [len(part.responses) for part in self.parts]
        numbers, index = read_responses(responses, sizes, self.columns)
        found: dict[str, pd.Series] = {}
        for name, values in self._answers(numbers).items():
            column = self.columns[name]
            found |= indicator_columns(column, values) if column.one_hot else {name: values}
        return pd.DataFrame(found).set_axis(index)

    def _answers(self, numbers: Ints) -> dict[str, pd.Series]:
        found = {}
        for part, own in zip(self.parts, numbers.T, strict=True):
            for name in part.columns:
                found[name] = self._values(part, name).take(own).reset_index(drop=True)
        return {name: found[name] for name in self.columns}

    def _values(self, part: Part, name: str) -> pd.Series:
        values, column = [response[name] for response in part.responses], self.columns[name]
        if column.range is None:
            return pd.Series([np.nan if value is None else value for value in values])
        return pd.Series(values, dtype=int if column.integer and None not in values else float)

    def randomise(self, frame: Any, seed: int | None = None) -> pd.DataFrame:
        """A copy of the table as the model will get it, in the table's own spellings."""
        frame = as_frame(frame, self.columns).copy()
        for name, values in self._answers(self.respond(frame, seed)).items():
            if (column := self.columns[name]).one_hot:
                set_indicators(frame, name, indicator_columns(column, values))
                continue
            if column.categories is not None:
                values = spelled_like(frame[name], column, column.read(values))
            frame[name] = values.array
        return frame

    def __hash__(self) -> int:
        return hash(self.hash)

    def __repr__(self) -> str:
        return f"<Plan {self.hash[:16]}: {listing(self.columns)} at ε = {self.epsilon_total:g}>"

    __str__ = __repr__


MOST_BYTES = 16_000_000
_REMEDY = "Give a plan.json as ldpaudit wrote it."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reviewer might read one of two values, and a client the other."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return found


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Open a plan, or the folder that holds `plan.json`. Its ε is worked out from its weights.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     _ = auditor.plan("rr", epsilon=1).save(folder)
    ...     print(f"{load_plan(folder).epsilon_total:.3f}")
    1.000
    """
    file = Path(path) / "plan.json" if Path(path).is_dir() else Path(path)
    try:
        with file.open("rb") as opened:
            content = opened.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"The plan {file} cannot be read ({error.strerror}). Correct the path."
        ) from None
    if len(content) > MOST_BYTES:
        raise InputError(
            f"{file} is over {MOST_BYTES // 10**6} MB, the limit for a plan. {_REMEDY}"
        )
    try:
        stored = json.loads(content, object_pairs_hook=_without_repeats)
        json.dumps(stored, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not sound JSON ({error}). {_REMEDY}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version is None or "parts" not in stored:
        raise InputError(
            f"{file} has no format_version or no parts, so it is not a plan. {_REMEDY}"
        )
    if type(version) is not int:
        raise InputError(
            f"{file} has format_version {version!r:.40}, which is not written as a whole number. "
            f"{_REMEDY}"
        )
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}. Upgrade ldpaudit to open it.")
    try:
        return Plan.model_validate(stored)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(str(key) for key in fault["loc"] if key not in ("leaf", "split"))
        where = f" at {one_line(place)[:200]}" if place else ""
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if "recursion" in fault["type"]:
            where, reason = "", f"its cells are over {MOST_DEPTH} questions deep"
        raise InputError(f"The plan {file} is refused{where}: {reason}. {_REMEDY}") from None
