"""Every kind of mechanism is one value, which round-trips through JSON text."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest

from ldpaudit import Categorical, InputError, Numeric
from ldpaudit.mechanisms import ENCODINGS, MECHANISMS
from ldpaudit.mechanisms.rule_set import RuleSet, load_rule, make_rule_set, plan_rules
from tests.mechanisms.test_rules import OneBit
from tests.plans.random_plans import CATEGORIES, RANGES, random_plan
from tests.released.pins import STORED

pytestmark = pytest.mark.quick

ARRAYS = {"image": ["image[0,0]", "image[0,1]", "image[1,0]", "image[1,1]"]}


class Flipped(OneBit):
    """Another mechanism with the same name."""

    def chance_of_one(self, t):
        return super().chance_of_one(1 - t)


def random_domains(rng):
    """Numbers, categories and an array, each collected or not, and with a fill or without."""

    def pick(options):
        return options[rng.integers(len(options))]

    def options(fill):
        collect = bool(rng.random() < 0.6)
        return {"share": pick([1, 0.3, 2]), "collect": collect, "fill": pick([None, fill])}

    domains = {"answer": Categorical(["a", "b", "c"], one_hot=[None, "is_b", "is_c"], fill="b")}
    for name in ("age", "income", "image"):
        low, high = pick(RANGES)
        shape = {"integer": bool(high > 1 and rng.random() < 0.5), "levels": pick([None, 7])}
        domains[name] = Numeric(low, high, **shape, **options(high))
    for name in ("town", "job"):
        categories = pick(CATEGORIES)
        domains[name] = Categorical(categories, **options(categories[-1]))
    return domains


def assert_round_trips(rule_set, domains, **supplied):
    rng, values = np.random.default_rng(0), {}
    for name, domain in domains.items():
        for column in ARRAYS.get(name, [name]):
            if isinstance(domain, Numeric):
                values[column] = np.append(rng.uniform(domain.low, domain.high, 200), np.nan)
            else:
                values[column] = rng.integers(-1, len(domain.categories), 201)
    text = json.dumps(rule_set.to_dict())
    loaded = RuleSet.from_dict(json.loads(text), **supplied)
    assert json.dumps(loaded.to_dict()) == text
    assert [rule.formula for rule in loaded.rules] == [rule.formula for rule in rule_set.rules]
    assert loaded.epsilon_total == rule_set.epsilon_total
    assert loaded.delta_total == rule_set.delta_total
    drawn, expected = (each.sample(values, np.random.default_rng(1)) for each in (loaded, rule_set))
    assert expected.keys() == values.keys()
    np.testing.assert_equal(drawn, expected)


@pytest.mark.parametrize("kind", [*MECHANISMS.values(), *ENCODINGS.values(), OneBit, Flipped])
def test_a_mechanism_randomises_the_same_after_a_round_trip(kind):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        domains, budget = random_domains(rng), ["total", "per_column"][seed % 2]
        rule_set = make_rule_set(
            kind, rng.uniform(0.1, 9), domains, budget, arrays=ARRAYS, delta=1e-7
        )
        assert rule_set.plan is None
        assert_round_trips(rule_set, domains, mechanisms=[OneBit, Flipped], arrays=ARRAYS)


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_randomises_the_same_after_a_round_trip(seed):
    plan, label = random_plan(seed), {"label": Categorical(["no", "yes"])}
    rule_set = plan_rules(plan, plan.domains)
    assert rule_set.plan == plan
    assert_round_trips(rule_set, plan.domains)
    of_label = make_rule_set(MECHANISMS["rr"], 1, label, "total")
    assert_round_trips(
        replace(rule_set, rules=rule_set.rules + of_label.rules), plan.domains | label
    )


@pytest.mark.parametrize("supplied", [[], [Flipped]])
def test_a_custom_mechanism_needs_the_class_that_was_audited(supplied):
    stored = make_rule_set(OneBit, 1, {"x": Numeric(0, 1)}, "total").to_dict()
    assert load_rule(stored["rules"][0], supplied) is None
    with pytest.raises(InputError, match="'one_bit' for 'x' is not built in"):
        RuleSet.from_dict(stored, supplied)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"plan": random_plan(1).to_dict()}, "not the one"),
        ({"plan": None}, "not the one"),
        ({"rules": []}, "without its `rules`"),
    ],
)
def test_a_candidate_that_is_not_whole_is_refused(changed, words):
    plan = random_plan(0)
    with pytest.raises(InputError, match=words):
        RuleSet.from_dict(plan_rules(plan, plan.domains).to_dict() | changed)


def test_the_candidates_of_released_results_load_with_their_epsilon():
    loaded = 0
    for file in (STORED / "results").glob("*.json.gz"):
        result = json.loads(gzip.decompress(file.read_bytes()))
        for candidate in result["inference"] + result["training"]:
            rules = candidate.get("rules")
            if rules and not any("cdf_hash" in rule for rule in rules):
                rule_set = RuleSet.from_dict(candidate)
                assert rule_set.epsilon_total == pytest.approx(candidate["epsilon_total"])
                assert rule_set.delta_total == pytest.approx(candidate["delta_total"])
                loaded += 1
    assert loaded
