"""What counts as surely worse, and how often chance does."""

import math

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.naive_bayes import GaussianNB

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, Training, compare
from ldpaudit.comparison.metrics import Reading, judge_readings
from ldpaudit.metrics.catalogue.accuracy import ACCURACY
from ldpaudit.metrics.measurements import Measurement
from ldpaudit.schema.estimate import Estimate
from tests.comparison.audits import audit, messages, people, usual
from tests.released import audits as released
from tests.released.test_results import VERDICTS, unpack

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def worse():
    return audit(missed=0.3)


def test_a_fall_in_one_groups_recall_fails_though_the_gate_passes_both(worse):
    old, new = (result.judged(Gate(max_recall_loss=0.1)) for result in (usual(), worse))
    comparison = compare(old, new)
    assert (old.verdict, new.verdict, comparison.verdict, comparison.exit_code) == (
        "pass",
        "pass",
        "fail",
        1,
    )
    assert {row.group for row in comparison.regressions} - {None} == {"south"}
    assert (
        "recall of the class 1 under privacy for region = south" in str(comparison).splitlines()[4]
    )
    assert "recall_loss" not in {row.name for row in comparison.regressions}
    with pytest.raises(ldpaudit.VerdictError, match="south"):
        comparison.raise_for_verdict()


def test_the_frame_has_the_fall_and_the_tolerance_decides(worse):
    first = compare(usual(), worse).to_frame().iloc[0]
    was, now = (r.inference[0].groupings["region"].groups[2] for r in (usual(), worse))
    assert (first.group, first.label) == ("south", "1")
    assert first.worse_by == pytest.approx(was.recall_private - now.recall_private)
    assert compare(usual(), worse, first.worse_by_lower - 0.001).verdict == "fail"
    tolerant = compare(usual(), worse, first.worse_by_lower + 0.001)
    assert (tolerant.verdict, tolerant.regressions) == ("inconclusive", [])
    assert "south" in messages(tolerant.unsettled)
    assert compare(usual(), worse, first.worse_by + 0.001).verdict == "pass"


def test_a_result_is_no_worse_than_itself():
    comparison = compare(usual(), usual(), tolerance=0)
    assert (comparison.verdict, comparison.exit_code, comparison.unsettled) == ("pass", 0, [])


def test_a_rare_class_of_a_group_and_weighted_rows_are_compared():
    table = people(900)
    table = table.drop(table.query("place == 1 and y == 1").index[25:])
    rare = compare(audit(table), audit(table, missed=1))
    assert ("south", "1") in {(row.group, row.label) for row in rare.regressions}

    # A few rows hold nearly all the weight, so the same fall is not sure.
    table = people().assign(w=lambda rows: np.where(rows.index % 100, 0.001, 1))
    weighted = compare(audit(table, weights="w"), audit(table, weights="w", missed=0.3))
    assert weighted.verdict == "inconclusive"


def test_a_judged_loss_fails_when_the_noise_does_more_harm():
    gate = {"min_utility": 0.5}
    comparison = compare(audit(epsilons=8, gate=gate), audit(epsilons=0.1, gate=gate))
    assert "population_utility" in {row.name for row in comparison.regressions}
    assert all(row.kind == "figure" for row in comparison.regressions)


def test_audits_that_differ_only_in_their_seed_rarely_fail():
    table = people(700)
    inputs = table[["x", "luck"]]
    model = GaussianNB().fit(inputs, table.y)

    def run(seed):
        settings = {"label": "y", "groups": ["region"], "private": {"x": Numeric(-3, 3)}}
        auditor = Auditor(model, table[:400], train=table[400:], seed=seed, **settings)
        training = Training(settings="both", epsilons=1, runs=4, correction="none")
        return auditor.run(Inference(enabled=False), training, jobs=1)

    results = [run(seed) for seed in range(8)]
    assert len({result.training[0].accuracy.private.value for result in results}) == 8
    regressions = [compare(a, b).regressions for a in results for b in results if a is not b]
    assert sum(any(row.kind == "figure" for row in rows) for rows in regressions) <= 0.05 * len(
        regressions
    )


def test_one_model_on_fresh_rows_rarely_fails():
    groups = ["region", "side", ["region", "side"]]
    results = [audit(people(900, seed), groups=groups) for seed in range(6)]
    pairs = [compare(a, b, tolerance=0) for a in results for b in results if a is not b]
    assert all(comparison.unsettled for comparison in pairs)
    assert sum(comparison.verdict == "fail" for comparison in pairs) <= 0.05 * len(pairs)


def reading(old, new):
    return Reading("", old, Measurement(None, ACCURACY, new))


def normal_readings(values, error, confidence=0.95):
    reach = norm.ppf((1 + confidence) / 2) * error
    estimates = [[Estimate.between(v, v - reach, v + reach) for v in pair] for pair in values]
    return [reading(a, b) for a, b in estimates]


def test_many_independent_figures_share_the_five_percent():
    draws = np.random.default_rng(0).normal(0.7, 0.02, (300, 20, 2))
    failed = [
        any(
            d.verdict == "fail" for d in judge_readings(normal_readings(one, 0.02), (0.95, 0.95), 0)
        )
        for one in draws
    ]
    z_tests = (draws[..., 0] - draws[..., 1]) / (0.02 * math.sqrt(2)) > norm.isf(0.05 / 20)
    assert failed == z_tests.any(axis=1).tolist()
    assert 0.02 < np.mean(failed) < 0.08


@pytest.mark.parametrize("confidence", [0.8, 0.99])
def test_the_audits_confidence_does_not_move_the_comparison(confidence):
    readings = normal_readings([(0.8, 0.6)] * 10, 0.02, confidence)
    first = next(judge_readings(readings, (confidence, confidence), 0.01))
    assert first.worse_by_lower == pytest.approx(0.2 - norm.isf(0.005) * 0.02 * math.sqrt(2))


def test_bounds_add_up_and_a_figure_without_limits_is_never_sure():
    def verdict(old, new):
        return next(judge_readings([reading(old, new)], (0.95, 0.95), 0.01)).verdict

    old = Estimate.between(0.9, 0.86, 0.94, "bounded")
    assert verdict(old, Estimate.between(0.815, 0.775, 0.855, "bounded")) == "inconclusive"
    assert verdict(old, Estimate.exact(0.84)) == "fail"
    assert verdict(old, Estimate.approximate(0.1)) == verdict(old, None) == "inconclusive"


def test_a_group_with_a_recall_and_no_classes_is_compared_by_that_recall(worse):
    stored = usual().to_dict()
    for group in stored["inference"][0]["groupings"]["region"]["groups"]:
        group["classes"] = None
    bare, whole = (compare(old, worse) for old in (ldpaudit.Result(**stored), usual()))
    assert (bare.regressions[0].group, bare.regressions[0].label) == ("south", "1")
    assert bare.regressions[0].worse_by == pytest.approx(whole.regressions[0].worse_by)


@pytest.mark.parametrize("name", VERDICTS)
def test_a_released_result_is_no_worse_than_itself(name, tmp_path):
    comparison = compare(unpack(name, tmp_path), tmp_path)
    assert (comparison.verdict, comparison.unsettled) == ("pass", [])


def test_a_released_result_matches_a_new_one_and_catches_a_worse_model(tmp_path):
    old = ldpaudit.load(unpack("runs_over_limit", tmp_path)).judged(Gate())
    test, train = released.tables()

    def again(labels, training):
        model = released.trees(train[released.INPUTS], labels)
        settings = {"private": {"age": released.AGE}, "groups": ["sex"], **released.INCOME}
        auditor = Auditor(model, test, train=train, **settings)
        inference = Inference(mechanisms="piecewise", epsilons=4, regions=False)
        return auditor.run(inference, training, jobs=1)

    same = again(train.income, Training(settings="labels", epsilons=4, runs=2))
    for comparison in (compare(old, same), compare(same, old)):
        assert (comparison.verdict, comparison.candidates) == ("pass", 2)
    biased = train.income.mask((train.sex == "Female") & (train.age < 80), "<=50K")
    comparison = compare(old, again(biased, Training(enabled=False)))
    named = {(row.group, row.label) for row in comparison.regressions if row.group}
    assert ("Female", ">50K") in named
    assert all(group == "Female" for group, _ in named)


def scored_audit(noise=0.0, **keywords):
    """A model fitted on labels of which a share `noise` is reversed where x is far from 0."""
    table = people()
    labels = table.y ^ ((table.luck < noise) & (table.x.abs() > 0.3))
    model = GaussianNB().fit(table[["a", "b", "x"]], labels)
    auditor = Auditor(model, table, label="y", private={"a": Categorical([0, 1])}, **keywords)
    return auditor.run(Inference(epsilons=2, regions=False))


@pytest.mark.filterwarnings("ignore:The model breaks")
def test_a_fall_in_auc_and_a_rise_in_the_brier_score_are_regressions():
    good, bad = scored_audit(), scored_audit(noise=0.7)
    worse_by = {row.name: row.worse_by for row in compare(good, bad).regressions}
    (was,), (now,) = good.inference, bad.inference
    assert worse_by["auc"] == pytest.approx(was.auc.private.value - now.auc.private.value)
    assert worse_by["brier"] == pytest.approx(now.brier.private.value - was.brier.private.value)
    assert not {"auc", "brier"} & {row.name for row in compare(bad, good).regressions}


def test_a_changed_threshold_is_reported():
    changes = compare(scored_audit(threshold=0.5), scored_audit(threshold=0.45)).changes
    assert "threshold went from 0.5 to 0.45." in changes
