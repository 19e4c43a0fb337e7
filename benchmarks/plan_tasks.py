"""The tasks on which plans are compared with the standard mechanisms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ldpaudit import Auditor, Categorical, Gate, Numeric
from ldpaudit.domains import Domain

AUDITED_ROWS = 4000


@dataclass(frozen=True)
class Task:
    name: str
    table: pd.DataFrame
    """The inputs, and last the label."""
    estimator: Any
    private: dict[str, Domain]
    utility: float

    @property
    def gate(self) -> Gate:
        no_groups = {"max_disparity": False, "min_accuracy_ratio": False}
        targets_only = {"max_recall_loss": False, "max_total_epsilon": False}
        return Gate(min_utility=self.utility, min_class_utility=0.8, **no_groups, **targets_only)

    def fitted(
        self, rows: int = AUDITED_ROWS
    ) -> tuple[Any, pd.DataFrame, pd.DataFrame, pd.DataFrame]:
        """The model, the rows that trained it, other rows that choose, and fresh ones."""
        table, label = self.table.sample(frac=1, random_state=0), self.table.columns[-1]
        rows = min(rows, len(table) // 2)
        end = rows + min(6000, (len(table) - rows) // 3)
        train = table[end:][:30_000]
        model = self.estimator.fit(train.drop(columns=label), train[label])
        return model, train, table[:rows], table[rows:end]

    def auditor(self, model: Any, rows: pd.DataFrame) -> Auditor:
        return Auditor(model, rows, label=self.table.columns[-1], private=self.private)

    def auditors(self, rows: int = AUDITED_ROWS) -> tuple[Auditor, Auditor]:
        """For the rows that choose, and for fresh ones."""
        model, _, choosing, fresh = self.fitted(rows)
        return self.auditor(model, choosing), self.auditor(model, fresh)


def with_five_columns(adult: Task) -> Task:
    more = {"hours-per-week": _whole(1, 99), "capital-gain": Numeric(0, 99_999)}
    return replace(adult, private=adult.private | more)


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    table = pd.read_csv(path, usecols=columns, keep_default_na=False)[columns]
    return table.astype(
        dict.fromkeys(table[columns[:-1]].select_dtypes(exclude="number"), "category")
    )


def _whole(low: int, high: int) -> Numeric:
    return Numeric(low, high, integer=True)


def _trees() -> LGBMClassifier:
    return LGBMClassifier(verbose=-1, n_jobs=1, random_state=0)


def tasks(data: Path) -> Iterator[Task]:
    acs = _read(
        data / "acs_income_ca2018.csv.gz", ["AGEP", "SCHL", "WKHP", "COW", "MAR", "SEX", "PINCP"]
    )
    private: dict[str, Domain] = {
        "AGEP": _whole(17, 94),
        "SCHL": _whole(1, 24),
        "WKHP": _whole(1, 99),
    }
    yield Task("ACSIncome, LightGBM", acs, _trees(), private, 0.9)

    numbers = ["age", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
    adult = _read(
        data / "adult.csv.gz",
        [*numbers, "workclass", "marital-status", "occupation", "race", "sex", "income"],
    )
    married = Categorical(adult["marital-status"].cat.categories)
    private = {"age": _whole(17, 90), "education-num": _whole(1, 16), "marital-status": married}
    yield Task("Adult, LightGBM", adult, _trees(), private, 0.93)

    stroke = _read(
        data / "stroke.csv.gz",
        ["age", "avg_glucose_level", "hypertension", "heart_disease", "stroke"],
    )
    linear = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    private = {"age": Numeric(0, 82), "avg_glucose_level": Numeric(55, 272)}
    yield Task("Stroke, logistic regression", stroke, linear, private, 0.95)

    names = ["Age", "Balance", "EstimatedSalary", "CreditScore"]
    bank = _read(
        data / "bank_prepared.csv.gz",
        [*names, "Tenure", "NumOfProducts", "IsActiveMember", "Exited"],
    )
    network = MLPClassifier((32,), learning_rate_init=0.01, random_state=0)
    yield Task("Bank, MLP", bank, network, dict.fromkeys(names, Numeric(0, 1)), 0.95)
    yield Task("Bank, LightGBM", bank, _trees(), dict.fromkeys(names[:2], Numeric(0, 1)), 0.93)

    visits = ["number_inpatient", "number_emergency", "number_outpatient", "number_diagnoses"]
    stays = _read(
        data / "diabetes_readmission.csv.gz",
        [*visits, "time_in_hospital", "num_medications", "readmitted"],
    )
    linear = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    private = {"number_inpatient": _whole(0, 21), "number_diagnoses": _whole(1, 16)}
    yield Task("Readmission, three classes", stays, linear, private, 0.85)
