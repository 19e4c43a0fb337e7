"""Writes the JSON Schemas, and the manual's tables between their markers, from the code.

Run `make generate`, or `python -m scripts.generate`. With `--check` it only names what is stale.
"""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from ldpaudit.cli import SCHEMAS
from ldpaudit.schema.findings import KINDS, FindingKind
from ldpaudit.schema.options import Options
from ldpaudit.schema.settings import TORCH_KEYS, AuditOptions
from scripts.json_schemas import SECTIONS, schemas

PACKAGE = SCHEMAS.parent
ROOT = PACKAGE.parent
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a Markdown table."""
    cells = ([cell.removesuffix(".").replace("|", r"\|") for cell in row] for row in rows)
    first, *rest = (f"| {' | '.join(row)} |\n" for row in (headings, *cells))
    return "".join([first, "|---" * len(headings), "|\n", *rest])


def spelled(value: Any) -> str:
    """Write a key's default as the manual shows it."""
    if isinstance(value, str):
        return f'`"{value}"`'
    if isinstance(value, tuple | dict):
        return ", ".join(map(spelled, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def key_row(name: str, field: FieldInfo) -> list[str]:
    default = "required" if field.is_required() else spelled(field.default)
    return [f"`{name}`", (field.json_schema_extra or {}).get("x-unset", default), field.description]


def keys_of(kind: type[Options]) -> dict[str, FieldInfo]:
    """Return a class's keys, with those that it declares before those that it inherits."""
    names = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return {name: kind.model_fields[name] for name in names if name in kind.model_fields}


def key_tables() -> dict[str, str]:
    """Write the table of keys for each section of `audit.toml`."""
    keys = {name: keys_of(kind) for name, kind in ({"top": AuditOptions} | SECTIONS).items()}
    keys["torch"] = {name: keys["training"].pop(name) for name in TORCH_KEYS}
    return {
        name: table(["Key", "Default", "Meaning"], map(key_row, fields, fields.values()))
        for name, fields in keys.items()
    }


def can_be_serious(kind: FindingKind) -> bool:
    """Whether the kind's severity is "serious", or is a function that can return that."""
    if isinstance(kind.severity, str):
        return kind.severity == "serious"
    return "serious" in kind.severity.__code__.co_consts


def finding_lists(kinds: Sequence[FindingKind]) -> dict[str, str]:
    """Write one list of the findings that can block a pass, and one of the others."""
    lists = {"serious": "", "other": ""}
    for kind in kinds:
        name = "serious" if can_be_serious(kind) else "other"
        lists[name] += f"- `{kind.code}`: {kind.meaning}.\n"
    return lists


def finding_kinds() -> list[FindingKind]:
    """Import every module that declares a kind of finding, and list the kinds by code."""
    for path in PACKAGE.rglob("*.py"):
        if "FindingKind" in path.read_text("utf-8"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            import_module(".".join(parts).removesuffix(".__init__"))
    return [KINDS[code] for code in sorted(KINDS)]


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    tables = key_tables() | finding_lists(finding_kinds())
    files = {SCHEMAS / name: json.dumps(one, indent=1) + "\n" for name, one in schemas().items()}
    for page in (ROOT / "docs").glob("*.md"):
        files[page] = MARKED.sub(lambda m: m[1] + tables[m[2]] + m[3], page.read_text("utf-8"))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    check = parser.parse_args().check
    stale = {path: text for path, text in generated().items() if path.read_text("utf-8") != text}
    if check and stale:
        sys.exit(f"Stale: {', '.join(path.name for path in stale)}. Run `make generate`.")
    for path, text in stale.items():
        path.write_text(text, "utf-8", newline="\n")
        print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
