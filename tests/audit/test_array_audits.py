"""Audits of arrays, against answers worked out by hand."""

import json
import math

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, InputError, Numeric, Training, load

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(120, 2, 4), dtype=np.uint8)
LABELS = (IMAGES[:, 1, 2] > 127).astype(int)
BYTES = {"x": Numeric(0, 255)}
QUICK = Inference(mechanisms=["laplace"], epsilons=[2], regions=False)


def majority(x):
    return (x.mean(axis=(1, 2)) > 0.5).astype(int)


@pytest.mark.parametrize(
    ("side", "domain", "budget", "basis"),
    [
        (3, Categorical([0, 1]), "per_column", "exact"),
        (3, Numeric(0, 1, levels=2), "total", "exact"),
        (7, Numeric(0, 1, levels=2), "per_column", "sampled"),
    ],
)
def test_the_mean_of_flipped_pixels_is_binomial(side, domain, budget, basis):
    size = side * side
    lit = np.array([1, size // 2 - 1, size // 2 + 1, size - 2])
    images = (np.arange(size) < lit[:, None]).astype(np.uint8).reshape(-1, side, side)
    auditor = Auditor(
        majority, (images, majority(images)), label="y", private={"x": domain}, budget=budget
    )
    found = auditor.utility("rr", size if budget == "total" else 1)
    keep, stay = math.e / (1 + math.e), np.arange(size + 1)
    above = np.array(
        [binom.pmf(stay, n, keep) @ binom.sf(size // 2 - stay, size - n, 1 - keep) for n in lit]
    )
    expected = np.where(lit > size / 2, above, 1 - above)
    assert set(found["basis"]) == {basis}
    assert ((found["lower"] - 1e-9 <= expected) & (expected <= found["upper"] + 1e-9)).all()


def one_pixel_module():
    torch = pytest.importorskip("torch")

    class OnePixel(torch.nn.Module):
        def forward(self, x):
            assert (x.dtype, x.shape[1:]) == (torch.float32, (2, 4))
            return x[:, 1, 2] - 127.5

    return OnePixel()


def one_pixel_function():
    def predict(x):
        x -= 127.5  # In place, which neither bytes nor a read-only view would allow.
        return (x[:, 1, 2] > 0).astype(int)

    return predict


def one_pixel_tree():
    return DecisionTreeClassifier().fit(np.outer([127, 128], np.arange(8) == 6), [0, 1])


@pytest.mark.parametrize("make", [one_pixel_module, one_pixel_function, one_pixel_tree])
def test_each_kind_of_model_gets_the_pixels_in_their_places(make):
    images = IMAGES[:10].copy()
    auditor = Auditor(make(), (images, LABELS[:10]), label="y", private=BYTES)
    found = auditor.utility("laplace", 3, precision=0.02)
    expected = 1 - np.exp(-3 * np.abs(images[:, 1, 2] - 127.5) / 255) / 2
    assert ((found["lower"] - 1e-6 <= expected) & (expected <= found["upper"] + 1e-6)).all()
    assert (found["upper"] - found["lower"]).max() <= 0.04
    assert (images == IMAGES[:10]).all()


@pytest.mark.parametrize(
    "model", [LogisticRegression(max_iter=500), GaussianNB(), lightgbm.LGBMClassifier(verbose=-1)]
)
def test_an_array_is_audited_like_a_table_of_its_elements(model):
    flat = IMAGES.reshape(120, 8) / 255
    model.fit(flat, LABELS)
    table = pd.DataFrame(flat, columns=list("abcdefgh")).assign(y=LABELS)
    arrays, training = (flat.reshape(120, 2, 4), LABELS), Training(epsilons=[2], runs=2)
    by_array, by_table = (
        Auditor(model, data, train=data, label="y", private=dict.fromkeys(names, Numeric(0, 1)))
        .run(QUICK, training, jobs=1)
        .to_frame()
        for data, names in ((arrays, "x"), (table, "abcdefgh"))
    )
    pd.testing.assert_frame_equal(by_array, by_table)
    assert by_array["epsilon_total"].tolist() == [16, 2, 16, 16, 18, 18]


def test_training_that_cannot_be_done_says_why():
    data = (np.tile(IMAGES, 25), LABELS)
    keywords = {"train": data, "label": "y", "private": BYTES}
    with pytest.raises(InputError, match="cannot be retrained"):
        Auditor(one_pixel_function(), data, **keywords).run(QUICK)
    auditor = Auditor(GaussianNB().fit(data[0].reshape(120, -1), LABELS), data, **keywords)
    with pytest.raises(InputError, match=r"needs about 10\^200 cells"):
        auditor.run(QUICK, Training(settings=["features"], correction="reconstruct"))


def test_an_array_is_one_entry_in_the_result_and_the_report(tmp_path):
    images = IMAGES.astype(float)
    images[:3, 0] = np.nan
    images[5:7, 0] = 300
    arrays = {"x": images, "age": RNG.random(120), "y": LABELS, "site": np.array(["n", "s"] * 60)}

    def predict(given):
        assert {name: a.shape[1:] for name, a in given.items()} == {"x": (2, 4), "age": ()}
        return (given["x"][:, 1, 2] > 127.5).astype(int)

    private = {"age": Numeric(0, 1, share=2)} | BYTES
    result = Auditor(
        predict, arrays, label="y", groups=["site"], private=private, budget="total"
    ).run(QUICK)
    (candidate,) = result.inference
    assert candidate.epsilon_by_column == {"age": 0.4, "x": 1.6}
    assert (candidate.epsilon_per_element, candidate.epsilon_total) == ({"x": 0.2}, 2)
    assert "each of the 8 elements on its own, at ε = 0.2 (1.6" in candidate.formulas["x"]
    assert result.setup.features == ["x", "age"]
    assert (result.setup.private["x"].elements, result.setup.private["x"].shape) == (8, [2, 4])
    about_x = [f.message for f in result.findings if "element of x" in f.message]
    assert len(about_x) == 2
    assert "missing in 3 of 120" in about_x[1]
    assert "in 2 of 120" in about_x[0]

    result.save(tmp_path, "json,html")
    page = (tmp_path / "report.html").read_text()
    assert "an array of 8 elements (2 × 4), each 0 to 255" in page
    assert "x[" not in page + json.dumps(result.to_dict())
    assert load(tmp_path / "result.json").to_dict() == result.to_dict()


def test_one_domain_is_inferred_for_all_elements_and_groups_go_by_position():
    groups = pd.Series(["a"] * 40 + ["b"] * 80, index=np.arange(120)[::-1])
    labels = np.where(np.arange(120) < 40, 1 - LABELS, LABELS)
    result = Auditor(
        one_pixel_function(), (IMAGES, labels), label="y", private=["x"], groups=groups
    ).run(QUICK)
    assert result.setup.private["x"].range == (IMAGES.min(), IMAGES.max())
    assert [finding.code for finding in result.findings].count("inferred_domain") == 1
    found = result.inference[0].groupings["group"].groups
    assert [(group.name, group.accuracy_clean) for group in found] == [("a", 0), ("b", 1)]


def test_a_module_gets_wide_rows_in_small_batches_of_its_dtype():
    torch = pytest.importorskip("torch")
    module, seen = torch.nn.Linear(5000, 2).double(), set()
    module.register_forward_pre_hook(lambda _, given: seen.add((len(given[0]), given[0].dtype)))
    Auditor(module, (RNG.random((300, 5000)), np.arange(300) % 2), label="y", private=["x"])
    assert {dtype for _, dtype in seen} == {torch.float64}
    assert 1 < max(rows for rows, _ in seen) < 100
