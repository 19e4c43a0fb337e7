"""`compare`, and the `Comparison` that it returns, as text, Markdown, a web page and JUnit.

A comparison's files may share a folder with a report or with the user's own files. Only those that
ldpaudit wrote as a comparison are ever replaced or removed. In JUnit a regression is a `failure`,
an unsure fall of over 0.1 an `error`, and whatever else is not settled is `skipped`.

A comparison does not repeat the new audit's own verdict. It is meant to be made against the result
that was approved, since many small falls could each pass against the latest one.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from itertools import zip_longest
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from ldpaudit.atomic_files import write_files, writing_to
from ldpaudit.audit.result import EXIT_CODES, Result, load
from ldpaudit.comparison import settings
from ldpaudit.comparison.matching import LARGE_FALL, Difference, match, require_related
from ldpaudit.comparison.metrics import judge_readings, readings
from ldpaudit.errors import InputError, Problems, VerdictError
from ldpaudit.report.folder import chosen_formats
from ldpaudit.report.pages import BUILT_IN
from ldpaudit.report.summary import Case, Outcome, as_markdown, junit_file
from ldpaudit.schema.result import Audit, Verdict
from ldpaudit.text import counted, one_line

Source = Result | str | os.PathLike[str]
Formats = str | Iterable[str]

_SUFFIXES = {"markdown": ".md", "html": ".html", "junit": ".xml"}
FORMATS = tuple(_SUFFIXES)
_SIGNATURE = re.compile(
    rb'^## \w+ (PASS|FAIL|INCONCLUSIVE):|name="generator" content="ldpaudit"|name="ldpaudit"'
)
_MOST_LINES = 15
"""Three lists of this many lines, each of at most 1,200 bytes, fit in a GitHub comment."""
_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failure", "inconclusive": "skipped"}


def compare(old: Source, new: Source, tolerance: float = 0.01) -> "Comparison":
    """Find out whether a new audit is worse than an old one.

    The comparison fails if a metric is surely worse by more than `tolerance`, if ε or
    `collections` has risen, if a check was dropped or loosened, or if a serious finding or its
    acceptance is new. It is inconclusive if a metric is worse by over 0.1, but not surely.
    "Surely" is at 95% confidence for all the metrics together.

    Parameters
    ----------
    old, new : Result or path
        Each is a result, or the path of a stored one. Results that have nothing in common raise
        `InputError`.
    tolerance : float, default 0.01
        How much worse a metric may surely be, from 0 to 1.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> compare(result, result).verdict
    'pass'
    >>> from ldpaudit import Gate, Inference
    >>> weaker = auditor.run(Inference(mechanisms="laplace", epsilons=9), gate=Gate(**result.gate))
    >>> compare(result, weaker).regressions[0].message
    'The total ε rose from 8 to 9.'
    """
    problems, results = Problems(), []
    for name, source in (("old", old), ("new", new)):
        with problems.collect():
            results.append(opened(source, name))
    check_tolerance(tolerance, problems)
    problems.raise_if_any()
    return _compared(results[0], results[1], float(tolerance))


def check_tolerance(tolerance: Any, problems: Problems) -> None:
    """Add a problem unless the tolerance is a number from 0 to 1."""
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if not (is_number and 0 <= tolerance <= 1):
        problems.add(f"tolerance is {tolerance!r}. Give a number from 0 to 1, such as 0.05.")


def opened(source: object, name: str) -> Audit:
    """Load a result from its path, unless it is one already."""
    if not isinstance(source, Audit | str | os.PathLike):
        raise InputError(f"{name} is a {type(source).__name__}. Give a Result, or the path of one.")
    return source if isinstance(source, Audit) else load(source)


def _compared(old: Audit, new: Audit, tolerance: float) -> "Comparison":
    """Compare two results. The regressions come first, and among metrics the surest ones."""
    require_related(old, new)
    pairs, dropped, added = match(old, new)
    measured = [reading for pair in pairs for reading in readings(pair, old, new)]
    metrics = judge_readings(measured, (old.setup.confidence, new.setup.confidence), tolerance)
    rows = [
        *settings.protection(old, new, pairs),
        *settings.loosened_limits(old, new),
        *settings.weaker_evidence(old, new),
        *settings.dropped_checks(old, new, dropped),
        *settings.new_findings(old, new),
        *sorted(metrics, key=lambda r: 0 if r.verdict == "pass" else -(r.worse_by_lower or 0)),
    ]
    order = "fail", "inconclusive", "pass"
    rows.sort(key=lambda row: (order.index(row.verdict), not row.blocks_pass))
    said = {row.name for row in rows if row.kind != "figure" and row.grouping is None}
    changes = list(settings.other_changes(old, new, pairs, added, said))
    return Comparison(new.title, tolerance, len(pairs), rows, changes)


@dataclass(frozen=True, repr=False)
class Comparison:
    """How a new audit differs from an old one. `compare` returns it.

    Attributes
    ----------
    title : str
        The new audit's title.
    tolerance : float
        How much worse a metric could surely be.
    candidates : int
        How many pairs of judged candidates were compared.
    rows : list
        Each thing that was compared, with the fields that `to_frame` has as columns.
    changes : list of str
        What else differs, such as the data or a library's version. It does not affect the verdict.

    Examples
    --------
    >>> from ldpaudit import Gate
    >>> comparison = compare(result, result.judged(Gate(**result.gate | {"min_utility": 0.5})))
    >>> comparison.verdict, comparison.exit_code, comparison.regressions[0].message
    ('fail', 1, 'min_utility was loosened from 0.8 to 0.5.')
    """

    noun: ClassVar[str] = "Comparison"
    stem: ClassVar[str] = "comparison"
    purpose: ClassVar[str] = "Comparison with an earlier audit"

    title: str
    tolerance: float
    candidates: int
    rows: list[Difference]
    changes: list[str]

    @property
    def regressions(self) -> list[Difference]:
        """The rows that fail the comparison."""
        return [row for row in self.rows if row.verdict == "fail"]

    @property
    def unsettled(self) -> list[Difference]:
        """The rows that are worse, but not surely, or that the new result has no value for."""
        return [row for row in self.rows if row.verdict == "inconclusive"]

    @property
    def verdict(self) -> Verdict:
        """One of "pass", "fail" and "inconclusive", as `compare` describes them."""
        is_unsure = any(row.blocks_pass for row in self.rows)
        return "fail" if self.regressions else "inconclusive" if is_unsure else "pass"

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 for a fail, and 3 when inconclusive."""
        return EXIT_CODES[self.verdict]

    def to_frame(self) -> pd.DataFrame:
        """Make a table with one row for each thing that was compared, regressions first.

        Returns
        -------
        pandas.DataFrame
            For a metric, `worse_by` is the change for the worse, and `worse_by_lower` and
            `worse_by_upper` are the ends of its interval.

        Examples
        --------
        >>> comparison.to_frame().loc[0, ["verdict", "kind", "name"]].tolist()
        ['fail', 'check', 'min_utility']
        """
        return pd.DataFrame(map(asdict, self.rows), columns=[f.name for f in fields(Difference)])

    def save(self, folder: str | os.PathLike[str], formats: Formats = FORMATS) -> list[Path]:
        """Write the comparison's files, in place of any earlier comparison's.

        Parameters
        ----------
        folder : path
            Where `comparison.md`, `comparison.html` and `comparison.xml` go.
        formats : str or list of str
            Any of "markdown", "html" and "junit". All three by default.

        Returns
        -------
        list of Path
            The files that were written.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     [file.name for file in comparison.save(folder, "markdown")]
        ['comparison.md']
        """
        folder, chosen = Path(folder), chosen_formats(formats, FORMATS)
        contents = {self.stem + _SUFFIXES[name]: _render(self, name) for name in chosen}
        files = [folder / name for name in contents]
        with writing_to(folder):
            others = [file for file in files if file.exists() and not _is_a_comparison(file)]
        if others:
            remove_earlier(folder, self.stem)
            raise InputError(f"ldpaudit did not write {others[0]}. Move it, or use another folder.")
        write_files(folder, contents)
        remove_earlier(folder, self.stem, but=contents)
        return files

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError`, with the reasons, unless the comparison passed.

        Examples
        --------
        >>> compare(result, result).raise_for_verdict()
        """
        __tracebackhide__ = True
        if self.exit_code:
            raise VerdictError(str(self))

    def __str__(self) -> str:
        lines = [f"{self.noun}: {self.verdict.upper()}", *self.summary()]
        for heading, items in _lists(self):
            lines += [f"{heading}:", *(f"- {item}" for item in items)]
        return "\n".join(map(one_line, lines))

    def __repr__(self) -> str:
        return f"<{self.noun} {self.title!r}: {self.verdict}, {len(self.regressions)} regressions>"

    def summary(self) -> list[str]:
        """Give the reason for the verdict, and say how much was compared."""
        figures = counted(sum(row.kind == "figure" for row in self.rows), "figure")
        scope = f"Compared {figures} of {counted(self.candidates, 'judged candidate')}."
        if regressions := len(self.regressions):
            return [f"{counted(regressions, 'regression')} against the old result.", scope]
        if large := sum(row.blocks_pass for row in self.rows):
            fall = f"{counted(large, 'figure')} became worse by over {LARGE_FALL:g}"
            remedy = "add test rows, or approve the new result after a look at them"
            return [f"{fall}, though not surely. This is not a pass: {remedy}.", scope]
        return [
            f"No figure is surely worse by more than {self.tolerance:g}, ε has not risen, no "
            "check was dropped or loosened, and no serious finding is new.",
            f"{scope} A fall of up to {LARGE_FALL:g} within their sampling error would pass too.",
        ]

    def sections(self) -> list[tuple[str, list[str]]]:
        """Give the heading and the lines of each list."""
        return [
            ("Regressions", _interleaved(self.regressions)),
            ("Not settled", _interleaved(self.unsettled)),
            ("What else changed", self.changes),
        ]


def _interleaved(rows: list[Difference]) -> list[str]:
    """Word the rows, so that each metric or group comes once before any comes a second time."""
    by_title: dict[str, list[str]] = {}
    for row in rows:
        line = f"{row.message} ({row.candidate})" if row.candidate else row.message
        by_title.setdefault(row.title, []).append(line)
    return [line for lines in zip_longest(*by_title.values()) for line in lines if line]


def _lists(comparison: Comparison) -> Iterator[tuple[str, list[str]]]:
    """Give the heading and the first lines of each list that has any."""
    for heading, lines in comparison.sections():
        if lines:
            rest = len(lines) - len(shown := lines[:_MOST_LINES])
            yield heading, shown + [f"And {rest:,} more."] * bool(rest)


def render_markdown(comparison: Comparison) -> str:
    """Write the comparison as a comment for a pull request."""
    title = f"## {comparison.noun} {comparison.verdict.upper()}: {as_markdown(comparison.title)}"
    blocks = [title, as_markdown(" ".join(comparison.summary()))]
    for heading, items in _lists(comparison):
        blocks += [f"### {heading}", "\n".join(f"- {as_markdown(item)}" for item in items)]
    return "\n\n".join(blocks) + "\n"


def _render(comparison: Comparison, format_name: str) -> bytes:
    """Return the contents of the comparison's file in one of the `FORMATS`."""
    if format_name == "markdown":
        return render_markdown(comparison).encode()
    if format_name == "html":
        return BUILT_IN.get_template("comparison/page.html").render(comparison=comparison).encode()
    cases = []
    for row in comparison.rows:
        outcome = "error" if row.blocks_pass else _OUTCOMES[row.verdict]
        cases.append(Case(row.candidate or "audit", row.title, outcome, row.kind, row.message))
    return junit_file(f"{comparison.noun}: {comparison.title}", comparison.verdict, cases)


def _is_a_comparison(file: Path) -> bool:
    return file.is_file() and bool(_SIGNATURE.search(file.read_bytes()[:1000]))


def remove_earlier(folder: Path, stem: str, but: Collection[str] = ()) -> None:
    """Remove an earlier comparison, so that its verdict cannot be taken for the next one's."""
    with writing_to(folder):
        for name in (stem + suffix for suffix in _SUFFIXES.values()):
            if name not in but and _is_a_comparison(folder / name):
                (folder / name).unlink()
