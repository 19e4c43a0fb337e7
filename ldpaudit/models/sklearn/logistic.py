"""What the settings of a `LogisticRegression` do, whichever version of scikit-learn names them.

Version 1.8 replaced `penalty` with `l1_ratio` and an infinite `C`, and 1.10 replaced `C` with its
inverse, `alpha`. While a setting is on its way out, its default is the word "deprecated".
"""

import math
from typing import Any


def penalty_strength(estimator: Any) -> float:
    """The factor of the penalty beside the summed loss: `alpha`, or 1 / `C`."""
    settings = estimator.get_params()
    if settings.get("penalty", "deprecated") is None:
        return 0.0
    inverse = settings.get("C", "deprecated")
    if inverse == "deprecated":
        return settings["alpha"]
    return 1 / inverse if inverse else math.inf


def has_l1_penalty(estimator: Any) -> bool:
    penalty = estimator.get_params().get("penalty")
    l1_share = {"l1": 1, "l2": 0}.get(penalty, estimator.l1_ratio)
    return bool(l1_share and penalty_strength(estimator))


def solver_of(estimator: Any) -> str:
    """With an L1 penalty, "auto" depends on the shape of the data, and stays "auto" here."""
    is_lbfgs = estimator.solver == "auto" and not has_l1_penalty(estimator)
    return "lbfgs" if is_lbfgs else estimator.solver
