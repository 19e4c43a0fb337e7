"""Made-up records that reach every leaf of a plan, and both sides of every cut."""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping

from ldpaudit.mechanisms.plans.cells import Values, leaves
from ldpaudit.mechanisms.plans.columns import Column, Value, read_categories, read_number
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.mechanisms.plans.plan import Plan

Record = dict[str, str]

_LARGEST = sys.float_info.max
# What pandas reads as missing by default, in lower case.
_LIKE_MISSING = {"na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "null", "none"}
_LIKE_MISSING |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


def made_up_records(plan: Plan) -> list[Record]:
    """As the text of a CSV file's cells."""
    each = [_of_part(part, {n: plan.columns[n] for n in part.columns}) for part in plan.parts]
    return [
        {name: text for records in each for name, text in records[row % len(records)].items()}
        for row in range(max(map(len, each)))
    ]


def _of_part(part: Part, columns: Mapping[str, Column]) -> list[Record]:
    spellings = {name: _spellings(column) for name, column in columns.items()}
    by_cell: dict[int, list[Record]] = defaultdict(list)
    for cell, reaching in leaves(part.cells, columns):
        choices = {
            name: _choices(column, reaching.get(name), spellings[name])
            for name, column in columns.items()
        }
        # One column leaves the middle of the leaf at a time, so that it alone decides the cell.
        middle = {name: texts[0] for name, texts in choices.items()}
        by_cell[cell].append(middle)
        by_cell[cell] += [middle | {n: text} for n, texts in choices.items() for text in texts[1:]]
    # `verify` is as slow to pass as the cell with the fewest draws, so small cells repeat.
    mean = sum(map(len, by_cell.values())) // len(by_cell)
    return [own[at % len(own)] for own in by_cell.values() for at in range(max(mean, len(own)))]


def _choices(column: Column, values: Values | None, spellings: dict[int, list[str]]) -> list[str]:
    if column.range is None:
        codes = spellings.keys() - {-1} if values is None else values.codes or ()
        texts = [text for code in sorted(codes) for text in spellings[code]]
    else:
        texts = list(map(_written, _numbers(column.range, column.integer, values or Values())))
    missing = spellings[-1] if values is None or values.missing else []
    return list(dict.fromkeys(texts + missing))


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
    wanted += [(-1, text) for text in ("", *_unknown(categories))]
    found: dict[int, list[str]] = {code: [] for code in range(-1, len(categories))}
    read_as = read_categories([text for _, text in wanted], categories)
    for (code, text), read in zip(wanted, read_as, strict=True):
        if read == code:
            found[code].append(text)
    for code, category in enumerate(categories):
        if not found[code]:  # Another category is spelled so, as "1" may be beside 1.
            found[code] = [category if isinstance(category, str) else f"{category:.16e}"]
    return found


def _cells(category: Value) -> list[str]:
    """A client trims the spaces. They stop a spreadsheet from seeing a formula, and pandas from
    seeing a missing value."""
    text = _written(category)
    is_formula = text.startswith(("=", "+", "-", "@")) and math.isnan(read_number(text))
    cell = " " + text if is_formula else text
    return [cell, cell + " "] if text.lower() in _LIKE_MISSING else [cell]


def _unknown(categories: tuple[Value, ...]) -> list[str]:
    """A value of the categories' own type. Text also keeps pandas from reading "01" as 1."""
    if all(isinstance(category, bool) for category in categories):
        return []
    prefix = "unknown " * any(isinstance(category, str) for category in categories)
    texts = [f"{prefix}{999 + number}" for number in range(len(categories) + 1)]
    return [texts[read_categories(texts, categories).index(-1)]]
