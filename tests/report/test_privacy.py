"""The privacy table against what the mechanisms do."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, load
from ldpaudit.mechanisms import DEFAULT_MECHANISMS, MECHANISMS
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.report.page_one import PageOne
from ldpaudit.report.privacy import PrivacySection, odds_bound, truthful_share
from ldpaudit.schema.result import PrivateColumn
from tests.released.audits import OneBit
from tests.report.audits import advised, audit, inference, training
from tests.report.test_html import Page

AGE = Numeric(17, 90, integer=True)


def audited(private, mechanisms, epsilon, budget="per_column", **options):
    table = pd.DataFrame({"age": np.arange(20, 80), "sex": [0, 1] * 30, "y": [0] * 30 + [1] * 30})
    auditor = Auditor(lambda f: (f.age >= 50) * 1, table, label="y", private=private, budget=budget)
    gate = Gate(max_disparity=False, min_accuracy_ratio=False)
    inference = Inference(mechanisms=mechanisms, epsilons=epsilon, **options)
    return auditor.run(inference, gate=gate, jobs=1)


def claim(result):
    """The first row's chance of the truth, and its odds."""
    *_, first = PrivacySection(result).rows[0]
    return "; ".join(first.truthful), first.odds


def test_rr_sends_most_whole_ages_as_they_are():
    result = audited({"age": AGE}, "rr", 8)
    assert claim(result)[0] == f"age: {math.exp(8) / (73 + math.exp(8)):.1%}" == "age: 97.6%"
    assert "blurred" not in Page(result).text


def test_a_coarse_grid_says_how_near_its_point_is():
    result = audited({"age": Numeric(0, 100, levels=5)}, "rr", math.log(4))
    assert claim(result)[0] == "age: 50.0% (±12.5)"


def test_clipped_gaussian_has_a_firm_bound_to_which_other_columns_add():
    # The standard deviation for ε = 1 and δ = 1e-5 is 3.7306.
    factor = 0.5 / norm.cdf(-1 / 3.7306)
    _, odds = claim(audited({"age": AGE}, "gaussian", 1))
    assert odds.factor == f"{math.ceil(100 * factor) / 100} times" == "1.27 times"
    assert "ε = 0.24 with no δ" in odds.meaning
    both = audited({"age": AGE, "sex": Categorical([0, 1])}, "gaussian", 2, budget="total")
    assert claim(both)[1].factor == f"{math.ceil(100 * factor * math.e) / 100} times"


@pytest.mark.parametrize(
    ("mechanisms", "epsilon", "delta", "words"),
    [
        (["gaussian", "laplace"], 2, 1e-5, "at most 7.39 times"),
        # The standard deviation for ε = 0.1 and δ = 0.1 is 2.8469, and 0.5 / Φ(-1 / σ) = 1.379.
        (["laplace", "gaussian"], 0.1, 0.1, "at most 1.38 times"),
        (["laplace", OneBit], 1, 1e-5, "without proof"),
    ],
)
def test_page_one_bounds_the_odds_for_every_judged_candidate(mechanisms, epsilon, delta, words):
    result = audited({"age": AGE}, mechanisms, epsilon, delta=delta)
    assert words in {topic.heading: topic.text for topic in PageOne(result).topics}["What is sent"]


def test_each_element_of_an_array_adds_its_bound():
    setup = audit().setup.model_copy(
        update={"private": {"x": PrivateColumn(range=(0, 1), elements=10)}}
    )
    budget = {"epsilon_by_column": {"x": 10}, "epsilon_per_element": {"x": 1}, "epsilon_total": 10}
    rule = {"name": "x", "mechanism": "gaussian", "epsilon": 1, "range": [0, 1], "levels": 100}
    candidate = inference("gaussian", groups={}, delta_total=1e-4, rules=[rule], **budget)
    chance, odds = claim(audit([candidate], setup=setup))
    assert chance.endswith("(±0.01) per element")
    assert (
        f"ε = {math.ceil(1000 * math.log(0.5 / norm.cdf(-1 / 3.7306))) / 100} with" in odds.meaning
    )


def test_nothing_is_vouched_for_about_a_users_mechanism():
    chance, odds = claim(audited({"age": AGE}, OneBit, 1))
    assert chance == "age: not known"
    assert "without proof" in odds.meaning


@pytest.mark.parametrize("name", DEFAULT_MECHANISMS)
@pytest.mark.parametrize("epsilon", [0.5, 4])
def test_the_bound_is_the_largest_ratio_of_any_outputs_chances(name, epsilon):
    mechanism = MECHANISMS[name](epsilon=epsilon, levels=11)
    cuts = np.concatenate([[-1, 0], (np.arange(500) + 0.5) / 500, [1 - 1e-6, 1]])
    chances = np.diff(mechanism.cdf(np.linspace(0, 1, 41)[:, None], cuts[None]), axis=1)
    chances = chances[:, chances.max(axis=0) > 1e-12]
    worst = np.log(chances.max(axis=0) / chances.min(axis=0)).max()
    assert worst == pytest.approx(mechanism.pure_epsilon, abs=1e-6)


@pytest.mark.parametrize("name", DEFAULT_MECHANISMS)
@pytest.mark.parametrize(
    "domain", [Numeric(1, 7, integer=True), Numeric(0, 45, integer=True), Numeric(-3, 6)]
)
def test_the_share_is_what_the_sampler_gives(name, domain):
    rule = NumericRule("x", ("x",), domain, MECHANISMS[name](epsilon=5, levels=10))
    least, most, within = truthful_share(rule)
    step = 1 if domain.integer else 9 / 37
    values = np.arange(domain.low, domain.high + step / 2, step)[:, None] + np.zeros(20_000)
    reports = rule.sample(values, np.random.default_rng(0))
    if rule.grid is None:
        hits = np.abs(reports - values) <= within
    else:
        nearest = rule.grid[np.abs(values[:, :1] - rule.grid).argmin(axis=1)][:, None]
        hits = reports == nearest
        assert np.abs(nearest - values[:, :1]).max() <= within
    assert hits.mean(axis=1).min() == pytest.approx(least, abs=0.015)
    assert hits.mean(axis=1).max() == pytest.approx(most, abs=0.015)


@pytest.mark.parametrize(
    ("epsilon", "factor", "meaning"),
    [
        (1, "2.72 times", "73.2% sure"),
        (0.01, "1.02 times", "50.3% sure"),
        (10, "22,027 times", "all but certain"),
        (1e5, "over a million times", "next to no protection"),
        (0, "nothing", "no value is collected"),
    ],
)
def test_the_odds_bound_is_rounded_up(epsilon, factor, meaning):
    odds = odds_bound(epsilon)
    assert odds.factor == factor
    assert meaning in odds.meaning


def test_the_claim_names_what_a_candidate_leaves_unprotected():
    result = advised(audit([training("labels", math.log(3), groups={})]))
    labels, recommended = (claim for *_, claim in PrivacySection(result).rows)
    assert (labels.unprotected, labels.truthful) == (("age", "hours", "sex"), ("income: 75.0%",))
    assert recommended.budgets == ("age: 2.5", "hours: not collected", "sex: 1")
    # Piecewise has the density e^(ε/2) near the truth, here over 1% or 2% of the range.
    assert recommended.truthful == ("age: 3.5% to 7.0% (±0.73)", "sex: 73.1%")
    assert (recommended.total, recommended.repeated) == ((3.5, 0), (35, 0))
    assert "unprotected: age; hours; sex 1.09861 δ = 0 income: 75.0% 3.0" in Page(result).text


def test_an_array_is_kept_per_element_and_its_odds_use_the_total():
    pixels = PrivateColumn(categories=["off", "on"], elements=4)
    budget = {"epsilon_by_column": {"x": 4}, "epsilon_per_element": {"x": 1}, "epsilon_total": 4}
    setup = audit().setup.model_copy(update={"private": {"x": pixels}})
    chance, odds = claim(audit([inference(groups={}, **budget)], setup=setup))
    assert (chance, odds.factor) == ("x: 73.1% per element", "54.60 times")


@pytest.mark.parametrize("mechanism", ["gaussian", "rr"])
def test_a_stored_result_without_rules_makes_the_same_claim(mechanism, tmp_path):
    result = audited({"age": AGE, "sex": Categorical([0, 1])}, mechanism, 1)
    stored = result.to_dict()
    del stored["inference"][0]["rules"], stored["inference"][0]["unprotected_missing"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    assert claim(load(tmp_path)) == claim(result)
