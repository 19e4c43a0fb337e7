"""Writing a plan's clients and their test inputs.

The plan that an audit approved.

Made-up records that reach every leaf of a plan, and both sides of every cut.
"""

import csv
import io
import json
import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ldpaudit.atomic_files import PREVIOUS, keep_in, staged, writing_to
from ldpaudit.errors import InputError
from ldpaudit.plans.columns import Column, Value, read_categories, read_number
from ldpaudit.plans.parts import Leaf, Node, Part, Values, leaves
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit


def approved_plan(audit: Audit, name: str) -> Plan:
    """The one plan that the audit judged, if the audit passed. Messages call the audit `name`."""
    judged = [c for c in audit.candidates if c.plan and audit.checks_of(c)]
    if not judged:
        raise InputError(f"{name} judged no plan, so it approves none. {_how_to_adopt(audit)}")
    if audit.verdict != "pass":
        allowed = audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive")
        raise InputError(
            f"{name} did not pass: its verdict is {audit.verdict}"
            + (", and allow_inconclusive changes only the exit code" if allowed else "")
            + ". Resolve what its report names, and audit again. To try a client that no audit "
            "has approved, give the plan's own file."
        )
    plans = {plan.hash: plan for plan in (_plan_of(candidate, name) for candidate in judged)}
    if len(plans) > 1:
        raise InputError(
            f"{name} judged {len(plans)} different plans, and a client runs one. Name the same "
            "plan in [inference] and [training], or audit each on its own."
        )
    return plans.popitem()[1]


def _how_to_adopt(audit: Audit) -> str:
    if audited := next((c for c in audit.candidates if c.plan), None):
        key = "mechanism" if audited.stage == "inference" else "training_mechanism"
        return (
            f'Its plan was only shown for comparison. Set {key} = "plan" in [gate], with no key '
            "there that selects other candidates, and audit again."
        )
    adopt = 'as plan = "..." in [inference], in the place of the mechanisms, and audit again.'
    if audit.design:
        return f"Its verdict does not cover the plan that it designed. Name that plan.json {adopt}"
    return (
        "Design one, by giving [gate] a target, or make one from a standard mechanism with "
        f"Auditor.plan. Name its file {adopt}"
    )


def _plan_of(candidate: Candidate, name: str) -> Plan:
    damaged = InputError(
        f"The plan in {name} is not the one that was audited. Give a result.json as ldpaudit "
        "wrote it, or audit again."
    )
    try:
        plan = Plan.model_validate(candidate.plan)
    except ValidationError:
        raise damaged from None
    if any(rule.get("plan", plan.hash) != plan.hash for rule in candidate.rules):
        raise damaged
    return plan


Record = dict[str, str]

_LARGEST = sys.float_info.max
_MOST_WHOLE_NUMBERS = 256
_GUARD = "\N{NO-BREAK SPACE}"
"""Keeps a spreadsheet from seeing a formula. Some trim a plain space; a client trims this too."""
# What pandas reads as missing by default, in lower case.
_LIKE_MISSING = {"na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "null", "none"}
_LIKE_MISSING |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


def inputs_csv(plan: Plan) -> str:
    """The text of `inputs.csv`. Neither a name nor a cell of it is a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_GUARD * (_is_formula(n) or n.startswith(_GUARD)) + n for n in plan.columns)
    # A formula is left only where its guard would make a client read another category.
    writer.writerows(
        ["" if _is_formula(record[name]) else record[name] for name in plan.columns]
        for record in made_up_records(plan)
    )
    return text.getvalue()


def _is_formula(text: str) -> bool:
    is_signed = text.lstrip(" \t\r\n").startswith(("=", "+", "-", "@"))
    return text.startswith(("\t", "\r")) or (is_signed and math.isnan(read_number(text)))


def made_up_records(plan: Plan) -> list[Record]:
    """As the text of a CSV file's cells."""
    each = [_of_part(plan, part) for part in plan.parts]
    return [
        {name: text for records in each for name, text in records[row % len(records)].items()}
        for row in range(max(map(len, each)))
    ]


def record_in_leaf(plan: Plan, part: Part, leaf: int) -> Record:
    """Values for the part's columns that reach its leaf of this number."""
    _, _, choices = _leaves(plan, part)[leaf]
    return {name: texts[0] for name, texts in choices.items()}


def _leaves(plan: Plan, part: Part) -> list[tuple[int, dict[str, Values], dict[str, list[str]]]]:
    """Each leaf's cell, the values that reach it, and by column the texts to try, typical first."""
    columns = {name: plan.columns[name] for name in part.columns}
    spellings = {name: _spellings(column) for name, column in columns.items()}
    return [
        (cell, reaching, {n: _choices(columns[n], reaching.get(n), spellings[n]) for n in columns})
        for cell, reaching in leaves(part.cells, columns)
    ]


def _of_part(plan: Plan, part: Part) -> list[Record]:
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
    # `verify` is as slow to pass as the cell with the fewest draws, so small cells repeat.
    mean = sum(map(len, by_cell.values())) // len(by_cell)
    return [own[at % len(own)] for own in by_cell.values() for at in range(max(mean, len(own)))]


def _whole_numbers(column: Column) -> range:
    """Every value of a whole-number column, unless it has too many."""
    if column.range is None or not column.integer:
        return range(0)
    first, last = math.ceil(column.range[0]), math.floor(column.range[1])
    return range(first, last + 1) if last - first < _MOST_WHOLE_NUMBERS else range(0)


def _choices(column: Column, values: Values | None, spellings: dict[int, list[str]]) -> list[str]:
    if column.range is None:
        codes = spellings.keys() - {-1} if values is None else values.codes or ()
        texts = [text for code in sorted(codes) for text in spellings[code]]
    else:
        texts = list(map(_written, _numbers(column.range, column.integer, values or Values())))
    missing = spellings[-1] if values is None or values.missing else []
    return sorted(dict.fromkeys(texts + missing), key=_is_formula)


def _numbers(ends: tuple[float, float], integer: bool, values: Values) -> list[float]:
    """One in the middle, then one at each end: beside the cut or, with none, out of range."""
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
    return round(number, -math.floor(math.log10(step))) if step and abs(number) < 1e300 else number


def _written(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _spellings(column: Column) -> dict[int, list[str]]:
    """The cells that stand for each category's position, and at -1 for a missing value."""
    categories = column.categories or ()
    wanted = [(code, text) for code, category in enumerate(categories) for text in _cells(category)]
    numbers = [number for number in map(read_number, categories) if not math.isnan(number)]
    if len(set(numbers)) < len(numbers):  # Keep pandas from reading both "01" and "1" as 1.
        wanted += [(code, text + _GUARD) for code, text in wanted]
    wanted += [(-1, text) for text in ("", " ", "NaN")]  # A blank may itself be a category.
    found: dict[int, list[str]] = {code: [] for code in range(-1, len(categories))}
    read_as = read_categories([text for _, text in wanted], categories)
    for (code, text), read in zip(wanted, read_as, strict=True):
        if read == code:
            found[code].append(text)
    found[-1] = found[-1][:1]
    for code, category in enumerate(categories):
        if not found[code]:  # Another category is spelled so, as "1" may be beside 1.
            found[code] = [category if isinstance(category, str) else f"{category:.16e}"]
    return found


def _cells(category: Value) -> list[str]:
    """A client trims what is added. It stops a spreadsheet from seeing a formula, and pandas from
    seeing a missing value."""
    text = _written(category)
    cell = _GUARD + text if _is_formula(text) else text
    return [cell, cell + " "] if text.lower() in _LIKE_MISSING else [cell]


_CLIENTS = ("plan.py", "plan.mjs")
_OPENING = b"A client written by ldpaudit export"


def export(plan: Plan, folder: Path) -> tuple[list[Path], list[Path]]:
    """The files written, and where those that they replace are kept: they may have been edited."""
    contents = {folder / name: _client(plan, name).encode() for name in _CLIENTS}
    contents[folder / "inputs.csv"] = inputs_csv(plan).encode()
    with writing_to(folder):
        earlier = {path: path.read_bytes() for path in contents if path.exists()}
        ours = {path for path, content in earlier.items() if _OPENING in content[:1000]}
        changed = [path for path, content in earlier.items() if content != contents[path]]
        if foreign := [p for p in changed if p not in ours and (p.name in _CLIENTS or not ours)]:
            raise InputError(
                f"ldpaudit did not write {', '.join(map(str, foreign))}, and does not overwrite "
                "your files. Choose another folder with --out."
            )
        new = {path.name: data for path, data in contents.items() if earlier.get(path) != data}
        with staged(folder, new):
            kept = [keep_in(folder / PREVIOUS, path) for path in changed]
    return list(contents), kept


def _client(plan: Plan, name: str) -> str:
    # Names are values and never keys, since JavaScript gives `__proto__` a meaning.
    data = {
        "key": f"ldpaudit:{plan.hash}",
        "collections": plan.collections,
        "columns": [[own, column.categories] for own, column in plan.columns.items()],
        "parts": [
            {"cells": _tree(part.cells, plan.columns), "weights": part.weights}
            for part in plan.parts
        ],
    }
    # JSON in ASCII, quoted once more, is a string in both languages, also within an HTML page.
    literal = json.dumps(json.dumps(data, separators=(",", ":"))).replace("<", r"\u003c")
    code = files("ldpaudit.clients.code").joinpath(name).read_text("utf-8")
    about = f"{plan.hash[:16]}, with a total epsilon of {plan.epsilon_total}"
    return code.replace("@PLAN@", about).replace('"null"', literal)


def _tree(node: Node, columns: Mapping[str, Column]) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return {"cell": node.cell}
    question: dict[str, Any] = {"column": node.column, "missing": node.missing}
    if node.among is not None:
        question["among"] = sorted(node.codes(columns[node.column]))
    elif node.at_most is not None:
        question["at_most"] = node.at_most
    return question | {"yes": _tree(node.yes, columns), "no": _tree(node.no, columns)}
