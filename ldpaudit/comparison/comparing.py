"""What a user holds after comparing two results.

A comparison as text, Markdown, a web page and JUnit. Its files can share a report's folder.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import zip_longest
from numbers import Real
from pathlib import Path

import pandas as pd

from ldpaudit.atomic_files import write_files, writing_to
from ldpaudit.audit.result import Result, load
from ldpaudit.comparison.matching import LARGE_FALL, Difference, Differences, match, require_related
from ldpaudit.comparison.metrics import judge_figures, readings
from ldpaudit.comparison.settings import (
    budgets,
    loosened_checks,
    new_findings,
    other_changes,
    protection,
)
from ldpaudit.errors import InputError, Problems, VerdictError
from ldpaudit.report.ci import Case, Outcome, as_markdown, junit_file
from ldpaudit.report.folder import chosen_formats
from ldpaudit.report.html import fill_other
from ldpaudit.schema.result import Audit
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


Source = Result | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Comparison(Differences):
    """Two results, compared. `regressions` and `unsettled` are rows of `to_frame`, and `changes`
    says what else differs.

    >>> from ldpaudit import Gate
    >>> comparison = compare(result, result.judged(Gate(**result.gate | {"min_utility": 0.5})))
    >>> comparison.verdict, comparison.exit_code, comparison.regressions[0].message
    ('fail', 1, 'min_utility was loosened from 0.8 to 0.5.')
    """

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 for a fail, and 3 when inconclusive."""
        return {"pass": 0, "fail": 1, "inconclusive": 3}[self.verdict]

    def to_frame(self) -> pd.DataFrame:
        """One row for each thing compared, with the regressions first."""
        columns = [field.name for field in fields(Difference)]
        return pd.DataFrame(map(asdict, self.rows), columns=columns)

    def save(
        self, folder: str | os.PathLike[str], formats: str | Iterable[str] = FORMATS
    ) -> list[Path]:
        """Write `comparison.md`, `.html` and `.xml` into `folder`, and return their paths."""
        return write(self, Path(folder), formats)

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError` unless the comparison passed."""
        __tracebackhide__ = True
        if self.exit_code:
            raise VerdictError(str(self))

    def __str__(self) -> str:
        return render_text(self)

    def __repr__(self) -> str:
        return f"<Comparison {self.title!r}: {self.verdict}, {len(self.regressions)} regressions>"


def compare(old: Source, new: Source, tolerance: float = 0.01) -> Comparison:
    """Whether `new` is worse than `old`. Each is a result, or the path of a stored one.

    It fails where a figure is surely worse by more than `tolerance`, ε or `collections` has risen,
    a check was dropped or loosened, or a serious finding or its acceptance is new. It is
    inconclusive where a figure is worse by over 0.1, but not surely. Results with nothing in common
    raise `InputError`.

    >>> compare(result, result).verdict
    'pass'
    >>> from ldpaudit import Gate, Inference
    >>> dearer = auditor.run(Inference(mechanisms="laplace", epsilons=9), gate=Gate(**result.gate))
    >>> compare(result, dearer).regressions[0].message
    'The total ε rose from 8 to 9.'
    """
    problems, results = Problems(), []
    for name, source in (("old", old), ("new", new)):
        with problems.collect():
            results.append(_opened(source, name))
    if isinstance(tolerance, bool) or not (
        isinstance(tolerance, Real) and 0 <= float(tolerance) <= 1
    ):
        problems.add(f"tolerance is {tolerance!r}. Give a number from 0 to 1, such as 0.01.")
    problems.raise_if_any()
    return _compared(results[0], results[1], float(tolerance))


def _opened(source: object, name: str) -> Audit:
    if isinstance(source, str | os.PathLike):
        return load(source)
    if not isinstance(source, Audit):
        kind = type(source).__name__
        raise InputError(f"{name} is a {kind}. Give a Result, or the path of a result.json.")
    return source


def _compared(old: Audit, new: Audit, tolerance: float) -> Comparison:
    require_related(old, new)
    matching = match(old, new)
    figures = [reading for pair in matching.pairs for reading in readings(pair, old, new)]
    confidences = old.setup.confidence, new.setup.confidence
    rows = [
        *protection(old, new),
        *(row for pair in matching.pairs for row in budgets(pair)),
        *loosened_checks(old, new, matching),
        *new_findings(old, new),
        *sorted(judge_figures(figures, confidences, tolerance), key=_firmest_first),
    ]
    order = "fail", "inconclusive", "pass"
    rows.sort(key=lambda row: (order.index(row.verdict), not row.is_large_but_unsure))
    said = {row.name for row in rows if row.kind != "figure" and row.grouping is None}
    return Comparison(
        title=new.title,
        tolerance=tolerance,
        candidates=len(matching.pairs),
        rows=rows,
        changes=list(other_changes(old, new, matching, said)),
    )


def _firmest_first(row: Difference) -> float:
    return 0.0 if row.verdict == "pass" else -(row.worse_by_lower or 0.0)
