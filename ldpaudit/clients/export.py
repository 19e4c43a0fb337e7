"""Writing a plan's clients and their test inputs."""

import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ldpaudit.clients.inputs import inputs_csv
from ldpaudit.errors import InputError
from ldpaudit.keeping import PREVIOUS, keep_in, staged, writing_to
from ldpaudit.mechanisms.plans.cells import Leaf, Node
from ldpaudit.mechanisms.plans.columns import Column
from ldpaudit.mechanisms.plans.plan import Plan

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
