"""Pick the model that stands up to the noise, design a plan for it, log its audit to MLflow, and
catch a worse model. It needs the extra `mlflow`, and writes to reports/selection and to MLflow's
store, which by default is in the working folder."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import ldpaudit

out = Path("reports/selection").absolute()

# Made-up loan applicants.
rng, n = np.random.default_rng(0), 6000
people = pd.DataFrame(
    {"age": rng.integers(18, 81, n), "savings": rng.normal(size=n), "rural": rng.integers(0, 2, n)}
)
inputs = list(people.columns)
score = 0.08 * (people["age"] - 50) + 3 * people["savings"] + rng.logistic(size=n)
people["repaid"] = (score > 0).astype(int)
people["area"] = np.where(people["rural"], "country", "town")
train, test = people[:3000], people[3000:]
private = {"age": ldpaudit.Numeric(18, 80, integer=True)}

search = GridSearchCV(
    DecisionTreeClassifier(random_state=0),
    {"max_depth": [1, 4, 8]},
    scoring=ldpaudit.make_scorer("accuracy", private=private, mechanism="piecewise", epsilon=2),
    cv=3,
).fit(train[inputs], train["repaid"])
print(f"Chose {search.best_params_}, with an accuracy of {search.best_score_:.3f} under privacy.")


def auditor_of(model: DecisionTreeClassifier) -> ldpaudit.Auditor:
    return ldpaudit.Auditor(
        model, test, train=train, label="repaid", positive=1, groups=["area"], private=private
    )


gate = ldpaudit.Gate(min_utility=0.95)
plan = auditor_of(search.best_estimator_).design(gate=gate)
print(f"The plan spends ε = {plan.epsilon_total:.2f}.")


def audit(model: DecisionTreeClassifier) -> ldpaudit.Result:
    inference = ldpaudit.Inference(plan=plan, regions=False)
    return auditor_of(model).run(inference, ldpaudit.Training(enabled=False), gate)


approved = audit(search.best_estimator_)
with mlflow.start_run():
    mlflow.log_params(search.best_params_)
    approved.log_mlflow("json,markdown")
print(f"Logged {len(approved.metrics())} metrics and the verdict, {approved.verdict}.")

# A fault in next month's labels: many repayments in the country go unrecorded.
lost = (train["rural"] == 1) & (train["savings"] < 1)
worse = clone(search.best_estimator_).fit(train[inputs], train["repaid"].mask(lost, 0))
comparison = ldpaudit.compare(approved, audit(worse))
comparison.save(out)
print(comparison)
