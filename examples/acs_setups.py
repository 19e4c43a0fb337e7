"""The data and models of `paper_tabular.py`, whose docstring describes the files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB

import ldpaudit

PRIVATE = ("AGEP", "SEX", "RAC1P")
MODELS = {
    "logistic": LogisticRegression,
    "bayes": GaussianNB,
    "lightgbm": partial(LGBMClassifier, verbose=-1, n_jobs=1),
}


def _read(folder: Path, pattern: str, columns: list[str]) -> pd.DataFrame:
    files = sorted(Path(folder).glob(pattern))
    if len(files) != 1:
        raise ValueError(f"expected one file named {pattern} in {folder}, found {len(files)}")
    raw = pd.read_csv(files[0])
    if missing := [name for name in columns if name not in raw]:
        raise ValueError(f"{files[0]} lacks the columns {', '.join(missing)}")
    return raw


def _binary(raw: pd.DataFrame, by_mean: list[str], by_code: list[str]) -> pd.DataFrame:
    """1 where a `by_mean` column is at least its mean, and where a `by_code` column is 1."""
    table = pd.concat([raw[by_mean] >= raw[by_mean].mean(), raw[by_code] == 1], axis=1)
    return table.astype(int).reset_index(drop=True)


def acs_income(folder: Path) -> pd.DataFrame:
    """The distinct rows of ACSIncome, as five binary features and the label `PINCP`."""
    by_mean, by_code = ["AGEP", "SCHL", "WKHP"], ["SEX", "RAC1P", "PINCP"]
    raw = _read(folder, "acs_income*.csv*", by_mean + by_code)
    if not raw["PINCP"].isin([0, 1]).all():
        raise ValueError("PINCP must be the label, 0 or 1, not the income itself")
    return _binary(raw.drop_duplicates(), by_mean, by_code)


def acs_employment(folder: Path) -> pd.DataFrame:
    """ACSEmployment at ages 16 to 90, as six binary features and the label `ESR`."""
    by_mean, by_code = ["AGEP", "SCHL"], ["DIS", "NATIVITY", "SEX", "RAC1P", "ESR"]
    raw = _read(folder, "acs_employment*.csv*", by_mean + by_code)
    return _binary(raw[raw["AGEP"].between(16, 90)], by_mean, by_code)


@dataclass(frozen=True)
class Task:
    title: str
    read: Callable[[Path], pd.DataFrame]
    label: str
    group: str
    group_names: dict[str, str]

    def auditor(self, table: pd.DataFrame, model: str) -> ldpaudit.Auditor:
        """Fit the model on 80% of the rows, and audit it on the rest."""
        train, test = train_test_split(table, test_size=0.2, random_state=0)
        fitted = MODELS[model]().fit(train.drop(columns=self.label), train[self.label])
        private = dict.fromkeys(PRIVATE, ldpaudit.Categorical([0, 1]))
        return ldpaudit.Auditor(
            fitted, test, train=train, label=self.label, private=private, groups=[self.group]
        )


TASKS = {
    "income": Task("ACSIncome", acs_income, "PINCP", "SEX", {"1": "male", "0": "female"}),
    "employment": Task(
        "ACSEmployment", acs_employment, "ESR", "RAC1P", {"1": "white", "0": "non-white"}
    ),
}
