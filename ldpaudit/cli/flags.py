"""The flags that say how a table is read, for the commands that have no config.

A flag for each key of `[gate]`, from the shipped schema, since `Gate` is slow to import.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ldpaudit.errors import InputError
from ldpaudit.schema.data_settings import ReadOptions

SCHEMAS = Path(__file__).parents[1] / "schemas"
SELECTION = "What is judged"


def _flag(key: str, schema: dict[str, Any]) -> inspect.Parameter:
    example = f" For example: {schema['x-typed']}." if "x-typed" in schema else ""
    meaning = schema["description"] + example
    choices = schema.get("anyOf", [schema])
    words = [word for c in choices for word in c.get("enum", [c["const"]] if "const" in c else [])]
    types = [choice.get("type") for choice in choices]
    kind: Any = list[str] if "array" in types else str
    if schema.get("type") == "boolean":
        kind, metavar, panel = bool, None, "Switches"
    elif schema.get("type") == "object":
        kind, metavar, panel = list[str], "CODE=REASON", "Limits"
    elif "default" in schema:
        metavar, panel = "|".join(["X", *(str(word).lower() for word in words)]), "Limits"
    else:
        metavar = "LIST" if "array" in types else "X" if "number" in types else "NAME"
        panel = SELECTION
    option = typer.Option(metavar=metavar, help=meaning, rich_help_panel=panel, show_default=False)
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def with_gate_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Puts them in the place of the command's `**flags`."""
    config = json.loads((SCHEMAS / "config.schema.json").read_bytes())
    flags = [_flag(*entry) for entry in config["properties"]["gate"]["properties"].items()]
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command


_FLAGS = "|".join([*ReadOptions.model_fields, "features", "label", "train"])


def _with_flags(message: str) -> str:
    return re.sub(
        rf"`({_FLAGS})`|^({_FLAGS})(?=: )",
        lambda found: "--" + (found[1] or found[2]).replace("_", "-"),
        message,
    )


@contextmanager
def naming_flags() -> Iterator[None]:
    """There is no config, so a remedy names the flag in place of the key."""
    try:
        yield
    except InputError as error:
        raise InputError(*map(_with_flags, error.problems)) from None


def listed_names(listed: str | None) -> list[str] | None:
    return [name.strip() for name in listed.split(",")] if listed else None


def read_options(columns: str | None, sheet: str | None, **flags: Any) -> ReadOptions:
    flags["columns"] = listed_names(columns)
    flags["sheet"] = int(sheet) if sheet and re.fullmatch("[1-9][0-9]*", sheet) else sheet
    return ReadOptions(**flags)
