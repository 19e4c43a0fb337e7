"""Plans that ask, made by hand, for the tests of every part that takes one."""

import numpy as np

from ldpaudit.domains import Numeric
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import Leaf, Split
from ldpaudit.plans.plan import Origin, Plan
from ldpaudit.plans.questions import Questions


def asking_plan(private, points, classes=(0, 1), origin=None, collections=1, **keys):
    """A plan with a cell around each combination of `points`, which lists values by column.

    A missing value goes with a column's last point.
    """
    columns, values = columns_of(private), []

    def tree(left, chosen):
        if not left:
            values.append(chosen)
            return Leaf(cell=len(values) - 1)
        (name, listed), *others = left
        if len(listed) == 1:
            return tree(others, chosen | {name: listed[0]})
        low, high = listed[: len(listed) // 2], listed[len(listed) // 2 :]
        test = {"at_most": (low[-1] + high[0]) / 2} if columns[name].range else {"among": low}
        yes, no = (tree([(name, side), *others], chosen) for side in (low, high))
        return Split(column=name, missing="no", yes=yes, no=no, **test)

    cells = tree([(name, tuple(listed)) for name, listed in points.items()], {})
    defaults = {
        "shares": np.full(len(values), 1 / len(values)).round(4).tolist(),
        "weights": (9, 1),
        "class_weights": [1.0] * len(classes),
        "cut": 1.0,
    }
    questions = Questions(cells=cells, values=values, classes=classes, **defaults | keys)
    return Plan.of(columns, questions, origin or Origin(), collections)


def counting_plan(cells=4, classes=("no", "yes"), **keys):
    """A plan for the whole number `x`, with a cell for each value from 0."""
    private = {"x": Numeric(0, cells - 1, integer=True)}
    return asking_plan(private, {"x": range(cells)}, classes, **keys)
