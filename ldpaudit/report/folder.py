"""Writes a result's files, so that a folder never holds half a report or a mixture of two.

Everything is rendered and written under temporary names before anything is moved into place. An
earlier report first moves to `previous/`, and is deleted once each of its files has a successor.
A file that ldpaudit did not write, or that was edited since, is never deleted: it is kept in
`previous/` under a new name, with a warning.
"""

import os
import re
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ldpaudit.atomic_files import PREVIOUS, keep_in, remove_unfinished, staged, writing_to
from ldpaudit.errors import InputError, MissingDependencyError, suggestion
from ldpaudit.plans.plan import Plan
from ldpaudit.report.summary import render_junit, render_markdown
from ldpaudit.schema.result import Audit

PLAN_FILE = "plan.json"
"""Never set aside or removed with a report, since a config may name it as its `plan`."""
_LOCK = ".ldpaudit.lock"
DEFAULT_FORMATS = ("json", "html", "pdf")


def result_file(audit: Audit) -> bytes:
    """Give the contents of `result.json`."""
    return audit.model_dump_json(indent=1).encode() + b"\n"


def _html(audit: Audit, templates: Path | None) -> bytes:
    from ldpaudit.report.pages import render_html

    return render_html(audit, templates).encode()


def _pdf(audit: Audit, templates: Path | None) -> bytes:
    from ldpaudit.report.pages import render_pdf

    return render_pdf(audit, templates)


# `result.json` is last, since its presence says that the other files are complete.
_FORMATS: dict[str, tuple[str, Callable[[Audit, Path | None], bytes]]] = {
    "html": ("report.html", _html),
    "pdf": ("report.pdf", _pdf),
    "junit": ("junit.xml", lambda audit, _: render_junit(audit)),
    "markdown": ("summary.md", lambda audit, _: render_markdown(audit).encode()),
    "json": ("result.json", lambda audit, _: result_file(audit)),
}
_FILES = [name for name, _ in _FORMATS.values()]
# Other tools write files of these names too, and theirs may stay beside a report.
_OPENINGS = {
    "junit.xml": re.compile(rb'<\?xml[^>]*>\s*<testsuites [^>]*name="ldpaudit"'),
    "summary.md": re.compile(rb"## (PASS|FAIL|INCONCLUSIVE):"),
}


def parse_formats(formats: str | Iterable[str] | None) -> list[str]:
    """Check the names of a report's formats, and add `json`, which is always written."""
    return chosen_formats(DEFAULT_FORMATS if formats is None else formats, _FORMATS, ["json"])


def chosen_formats(
    formats: str | Iterable[str], known: Collection[str], always: Iterable[str] = ()
) -> list[str]:
    """Check a list or a comma-separated string of formats, and put them in the order of `known`."""
    names = formats.split(",") if isinstance(formats, str) else formats
    wanted = {*(name.strip().lower() for name in names), *always} - {""}
    if unknown := sorted(wanted - set(known)) or [""] * (not wanted):
        raise InputError(*(f"Unknown format {n!r}. {suggestion(n, known)}" for n in unknown))
    return [name for name in known if name in wanted]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder and keep other ldpaudit commands from writing to it.

    The system lifts the lock when its process ends, even if it is killed.
    """
    lock = FileLock(folder / _LOCK, timeout=0)
    with writing_to(folder):
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            remedy = "Wait until it ends, or give --out another folder."
            raise InputError(f"Another ldpaudit command is writing to {folder}. {remedy}") from None
    try:
        remove_unfinished(folder)
        yield
    finally:
        # Delete the file while it is still ours. On Windows that fails, and releasing deletes it.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):  # Remove the folders made above, if they stayed empty.
            for path in made:
                path.rmdir()


def check_templates(templates: Path | None) -> None:
    """Refuse a folder of templates that does not exist."""
    if templates is not None and not templates.is_dir():
        raise InputError(f"The templates folder {templates} was not found. Correct the path.")


def would_replace(folder: Path, file: Path) -> bool:
    """Whether writing a report to the folder could move or delete this file."""
    ours = (place / name for place in (folder, folder / PREVIOUS) for name in _FILES)
    return os.path.realpath(file) in map(os.path.realpath, ours)


def _untouched_files(folder: Path) -> set[str]:
    """Name the files that are as ldpaudit left them, which are the only ones that it may delete.

    A report's files all get one modification time. A file with another time is the user's, or is a
    report that was signed or annotated since.
    """
    stored = folder / "result.json"
    if not (stored.is_file() and stored.read_bytes().startswith(b'{\n "format_version":')):
        return set()
    written = stored.stat().st_mtime_ns
    files = (folder / name for name in _FILES)
    return {file.name for file in files if file.is_file() and file.stat().st_mtime_ns == written}


def _keep_users_files(folder: Path, previous: Path, names: Iterable[str]) -> None:
    """Move those of the named files that ldpaudit may not delete to a new name in `previous`."""
    untouched = _untouched_files(folder)
    for name in names:
        if name not in untouched and (file := folder / name).is_file():
            kept = keep_in(previous, file)
            message = f"{file} is not as ldpaudit wrote it, so it is kept as {kept}."
            warnings.warn(message, stacklevel=1)


def _is_report_file(file: Path) -> bool:
    """Whether the file exists, and is not another tool's `junit.xml` or `summary.md`."""
    opening = _OPENINGS.get(file.name)
    return file.is_file() and (opening is None or bool(opening.match(file.read_bytes())))


def set_aside(folder: Path) -> bool:
    """Move an earlier report into `previous/`, and say whether there was one."""
    previous = folder / PREVIOUS
    with writing_to(folder):
        names = [name for name in _FILES if _is_report_file(folder / name)]
        _keep_users_files(folder, previous, names)
        earlier = [name for name in reversed(names) if (folder / name).is_file()]
        if earlier:
            previous.mkdir(exist_ok=True)
            _keep_users_files(previous, previous, _FILES)
            for name in _FILES:
                (previous / name).unlink(missing_ok=True)
        for name in earlier:
            os.replace(folder / name, previous / name)
    return bool(earlier)


def _replaceable_plan(folder: Path, new: bytes | None) -> set[str]:
    """Name `plan.json` if it equals the new plan or was written with the folder's latest report.

    Any other plan may be the one that was approved, so it must be kept.
    """
    file = folder / PLAN_FILE
    results = (place / "result.json" for place in (folder, folder / PREVIOUS))
    latest = next((result.stat().st_mtime_ns for result in results if result.is_file()), None)
    ours = file.is_file() and (file.read_bytes() == new or file.stat().st_mtime_ns == latest)
    return {PLAN_FILE} if ours else set()


def write_report(
    audit: Audit, folder: Path, formats: str | Iterable[str] | None, templates: Path | None = None
) -> list[Path]:
    """Write the chosen formats and any designed plan into the folder, and return the paths.

    If the PDF's libraries are not installed, it is skipped with a warning.
    """
    check_templates(templates)
    contents = {}
    if audit.design:
        contents[PLAN_FILE] = Plan.model_validate(audit.design.plan).to_json().encode()
    for name in parse_formats(formats):
        file_name, render = _FORMATS[name]
        try:
            contents[file_name] = render(audit, templates)
        except MissingDependencyError as error:
            warnings.warn(f"{file_name} was not written. {error}", stacklevel=3)

    with writing_to(folder):
        stored, previous = folder / "result.json", folder / PREVIOUS
        same = stored.is_file() and stored.read_bytes() == contents["result.json"]
        written = stored.stat().st_mtime_ns if same else time.time_ns()
        replaceable = _replaceable_plan(folder, contents.get(PLAN_FILE))
        with staged(folder, contents, modified=written):
            if not same:
                set_aside(folder)
            _keep_users_files(folder, previous, contents.keys() - replaceable)
        # The earlier report is deleted if each of its files has just been written anew.
        if (earlier := _untouched_files(previous)) and earlier <= contents.keys():
            for name in earlier:
                (previous / name).unlink()
            with suppress(OSError):  # The user keeps other files there.
                previous.rmdir()
    return [folder / file_name for file_name in contents]
