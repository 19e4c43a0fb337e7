"""What a run hands to a trainer, and what it gets back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import Protocol, runtime_checkable

import numpy as np

from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.findings import Finding

Replaced = Mapping[str, Array]
"""New values of private columns, as `Rows.inputs` takes them."""


@dataclass(frozen=True)
class TrainingSet:
    """One run's data, already randomised: it is the same in every epoch."""

    rows: Ints
    """The training rows that give the columns that are not replaced. They may repeat."""
    replaced: Replaced
    labels: Ints
    """Positions among the model's classes."""
    counts: Ints | None = None
    """How many people each line stands for. Only a trainer that `takes_counts` gets these."""
    label_noise: RandomizedResponse | None = None
    """Set where the trainer must apply the forward correction for this noise."""
    description: str = "the clean training rows"

    def repeated(self, rng: np.random.Generator) -> "TrainingSet":
        """A line per person, shuffled, since some models depend on the order."""
        if self.counts is None:
            return self
        lines = rng.permutation(np.repeat(np.arange(len(self.counts)), self.counts))
        replaced = {name: values[lines] for name, values in self.replaced.items()}
        return replace(
            self, rows=self.rows[lines], replaced=replaced, labels=self.labels[lines], counts=None
        )


@dataclass(frozen=True)
class Fitted:
    predict: Callable[[Replaced], Ints]
    """The class of every test row, with these values replaced. `{}` gives the clean rows."""
    findings: Sequence[Finding] = ()
    """Predicting may add to them."""
    precision: str | None = None
    """The floats that it was trained in, where the trainer chose them."""


class Trainer(Protocol):
    """Fits fresh copies of one subject's model. It lives for many runs, so it may cache."""

    takes_counts: bool
    single_threaded: bool
    """Whether a fit uses one core, so that runs are worth spreading over workers."""
    ignores_seed: bool
    """Whether the same rows surely give the same model, whatever the seed."""
    why_no_forward: str | None
    """None where the forward correction can be applied."""

    def fit(self, data: TrainingSet, seed: int) -> Fitted: ...


@runtime_checkable
class BlockTrainer(Protocol):
    """A trainer that may have a faster way for many small sets of counted lines."""

    fits_blocks: bool

    def fit_block(self, sets: Sequence[TrainingSet], seeds: Sequence[int]) -> list[Fitted]: ...


@contextmanager
def model_errors(data: TrainingSet) -> Iterator[None]:
    """Around a call of the model's own code, whose failure is a problem with the input."""
    try:
        yield
    except (Exception, SystemExit) as error:
        # Libraries call back into our losses. A `fit` that wants other arguments, and torch's
        # kernels, fail in the caller's frame; all else that is raised in ours is our fault.
        *_, (frame, _) = walk_tb(error.__traceback__)
        is_ours = frame.f_globals.get("__name__", "").startswith("ldpaudit.")
        if isinstance(error, AuditError) or (
            is_ours and not isinstance(error, TypeError | RuntimeError)
        ):
            raise
        raise InputError(
            f"A copy of the model could not be fitted on {data.description} ({describe(error)}). "
            "Its `fit` gets the features and the labels alone, and a CSV file has no `category` "
            "dtype. Give a `recipe` that needs no other argument and names its categorical "
            "columns, or turn training off."
        ) from error
