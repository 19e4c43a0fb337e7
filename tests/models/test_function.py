import numpy as np
import pandas as pd
import pytest

import ldpaudit
from tests.models.people import both_stages, clean_accuracy, codes, infer, people

TEST = people()


def older(frame):
    return frame.age > 49


def careless(frame):
    frame["age"] -= 49
    return frame.pop("age") > 0


@pytest.mark.parametrize(
    "function",
    [
        older,
        careless,
        lambda frame: list(older(frame).astype(float)),
        lambda frame: older(frame).to_frame(),
        lambda frame: older(frame.sort_values("age")),
    ],
)
def test_ways_to_answer(function):
    test = TEST.copy()
    result = infer(function, test)
    assert clean_accuracy(result) == pytest.approx(np.mean(older(TEST) == TEST.y))
    assert result.inference == infer(older, TEST).inference
    pd.testing.assert_frame_equal(test, TEST)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: frame.age / 100, "not a score"),
        (lambda frame: np.ones((len(frame), 2)), "one label per row"),
        (lambda frame: np.where(older(frame), "yes", "no"), "label_map"),
        (lambda frame: older(frame) + 1, "label_map"),
        (lambda frame: 2 * older(frame) - 1, "label_map"),
        (lambda frame: older(frame).astype("boolean").mask(frame.age > 70), "for every row"),
        (lambda frame: frame["height"], "failed to predict the test rows.*KeyError"),
    ],
)
def test_answers_that_are_not_the_labels_are_refused(function, message):
    with pytest.raises(ldpaudit.InputError, match=message):
        infer(function, TEST)


def test_class_that_the_test_rows_lack_counts_as_wrong():
    def three(frame):
        return np.digitize(frame.age, [49, 70])

    result = infer(three, TEST)
    assert clean_accuracy(result) == pytest.approx(np.mean(three(TEST) == TEST.y))
    assert (result.setup.classes, result.setup.classes_in_test) == (["0", "1", "2"], 2)


def test_random_and_batch_dependent_predictions_are_noticed():
    rng = np.random.default_rng(0)
    for function in (
        lambda frame: older(frame) ^ (rng.random(len(frame)) < 0.02),
        lambda frame: frame.age > frame.age.median(),
    ):
        assert "random_predictions" in codes(infer(function, TEST.head(40)))


def test_function_cannot_be_retrained():
    with pytest.raises(ldpaudit.InputError, match="cannot be retrained: function older"):
        both_stages(older, TEST, TEST)
