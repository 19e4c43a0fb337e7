"""Loading a model from a file."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, describe


@dataclass(frozen=True)
class ModelFile:
    """A joblib or pickle file, and whether the user trusts it to run code."""

    path: Path
    trusted: bool

    def load(self) -> tuple[Any, str]:
        """The model, and the hash of the very bytes that it was loaded from."""
        content = read_file(self.path, "model")
        if not self.trusted:
            raise InputError(
                f"The model file {self.path} is loaded with joblib, which runs any code in it. If "
                "you trust its source, add --trust-model."
            )
        try:
            model = joblib.load(io.BytesIO(content))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The model file {self.path} cannot be loaded ({describe(error)}). Save it with "
                "joblib.dump, and install the libraries and modules that it was made with."
            ) from error
        return model, hashlib.sha256(content).hexdigest()
