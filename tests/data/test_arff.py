"""An ARFF file is named as such, with a way to convert it."""

import re

import pandas as pd
import pytest
import scipy.io.arff

from ldpaudit.data.tables import as_table
from ldpaudit.errors import InputError

ARFF = "% People\n\n@RELATION people\n@attribute age numeric\n@attribute y {no,yes}\n@data\n30,no\n"


def test_arff_is_named_and_its_advice_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "people.txt").write_text(ARFF)
    with pytest.raises(InputError, match="ARFF format") as refusal:
        as_table(path, "test")
    advice = re.search("`(.*)`", str(refusal.value))[1]
    eval(advice, {"DataFrame": pd.DataFrame, "scipy": scipy, "path": path})
    assert as_table("data.csv", "test").frame.to_dict("list") == {"age": ["30.0"], "y": ["no"]}
