import itertools

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import ldpaudit
from tests.models.people import AGE, RR, SEX, both_stages, codes, infer, people

pytestmark = pytest.mark.quick

TRAIN, TEST = people(), people(seed=1)
COLUMNS = ["age", "sex", "hours worked"]


def fit(frame):
    encoder = make_column_transformer((OrdinalEncoder(), ["sex"]), remainder="passthrough")
    return make_pipeline(encoder, GaussianNB()).fit(frame[COLUMNS], frame.y)


MODEL = fit(TRAIN)


def test_utility_of_a_number_and_a_category_together_matches_a_sum_by_hand():
    def chance(true, sent, size):
        return np.where(true == sent, np.e, 1) / (size - 1 + np.e)

    test = TEST[~TEST.age.isin([18, 80])]
    grid, clean = np.linspace(18, 80, 5), MODEL.predict(test[COLUMNS])
    nearest = grid[np.abs(test.age.to_numpy()[:, None] - grid).argmin(axis=1)]
    expected = sum(
        chance(nearest, age, 5)
        * chance(test.sex, sex, 2)
        * (MODEL.predict(test[COLUMNS].assign(age=age, sex=sex)) == clean)
        for age, sex in itertools.product(grid, "FM")
    )
    utility = ldpaudit.Auditor(MODEL, test, label="y", private=AGE | SEX).utility("rr", 1)
    assert utility.index.equals(test.index)
    np.testing.assert_allclose(utility.value, expected)


def test_baseline_is_a_refit_on_the_given_training_set():
    other = people(60, seed=5).assign(y=lambda frame: (frame.sex == "F") | (frame.age > 60))
    result = both_stages(MODEL, TEST, other.astype({"y": int}))
    by_hand = fit(other).score(TEST[COLUMNS], TEST.y)
    assert result.training[0].accuracy.clean == pytest.approx(by_hand)
    assert result.inference[0].accuracy.clean > by_hand + 0.05


def test_inferred_domains_are_recorded_and_said():
    result = infer(MODEL, TEST, ["age", "sex"])
    assert result.setup.private["age"].range == (10, 90)  # Outward from 18 and 80.
    assert result.setup.private["sex"].categories == ["F", "M"]
    assert "inferred_domain" in codes(result)
    assert [skipped.stage for skipped in result.skipped] == ["training"]


def test_later_edits_to_the_frame_do_not_reach_the_audit():
    test = TEST.copy()
    auditor = ldpaudit.Auditor(MODEL, test, label="y", private=AGE)
    test.loc[:, ["age", "hours worked", "y"]] = 0
    assert auditor.run(RR).inference == infer(MODEL, TEST).inference


def test_hashes_tell_data_and_settings_apart():
    first = infer(MODEL, TEST).provenance.hashes
    assert infer(MODEL, TEST.copy()).provenance.hashes == first
    other = infer(MODEL, TEST.assign(y=1 - TEST.y), seed=1).provenance.hashes
    assert {key for key in first if first[key] != other[key]} == {"test", "config"}


def test_wrong_arguments_are_listed_together():
    with pytest.raises(ldpaudit.InputError) as caught:
        ldpaudit.Auditor(
            MODEL, TEST, label="y", private={"age": (18, 80)}, train=[1], seed=0.5, confidence=95
        )
    starts = [problem.split()[0].rstrip(":") for problem in caught.value.problems]
    assert sorted(starts) == ["confidence", "private", "seed", "train"]
    auditor = ldpaudit.Auditor(MODEL, TEST, label="y", private=AGE)
    with pytest.raises(ldpaudit.InputError, match=r"(?s)Give ldpaudit.Gate.*jobs is 0"):
        auditor.run(gate={"max_disparity": 0.1}, jobs=0)
