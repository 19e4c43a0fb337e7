"""What `ldpaudit export` does: find the plan that an audit approved, and write its code.

A client is a template from `code/` with the plan's trees and weights put in as one JSON string, so
no name from the data ever becomes code.

`inputs.csv` is written beside the clients, to test them with. Its records are made up, so they
describe nobody. They reach every leaf of the plan, both sides of every cut, every category and the
missing value. They are spelled so that a spreadsheet or pandas hands them on unchanged. For a
plan that asks, each record also has a question.

`server.py` and `decode.sql` hold the values that `Plan.decode` or `Plan.ask` gives the model,
looked up here in advance, so the generated code has no typing rules that could differ from the
library's. Names and categories appear only as JSON, quoted SQL identifiers and SQL literals, and
never in a comment.
"""

import csv
import hashlib
import io
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from ldpaudit.atomic_files import PREVIOUS, keep_in, staged, writing_to
from ldpaudit.data.columns import plain, position_of
from ldpaudit.errors import InputError
from ldpaudit.plans.columns import Column, Value, read_categories, read_number
from ldpaudit.plans.parts import Leaf, Node, Part, Values, leaves
from ldpaudit.plans.plan import ModelInputs, Plan
from ldpaudit.plans.questions import LEAST_SHARE, Questions
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit


def approved_plan(audit: Audit, name: str) -> Plan:
    """Return the one plan that the audit judged, if it passed. Messages call the audit `name`."""
    judged = [c for c in audit.candidates if c.plan and audit.checks_of(c)]
    if not judged:
        raise InputError(f"{name} judged no plan, so it approves none. {_how_to_adopt(audit)}")
    if audit.verdict != "pass":
        allowed = audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive")
        aside = ", and allow_inconclusive changes only the exit code" if allowed else ""
        raise InputError(
            f"{name} did not pass: its verdict is {audit.verdict}{aside}. Resolve what its report "
            "names, and audit again. To try an unapproved client, give the plan's own file."
        )
    plans = {plan.hash: plan for plan in (audited_plan(candidate, name) for candidate in judged)}
    if len(plans) > 1:
        remedy = "Name the same one in [inference] and [training], or audit each on its own."
        raise InputError(f"{name} judged {len(plans)} different plans. {remedy}")
    return plans.popitem()[1]


def _how_to_adopt(audit: Audit) -> str:
    """Say what to change so that the next audit judges a plan."""
    if audited := next((c for c in audit.candidates if c.plan), None):
        key = "mechanism" if audited.stage == "inference" else "training_mechanism"
        remedy = f'Set {key} = "plan" in [gate], select no other candidates there, and audit again.'
        return f"Its plan was only shown for comparison. {remedy}"
    adopt = 'as plan = "..." in [inference], in the place of the mechanisms, and audit again.'
    if audit.design:
        return f"Its verdict does not cover the plan that it designed. Name that plan.json {adopt}"
    return f"Give [gate] a target to design one, or make one with Auditor.plan. Name it {adopt}"


def audited_plan(candidate: Candidate, name: str) -> Plan:
    """Load a candidate's plan, and refuse it unless it has the hash that the audit recorded."""
    with suppress(ValidationError):
        plan = Plan.model_validate(candidate.plan)
        if all(rule.get("plan", plan.hash) == plan.hash for rule in candidate.rules):
            return plan
    remedy = "Give a result.json as ldpaudit wrote it, or audit again."
    raise InputError(f"The plan in {name} is not the one that was audited. {remedy}")


_OPENING = b" written by ldpaudit export"
_INPUTS, _SQL = "inputs.csv", "decode.sql"


def export(plan: Plan, folder: Path) -> tuple[list[Path], list[Path]]:
    """Write both clients, `inputs.csv`, `server.py` and a fixed plan's `decode.sql`.

    An earlier export that differs may have been edited, so it is kept. A file that ldpaudit did not
    write is never replaced. Returns the paths written, and those of the kept copies.
    """
    about = f"the plan {plan.hash[:16]}, with a total epsilon of {plan.epsilon_total}"
    texts = _clients(plan) | {_INPUTS: _inputs_csv(plan)}
    texts["server.py"] = _filled("server.py", about, server_data(plan))
    texts |= {} if plan.questions else {_SQL: decode_sql(plan, about)}
    contents = {name: text.encode() for name, text in texts.items()}
    with writing_to(folder):
        earlier = {n: (folder / n).read_bytes() for n in [*texts, _SQL] if (folder / n).exists()}
        exported = {name for name, content in earlier.items() if _OPENING in content[:1000]}
        exported |= {_INPUTS} if exported else set()  # It has no line that says who wrote it.
        # The SQL of an earlier, fixed plan must not stay beside a plan that asks.
        changed = [n for n in earlier if earlier[n] != contents.get(n) and n in {*texts, *exported}]
        if users := ", ".join(str(folder / name) for name in changed if name not in exported):
            remedy = "Choose another folder with --out."
            raise InputError(f"ldpaudit did not write {users}, and will not overwrite it. {remedy}")
        with staged(folder, {n: data for n, data in contents.items() if earlier.get(n) != data}):
            kept = [keep_in(folder / PREVIOUS, folder / name) for name in changed]
    return [folder / name for name in contents], kept


def _clients(plan: Plan) -> dict[str, str]:
    """Write both clients, with the plan's trees and weights, by the name of their file."""
    # Names are values and never keys, since JavaScript gives `__proto__` a meaning.
    columns = [[name, column.categories] for name, column in plan.columns.items()]
    parts = [{"cells": _tree(p.cells, plan.columns), "weights": p.weights} for p in plan.parts]
    data: dict[str, Any] = {"collections": plan.collections, "columns": columns, "parts": parts}
    name, digest = "the plan", plan.hash
    if asks := plan.questions:
        data["parts"] = [{"cells": _tree(asks.cells, plan.columns)}]
        data["asks"] = {"cells": len(asks.values), "letters": asks.letters, "weights": asks.weights}
        # Only what the device holds is hashed. So a change on the server's side neither needs a new
        # client nor gives a person new collections.
        name = "the cells and weights"
        digest = hashlib.sha256(json.dumps(data).encode()).hexdigest()
    about = f"{name} {digest[:16]}, with a total epsilon of {plan.epsilon_total}"
    data = {"key": f"ldpaudit:{digest}", **data}
    return {file_name: _filled(file_name, about, data) for file_name in ("plan.py", "plan.mjs")}


def _filled(file_name: str, about: str, data: Mapping[str, Any]) -> str:
    """Put the data into a template of `code/`, and `about` into its first line."""
    # JSON in ASCII, quoted once more, is a string in both languages, also within an HTML page.
    literal = json.dumps(json.dumps(data, separators=(",", ":"))).replace("<", r"\u003c")
    code = files("ldpaudit.clients").joinpath("code", file_name).read_text("utf-8")
    return code.replace("@PLAN@", about).replace('"null"', literal)


def _tree(node: Node, columns: Mapping[str, Column]) -> dict[str, Any]:
    """A part's tree as the clients read it, with categories given by position."""
    if isinstance(node, Leaf):
        return {"cell": node.cell}
    question: dict[str, Any] = {"column": node.column, "missing": node.missing}
    if node.among is not None:
        question["among"] = sorted(node.codes(columns[node.column]))
    elif node.at_most is not None:
        question["at_most"] = node.at_most
    return question | {"yes": _tree(node.yes, columns), "no": _tree(node.no, columns)}


Record = dict[str, str]
"""A made-up record: for each column, the text of its cell in a CSV file."""

_LARGEST = sys.float_info.max
_MOST_WHOLE_NUMBERS = 256
_MOST_ANSWERS = 10
"""Every number of answers up to this one is tried, and so is the largest that a plan allows."""
_GUARD = "\N{NO-BREAK SPACE}"
"""A prefix that stops a spreadsheet from seeing a formula, and that a client trims.

A plain space would not do, since some spreadsheets trim it.
"""
# What pandas reads as missing by default, in lower case.
_LIKE_MISSING = {"na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "null", "none"}
_LIKE_MISSING |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


def _inputs_csv(plan: Plan) -> str:
    """The text of `inputs.csv`, in which a spreadsheet sees no name or cell as a formula."""
    text = io.StringIO()
    writer, names = csv.writer(text), input_names(plan)
    writer.writerow(_GUARD * (_is_formula(n) or n.startswith(_GUARD)) + n for n in names)
    # A formula is left only where its guard would make a client read another category.
    for record in made_up_records(plan):
        writer.writerow("" if _is_formula(record[name]) else record[name] for name in names)
    return text.getvalue()


def _is_formula(text: str) -> bool:
    """Whether a spreadsheet might run the text as a formula."""
    is_signed = text.lstrip(" \t\r\n").startswith(("=", "+", "-", "@"))
    return text.startswith(("\t", "\r")) or (is_signed and math.isnan(read_number(text)))


def input_names(plan: Plan) -> list[str]:
    """The columns of `inputs.csv`."""
    return [*plan.columns, plan.question_name] if plan.questions else list(plan.columns)


def answering_part(plan: Plan, questions: Questions, answer_count: int) -> Part:
    """Write randomized response over so many answers as a part, to be tested like a fixed one.

    Its tree gives the plan's cells, but its weights have a row for each true answer.
    """
    (true, other), answers = questions.weights, range(answer_count)
    weights = tuple(tuple(true if sent == row else other for sent in answers) for row in answers)
    responses: tuple[dict[str, Value | None], ...] = ({},) * answer_count
    columns = tuple(plan.columns)
    return Part(columns=columns, cells=questions.cells, responses=responses, weights=weights)


def made_up_records(plan: Plan) -> list[Record]:
    """Combine each part's records into whole ones. A part with fewer repeats them."""
    if plan.questions:
        return _records_with_questions(plan, plan.questions)
    each = [_balanced(_records_by_cell(plan, part)) for part in plan.parts]
    return [
        {name: text for records in each for name, text in records[row % len(records)].items()}
        for row in range(max(map(len, each)))
    ]


def _records_with_questions(plan: Plan, questions: Questions) -> list[Record]:
    """Make up the records that test a plan that asks.

    Every record is asked a question in which only its cell has its letter, so that a client that
    finds any other cell gives the other answer. One record of each cell is also given questions
    with more answers, made of the first and of the last letters, and one that asks nothing.
    """
    by_cell = _records_by_cell(plan, answering_part(plan, questions, 1))
    letters, cells, name = questions.letters, len(by_cell), plan.question_name
    most = min(len(letters), cells)
    shared = [letters[-1]]
    for count in sorted({*range(2, min(most, _MOST_ANSWERS) + 1), most}):
        for answers in (letters[:count], letters[-count:][1:] + letters[-count]):
            shared.append((answers * math.ceil(cells / count))[:cells])
    # `verify` waits for noise under each question in each cell. A cell's many records share two
    # questions, so the rows with the other questions repeat a few times to keep up.
    shared *= min(max(min(map(len, by_cell.values())) // 2, 1), 4)
    records = []
    for cell, in_cell in by_cell.items():
        for at, record in enumerate(in_cell):
            alone, rest = ("a", "b") if at % 2 else ("b", "a")
            records.append(record | {name: rest * cell + alone + rest * (cells - cell - 1)})
        records += [in_cell[0] | {name: question} for question in shared]
    return records


def record_in_leaf(plan: Plan, part: Part, leaf: int) -> Record:
    """Make up values for the part's columns that reach the leaf with this number."""
    _, _, choices = _leaves(plan, part)[leaf]
    return {name: texts[0] for name, texts in choices.items()}


def _leaves(plan: Plan, part: Part) -> list[tuple[int, dict[str, Values], dict[str, list[str]]]]:
    """List each leaf's cell, the values that reach it, and each column's `_choices` there."""
    columns = {name: plan.columns[name] for name in part.columns}
    spellings = {name: _spellings(column) for name, column in columns.items()}
    return [
        (cell, reaching, {n: _choices(columns[n], reaching.get(n), spellings[n]) for n in columns})
        for cell, reaching in leaves(part.cells, columns)
    ]


def _records_by_cell(plan: Plan, part: Part) -> dict[int, list[Record]]:
    """Make up the records that test one part.

    Each leaf gets a typical record, and variants of it at each edge. Then every value of a small
    whole-number column that is still untried is added to the fitting cell with the fewest records.
    """
    by_cell: dict[int, list[Record]] = defaultdict(list)
    middles = []
    for cell, reaching, choices in _leaves(plan, part):
        # One column leaves the middle of the leaf at a time, so that it alone decides the cell.
        middle = {name: texts[0] for name, texts in choices.items()}
        middles.append((by_cell[cell], reaching, middle))
        by_cell[cell].append(middle)
        by_cell[cell] += [middle | {n: text} for n, texts in choices.items() for text in texts[1:]]
    for name in part.columns:
        seen = {record[name] for records in by_cell.values() for record in records}
        for number in (n for n in _whole_numbers(plan.columns[name]) if str(n) not in seen):
            fitting = [
                (records, middle)
                for records, reaching, middle in middles
                if name not in reaching or reaching[name].above < number <= reaching[name].at_most
            ]
            records, middle = min(fitting, key=lambda place: len(place[0]))
            records.append(middle | {name: str(number)})
    return by_cell


def _balanced(by_cell: Mapping[int, list[Record]]) -> list[Record]:
    """Repeat small cells' records: `verify` is as slow to pass as the cell with the fewest."""
    mean = sum(map(len, by_cell.values())) // len(by_cell)
    return [rows[at % len(rows)] for rows in by_cell.values() for at in range(max(mean, len(rows)))]


def _whole_numbers(column: Column) -> range:
    """Every value of a whole-number column, unless it has too many."""
    if column.range is None or not column.integer:
        return range(0)
    first, last = math.ceil(column.range[0]), math.floor(column.range[1])
    return range(first, last + 1) if last - first < _MOST_WHOLE_NUMBERS else range(0)


def _choices(column: Column, values: Values | None, spellings: dict[int, list[str]]) -> list[str]:
    """The texts to try for one column in a leaf, with a typical one first."""
    if column.range is None:
        codes = spellings.keys() - {-1} if values is None else values.codes or ()
        texts = [text for code in sorted(codes) for text in spellings[code]]
    else:
        texts = list(map(_written, _numbers(column.range, column.integer, values or Values())))
    missing = spellings[-1] if values is None or values.missing else []
    return sorted(dict.fromkeys(texts + missing), key=_is_formula)


def _numbers(ends: tuple[float, float], integer: bool, values: Values) -> list[float]:
    """Pick numbers from a leaf's interval: one in the middle, and then one at each end.

    An end is beside the cut or, where there is no cut, outside the column's range.
    """
    above, at_most = values.above, values.at_most
    span = ends[1] - ends[0]
    low = max(above if above > -math.inf else min(ends[0], at_most) - span / 10, -_LARGEST)
    high = min(at_most if at_most < math.inf else max(ends[1], above) + span / 10, _LARGEST)
    if not (above < high and values.any_present):
        return []
    middle = min(max(low, ends[0]), high) / 2 + max(min(high, ends[1]), low) / 2
    if integer and above < math.floor(high):
        first, last = math.floor(low) + (low == above), math.floor(high)
        wanted = [float(max(math.floor(middle), first)), float(first), float(last)]
    else:
        # Few digits, which every CSV reader and spreadsheet gives back as they are.
        step = min(high - low, span) / 1000
        first_above = _rounded(low + step, step)
        closest = first_above if first_above > above else math.nextafter(above, math.inf)
        top = high if high == at_most else _rounded(high, step)
        wanted = [_rounded(middle, step), closest, top]
    return [number for number in wanted if above < number <= min(at_most, _LARGEST)] or [high]


def _rounded(number: float, step: float) -> float:
    """Round to the decimal place of `step`."""
    return round(number, -math.floor(math.log10(step))) if step and abs(number) < 1e300 else number


def _written(value: Value) -> str:
    """Spell a value as a CSV file would."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _spellings(column: Column) -> dict[int, list[str]]:
    """For each category's position, the texts that a client reads as it. -1 is a missing value."""
    categories = column.categories or ()
    wanted = [(code, text) for code, value in enumerate(categories) for text in _cell_texts(value)]
    numbers = [number for number in map(read_number, categories) if not math.isnan(number)]
    if len(set(numbers)) < len(numbers):  # Keep pandas from reading both "01" and "1" as 1.
        wanted += [(code, text + _GUARD) for code, text in wanted]
    wanted += [(-1, text) for text in ("", " ", "NaN")]  # A blank may itself be a category.
    spellings: dict[int, list[str]] = {code: [] for code in range(-1, len(categories))}
    read_as = read_categories([text for _, text in wanted], categories)
    for (code, text), read in zip(wanted, read_as, strict=True):
        if read == code:
            spellings[code].append(text)
    spellings[-1] = spellings[-1][:1]
    for code, category in enumerate(categories):
        if not spellings[code]:  # Another category is spelled so, as "1" may be beside 1.
            spellings[code] = [category if isinstance(category, str) else f"{category:.16e}"]
    return spellings


def _cell_texts(category: Value) -> list[str]:
    """Spell a category so that a spreadsheet sees no formula, and pandas no missing value.

    A client trims the spaces that this adds.
    """
    text = _written(category)
    cell = _GUARD + text if _is_formula(text) else text
    return [cell, cell + " "] if text.lower() in _LIKE_MISSING else [cell]


_SQL_OPENING = """\
-- A server written by ldpaudit export, for {about}.
-- Each table has a row for each response of one part. Join it to your responses on response_N.
-- Decoded values are inputs for the model, and no facts about the person.
-- This is standard SQL. In MySQL, first set sql_mode to ANSI_QUOTES,NO_BACKSLASH_ESCAPES.
"""


def _records(columns: Mapping[str, pd.Series]) -> list[dict[str, Any]]:
    """Turn columns into a record of plain values for each row, with None for a missing one."""
    lists = ([None if pd.isna(v) else plain(v) for v in each.tolist()] for each in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _decoded(plan: Plan) -> Iterator[list[dict[str, Any]]]:
    """For each part, yield the model's inputs under each of its responses."""
    for number, part in enumerate(plan.parts):
        responses = np.zeros((len(part.responses), len(plan.parts)), dtype=int)
        responses[:, number] = range(len(responses))
        decoded = plan.decode(responses)
        names = [n for name in part.columns for n in plan.columns[name].indicators or [name]]
        yield _records({name: decoded[name] for name in names})


def server_data(plan: Plan) -> dict[str, Any]:
    """The JSON that `server.py` holds."""
    if (questions := plan.questions) is None:
        columns = list(plan.decode([[0] * len(plan.parts)]))
        return {"columns": columns, "parts": list(_decoded(plan))}
    made_for, threshold = plan.provenance.model_extra or {}, None
    if "threshold" in made_for:
        if (positive := position_of(made_for.get("positive"), questions.classes)) < 0:
            raise InputError("The plan's threshold is for no class. Give it as it was written.")
        threshold = made_for["threshold"], positive
    return questions.model_dump(include={"classes", "class_weights", "cut"}) | {
        "features": (plan.provenance.inputs or ModelInputs()).features,
        "private": list(plan.columns),
        "cells": _records(plan.cell_inputs()),
        "shares": [max(share, LEAST_SHARE) for share in questions.shares],
        "letters": questions.letters,
        "threshold": threshold,
    }


def decode_sql(plan: Plan, about: str) -> str:
    """The statements that make a look-up table for each part of a fixed plan.

    A table's name has the plan's hash in it, so that loading a new plan leaves the old one's.
    """
    statements = [_SQL_OPENING.format(about=about)]
    for number, records in enumerate(_decoded(plan)):
        table = f"plan_{plan.hash[:8]}_part_{number}"
        columns = [list(range(len(records))), *zip(*(r.values() for r in records), strict=True)]
        kinds, literals = zip(*map(_sql_column, columns), strict=True)
        names = _identifiers([plan.response_names[number], *records[0]])
        declared = [f"{name} {kind}" for name, kind in zip(names, kinds, strict=True)]
        rows = ",\n".join(f"  ({', '.join(row)})" for row in zip(*literals, strict=True))
        statements += [
            f"DROP TABLE IF EXISTS {table};",
            f"CREATE TABLE {table} ({', '.join(declared)}, PRIMARY KEY ({names[0]}));",
            f"INSERT INTO {table} VALUES\n{rows};\n",
        ]
    if "\0" in (text := "\n".join(statements)):
        raise InputError("SQL cannot hold the NUL character in a name or category. Remove it.")
    return text


def _identifiers(names: Sequence[str]) -> list[str]:
    """Quote column names. SQL ignores their letter case, so one that is taken gets a `_`."""
    used: dict[str, str] = {"": ""}
    for name in names:
        while name.lower() in used:
            name += "_"
        used[name.lower()] = name
    return ['"' + name.replace('"', '""') + '"' for name in used.values() if name]


def _sql_column(values: Sequence[Any]) -> tuple[str, list[str]]:
    """Choose the SQL type that holds all the values, and write each as a literal."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {bool}:
        kind, texts = "BOOLEAN", [json.dumps(value).upper() for value in values]
    elif kinds == {int} and max(map(abs, present)) < 2**63:
        kind, texts = "BIGINT", list(map(str, values))
    elif kinds <= {int, float}:  # With an exponent, it is not first read as a decimal.
        kind = "DOUBLE PRECISION"
        texts = [np.format_float_scientific(value or 0.0, trim="0") for value in values]
    else:
        kind, texts = "TEXT", ["'" + str(value).replace("'", "''") + "'" for value in values]
    return kind, ["NULL" if v is None else text for v, text in zip(values, texts, strict=True)]
