"""The command line. This module stays light, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ldpaudit.cli.flags import SELECTION, with_gate_flags
from ldpaudit.cli.terminal import exit_codes, say
from ldpaudit.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_FORMATS = typer.Option(
    "--format",
    metavar="LIST",
    help="Any of json, html, pdf, junit, markdown, with commas. result.json is always written.",
)
Formats = Annotated[str, _FORMATS]
Templates = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Report templates that replace those of the same name."),
]
Stored = Annotated[Path, typer.Argument(metavar="result.json", help="A stored result.")]
StoredPlan = Annotated[
    Path,
    typer.Argument(
        metavar="result.json",
        help="The result of an audit that a plan passed. With a plan.json, no audit is checked.",
    ),
]
TrustModel = Annotated[
    bool, typer.Option("--trust-model", help="Load a model file that can run code.")
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Worker processes. By default, long work gets all cores.",
    ),
]


def _reading(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="How the data is read")


Columns = Annotated[str | None, _reading("LIST", "The columns' names, for a file with no header.")]
HeaderRow = Annotated[int | None, _reading("N", "The header's line, from 1.")]
Separator = Annotated[str | None, _reading("X", "The character between cells, or tab.")]
Decimal = Annotated[str | None, _reading("X", "The decimal mark.")]
Thousands = Annotated[str | None, _reading("X", "The mark between thousands.")]
Encoding = Annotated[str | None, _reading("NAME", "A text encoding, such as cp1250.")]
Sheet = Annotated[str | None, _reading("NAME", "A sheet's name, or its number.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"ldpaudit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Audit a classifier under local differential privacy."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(
        "reports/demo"
    ),
    formats: Formats = "json,html,pdf",
    templates: Templates = None,
    jobs: Jobs = None,
) -> None:
    """Audit a LightGBM model on UCI Adult, and design its plan. Exits 0 whatever the verdict."""
    with exit_codes():
        from ldpaudit.cli.output import Output
        from ldpaudit.cli.run import demo as run_demo

        run_demo(Output(out, formats, templates), jobs)


@app.command()
def init(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The model file.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The test data.")],
    label: Annotated[str, typer.Option(metavar="NAME", help="The column of true labels.")],
    train: Annotated[Path | None, typer.Option(metavar="FILE", help="The training data.")] = None,
    features: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The model's inputs in order, if it does not name them."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path(
        "audit.toml"
    ),
    trust_model: TrustModel = False,
    columns: Columns = None,
    header_row: HeaderRow = None,
    separator: Separator = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Look at a model and its data, and write an audit.toml to review and run."""
    with exit_codes():
        from ldpaudit.cli.flags import naming_flags, read_options
        from ldpaudit.cli.init import write_config

        with naming_flags():
            marks = {"separator": separator, "decimal": decimal, "thousands": thousands}
            reading = read_options(
                columns, sheet, header_row=header_row, encoding=encoding, **marks
            )
            write_config(model, data, train, label, features, reading, out, trust_model)


@app.command()
def run(
    config: Annotated[Path, typer.Argument(metavar="audit.toml", help="The audit's settings.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. By default, reports/ beside the config."),
    ] = None,
    formats: Formats = "json,html,pdf",
    templates: Templates = None,
    trust_model: TrustModel = False,
    jobs: Jobs = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler.")
    ] = None,
) -> None:
    """Run an audit. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 internal error."""
    with exit_codes():
        from ldpaudit.cli import run as commands
        from ldpaudit.cli.output import Output

        output = Output(out or config.parent / "reports", formats, templates)
        code = commands.run(config, output, trust_model, commands.Workers(jobs, scheduler))
    raise typer.Exit(code)


@app.command()
@with_gate_flags
def gate(
    result: Stored,
    clear: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Unset a key of this panel.", rich_help_panel=SELECTION),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write the new result here. By default, nothing is written."
        ),
    ] = None,
    formats: Annotated[str | None, _FORMATS] = None,
    templates: Templates = None,
    **flags: Any,
) -> None:
    """Judge a stored result under other limits, starting from its own. Exits as run does."""
    with exit_codes():
        from ldpaudit.cli import stored

        code = stored.gate(result, flags, clear or [], out, formats, templates)
    raise typer.Exit(code)


@app.command()
def report(
    result: Stored,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. By default, beside it.")
    ] = None,
    formats: Formats = "json,html,pdf",
    templates: Templates = None,
) -> None:
    """Render the reports of a stored result again. Exits 0 whatever the verdict."""
    with exit_codes():
        from ldpaudit.cli import stored
        from ldpaudit.cli.output import Output

        out = out or (result if result.is_dir() else result.parent)
        stored.report(result, Output(out, formats, templates))


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(metavar="old.json", help="The result to keep up with.")],
    new: Annotated[Path, typer.Argument(metavar="new.json", help="The result of the change.")],
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="How much worse a figure may surely be.")
    ] = 0.01,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. By default, nothing is written."),
    ] = None,
    formats: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="LIST", help="Any of markdown, html, junit. By default, all."
        ),
    ] = None,
) -> None:
    """Look for regressions between two stored results. Exits 0 pass, 1 fail, 2 bad input."""
    with exit_codes():
        from ldpaudit.cli import stored as comparing

        code = comparing.run(old, new, tolerance, out, formats)
    raise typer.Exit(code)


@app.command()
def export(
    plan: StoredPlan,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. By default, beside it.")
    ] = None,
) -> None:
    """Write an approved plan's clients, plan.py and plan.mjs, and test records, inputs.csv."""
    with exit_codes():
        from ldpaudit.cli import stored as clients

        clients.export(plan, out or (plan if plan.is_dir() else plan.parent))


@app.command()
def verify(
    plan: StoredPlan,
    samples: Annotated[
        Path,
        typer.Argument(
            metavar="samples.csv",
            help="Records and their answers, in response_0 and so on.",
        ),
    ],
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="How far ε's upper limit may exceed the plan's ε.")
    ] = 0.25,
    columns: Columns = None,
    header_row: HeaderRow = None,
    separator: Separator = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Test whether a client runs a plan. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive."""
    with exit_codes():
        from ldpaudit.cli import stored as clients
        from ldpaudit.cli.flags import naming_flags, read_options

        with naming_flags():
            marks = {"separator": separator, "decimal": decimal, "thousands": thousands}
            reading = read_options(
                columns, sheet, header_row=header_row, encoding=encoding, **marks
            )
            code = clients.verify(plan, samples, tolerance, reading)
    raise typer.Exit(code)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A console that cannot show ε must not stop an audit.
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="ldpaudit")
