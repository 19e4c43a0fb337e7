"""The demo's files: a LightGBM model trained on UCI Adult, its data, and two configs."""

import hashlib
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import tomlkit

from ldpaudit.atomic_files import write_files
from ldpaudit.errors import InputError, listing

_TRAINING_ROWS = 32_561
_LABEL = "income"


def write_demo(folder: Path) -> tuple[Path, Path]:
    """Train the model and write it into `folder`, with its data and two configs.

    Return the configs' paths. The first judges a standard mechanism, and the second the plan that
    the first audit will design, and training on randomised labels.
    """
    from lightgbm import LGBMClassifier

    bundle = files(__name__)
    adult = pd.read_csv(io.BytesIO((bundle / "adult.csv.gz").read_bytes()), compression="gzip")
    # The last two repeat private columns, which would leave nothing to protect.
    adult = adult.drop(columns=["fnlwgt", "education", "relationship"])
    texts = adult.select_dtypes(exclude="number").columns.drop(_LABEL)
    adult = adult.astype(dict.fromkeys(texts, "category"))
    train, test = adult[:_TRAINING_ROWS], adult[_TRAINING_ROWS:]
    contents = {
        "audit.toml": (config := (bundle / "audit.toml").read_bytes()),
        "standard.toml": _with_a_standard_mechanism(config),
        "CREDIT.md": (bundle / "CREDIT.md").read_bytes(),
        "train.csv": train.to_csv(index=False, lineterminator="\n").encode(),
        "test.csv": test.to_csv(index=False, lineterminator="\n").encode(),
    }
    # By default LightGBM takes every core, and its threads spin when one of them is busy.
    model = LGBMClassifier(
        n_estimators=60, learning_rate=0.15, random_state=0, verbose=-1, force_col_wise=True
    ).set_params(n_jobs=1)
    saved = io.BytesIO()
    joblib.dump(model.fit(train.drop(columns=_LABEL), train[_LABEL]), saved)
    write_without_loss(folder, contents | {"model.joblib": saved.getvalue()})
    return folder / "standard.toml", folder / "audit.toml"


def _with_a_standard_mechanism(content: bytes) -> bytes:
    """Change the demo's config to judge `piecewise` in place of the plan, with no training."""
    config: Any = tomlkit.parse(content)
    del config["inference"]["plan"]
    config["inference"].update(mechanisms=["piecewise"], epsilons=[1, 2, 3, 4, 6])
    config["training"] = {"enabled": False}
    config["gate"].update(mechanism="piecewise", epsilon=2)
    return tomlkit.dumps(config).encode()


def write_without_loss(folder: Path, contents: dict[str, bytes]) -> None:
    """Write files, refusing to replace any that the user has made or changed.

    The hashes of what earlier demos wrote are kept in `.demo-files`.
    """
    record = folder / ".demo-files"
    earlier = set(record.read_text().split()) if record.is_file() else set()
    known = earlier | set(map(_hash, contents.values()))
    present = (name for name in contents if (folder / name).exists())
    if changed := [name for name in present if _hash((folder / name).read_bytes()) not in known]:
        raise InputError(
            f"The demo would overwrite your {listing(changed)} in {folder}. Choose another folder "
            "with --out, or audit the files as they are with `ldpaudit run`."
        )
    write_files(folder, {record.name: "\n".join(sorted(known)).encode(), **contents})


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
