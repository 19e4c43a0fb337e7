"""Reading a table from a file's bytes. The content decides the format, whatever the file is called.

`read_table` unpacks the file, decodes it if it is text, and hands it to a reader: `delimited` for
CSV, and `typed_formats` for Parquet, Feather, Excel and JSON Lines. CSV, Excel and JSON Lines give
a `grid` of text cells, which is cleaned up in the same way for all three.

A file may be in gzip, or alone in a zip archive. Text may be in UTF-8, UTF-16 or UTF-32, or in one
of the code pages Windows-1250 to 1253, GB18030, Shift JIS and Korean 949. Any other encoding must
be declared.
"""

import gzip
import io
import re
import zipfile

import chardet
import pandas as pd

from ldpaudit.data.readers import base, grid, typed_formats
from ldpaudit.data.readers.base import ReadContext, UnsettledError
from ldpaudit.data.readers.delimited import read_delimited
from ldpaudit.errors import InputError, listing

_CHUNK = 2**22
_KEPT_UNMEASURED = 2**27
_MOST_ARCHIVE_LAYERS = 3
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS = [*_UNICODE, "cp1250", "cp1251", "cp1252", "cp1253", "gb18030", "cp932", "cp949"]
_UTF8_ACCENT = re.compile(rb"\xc3[\xa0-\xbf]|\A\xef\xbb\xbf")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")
_ARFF = re.compile(rb"(?i)(?:\s|%[^\r\n]*+)*+@relation\s")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*["}]')
_OTHER_KINDS = {
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded as data",
    rb"\x93NUMPY": "a single array with no name, which numpy.savez can save with its labels",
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
    """Return the table in a file's bytes, and whether its cells are still untyped text."""
    content = _unpacked(content, context)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # .xlsx or .xlsb, and .xls
        return grid.to_frame(*typed_formats.read_workbook(content, context), context), True
    if content.startswith((b"PAR1", b"ARROW1")):
        return typed_formats.read_arrow(content, context), False
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, content):
            raise InputError(
                f"{context.source} is not a table: it is {kind}. Give CSV, Parquet, Feather, "
                "Excel, JSON Lines or .npz."
            )
    content = _as_utf8(content, context)
    if not content or content.isspace():
        return pd.DataFrame(), True
    if control := _CONTROL_CHARACTER.search(content, 0, 4096) or re.search(rb"\0", content):
        line = content.count(b"\n", 0, control.start()) + 1
        raise _not_text(context, f" (line {line} has a control character)")
    if _ARFF.match(content):
        raise InputError(
            f"{context.source} is in the ARFF format, which the audit does not read. Export it as "
            "CSV, or convert it with pandas: "
            "`DataFrame(scipy.io.arff.loadarff(path)[0]).map(lambda cell: cell.decode() if "
            "isinstance(cell, bytes) else cell).to_csv('data.csv', index=False)`."
        )
    read = typed_formats.read_json_lines if _JSON.match(content) else read_delimited
    return grid.to_frame(*read(content, context), context), True


def _as_utf8(content: bytes, context: ReadContext) -> bytes:
    """Recode text from the declared encoding, or else from the one that chardet detects.

    A detected code page is only a guess, so it is noted in `context` for `model_types` to check.
    """
    encoding = context.options.encoding
    if encoding is None:
        detected = chardet.detect(
            content, max_bytes=base.MAX_BYTES, include_encodings=_ENCODINGS, compat_names=False
        )
        if (encoding := detected["encoding"]) is None:
            raise _not_text(context)
        if not encoding.startswith(("ascii", "utf-8")):
            context.guesses.append(f"The text was read as {encoding}; `encoding` overrides this.")
        context.code_page = None if encoding in _UNICODE else encoding
        if encoding in ("cp1250", "cp1252") and (accent := _UTF8_ACCENT.search(content)):
            line = content.count(b"\n", 0, accent.start()) + 1
            raise UnsettledError(
                f"{context.source} mixes two encodings: line {line} is in UTF-8, and others are "
                "not. No one encoding reads it correctly, so save all of it as UTF-8."
            )
    try:
        return content.decode(encoding).removeprefix("\ufeff").encode()
    except UnicodeError as error:
        line = content[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n") + 1
        raise UnsettledError(
            f"{context.source} is not text in {encoding}: see line {line}. Set `encoding` to the "
            "one that it was saved in, or save it as UTF-8."
        ) from None


def _not_text(context: ReadContext, cause: str = "") -> UnsettledError:
    return UnsettledError(
        f"{context.source} is not a table: it is not Parquet, Feather or Excel, nor clean "
        f"text{cause}. Check the path and the file; for a rare encoding, set `encoding`."
    )


def _unpacked(content: bytes, context: ReadContext) -> bytes:
    """Take a file out of gzip and zip. An Excel workbook is a zip archive too, and stays whole."""
    for _ in range(_MOST_ARCHIVE_LAYERS):
        if content.startswith(b"\x1f\x8b"):
            with base.parsing(context.source, "gzip"):
                content = _gunzip(content, context.source)
        elif content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with base.parsing(context.source, "a zip archive or an Excel workbook"):
                archive = zipfile.ZipFile(io.BytesIO(content))
                # `zipfile` never gives more than a member's stated size.
                base.check_bytes(sum(file.file_size for file in archive.infolist()), context.source)
                if {"xl/workbook.xml", "xl/workbook.bin"} & set(archive.namelist()):
                    typed_formats.inspect_sheets(archive, context)
                    return content
                content = _only_member(archive, context.source)
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{context.source} holds archives within archives. Unpack it first.")
    return content


def _gunzip(content: bytes, source: str) -> bytes:
    """Decompress gzip. It states no reliable size, so a large stream is measured first."""
    chunks, size = [], 0
    with gzip.open(io.BytesIO(content)) as stream:
        while chunk := stream.read(_CHUNK):
            base.check_bytes(size := size + len(chunk), source)
            if size <= _KEPT_UNMEASURED:
                chunks.append(chunk)
    return b"".join(chunks) if size <= _KEPT_UNMEASURED else gzip.decompress(content)


def _only_member(archive: zipfile.ZipFile, source: str) -> bytes:
    """Read an archive's one file, ignoring those that macOS and Windows add by themselves."""
    ignored = re.compile(r"(^|/)(__MACOSX/|\.DS_Store$|Thumbs\.db$)|/$")
    members = [member for member in archive.infolist() if not ignored.search(member.filename)]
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
