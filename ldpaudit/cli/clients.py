"""The commands that start from a plan, or from the result that approved it."""

import json
from pathlib import Path

from ldpaudit.audit.result import load
from ldpaudit.cli.terminal import list_files, say
from ldpaudit.clients import export as exporting
from ldpaudit.clients.approval import approved_plan
from ldpaudit.clients.samples import read_samples, response_names
from ldpaudit.clients.verdict import check_client
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.plans.loading import load_plan
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.text import one_line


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
