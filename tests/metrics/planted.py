"""Audits whose true figures can be worked out by hand.

The model answers with one private bit. At ε = ln 3 that bit is flipped a quarter of the time, so
an `exposed` row, which is answered from it, keeps its answer with probability 0.75. Other rows are
answered from a public copy.
"""

import math

import numpy as np
import pandas as pd

from ldpaudit import Auditor, Categorical, Design, Gate, Inference

EPSILON = math.log(3)
PLANTED = dict.fromkeys(["proxy", "input_without_effect"], "It is planted.")


def model(frame):
    return np.where(frame["exposed"] == 1, frame["bit"], frame["copy"])


def group(name, rows, *, exposed=0.0, wrong=0.0, exposed_wrong=0.0):
    """Shares of rows that are exposed and right, public and wrong, and exposed and wrong."""
    counts = [round(rows * share) for share in (exposed, wrong, exposed_wrong)]
    kind = np.repeat([1, 2, 3, 0], [*counts, rows - sum(counts)])
    bit = np.arange(rows) % 2
    return pd.DataFrame(
        {"g": name, "exposed": kind % 2, "bit": bit, "copy": bit, "y": bit ^ (kind >= 2)}
    )


def auditor(*parts, model=model, **options):
    table = pd.concat(parts, ignore_index=True)
    options = {"groups": ["g"], "features": ["exposed", "bit", "copy"]} | options
    return Auditor(model, table, label="y", private={"bit": Categorical([0, 1])}, **options)


def planted_gate(**keys):
    """A gate that allows for what is planted on purpose: the public copy, rows that ignore the
    private bit, and a loss of recall."""
    return Gate(**{"accept": PLANTED, "max_recall_loss": False} | keys)


def audit(*parts, gate=None, epsilons=EPSILON, designs=False, **options):
    inference = Inference(epsilons=epsilons, regions=False)
    gate, design = planted_gate(**gate or {}), Design(enabled=designs)
    return auditor(*parts, **options).run(inference, gate=gate, design=design)


def verdicts(result):
    return {check.name: check.verdict for check in result.checks}
