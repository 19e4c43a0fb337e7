"""Audit both stages of a scikit-learn pipeline, and write the report to reports/pipeline."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ldpaudit

# Made-up loan applicants.
rng, n = np.random.default_rng(0), 6000
people = pd.DataFrame(
    {
        "age": rng.integers(18, 81, n),
        "savings": rng.lognormal(0, 0.6, n),
        "region": rng.choice(["north", "south", "islands"], n, p=[0.5, 0.35, 0.15]),
    }
)
score = 0.03 * (people["age"] - 50) + 3 * np.log(people["savings"]) + rng.logistic(size=n)
people["repaid"] = np.where(score > 0, "yes", "no")
train, test = people[:4000], people[4000:]

model = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["region"]), remainder=StandardScaler()),
    LogisticRegression(),
).fit(train.drop(columns="repaid"), train["repaid"])

auditor = ldpaudit.Auditor(
    model,
    test,
    train=train,
    label="repaid",
    positive="yes",
    groups=["region"],
    private={
        "age": ldpaudit.Numeric(18, 80),
        "region": ldpaudit.Categorical(["north", "south", "islands"]),
    },
)
result = auditor.run(
    inference=ldpaudit.Inference(mechanisms=["piecewise", "laplace"], epsilons=[1, 2, 4]),
    training=ldpaudit.Training(settings=["both"], epsilons=[2], runs=10),
    gate=ldpaudit.Gate(epsilon=2, max_accuracy_loss=0.05),
)
result.save("reports/pipeline")
print(result)
