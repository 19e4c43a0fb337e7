"""Finished pieces of one audit, so that a killed audit resumes where it stopped.

Finished work as data only: JSON and arrays in one zip file, whose checksums show damage.

A hash of what a model's file leaves out: its recipe, its layers, and the user's own code.

Performing named pieces of work: in order for the caller, once only, and wherever is best.
"""

import dataclasses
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
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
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
from ldpaudit.parallel.payload import Function, Probe, ProcessState
from ldpaudit.parallel.pool import UNPICKLABLE, Pool
from ldpaudit.progress import Progress, silent

UNREADABLE = (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError, ValueError)
"""What `decode` raises for a damaged file, or one of other work."""


def encode(value: Any, key: str) -> bytes:
    arrays: dict[str, Array] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            arrays[name := f"a{len(arrays)}"] = item
            return {"array": name}
        if isinstance(item, BaseModel):
            return {"kind": type(item).__name__, "record": item.model_dump(mode="json")}
        if dataclasses.is_dataclass(item):
            fields = {f.name: plain(getattr(item, f.name)) for f in dataclasses.fields(item)}
            return {"kind": type(item).__name__, "fields": fields}
        if isinstance(item, dict):
            return {"dict": {name: plain(element) for name, element in item.items()}}
        if isinstance(item, list | tuple):
            return {type(item).__name__: [plain(element) for element in item]}
        return item.item() if isinstance(item, np.generic) else item

    text = json.dumps({"key": key, "value": plain(value)})
    file = io.BytesIO()
    np.savez(file, json=np.frombuffer(text.encode(), dtype=np.uint8), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def decode(content: bytes, key: str, kinds: Iterable[type]) -> Any:
    """Only the `kinds` given are ever built. Raises unless the content was encoded under `key`."""
    by_name: dict[str, Any] = {kind.__name__: kind for kind in kinds}
    arrays = np.load(io.BytesIO(content), allow_pickle=False)
    if arrays.zip.testzip() is not None:
        raise ValueError("a checksum is wrong")

    def built(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if "array" in item:
            return arrays[item["array"]]
        if "dict" in item:
            return {name: built(element) for name, element in item["dict"].items()}
        if "record" in item:
            return by_name[item["kind"]].model_validate(item["record"])
        if "fields" in item:
            return by_name[item["kind"]](**{k: built(v) for k, v in item["fields"].items()})
        return (
            tuple(map(built, item["tuple"])) if "tuple" in item else list(map(built, item["list"]))
        )

    stored = json.loads(arrays["json"].tobytes())
    if stored["key"] != key:
        raise ValueError("it belongs to other work")
    return built(stored["value"])


_TRAINING_LIBRARIES = ("lightgbm", "xgboost", "xgboost-cpu", "torch")


class _ModuleFinder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str | None] = set()

    def reducer_override(self, item: Any) -> Any:
        self.modules.add(getattr(item, "__module__", None))
        return NotImplemented


def _own_files() -> set[Path]:
    """The imported modules that are neither Python's, nor installed, nor this package's."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    others = (*folders, str(Path(__file__).parents[1]))
    files = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_main = name in ("__main__", "__mp_main__")
        if isinstance(file, str) and not is_main and not file.startswith(others):
            files.add(Path(file))
    return {file for file in files if file.is_file()}


def code_hash(model: Any, recipe: Any) -> str | None:
    """None where a recipe holds a lambda, or some code has no file, as in a notebook."""
    finder = _ModuleFinder()
    with suppress(*UNPICKLABLE):  # Such a model, as TorchScript, is whole in its file.
        finder.dump(model)
    try:
        finder.dump(recipe)
        files = _own_files()
        if "__main__" in finder.modules:
            files.add(Path(sys.modules["__main__"].__file__ or ""))
        # A factory's layers are in no file of weights, but a module lists them.
        parts = [re.sub(r"0x[0-9a-fA-F]+", "", repr(model)), joblib.hash(recipe)]
        parts.append(repr(ProcessState.current().settings))
        parts += sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    except (*UNPICKLABLE, OSError) as error:
        message = f"No checkpoints are kept: the model's code has no hash ({describe(error)})."
        warnings.warn(message, stacklevel=2)
        return None
    for name in _TRAINING_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()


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
            return decode((self._folder / f"{key}.npz").read_bytes(), key, kinds)
        except FileNotFoundError:
            return None
        except UNREADABLE as error:
            message = f"A checkpoint cannot be read ({describe(error)}), so its work is done again."
            warnings.warn(message, stacklevel=2)
            return None

    def save(self, piece: str, value: Any) -> None:
        if self._folder is not None:
            key = self._key(piece)
            with self._writing():
                # A piece that a power cut damages is done again, so it need not wait for the disk.
                write_files(self._folder, {f"{key}.npz": encode(value, key)}, sync=False)


def clear(folder: Path) -> None:
    """Remove every checkpoint, and the folder if nothing else is in it."""
    with suppress(OSError):
        remove_unfinished(folder)
        for file in folder.iterdir():
            if _OURS.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


_SECONDS_PER_BATCH = 0.5
"""Quick pieces travel together."""


@dataclass(frozen=True)
class Piece:
    name: str
    """Unique within the audit. It keys the checkpoint."""
    task: Callable[[], Any]
    """Makes the task when it is due, since tasks may hold many rows."""
    size: int = 1


def _each(function: Function, shared: Any, tasks: list[Any]) -> list[Any]:
    return [function(shared, task) for task in tasks]


@dataclass(frozen=True)
class Work:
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
        probe: Probe | None = None,
    ) -> Iterator[Any]:
        """Each piece's result, in order. `kinds` are the classes that a result is made of."""
        stored = {i for i, piece in enumerate(pieces) if self.checkpoints.load(piece.name, kinds)}
        wanted = [i for i in range(len(pieces)) if i not in stored]
        together = int(min(50, max(1, _SECONDS_PER_BATCH / max(seconds_each, 1e-6))))
        batches = [wanted[start : start + together] for start in range(0, len(wanted), together)]
        tasks = ([pieces[i].task() for i in batch] for batch in batches)
        total, done = sum(p.size for p in pieces), sum(pieces[i].size for i in stored)
        self.progress(step, done, total)

        ready: dict[int, Any] = {}
        seconds = seconds_each * len(wanted)
        results = self.pool.map(
            partial(_each, function), shared, tasks, len(batches), seconds, probe
        )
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
