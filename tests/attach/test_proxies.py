from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from ldpaudit import Auditor, Categorical, Inference, Numeric
from ldpaudit.attach.proxies import exposures, lookup_score, neighbour_score, proxy_findings
from ldpaudit.report.pages import render_html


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


def failures(columns, private, **keywords):
    """The findings that would fail an audit of a model that takes these columns."""
    table = pd.DataFrame(columns).assign(y=lambda table: np.arange(len(table)) % 2)
    auditor = Auditor(
        lambda f: np.arange(len(f)) * 0, table, label="y", private=private, groups=[], **keywords
    )
    found = proxy_findings(exposures(auditor._evaluator.subject, seed=0))
    return [finding for finding in found if finding.severity == "serious"]


@pytest.mark.parametrize(("rows", "ill"), [(60, 20), (1500, 450), (1500, 12), (1500, 1488)])
@pytest.mark.parametrize("domain", [Numeric(0, 3), Categorical([0, 1, 2])])
def test_an_input_that_says_whether_a_private_value_is_missing_gives_it_away(domain, rows, ill):
    rng = np.random.default_rng(0)
    lab = np.where(rng.permutation(rows) < ill, rng.integers(3, size=rows), np.nan)
    [finding] = failures({"lab": lab, "lab_missing": np.isnan(lab)}, {"lab": domain})
    assert list(finding.fields["proxies"]) == ["lab_missing"]
    assert "whether lab is missing" in finding.message
    assert not failures({"lab": lab, "other": rng.permutation(np.isnan(lab))}, {"lab": domain})


def test_the_104th_input_is_tried_and_only_a_stored_result_says_that_some_were_not():
    def derive(age, rng):
        return {f"f{n}": rng.choice([0.3, 0.7], len(age)) for n in range(103)} | {
            "born": 2024 - age
        }

    result = audit_with(derive, 120)
    [exposure] = result.exposure
    assert (result.verdict, exposure.proxies[0].column) == ("fail", "born")
    assert "not tried" not in render_html(result)
    stored = type(exposure).model_validate(exposure.model_dump(exclude={"inputs_tried"}))
    page = render_html(result.model_copy(update={"exposure": [stored]}))
    assert "last 10 unprotected inputs were not tried" in page


def test_late_inputs_count_together_and_the_best_of_many_noisy_ones_do_not():
    rng = np.random.default_rng(0)
    noise = {f"f{n}": rng.choice([0.3, 0.7], 400) for n in range(101)}
    parts = {name: rng.random(400) for name in "ab"}
    assert failures({"sum": sum(parts.values()), **noise, **parts}, {"sum": Numeric(0, 2)})
    noise = {f"f{n}": rng.choice([0.3, 0.7], 40) for n in range(250)}
    assert not failures({"sex": np.arange(40) // 20, **noise}, {"sex": Categorical([0, 1])})


FLAGS = {
    "flag": lambda has, rng: {"is_hiv": has * 1},
    "text": lambda has, rng: {"ward": np.where(has, "h", rng.choice(list("abc"), len(has)))},
    "number": lambda has, rng: {"load": has * rng.lognormal(size=len(has))},
}


@pytest.mark.parametrize(("rows", "people"), [(1500, 300), (1500, 10), (20_000, 10), (60, 12)])
@pytest.mark.parametrize("kind", FLAGS)
def test_an_input_that_reveals_one_category_gives_the_column_away(kind, rows, people):
    rng = np.random.default_rng(0)
    has = rng.permutation(rows) < people
    diag = np.where(has, "ZQ", rng.choice(list("abcd"), rows))
    [finding] = failures({"diag": diag, **FLAGS[kind](has, rng)}, {"diag": None})
    assert "ZQ" not in finding.model_dump_json()
    # The category is likelier with this sign, but far from certain.
    sign = has | (rng.random(rows) < 0.3)
    assert not failures({"diag": diag, **FLAGS[kind](sign, rng)}, {"diag": None})


def test_a_category_is_revealed_when_it_is_coded_as_a_number_or_by_two_inputs():
    rng = np.random.default_rng(0)
    diag, coin = rng.integers(5, size=1000), rng.random(1000) < 0.5
    assert failures({"diag": diag, "flag": diag == 2}, {"diag": Numeric(0, 4)})
    drugs = {"a": (diag == 2) & coin, "b": (diag == 2) & ~coin}
    assert failures({"diag": diag, **drugs}, {"diag": Categorical(range(5))})


def test_the_rows_of_one_person_are_not_a_category_of_ten_people():
    person = np.arange(1200) // 12
    columns = {"id": person, "diag": np.where(person == 0, 2, person % 2), "flag": person == 0}
    assert not failures(columns, {"diag": Categorical(range(3))}, person="id")


def test_neighbours_estimate_the_variance_explained():
    rng = np.random.default_rng(0)
    chances = np.sort(rng.beta(0.2, 0.6, 100_000))
    member = (rng.random(len(chances)) < chances) * 1
    assert neighbour_score(member) == pytest.approx(chances.var() / member.var(), abs=0.01)


@pytest.mark.parametrize("rows", [60, 300, 3000])
def test_adult_without_its_recoded_columns_gives_nothing_away(rows):
    adult = pd.read_csv(files("ldpaudit.demo") / "adult.csv.gz", nrows=rows)
    private = dict.fromkeys(["age", "education-num", "marital-status", "race", "sex"])
    assert not failures(adult.drop(columns=["education", "relationship", "income"]), private)
