"""Training on one-hot answers that are collected by an encoding."""

import math

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training
from tests.audit.test_one_hot import COLUMNS, DROPPED, auditor_of, fitted, people

OFF = Inference(enabled=False)
E = math.e
CHANCES = {
    "unary": (0.5, 1 / (E + 1)),
    "rappor": (E**0.5 / (E**0.5 + 1), 1 / (E**0.5 + 1)),
    "subset": (E / (E + 2), 1 / (E + 2)),
    "local_hashing": (E / (E + 3), 1 / 4),
}


class Watched(DecisionTreeClassifier):
    seen = []  # noqa: RUF012

    def fit(self, X, y):
        self.seen.append(X)
        return super().fit(X, y)


@pytest.mark.parametrize("name", CHANCES)
def test_the_model_gets_the_supported_indicators(name):
    frame, race = people(20_000, DROPPED, float)
    frame.loc[:99, DROPPED[1:]], race[:100] = np.nan, -1
    private = {"age": Numeric(0, 90)}
    auditor = auditor_of(frame, DROPPED, Watched(max_depth=2), frame[:300], private, train=frame)
    training = Training(settings="features", mechanisms=name, epsilons=1, runs=1)
    (candidate,) = auditor.run(OFF, training, jobs=1).to_dict()["training"]
    got = Watched.seen[-1]
    for code in (1, 2):
        means = got[COLUMNS[code]].groupby(race == code).mean()
        assert [means[True], means[False]] == pytest.approx(CHANCES[name], abs=0.02)
        assert not got[COLUMNS[code]].hasnans
    assert set(got.age) == set(range(0, 100, 10))
    assert (candidate["mechanism"], candidate["epsilon_total"]) == (name, 2)


def test_both_ends_agree_with_a_loop_and_the_report_gives_both_chances(tmp_path):
    frame, race = people(1500)
    frame = frame[COLUMNS].assign(y=(race == 2) ^ (np.arange(1500) % 10 == 0))
    auditor = auditor_of(frame, model=LogisticRegression(), train=frame)
    training = Training(
        settings="features", mechanisms=["rr", "rappor"], serve="private", epsilons=3, runs=10
    )
    result = auditor.run(OFF, training, Gate(training_mechanism="rappor"), jobs=1)
    rng, flip = np.random.default_rng(1), 1 / (math.exp(1.5) + 1)

    def noisy():
        return frame[COLUMNS].to_numpy() ^ (rng.random((1500, 3)) < flip)

    loop = [LogisticRegression().fit(noisy(), frame.y).score(noisy(), frame.y) for _ in range(10)]
    audit = result.to_dict()
    assert [entry["mechanism"] for entry in audit["training"]] == ["rr", "rappor"]
    found = audit["training"][1]["accuracy"]["private"]["value"]
    assert found == pytest.approx(np.mean(loop), abs=0.012)
    assert "only_rr" not in {finding["code"] for finding in audit["findings"]}
    result.save(tmp_path, formats=["html"])
    page = (tmp_path / "report.html").read_text()
    assert "race: 81.8% in a set (each other value 18.2%)" in page


def test_with_every_input_in_an_answer_the_model_without_it_says_the_commonest_class():
    frame = people()[0][[*COLUMNS, "y"]]
    training = Training(settings="features", serve="private", epsilons=1, runs=1)
    audit = auditor_of(frame, model=GaussianNB(), train=frame).run(OFF, training, jobs=1).to_dict()
    commonest = frame.y.value_counts(normalize=True).max()
    assert audit["without"]["accuracy"]["private"]["value"] == pytest.approx(commonest)


def test_what_does_not_fit_an_encoding_is_refused():
    frame, _ = people()
    private = {"hours": Categorical([0, 1, 2])}
    plain = Auditor(fitted(frame), frame, train=frame, label="y", private=private)
    with pytest.raises(InputError, match="has `one_hot`"):
        plain.run(OFF, Training(mechanisms="unary"), jobs=1)
    training = Training(mechanisms="subset", correction="reconstruct")
    with pytest.raises(InputError, match="`subset` is not that"):
        auditor_of(frame, train=frame).run(OFF, training, jobs=1)
    with pytest.raises(InputError, match="Name it for training"):
        Inference(mechanisms="rappor")
