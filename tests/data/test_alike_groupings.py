"""Two groupings that differ in under ten people are not both published."""

import tomllib
from itertools import product

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from ldpaudit import Auditor, InputError, Numeric
from ldpaudit.attach import attaching as intake
from ldpaudit.cli.init import write_config
from ldpaudit.data.groups import _has_small_cut
from ldpaudit.models.files import ModelFile
from ldpaudit.schema.data_settings import ReadOptions

pytestmark = pytest.mark.quick


def people(differing, rows=600):
    rng = np.random.default_rng(0)
    sex = np.resize(["F", "M"], rows)
    table = pd.DataFrame({"x": rng.random(rows), "sex": sex, "town": rng.choice(list("abc"), rows)})
    table["gender"] = np.where((sex == "F") | (np.arange(rows) < 2 * differing), "woman", "man")
    return table.assign(y=(table.x > 0.5) * 1, sex_town=table.sex + table.town)


def auditor(table, groups, **keywords):
    keywords |= {"label": "y", "features": ["x"], "private": {"x": Numeric(0, 1)}}
    return Auditor(lambda f: (f.x > 0.5) * 1, table, groups=groups, **keywords)


def is_refused(*arguments, **keywords):
    try:
        auditor(*arguments, **keywords)
    except InputError as error:
        if "hold the same people" in str(error):
            return True
        raise
    return False


@pytest.mark.parametrize("other", ["sex", ["sex", "town"], "sex_town"])
@pytest.mark.parametrize(("differing", "refused"), [(0, False), (1, True), (9, True), (10, False)])
def test_groupings_that_differ_in_one_to_nine_people_are_refused(other, differing, refused):
    assert is_refused(people(differing), [other, "town", "gender"]) == refused


def test_two_crossings_with_a_column_in_common_are_pooled_and_not_refused():
    table = people(0).assign(band=np.arange(600) // 300)
    table.loc[:10, "town"] = ["d", "e"] * 5 + ["d"]
    assert not is_refused(table, [["sex", "town"], ["sex", "band"]])


def test_many_rows_of_few_people_are_few():
    table = pd.concat([people(3).reset_index(names="id")] * 4, ignore_index=True)
    assert is_refused(table, ["sex", "gender"], person="id")
    assert not is_refused(table, ["sex", "town"], person="id")


@pytest.mark.parametrize(("differing", "refused"), [(0, False), (1, True), (20, False)])
def test_a_folder_is_judged_by_all_its_rows(tmp_path, monkeypatch, differing, refused):
    monkeypatch.setattr(intake, "SAMPLE_ROWS", 100)
    for start in (0, 300):
        people(differing)[start : start + 300].to_parquet(tmp_path / f"{start}.parquet")
    assert is_refused(tmp_path, ["sex", "gender"]) == refused


def test_small_cuts_agree_with_trying_every_cut():
    rng, answers = np.random.default_rng(0), []
    sides = np.array(list(product([0, 1], repeat=8)))
    for _ in range(150):
        shared = rng.choice([0, 0, 1, 2, 4, 6], size=(4, 4)) + np.diag(rng.choice([5, 9, 30], 4))
        graph = np.block([[np.zeros((4, 4)), shared], [shared.T, np.zeros((4, 4))]])
        cuts = ((sides @ graph) * (1 - sides)).sum(axis=1)
        answers.append(((cuts > 0) & (cuts < 10)).any())
        assert _has_small_cut(sparse.csr_array(graph)) == answers[-1]
    assert 20 < sum(answers) < 130


@pytest.mark.parametrize(("differing", "groups"), [(1, ["sex"]), (30, ["sex", "gender"])])
def test_init_proposes_the_first_of_two_alike_groupings(tmp_path, differing, groups):
    table = people(differing).drop(columns="sex_town")
    table.to_csv(tmp_path / "test.csv", index=False)
    joblib.dump(LogisticRegression().fit(table[["x"]], table.y), tmp_path / "model.joblib")
    model, paths = ModelFile(tmp_path / "model.joblib", True), {"test": tmp_path / "test.csv"}
    write_config(model, paths, "y", None, ReadOptions(), tmp_path)
    assert tomllib.loads((tmp_path / "audit.toml").read_text())["data"]["groups"] == groups
