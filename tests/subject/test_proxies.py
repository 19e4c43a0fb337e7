import numpy as np
import pandas as pd
import pytest

from ldpaudit import Auditor, Inference, Numeric
from ldpaudit.subject.lookup import lookup_score
from ldpaudit.subject.proxies import exposures


def exposed(rows, codes, spell=int):
    rng = np.random.default_rng(rows)
    postcode = rng.integers(codes, size=rows)
    table = pd.DataFrame(
        {
            "race": rng.choice(list("abcd"), codes, p=[0.6, 0.2, 0.1, 0.1])[postcode],
            "rent": rng.random(codes)[postcode],
            "postcode": [spell(10_000 + code) for code in postcode],
            "id": [spell(row) for row in rng.permutation(rows)],
            "noise": [spell(code) for code in rng.integers(codes, size=rows)],
            "y": np.arange(rows) % 2,
        }
    )
    private = {"race": None, "rent": Numeric(0, 1)}
    auditor = Auditor(lambda f: (f.rent > 0.5) * 1, table, label="y", private=private)
    return exposures(auditor._evaluator.subject, seed=0)


@pytest.mark.parametrize("spell", [int, "N{}".format])
@pytest.mark.parametrize(("rows", "codes"), [(1200, 300), (600, 20), (40_000, 8000)])
def test_a_code_that_fixes_a_column_scores_near_1_and_ids_and_noise_do_not(rows, codes, spell):
    found = exposed(rows, codes, spell)
    assert len(found) == 2
    for exposure in found:
        scores = {proxy.column: proxy.score for proxy in exposure.proxies}
        assert exposure.score >= scores["postcode"] > 0.95
        assert max(scores["id"], scores["noise"]) < 0.15


def test_the_lookup_agrees_with_leaving_each_row_out_by_hand():
    rng = np.random.default_rng(0)
    codes = rng.integers(60, size=151)
    classes = np.where(rng.random(151) < 0.7, codes % 3, rng.choice(3, 151, p=[0.7, 0.2, 0.1]))
    sizes, credit = np.bincount(classes), []
    for row in range(151):
        others = np.delete(classes, row)[np.delete(codes, row) == codes[row]]
        guess = (np.bincount(others, minlength=3) / sizes).argmax()
        credit.append(guess == classes[row] if others.size else 1 / 3)
    balanced = (np.bincount(classes, credit) / sizes).mean()
    assert lookup_score(codes, classes, numeric=False)[0] == pytest.approx((3 * balanced - 1) / 2)


def test_a_code_that_explains_half_the_variance_scores_a_half():
    rng = np.random.default_rng(0)
    codes = rng.integers(2000, size=100_000)
    values = rng.normal(size=2000)[codes] + rng.normal(size=len(codes))
    assert lookup_score(codes, values, numeric=True)[0] == pytest.approx(0.5, abs=0.03)


DERIVED = {
    "birth year": lambda age, rng: {"birth_year": 2024 - age},
    "band and square": lambda age, rng: {"age_band": age // 10, "age_sq": age**2},
    "band as text": lambda age, rng: {"age_band": [f"{years // 15}x" for years in age]},
    "far from linear": lambda age, rng: {"risk": np.exp(age / 2)},
    "date": lambda age, rng: {
        "born": pd.Timestamp("2024") - pd.to_timedelta(age * 365 + rng.random(len(age)), "D")
    },
}


def audit_with(derive, rows):
    rng = np.random.default_rng(rows)
    age = rng.integers(18, 91, rows)
    noise = {f"n{number}": rng.lognormal(size=rows) for number in range(6)}
    table = pd.DataFrame({"age": age, **derive(age, rng), **noise, "y": age > 50})
    auditor = Auditor(lambda f: f.age > 50, table, label="y", private={"age": Numeric(18, 90)})
    return auditor.run(Inference(mechanisms="piecewise", epsilons=8, regions=False), jobs=1)


@pytest.mark.parametrize("rows", [40, 120, 600])
@pytest.mark.parametrize("kind", DERIVED)
def test_an_input_that_is_computed_from_a_private_one_fails_the_audit(kind, rows):
    result = audit_with(DERIVED[kind], rows)
    [proxy] = [finding for finding in result.findings if finding.code == "proxy"]
    assert (result.verdict, proxy.blocks) == ("fail", "fail")
    assert "`preprocess`" in proxy.message


def test_a_difference_of_two_inputs_fails_the_audit():
    def derive(age, rng):
        seen = rng.integers(1700, 2024, len(age))
        return {"seen": seen, "born": seen - age}

    assert audit_with(derive, 120).exposure[0].score > 0.95


@pytest.mark.parametrize("rows", [40, 120, 600])
def test_an_ordinary_correlation_does_not_block(rows):
    result = audit_with(lambda age, rng: {"pay": age + rng.normal(0, 25, len(age))}, rows)
    assert not [finding for finding in result.findings if finding.blocks]
