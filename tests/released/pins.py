"""What is kept of an audit, and how it is compared with what the code gives now."""

import json
import math
from functools import cache
from pathlib import Path

from typer.testing import CliRunner

from ldpaudit.cli import app
from tests.released.audits import audited

STORED = Path(__file__).parent / "stored"
TOLERANCE = 1e-7

_WORDS = {"formulas", "method_note", "note", "toml"}
_LIMITS = {"lower", "upper", "small_group_gaps"}
_METHODS = {"method", "basis"}
_OPTION = ("mechanism", "epsilon_by_column", "epsilon_total", "verdict", "meets_targets")


def command(*words):
    """Wide, so that no message or flag is broken across lines."""
    env = {"COLUMNS": "200", "GITHUB_STEP_SUMMARY": None}
    return CliRunner().invoke(app, [str(word) for word in words], env=env)


def read(name):
    return json.loads((STORED / name).read_text("utf-8"))


def differences(stored, now, tolerance=0.0, path=""):
    """Every stored leaf that is gone or has changed. A new key is no difference."""
    if isinstance(stored, dict) and isinstance(now, dict):
        found = [f"{path}/{key} is gone" for key in stored if key not in now]
        pairs = [(key, stored[key], now[key]) for key in stored if key in now]
    elif isinstance(stored, list) and isinstance(now, list):
        if len(stored) != len(now):
            return [f"{path} had {len(stored)} items and has {len(now)}"]
        found, pairs = [], zip(range(len(now)), stored, now, strict=True)
    else:
        if type(stored) in (int, float) and type(now) in (int, float):
            same = math.isclose(stored, now, rel_tol=tolerance, abs_tol=tolerance)
        else:
            same = type(stored) is type(now) and stored == now
        return [] if same else [f"{path} was {stored!r} and is {now!r}"]
    return found + [d for k, a, b in pairs for d in differences(a, b, tolerance, f"{path}/{k}")]


def _without(value, keys):
    if isinstance(value, dict):
        return {key: _without(inner, keys) for key, inner in value.items() if key not in keys}
    return [_without(inner, keys) for inner in value] if isinstance(value, list) else value


def _only(value, keys):
    """The branches that end in one of the keys."""
    if isinstance(value, list):
        items = [_only(inner, keys) for inner in value]
        return items if any(items) else {}
    if not isinstance(value, dict):
        return {}
    kept = {key: inner if key in keys else _only(inner, keys) for key, inner in value.items()}
    return {key: inner for key, inner in kept.items() if key in keys or inner}


def _option(option):
    return option and {key: option[key] for key in _OPTION}


def _rows(frame):
    return json.loads(frame.head(12).to_json(orient="records", double_precision=12))


def _by_row(auditor):
    return {
        "utility": _rows(auditor.utility("piecewise", 2, precision=0.1)),
        "regions": _rows(auditor.regions(sampled_rows=12)),
        "region_mass": _rows(auditor.region_mass("laplace", 2, sampled_rows=12)),
    }


@cache
def figures(name):
    """An audit in parts, so that correcting one kind of figure leaves the others pinned."""
    auditor, result = audited(name)
    whole = result.to_dict()
    candidates, advice = whole["inference"] + whole["training"], whole["advice"]
    recommendation = whole["recommendation"]
    return {
        "setup": _without(whole["setup"], {"model"}),
        "points": _without(candidates, _WORDS | _LIMITS | _METHODS),
        "methods": _only(_without(candidates, {"groupings"}), _METHODS),
        "overall_limits": _only(_without(candidates, {"groupings"}), _LIMITS),
        "group_limits": _only([c["groupings"] for c in candidates], _LIMITS),
        "regions": {key: whole[key] for key in ("regions", "surface")},
        "by_row": _by_row(auditor) if whole["inference"] else None,
        "verdicts": {
            "verdict": whole["verdict"],
            "checks": result.to_frame()["verdict"].fillna("").tolist(),
        },
        "recommendation": {
            "option": _option(recommendation),
            "even_split_total": recommendation and recommendation["even_split_total"],
            "closest": _option(advice["closest"]),
            "without_column": {c: _option(o) for c, o in advice["without_column"].items()},
            "training": advice["training"],
        },
        "exposure": whole["exposure"],
    }


def outline(result):
    """What a config asks for, whatever the figures turn out to be.

    The candidates with noise at both ends are left out, as a later default added them.
    """
    whole = result.to_dict()
    names = (
        "mechanism",
        "setting",
        "correction",
        "epsilon",
        "epsilon_total",
        "delta_total",
        "runs",
    )
    checks = {
        (check["name"], check["candidate"], check["grouping"] or "", check["limit"])
        for check in whole["checks"] + whole["unsettled"]
        if whole["gate"][check["name"]] != "auto" and check["serve"] != "private"
    }
    return {
        **{key: whole[key] for key in ("title", "owner", "purpose", "version", "gate")},
        "setup": _without(whole["setup"], {"model"}),
        "candidates": [
            {name: candidate[name] for name in names if name in candidate}
            for candidate in whole["inference"] + whole["training"]
            if candidate.get("serve") != "private"
        ],
        "checks": sorted(map(list, checks)),
    }
