import numpy as np
import pytest

from ldpaudit import Gate, InputError, Training

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("zero", [0, 0.0, np.int64(0), np.float32(0)])
def test_a_limit_of_zero_stays_in_force(zero):
    assert repr(Gate(max_disparity=zero).model_dump(mode="json")["max_disparity"]) == "0.0"


@pytest.mark.parametrize("off", [False, None, np.False_])
def test_a_limit_is_turned_off(off):
    assert Gate(max_disparity=off).max_disparity is False


@pytest.mark.parametrize("value", [True, "0.1", "false", -0.1, 1.1, float("nan"), 10**400, [0.1]])
def test_any_other_limit_is_refused(value):
    with pytest.raises(InputError, match="Give a number from 0 to 1, or false"):
        Gate(max_disparity=value)


@pytest.mark.parametrize(
    "keys",
    [{"runs": True}, {"runs": 2.0}, {"runs": "2"}, {"learning_rate": 0}, {"device": "cpu\n"}],
)
def test_values_are_not_coerced(keys):
    with pytest.raises(InputError, match=r"is not valid\. Give"):
        Training(**keys)
