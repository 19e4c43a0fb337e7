import subprocess
import sys

import cloudpickle
import pandas as pd
import pytest

from ldpaudit import InputError
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelCode, ModelFile

pytestmark = pytest.mark.quick

RULE = """\
from sklearn.dummy import DummyClassifier
from my_cuts.values import CUT

class Rule:
    def predict(self, frame):
        import my_late
        return my_late.SIGN * frame.x > CUT

def build():
    return DummyClassifier()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my_cuts").mkdir()
    (tmp_path / "my_cuts" / "values.py").write_text("CUT = 1")
    (tmp_path / "my_late.py").write_text("SIGN = -1")
    (tmp_path / "my_rule.py").write_text(RULE)
    (tmp_path / "model.pkl").write_bytes(b"\x80\x02cmy_rule\nRule\n)\x81.")
    yield tmp_path
    for name in ("my_rule", "my_late", "my_cuts", "my_cuts.values"):
        sys.modules.pop(name, None)


def test_users_modules_work_here_and_in_another_process_and_leave_the_path_alone(folder):
    before = list(sys.path)
    code = ModelCode(folder, recipe="my_rule:build")
    model, _ = open_model(ModelFile(folder / "model.pkl", True, code))
    assert model.predict(pd.DataFrame({"x": [-2, 2]}), "rows").tolist() == [True, False]
    assert sys.path == before
    worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer).predict.__globals__['CUT'])"
    sent = cloudpickle.dumps(model.original)
    said = subprocess.run([sys.executable, "-c", worker], input=sent, capture_output=True)
    assert said.stdout.strip() == b"1"


def test_a_failed_recipe_leaves_the_path_alone(folder):
    before = list(sys.path)
    with pytest.raises(InputError, match="failed"):
        open_model(ModelFile(folder / "model.pkl", True, ModelCode(folder, recipe="my_rule:no")))
    assert sys.path == before
