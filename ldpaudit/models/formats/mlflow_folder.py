"""A local MLflow model folder. Only the `python_function` flavour needs the mlflow package."""

import json
import re
from pathlib import Path
from typing import Any

from ldpaudit.errors import InputError, describe, listing
from ldpaudit.models.source import Source

# For each flavour, the key of its file, its library, and the key of that library's version.
_FLAVOURS = {
    "sklearn": ("pickled_model", "scikit-learn", "sklearn_version"),
    "lightgbm": ("data", "lightgbm", "lgb_version"),
    "xgboost": ("data", "xgboost", "xgb_version"),
    "catboost": ("data", "catboost", "catboost_version"),
    "onnx": ("data", "onnx", None),
    "pytorch": ("model_data", "torch", "pytorch_version"),
}
_PINNED = re.compile(r"^(scikit-learn|lightgbm|xgboost|catboost|torch)(?:-cpu)?==([\w.]+)", re.M)


def matches(path: Path) -> bool:
    return path.is_dir() or path.name == "MLmodel"


def enter(source: Source) -> list[str] | None:
    """Point the source at the model's file, or a pyfunc's folder. Returns the signature's names."""
    folder = source.path if source.path.is_dir() else source.path.parent
    if not (folder / "MLmodel").is_file():
        raise InputError(
            f"The model folder {folder} has no MLmodel file. Give an MLflow model's folder, or "
            "the model's file."
        )
    source.path = folder / "MLmodel"
    yaml = source.library("yaml", "mlflow")
    content = source.read(source.path)
    try:
        document = yaml.safe_load(content)
        names = _input_names(document)
        source.path = _model_file(source, folder, document["flavors"])
    except InputError:
        raise
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise source.refusal(f"is damaged ({describe(error)}). Save or copy it again.") from error
    return names


def _model_file(source: Source, folder: Path, flavours: dict[str, Any]) -> Path:
    name = next((name for name in _FLAVOURS if name in flavours), None)
    if name is None and "python_function" in flavours:
        _note_requirements(source, folder)
        return folder
    if name is None:
        known = listing([*_FLAVOURS, "python_function"])
        raise source.refusal(f"has the flavours {listing(flavours)}. Save it as one of {known}.")
    flavour, general = flavours[name], flavours.get("python_function", {})
    if code := flavour.get("code") or general.get("code"):
        source.need_trust(f"comes with the folder {code!r}, which is code to run")
        source.code_folders.insert(0, source.within(folder, code).resolve())
    file_key, library, version_key = _FLAVOURS[name]
    source.saved_by(library, flavour.get(version_key))
    if name == "sklearn":  # Its steps may come from other libraries.
        _note_requirements(source, folder)
    path = source.within(folder, flavour[file_key])
    if name == "pytorch" and path.is_dir():
        file = "model.pt2" if (path / "model.pt2").exists() else "model.pth"
        return source.within(folder, f"{flavour[file_key]}/{file}")
    return path


def _note_requirements(source: Source, folder: Path) -> None:
    if (file := folder / "requirements.txt").is_file():
        for library, version in _PINNED.findall(file.read_text("utf-8")):
            source.saved_by(library, version)


def _input_names(document: dict[str, Any]) -> list[str] | None:
    columns = json.loads((document.get("signature") or {}).get("inputs") or "[]")
    named = all(isinstance(c.get("name"), str) and c.get("type") != "tensor" for c in columns)
    return [column["name"] for column in columns] if columns and named else None
