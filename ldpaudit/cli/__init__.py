"""The commands of `ldpaudit`, with their arguments and flags.

So that `--help` answers at once, this module imports no numerical library. Each command imports
the module that does its work only when it runs: `init`, `run`, or `stored` for the commands that
start from a stored result. The functions have an underscore so as not to hide those modules, and
their docstrings are the help that users see.
"""

import atexit
import functools
import gc
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from ldpaudit.cli.terminal import exit_codes, say
from ldpaudit.errors import InputError
from ldpaudit.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

SCHEMAS = Path(__file__).parents[1] / "schemas"
_SELECTION = "What is judged"
_SECTIONS = json.loads((SCHEMAS / "config.schema.json").read_bytes())["properties"]
"""Flags that are keys of the config are declared from its schema, as its classes import numpy."""
_READING_KEYS = {"columns": "LIST", "header_row": "N", "encoding": "NAME", "sheet": "NAME"}
_READING_KEYS |= dict.fromkeys(["separator", "decimal", "thousands"], "X")
"""The keys that say how a table is read, which are flags of the commands that have no config."""

Command = Callable[..., int | None]


def _argument(metavar: str, meaning: str) -> Any:
    return typer.Argument(metavar=metavar, help=meaning)


def _option(metavar: str | None, meaning: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, **settings)


_FORMATS = "Any of html, pdf, junit, markdown (default: html,pdf). result.json is always written."
_PLAN = "The result of an audit that a plan passed. With a plan.json, no audit is checked."
Formats = Annotated[str | None, _option("LIST", _FORMATS, "--format")]
Templates = Annotated[Path | None, _option("DIR", "Templates that replace those of the same name.")]
Stored = Annotated[Path, _argument("result.json", "A stored result.")]
StoredPlan = Annotated[Path, _argument("result.json", _PLAN)]
OutBeside = Annotated[Path | None, _option("DIR", "Where to write. By default, beside it.")]
OutIfAsked = Annotated[Path | None, _option("DIR", "Where to write. By default, nowhere.")]
Pages = Annotated[str | None, _option("LIST", "Some of markdown, html and junit.", "--format")]
TrustModel = Annotated[bool, _option(None, "Load a model file that can run code.", "--trust-model")]
Jobs = Annotated[int | None, _option("N", "Worker processes, by default up to all cores.", min=1)]


def _flag(key: str, kind: Any, metavar: str | None, meaning: str, panel: str) -> Parameter:
    """Declare a flag that is None unless it is given, listed under `panel` in the help."""
    option = _option(metavar, meaning, rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind | None, option]
    return Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _gate_flags() -> Iterator[Parameter]:
    """Declare a flag for each key of `[gate]`, and one to unset a key."""
    yield _flag("clear", list[str], "KEY", "Unset a key of this panel.", _SELECTION)
    for key, schema in _SECTIONS["gate"]["properties"].items():
        example = f" For example: {schema['x-typed']}." if "x-typed" in schema else ""
        choices = schema.get("anyOf", [schema])
        words = [w for c in choices for w in c.get("enum", [c["const"]] if "const" in c else [])]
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
            panel = _SELECTION
        yield _flag(key, kind, metavar, schema["description"] + example, panel)


def _reading_flags() -> Iterator[Parameter]:
    for key, metavar in _READING_KEYS.items():
        meaning = _SECTIONS["data"]["properties"][key]["description"]
        yield _flag(key, int if metavar == "N" else str, metavar, meaning, "How the data is read")


def _command(*flags: Parameter) -> Callable[[Command], None]:
    """Register a function as a command, with `flags` in the place of its `**flags`.

    What it returns is the exit code. An exception becomes a message and the code of its kind.
    """

    def register(function: Command) -> None:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            with exit_codes():
                code = function(**arguments)
            raise typer.Exit(code or 0)

        named = [p for p in signature(function).parameters.values() if p.name != "flags"]
        command.__signature__ = Signature([*named, *flags])  # type: ignore[attr-defined]
        app.command(function.__name__.removeprefix("_"))(command)

    return register


def _names(listed: str | None) -> list[str] | None:
    return [name.strip() for name in listed.split(",")] if listed else None


@contextmanager
def _read_options(columns: str | None, sheet: str | None, **flags: Any) -> Iterator[Any]:
    """Give the `ReadOptions` that the flags ask for.

    There is no config, so an error in the block is reworded to name the flag instead of the key.
    """
    from ldpaudit.schema.data_settings import ReadOptions

    flags["columns"] = _names(columns)
    flags["sheet"] = int(sheet) if sheet and re.fullmatch("[1-9][0-9]*", sheet) else sheet
    try:
        yield ReadOptions(**flags)
    except InputError as error:
        problems = error.problems
        for key in [*_READING_KEYS, "features", "label", "train"]:
            flag = "--" + key.replace("_", "-")
            problems = tuple(re.sub(rf"`{key}`|^{key}(?=: )", flag, text) for text in problems)
        raise InputError(*problems) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"ldpaudit {__version__}")
        raise typer.Exit


Version = Annotated[bool, _option(None, "Show the version.", "--version", callback=_print_version)]


@app.callback()
def _root(version: Version = False) -> None:
    """Audit a classifier under local differential privacy."""


@_command()
def _demo(
    out: Annotated[Path, _option("DIR", "Where to write.")] = Path("reports/demo"),
    formats: Formats = None,
    templates: Templates = None,
    jobs: Jobs = None,
) -> None:
    """Audit a LightGBM model on UCI Adult, and design its plan. Exits 0 whatever the verdict."""
    from ldpaudit.cli import output, run

    run.demo(output.Output(out, formats, templates), jobs)


@_command(*_reading_flags())
def _init(
    model: Annotated[Path, _argument("MODEL", "The model file.")],
    data: Annotated[Path, _argument("DATA", "The test data.")],
    label: Annotated[str, _option("NAME", "The column of true labels.")],
    train: Annotated[Path | None, _option("FILE", "The training data.")] = None,
    features: Annotated[str | None, _option("LIST", "The model's unnamed inputs in order.")] = None,
    out: Annotated[Path, _option("FILE", "The config to write.")] = Path("audit.toml"),
    trust_model: TrustModel = False,
    **flags: Any,
) -> None:
    """Look at a model and its data, and write an audit.toml to review and run."""
    from ldpaudit.cli import init
    from ldpaudit.models.files import ModelFile

    file = ModelFile(model, trust_model)
    paths = {"test": data} | ({"train": train} if train else {})
    with _read_options(**flags) as reading:
        init.write_config(file, paths, label, _names(features), reading, out)


@_command()
def _run(
    config: Annotated[Path, _argument("audit.toml", "The audit's settings.")],
    out: Annotated[Path | None, _option("DIR", "By default, reports/ beside the config.")] = None,
    formats: Formats = None,
    templates: Templates = None,
    trust_model: TrustModel = False,
    jobs: Jobs = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "A Dask scheduler to work on.")] = None,
) -> int:
    """Run an audit. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 internal error."""
    from ldpaudit.cli import output, run

    destination = output.Output(out or config.parent / "reports", formats, templates)
    return run.run(config, destination, trust_model, jobs=jobs, scheduler=scheduler)


@_command(*_gate_flags())
def _gate(
    result: Stored,
    out: OutIfAsked = None,
    formats: Formats = None,
    templates: Templates = None,
    **flags: Any,
) -> int:
    """Judge a stored result under other limits, starting from its own. Exits as run does."""
    from ldpaudit.cli import stored

    return stored.gate(result, flags, out, formats, templates)


@_command()
def _report(
    result: Stored, out: OutBeside = None, formats: Formats = None, templates: Templates = None
) -> None:
    """Render the reports of a stored result again. Exits 0 whatever the verdict."""
    from ldpaudit.cli import output, stored

    out = out or (result if result.is_dir() else result.parent)
    stored.report(result, output.Output(out, formats, templates))


@_command()
def _compare(
    old: Annotated[Path, _argument("old.json", "The approved result.")],
    new: Annotated[Path, _argument("new.json", "The result after the change.")],
    tolerance: Annotated[float, _option("X", "How much worse a metric may surely get.")] = 0.01,
    out: OutIfAsked = None,
    formats: Pages = None,
) -> int:
    """Find regressions between two results. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive."""
    from ldpaudit.cli import stored
    from ldpaudit.comparison.comparing import Comparison, compare

    return stored.show(lambda: compare(old, new, tolerance), Comparison.stem, out, formats)


@_command(*_reading_flags())
def _monitor(
    result: Annotated[Path, _argument("result.json", "The audit of the deployed plan.")],
    collected: Annotated[Path, _argument("collected.csv", "The responses, or a Parquet folder.")],
    tolerance: Annotated[float, _option("X", "The share of people who may have changed.")] = 0.05,
    out: OutIfAsked = None,
    formats: Pages = None,
    **flags: Any,
) -> int:
    """Find drift in collected responses. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive."""
    from ldpaudit.cli import stored
    from ldpaudit.comparison.monitoring import Monitoring, monitor

    with _read_options(**flags) as reading:
        work = functools.partial(monitor, result, collected, tolerance, **dict(reading))
        return stored.show(work, Monitoring.stem, out, formats)


@_command()
def _export(plan: StoredPlan, out: OutBeside = None) -> None:
    """Write an approved plan's clients, test records for them, and the server's code."""
    from ldpaudit.cli import stored

    stored.export(plan, out or (plan if plan.is_dir() else plan.parent))


@_command(*_reading_flags())
def _verify(
    plan: StoredPlan,
    samples: Annotated[Path, _argument("samples.csv", "Records, with answers in response_N.")],
    tolerance: Annotated[float, _option("X", "How far ε's limit may exceed the plan's.")] = 0.25,
    **flags: Any,
) -> int:
    """Test whether a client runs a plan. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive."""
    from ldpaudit.cli import stored

    with _read_options(**flags) as reading:
        return stored.verify(plan, samples, tolerance, reading)


def main() -> None:
    """Run the command line."""
    # The libraries make half a million lasting objects, which the collector would walk again and
    # again, and several more times at exit.
    gc.set_threshold(20_000, 100)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A console that cannot show ε must not stop an audit.
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="ldpaudit")
