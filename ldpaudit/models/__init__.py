"""Opening the user's model, whatever library or file it comes from.

`open_model` returns an adapter: a `Model` (see `base.py`) that predicts, says which inputs and
categories it knows, retrains, and shows its trees, weights or layers (see `structure.py`) to the
exact methods. Each supported library has a module or folder of its name here, with its adapter,
its file format and the code that reads its structure. Those modules import their library only
when a model needs it, so the extras stay optional.
"""

from ldpaudit.models.base import Model, ScoreKind
from ldpaudit.models.files import ModelFile, adapt, open_model
from ldpaudit.models.structure import Threshold

__all__ = ["Model", "ModelFile", "ScoreKind", "Threshold", "adapt", "open_model"]
