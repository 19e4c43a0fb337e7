# A client written by ldpaudit export, for @PLAN@.
"""`respond(record, store)` gives the integers to send, one for each part of the plan.

`record` maps every column's name to its value. Blank, None and NaN mean missing.
`store` is a mutable mapping of text that lasts and belongs to this one person. The response is
drawn once and kept there, since each new one would spend epsilon again.
If the plan asks, also pass the server's text as `question`. Any question spends at most epsilon.
Show an error to the person, and never report it to the server: it says something about a value.
"""

from __future__ import annotations

import json
import math
import re
import secrets
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import accumulate
from numbers import Real
from typing import Any

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(E[+-]?[0-9]+)?")
_RAISED_OR_LOWERED = re.compile("[\xb2\xb3\xb9\u2070-\u209f]")
_SPACES = " \t\n\v\f\r\x85\u1680\u2028\u2029"  # NFKC turns the others into " ".


def respond(
    record: Mapping[str, Any],
    store: MutableMapping[str, str] | None = None,
    period: str | int | None = None,
    question: str | None = None,
) -> list[int]:
    """Each new pair of `period` and `question` draws again, up to the plan's `collections`.

    After that the last draw for the same question repeats, and a new question is an error.
    """
    answers = _answers(question)
    if store is None or not (hasattr(store, "get") and hasattr(store, "__setitem__")):
        raise TypeError(
            "Call respond(record, store), with a mutable mapping of text that lasts for this "
            "person, such as shelve.open(path). In a test, pass {}."
        )
    if not (period is None or isinstance(period, str) or type(period) is int):
        raise TypeError('Give the period as text or a whole number, such as "2030-01".')
    if len(answers) == 1:
        return [0]
    period, kept = "" if period is None else str(period), _kept(store)
    drawn: dict[str, list[int]] = {old[0]: old[1] for old in kept if old[2:] in ([], [question])}
    if period not in drawn and len(kept) < _PLAN["collections"]:
        drawn[period] = [_draw(weights) for weights in _weights(record, question, answers)]
        kept.append([period, drawn[period], question] if question else [period, drawn[period]])
        store[_PLAN["key"]] = json.dumps(kept)
        if _kept(store) != kept:
            raise ValueError("The store did not keep the response. Pass one that can be written.")
    if not drawn:
        raise ValueError("This person's collections are spent on other questions. Send nothing.")
    return drawn.get(period, list(drawn.values())[-1])


def cells(record: Mapping[str, Any]) -> list[int]:
    """The record's cell in each part. It is private: use it in tests, and never send it."""
    if not hasattr(record, "keys"):
        raise TypeError("Give one record: a mapping of column names to values.")
    values, found = {}, []
    for name, categories in _PLAN["columns"]:
        if name not in record:
            raise ValueError(f"The record has no {name!r}. Give every column, None if unanswered.")
        if (value := _read(record[name], categories)) is None:
            wanted = "a plain number" if categories is None else "one of its categories"
            raise ValueError(f"The value of {name!r} cannot be read. Give {wanted}, or a blank.")
        values[name] = value
    for part in _PLAN["parts"]:
        node = part["cells"]
        while "cell" not in node:
            value = values[node["column"]]
            yes = value in node["among"] if "among" in node else value <= node.get("at_most", value)
            node = node[node["missing"] if math.isnan(value) else "yes" if yes else "no"]
        found.append(node["cell"])
    return found


def _answers(question: Any) -> list[str]:
    """A question's possible answers in rising order, or none if the plan is fixed.

    The question is not trusted, so its type and length are checked first, and it is never shown.
    """
    if (asks := _PLAN.get("asks")) is None:
        if question is not None:
            raise ValueError("This client's plan is fixed, so it takes no question.")
        return []
    is_sized = type(question) is str and len(question) in (1, asks["cells"])
    if not (is_sized and set(question) <= set(asks["letters"])):
        raise ValueError(
            f"Give as `question` the text that plan.ask wrote: a str of 1 or {asks['cells']} of "
            "this plan's letters."
        )
    return sorted(set(question))


def _weights(record: Mapping[str, Any], question: str | None, answers: list[str]) -> list[Any]:
    """By part, the weight of each response for this record."""
    if question is None:
        return [_PLAN["parts"][at]["weights"][cell] for at, cell in enumerate(cells(record))]
    (truthful, other), true_answer = _PLAN["asks"]["weights"], question[cells(record)[0]]
    return [[truthful if answer == true_answer else other for answer in answers]]


def _kept(store: Mapping[str, str]) -> list[Any]:
    """Each draw's period, response and any question. Damage is an error, and never a new draw."""
    if (text := store.get(_PLAN["key"])) is None:
        return []
    with suppress(TypeError, ValueError):
        kept = json.loads(text)
        if isinstance(kept, list) and kept and all(_is_sound(*draw) for draw in kept):
            return kept
    raise ValueError(f"{_PLAN['key']} is damaged in the store. Restore it, or send nothing.")


def _is_sound(period: Any, response: Any, question: Any = None) -> bool:
    answers = _answers(question)
    sizes = [len(answers or part["weights"][0]) for part in _PLAN["parts"]]
    fits = [type(n) is int and 0 <= n < size for n, size in zip(response, sizes)]  # noqa: B905
    return isinstance(period, str) and len(response) == len(sizes) and all(fits)


def _draw(weights: list[int]) -> int:
    return bisect_right(list(accumulate(weights)), secrets.randbelow(sum(weights)))


def _read(value: Any, categories: list[Any] | None) -> float | None:
    """The number or the category's position, NaN if it is missing, and None if it is unreadable."""
    if type(value).__name__ == "datetime64":
        value = value.astype("datetime64[us]").item() if value == value else None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return math.nan
    if isinstance(value, date) or type(value).__name__ == "Interval":
        value = str(value).removesuffix(" 00:00:00")
    text, number = _folded(value), _number(value)
    # The first of these comparisons that matches decides, and it must match one category only.
    steps = [(_exact(value), _exact), (text or None, _folded), (number, _exact), (number, _number)]
    for key, form in (step for step in steps if step[0] is not None):
        if found := [at for at, category in enumerate(categories or ()) if form(category) == key]:
            return found[0] if len(found) == 1 else None
    if text in ("", "NAN") or (number is not None and math.isnan(number)):
        return math.nan
    return number if categories is None else None


def _exact(value: Any) -> str | float | None:
    return value if isinstance(value, str) else _number(value)


def _folded(value: Any) -> str | None:
    """Text without its letter case, its Unicode form and the spaces around it."""
    if not isinstance(value, str):
        return None
    # A dotless i stays.
    pieces = unicodedata.normalize("NFKC", value).strip(_SPACES).split("\u0131")
    return "\u0131".join(piece.lower().upper() for piece in pieces)


def _number(value: Any) -> float | None:
    if (text := _folded(value)) is not None:
        is_plain = _NUMBER.fullmatch(text) and not _RAISED_OR_LOWERED.search(value)
        return float(text) if is_plain else {"TRUE": 1, "FALSE": 0}.get(text)
    if isinstance(value, int) and value.bit_length() > 1023:
        return math.inf if value > 0 else -math.inf
    is_number = isinstance(value, (Real, Decimal)) or type(value).__name__ in ("bool", "bool_")
    return float(value) if is_number and type(value).__name__ != "timedelta64" else None


# `among` holds positions in the column's categories.
_PLAN = json.loads("null")
