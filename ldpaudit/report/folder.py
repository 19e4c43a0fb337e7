"""Writing a result's files, so that a folder never holds half a report or a mixed one."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ldpaudit.errors import InputError, MissingDependencyError, suggestion
from ldpaudit.schema import Audit

PREVIOUS = "previous"
DEFAULT_FORMATS = ("json", "html", "pdf")


def _json(audit: Audit) -> bytes:
    return audit.model_dump_json(indent=1).encode() + b"\n"


def _html(audit: Audit) -> bytes:
    from ldpaudit.report.html import render_html

    return render_html(audit).encode()


def _pdf(audit: Audit) -> bytes:
    from ldpaudit.report.pdf import render_pdf

    return render_pdf(audit)


# `result.json` is last, since its presence says that the other files are complete.
_FORMATS: dict[str, tuple[str, Callable[[Audit], bytes]]] = {
    "html": ("report.html", _html),
    "pdf": ("report.pdf", _pdf),
    "json": ("result.json", _json),
}
_FILES = [name for name, _ in _FORMATS.values()]


def parse_formats(formats: str | Iterable[str]) -> list[str]:
    """The formats asked for, with `json`, which is always written."""
    names = formats.split(",") if isinstance(formats, str) else formats
    wanted = {name.strip().lower() for name in names} - {""} | {"json"}
    if unknown := sorted(wanted - set(_FORMATS)):
        raise InputError(*(f"Unknown format {n!r}. {suggestion(n, _FORMATS)}" for n in unknown))
    return [name for name in _FORMATS if name in wanted]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder} ({error.strerror or error}). Choose another, "
            "or free some space."
        ) from None


def check_writable(folder: Path) -> None:
    """Find out before the work starts, and leave nothing behind."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with writing_to(folder), tempfile.TemporaryFile(dir=existing):
        pass


def set_aside(folder: Path) -> bool:
    """Move an earlier report into `previous/`, and say whether there was one."""
    with writing_to(folder):
        earlier = [name for name in reversed(_FILES) if (folder / name).is_file()]
        if earlier:
            (folder / PREVIOUS).mkdir(exist_ok=True)
            for name in _FILES:
                (folder / PREVIOUS / name).unlink(missing_ok=True)
        for name in earlier:
            os.replace(folder / name, folder / PREVIOUS / name)
    return bool(earlier)


def write_report(audit: Audit, folder: Path, formats: str | Iterable[str]) -> list[Path]:
    """Render everything, write it to the side, and only then move it into place."""
    contents = {}
    for name in parse_formats(formats):
        file_name, render = _FORMATS[name]
        try:
            contents[file_name] = render(audit)
        except MissingDependencyError as error:
            warnings.warn(f"{file_name} was not written. {error}", stacklevel=3)

    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            for file_name, content in contents.items():
                with Path(staging, file_name).open("wb") as file:
                    file.write(content)
                    os.fsync(file.fileno())
            stored = folder / "result.json"
            if not (stored.is_file() and stored.read_bytes() == contents["result.json"]):
                set_aside(folder)
            for file_name in contents:
                os.replace(Path(staging, file_name), folder / file_name)
        _drop_superseded(folder / PREVIOUS, set(contents))
    return [folder / file_name for file_name in contents]


def _drop_superseded(previous: Path, written: set[str]) -> None:
    """The earlier report goes once each of its files has a successor."""
    earlier = {name for name in _FILES if (previous / name).is_file()}
    if earlier and earlier <= written:
        for name in earlier:
            (previous / name).unlink()
        with suppress(OSError):  # The user keeps other files there.
            previous.rmdir()
