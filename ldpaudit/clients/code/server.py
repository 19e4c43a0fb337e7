# A server written by ldpaudit export, for @PLAN@.
"""The server's side of a plan. It needs only Python.

For a fixed plan, `decode(response)` gives the model's private inputs. Decoded values are inputs for
the model, and no facts about the person: never store, show or count them as such.
For a plan that asks, `ask(predict, record)` writes a person's question, and
`decide(question, response)` gives their class.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any


def decode(response: Sequence[int]) -> dict[str, Any]:
    """Turn one person's list of integers into a mapping of columns to values. None is missing."""
    if "parts" not in _PLAN:
        raise ValueError("This plan asks, so it collects no values. Use ask and decide.")
    numbers = _numbers(response, [len(part) for part in _PLAN["parts"]])
    values = {}
    for at, part in enumerate(_PLAN["parts"]):
        values.update(part[numbers[at]])
    return {name: values[name] for name in _PLAN["columns"]}


def ask(
    predict: Callable[[list[dict[str, Any]]], Iterable[Any]],
    record: Mapping[str, Any],
    features: Sequence[str] = (),
) -> str:
    """Write one person's question from their public inputs. One of a single letter is not sent.

    `predict` gets a list of records, one for each cell, and returns the class of each. If the plan
    was audited with a threshold, it returns the probability of the positive class instead. Build
    the model's table there with the types and categories that the audited model got.
    `features` lists the inputs of a retrained model, if they are not those of the design.
    """
    plan = _asking()
    names = features or plan["features"] or [*record, *plan["cells"][0]]
    hidden = {*plan["cells"][0], *plan["private"]}
    if absent := [name for name in names if name not in hidden and name not in record]:
        raise ValueError(f"The record has no {absent[0]!r}. Give every public input of the model.")
    rows = [
        {n: cell[n] if n in cell else record[n] for n in names if n in cell or n not in hidden}
        for cell in plan["cells"]
    ]
    classes = list(map(_class_of, predict(rows)))
    if len(classes) != len(rows):
        raise ValueError(f"predict gave {len(classes)} answers for {len(rows)} records.")
    shares = [0.0] * len(plan["classes"])
    for cell, position in enumerate(classes):
        shares[position] += plan["shares"][cell]
    weighted = [share * plan["class_weights"][at] for at, share in enumerate(shares)]
    total = list(accumulate(weighted))[-1]  # `sum` rounds otherwise in some versions of Python.
    if len(set(classes)) == 1 or (plan["cut"] < 1 and max(weighted) / total >= plan["cut"]):
        return plan["letters"][weighted.index(max(weighted))]
    return "".join(plan["letters"][position] for position in classes)


def decide(question: str, response: Sequence[int]) -> Any:
    """Give the class that a response to a question stands for. Without asking, it is [0]."""
    plan = _asking()
    is_sized = isinstance(question, str) and len(question) in (1, len(plan["cells"]))
    if not (is_sized and set(question) <= set(plan["letters"])):
        raise ValueError("This is not one of the plan's questions. Give it as ask wrote it.")
    answers = sorted(set(question))
    (number,) = _numbers([response] if isinstance(response, Integral) else response, [len(answers)])
    return plan["classes"][plan["letters"].index(answers[number])]


def _asking() -> dict[str, Any]:
    if "parts" in _PLAN:
        raise ValueError("This plan is fixed, so it has no questions. Use decode.")
    return _PLAN


def _class_of(answer: Any) -> int:
    """The position among the plan's classes of one of the model's answers."""
    if _PLAN["threshold"] is None:
        for known in (_PLAN["classes"], list(map(str, _PLAN["classes"]))):
            if answer in known:
                return known.index(answer)
        raise ValueError(f"predict gave {answer!r}, which is none of {_PLAN['classes']}.")
    threshold, positive = _PLAN["threshold"]
    if "float" not in type(answer).__name__ or not 0 <= answer <= 1:
        raise ValueError(
            f"This plan decides at a threshold of {threshold}, so predict must give the "
            f"probability of the class {_PLAN['classes'][positive]!r} for each record, as a float."
        )
    return positive if answer >= type(answer)(threshold) else 1 - positive


def _numbers(response: Any, sizes: list[int]) -> list[int]:
    """Check a response, which comes from a device and so may be anything."""
    is_list = hasattr(response, "__len__") and not isinstance(response, (str, bytes, Mapping, set))
    if not is_list or len(response) != len(sizes):
        raise ValueError(f"Give the response as a list of integers, such as {[0] * len(sizes)}.")
    for at, number in enumerate(response):
        is_integer = not isinstance(number, bool) and isinstance(number, Integral)
        if not (is_integer and 0 <= int(number) < sizes[at]):
            raise ValueError(f"response_{at} must be an integer from 0 to {sizes[at] - 1}.")
    return [int(number) for number in response]


_PLAN = json.loads("null")
