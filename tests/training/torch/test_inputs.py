import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import ldpaudit
from ldpaudit import Auditor, Inference, InputError, Training
from ldpaudit.cli import app
from ldpaudit.data.loading import with_images
from ldpaudit.data.rows import Rows
from ldpaudit.data.tables import as_table
from tests.training.torch.setups import network, points

QUICK = Training(runs=1, epsilons=4, epochs=10, learning_rate=0.03)
CONFIG = """\
model = { path = "model.pt" }
training = { runs = 1, epsilons = 4, epochs = 30, learning_rate = 0.03 }
[data]
test = "faces/table.csv"
label = "y"
groups = ["site"]
split = "part"
images = "file"
image_size = [4, 6]
"""


def reader():
    return nn.Sequential(nn.Conv2d(3, 2, (4, 6)), nn.Flatten())


@pytest.fixture
def table(tmp_path):
    (folder := tmp_path / "faces").mkdir()
    rows = np.arange(24)
    for row in rows:
        colour = (255, 51, 0) if row % 2 else (0, 51, 255)
        Image.new("RGB", (8 + row % 3, 5), colour).save(folder / f"{row}.png")
    columns = {"file": [f"{row}.png" for row in rows], "y": rows % 2, "site": rows % 3}
    frame = pd.DataFrame(columns | {"part": np.where(rows < 12, "test", "train")})
    frame.to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def test_a_dataset_is_audited_as_its_arrays_are():
    arrays = dict(zip(("x", "y", "group"), points().values(), strict=True))
    dataset = TensorDataset(*map(torch.tensor, arrays.values()))
    by_dataset = Auditor(network(), dataset, train=dataset, label="y", groups="group")
    by_arrays = Auditor(network(), arrays, train=arrays, label="y", groups="group", features=["x"])
    assert by_dataset.run(training=QUICK).training == by_arrays.run(training=QUICK).training


def test_a_dataset_of_other_items_is_refused():
    dataset = TensorDataset(torch.zeros(4, 2))
    with pytest.raises(InputError, match=r"item 0 is not \(x, y\)"):
        Auditor(network(), dataset, train=dataset, label="y")


def test_without_private_columns_only_labels_are_audited():
    data = points()["x"], points()["y"]
    auditor = Auditor(network(), data, train=data, label="y")
    result = auditor.run(training=QUICK)
    assert [(s.stage, s.reason[:17]) for s in result.skipped] == [
        ("inference", "no private column")
    ]
    assert result.training[0].epsilon_by_column == {"y": 4}
    with pytest.raises(InputError, match="Inference is asked for"):
        auditor.run(Inference(epsilons=1), QUICK)
    with pytest.raises(InputError, match="Declare one"):
        auditor.utility("rr", 1)
    with pytest.raises(InputError, match="no column is named"):
        Auditor(network(), data, label="y")


def test_images_keep_their_dtype_and_are_not_compared(monkeypatch):
    images = np.zeros((40, 3, 16, 16), np.uint8)
    read = as_table((images, np.arange(40) % 2), "test", ["y", "x"])
    frame = read.frame[read.layout.columns(["x"])]
    assert set(frame.dtypes) == {np.dtype(np.uint8)}
    monkeypatch.delattr(pd, "factorize")
    assert len(Rows(frame, np.zeros(40, int), {}, read.layout.pixels).patterns([])[0]) == 40


def test_image_arrays_count_in_the_hash():
    def digest(pixel):
        images = np.zeros((40, 3, 16, 16), np.uint8)
        images[39, 2, 15, 15] = pixel
        data = {"x": images, "y": np.arange(40) % 2, "colour": np.array(["red", "blue"] * 20)}
        module = nn.Sequential(nn.Flatten(), nn.Linear(768, 2))
        auditor = Auditor(module, data, train=data, label="y", features=["x"], groups="colour")
        return auditor.run(training=QUICK).provenance.hashes["test"]

    assert digest(0) == digest(0) != digest(1)


def test_image_files_become_floats_with_channels_first(table):
    read, _ = with_images(as_table(table, "test"), "file", (4, 6), 3)
    pixels = read.frame[read.layout.columns(["file"])].to_numpy().reshape(24, 3, 4, 6)
    assert read.layout.shapes["file"] == (3, 4, 6)
    np.testing.assert_allclose(pixels[:2, :, 3, 5], [[0, 0.2, 1], [1, 0.2, 0]], atol=1e-6)


def test_sixteen_bit_images_are_scaled_not_clipped(table):
    Image.fromarray(np.full((5, 8), 13107, np.uint16)).save(table.parent / "0.png")
    read, _ = with_images(as_table(table, "test"), "file", (4, 6), 1)
    assert read.frame["file[0,0,0]"][0] == pytest.approx(0.2)


def test_the_command_audits_image_files_and_hashes_them(table, tmp_path):
    torch.save(reader(), tmp_path / "model.pt")
    (config := tmp_path / "audit.toml").write_text(CONFIG)

    def run():
        options = ["--trust-model", "--format", "json", "--out", str(tmp_path / "out")]
        CliRunner().invoke(app, ["run", str(config), *options], catch_exceptions=False)
        return ldpaudit.load(next((tmp_path / "out").glob("*.json")))

    first = run()
    assert (first.setup.features, first.setup.train_rows) == (["file"], 12)
    assert first.training[0].accuracy.clean == 1
    Image.new("RGB", (8, 5)).save(table.parent / "23.png")
    assert run().provenance.hashes["test"] != first.provenance.hashes["test"]


def test_faulty_images_are_named(table):
    keywords = {"label": "y", "split": "part", "images": "file"}
    with pytest.raises(InputError, match="Set `image_size`"):
        Auditor(reader(), table, **keywords)
    (table.parent / "2.png").unlink()
    (table.parent / "3.png").write_text("no image")
    with pytest.raises(InputError, match=r"(?s)2\.png does not exist.*3\.png cannot be read"):
        Auditor(reader(), table, image_size=(4, 6), **keywords)
