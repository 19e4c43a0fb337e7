"""Choosing a file's reader by its content."""

import re

import pandas as pd

from ldpaudit.data.readers import excel, frames, packing
from ldpaudit.data.readers.context import ReadContext
from ldpaudit.data.readers.delimited import read_delimited
from ldpaudit.data.readers.grid import to_frame
from ldpaudit.data.readers.json_lines import is_json, read_json_lines
from ldpaudit.data.readers.text import as_utf8
from ldpaudit.errors import InputError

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
    is_workbook = False
    for _ in range(_LAYERS):
        if content.startswith(packing.GZIP):
            with context.parsing("gzip"):
                content = packing.gunzip(content, context.source)
        elif content.startswith(packing.ZIP):
            with context.parsing("a zip archive or an Excel workbook"):
                archive = packing.open_zip(content, context.source)
                if is_workbook := packing.is_workbook(archive):
                    excel.inspect_sheets(archive, context)
                    break
                content = packing.only_member(archive, context.source)
    if is_workbook or content.startswith(excel.OLD_EXCEL):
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
