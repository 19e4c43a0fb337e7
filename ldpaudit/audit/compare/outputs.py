"""A comparison as text, Markdown, a web page and JUnit. Its files can share a report's folder."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from ldpaudit.audit.compare.differences import LARGE_FALL, Difference, Differences
from ldpaudit.errors import InputError
from ldpaudit.keeping import write_files, writing_to
from ldpaudit.report.folder import chosen_formats
from ldpaudit.report.formats.junit import Case, Outcome, junit_file
from ldpaudit.report.formats.markdown_text import as_markdown
from ldpaudit.report.templating import fill_other
from ldpaudit.text import counted, one_line

# Three lists of this many lines, each of at most 1,200 bytes, fit in a GitHub comment.
_MOST_LINES = 15
_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failure", "inconclusive": "skipped"}


def _summary(found: Differences) -> list[str]:
    figures = counted(sum(row.kind == "figure" for row in found.rows), "figure")
    scope = f"Compared {figures} of {counted(found.candidates, 'judged candidate')}."
    if found.regressions:
        return [f"{counted(len(found.regressions), 'regression')} against the old result.", scope]
    if large := sum(row.is_large_but_unsure for row in found.rows):
        return [
            f"{counted(large, 'figure')} became worse by over {LARGE_FALL:g}, though not surely. "
            "This is not a pass: add test rows, or approve the new result after a look at them.",
            scope,
        ]
    return [
        f"No figure is surely worse by more than {found.tolerance:g}, ε has not risen, no "
        "check was dropped or loosened, and no serious finding is new.",
        f"{scope} A fall of up to {LARGE_FALL:g} within their sampling error would pass too.",
    ]


def _varied(rows: Sequence[Difference]) -> list[str]:
    """Each figure or group comes once before any comes again for another candidate."""
    by_title: dict[str, list[str]] = {}
    for row in rows:
        by_title.setdefault(row.title, []).append(row.line)
    return [line for lines in zip_longest(*by_title.values()) for line in lines if line]


def _lists(found: Differences, most: int | None = None) -> Iterator[tuple[str, list[str]]]:
    for heading, lines in (
        ("Regressions", _varied(found.regressions)),
        ("Not settled", _varied(found.unsettled)),
        ("What else changed", found.changes),
    ):
        if lines:
            rest = len(lines) - len(shown := lines[:most])
            yield heading, shown + [f"And {rest:,} more."] * bool(rest)


def render_text(found: Differences) -> str:
    lines = [f"Comparison: {found.verdict.upper()}", *_summary(found)]
    for heading, items in _lists(found, _MOST_LINES):
        lines += [f"{heading}:", *(f"- {item}" for item in items)]
    return "\n".join(map(one_line, lines))


def render_markdown(found: Differences) -> str:
    blocks = [
        f"## Comparison {found.verdict.upper()}: {as_markdown(found.title)}",
        as_markdown(" ".join(_summary(found))),
    ]
    for heading, items in _lists(found, _MOST_LINES):
        blocks += [f"### {heading}", "\n".join(f"- {as_markdown(item)}" for item in items)]
    return "\n\n".join(blocks) + "\n"


def render_html(found: Differences) -> str:
    held: dict[str | None, list[str]] = {}
    for row in found.rows:
        if row.verdict == "pass":
            held.setdefault(row.candidate, []).append(row.message)
    context = {"found": found, "summary": _summary(found), "lists": _lists(found), "held": held}
    return fill_other("comparison/page.html", context)


def render_junit(found: Differences) -> bytes:
    cases = []
    for row in found.rows:
        outcome = "error" if row.is_large_but_unsure else _OUTCOMES[row.verdict]
        cases.append(Case(row.candidate or "audit", row.title, outcome, row.kind, row.message))
    return junit_file(f"Comparison: {found.title}", found.verdict, cases)


_FILES: dict[str, tuple[str, Callable[[Differences], bytes]]] = {
    "markdown": ("comparison.md", lambda found: render_markdown(found).encode()),
    "html": ("comparison.html", lambda found: render_html(found).encode()),
    "junit": ("comparison.xml", render_junit),
}
FORMATS = tuple(_FILES)
_OURS = re.compile(
    rb'^## Comparison (PASS|FAIL|INCONCLUSIVE):|name="generator" content="ldpaudit"|name="ldpaudit"'
)


def parse_formats(formats: str | Iterable[str]) -> list[str]:
    return chosen_formats(formats, FORMATS)


def _is_ours(file: Path) -> bool:
    return file.is_file() and bool(_OURS.search(file.read_bytes()[:1000]))


def clear(folder: Path, but: Collection[str] = ()) -> None:
    """Remove an earlier comparison, so that its verdict cannot be taken for the next one's."""
    with writing_to(folder):
        for name, _ in _FILES.values():
            if name not in but and _is_ours(folder / name):
                (folder / name).unlink()


def write(found: Differences, folder: Path, formats: str | Iterable[str]) -> list[Path]:
    chosen = (_FILES[name] for name in parse_formats(formats))
    contents = {name: render(found) for name, render in chosen}
    files = [folder / name for name in contents]
    with writing_to(folder):
        foreign = [file for file in files if file.exists() and not _is_ours(file)]
    if foreign:
        clear(folder)
        raise InputError(
            f"ldpaudit did not write {foreign[0]}, and will not replace it. Move it, or choose "
            "another folder."
        )
    write_files(folder, contents)
    clear(folder, but=contents)
    return files
