"""CatBoost's `.cbm` files. It follows their indices unchecked, so another process tries first."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from ldpaudit.models.source import Source

NAME = "a CatBoost model"

_TRIAL = Path(__file__).with_name("trial.py")
_MOST_SECONDS = 600
_JSON = re.compile(rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"')


def matches(content: bytes) -> bool:
    return content.startswith(b"CBM1") or bool(_JSON.match(content))


def load(source: Source) -> Any:
    if _JSON.match(source.content):
        raise source.refusal(
            "is in CatBoost's JSON format, which the audit does not read. Save the model as a .cbm "
            "file, with `model.save_model('model.cbm')`. To convert this file, first load it with "
            "`model = CatBoostClassifier().load_model(path, format='json')`."
        )
    catboost = source.library("catboost", "catboost")
    trial = subprocess.run(
        [sys.executable, "-P", _TRIAL],
        input=source.content,
        capture_output=True,
        timeout=_MOST_SECONDS,
        check=False,
    )
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").strip().splitlines()
        raise ValueError(lines[-1] if trial.returncode == 1 and lines else "it crashes CatBoost")
    source.note_boosters(source.content)
    return catboost.CatBoostClassifier().load_model(blob=source.content)
