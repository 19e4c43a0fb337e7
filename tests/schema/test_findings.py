import numpy as np
import pytest

from ldpaudit.schema import findings
from ldpaudit.schema.findings import FindingKind, merged

pytestmark = pytest.mark.quick


def test_findings_merge_by_their_fields_and_are_worded_from_the_sums(monkeypatch):
    monkeypatch.setattr(findings, "KINDS", {})
    odd = FindingKind(
        "odd",
        "Odd values",
        lambda rows, **_: "serious" if rows > 10 else "info",
        "{column} is odd in {rows} rows.",
        counts=("rows",),
    )
    parts = [odd(column="q1", rows=np.int64(6)), odd(column="q2", rows=1), odd(column="q1", rows=6)]
    assert [(f.severity, f.message, f.fields) for f in merged(parts)] == [
        ("serious", "q1 is odd in 12 rows.", {"column": "q1", "rows": 12}),
        ("info", "q2 is odd in 1 rows.", {"column": "q2", "rows": 1}),
    ]
