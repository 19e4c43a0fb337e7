import os
import pickle

import joblib
import pytest
from sklearn.naive_bayes import GaussianNB

pytestmark = pytest.mark.quick

# What to replace in the config, with what, and what the message must then say.
MISTAKES = [
    ('"test.csv"', '"tset.csv"', ["tset.csv does not exist", "Correct the path"]),
    ('"test.csv"', '"."', ["not a whole Parquet file", "must hold nothing else"]),
    ('"model.joblib"', '"gone.joblib"', ["gone.joblib does not exist"]),
    ('"model.joblib"', '"test.csv"', ["test.csv cannot be loaded", "joblib.dump"]),
    ('path = "model.joblib"', "", ["[model] path", "required"]),
    ('label = "y"', "", ["[data] label", "required"]),
    ('label = "y"', 'label = "yy"', ["test.csv has no column 'yy'", "Did you mean 'y'"]),
    ('label = "y"', 'label = "job"', ["'job' holds", "does not know", "label_map"]),
    ('label = "y"', 'label = "y"\npositive = 2', ["positive is 2", "Choose from 0, 1"]),
    ('label = "y"', 'label = "y"\npositive = [1]', ["positive is [1]", "Choose from 0, 1"]),
    ('label = "y"', 'label = "y"\nlabel_map = {1 = [0]}', ["label_map", "one class"]),
    ('["sex"]', '["sexx"]', ["no column 'sexx'", "Did you mean 'sex'"]),
    ('["sex"]', "3", ["[data] groups", "columns and crossings"]),
    ("epsilons", "epsilon", ["[inference] epsilon: unknown key", "Did you mean 'epsilons'"]),
    ("[inference]", "[inferance]", ["inferance: unknown key", "Did you mean 'inference'"]),
    ("[8]", "[0]", ["[inference] epsilons", "above 0"]),
    ("[8]", "[1, -2]", ["[inference] epsilons", "-2"]),
    ("[8]", "[nan]", ["[inference] epsilons", "nan"]),
    ("[8]", "[]", ["[inference] epsilons", "at least one"]),
    ('["rr"]', '["laplase"]', ["[inference] mechanisms", "Did you mean 'laplace'"]),
    ("[18, 80]", "[80, 18]", ["[private.age] range", "lower one first"]),
    ("[18, 80]", "[18]", ["[private.age] range", "two numbers"]),
    ("[private.age]", "[private.ages]", ["'ages' is not among the model's inputs", "'age'?"]),
    ("[private.age]", "[private.y]", ["'y' is the label", "Take it out"]),
    ("", "[private.zone]\ncategories = [10, 11]", ["'zone' holds 12, 13", "Add to the categories"]),
    ("", "[training]", ["no training set", "`train`"]),
    ("", "[gate]\nmax_disparity = 20", ["[gate] max_disparity", "from 0 to 1"]),
    ("", "[gate]\nepsilon = 3", ["epsilon", "8"]),
    ("[model]", "[model", ["audit.toml is not valid TOML", "line 1"]),
]


def assert_refused(outcome, phrases):
    assert outcome.exit_code == 2, outcome.output
    assert [phrase for phrase in phrases if phrase not in outcome.stderr] == [], outcome.stderr
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(("old", "new", "phrases"), MISTAKES)
def test_mistake_in_the_config(project, old, new, phrases):
    project.edit(old, new)
    assert_refused(project.run(), phrases)
    assert not project.out.exists()


def test_missing_config(project):
    project.config.unlink()
    assert_refused(project.run(), ["audit.toml does not exist"])


def test_empty_table_and_unfitted_model(project):
    project.test.head(0).to_csv(project.folder / "test.csv", index=False)
    joblib.dump(GaussianNB(), project.folder / "model.joblib")
    assert_refused(project.run(), ["test.csv is empty", "model.joblib", "not fitted"])


def test_all_problems_come_at_once(project):
    project.test.drop(columns="zone").assign(y=7).to_csv(project.folder / "test.csv", index=False)
    project.edit("[8]", "[0]")
    project.edit("", "[private.job]\ncategories = ['a', 'b']\n[gate]\nmax_disparty = 0.1")
    phrases = ["6 problems", "'htm'", "epsilons", "max_disparty", "'job'", "'zone'", "holds 7"]
    assert_refused(project.run("htm"), phrases)


@pytest.mark.parametrize("key", ['path = "model.joblib"', 'label = "y"'])
def test_missing_key_does_not_hide_a_missing_file(project, key):
    project.edit(key, "")
    (project.folder / "test.csv").unlink()
    assert_refused(project.run(), ["required", "test.csv does not exist"])


def test_out_is_a_file(project):
    project.out.write_text("mine")
    assert_refused(project.run(), ["Cannot write to the folder"])
    assert project.out.read_text() == "mine"


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("[model]", "[model]\ntrust_model = true"), ('label = "y"', "")],
)
def test_only_the_flag_lets_a_pickle_run(project, old, new):
    marker = project.folder / "ran"
    (project.folder / "model.joblib").write_bytes(pickle.dumps(MakesFolder(marker)))
    project.edit(old, new)
    assert_refused(project.call("run", project.config), ["model.joblib", "--trust-model"])
    assert not marker.exists()
    assert project.run().exit_code == 2
    assert marker.exists()


def test_a_syntax_error_shows_a_character_that_cannot_be_seen(project):
    project.config.write_text('[model]\npath =\xa0"model.joblib"\n', encoding="utf-8")
    outcome = project.run()
    assert outcome.exit_code == 2
    assert r"path =\xa0" in outcome.stderr


def test_a_mechanism_in_another_letter_case_is_refused(project):
    project.edit("", '\n[gate]\nmechanism = "RR"\n')
    outcome = project.run()
    assert outcome.exit_code == 2
    assert "'RR'" in outcome.stderr
