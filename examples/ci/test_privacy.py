"""An audit as a test: `pytest examples/ci/test_privacy.py`. Put in your own model and rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit


@pytest.fixture(scope="module")
def result() -> ldpaudit.Result:
    rng, n = np.random.default_rng(0), 3000
    people = pd.DataFrame({"age": rng.uniform(18, 80, n), "savings": rng.normal(size=n)})
    repaid = 0.03 * (people["age"] - 50) + 2 * people["savings"] + rng.logistic(size=n) > 0
    model = LogisticRegression().fit(people[:1000], repaid[:1000])
    test = people.assign(repaid=repaid, region=rng.choice(["north", "south"], n))[1000:]

    auditor = ldpaudit.Auditor(
        model, test, label="repaid", groups=["region"], private={"age": ldpaudit.Numeric(18, 80)}
    )
    return auditor.run(ldpaudit.Inference(mechanisms=["piecewise"], epsilons=[2], regions=False))


def test_no_group_loses_much_more_than_another(result: ldpaudit.Result) -> None:
    result.raise_for_verdict()


def test_most_predictions_survive(result: ldpaudit.Result) -> None:
    result.judged(ldpaudit.Gate(min_utility=0.9)).raise_for_verdict()
