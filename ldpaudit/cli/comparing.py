"""The command that compares two stored results."""

from pathlib import Path

from ldpaudit.audit.compare import outputs
from ldpaudit.audit.compare.comparison import compare
from ldpaudit.cli.output import append_step_page
from ldpaudit.cli.terminal import list_files, say
from ldpaudit.errors import InputError, Problems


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
