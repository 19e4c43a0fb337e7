"""Made-up records that reach every leaf of a plan, and both sides of every cut."""

import csv
import io
import math
import sys
from collections import defaultdict

from ldpaudit.mechanisms.plans.cells import Values, leaves
from ldpaudit.mechanisms.plans.columns import Column, Value, read_categories, read_number
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.mechanisms.plans.plan import Plan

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
