"""ACSIncome as Carey, Bhaila and Wu prepare it: five binary features."""

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB

from ldpaudit import Auditor, Categorical

FEATURES = ["AGEP", "SCHL", "WKHP", "SEX", "RAC1P"]
MODELS = {
    "logistic": LogisticRegression,
    "bayes": GaussianNB,
    "lightgbm": lambda: LGBMClassifier(verbose=-1, n_jobs=1),
}


def split(path):
    raw = pd.read_csv(path).drop_duplicates()
    table = pd.DataFrame({name: raw[name] >= raw[name].mean() for name in FEATURES[:3]})
    table = table.assign(SEX=raw["SEX"] == 1, RAC1P=raw["RAC1P"] == 1, PINCP=raw["PINCP"])
    return train_test_split(table.astype(int), test_size=0.2, random_state=0)


def auditor(name, train, test):
    model = MODELS[name]().fit(train[FEATURES], train["PINCP"])
    private = {column: Categorical([0, 1]) for column in ("AGEP", "SEX", "RAC1P")}
    return Auditor(model, test, label="PINCP", train=train, private=private, groups=["SEX"])
