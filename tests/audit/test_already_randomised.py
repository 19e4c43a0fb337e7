"""Each person appears with every response at exactly its frequency, so the corrected figures must
equal those of the true values."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from ldpaudit import (
    Auditor,
    Categorical,
    Gate,
    Inference,
    InputError,
    Numeric,
    Plan,
    Training,
    load,
)
from ldpaudit.inference import stage as summary
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.search.recommend import Trials
from tests.models.people import NO_DESIGN

SEX, RACE = math.log(3), math.log(2)
RANDOMISED = {"sex": SEX, "race": {"epsilon": RACE, "categories": [0, 1, 2]}}
GROUPS = ["sex", "race", "town", ["sex", "race"], ["town", "sex"]]
INFERENCE = Inference(mechanisms="rr", epsilons=SEX)
EVERY_LIMIT = Gate(
    min_selection_ratio=0.1, max_recall_loss=0.9, max_recall_gap=0.9, max_false_positive_gap=0.9
)
# These describe single rows, or say how the others were obtained.
NOT_FIGURES = {"lower", "upper", "basis", "worst", "corrected", "small_group_gaps", "rare_rates"}
NOT_FIGURES |= {"private_limits", "accuracy_private_limits"}
# These are sampled, or withheld where a column was randomised.
OF_SCORES = ("auc", "brier", "scored_rows", "precision_", "few_selected")


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({n: rng.integers(k, size=rows) for n, k in (("sex", 2), ("race", 3))})
    table = table.assign(town=rng.choice(["a", "b"], rows), x=rng.random(rows).round(1))
    score = table.x + 0.3 * table.sex + 0.1 * table.race + rng.normal(0, 0.3, rows)
    return table.assign(y=(score > 0.75).astype(int), w=rng.uniform(1, 3, rows))


@pytest.fixture(scope="module")
def tables():
    """The true values, and the responses."""
    true = people(300)
    true["race"] = true.race.mask(np.arange(300) % 5 == 0)
    shifts = list(itertools.product([0, 0, 0, 1], [0, 0, 1, 2]))
    told = [true.assign(sex=(true.sex + s) % 2, race=(true.race + r) % 3) for s, r in shifts]
    return pd.concat([true] * 16, ignore_index=True), pd.concat(told, ignore_index=True)


def auditor(table, takes, *, black_box=False, **options):
    train = people(400, seed=1)
    model = LogisticRegression().fit(train[["x", *takes]], train.y)
    private = {"x": Numeric(0, 1, levels=4), "sex": Categorical([0, 1])}
    private["race"] = Categorical([0, 1, 2])
    if black_box or "race" in takes:
        options["features"] = ["x", *takes]
        model = (lambda fit: lambda frame: fit.predict(frame.fillna(1)))(model)
    private = {name: private[name] for name in ["x", *takes]}
    options = {"groups": GROUPS, "positive": 1, "private": private} | options
    return Auditor(model, table, label="y", **options)


def flat(record, path=()):
    if isinstance(record, dict | list):
        items = record.items() if isinstance(record, dict) else enumerate(record)
        kept = (
            (key, item)
            for key, item in items
            if key not in NOT_FIGURES and not str(key).startswith(OF_SCORES)
        )
        inner = (flat(item, (*path, key)) for key, item in kept)
        return {key: value for item in inner for key, value in item.items()}
    return {path: record}


def figures(candidate):
    return flat(candidate.model_dump())


def codes(result):
    return {finding.code for finding in result.findings}


@pytest.mark.parametrize("takes", [[], ["sex"], ["sex", "race"]])
def test_inference_gives_the_figures_of_the_true_values(tables, takes):
    true, told = tables
    stage = Inference(mechanisms="rr", epsilons=SEX, regions="race" not in takes)
    want = auditor(true, takes, weights="w").run(stage, jobs=1)
    got = auditor(told, takes, weights="w", already_randomised=RANDOMISED).run(stage, jobs=1)
    mine, theirs = got.inference[0], want.inference[0]
    # The noise swamps some classes of crossings, which then have no figures.
    known = {key: value for key, value in figures(mine).items() if value is not None}
    known = {key: value for key, value in known.items() if "swamped_classes" not in key}
    known = {key: v for key, v in known.items() if "sex & race" not in key or "groups" in key}
    assert len(known) > 400
    assert known == pytest.approx({key: figures(theirs)[key] for key in known}, abs=1e-9)
    assert got.setup.test_rows == want.setup.test_rows == len(true)
    assert not got.regions or got.regions.rows == want.regions.rows
    assert mine.utility.worst.lower - 1e-9 <= theirs.utility.worst.value
    assert theirs.utility.worst.value <= mine.utility.worst.upper + 1e-9
    assert (mine.utility.average.basis == "exact") == (not takes)
    said = [f.message for f in got.findings if f.code == "already_randomised"]
    assert sum("the deployed system is the candidate rr" in sentence for sentence in said) == len(
        takes
    )
    assert ("inferred_categories" in codes(got)) == (not takes)
    assert ("deployed_not_audited" in codes(got)) == ("race" in takes)


def test_what_does_not_depend_on_the_column_keeps_its_intervals(tables):
    plain, got = (
        auditor(tables[1], [], already_randomised=declared).run(INFERENCE, jobs=1).inference[0]
        for declared in (None, RANDOMISED)
    )
    assert (got.accuracy, got.utility) == (plain.accuracy, plain.utility)
    assert got.groupings["town"] == plain.groupings["town"]
    assert got.groupings["sex"] != plain.groupings["sex"]
    assert {getattr(group, "auc_private", None) for group in got.groupings["sex"].groups} == {None}


def test_training_gives_the_figures_of_the_true_values(tables):
    stages = Inference(enabled=False), Training(settings="both", epsilons=2, runs=3)
    gate = Gate(max_runs_over_limit=0.9)
    want, got = (
        auditor(
            table, ["sex"], train=people(400, 1), groups="sex", already_randomised=declared
        ).run(*stages, gate, jobs=1)
        for table, declared in zip(tables, (None, {"sex": SEX}), strict=True)
    )
    assert figures(got.training[0]) == pytest.approx(figures(want.training[0]), abs=1e-9)
    assert [c.verdict for c in got.checks if c.name == "max_runs_over_limit"] == ["inconclusive"]


def test_a_one_hot_answer_is_corrected_as_one_column(tables):
    def auditor_of(table, groups="sex", **options):
        table = table.assign(f=1 - table.sex, m=table.sex).drop(columns="sex")
        return Auditor(
            lambda frame: (frame.x + 0.3 * frame.m - 0.1 * frame.f > 0.6).astype(int),
            table,
            label="y",
            features=["x", "f", "m"],
            private={"sex": Categorical(["F", "M"], one_hot=["f", "m"])},
            groups=groups,
            **options,
        )

    want = auditor_of(tables[0]).run(INFERENCE, jobs=1).inference[0]
    got = auditor_of(tables[1], already_randomised={"sex": SEX}).run(INFERENCE, jobs=1).inference[0]
    assert figures(got) == pytest.approx(figures(want), abs=1e-9)
    with pytest.raises(InputError, match="Name the answer 'sex'"):
        auditor_of(tables[1], "m", already_randomised={"sex": SEX})


def test_chunks_and_files_give_the_same_figures_and_intervals(tables, tmp_path, monkeypatch):
    def run(source):
        audit = auditor(source, ["sex"], weights="w", already_randomised=RANDOMISED)
        result = audit.run(INFERENCE, jobs=1)
        candidate = result.inference[0]
        ends = [candidate.utility.worst, candidate.utility.population, candidate.accuracy_loss]
        ends += [grouping.selection_ratio.private for grouping in candidate.groupings.values()]
        found = [
            end for estimate in ends for end in (estimate.lower, estimate.value, estimate.upper)
        ]
        return [*found, result.setup.test_rows, result.regions.rows]

    told = tables[1]
    for number, (_, part) in enumerate(told.groupby("race", dropna=False)):
        part.to_parquet(tmp_path / f"{number}.parquet")
    whole = run(told)
    assert run(tmp_path) == pytest.approx(whole)
    monkeypatch.setattr(summary, "CHUNK_ROWS", 3301)
    assert run(told) == pytest.approx(whole)


def test_sampled_utility_covers_that_of_the_true_values(tables):
    true, told = (table[table.index % 300 < 40] for table in tables)
    options = Inference(mechanisms="laplace", epsilons=2, regions=False)
    want = auditor(true, ["sex"]).run(options, jobs=1).inference[0]
    sampled = auditor(told, ["sex"], black_box=True, already_randomised={"sex": SEX})
    got = sampled.run(options, jobs=1).inference[0]
    assert got.method == "sampling" != want.method
    assert got.utility.average.value == pytest.approx(want.utility.average.value, abs=0.01)
    assert got.utility.worst.lower <= want.utility.worst.value <= got.utility.worst.upper


def test_answers_by_row_are_for_the_rows_as_given(tables):
    told = tables[1].iloc[::40]
    accuracy = round(auditor(told, ["sex"]).run(INFERENCE, jobs=1).inference[0].accuracy.clean, 4)
    plain = auditor(told, ["sex"])
    audit = auditor(told, ["sex"], already_randomised={"sex": 0.5}, expected_accuracy=accuracy)
    pd.testing.assert_frame_equal(audit.utility("rr", 1), plain.utility("rr", 1))
    pd.testing.assert_frame_equal(audit.regions(), plain.regions())


def test_a_proxy_is_scored_against_the_true_values(tables):
    def score(table, **options):
        table = table.assign(x=(tables[0].sex * 0.4 + table.x * 0.6).round(1))
        audit = auditor(table, ["sex"], private={"sex": Categorical([0, 1])}, groups=(), **options)
        return audit.run(INFERENCE, jobs=1).exposure[0].score

    true = score(tables[0])
    assert score(tables[1]) < 0.6 * true
    assert score(tables[1], already_randomised={"sex": SEX}) == pytest.approx(true, abs=0.07)


def test_a_plan_is_judged_on_other_people_even_if_they_are_the_training_set(tables):
    told = tables[1].iloc[::4]
    audit = auditor(told, ["sex"], train=told, groups="sex", already_randomised={"sex": SEX})
    gate = Gate(min_utility=0.8)
    design = audit.run(INFERENCE, Training(enabled=False), gate, jobs=1).design
    assert (design.designed_on, design.design_rows + design.held_out_rows) == ("test", 1200)
    plan = Plan.model_validate(design.plan)
    adopted = audit.run(Inference(plan=plan, regions=False), Training(enabled=False), jobs=1)
    assert adopted.setup.test_rows == design.held_out_rows
    assert adopted.inference[0].accuracy == design.accuracy
    assert design.groupings["sex"].corrected


def test_a_person_chooses_or_judges_but_not_both(tables):
    audit = auditor(tables[1].iloc[:900], ["sex"], already_randomised={"sex": SEX}, groups="sex")
    result = audit.run(
        INFERENCE,
        gate=(gate := Gate(min_utility=0.8, max_recall_loss=False, max_total_epsilon=False)),
        design=NO_DESIGN,
        jobs=1,
    )
    assert result.recommendation.held_out_rows in (None, 600)
    stage = InferenceStage(audit._evaluator, audit._settings, INFERENCE)
    trials = Trials(stage, gate, result.setup, result.inference[0])
    index = audit._evaluator.subject.index
    assert not set(index[trials.choosing.rows]) & set(index[trials.held_out.rows])
    assert trials.held_out.people.weights.sum() == pytest.approx(600)


@pytest.mark.parametrize(("takes", "seed"), [([], 0), (["race"], 1)])
def test_a_swamped_group_is_neither_small_nor_passed(takes, seed, tmp_path):
    table, rng = people(1500, seed), np.random.default_rng(seed)
    true = np.where(np.arange(1500) < 35, 2, table.race % 2)
    table["race"] = np.where(rng.random(1500) < 0.364, true, rng.integers(3, size=1500))
    audit = auditor(table, takes, groups="race", already_randomised={"race": 1.0})
    result = audit.run(
        Inference(mechanisms="rr", epsilons=1, regions=False), gate=EVERY_LIMIT, jobs=1
    )
    rare = result.inference[0].groupings["race"].groups[2]
    assert (rare.swamped, rare.small, rare.accuracy_private) == (True, False, None)
    checks = [check for check in result.checks if check.grouping]
    assert {check.verdict for check in checks} == {"inconclusive"}
    assert all("swamps" in check.note for check in checks)
    assert not [name for name in result.advisory if "race = 2" in name]
    assert codes(result) & {"swamped_groups", "small_groups"} == {"swamped_groups"}
    result.save(tmp_path, formats=["html", "markdown", "json"])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "swamps “2”" in page
    assert ("with that ε for it is the deployed system" in page) == bool(takes)
    assert load(tmp_path / "result.json").verdict == result.verdict


def test_a_group_that_is_surely_small_stays_advisory():
    table = people(600).assign(race=[2] * 12 + [0, 1] * 294)
    audit = auditor(table, [], groups="race", already_randomised={"race": 9})
    groups = audit.run(INFERENCE, jobs=1).inference[0].groupings["race"].groups
    assert [(group.rows, group.small) for group in groups] == [(294, False)] * 2 + [(12, True)]


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ({"sex": 0}, {}, "epsilon"),
        ({"sex": "high"}, {}, "epsilon"),
        ({"sex": {"eps": 1}}, {}, "unknown key"),
        ({"sx": 1}, {}, "neither in `groups` nor an input"),
        ({"y": 1}, {}, "is the label"),
        ({"x": 1}, {}, "must be a private column with categories"),
        ({"sex": 1}, {"private": {"x": Numeric(0, 1)}}, "must be a private column"),
        ({"sex": {"epsilon": 1, "categories": [0, 1, 2]}}, {}, "other categories"),
        ({"race": {"epsilon": 1, "categories": [0, 1]}}, {}, "outside its declared categories"),
        ({"race": {"epsilon": 1, "categories": [0, 0]}}, {}, "each once"),
        ({"race": 1}, {"bands": {"race": [1]}}, "has `bands`"),
    ],
)
def test_refusals(given, options, words):
    with pytest.raises(InputError, match=words):
        auditor(people(100), ["sex"], already_randomised=given, **options)
