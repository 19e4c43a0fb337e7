"""Reading arrays: names, suffixes, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from ldpaudit import Auditor, Categorical, InputError, Numeric
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import as_table

pytestmark = pytest.mark.quick

X = np.random.default_rng(0).random((40, 2, 3))
Y = (X.mean(axis=(1, 2)) > 0.5).astype(int)


def bright(x):
    return (x.mean(axis=(1, 2)) > 0.5).astype(int)


def attach(test, model=bright, **keywords):
    return Auditor(model, test, **{"label": "y", "private": {"x": Numeric(0, 1)}} | keywords)


@pytest.mark.parametrize(
    ("stored", "names", "role", "taken"),
    [
        ("x_train y_train x_test y_test", "y x", "test", "y_test x_test"),
        ("x_train y_train x_test y_test", "y x", "train", "y_train x_train"),
        ("x_train y_train x_test y_test", "y_test x_test", "train", "y_train x_train"),
        ("x_train y_train x_test y_test", "y_train x_train", "test", "y_train x_train"),
        ("x y x_test y_test", "y x", "test", "y_test x_test"),
        ("x y x_test y_test", "y_test x_test", "train", "y x"),
        ("y blood blood_test", "y blood", "test", "y blood"),
        ("y blood blood_test", "y blood_test", "train", "y blood_test"),
    ],
)
def test_a_name_takes_the_array_of_its_role(stored, names, role, taken):
    table = as_table({key: np.array([key]) for key in stored.split()}, role, names.split())
    assert table.frame[names.split()].iloc[0].tolist() == taken.split()


def test_elements_are_columns_in_row_major_order():
    frame = as_table((np.asfortranarray(X), Y[:, None]), "test", ["y", "x"]).frame
    assert list(frame)[2:] == ["x[0,2]", "x[1,0]", "x[1,1]", "x[1,2]", "y"]
    assert (frame["x[1,0]"] == X[:, 1, 0]).all()


@pytest.mark.parametrize(
    ("test", "keywords", "message"),
    [
        ((X, Y[:-1]), {}, "'x' has 40, 'y' has 39"),
        ((X.astype(object), Y), {}, "'x' has the dtype object"),
        ((X.astype(complex), Y), {}, "'x' has the dtype complex"),
        (([[1, 2], [3]], [0, 1]), {}, "'x' is not a regular array"),
        ((np.ma.masked_less(X, 0.1), Y), {}, "masked values"),
        ((pd.DataFrame(X[:, 0]), Y), {}, "column names would be lost"),
        ((X, np.where(np.arange(40) == 3, np.nan, Y)), {}, "missing in 1 rows.* index 3"),
        ((X, np.eye(2)[Y]), {}, r"'y' \(the label\) has the shape \(40, 2\)"),
        ((X, np.array(1)), {}, r"'y' has the shape \(\)"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ((X, Y, Y), {}, "test is a tuple"),
        ({"a": X}, {}, "none of the arrays 'y', 'x'. It holds 'a'"),
        ({"xs": X, "y": Y}, {}, "no array 'x'.*Did you mean 'xs'"),
        ((X, Y), {"groups": ["x"]}, "Give one value per row"),
        ((X, Y), {"groups": ["x[0,0]"]}, "has no array"),
        ((X, Y), {"groups": pd.Series([0, 1])}, "2 values and the test set 40 rows"),
        ((X, Y), {"train": (X.reshape(40, 3, 2), Y)}, r"\(2, 3\) in the test set and \(3, 2\)"),
        ((X, Y), {"private": {"x": Categorical([0, 1])}}, r"\(240 values\), outside"),
        ({"x_test": X, "y_train": Y}, {"label": "y_train"}, "mixes test and training"),
        ((X, Y), {"model": LogisticRegression().fit(X[:, 0], Y)}, "3 inputs and would get 6"),
        (
            (X[:, 0], Y),
            {"model": LogisticRegression().fit(pd.DataFrame(X[:, 0], columns=list("abc")), Y)},
            "elements of the array 'x' have no names",
        ),
    ],
)
def test_a_bad_array_is_one_clear_problem(test, keywords, message):
    with pytest.raises(InputError, match=message) as caught:
        attach(test, **keywords)
    assert len(caught.value.problems) == 1


class Tripwire:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_never_loaded(tmp_path):
    objects = np.array([Tripwire(tmp_path / "ran")] * 40)
    np.savez(path := tmp_path / "data.npz", x=X, y=Y, notes=objects)
    assert len(attach(path).utility("laplace", 8, precision=0.2)) == 40
    with pytest.raises(InputError, match="'notes' has the dtype object"):
        attach(path, groups=["notes"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused(tmp_path, save):
    save(path := tmp_path / "data.npz", x=X, y=Y)
    whole = path.read_bytes()
    for content in (b"", whole[:3], whole[:900], whole[:-9], whole[:600] + bytes(9) + whole[609:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="cannot be read"):
            attach(path)


def test_a_lone_array_file_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(InputError, match="single array with no name"):
        attach(tmp_path / "x.npy")


@pytest.mark.parametrize("kept", [0, 1])
def test_replacing_many_columns_is_like_setting_each(kept):
    frame = pd.DataFrame(np.arange(60, dtype=np.uint8).reshape(5, 12)).rename(columns=str)
    rows = np.array([4, 4, 0])
    new = {name: np.arange(3.0) + int(name) for name in reversed(frame.columns[kept:])}
    mixed = {
        "3": np.arange(3),
        "5": pd.Series(list("aba"), dtype="category"),
        "7": pd.Series(list("abc"), dtype=object),
        "8": pd.Series([True, False, True]),
    }
    for values in (new, new | mixed):
        expected = frame.take(rows).reset_index(drop=True).assign(**values)
        pd.testing.assert_frame_equal(with_values(frame, rows, values), expected)
