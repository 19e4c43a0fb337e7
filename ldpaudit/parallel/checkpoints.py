"""Finished pieces of one audit, so that a killed audit resumes where it stopped."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ldpaudit.errors import InputError, describe
from ldpaudit.keeping import check_writable, remove_unfinished, write_files
from ldpaudit.parallel import codec

_OURS = re.compile(r"[0-9a-f]{32}\.npz")


class Checkpoints:
    def __init__(self, folder: Path | None, audit: str) -> None:
        """`audit` must change with anything that could change a result. None keeps nothing."""
        self._folder, self._audit = folder, audit
        if folder is not None:
            with self._writing():
                check_writable(folder)

    @property
    def how_to_resume(self) -> str:
        if self._folder is None:
            return "No checkpoints were kept, so the next run starts from the beginning."
        return f"Finished work is kept in {self._folder}: run the same audit again to resume."

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"Cannot write checkpoints. {error} Finished work is kept.") from None

    def _key(self, piece: str) -> str:
        return hashlib.sha256(f"{self._audit}\n{piece}".encode()).hexdigest()[:32]

    def load(self, piece: str, kinds: Iterable[type]) -> Any:
        """None where the piece is not there, or is damaged in any way."""
        if self._folder is None:
            return None
        key = self._key(piece)
        try:
            return codec.decode((self._folder / f"{key}.npz").read_bytes(), key, kinds)
        except FileNotFoundError:
            return None
        except codec.UNREADABLE as error:
            message = f"A checkpoint cannot be read ({describe(error)}), so its work is done again."
            warnings.warn(message, stacklevel=2)
            return None

    def save(self, piece: str, value: Any) -> None:
        if self._folder is not None:
            key = self._key(piece)
            with self._writing():
                # A piece that a power cut damages is done again, so it need not wait for the disk.
                write_files(self._folder, {f"{key}.npz": codec.encode(value, key)}, sync=False)


def clear(folder: Path) -> None:
    """Remove every checkpoint, and the folder if nothing else is in it."""
    with suppress(OSError):
        remove_unfinished(folder)
        for file in folder.iterdir():
            if _OURS.fullmatch(file.name):
                file.unlink()
        folder.rmdir()
