"""The one way in which ldpaudit writes files: to the side first, and then renamed into place.

A write that fails, as on a full disk, therefore leaves every earlier file whole.
"""

import errno
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ldpaudit.errors import InputError

PREVIOUS = "previous"
_STAGING = ".writing-"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Report a failure of the file system as an `InputError`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space and try again, or choose" if is_full else "Choose"
        fault = f"Cannot write to the folder {folder} ({error.strerror or error})"
        raise InputError(f"{fault}. {remedy} another folder.") from None


def check_writable(folder: Path) -> None:
    """Raise `InputError` if `folder` could not be written, so that a user hears it early."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with writing_to(folder), tempfile.TemporaryFile(dir=existing):
        pass


@contextmanager
def staged(
    folder: Path, contents: Mapping[str, bytes], *, modified: int | None = None, sync: bool = True
) -> Iterator[None]:
    """Write the files to the side, run the block, and then rename them into `folder`, in order.

    Either all of them arrive, or the earlier files of those names are put back. A new file takes
    the permissions of the one that it replaces, and the time `modified` (in ns) if that is given.
    A symbolic link is replaced, not followed. Without `sync`, a power cut may damage the files.
    """
    # Not by `mkdtemp`: on Windows, files keep its owner-only rights when they are moved out.
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    backups, renamed = staging / PREVIOUS, []
    with writing_to(folder):
        try:
            backups.mkdir(parents=True)
            for name, content in contents.items():
                _write_beside(folder / name, staging / name, content, sync)
                if modified is not None:
                    os.utime(staging / name, ns=(modified, modified))
                if os.path.lexists(folder / name):
                    shutil.copy2(folder / name, backups / name, follow_symlinks=False)
            yield
            for name in contents:
                os.replace(staging / name, folder / name)
                renamed.append(name)
        except BaseException:
            for name in contents:
                with suppress(OSError):  # The first failure is the one to report.
                    if os.path.lexists(backups / name):
                        if name in renamed or not os.path.lexists(folder / name):
                            os.replace(backups / name, folder / name)
                    elif name in renamed:
                        (folder / name).unlink()
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _write_beside(target: Path, new: Path, content: bytes, sync: bool) -> None:
    """Write `content` to the path `new`, with the permissions of `target` if that exists."""
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is not an ordinary file. Move it, or choose another path.")
    with new.open("xb") as file:
        if target.exists():
            with suppress(PermissionError):  # Some file systems, such as FAT, have no permissions.
                shutil.copymode(target, new)
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def write_files(folder: Path, contents: Mapping[str, bytes], *, sync: bool = True) -> None:
    """Write files that belong together: all of them, or none."""
    with staged(folder, contents, sync=sync):
        pass


def write_file(file: Path, content: bytes) -> None:
    """Write to a path that the user named. As with `open`, a symbolic link is followed and a
    read-only file is refused."""
    if file.is_symlink():
        file = Path(os.path.realpath(file))
    if file.exists() and not os.access(file, os.W_OK):
        raise InputError(f"{file} is read-only. Make it writable, or choose another path.")
    write_files(file.parent, {file.name: content})


def remove_unfinished(folder: Path) -> None:
    """Remove the staging folders that a killed command left in `folder`."""
    for staging in folder.glob(_STAGING + "?" * 32):
        shutil.rmtree(staging, ignore_errors=True)


def keep_in(folder: Path, file: Path) -> Path:
    """Move a file that a user may have edited into `folder`, under a name that nothing replaces."""
    folder.mkdir(exist_ok=True)
    names = (folder / f"{file.stem}-kept-{n}{file.suffix}" for n in itertools.count(1))
    return file.rename(next(name for name in names if not os.path.lexists(name)))
