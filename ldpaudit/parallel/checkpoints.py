"""Doing an audit's work piece by piece, so that a killed audit resumes where it stopped.

`Work.perform` saves the result of each piece as a checkpoint, and loads it in place of doing the
piece again. A checkpoint is an `.npz` file of JSON and arrays. It is never a pickle, so loading one
runs no code, and the zip format's checksums show damage. Its name is a hash of the piece's name and
of everything that could change the result, which includes the user's code (`code_hash`). Nothing is
kept where a result rests on code that has no hash. An installed package of the user's is not
hashed. Checkpoints include predictions by row, so they are as sensitive as the data.
"""

import hashlib
import io
import json
import pickle
import re
import site
import sys
import sysconfig
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import joblib
import numpy as np
from pydantic import BaseModel

from ldpaudit.atomic_files import check_writable, remove_unfinished, write_files
from ldpaudit.errors import InputError, describe
from ldpaudit.numerics import Array
from ldpaudit.parallel.pool import UNPICKLABLE, Pool, ProcessState, WorkerCheck
from ldpaudit.progress import Progress, silent

Function = Callable[[Any, Any], Any]
"""Computes a task's result from the shared object and the task."""

_SECONDS_PER_BATCH = 0.5
"""Quick pieces go to a worker together, in batches that take about this long."""
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.npz")
_DAMAGE = (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError, ValueError)
"""What `_decode` raises for a damaged file, or for one that belongs to other work."""
_TRAINING_LIBRARIES = ("lightgbm", "xgboost", "xgboost-cpu", "torch")


class Checkpoints:
    """The finished pieces of one audit, as files in `folder`. With no folder, nothing is kept.

    `audit` identifies the audit. It must change with anything that could change a result.
    """

    def __init__(self, folder: Path | None, audit: str) -> None:
        self._folder, self._audit = folder, audit
        if folder is not None:
            self._write(partial(check_writable, folder))

    @property
    def how_to_resume(self) -> str:
        """The sentence to add to the message of an audit that stopped early."""
        if self._folder is None:
            return "No checkpoints were kept, so the next run starts from the beginning."
        return f"Finished work is kept in {self._folder}: run the same audit again to resume."

    def _write(self, action: Callable[[], None]) -> None:
        try:
            action()
        except InputError as error:
            raise InputError(f"Cannot write checkpoints. {error} Finished work is kept.") from None

    def _key(self, piece: str) -> str:
        return hashlib.sha256(f"{self._audit}\n{piece}".encode()).hexdigest()[:32]

    def load(self, piece: str, kinds: Iterable[type]) -> Any:
        """Return a piece's result, made of the classes `kinds`, or None if absent or damaged."""
        if self._folder is None:
            return None
        key = self._key(piece)
        try:
            return _decode((self._folder / f"{key}.npz").read_bytes(), key, kinds)
        except FileNotFoundError:
            return None
        except _DAMAGE as error:
            message = f"A checkpoint cannot be read ({describe(error)}), so its work is done again."
            warnings.warn(message, stacklevel=2)
            return None

    def save(self, piece: str, value: Any) -> None:
        """Keep a piece's result."""
        if self._folder is not None:
            key = self._key(piece)
            files = {f"{key}.npz": _encode(value, key)}
            # A piece that a power cut damages is done again, so it need not wait for the disk.
            self._write(partial(write_files, self._folder, files, sync=False))


def clear(folder: Path) -> None:
    """Remove every checkpoint, and the folder if nothing else is in it."""
    with suppress(OSError):
        remove_unfinished(folder)
        for file in folder.iterdir():
            if _FILE_NAME.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


@dataclass(frozen=True)
class Piece:
    """One piece of work, such as a chunk of test rows or a training run."""

    name: str
    """The key of its checkpoint, which must be unique within the audit."""
    task: Callable[[], Any]
    """Makes the task when it is due, since tasks may hold many rows."""
    size: int = 1
    """How much it counts toward the progress."""


def _run_batch(function: Function, shared: Any, tasks: list[Any]) -> list[Any]:
    return [function(shared, task) for task in tasks]


@dataclass(frozen=True)
class Work:
    """Where an audit's pieces run, are kept and report progress. By default, here and unsaved."""

    pool: Pool = field(default_factory=Pool)
    checkpoints: Checkpoints = field(default_factory=lambda: Checkpoints(None, ""))
    progress: Progress = silent

    def perform(
        self,
        step: str,
        function: Function,
        shared: Any,
        pieces: Sequence[Piece],
        kinds: Sequence[type],
        *,
        seconds_each: float,
        probe: WorkerCheck | None = None,
    ) -> Iterator[Any]:
        """Yield `function(shared, task)` for each piece's task, in the order of the pieces.

        `step` names the work in the progress display. `kinds` are the classes that a result is made
        of. `seconds_each` is a guess at one piece's time, which decides on workers and batches.
        `probe` checks each worker before its results are used.
        """
        stored = {i for i, piece in enumerate(pieces) if self.checkpoints.load(piece.name, kinds)}
        wanted = [i for i in range(len(pieces)) if i not in stored]
        together = int(min(50, max(1, _SECONDS_PER_BATCH / max(seconds_each, 1e-6))))
        batches = [wanted[start : start + together] for start in range(0, len(wanted), together)]
        tasks = ([pieces[i].task() for i in batch] for batch in batches)
        total, done = sum(p.size for p in pieces), sum(pieces[i].size for i in stored)
        self.progress(step, done, total)

        ready: dict[int, Any] = {}
        run_batch, seconds = partial(_run_batch, function, shared), seconds_each * len(wanted)
        results = self.pool.map(run_batch, tasks, len(batches), seconds, probe)
        with closing(results):
            for position, piece in enumerate(pieces):
                if position in stored:
                    yield self.checkpoints.load(piece.name, kinds) or function(shared, piece.task())
                    continue
                while position not in ready:
                    number, values = next(results)
                    for finished, value in zip(batches[number], values, strict=True):
                        self.checkpoints.save(pieces[finished].name, value)
                        ready[finished], done = value, done + pieces[finished].size
                    self.progress(step, done, total)
                yield ready.pop(position)


def _encode(value: Any, key: str) -> bytes:
    """Serialise nested arrays, records, dataclasses, dicts, lists and tuples as an `.npz` file."""
    arrays: dict[str, Array] = {}

    def as_json(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            arrays[name := f"a{len(arrays)}"] = item
            return {"array": name}
        if isinstance(item, BaseModel):
            return {"kind": type(item).__name__, "record": item.model_dump(mode="json")}
        if is_dataclass(item):
            values = {f.name: as_json(getattr(item, f.name)) for f in fields(item)}
            return {"kind": type(item).__name__, "fields": values}
        if isinstance(item, dict):
            return {"dict": {name: as_json(element) for name, element in item.items()}}
        if isinstance(item, list | tuple):
            return {type(item).__name__: [as_json(element) for element in item]}
        return item.item() if isinstance(item, np.generic) else item

    text = json.dumps({"key": key, "value": as_json(value)})
    file = io.BytesIO()
    np.savez(file, json=np.frombuffer(text.encode(), dtype=np.uint8), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def _decode(content: bytes, key: str, kinds: Iterable[type]) -> Any:
    """Undo `_encode`, building no classes but `kinds`. Raise unless the file was made for `key`."""
    by_name: dict[str, Any] = {kind.__name__: kind for kind in kinds}
    arrays = np.load(io.BytesIO(content), allow_pickle=False)
    if arrays.zip.testzip() is not None:
        raise ValueError("a checksum is wrong")

    def rebuild(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if "array" in item:
            return arrays[item["array"]]
        if "dict" in item:
            return {name: rebuild(element) for name, element in item["dict"].items()}
        if "record" in item:
            return by_name[item["kind"]].model_validate(item["record"])
        if "fields" in item:
            return by_name[item["kind"]](**{k: rebuild(v) for k, v in item["fields"].items()})
        sequence = tuple if "tuple" in item else list
        return sequence(map(rebuild, item[sequence.__name__]))

    stored = json.loads(arrays["json"].tobytes())
    if stored["key"] != key:
        raise ValueError("it belongs to other work")
    return rebuild(stored["value"])


class _MainFinder(pickle.Pickler):
    """A pickler that is run only to see whether any part of an object comes from `__main__`."""

    found = False

    def reducer_override(self, item: Any) -> Any:
        self.found |= getattr(item, "__module__", None) == "__main__"
        return NotImplemented


def _users_files() -> set[Path]:
    """Find the files of imported modules that are not Python's, not installed and not ours."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    others = (*folders, str(Path(__file__).parents[1]))
    imported = sys.modules | {"__main__": None, "__mp_main__": None}
    names = [getattr(module, "__dict__", {}).get("__file__") for module in imported.values()]
    files = {Path(name) for name in names if isinstance(name, str) and not name.startswith(others)}
    return {file for file in files if file.is_file()}


def code_hash(model: Any, recipe: Any) -> str | None:
    """Hash what a model's file leaves out, but could change a result.

    That is the recipe, a factory's layers, the user's imported modules, and the settings and
    versions of libraries. If a recipe holds a lambda, or some code has no file, as in a notebook,
    warn and return None.
    """
    finder = _MainFinder(io.BytesIO())
    with suppress(*UNPICKLABLE):  # Such a model, as TorchScript, is whole in its file.
        finder.dump(model)
    try:
        finder.dump(recipe)
        files = _users_files()
        if finder.found:
            files.add(Path(sys.modules["__main__"].__file__ or ""))
        # A factory's layers are in no file of weights, but a module lists them.
        parts = [re.sub(r"0x[0-9a-fA-F]+", "", repr(model)), joblib.hash(recipe)]
        parts.append(repr(ProcessState().settings))
        parts += sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    except (*UNPICKLABLE, OSError) as error:
        message = f"No checkpoints are kept: the model's code has no hash ({describe(error)})."
        warnings.warn(message, stacklevel=2)
        return None
    for name in _TRAINING_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()
