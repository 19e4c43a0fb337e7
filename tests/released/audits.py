"""Small seeded audits of made-up people, through the public names only."""

import math
from functools import cache

import joblib
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ldpaudit import Auditor, Categorical, Gate, Inference, Mechanism, Numeric, Training

AGE, HOURS = Numeric(17, 90, integer=True), Numeric(0, 80)
SEX = Categorical(["Female", "Male"])
INPUTS, NUMBERS = ["age", "hours", "sex", "race"], ["age", "hours", "tenure"]
INCOME = {"label": "income", "positive": ">50K"}


def people(rows, seed):
    """With the columns that the demo's config names. The race "Other" is a small group."""
    rng = np.random.default_rng(seed)
    sex = rng.choice(["Female", "Male"], rows)
    age = rng.integers(17, 91, rows)
    hours = np.clip(rng.normal(36 + 8 * (sex == "Male"), 9), 1, 80).round(1)
    score = (age - 50) / 14 + (hours - 40) / 10 + 0.7 * (sex == "Male") + rng.normal(0, 0.6, rows)
    table = {
        "age": age,
        "hours": hours,
        "tenure": ((age - 17) * rng.uniform(0.3, 0.7, rows)).round(1),
        "sex": sex,
        "race": rng.choice(["Black", "Other", "White"], rows, p=[0.4, 0.05, 0.55]),
        "income": np.where(score > 0.5, ">50K", "<=50K"),
        "band": np.digitize(score, [-0.4, 1.3]),
    }
    return pd.DataFrame(table).astype({"sex": "category", "race": "category"})


def tables():
    return people(300, seed=1), people(600, seed=2)


def trees(inputs, labels):
    model = LGBMClassifier(
        n_estimators=8, num_leaves=6, learning_rate=0.4, random_state=0, verbose=-1, n_jobs=1
    )
    return model.set_params(force_col_wise=True).fit(inputs, labels)


def logistic():
    """Solved to the last digits, so that the figures do not depend on where a solver stops."""
    return LogisticRegression(solver="newton-cholesky", tol=1e-12)


def write_files(folder):
    """The model and the tables that the stored configs name."""
    test, train = (table[[*INPUTS, "income"]] for table in (people(240, 1), people(400, 2)))
    joblib.dump(trees(train[INPUTS], train["income"]), folder / "model.joblib")
    test.to_csv(folder / "test.csv", index=False)
    train.to_csv(folder / "train.csv", index=False)


class OneBit(Mechanism):
    """A user's own mechanism, written as the release's manual says."""

    name = "one_bit"

    @property
    def support(self):
        return np.array([0.0, 1.0])

    def chance_of_one(self, t):
        return 0.5 + (t - 0.5) * math.tanh(self.epsilon / 2)

    def sample(self, t, rng):
        return (rng.random(t.shape) < self.chance_of_one(t)).astype(float)

    def cdf(self, t, x):
        return np.where(x < 0, 0.0, np.where(x < 1, 1 - self.chance_of_one(t), 1.0))


def lightgbm():
    test, train = tables()
    for table in (test, train):
        table.loc[::11, "hours"] = np.nan
        table.loc[::37, "age"] = np.nan
    auditor = Auditor(
        trees(train[INPUTS], train["income"]),
        test,
        **INCOME,
        # The release's grid, where the default is now a point for each of the 74 ages.
        private={"age": Numeric(17, 90, integer=True, levels=100), "sex": SEX},
        groups=["sex", "race", ["sex", "race"]],
    )
    gate = Gate(mechanism="piecewise", min_utility=0.85, min_selection_ratio=0.4)
    return auditor, {"inference": Inference(epsilons=2), "gate": gate}


def logistic_total_budget():
    test, train = tables()
    auditor = Auditor(
        make_pipeline(StandardScaler(), logistic()).fit(train[NUMBERS], train["income"]),
        test[:120],
        **INCOME,
        private={"age": Numeric(17, 90, share=3), "hours": Numeric(0, 80, levels=20)},
        groups=["sex"],
        budget="total",
        confidence=0.9,
    )
    return auditor, {"inference": Inference(epsilons=4, delta=1e-3)}


def function():
    def rule(table):
        return np.where(table["age"] * table["hours"] > 2100, ">50K", "<=50K")

    test, _ = tables()
    auditor = Auditor(
        rule,
        test[:100],
        **INCOME,
        features=NUMBERS,
        private={"age": Numeric(17, 90), "hours": HOURS},
        groups=["sex"],
        seed=7,
    )
    return auditor, {"inference": Inference(mechanisms=["laplace", OneBit], epsilons=3)}


def three_classes():
    test, train = tables()
    auditor = Auditor(
        trees(train[INPUTS], train["band"]),
        test,
        label="band",
        private={"hours": HOURS},
        groups=["age"],
        bands={"age": [40, 65]},
    )
    inference = Inference(mechanisms=["square_wave", "rr"], epsilons=[1, 4])
    return auditor, {"inference": inference, "gate": Gate(max_accuracy_loss=0.08)}


def array():
    x = np.random.default_rng(3).random((300, 2, 2))
    y = (x[:, 0].sum(axis=1) > x[:, 1].sum(axis=1)).astype(int)
    model = logistic().fit(x[60:].reshape(-1, 4), y[60:])
    auditor = Auditor(model, (x[:60], y[:60]), label="y", private={"x": Numeric(0, 1)})
    return auditor, {"inference": Inference(mechanisms="piecewise", epsilons=4)}


def uncollected():
    test, train = tables()
    private = {"age": AGE, "sex": Categorical(["Female", "Male"], collect=False)}
    model = trees(train[INPUTS], train["income"])
    auditor = Auditor(model, test, **INCOME, private=private, groups=["sex"])
    return auditor, {"inference": Inference(mechanisms="piecewise", epsilons=2)}


def _training(model, test, train, private, **keywords):
    auditor = Auditor(model, test, **INCOME, train=train, private=private, groups=["sex"], seed=5)
    training = Training(
        epsilons=2, runs=3, correction=["reconstruct", "forward", "none"], **keywords
    )
    return auditor, {"inference": Inference(enabled=False), "training": training}


def training_lightgbm():
    test, train = tables()
    model = trees(train[["age", "sex", "race"]], train["income"])
    return _training(model, test, train, {"age": AGE, "sex": SEX})


def training_logistic():
    test, train = tables()
    model = make_pipeline(StandardScaler(), logistic()).fit(train[NUMBERS], train["income"])
    return _training(model, test, train, None, settings="labels")


AUDITS = {
    build.__name__: build
    for build in (
        lightgbm,
        logistic_total_budget,
        function,
        three_classes,
        array,
        uncollected,
        training_lightgbm,
        training_logistic,
    )
}


def as_released(gate=None):
    """The gate with the later defaults off, so that its checks and its search are as they were."""
    codes = ["below_majority", "selection_ratio_fell", "proxy"]
    harms = dict.fromkeys(codes, "The release let it pass.")
    later = {"max_recall_loss": False, "max_total_epsilon": False, "accept": harms}
    return (gate or Gate()).model_copy(update=later)


@cache
def audited(name):
    """The auditor and its result, which tests share and must not change."""
    auditor, arguments = AUDITS[name]()
    return auditor, auditor.run(**arguments | {"gate": as_released(arguments.get("gate"))}, jobs=1)
