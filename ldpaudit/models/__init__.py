"""One adapter per model library."""

import os
from pathlib import Path
from typing import Any

from ldpaudit.errors import InputError
from ldpaudit.models.adapters import adapt
from ldpaudit.models.base import Model
from ldpaudit.models.files import LoadedModel, ModelFile, load_model, open_session, open_transformer
from ldpaudit.models.onnx.adapter import is_session
from ldpaudit.models.pickles import unpickled_versions
from ldpaudit.models.preprocessing import PreprocessedModel, joint_hash
from ldpaudit.models.sklearn.recipe import with_recipe
from ldpaudit.models.source import Source, is_name

__all__ = ["Model", "adapt", "open_model"]


def open_model(
    source: Any, *, preprocess: Any = None, recipe: Any = None, hashed: bool = True
) -> tuple[Model, str | None]:
    """The adapter for a model in any form that `Auditor` takes, or a `ModelFile`, and its hash."""
    for key, given in (("preprocess", preprocess), ("recipe", recipe)):
        if isinstance(given, str) and (key == "recipe" or is_name(given)):
            raise InputError(f"{key} is {given!r}. In Python, import the function and give that.")
    model, model_hash = _open(source, hashed)
    if preprocess is not None:
        file_hash = None
        if isinstance(preprocess, str | os.PathLike):
            path = Path(preprocess).expanduser()
            file = Source(path, False, path.parent, None, role="preprocess", in_python=True)
            preprocess, file_hash = open_transformer(file), file.digest.hexdigest()
            model = model.noting(file.all_findings())
        else:
            model = model.noting(unpickled_versions(preprocess))
        model = PreprocessedModel(preprocess, model)
        model_hash = joint_hash(model_hash, file_hash or model.reader.fingerprint())
    return model if recipe is None else with_recipe(model, recipe), model_hash


def _open(source: Any, hashed: bool) -> tuple[Model, str | None]:
    if isinstance(source, str | os.PathLike):
        source = load_model(source)
    if isinstance(source, LoadedModel):
        return source.adapter, source.hash
    if isinstance(source, ModelFile):
        return source.open()
    if is_session(source):
        return open_session(source)
    model = adapt(source).noting(unpickled_versions(source))
    return model, model.fingerprint() if hashed else None
