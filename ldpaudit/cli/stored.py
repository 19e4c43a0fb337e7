"""The commands that start from a stored result, such as `gate`, `export` and `monitor`.

They need neither the model nor the data, and import no model library, so they are quick and run
wherever the result is kept.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ldpaudit.audit.result import EXIT_CODES, load
from ldpaudit.cli import output
from ldpaudit.cli.terminal import say, say_files_written
from ldpaudit.clients import export as exporting
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.verification import check_client
from ldpaudit.comparison.comparing import FORMATS, Comparison, remove_earlier, render_markdown
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import later_keys, stored_gate
from ldpaudit.plans.plan import Plan, load_plan
from ldpaudit.report import folder
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.result import Audit
from ldpaudit.text import one_line

_SELECTORS = [key for key, field in Gate.model_fields.items() if field.default is None]
_Flags = Mapping[str, Any]
"""What was typed, by gate key or as `clear`, with None for a flag that was not given."""


def gate(
    stored: Path, flags: _Flags, out: Path | None, formats: str | None, templates: Path | None
) -> int:
    """Judge a stored result under the flags, and return the exit code of the new verdict.

    The new result is written only if `out` is given, and never over the stored one.
    """
    if out is None and (formats is not None or templates is not None):
        raise InputError("gate writes files only with --out. Give it a folder for them.")
    if out and folder.would_replace(out, stored / "result.json" if stored.is_dir() else stored):
        problem = f"Writing to {out} would replace the stored result, which gate never changes."
        raise InputError(f"{problem} Give --out another folder.")
    given = {key: value for key, value in flags.items() if value is not None}
    clear = given.pop("clear", None) or []
    problems, destination = Problems(), output.Output(out, formats, templates) if out else None
    with ExitStack() as stack:
        if destination:
            stack.enter_context(destination.locked())
            stack.enter_context(destination.replacing())
            destination.check(problems)
        with problems.collect():
            earlier = load(stored)
            result = earlier.judged(gate_from(earlier, given, clear)) if given or clear else earlier
        problems.raise_if_any()
        if destination:
            # Joined by a semicolon, since the first command may exit with a verdict's code.
            words = [*_as_words({"clear": clear} | given), *destination.flags()]
            commands = [earlier.provenance.command, output.command_line("gate", stored, *words)]
            written = destination.save(result, command="; ".join(filter(None, commands)))
    output.print_details(result, written if destination else ())
    return output.conclude(result)


def _as_words(given: _Flags) -> Iterator[str]:
    """Write the flags as they would be typed, for the command that the result records."""
    for key, value in given.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            for one in value if isinstance(value, list) else [value]:
                yield from (f"--{name}", one)


def gate_from(audit: Audit, flags: _Flags, clear: Sequence[str]) -> Gate:
    """Build a gate from the stored one, with the keys in `clear` unset and `flags` applied."""
    if later := later_keys(audit):
        remedy = "Upgrade ldpaudit to judge this result again."
        raise InputError(f"The stored gate has {listing(later)}, from a later release. {remedy}")
    keys, problems = stored_gate(audit).model_dump(mode="json"), Problems()
    if audit.gate_version == 1:
        # These limits had no "auto" then, so being off was nobody's choice.
        keys |= {key: "auto" for key, default in Gate() if default == "auto" and keys[key] is False}
    for key in dict.fromkeys(clear):
        if key in (*_SELECTORS, "accept"):
            del keys[key]
        else:
            problems.add(f"--clear: {key!r} is not a selector. {suggestion(key, _SELECTORS)}")
    for key, typed in ((key, typed) for key, typed in flags.items() if typed is not None):
        with problems.collect():
            if key == "epsilon":
                keys[key] = _epsilon(typed, keys.get(key))
            elif key == "accept":
                for code, _, reason in (value.partition("=") for value in typed):
                    keys.setdefault(key, {})[code.strip()] = reason.strip()
            elif key == "groups":
                keys[key] = list(_groups(typed, audit.candidates[0].groupings))
            elif key in _SELECTORS or isinstance(typed, bool):
                keys[key] = typed
            else:
                keys[key] = False if typed.strip().lower() == "false" else _number(typed)
    gate = Gate.salvage(keys, problems)
    problems.raise_if_any()
    assert gate is not None
    return gate


def _number(typed: str) -> float | str:
    """Parse a number. Other text is returned as it is, for `Gate` to accept or refuse."""
    try:
        return float(typed)
    except ValueError:
        return typed


def _epsilon(typed: str, stored: float | dict[str, float] | None) -> object:
    """Parse `2` or `inference=2,training=1`. A stage that is not named keeps its stored ε."""
    if "=" not in typed:
        return _number(typed)
    parts = [part.partition("=") for part in typed.split(",")]
    by_stage = {stage.strip(): _number(value) for stage, _, value in parts}
    if len(by_stage) < len(parts) or not all(sign for _, sign, _ in parts):
        raise InputError(f"epsilon: {typed!r} is not valid. Give 2, or inference=2,training=1.")
    if isinstance(stored, int | float):
        stored = {"inference": stored, "training": stored}
    return {**(stored or {}), **by_stage}


def _groups(typed: Sequence[str], audited: Collection[str]) -> Iterator[str | list[str]]:
    """Parse groupings such as `sex,sex & race`.

    An audited name is taken whole, as a column's name may hold a comma or an ampersand.
    """
    for value in typed:
        for name in [value] if value in audited else map(str.strip, value.split(",")):
            crossing = name not in audited and "&" in name
            yield [column.strip() for column in name.split("&")] if crossing else name


def show(work: Callable[[], Comparison], stem: str, out: Path | None, formats: str | None) -> int:
    """Make a comparison, print it, write any files, and return its exit code.

    If none can be made, an earlier one in `out` is removed, so that it is not mistaken for it.
    """
    problems = Problems()
    if out is None and formats is not None:
        problems.add("This command writes files only with --out. Give it a folder for them.")
    try:
        with problems.collect():
            chosen = folder.chosen_formats(FORMATS if formats is None else formats, FORMATS)
        with problems.collect():
            comparison = work()
        problems.raise_if_any()
    except BaseException:
        if out:
            remove_earlier(out, stem)
        raise
    try:
        written = comparison.save(out, chosen) if out else []
    except InputError as error:
        error.add_note(f"Any comparison that is in {out} is an earlier one.")
        raise
    say(str(comparison))
    say_files_written(written)
    output.append_step_summary(lambda: render_markdown(comparison))
    return comparison.exit_code


def _is_result(path: Path) -> bool:
    """Whether the file is a result, and not a plan."""
    try:
        stored = json.loads(read_file(path, "result or plan")) if path.is_file() else None
    except (ValueError, RecursionError):
        stored = None
    # With no JSON to go by, the name only chooses which reader explains the fault.
    if not isinstance(stored, dict):
        return path.name == "result.json"
    return "verdict" in stored and not stored.keys() & {"parts", "questions"}


def _open_plan(stored: Path) -> tuple[Plan, str]:
    """Load the plan of a result or a plan file, with a sentence on whether it passed an audit."""
    if _is_result(stored):
        plan = exporting.approved_plan(load(stored), str(stored))
        standing = f"It is the one that passed the audit in {stored}."
    elif (stored / "result.json").is_file() and not (stored / "plan.json").exists():
        remedy = f"For the plan that its audit judged, give {stored / 'result.json'}."
        raise InputError(f"{stored} holds no plan.json. {remedy}")
    else:
        plan = load_plan(stored)
        standing = "No audit was checked: to be sure that it passed one, give that result.json."
    about = f"The plan {plan.hash[:16]} has a total ε of {plan.epsilon_total:.6g}."
    return plan, one_line(f"{about} {standing}")


def export(stored: Path, out: Path) -> None:
    """Write a plan's clients and test records to `out`, and say how to verify a client."""
    plan, standing = _open_plan(stored)
    written, kept = exporting.export(plan, out)
    say(standing)
    say_files_written(written)
    if kept:
        say(one_line("The files that they replace are now " + ", ".join(map(str, kept))))
    if plan.questions:
        name = plan.question_name
        say(f"This plan asks. In inputs.csv, the column {name} holds the client's question.")
    first = "To test a client, give it each row of inputs.csv many times with an empty store."
    columns = ", ".join(plan.response_names)
    say(f"{first} Save the rows with its answers in {columns}, and run ldpaudit verify.")


def verify(stored: Path, file: Path, tolerance: float, reading: ReadOptions) -> int:
    """Test a client's answers in `file` against the plan, and return the verdict's exit code."""
    plan, standing = _open_plan(stored)
    samples = read_samples(plan, file, reading)
    check = check_client(plan, samples, tolerance)
    for note in samples.notes:
        say(one_line(f"Note: {note}"), error=True)
    say(f"Verdict: {check.verdict.upper()}")
    for reason in check.reasons:
        say(one_line(f"- {reason}"))
    say(standing)
    return EXIT_CODES[check.verdict]


def report(stored: Path, destination: output.Output) -> None:
    """Render a stored result's files again."""
    with destination.locked():
        say_files_written(destination.save(load(stored)))
