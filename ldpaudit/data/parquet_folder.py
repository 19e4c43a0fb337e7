"""A folder of Parquet files that together make one table."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow
import pyarrow.parquet

from ldpaudit.errors import InputError, describe, listing


@dataclass(frozen=True)
class ParquetFolder:
    path: Path
    parts: list[Path]
    """The files that have rows, in the order of their names."""
    rows: int
    file_hash: str

    @classmethod
    def at(cls, source: Any) -> Self | None:
        """None where the source is not a folder. Only the files' footers are parsed."""
        if not isinstance(source, str | os.PathLike) or not (path := Path(source)).is_dir():
            return None
        # As for Spark and Arrow, a name that starts with a dot or an underscore is not data.
        files = sorted(
            file
            for file in path.rglob("*")
            if file.is_file() and not any(p[0] in "._" for p in file.relative_to(path).parts)
        )
        digest, rows, columns = hashlib.sha256(), {}, []
        for file in files:
            try:
                with pyarrow.parquet.ParquetFile(file) as part, file.open("rb") as content:
                    rows[file] = part.metadata.num_rows
                    columns.append(
                        {n for n in part.schema_arrow.names if not n.startswith("__index")}
                    )
                    digest.update(hashlib.file_digest(content, "sha256").digest())
            except (OSError, pyarrow.ArrowException) as error:
                raise InputError(
                    f"{file} is not a whole Parquet file ({describe(error)}). A folder of data "
                    "must hold nothing else: remove it, or write it again."
                ) from None
            if odd := sorted(columns[0] ^ columns[-1]):
                raise InputError(
                    f"{file} and {files[0]} differ in the columns {listing(odd)}. Give all the "
                    "files of a folder the same columns."
                )
        if not any(rows.values()):
            raise InputError(f"{path} is a folder with no Parquet rows in it. Give a data file.")
        parts = [file.resolve() for file, count in rows.items() if count]
        return cls(path, parts, sum(rows.values()), digest.hexdigest())

    def whole(self) -> pd.DataFrame:
        frames = [pd.read_parquet(part) for part in self.parts]
        frame = pd.concat(frames, ignore_index=True)
        # Joining parts with different categories loses the dtype.
        return frame.astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))
