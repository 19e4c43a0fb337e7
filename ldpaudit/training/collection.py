"""One simulated collection of the training set."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.data.rows import Rows
from ldpaudit.mechanisms import Categorical, Domain, GridResponse, RandomizedResponse
from ldpaudit.mechanisms.channels import NumericChannel
from ldpaudit.mechanisms.domains import TRAINING_LEVELS
from ldpaudit.mechanisms.grid import nearest_level
from ldpaudit.mechanisms.plan import Budget, Plan, make_plan
from ldpaudit.options import Setting
from ldpaudit.subject import Subject


def training_plan(subject: Subject, setting: Setting, epsilon: float, budget: Budget) -> Plan:
    domains: dict[str, Domain] = {} if setting == "labels" else dict(subject.domains)
    if setting != "features":
        domains[subject.label] = Categorical(range(len(subject.classes.values)))
    return make_plan(GridResponse, epsilon, domains, budget, default_levels=TRAINING_LEVELS)


@dataclass(frozen=True)
class Axis:
    """A randomised column as codes from 0, with -1 for a missing value."""

    name: str
    response: RandomizedResponse
    codes: Ints
    grid: Floats | None = None

    @cached_property
    def length(self) -> int:
        """The values, and one more place where some are missing."""
        return self.response.size + bool((self.codes < 0).any())


@dataclass(frozen=True)
class Sample:
    """A training set: the rows it takes its other columns from, and a line of codes per axis."""

    rows: Ints
    codes: list[Ints]


class Collection:
    """The training set under one plan."""

    def __init__(self, train: Rows, label: str, plan: Plan) -> None:
        self.train, self._label = train, label
        self.axes: list[Axis] = []
        for name, channel in plan.channels.items():
            values: Array = train.labels if name == label else train.private[name].values
            if isinstance(channel, NumericChannel):
                levels = channel.mechanism.levels
                codes = nearest_level(np.nan_to_num(channel.domain.to_unit(values)), levels)
                response = RandomizedResponse(size=levels, epsilon=channel.epsilon)
                codes[np.isnan(values)] = -1
                self.axes.append(Axis(name, response, codes, channel.grid))
            else:
                self.axes.append(Axis(name, channel.response, values))

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Rows alike in all that is not randomised: each set's first row, and each row's set."""
        names = [axis.name for axis in self.axes]
        return self.train.patterns(names, *([] if self._label in names else [self.train.labels]))

    def collect(self, rng: np.random.Generator) -> Sample:
        """Randomise every person's values, once."""
        codes = [np.where(a.codes < 0, -1, a.response.sample(a.codes, rng)) for a in self.axes]
        return Sample(np.arange(len(self.train)), codes)

    def materialise(self, sample: Sample) -> tuple[pd.DataFrame, Ints]:
        """The sample as the model's inputs, and its labels."""
        values = {
            axis.name: codes if axis.grid is None else np.append(axis.grid, np.nan)[codes]
            for axis, codes in zip(self.axes, sample.codes, strict=True)
        }
        labels = values.pop(self._label, self.train.labels[sample.rows])
        return self.train.inputs(sample.rows, values), labels
