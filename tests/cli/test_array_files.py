"""The command line on an `.npz` file."""

import json

import joblib
import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB

CONFIG = """\
[model]
path = "model.joblib"

[data]
test = "images.npz"
train = "images.npz"
label = "y{suffix}"
groups = ["site{suffix}"]

[private.x{suffix}]
range = [0, 255]

[inference]
mechanisms = ["piecewise"]
epsilons = [8]
regions = false

[training]
settings = ["both"]
epsilons = [8]
runs = 10

[gate]
max_total_epsilon = 80
"""


@pytest.fixture
def images(project):
    rng, labels = np.random.default_rng(0), np.arange(700) % 2
    x = (rng.integers(100, size=(700, 3, 3)) + 150 * labels[:, None, None]).astype(np.uint8)
    np.savez_compressed(
        project.folder / "images.npz",
        x_train=x[:300],
        y_train=labels[:300],
        x_test=x[300:],
        y_test=labels[300:],
        site_test=np.repeat([b"north", b"south"], 200),
    )
    joblib.dump(GaussianNB().fit(x.reshape(700, 9), labels), project.folder / "model.joblib")
    return project


@pytest.mark.parametrize("suffix", ["", "_test"])
def test_one_file_gives_the_test_and_the_training_set(images, suffix):
    images.config.write_text(CONFIG.format(suffix=suffix))
    outcome = images.run("json,html")
    assert outcome.exit_code == 0, outcome.output
    result = json.loads(images.files()["result.json"])
    assert (result["setup"]["test_rows"], result["setup"]["train_rows"]) == (400, 300)
    assert result["inference"][0]["epsilon_by_column"] == {f"x{suffix}": 72}
    assert result["training"][0]["epsilon_by_column"] == {f"x{suffix}": 72, f"y{suffix}": 8}
    groups = result["inference"][0]["groupings"][f"site{suffix}"]["groups"]
    assert [group["values"] for group in groups] == [["north"], ["south"]]
    page = images.files()["report.html"].decode()
    assert "ε per element" in page
    assert "per column" not in page


@pytest.mark.parametrize("label", ['label = "y"', ""])
def test_a_truncated_file_is_bad_input(images, label):
    images.config.write_text(CONFIG.format(suffix="").replace('label = "y"', label))
    path = images.folder / "images.npz"
    path.write_bytes(path.read_bytes()[:1000])
    outcome = images.run()
    assert outcome.exit_code == 2
    assert "cut short" in " ".join(outcome.output.split())
