"""Pickle, cloudpickle and joblib files, compressed or not."""

import bz2
import io
import lzma
import pickletools
import re
import sys
import zlib
from contextlib import suppress
from typing import Any

import cloudpickle
import joblib
import sklearn.base

from ldpaudit.models.source import Source, version_finding
from ldpaudit.parallel.pool import UNPICKLABLE
from ldpaudit.schema.findings import Finding

NAME = "a pickle or joblib file"

_HEAD = 2**16
_ENOUGH_OPCODES = 16
_LZ4 = b"\x04\x22\x4d\x18"
_WARNING = re.compile(r"Trying to unpickle estimator (?P<name>\w+) from version (?P<version>\S+)")


def matches(content: bytes) -> bool:
    if content.startswith((_LZ4, b"ZF0x")):  # The second is joblib's oldest format.
        return True
    try:
        for count, (opcode, value, _) in enumerate(pickletools.genops(_unpacked(content, _HEAD))):
            if opcode.name == "PROTO":
                return isinstance(value, int) and 2 <= value <= 5
            if count >= _ENOUGH_OPCODES or (count and opcode.name in ("STOP", "REDUCE")):
                return True
    except (ValueError, OSError, EOFError, zlib.error, lzma.LZMAError):
        pass
    return False


def _unpacked(content: bytes, most: int = sys.maxsize) -> bytes:
    if content.startswith((b"\x1f\x8b", b"\x78")):
        return zlib.decompressobj(wbits=47).decompress(content, most)
    if content.startswith(b"BZh"):
        return bz2.BZ2Decompressor().decompress(content, most)
    if content.startswith((b"\xfd7zXZ", b"\x5d\x00")):
        return lzma.LZMADecompressor().decompress(content, most)
    return content[:most]


def load(source: Source) -> Any:
    source.need_trust(f"is {NAME}, and loading one runs any code in it")
    if source.content.startswith(_LZ4):
        content = source.library("lz4.frame", None).decompress(source.content)
    else:
        content = _unpacked(source.content)
    source.is_pickle = True
    source.note_boosters(content)
    return joblib.load(io.BytesIO(source.content))


def shown_warnings() -> dict[Any, Any]:
    """Python's record of the warnings of scikit-learn's unpickling. A key starts with the text."""
    return vars(sklearn.base).setdefault("__warningregistry__", {})


def unpickled_versions(model: Any) -> list[Finding]:
    """Findings for an object that the user has unpickled from another version of scikit-learn.

    The object keeps no trace of that version. Python does keep the warnings that it has shown, and
    scikit-learn's names the class and the version.
    """
    warned = [found for key in list(shown_warnings()) if (found := _WARNING.match(str(key[0])))]
    if not warned:
        return []
    held = io.BytesIO()
    with suppress(*UNPICKLABLE):  # Then the parts that were written up to there are searched.
        cloudpickle.dump(model, held, protocol=3)
    names, library = held.getvalue(), "scikit-learn"
    versions = {found["version"] for found in warned if f"\n{found['name']}\n".encode() in names}
    return [f for saved in sorted(versions) for f in version_finding(library, saved, pickled=True)]
