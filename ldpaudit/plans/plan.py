"""`Plan`, the contents of `plan.json`, and `load_plan`, which opens that file.

A plan is validated whenever one is made, and its ε is worked out again from its weights. A file can
therefore not claim less than it spends. The methods run a plan on whole tables, to simulate a
collection and to decode real responses.

The file is JSON and holds no code. `ldpaudit/schemas/plan.schema.json` is its schema.

    format_version  1, or 2 for a plan that asks
    epsilon_total   the sum of the parts' ε, each rounded up to seven decimals
    collections     how many responses a client draws for one person; 1 if it is left out
    columns         by name, `range` (with `integer`) or `categories` (with `one_hot`)
    provenance      see `Origin`
    parts           in format 1, see `parts.Part`; each column is in exactly one part
    questions       in format 2, see `questions.Questions`

`load_plan` refuses unknown or repeated keys, a leaf that no record can reach, and a file of over
16 MB, 1,000,000 weights, 10,000 categories in a column or 48 questions in depth.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import pydantic
from pydantic import Field, StrictBool, StrictInt, StrictStr

from ldpaudit.atomic_files import write_file
from ldpaudit.domains import Domain, check_apart, tidy_sum
from ldpaudit.errors import InputError, listing
from ldpaudit.numerics import Array, Ints
from ldpaudit.plans import tables
from ldpaudit.plans.columns import Column, Frozen, Number, Value
from ldpaudit.plans.parts import MOST_DEPTH, Node, Part, find_cells, leaves
from ldpaudit.plans.questions import Questions
from ldpaudit.text import one_line

FORMAT_VERSION = 2
"""The latest format, which is that of a plan that asks. A fixed plan has format 1."""
MOST_WEIGHTS = 1_000_000
MOST_BYTES = 16_000_000
_ROUNDING = 2e-7
"""How far below what a part spends its claimed ε may be, through rounding."""
NEEDS_VALUES = (
    "needs values of the private columns, and a plan that asks collects only the model's class. "
    "Use the plan's `ask` and `decide`, or give a fixed plan."
)
_REMEDY = "Give a plan.json as ldpaudit wrote it."

Columns = dict[str, Column]


class RowSplit(Frozen):
    """How the test rows were split for a design. An audit of the plan repeats the split."""

    key: Annotated[StrictInt, Field(ge=0, lt=2**63)]
    """It comes from the seed, not from the data."""
    design_share: Annotated[float, Field(gt=0, lt=1)]
    columns: tuple[StrictStr, ...] = ()
    """The inputs that are hashed with the label, where there is no `person`."""
    person: StrictStr | None = None


class Spelling(Frozen):
    """How the audited model got the categories of a private column, or an indicator's 0 and 1."""

    values: tuple[Value, ...]
    """In the order of the plan's categories."""
    categories: tuple[Value, ...] | None = None
    """Those of its pandas dtype, if that was categorical, with placeholders for undeclared ones."""
    ordered: StrictBool = False

    def applied(self, codes: Ints) -> pd.Series:
        """Spell the categories at these positions. The position -1 is a missing value."""
        pool = pd.Series([*self.values, np.nan], dtype=object)
        values = pool.take(codes).reset_index(drop=True).infer_objects()
        dtype = self.categories and pd.CategoricalDtype(list(self.categories), self.ordered)
        return values.astype(dtype) if dtype else values


class ModelInputs(Frozen):
    """How the audit fed the model. `ask` has no private column to go by, so it follows this."""

    features: tuple[StrictStr, ...] = ()
    """The inputs in order, for a model that does not name them."""
    conversions: dict[str, StrictStr] = Field(default_factory=dict)
    """For public inputs, the form that the model was found to take, where the table had another."""
    types: dict[str, StrictStr] = Field(default_factory=dict)
    """For public inputs that it took as the table had them, what kind of values those were."""
    spellings: dict[str, Spelling] = Field(default_factory=dict)
    floats: tuple[StrictStr, ...] = ()
    """The private columns whose numbers were given as floats, even if they are whole."""
    preprocess: StrictBool = False
    """Whether the model was behind a `preprocess`."""


class Origin(Frozen):
    """Where a plan came from. A client ignores it."""

    model_config = pydantic.ConfigDict(extra="allow")

    made_by: StrictStr | None = None
    method: StrictStr | None = None
    """Either "design", or the standard mechanism that it was made from."""
    model: StrictStr | None = None
    """The hash of the model that it was made for."""
    design_rows: StrictInt | None = None
    split: RowSplit | None = None
    """Where the design rows were test rows."""
    inputs: ModelInputs | None = None
    """For a plan that asks."""
    design_tables: tuple[StrictStr, ...] = ()
    """Only in plans of earlier releases: hashes of the table that the design rows came from."""


class Plan(Frozen):
    """A finite mechanism that a client runs and a reviewer approves.

    In each part of a fixed plan, the client finds the record's cell, draws a response by that
    cell's weights, and sends the response's number. A plan that asks has `questions` instead: the
    server calls `ask` and `decide`, and the client answers one question by randomized response. A
    plan comes from `Auditor.design`, `Auditor.plan` or `load_plan`.

    Attributes
    ----------
    epsilon_total : float
        What one collection spends, worked out from the weights.
    collections : int
        How many times a client may draw for one person.
    columns : dict
        The range or the categories of each private column.
    parts : tuple
        The groups of columns that are randomised together, with their cells and weights.
    questions : object or None
        For a plan that asks, its cells, its two weights and the model's classes.
    provenance : object
        What made the plan, and for which model.

    Examples
    --------
    >>> plan = auditor.plan("piecewise", epsilon=2)
    >>> print(f"{plan.epsilon_total:.3f}")
    2.000
    """

    format_version: Literal[1, 2]
    epsilon_total: Annotated[Number, Field(ge=0)]
    """The sum over the parts of the largest log ratio within a column of `weights`. For a plan
    that asks, it is the log of the ratio of its two weights."""
    collections: Annotated[StrictInt, Field(ge=1)] = 1
    """How many responses a client draws for one person, each of which spends `epsilon_total`."""
    columns: Annotated[dict[str, Column], Field(min_length=1)]
    provenance: Origin = Origin()
    parts: tuple[Part, ...] = ()
    questions: Questions | None = None

    @classmethod
    def of(
        cls, columns: Columns, draws: list[Part] | Questions, origin: Origin, collections: int = 1
    ) -> Self:
        """Build a plan from its parts or its questions, and work out its ε."""
        keys: Any = {"columns": columns, "provenance": origin, "collections": collections}
        if isinstance(draws, Questions):
            return cls(format_version=2, epsilon_total=draws.epsilon, questions=draws, **keys)
        spent = tidy_sum(part.epsilon for part in draws)
        return cls(format_version=1, epsilon_total=spent, parts=tuple(draws), **keys)

    @property
    def _draws(self) -> Sequence[Part | Questions]:
        """What a client draws a response for: each part, or the one question."""
        return [self.questions] if self.questions else self.parts

    @pydantic.model_validator(mode="after")
    def _validate(self) -> Self:
        """Check the plan against its columns, and replace the claimed ε by the true one."""
        asks = self.format_version == 2
        if asks != bool(self.questions) or (asks and self.parts):
            raise ValueError("format_version 1 has `parts` only, and 2 has `questions` only")
        check_apart({name: column.indicators for name, column in self.columns.items()})
        if self.questions:
            values = self.questions.values
            self._check_cells(self.columns, self.questions.cells, len(values), values)
        else:
            self._check_parts()
        claimed, spent = self.epsilon_total, tidy_sum(draw.epsilon for draw in self._draws)
        if claimed < spent - _ROUNDING * len(self._draws):
            raise ValueError(f"it claims a total ε of {claimed:.9g}, but spends {spent:.9g}")
        self.__dict__["epsilon_total"] = spent
        return self

    def _check_parts(self) -> None:
        """Check that the parts cover the columns, and that each fits its columns."""
        read = Counter(name for part in self.parts for name in part.columns)
        names = {**self.columns, **read}
        if wrong := [name for name in names if read[name] != 1 or name not in self.columns]:
            raise ValueError(f"{listing(wrong)} must be in `columns` and in exactly one part")
        if sum(len(part.weights) * len(part.responses) for part in self.parts) > MOST_WEIGHTS:
            raise ValueError(f"it has over {MOST_WEIGHTS:,} weights, which is the limit")
        for number, part in enumerate(self.parts):
            try:
                self._check_cells(part.columns, part.cells, len(part.weights), part.responses)
            except ValueError as error:
                raise ValueError(f"in part {number}, {error}") from None

    def _check_cells(
        self, names: Iterable[str], tree: Node, count: int, tuples: Sequence[Mapping[str, Any]]
    ) -> None:
        """Check a tree of `count` cells, and the values for the model, against these columns."""
        columns = {name: self.columns[name] for name in names}
        table, entry = ("values", "cell") if self.questions else ("weights", "response")
        if {cell for cell, _ in leaves(tree, columns)} != set(range(count)):
            raise ValueError(f"its leaves must name each row of `{table}`, and no other")
        for values in tuples:
            if values.keys() != columns.keys():
                raise ValueError(f"each {entry} must give a value for each of its columns")
            for name, value in values.items():
                if value is not None and not columns[name].holds(value):
                    raise ValueError(f"a {entry}'s {value!r} is outside the domain of {name!r}")

    @property
    def domains(self) -> dict[str, Domain]:
        """Each private column's domain, as `Auditor` takes it in `private`."""
        return {name: column.domain for name, column in self.columns.items()}

    @property
    def response_names(self) -> list[str]:
        """The columns of a table that hold each part's response: `response_0` and so on."""
        return tables.response_columns(len(self._draws), self.columns)

    @property
    def question_name(self) -> str:
        """The column that holds the question. It ends in `_` if a private column has that name."""
        names = ("question" + "_" * count for count in range(len(self.columns) + 1))
        return next(name for name in names if name not in self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Give the contents of `plan.json`.

        Returns
        -------
        dict
            Plain JSON values. Most keys that are at their defaults are left out.

        Examples
        --------
        >>> list(plan.to_dict()["columns"])
        ['age']
        """
        provenance = self.provenance.model_dump(mode="json", exclude_unset=True)
        return self.model_dump(mode="json", exclude_defaults=True) | {"provenance": provenance}

    def to_json(self) -> str:
        """Give the text of `plan.json`.

        Returns
        -------
        str
            `to_dict` as indented JSON.

        Examples
        --------
        >>> json.loads(plan.to_json()) == plan.to_dict()
        True
        """
        return json.dumps(self.to_dict(), indent=1) + "\n"

    @property
    def hash(self) -> str:
        """The SHA-256 of what the plan does. Of its provenance, only what `ask` follows counts."""
        keys = {"threshold", "positive", "inputs"} if self.questions else set()
        followed = self.provenance.model_dump(mode="json", include=keys, exclude_defaults=True)
        content = json.dumps(self.to_dict() | {"provenance": followed or None}, sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the plan to a file that `load_plan` opens.

        Parameters
        ----------
        path : str or path
            The file to write, or an existing folder to write `plan.json` into.

        Returns
        -------
        Path
            The file that was written.

        Examples
        --------
        >>> plan.save(".").name
        'plan.json'
        """
        file = _plan_file(path)
        write_file(file, self.to_json().encode())
        return file

    def cells(self, frame: Any) -> Ints:
        """Find each record's cell. A cell is private, so use it in tests and never send it.

        Parameters
        ----------
        frame : DataFrame, other table, or list of dict
            The records, with every column that the plan reads.

        Returns
        -------
        ndarray of int
            By row and part, the cell's number. A plan that asks counts as one part.

        Examples
        --------
        >>> plan.cells([{"age": 30}, {"age": None}]).shape
        (2, 1)
        """
        frame = tables.as_frame(frame, self.columns)
        values = {name: column.read_from(frame, name) for name, column in self.columns.items()}
        return np.column_stack([find_cells(d.cells, values, self.columns) for d in self._draws])

    def ask(
        self, model: Any, rows: Any, *, preprocess: Any = None, features: Any = None
    ) -> list[str]:
        """Write each person's question, from their public inputs alone.

        It follows the threshold that the plan was designed under. A retrained model works too, and
        needs a new audit.

        Parameters
        ----------
        model : object, function or path
            The model, in any form that `Auditor` takes.
        rows : DataFrame, other table, path, or list of dict
            The model's public inputs. Private columns may be absent, and are never read.
        preprocess : object, function or path, optional
            As for `Auditor`. Give it if, and only if, the plan was designed with one.
        features : list of str, optional
            The inputs in order, private ones included, for a model that does not name them. A
            designed plan has recorded them, and refuses any others.

        Returns
        -------
        list of str
            A question for each row. One of a single letter needs no asking: its response is 0.

        Examples
        --------
        >>> import pandas as pd
        >>> asking = auditor.design(epsilon=2, ask=True)
        >>> asking.ask(lambda rows: (rows["age"] > 200) * 1, pd.DataFrame({"town": ["Ely"]}))
        ['a']
        """
        from ldpaudit.attach.asking import ask  # A plan must load without the model libraries.

        return ask(self, self._asking("`ask`"), model, rows, preprocess, features)

    def respond(self, frame: Any, seed: int | None = None, *, questions: Any = None) -> Ints:
        """Draw what a client would send for each record.

        Every call draws afresh, as a simulation needs. To collect real data, export a client, which
        draws once for each person.

        Parameters
        ----------
        frame : DataFrame, other table, or list of dict
            The records, with every column that the plan reads.
        seed : int, optional
            Makes the draws repeat. Without it they come from the system's secure generator.
        questions : list of str, optional
            For a plan that asks, each record's question from `ask`, in the same order.

        Returns
        -------
        ndarray of int
            By row and part, the response's number. A plan that asks counts as one part.

        Examples
        --------
        >>> plan.respond([{"age": 30}, {"age": None}], seed=0).shape
        (2, 1)
        """
        rng = None if seed is None else np.random.default_rng(seed)
        if self.questions or questions is not None:
            asking, cells = self._asking("`questions`"), self.cells(frame)[:, 0]
            tables.check_same_order(questions, frame)
            return asking.draw(asking.read(questions, len(cells)), cells, rng)[:, None]
        each = zip(self.parts, self.cells(frame).T, strict=True)
        return np.column_stack([part.draw(cells, rng) for part, cells in each])

    def decide(self, questions: Any, responses: Any) -> Array:
        """Turn the responses to a plan's questions into the model's classes.

        Parameters
        ----------
        questions : list of str
            Each person's question, as `ask` gave it.
        responses : DataFrame, array or list
            Their responses in the same order, with 0 for anyone who was not asked. In a table, the
            column `response_0` is found by name.

        Returns
        -------
        ndarray
            Each person's class.

        Examples
        --------
        >>> auditor.design(epsilon=2, ask=True).decide(["b", "a"], [0, 0]).tolist()
        [1, 0]
        """
        asking = self._asking("`decide`")
        tables.check_same_order(questions, responses)
        numbers, _ = tables.read_responses(responses, [len(asking.classes)], self.columns)
        decided = asking.decide(asking.read(questions, len(numbers)), numbers[:, 0])
        return pd.Series(asking.classes).to_numpy()[decided]

    def cell_inputs(self) -> dict[str, pd.Series]:
        """Give each private input's value in every cell of a plan that asks, as it was audited."""
        questions, recorded = self._asking("`cell_inputs`"), self.provenance.inputs or ModelInputs()
        inputs = {}
        for name, column in self.columns.items():
            typical = tables.typed(column, [cell[name] for cell in questions.values])
            domain = tables.BIT if column.one_hot else column
            for key, values in tables.model_inputs(name, column, typical).items():
                inputs[key] = values.astype(float) if key in recorded.floats else values
                spelling = recorded.spellings.get(key)
                if spelling and len(spelling.values) >= len(domain.codes) > 0:
                    inputs[key] = spelling.applied(domain.read(values))
        return inputs

    def _asking(self, use: str) -> Questions:
        """Return the plan's `questions`, or refuse a use that a fixed plan does not have."""
        if self.questions is None:
            raise InputError(
                f"{use} is for a plan that asks, and this is a fixed plan. Use `respond` and "
                "`decode` without questions, or design a plan with `ask=True`."
            )
        return self.questions

    def require_fixed(self, use: str) -> None:
        """Refuse a plan that asks, for a use that needs values of the private columns."""
        if self.questions:
            raise InputError(f"{use} {NEEDS_VALUES}")

    def decode(self, responses: Any) -> pd.DataFrame:
        """Turn responses into the private columns as the model gets them.

        Parameters
        ----------
        responses : DataFrame, array or list
            A row for each person. The columns `response_0`, `response_1` and so on are found by
            name, and other columns are ignored. Without those names, the columns are the parts in
            order. A flat list suits a plan with one part. A response is a whole number or its text.

        Returns
        -------
        DataFrame
            The model's private inputs, with the index of `responses` if it has one.

        Examples
        --------
        >>> list(plan.decode([[0], [1]]))
        ['age']
        """
        self.require_fixed("`decode`")
        sizes = [len(part.responses) for part in self.parts]
        numbers, index = tables.read_responses(responses, sizes, self.columns)
        inputs: dict[str, pd.Series] = {}
        for name, values in self._answers(numbers).items():
            inputs |= tables.model_inputs(name, self.columns[name], values)
        return pd.DataFrame(inputs).set_axis(index)

    def estimate(self, responses: Any, by: Any = None) -> pd.DataFrame:
        """Estimate from collected responses how many people are in each of the plan's cells.

        For `auditor.plan("rr", ε)` on a category, this is the usual frequency estimate. It is
        unbiased, so a rare category's share can come out below 0.

        Parameters
        ----------
        responses : DataFrame, array, list or path
            As for `decode`, or a file or a folder of Parquet files with `response_0` and so on.
        by : str, list of str, or array, optional
            Columns of `responses` to estimate by, or each row's group in the same order. Groups
            of under ten responses are pooled as "(others)".

        Returns
        -------
        DataFrame
            Any `by` columns, then `part`, `cells` in words, `share`, `lower` and `upper`, with a
            row for each set of cells that have the same weights. One group's limits hold together
            at 95% confidence. Where the responses cannot fix a share, it is NaN, and the limits
            span all that they allow.

        Examples
        --------
        >>> list(plan.estimate(plan.respond([{"age": 30}] * 100, seed=0)))
        ['part', 'cells', 'share', 'lower', 'upper']
        """
        if self.questions:
            raise InputError(
                "`estimate` needs a fixed plan. Under a plan that asks, people answer different "
                "questions, so the responses do not add up to shares of the private values. "
                "`monitor` compares the share of people asked and the classes decided."
            )
        from ldpaudit.data.collected import estimate  # A plan must load without the readers.

        return estimate(self, responses, by)

    def _answers(self, numbers: Ints) -> dict[str, pd.Series]:
        """Look up each column's value for responses by row and part, in the columns' order."""
        answers = {}
        for part, sent in zip(self.parts, numbers.T, strict=True):
            for name in part.columns:
                choices = tables.typed(self.columns[name], [r[name] for r in part.responses])
                answers[name] = choices.take(sent).reset_index(drop=True)
        return {name: answers[name] for name in self.columns}

    def randomise(self, frame: Any, seed: int | None = None) -> pd.DataFrame:
        """Simulate a collection: draw responses for a table, and decode them.

        Parameters
        ----------
        frame : DataFrame, other table, or list of dict
            The records, with every column that the plan reads.
        seed : int, optional
            Makes the draws repeat. Without it they come from the system's secure generator.

        Returns
        -------
        DataFrame
            A copy with the private columns randomised, in the table's own spellings.

        Examples
        --------
        >>> plan.randomise([{"age": 30, "town": "Ely"}], seed=0)["town"].tolist()
        ['Ely']
        """
        self.require_fixed("`randomise`")
        frame = tables.as_frame(frame, self.columns).copy()
        for name, values in self._answers(self.respond(frame, seed)).items():
            if (column := self.columns[name]).one_hot:
                tables.set_indicators(frame, name, tables.model_inputs(name, column, values))
            elif column.categories is None:
                frame[name] = values.array
            else:
                frame[name] = tables.spelled_like(frame[name], column, column.read(values)).array
        return frame

    def __hash__(self) -> int:
        return hash(self.hash)

    def __repr__(self) -> str:
        columns = ("one question about " if self.questions else "") + listing(self.columns)
        return f"<Plan {self.hash[:16]}: {columns} at ε = {self.epsilon_total:g}>"

    __str__ = __repr__


def _plan_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / "plan.json" if Path(path).is_dir() else Path(path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that comes twice: a reviewer might read one value, and a client the other."""
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return mapping


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Open a plan, validate it, and work out its ε from its weights.

    Parameters
    ----------
    path : str or path
        The file, or the folder that holds `plan.json`.

    Returns
    -------
    Plan
        The plan. A file that is damaged, or that claims less ε than it spends, raises `InputError`.

    Examples
    --------
    >>> file = auditor.plan("rr", epsilon=1).save("plan.json")
    >>> print(f"{load_plan(file).epsilon_total:.3f}")
    1.000
    """
    file = _plan_file(path)

    def refusal(reason: str) -> InputError:
        return InputError(f"{file} {reason}. {_REMEDY}")

    try:
        with file.open("rb") as opened:
            content = opened.read(MOST_BYTES + 1)
    except OSError as error:
        reason = error.strerror
        raise InputError(f"The plan {file} cannot be read ({reason}). Correct the path.") from None
    if len(content) > MOST_BYTES:
        raise refusal(f"is over {MOST_BYTES // 10**6} MB, the limit for a plan")
    try:
        stored = json.loads(content, object_pairs_hook=_without_repeats)
        json.dumps(stored, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not sound JSON ({error})") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version is None or not stored.keys() & {"parts", "questions"}:
        raise refusal("has no format_version or no parts, so it is not a plan")
    if type(version) is not int:
        raise refusal(f"has format_version {version!r:.40}, which is not written as a whole number")
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}. Upgrade ldpaudit to open it.")
    try:
        return Plan.model_validate(stored)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(str(key) for key in fault["loc"] if key not in ("leaf", "split"))
        where = f" at {one_line(place)[:200]}" if place else ""
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if "recursion" in fault["type"]:
            where, reason = "", f"its cells are over {MOST_DEPTH} questions deep"
        raise InputError(f"The plan {file} is refused{where}: {reason}. {_REMEDY}") from None
