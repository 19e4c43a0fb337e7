import numpy as np
import pandas as pd

from ldpaudit import Auditor, Categorical, Inference


def findings(test):
    private = {"c": Categorical([0, 1])}
    auditor = Auditor(lambda frame: frame.z, test, label="y", private=private, drop_unlabelled=True)
    result = auditor.run(Inference(mechanisms="rr", epsilons=1, regions=False), jobs=1)
    return {finding.code: finding for finding in result.findings}


def test_a_folder_has_the_findings_of_its_rows_in_one_table(tmp_path):
    """Each file alone has constant predictions; together they do not."""
    parts = [
        pd.DataFrame({"c": [0, 1, np.nan, 1] * 5, "z": 0, "y": [0, 0, 0, np.nan] * 5}),
        pd.DataFrame({"c": [0, 1.0] * 10, "z": 1, "y": [1, np.nan] * 10}),
    ]
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / f"{number}.parquet")
    apart = findings(tmp_path)
    assert apart == findings(pd.concat(parts))
    assert "constant_predictions" not in apart
    assert apart["rows_dropped"].fields["rows"] == 15
    assert "missing in 5 of 25 test rows" in apart["missing_private_values"].message
