"""The data and networks of `paper_images.py`, whose docstring describes the files.

A data set is a dict of arrays: `x`, float32 images in [0, 1] of shape (n, 3, side, side); `y`,
labels 0 and 1; and the group, as words.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Arrays = dict[str, np.ndarray]

NETWORKS = ("resnet18", "vgg16", "densenet169", "small")
_FACE_NAME = re.compile(r"\d+_(?P<gender>[01])_(?P<race>[0-4])_\d+\.")


def ci_mnist(folder: Path, rows: int = 50_000, seed: int = 0) -> Arrays:
    """White digits on a `colour` that is blue for 20% of even and 60% of odd ones, else red.

    The label is 1 for an odd digit. The images are MNIST's first, padded to 32×32.
    """
    with np.load(Path(folder) / "mnist.npz") as file:
        grey, odd = file["x_train"][:rows], file["y_train"][:rows].astype(np.int64) % 2
    rng, blue = np.random.default_rng(seed), np.zeros(len(odd), dtype=bool)
    for parity, share in enumerate((0.2, 0.6)):
        members = np.flatnonzero(odd == parity)
        blue[rng.permutation(members)[: round(share * len(members))]] = True
    images = np.zeros((len(odd), 3, 32, 32), dtype=np.float32)
    images[:, :, 2:30, 2:30] = grey[:, None] / np.float32(255)
    images[blue, 2] = images[~blue, 0] = 1
    return {"x": images, "y": odd, "colour": np.where(blue, "blue", "red")}


def utkface(
    folder: Path, rows: int | None = None, side: int = 32, seed: int = 0
) -> tuple[Arrays, dict[str, int]]:
    """Up to `rows` faces in random order, and the counts of files left out, by reason.

    The label is the gender code, and the group `race` is white (code 0) or non-white.
    """
    faces = Path(folder) / "UTKFace"
    files = sorted(file for file in faces.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    named = [(file, fields) for file in files if (fields := _FACE_NAME.match(file.name))]
    left_out = {"malformed name": len(files) - len(named), "unreadable": 0}
    images, genders, races = [], [], []
    # Names start with the age, so the first files in name order would be no fair sample.
    for at in np.random.default_rng(seed).permutation(len(named)):
        if len(images) == rows:
            break
        file, fields = named[at]
        try:
            with Image.open(file) as image:
                images.append(np.asarray(image.convert("RGB").resize((side, side))))
        except OSError:
            left_out["unreadable"] += 1
            continue
        genders.append(int(fields["gender"]))
        races.append("white" if fields["race"] == "0" else "non-white")
    if not images:
        raise ValueError(f"no readable image named age_gender_race_date.jpg in {faces}")
    pixels = np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2)) / np.float32(255)
    return {"x": pixels, "y": np.array(genders), "race": np.array(races)}, left_out


def split(data: Arrays, seed: int = 0) -> tuple[Arrays, Arrays]:
    """80% of the rows for training and 20% for testing."""
    order = np.random.default_rng(seed).permutation(len(data["y"]))
    train, test = np.split(order, [round(0.8 * len(order))])
    return {k: v[train] for k, v in data.items()}, {k: v[test] for k, v in data.items()}


def network(name: str) -> Any:
    """An untrained network with two outputs. All but `small` are torchvision's."""
    from torch import nn

    if name == "small":
        return nn.Sequential(
            nn.Conv2d(3, 8, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(6),
            nn.Flatten(),
            nn.Linear(16 * 6 * 6, 2),
        )
    try:
        from torchvision.models import get_model
    except (ImportError, RuntimeError) as error:  # RuntimeError: built for another torch.
        raise ImportError(
            f"{name} needs a torchvision that matches your torch ({error}). Install the two "
            "together, or choose the network `small`"
        ) from error
    return get_model(name, weights=None, num_classes=2)
