"""From the flags of `ldpaudit gate` to a gate, starting at the stored one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.gate.consistency import later_keys, stored_gate
from ldpaudit.gate.limits import Gate
from ldpaudit.schema.findings import KINDS
from ldpaudit.schema.result import Audit

_SELECTORS = [key for key, field in Gate.model_fields.items() if field.default is None]


def gate_from(audit: Audit, flags: Mapping[str, Any], clear: Sequence[str]) -> Gate:
    """`flags` holds what was typed, by gate key, and None for a flag that was not given."""
    if later := later_keys(audit):
        raise InputError(
            f"The stored gate has {listing(later)}, from a later release. Upgrade ldpaudit to "
            "judge this result again."
        )
    keys, problems = stored_gate(audit).model_dump(mode="json"), Problems()
    if audit.gate_version == 1:
        # These limits had no "auto" then, so being off was nobody's choice.
        defaults = Gate()
        automatic = [figure.key for figure in defaults.figures() if defaults.is_advisory(figure)]
        keys |= {key: "auto" for key in automatic if keys[key] is False}
    for key in dict.fromkeys(clear):
        if key in (*_SELECTORS, "accept"):
            del keys[key]
        else:
            problems.add(f"--clear: {key!r} is not a selector. {suggestion(key, _SELECTORS)}")
    for key, typed in flags.items():
        if typed is None:
            continue
        with problems.collect():
            if key == "epsilon":
                keys[key] = _epsilon(typed, keys.get(key))
            elif key == "accept":
                keys[key] = keys.get(key, {}) | dict(_accepted(typed, audit))
            elif key == "groups":
                keys[key] = list(_groups(typed, audit.candidates[0].groupings))
            else:
                keys[key] = typed if key in _SELECTORS or isinstance(typed, bool) else _limit(typed)
    gate = Gate.salvage(keys, problems)
    problems.raise_if_any()
    assert gate is not None
    return gate


def _number(typed: str) -> float | str:
    """Other text is left for `Gate` to take or refuse."""
    try:
        return float(typed)
    except ValueError:
        return typed


def _limit(typed: str) -> float | str | bool:
    return False if typed.strip().lower() == "false" else _number(typed)


def _epsilon(typed: str, stored: float | dict[str, float] | None) -> object:
    """A stage that is not named keeps its stored ε."""
    if "=" not in typed:
        return _number(typed)
    parts = [part.partition("=") for part in typed.split(",")]
    given = {stage.strip(): _number(value) for stage, _, value in parts}
    if len(given) < len(parts) or not all(sign for _, sign, _ in parts):
        raise InputError(f"epsilon: {typed!r} is not valid. Give 2, or inference=2,training=1.")
    if isinstance(stored, int | float):
        stored = {"inference": stored, "training": stored}
    return {**(stored or {}), **given}


def _accepted(typed: Sequence[str], audit: Audit) -> Iterator[tuple[str, str]]:
    """Each code with its reason. The code is one that this result has, or that a gate can raise."""
    codes = dict.fromkeys([*(finding.code for finding in audit.findings), *KINDS])
    for code, _, reason in (value.partition("=") for value in typed):
        if code.strip() not in codes:
            raise InputError(
                f"accept: this result has no finding {code!r}. {suggestion(code, codes)}"
            )
        yield code.strip(), reason.strip()


def _groups(typed: Sequence[str], audited: Collection[str]) -> Iterator[str | list[str]]:
    """An audited name is taken whole, as a column's name may hold a comma or an ampersand."""
    for value in typed:
        for name in [value] if value in audited else map(str.strip, value.split(",")):
            crossing = name not in audited and "&" in name
            yield [column.strip() for column in name.split("&")] if crossing else name
