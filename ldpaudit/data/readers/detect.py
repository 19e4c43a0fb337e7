"""Choosing a file's reader by its content.

Taking a file out of gzip or zip, within the limit on size.
"""

import gzip
import io
import re
import zipfile
from pathlib import PurePosixPath

import pandas as pd

from ldpaudit.data.readers import base as limits
from ldpaudit.data.readers import typed_formats as excel
from ldpaudit.data.readers import typed_formats as frames
from ldpaudit.data.readers.base import ReadContext
from ldpaudit.data.readers.delimited import as_utf8, read_delimited
from ldpaudit.data.readers.grid import to_frame
from ldpaudit.data.readers.typed_formats import is_json, read_json_lines
from ldpaudit.errors import InputError, listing

GZIP = b"\x1f\x8b"
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_CHUNK = 2**22
_KEPT_UNMEASURED = 2**27


def gunzip(content: bytes, source: str) -> bytes:
    """gzip does not state its size reliably, so a large stream is measured before it is kept."""
    chunks, size = [], 0
    with gzip.open(io.BytesIO(content)) as stream:
        while chunk := stream.read(_CHUNK):
            limits.check_bytes(size := size + len(chunk), source)
            if size <= _KEPT_UNMEASURED:
                chunks.append(chunk)
    return b"".join(chunks) if size <= _KEPT_UNMEASURED else gzip.decompress(content)


def open_zip(content: bytes, source: str) -> zipfile.ZipFile:
    """`zipfile` never gives more than a member's stated size, so that size can be relied on."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    limits.check_bytes(sum(member.file_size for member in archive.infolist()), source)
    return archive


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return bool({"xl/workbook.xml", "xl/workbook.bin"} & set(archive.namelist()))


def only_member(archive: zipfile.ZipFile, source: str) -> bytes:
    members = [m for m in archive.infolist() if not m.is_dir() and not _is_litter(m.filename)]
    if len(members) != 1:
        held = listing(member.filename for member in members) or "no files"
        raise InputError(
            f"{source} is a zip archive that holds {held}. Give an archive with one table in "
            "it, or the table itself."
        )
    if members[0].flag_bits & 1:
        raise InputError(f"{source} is protected by a password. Unpack it first.")
    with archive.open(members[0]) as stream:
        return b"".join(iter(lambda: stream.read(_CHUNK), b""))


def _is_litter(name: str) -> bool:
    path = PurePosixPath(name)
    return "__MACOSX" in path.parts or path.name in (".DS_Store", "Thumbs.db")


_LAYERS = 3
_ARFF = re.compile(rb"(?i)(?:\s|%[^\r\n]*+)*+@relation\s")
_OTHER_KINDS = {
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded as data",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"SQLite format": "an SQLite database",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "packed by another means than gzip or zip",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page or XML",
    rb"tree\r?\nversion=": "a LightGBM model",
    rb"version https://git-lfs": "a Git LFS pointer to a file that was not fetched",
}


def read_table(content: bytes, context: ReadContext) -> tuple[pd.DataFrame, bool]:
    """The file's table, and whether its cells are still text."""
    has_sheets = False
    for _ in range(_LAYERS):
        if content.startswith(GZIP):
            with context.parsing("gzip"):
                content = gunzip(content, context.source)
        elif content.startswith(ZIP):
            with context.parsing("a zip archive or an Excel workbook"):
                archive = open_zip(content, context.source)
                if has_sheets := is_workbook(archive):
                    excel.inspect_sheets(archive, context)
                    break
                content = only_member(archive, context.source)
    if has_sheets or content.startswith(excel.OLD_EXCEL):
        return to_frame(excel.read_workbook(content, context), context), True
    for start, kind, read in (
        (frames.PARQUET, "Parquet", frames.read_parquet),
        (frames.FEATHER, "Feather", frames.read_feather),
    ):
        if content.startswith(start):
            with context.parsing(kind):
                frame = read(content, context)
            return frames.with_needed_names(frame, context), False
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, content):
            raise InputError(
                f"{context.source} is not a table: it is {kind}. Give CSV, Parquet, Feather, "
                "Excel, JSON Lines or .npz."
            )
    content = as_utf8(content, context)
    if not content or content.isspace():
        return pd.DataFrame(), True
    if _ARFF.match(content):
        raise InputError(
            f"{context.source} is in the ARFF format, which the audit does not read. Export it as "
            "CSV, or convert it with pandas: "
            "`DataFrame(scipy.io.arff.loadarff(path)[0]).map(lambda cell: cell.decode() if "
            "isinstance(cell, bytes) else cell).to_csv('data.csv', index=False)`."
        )
    grid = (read_json_lines if is_json(content) else read_delimited)(content, context)
    return to_frame(grid, context), True
