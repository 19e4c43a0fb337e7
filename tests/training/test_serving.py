"""Noise at both ends, and the model without the private columns, against plain loops."""

import math
import re
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from typer.testing import CliRunner

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training
from ldpaudit.cli import app
from ldpaudit.cli.config import Config
from ldpaudit.errors import Problems
from ldpaudit.report.pages import render_html
from tests.parallel.audits import numbers

OFF = Inference(enabled=False)
INPUTS = ["x", "c", "open"]
PRIVATE = {"x": Numeric(0, 1), "c": Categorical([0, 1])}
RUNS = 6


def people(rows, seed):
    rng = np.random.default_rng(seed)
    x, c, known = rng.random(rows), rng.integers(2, size=rows), rng.integers(3, size=rows) - 1.0
    y = 8 * (x - 0.5) + 2 * (c - 0.5) + 1.5 * known + rng.logistic(size=rows) > 0
    return pd.DataFrame({"x": x, "c": c, "open": known, "y": y.astype(int)})


TRAIN, TEST = people(2000, 0), people(3000, 1)


def audit(model=None, gate=None, private=PRIVATE, data=None, **training):
    model = model or LogisticRegression().fit(TRAIN[INPUTS], TRAIN.y)
    given = {"test": TEST, "train": TRAIN, "groups": ["c"], "features": INPUTS} | (data or {})
    auditor = Auditor(model, label="y", private=private, **given)
    defaults = {"settings": "features", "serve": "private", "epsilons": 2, "runs": RUNS}
    return auditor.run(OFF, Training(**defaults | training), gate, jobs=1)


@cache
def compared():
    gate = Gate(serve="private", max_accuracy_loss=0.1, max_total_epsilon=False)
    return audit(gate=gate, serve=["clean", "private"], epsilons=[0.05, 8])


def codes(result):
    return {finding.code: finding for finding in result.findings}


def randomised(table, rng):
    """Laplace noise on x and randomized response on c, each at ε = 2."""
    x = np.clip(table.x + rng.laplace(0, 1 / 2, len(table)), 0, 1)
    flips = rng.random(len(table)) < 1 / (1 + math.e**2)
    return table.assign(x=x, c=table.c ^ flips)


def with_estimator(blank):
    def fit(table, columns):
        model = clone(blank).fit(table[columns], table.y)
        return lambda rows: model.predict(rows[columns])

    return clone(blank).fit(TRAIN[INPUTS], TRAIN.y), fit, {}


def with_torch():
    import torch

    def fit(table, columns):
        torch.manual_seed(0)
        module = torch.nn.Linear(len(columns), 2)
        inputs, labels = torch.tensor(table[columns].to_numpy("f4")), torch.tensor(table.y.values)
        optimiser = torch.optim.Adam(module.parameters(), 0.2)
        for _ in range(60):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs), labels).backward()
            optimiser.step()
        return lambda rows: module(torch.tensor(rows[columns].to_numpy("f4"))).argmax(1).numpy()

    loop = {"epochs": 60, "batch_size": len(TRAIN), "learning_rate": 0.2, "device": "cpu"}
    return torch.nn.Linear(3, 2), fit, loop


@pytest.mark.parametrize(
    "kind",
    [
        lambda: with_estimator(LogisticRegression()),
        lambda: with_estimator(LGBMClassifier(n_estimators=20, num_leaves=6, n_jobs=1, verbose=-1)),
        with_torch,
    ],
    ids=["linear", "lightgbm", "torch"],
)
def test_the_five_figures_agree_with_a_plain_loop(kind):
    model, fit, keys = kind()
    clean, by_hand, rng = fit(TRAIN, INPUTS), [], np.random.default_rng(5)
    for _ in range(RUNS):
        noisy, served = fit(randomised(TRAIN, rng), INPUTS), randomised(TEST, rng)
        by_hand.append([p == TEST.y for p in (clean(served), noisy(TEST), noisy(served))])
    serving, training, both = np.mean(by_hand, axis=0)
    without = (fit(TRAIN, ["open"])(TEST) == TEST.y).mean()

    result = audit(model, mechanisms="laplace", serve=["clean", "private"], **keys)
    served_clean, deployed = result.training
    # About three standard errors of the difference between two means of six runs.
    found = [deployed.one_end.serving, deployed.one_end.training, deployed.accuracy.private]
    expected = [serving.mean(), training.mean(), both.mean()]
    assert [estimate.value for estimate in found] == pytest.approx(expected, abs=0.012)
    assert served_clean.accuracy.private == deployed.one_end.training
    assert deployed.accuracy.clean == pytest.approx((clean(TEST) == TEST.y).mean(), abs=0.005)
    assert result.without.accuracy.private.value == pytest.approx(without, abs=1e-9)
    assert deployed.gain.value == pytest.approx(deployed.accuracy.private.value - without)
    groups = [group.accuracy_private for group in deployed.groupings["c"].groups]
    assert groups == pytest.approx([both[TEST.c == c].mean() for c in (0, 1)], abs=0.017)


def test_no_gain_names_what_is_not_surely_better():
    result = compared()
    low, high = (c for c in result.training if c.serve == "private")
    assert codes(result)["no_gain"].fields["candidates"] == [low.name]
    assert high.gain.lower > 0.1
    assert (result.without.epsilon_total, result.without.fill_by_column.keys()) == (0, {"x", "c"})
    # The two models agree on most rows, which only a paired interval can use.
    accuracy = low.accuracy.private
    assert low.gain.upper - low.gain.lower < accuracy.upper - accuracy.lower


def test_serving_clean_is_the_same_with_or_without_the_other():
    alone = audit(serve="clean", epsilons=[0.05, 8])
    assert (alone.without.runs, compared().without.runs) == (1, RUNS)
    assert alone.without.accuracy.private == compared().without.accuracy.private
    # Only the candidates that the gate judges have the metrics of scores.
    with_other = [c.model_dump() for c in compared().training if c.serve == "clean"]
    for first, second in zip(alone.training, with_other, strict=True):
        assert numbers(first.model_dump() | {"scored_rows": None}) == numbers(second)
    assert len({candidate.id for candidate in compared().training}) == 4


def test_auto_keeps_the_noisy_features_for_a_model_that_will_get_them():
    result = audit(settings=["features", "both"], serve=["clean", "private"], runs=1)
    assert [(c.serve, c.correction) for c in result.training] == [
        ("clean", "reconstruct"),
        ("private", "none"),
        ("clean", "reconstruct"),
        ("private", "forward"),
    ]
    none, rebuilt = audit(correction=["none", "reconstruct"], epsilons=1).training
    assert none.accuracy.private.value > rebuilt.accuracy.private.value + 0.02


def test_the_gate_selects_by_serve(tmp_path):
    result = compared()
    assert {check.serve for check in result.checks} == {"private"}
    frame = result.to_frame()
    assert frame.verdict.notna().tolist() == (frame.serve == "private").tolist()
    assert [(a.serve, a.epsilon) for a in result.advice.training][1] == ("private", 8)
    result.save(tmp_path, "json")
    flags = ["--serve", "clean", "--out", str(tmp_path / "again"), "--format", "json"]
    CliRunner().invoke(app, ["gate", str(tmp_path), *flags], catch_exceptions=False)
    again = ldpaudit.load(tmp_path / "again")
    assert {check.serve for check in again.checks} == {"clean"}
    assert again.without == result.without


def test_a_config_names_a_plan_and_resumes_from_checkpoints(tmp_path):
    model = LogisticRegression().fit(TRAIN[INPUTS], TRAIN.y)
    auditor = Auditor(model, TEST, train=TRAIN, label="y", private=PRIVATE)
    auditor.plan("piecewise", epsilon=2).save(tmp_path / "plan.json")
    (config := tmp_path / "audit.toml").write_text(
        '[training]\nplan = "plan.json"\nserve = "private"\nruns = 2\n'
    )
    training = Config(config, Problems()).training
    first, again = (auditor.run(OFF, training, checkpoints=tmp_path / "kept") for _ in range(2))
    assert (first.training, first.without) == (again.training, again.without)
    (planned,), (standard,) = first.training, audit(mechanisms="piecewise").training
    assert planned.name == "training, features by plan, ε = 4, correction none, served private"
    assert planned.accuracy.private.value == pytest.approx(
        standard.accuracy.private.value, abs=0.015
    )
    assert planned.name in section(first)


def test_a_gate_for_serving_that_was_not_audited_is_refused():
    with pytest.raises(InputError, match="serve = 'private' matches no training candidate"):
        audit(gate=Gate(serve="private"), serve="clean")
    with pytest.raises(InputError, match="serve needs the training stage"):
        Auditor(lambda t: t.c, TEST, label="y", private=PRIVATE).run(gate=Gate(serve="private"))
    with pytest.raises(InputError, match="serve: no private column"):
        audit(private=None, settings="labels")


def test_a_label_is_not_served():
    result = audit(settings="labels", serve=["clean", "private"], runs=2)
    clean, private = result.training
    assert (private.accuracy, private.gain) == (clean.accuracy, None)
    assert "labels_served_clean" in codes(result)


def test_with_every_input_private_the_baseline_answers_the_commonest_class():
    train = TRAIN[(TRAIN.y == 1) | (TRAIN.c == 0)]
    model, data = GaussianNB().fit(train[["x", "c"]], train.y), {"features": ["x", "c"]}
    result = audit(model, data=data | {"train": train}, runs=1)
    assert result.without.accuracy.private.value == pytest.approx(TEST.y.mean())


def test_with_every_input_private_the_baseline_follows_the_threshold():
    train = TRAIN[(TRAIN.y == 1) | (TRAIN.c == 0)]
    model, data = GaussianNB().fit(train[["x", "c"]], train.y), {"features": ["x", "c"]}
    result = audit(model, data=data | {"train": train, "threshold": 0.9}, runs=1)
    assert result.without.accuracy.private.value == pytest.approx(1 - TEST.y.mean())


def test_the_baseline_is_never_shown_a_private_value():
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(TRAIN[["c", "open"]], TRAIN.y)
    result = audit(model, private={"c": PRIVATE["c"]}, data={"features": ["c", "open"]}, runs=1)
    usual = TRAIN.groupby("open").y.mean().round()
    expected = (TEST.open.map(usual) == TEST.y).mean()
    assert result.without.accuracy.private.value == pytest.approx(expected)


def refusing_constants(table):
    if len(table) == len(TRAIN) and table.x.nunique() == 1:
        raise ValueError("x has no variance")
    return table


def test_a_model_that_refuses_constants_gets_random_values():
    model = make_pipeline(FunctionTransformer(refusing_constants), LogisticRegression())
    result = audit(model.fit(TRAIN[INPUTS], TRAIN.y), runs=2)
    assert "x has no variance" in codes(result)["without_random_values"].message
    assert result.without.fill_by_column == {}
    expected = compared().without.accuracy.private.value
    assert result.without.accuracy.private.value == pytest.approx(expected, abs=0.015)


def section(result):
    page = render_html(result, folded_parts=True)
    return re.search(r'<section id="both-ends">.*?</section>', page, re.DOTALL)[0]


def test_the_report_draws_five_rows_or_says_what_it_assumed():
    result = compared()
    best = result.training[-1]
    figures = [best.accuracy.clean, best.one_end.serving.value, best.one_end.training.value]
    figures += [best.accuracy.private.value, result.without.accuracy.private.value]
    text = section(result)
    assert re.findall(r"<td>(0\.\d{3})", text)[:5] == [f"{figure:.3f}" for figure in figures]
    dots = [float(place) for place in re.findall(r'<b style="left:([\d.]+)%', text)]
    assert np.corrcoef(dots, figures)[0, 1] > 0.9999
    assert (text.count("no significant gain"), text.count("significantly better")) == (1, 1)
    assert "assume" not in text
    assert "assume that the served rows are clean." in section(audit(serve="clean", runs=1))
    auditor = Auditor(lambda t: t.c, TEST[:100], label="y", private={"c": PRIVATE["c"]})
    assert "assume that the training data was clean" in section(auditor.run(Inference(epsilons=1)))


def test_the_example_prints_the_table(tmp_path, capsys):
    TEST.to_csv(table := tmp_path / "people.csv", index=False)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/both_ends.py"))["main"]
    main([str(table), "--label", "y", "--private", "x", "c", "--runs", "2"])
    figures = dict(re.findall(r"(?m)^(.+?) +(0\.\d{3})$", capsys.readouterr().out))
    assert len(figures) == 5
    assert figures["clean / clean"] > figures["noisy / noisy"] > figures["clean / noisy"]
