"""A whole file that names code which is not there is not called damaged."""

import pickle
import sys
from types import ModuleType

import joblib
import pytest
import skops.io
import torch
from sklearn.preprocessing import FunctionTransformer

import ldpaudit
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile

SAVERS = {
    "joblib": joblib.dump,
    "pickle": lambda model, path: path.write_bytes(pickle.dumps(model)),
    "skops": skops.io.dump,
    "torch": torch.save,
}


def refusal(path):
    with pytest.raises(ldpaudit.InputError) as caught:
        open_model(ModelFile(path, True))
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("__main__", "'tidy' from `__main__`, the script or notebook that saved it. Move it to a"),
        ("my_steps", "Install it, or if it is your own, put my_steps.py in"),
        ("sklearn.moved", "sklearn.moved, which is absent. Use the version of sklearn"),
        ("sklearn.base", "'tidy', which sklearn.base does not have. Use the version of sklearn"),
    ],
)
def test_the_absent_code_is_named(kind, module, message, tmp_path, monkeypatch):
    def tidy(rows):
        return rows

    tidy.__module__, tidy.__qualname__ = module, "tidy"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, sys.modules.get(module, ModuleType(module)))
        patch.setattr(sys.modules[module], "tidy", tidy, raising=False)
        SAVERS[kind](FunctionTransformer(tidy), tmp_path / "model")
    assert message in refusal(tmp_path / "model")


def test_a_plain_pickle_of_a_module_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    joblib.dump(torch.nn.Linear(2, 2), tmp_path / "model")
    assert "Call the module's `cpu()`" in refusal(tmp_path / "model")
