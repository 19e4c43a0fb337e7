"""Opening the user's model, whatever library or file it comes from.

`open_model` returns an adapter: a `Model` (see `base.py`) that predicts, says which inputs and
categories it knows, retrains, and shows its trees, weights or layers (see `structure.py`) to the
exact methods. Each supported library has a module or folder of its name here, with its adapter,
its file format and the code that reads its structure. Those modules import their library only
when a model needs it, so the extras stay optional.
"""

import os
from pathlib import Path
from typing import Any

from ldpaudit.errors import InputError
from ldpaudit.models import files, pickles, user_code
from ldpaudit.models.base import Model, is_instance
from ldpaudit.models.files import ModelFile, Opened, adapt
from ldpaudit.models.scores import ScoreKind, Threshold
from ldpaudit.models.sklearn import with_recipe
from ldpaudit.models.source import Source

__all__ = ["Model", "ScoreKind", "Threshold", "adapt", "open_model"]


def open_model(
    source: Any, *, preprocess: Any = None, recipe: Any = None, hashed: bool = True
) -> Opened:
    """Return the adapter for a model, and the model's hash if it has one.

    `source` is a `ModelFile`, or a model in any form that `Auditor` takes. `preprocess` and
    `recipe` are `Auditor`'s too. With `hashed=False`, a model in memory is not hashed, which saves
    time for a caller that stores nothing.
    """
    for key, value in (("preprocess", preprocess), ("recipe", recipe)):
        if isinstance(value, str) and (key == "recipe" or user_code.is_name(value)):
            raise InputError(f"{key} is {value!r}. In Python, import the function and give that.")
    model, model_hash = _open(source, hashed)
    if isinstance(preprocess, str | os.PathLike):
        path = Path(preprocess).expanduser()
        preprocess = Source(path, False, path.parent, role="preprocess", in_python=True)
    if preprocess is not None:
        model, model_hash = files.with_preprocess(model, model_hash, preprocess)
    return model if recipe is None else with_recipe(model, recipe), model_hash


def _open(source: Any, hashed: bool) -> Opened:
    if isinstance(source, str | os.PathLike):
        source = files.load_model(source)
    if isinstance(source, files.LoadedModel):
        return source.adapter, source.hash
    if isinstance(source, ModelFile):
        return source.open()
    if is_instance(source, "onnxruntime", "InferenceSession"):
        return files.open_session(source)
    model = adapt(source).with_findings(pickles.unpickled_versions(source))
    return model, model.fingerprint() if hashed else None
