import math
import tomllib
from functools import partial
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, Training
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.report.advice import describe_recommendation
from tests.inference.stroke import REFERENCE, logistic_model
from tests.models.people import NO_DESIGN

# With every default off, a test's own target is all that steers the search.
NO_DEFAULTS = {figure.key: False for figure in Gate().metrics()} | {
    "accept": dict.fromkeys(["below_majority", "input_without_effect"], "Not under test.")
}
UNIT = {"a": Numeric(0, 1), "b": Numeric(0, 1)}


def test_the_stroke_model_needs_about_half_of_the_even_split(shared_data):
    table = pd.read_csv(shared_data("stroke_prepared.csv.gz"))
    model, private = logistic_model(), {"age": Numeric(0, 1), "bmi": Numeric(0, 1)}
    auditor = Auditor(model, table, label="stroke", private=private)
    found = auditor.run(gate=Gate(min_utility=0.95, **NO_DEFAULTS), design=NO_DESIGN).recommendation
    assert found.epsilon_total <= 0.6 * found.even_split_total <= 7.2
    assert sum(found.epsilon_by_column.values()) == pytest.approx(found.epsilon_total)
    assert (found.verdict, found.delta_total) == ("pass", 0)

    rng, rows = np.random.default_rng(0), table[REFERENCE["columns"]]
    noisy = rows.loc[rows.index.repeat(1000)]
    for name, epsilon in found.epsilon_by_column.items():
        t = noisy[name].clip(0, 1).to_numpy()
        mechanism = MECHANISMS[found.mechanism]
        noisy[name] = (
            mechanism(epsilon=epsilon).sample(t, rng) if epsilon else found.fill_by_column[name]
        )
    kept = (model.predict(noisy) == np.repeat(model.predict(rows), 1000)).mean()
    assert kept == pytest.approx(found.utility.average.value, abs=0.001)
    assert found.utility.population.lower >= 0.95


def table_of(rng, slopes, rows=60):
    table = pd.DataFrame(rng.random((rows, 2)), columns=["a", "b"])
    score = (table - 0.5) @ slopes
    return table.assign(y=(score > score.median()).astype(int))


@pytest.mark.parametrize("seed", range(6))
def test_it_is_never_worse_than_an_audited_candidate_of_the_gates_mechanism(seed):
    rng, target = np.random.default_rng(seed), [0.7, 0.8, 0.85][seed % 3]
    table = table_of(rng, rng.normal(size=2))
    model = DecisionTreeClassifier(max_depth=3).fit(table[["a", "b"]], table.y)
    inference = Inference(
        mechanisms=["rr", "piecewise"], epsilons=np.arange(1, 21) / 2, regions=False
    )
    result = Auditor(model, table, label="y", private=UNIT).run(
        inference,
        gate=Gate(mechanism="piecewise", min_utility=target, **NO_DEFAULTS),
        design=NO_DESIGN,
    )
    passing = [check.epsilon_total for check in result.checks if check.verdict == "pass"]
    assert result.recommendation.epsilon_total <= min(passing)
    assert result.recommendation.utility.population.lower >= target


def test_it_holds_for_fresh_rows():
    """The truth is the recommended rule's utility over a fine grid of all possible people."""
    grid = pd.DataFrame(np.indices((40, 40)).reshape(2, -1).T / 40 + 1 / 80, columns=["a", "b"])
    grid["y"] = 1 * ((grid.a > 0.6) | ((grid.b > 0.8) & (grid.a > 0.2)))
    model = DecisionTreeClassifier().fit(grid[["a", "b"]], grid.y)
    inference = Inference(mechanisms=["piecewise", "laplace"], epsilons=2, regions=False)
    gate, truths = Gate(min_utility=0.88, **NO_DEFAULTS), []
    everyone = Auditor(model, grid, label="y", private=UNIT)
    for seed in range(20):
        table = grid.sample(500, replace=True, random_state=seed)
        auditor = Auditor(model, table, label="y", private=UNIT, seed=seed)
        lines = tomllib.loads(
            auditor.run(inference, gate=gate, design=NO_DESIGN).recommendation.toml
        )
        (found,) = everyone.run(Inference(**lines["inference"], regions=False)).inference
        truths.append(found.utility.average.value)
    assert sum(truth < 0.88 for truth in truths) <= 1
    assert np.median(truths) < 0.92


def test_a_constant_is_found_where_it_does_as_well_as_collecting(tmp_path):
    table = table_of(np.random.default_rng(0), [1, 0], rows=2000)
    table["y"] = 1 * (table.a > 0.97)
    model = DecisionTreeClassifier().fit(table[["a", "b"]], table.y)
    auditor = Auditor(model, table, label="y", private=UNIT)
    result = auditor.run(gate=Gate(min_utility=0.95, **NO_DEFAULTS))
    assert (result.recommendation.epsilon_total, result.recommendation.verdict) == (0, "pass")
    assert f"{result.recommendation.fill_by_column['a']:g} for a" in str(result)
    guarded = auditor.run(gate=Gate(min_utility=0.95, **NO_DEFAULTS | {"max_recall_loss": "auto"}))
    assert guarded.recommendation.recall_loss.value <= 0.1 < result.recommendation.recall_loss.value
    for option in result.advice.without_column.values():
        assert (option.epsilon_total, option.meets_targets) == (0, True)
    lines = tomllib.loads(result.recommendation.toml)
    adopted = auditor.run(
        Inference(**lines["inference"]), gate=Gate(**NO_DEFAULTS, **lines["gate"])
    )
    assert adopted.inference[0].epsilon_total == 0
    adopted.save(tmp_path, "html")
    assert "total ε = 0 per person" in (tmp_path / "report.html").read_text()
    strict = auditor.run(gate=Gate(min_utility=0.95, min_class_utility=0.5, **NO_DEFAULTS))
    assert strict.recommendation.epsilon_by_column["a"] > 0


@pytest.mark.parametrize("opaque", [False, True])
def test_an_unused_column_is_not_collected_and_the_lines_adopt_the_answer(opaque):
    table = table_of(np.random.default_rng(0), [1, 0], rows=1500)
    tree = DecisionTreeClassifier().fit(table[["a", "b"]], table.y)
    model = (lambda frame: tree.predict(frame)) if opaque else tree
    gate, inference = (
        Gate(min_utility=0.9, **NO_DEFAULTS),
        Inference(mechanisms="laplace", regions=False),
    )
    auditor = Auditor(model, table, label="y", private=UNIT)
    result = auditor.run(inference, gate=gate, design=NO_DESIGN)
    found, gaps = result.recommendation, np.abs(table.a - tree.tree_.threshold[0])
    totals = np.arange(1, 400) / 10
    least = totals[np.argmax(stats.laplace.cdf(np.outer(totals, gaps)).mean(axis=1) >= 0.9)]
    assert found.epsilon_by_column["b"] == 0
    assert least <= found.epsilon_total <= least * 1.35
    assert not result.advice.without_column["a"].meets_targets

    lines = tomllib.loads(found.toml)
    adopted = auditor.run(
        Inference(**lines["inference"]),
        gate=Gate(min_utility=0.9, **NO_DEFAULTS, **lines["gate"]),
        design=NO_DESIGN,
    )
    assert adopted.verdict == "pass"
    assert adopted.inference[0].utility == found.utility


def test_the_lines_change_nothing_about_training():
    table = table_of(np.random.default_rng(0), [1, 0], rows=600)
    model = DecisionTreeClassifier(max_depth=1).fit(table[["a", "b"]], table.y)
    auditor = Auditor(model, table, train=table, label="y", private=UNIT)
    training = Training(settings="both", epsilons=[0.01, 4], runs=3)
    limits = NO_DEFAULTS | {"epsilon": 4, "max_accuracy_loss": 0.3}
    first = auditor.run(
        Inference(mechanisms="piecewise"), training, Gate(**limits), design=NO_DESIGN, jobs=1
    )
    lines = tomllib.loads(first.recommendation.toml)
    assert lines.keys() == {"inference", "gate"}
    second = auditor.run(
        Inference(**lines["inference"]),
        training,
        Gate(**limits | lines["gate"]),
        design=NO_DESIGN,
        jobs=1,
    )
    assert second.training == first.training
    trained = [[c for c in result.checks if c.stage == "training"] for result in (first, second)]
    assert trained[0] == trained[1] != []
    assert second.inference[0].id == first.recommendation.id


def test_only_a_pass_is_to_be_deployed():
    table = table_of(np.random.default_rng(0), [1, 0], rows=600)
    auditor = Auditor(lambda f: (f.a > 0.5) * 1, table, label="y", private={"a": UNIT["a"]})
    rr, gates = Inference(mechanisms="rr"), [Gate(min_utility=0.8, **g) for g in (NO_DEFAULTS, {})]
    results = [auditor.run(rr, gate=gate, design=NO_DESIGN) for gate in gates]
    assert [result.recommendation.verdict for result in results] == ["pass", "inconclusive"]
    assert ["deploy" in str(result) for result in results] == [True, False]

    outdone = str(auditor.run(rr, gate=gates[0]))
    assert "deploy" not in outdone
    assert "needs more ε than the plan" in outdone
    assert "A plan designed for this model" in outdone


def test_the_limit_in_the_way_is_the_one_that_blocks():
    table = table_of(np.random.default_rng(0), [1, 0], rows=3000)
    table["g"] = np.where(table.b > 0.5, "A", "B")
    auditor = Auditor(
        lambda f: (f.a > np.where(f.g == "A", 0.2, 0.8)) * 1,
        table,
        label="y",
        positive=1,
        groups=["g"],
        private={"a": UNIT["a"]},
    )
    gate = Gate(min_utility=0.9, min_selection_ratio=0.8)
    result = auditor.run(Inference(mechanisms="rr", regions=False), gate=gate, design=NO_DESIGN)
    assert result.recommendation is None
    assert "in the way is min_selection_ratio" in result.advice.note


def test_when_nothing_meets_the_target_the_limit_and_the_closest_are_named():
    table = table_of(np.random.default_rng(0), [1, 1])
    model = LogisticRegression(C=50).fit(table[["a", "b"]], table.y)
    result = Auditor(model, table, label="y", private=UNIT).run(
        Inference(mechanisms="laplace"),
        gate=Gate(min_worst_utility=0.99, min_utility=0.6, **NO_DEFAULTS),
        design=NO_DESIGN,
    )
    assert result.recommendation is None
    assert "min_worst_utility = 0.99" in result.advice.note
    assert result.advice.closest.utility.worst.value < 0.99


def test_a_failing_group_check_raises_the_recommended_epsilon():
    # Only group B's prediction rests on the private column, so its loss is the disparity.
    y = np.arange(4000) % 2
    table = pd.DataFrame({"c": y, "open": y, "g": np.repeat(["A", "B"], 2000), "y": y})
    auditor = Auditor(
        lambda frame: np.where(frame.g == "A", frame.open, frame.c),
        table,
        label="y",
        groups=["g"],
        private={"c": Categorical([0, 1])},
    )
    found = auditor.run(
        gate=Gate(min_utility=0.76, max_disparity=0.1), design=NO_DESIGN
    ).recommendation
    assert found.verdict != "fail"
    assert 1 / (1 + math.exp(found.epsilon_total)) == pytest.approx(0.1, abs=0.025)


def test_gaussian_is_offered_only_when_it_is_named_and_no_target_means_no_search():
    table = table_of(np.random.default_rng(0), [1, 0])
    auditor = Auditor(
        DecisionTreeClassifier().fit(table[["a", "b"]], table.y), table, label="y", private=UNIT
    )
    gate, run = Gate(min_utility=0.7, **NO_DEFAULTS), partial(auditor.run, design=NO_DESIGN)
    assert run(Inference(mechanisms="gaussian"), gate=gate).recommendation.delta_total == 1e-5
    assert run(gate=gate).recommendation.delta_total == 0
    assert "no target" in run().advice.note
    assert run(gate=Gate(min_utility=0.4, **NO_DEFAULTS)).recommendation.epsilon_total == 0


def test_training_gets_its_smallest_passing_epsilon_and_takes_an_uncollected_column():
    table = table_of(np.random.default_rng(0), [1, 0], rows=1500)
    model = LogisticRegression().fit(table[["a", "b"]], table.y)
    private = {"a": Numeric(0, 1), "b": Numeric(0, 1, collect=False)}
    result = Auditor(model, table, train=table, label="y", private=private).run(
        Inference(enabled=False),
        Training(
            settings=["labels", "features"], epsilons=[0.001, 3, 5], runs=8, correction="none"
        ),
        Gate(max_accuracy_loss=0.08, **NO_DEFAULTS),
    )
    assert [(a.setting, a.epsilon, a.epsilon_total) for a in result.advice.training] == [
        ("labels", 3, 3),
        ("features", 3, 3),
    ]


def test_relationship_gives_away_sex_and_noise_gives_away_nothing():
    adult = pd.read_csv(files("ldpaudit.demo") / "adult.csv.gz", nrows=4000)
    adult["coin"] = np.random.default_rng(0).integers(2, size=4000)
    private = {"sex": Categorical(["Female", "Male"]), "coin": Categorical([0, 1])}
    auditor = Auditor(
        lambda f: np.where(f.age > 45, ">50K", "<=50K"), adult, label="income", private=private
    )
    result = auditor.run(Inference(epsilons=1))
    sex, coin = result.exposure
    shares = pd.crosstab(adult.relationship, adult.sex, normalize="columns")
    assert (sex.proxies[0].column, sex.proxies[0].flagged) == ("relationship", True)
    assert sex.proxies[0].score == pytest.approx(shares.max(axis=1).sum() - 1, abs=0.02)
    assert coin.score < 0.08
    assert ["relationship" in f.message for f in result.findings if f.code == "proxy"] == [True]


def test_the_picture_shows_the_models_boundary_and_a_box_inside_one_class():
    table = table_of(np.random.default_rng(0), [1, 1])
    result = Auditor(lambda f: (f.a + f.b > 0.7) * 1, table, label="y", private=UNIT).run(
        Inference(mechanisms="rr", epsilons=1)
    )
    (first, second), classes = result.surface.axes, np.array(result.surface.classes)
    centres = (np.arange(48) + 0.5) / 48
    assert (classes == (np.add.outer(centres, centres) > 0.7)).all()
    assert (classes[np.ix_(first.box, second.box)] == classes[first.point, second.point]).all()
    assert centres[first.point] == pytest.approx(table.a.median(), abs=0.04)


@pytest.mark.parametrize("cell", [b"\xff", 1j, [1], None], ids=repr)
def test_odd_cells_in_other_columns_stop_neither_proxies_nor_the_picture(cell):
    table = table_of(np.random.default_rng(0), [1, 0], rows=200).assign(odd=[cell] * 200)
    auditor = Auditor(lambda f: (f.a > 0.5) * 1, table, label="y", private={"a": UNIT["a"]})
    result = auditor.run(Inference(mechanisms="rr", epsilons=1))
    assert result.exposure[0].score < 0.1
    assert result.surface.axes[0].column == "a"


def test_a_recommendation_to_collect_nothing_says_so():
    table = table_of(np.random.default_rng(0), [1, 0])
    auditor = Auditor(lambda f: (f.a > 0.5) * 1, table, label="y", private=["b"])
    result = auditor.run(Inference(mechanisms="rr"), gate=Gate(min_utility=0.9, **NO_DEFAULTS))
    assert "no private column is needed" in describe_recommendation(result)[0]
