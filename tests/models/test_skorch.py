import numpy as np
import pytest
import skorch
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import ldpaudit
from tests.models.people import NUMBERS, both_stages, clean_accuracy, codes, infer, people

TRAIN, TEST = (people(seed=seed)[[*NUMBERS, "y"]] for seed in (0, 1))
CELLS, TEST_CELLS = (table[NUMBERS].to_numpy(np.float32) for table in (TRAIN, TEST))


class Scaled(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.layer = nn.Linear(3, outputs)

    def forward(self, X):
        return self.layer(((X.flatten(1) - torch.tensor([49, 30, 12])) / 18).to(X.dtype))


class ByName(Scaled):
    def forward(self, age, zone):
        return super().forward(torch.cat([age, age * 0 + 30, zone], dim=1).float())


def network(module=Scaled, kind=skorch.NeuralNetClassifier, **settings):
    torch.manual_seed(0)
    if kind is skorch.NeuralNetClassifier:
        settings["criterion"] = nn.CrossEntropyLoss
    return kind(module, max_epochs=4, lr=0.5, train_split=None, verbose=0, **settings)


@pytest.mark.parametrize("binary", [False, True])
def test_a_bare_network_is_audited_and_retrained(binary, capsys):
    settings = {"kind": skorch.NeuralNetBinaryClassifier, "module__outputs": 1} if binary else {}
    model = network(**settings).fit(CELLS, TRAIN.y.to_numpy(np.float32 if binary else np.int64))
    model.verbose = 1
    result = both_stages(model, TEST, TRAIN)
    assert clean_accuracy(result) == pytest.approx(np.mean(model.predict(TEST_CELLS) == TEST.y))
    assert result.training[0].accuracy.clean == pytest.approx(clean_accuracy(result), abs=0.05)
    assert "assumed_feature_order" in codes(result)
    assert "epoch" not in capsys.readouterr().out
    torch.manual_seed(5)
    assert both_stages(model, TEST, TRAIN).training == result.training


def test_class_names_stand_for_the_positions_that_it_predicts():
    names = np.array(["yes", "no"])
    model = network(classes=list(names)).fit(CELLS, TRAIN.y.to_numpy())
    result = both_stages(model, *(table.assign(y=names[table.y]) for table in (TEST, TRAIN)))
    assert clean_accuracy(result) == pytest.approx(np.mean(model.predict(TEST_CELLS) == TEST.y))
    assert result.training[0].accuracy.clean == pytest.approx(clean_accuracy(result), abs=0.05)


def test_a_module_that_takes_columns_by_name_still_gets_them():
    columns = ["age", "zone"]
    model = network(ByName).fit(TRAIN[columns], TRAIN.y.to_numpy())
    accuracy = np.mean(model.predict(TEST[columns]) == TEST.y)
    assert clean_accuracy(infer(model, TEST, features=columns)) == pytest.approx(accuracy)


def test_arrays_keep_their_shape():
    model = network().fit(CELLS[:, None], TRAIN.y.to_numpy())
    test, train = ({"x": x[:, None], "y": t.y} for x, t in ((TEST_CELLS, TEST), (CELLS, TRAIN)))
    result = both_stages(model, test, train, {"x": ldpaudit.Numeric(0, 80)})
    assert clean_accuracy(result) == pytest.approx(np.mean(model.predict(TEST_CELLS) == TEST.y))


@pytest.mark.parametrize("piped", [False, True])
def test_a_copy_never_starts_from_the_trained_weights(piped):
    model = network(Scaled().double() if piped else Scaled())
    model = make_pipeline(StandardScaler(), model) if piped else model
    model.fit(TRAIN[NUMBERS] if piped else CELLS, TRAIN.y.to_numpy())
    with pytest.raises(ldpaudit.InputError, match=r"instance of the module.*`recipe`"):
        both_stages(model, TEST, TRAIN)
    assert both_stages(model, TEST, TRAIN, recipe=network()).training[0].accuracy.clean > 0.6


def test_a_copy_never_overwrites_a_checkpoint(tmp_path):
    model = network(callbacks=[skorch.callbacks.TrainEndCheckpoint(dirname=str(tmp_path))])
    with pytest.raises(ldpaudit.InputError, match="TrainEndCheckpoint"):
        both_stages(model.fit(CELLS, TRAIN.y.to_numpy()), TEST, TRAIN)


def test_an_unfitted_network_is_refused():
    with pytest.raises(ldpaudit.InputError, match="not fitted"):
        infer(network(), TEST)
