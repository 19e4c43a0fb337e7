"""Responses as a server holds them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ldpaudit import Plan
from ldpaudit.errors import InputError
from tests.plans.random_plans import plan_with

pytestmark = pytest.mark.quick


def plan_for(*names):
    """Each column has a part of three responses, and response N decodes to 10 N."""
    columns = {name: {"range": [0, 20], "integer": True} for name in names}
    stored = plan_with(columns, *(([name], {"cell": 0}, [[1, 1, 1]]) for name in names))
    for name, part in zip(names, stored["parts"], strict=True):
        part["responses"] = [{name: 0}, {name: 10}, {name: 20}]
    return Plan.model_validate(stored)


ONE, TWELVE = plan_for("age"), plan_for(*"abcdefghijkl")
SENT = np.random.default_rng(0).integers(3, size=(5, 12))
TABLE = pd.DataFrame(SENT, list("vwxyz")).add_prefix("response_").sort_index(axis=1)


@pytest.mark.parametrize(
    "dtype", [int, float, "Int64", "uint8[pyarrow]", str, "string[pyarrow]", object, "category"]
)
def test_columns_are_matched_by_name_and_the_index_is_kept(dtype):
    assert list(TABLE)[1:4] == ["response_1", "response_10", "response_11"]
    decoded = TWELVE.decode(TABLE.astype(dtype).assign(user=1, response_time=2.5))
    expected = pd.DataFrame(10 * SENT, TABLE.index, list(TWELVE.columns))
    pd.testing.assert_frame_equal(decoded, expected)


@pytest.mark.parametrize(
    "given",
    [
        SENT,
        SENT.tolist(),
        SENT.astype(str),
        tuple(map(tuple, SENT)),
        pd.DataFrame(SENT),
        pd.DataFrame(SENT).add_prefix("part"),
        pd.Series(SENT.tolist()),
        TABLE.rename(columns=str.upper),
        TABLE.to_dict("records"),
        TABLE.to_dict("list"),
        pl.from_pandas(TABLE),
        pa.Table.from_pandas(TABLE),
    ],
    ids=lambda given: type(given).__name__,
)
def test_other_forms(given):
    assert TWELVE.decode(given).to_numpy().tolist() == (10 * SENT).tolist()


def test_one_part_takes_a_series_or_a_flat_list():
    for given in (pd.Series(["2", "0"], [7, 7]), pd.Series([[2], [0]], [7, 7])):
        assert list(ONE.decode(given).itertuples()) == [(7, 20), (7, 0)]
    for given in ([2, 0], np.array([2, 0]), pl.Series([2, 0]), pa.array([2, 0])):
        assert ONE.decode(given).age.tolist() == [20, 0]
    assert ONE.decode([]).shape == (0, 1)


def test_a_private_column_may_have_a_responses_name():
    plan = plan_for("response_0", "b")
    both = pd.DataFrame({"response_0": [0], "response_1": [1], "response_0.1": [2]})
    assert plan.decode(both).to_numpy().tolist() == [[20, 10]]
    assert plan.decode(both[["response_1", "response_0"]]).to_numpy().tolist() == [[0, 10]]


@pytest.mark.parametrize("bad", [3, -1, 0.5, None, pd.NA, np.inf, "", "two", True, [1]], ids=repr)
def test_the_first_bad_row_is_named(bad):
    table = TABLE.astype(object)
    table.at["x", "response_10"], table.at["z", "response_0"] = bad, 9
    with pytest.raises(InputError, match=r"index 'x' .* response_10, .* 0 to 2\. .* 2 such row"):
        TWELVE.decode(table)


@pytest.mark.parametrize(
    "given",
    [
        TABLE.rename(columns={"response_0": "response_12"}),
        TABLE.rename(columns={"response_3": "user"}),
        TABLE.assign(response_12=0),
        pd.concat([TABLE, TABLE.response_0], axis=1),
        TABLE.rename(columns=lambda name: name.replace("response_", "r")),
        SENT[0],
        SENT[:, 1:],
        SENT[None],
        SENT > 0,
        None,
    ],
    ids=lambda given: type(given).__name__,
)
def test_what_could_be_misread_is_refused(given):
    with pytest.raises(InputError):
        TWELVE.decode(given)
