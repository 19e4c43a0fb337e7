"""A script that tries out the `.cbm` file on its standard input, and fails if CatBoost does.

CatBoost follows a file's indices unchecked, so a damaged file can crash the process.
`catboost.py` runs this script first. It imports nothing from ldpaudit, so that it starts quickly.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from catboost import CatBoostClassifier

_ROWS = 256


def try_out(content: bytes) -> None:
    """Do everything with the model that an audit will: load, copy, export and predict."""
    model = CatBoostClassifier().load_model(blob=content)
    CatBoostClassifier().__setstate__(model.__getstate__())
    json.loads(dict(model.get_metadata()).get("params", "{}"))
    if not np.isfinite(model.get_leaf_values()).all():
        raise ValueError("a leaf's value is not a number")
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        return  # Such a model cannot be exported, and made-up rows may not suit it.
    with TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json")
        numeric = json.loads(path.read_bytes())["features_info"].get("float_features", [])
    rng = np.random.default_rng(0)
    rows = rng.integers(_ROWS, size=(_ROWS, len(model.feature_names_))).astype(object)
    for feature in numeric:
        points = [*(feature["borders"] or []), np.inf]
        rows[:, feature["flat_feature_index"]] = rng.choice(points, _ROWS)
    model.predict(rows, prediction_type="RawFormulaVal", thread_count=1)
    if len(model.classes_):
        model.predict(rows, thread_count=1)


if __name__ == "__main__":
    file = sys.stdin.buffer.read()
    if sys.platform == "linux":  # A damaged length can ask for all of the machine's memory.
        import resource

        most, hard = 2**32 + 500 * len(file), resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    try_out(file)
