"""The model judged with no noise, which shows what no ε can achieve.

An audit says so before its long work, and `init` proposes only limits that can be met.
"""

import warnings
from dataclasses import replace

import numpy as np

from ldpaudit.audit import provenance
from ldpaudit.figures.measuring import measure
from ldpaudit.figures.registry import SCORES
from ldpaudit.figures.tally import Predictions, Tally
from ldpaudit.gate.judging import judge
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.notes import BROKEN_WITHOUT_NOISE
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Check
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.settings import Settings
from ldpaudit.stages.base import evidence_of, population_of
from ldpaudit.subject import Subject


class _Unchanged(Candidate):
    stage = "inference"


class WithoutNoise:
    """The figures of a candidate that changes no prediction, with the intervals of these rows."""

    def __init__(self, subject: Subject, settings: Settings, *, by_groups: bool = True) -> None:
        people, clean = population_of(subject), subject.clean
        unchanged = Predictions.of_probabilities(clean, np.eye(subject.classes.width)[clean])
        tally = Tally.of(people if by_groups else replace(people, partitions=()), unchanged, SCORES)
        spent = {"epsilon": 0, "epsilon_by_column": {}, "epsilon_total": 0, "delta_total": 0}
        given = {"mechanism": "no noise", "formulas": {}, **spent}
        self._candidate = _Unchanged(**measure(tally, "inference", evidence_of(settings), given))
        self._setup = provenance.setup(subject, settings)

    def checks(self, gate: Gate) -> list[Check]:
        """The checks that count under the gate's limits."""
        return judge(gate.unselective(), self._setup, [self._candidate])["checks"]

    def broken_limits(self, gate: Gate) -> list[Finding]:
        findings = judge(gate.unselective(), self._setup, [self._candidate])["findings"]
        return [finding for finding in findings if finding.code == BROKEN_WITHOUT_NOISE.code]


def warn_of_broken_limits(subject: Subject, settings: Settings, gate: Gate) -> None:
    """Warn of each limit that the model breaks by itself. The audit's result says so too."""
    by_groups = any(figure.without_privacy for figure in gate.figures("inference"))
    for finding in WithoutNoise(subject, settings, by_groups=by_groups).broken_limits(gate):
        warnings.warn(finding.message, stacklevel=4)
