"""Another library's error is quoted with its cause, and without rows of the table."""

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit.errors import describe
from ldpaudit.models import open_model
from tests.models.people import NUMBERS, people

pytestmark = pytest.mark.quick

TEST = people(30).assign(
    name=[f"O'Surname{letter} Given" for letter in "abcdefghij"] * 3,
    note="Seen on the ward for a long talk about a confidential matter",
    lab=7.318,
    patient=range(880_001, 880_031),
)
SECRETS = ("surname", "the ward", "7.3", "8800", "nurse", "clerk")
PRINTERS = {
    "frame": str,
    "one row": lambda frame: frame.iloc[0],
    "records": lambda frame: frame.head(1).to_dict("records"),
    "array": lambda frame: frame.to_numpy(),
    "numbers": lambda frame: frame[["lab", "patient"]].to_numpy(),
    "csv": lambda frame: frame.to_csv(),
    "long csv": lambda frame: pd.concat([frame] * 50).to_csv(),
    "index": lambda frame: frame.set_index("name").lab,
    "sentence": lambda frame: f"{frame.name.iloc[0].upper()} has {frame.lab.iloc[0]:.1f}",
}


@pytest.mark.parametrize("role", ["model", "preprocess"])
@pytest.mark.parametrize("printer", PRINTERS)
def test_rows_are_hidden_and_the_cause_is_kept(printer, role):
    def fail(frame):
        raise ValueError(f"Bad data {PRINTERS[printer](frame)}. Cause: age must be from 18 to 65")

    model, _ = open_model(fail) if role == "model" else open_model(len, preprocess=fail)
    with pytest.raises(ldpaudit.InputError, match="Cause: age must be from 18 to 65") as refusal:
        model.predict(TEST, "the test rows")
    assert [secret for secret in SECRETS if secret in str(refusal.value).lower()] == []


def test_sizes_and_one_bad_cell_stay():
    model = LogisticRegression().fit(TEST[NUMBERS].to_numpy(), TEST.y)
    with pytest.raises(ValueError, match="features") as failure:
        model.predict(TEST[["age", "zone"]].to_numpy())
    assert describe(failure.value) == f"ValueError: {failure.value}".rstrip(".")
    with pytest.raises(ValueError, match="twelve") as failure:
        pd.Series(["twelve"]).astype(float)
    assert "'twelve'" in describe(failure.value)
    assert "twelve" not in describe(failure.value, cells=0)
