"""The reference record and its logistic model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from ldpaudit import Auditor, Numeric

REFERENCE = json.loads(Path(__file__).with_name("stroke_logistic.json").read_text())


def logistic_model():
    model = LogisticRegression()
    model.coef_ = np.array([REFERENCE["coef"]])
    model.intercept_ = np.array([REFERENCE["intercept"]])
    model.classes_ = np.array([0, 1])
    model.feature_names_in_ = np.array(REFERENCE["columns"], dtype=object)
    model.n_features_in_ = len(REFERENCE["columns"])
    return model


def auditor_of(model):
    record = pd.DataFrame([REFERENCE["record"]], columns=REFERENCE["columns"]).assign(stroke=1)
    private = {"age": Numeric(0, 1), "bmi": Numeric(0, 1)}
    return Auditor(model, record, label="stroke", private=private)
