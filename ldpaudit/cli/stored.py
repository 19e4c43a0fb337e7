"""The commands that start from a stored result. They load no model and none of its libraries.

From the flags of `ldpaudit gate` to a gate, starting at the stored one.

The command that compares two stored results.

The commands that start from a plan, or from the result that approved it.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ldpaudit.audit.result import load
from ldpaudit.cli.output import (
    Output,
    append_step_page,
    append_step_summary,
    command_line,
    print_summary,
    with_command,
)
from ldpaudit.cli.terminal import list_files, say
from ldpaudit.clients import export as exporting
from ldpaudit.clients.deviations import read_samples, response_names
from ldpaudit.clients.export import approved_plan
from ldpaudit.clients.verification import check_client
from ldpaudit.comparison import comparing as outputs
from ldpaudit.comparison.comparing import compare
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import later_keys, stored_gate
from ldpaudit.plans.plan import Plan, load_plan
from ldpaudit.report import folder
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.findings import KINDS
from ldpaudit.schema.result import Audit
from ldpaudit.text import one_line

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


def run(old: Path, new: Path, tolerance: float, out: Path | None, formats: str | None) -> int:
    problems = Problems()
    if out is None and formats is not None:
        problems.add("compare writes files only with --out. Give it a folder for them.")
    try:
        with problems.collect():
            chosen = outputs.parse_formats(outputs.FORMATS if formats is None else formats)
        with problems.collect():
            comparison = compare(old, new, tolerance)
        problems.raise_if_any()
    except BaseException:
        if out:
            outputs.clear(out)
        raise
    try:
        written = comparison.save(out, chosen) if out else []
    except InputError as error:
        error.add_note(f"Any comparison that is in {out} is an earlier one.")
        raise
    say(str(comparison))
    if written:
        list_files(written)
    append_step_page(lambda: outputs.render_markdown(comparison))
    return comparison.exit_code


def _is_result(path: Path) -> bool:
    try:
        stored = json.loads(read_file(path, "result or plan")) if path.is_file() else None
    except (ValueError, RecursionError):
        stored = None
    # With no JSON to go by, the name only chooses which reader explains the fault.
    if not isinstance(stored, dict):
        return path.name == "result.json"
    return "verdict" in stored and "parts" not in stored


def _open(stored: Path) -> tuple[Plan, str]:
    """The plan, and a sentence on whether an audit stands behind it."""
    if _is_result(stored):
        plan = approved_plan(load(stored), str(stored))
        standing = f"It is the one that passed the audit in {stored}."
    elif (stored / "result.json").is_file() and not (stored / "plan.json").exists():
        raise InputError(
            f"{stored} holds no plan.json. For the plan that its audit judged, give "
            f"{stored / 'result.json'}."
        )
    else:
        plan = load_plan(stored)
        standing = "No audit was checked: to be sure that it passed one, give that result.json."
    return plan, one_line(
        f"The plan {plan.hash[:16]} has a total ε of {plan.epsilon_total:.6g}. {standing}"
    )


def export(stored: Path, out: Path) -> None:
    plan, standing = _open(stored)
    written, kept = exporting.export(plan, out)
    say(standing)
    list_files(written)
    if kept:
        say(one_line("The files that they replace are now " + ", ".join(map(str, kept))))
    say(
        "To test a client, give it each row of inputs.csv many times, each time with an empty "
        f"store. Save the rows with its answers in {', '.join(response_names(plan))}, and run "
        "ldpaudit verify."
    )


def verify(stored: Path, file: Path, tolerance: float, reading: ReadOptions) -> int:
    plan, standing = _open(stored)
    samples = read_samples(plan, file, reading)
    check = check_client(plan, samples, tolerance)
    for note in samples.notes:
        say(one_line(f"Note: {note}"), error=True)
    say(f"Verdict: {check.verdict.upper()}")
    for reason in check.reasons:
        say(one_line(f"- {reason}"))
    say(standing)
    return check.exit_code


def report(stored: Path, output: Output) -> None:
    with output.locked():
        list_files(output.save(load(stored)))


def gate(
    stored: Path,
    flags: Mapping[str, Any],
    clear: Sequence[str],
    out: Path | None,
    formats: str | None,
    templates: Path | None,
) -> int:
    output = _output(stored, out, formats, templates)
    with ExitStack() as stack:
        if output:
            stack.enter_context(output.locked())
            stack.enter_context(output.replacing())
        problems = Problems()
        if output:
            output.check(problems)
        with problems.collect():
            earlier = load(stored)
            changed = clear or any(value is not None for value in flags.values())
            result = earlier.judged(gate_from(earlier, flags, clear)) if changed else earlier
        problems.raise_if_any()
        if output:
            # Parted by a semicolon, since the first command may exit with a verdict's code.
            own = command_line("gate", stored, *_typed(flags, clear), *output.flags())
            command = "; ".join(filter(None, [earlier.provenance.command, own]))
            written = output.save(with_command(result, command))
    print_summary(result)
    if output:
        list_files(written)
    append_step_summary(result)
    return result.exit_code


def _output(
    stored: Path, out: Path | None, formats: str | None, templates: Path | None
) -> Output | None:
    if out is None:
        if formats is not None or templates is not None:
            raise InputError("gate writes files only with --out. Give it a folder for them.")
        return None
    if folder.would_replace(out, stored / "result.json" if stored.is_dir() else stored):
        raise InputError(
            f"Writing to {out} would replace the stored result, which gate never changes. Give "
            "--out another folder."
        )
    return Output(out, ",".join(folder.DEFAULT_FORMATS) if formats is None else formats, templates)


def _typed(flags: Mapping[str, Any], clear: Sequence[str]) -> Iterator[str]:
    for key, value in {"clear": list(clear), **flags}.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif value is not None:
            for one in value if isinstance(value, list) else [value]:
                yield from (f"--{name}", one)
