"""Brings a stored `result.json` up to date, once, as it is loaded.

It only adds keys, so the result opens whole and keeps its own verdict.
"""

from typing import Any

from ldpaudit.metrics.registry import LIMITED


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `result.json`, with the keys that its release did not write.

    A limit that the stored gate lacks was not in force, whatever its default is today.
    """
    if not isinstance(gate := stored.get("gate"), dict):
        return stored  # Validation names the damage.
    absent: dict[str, Any] = {figure.key: False for figure in LIMITED} | {"accept": {}}
    gate = gate | {key: value for key, value in absent.items() if key not in gate}
    return {"gate_version": 1} | stored | {"gate": gate}
