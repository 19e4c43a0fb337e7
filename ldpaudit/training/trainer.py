"""The interface between a training run and the code that fits a copy of the model.

A run hands a `TrainingSet` to a `Trainer`, and gets a `Fitted` model back. There are two trainers:
`tabular.TabularTrainer` and `torch.trainer.TorchTrainer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from traceback import walk_tb

import numpy as np

from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import Finding, FindingKind

Replaced = Mapping[str, Array]
"""New values of private columns, by name, as `Rows.inputs` takes them."""

# The torch trainer reports this. It is declared here so that its code is known without torch.
SHORTCUT_FAILED = FindingKind.info(
    "training_shortcut_failed",
    "A faster way to train a torch module failed, so a plainer one was used",
    "Training with {shortcuts} failed ({error}), so runs were made in a plainer way.",
)


@dataclass(frozen=True)
class TrainingSet:
    """One run's data. It is already randomised, so every epoch sees the same values.

    The features are not copied. Line `i` is the training row `rows[i]`, with `replaced[name][i]` in
    each randomised column and with the label `labels[i]`.
    """

    rows: Ints
    """Positions in the training table. They may repeat."""
    replaced: Replaced
    labels: Ints
    """Positions among the model's classes."""
    counts: Ints | None = None
    """How many people each line stands for. Only a trainer that `takes_counts` gets these."""
    label_noise: RandomizedResponse | None = None
    """The labels' noise, if the trainer must apply the forward correction for it."""
    description: str = "the clean training rows"
    """What an error message calls this data."""
    negative_share: float = 0.0
    """The negative counts that reconstruction set to zero, as a share of the rows."""

    def repeated(self, rng: np.random.Generator) -> "TrainingSet":
        """Expand the counts to one line per person, shuffled since some models depend on order."""
        if self.counts is None:
            return self
        lines = rng.permutation(np.repeat(np.arange(len(self.counts)), self.counts))
        rows, labels = self.rows[lines], self.labels[lines]
        replaced = {name: values[lines] for name, values in self.replaced.items()}
        return replace(self, rows=rows, replaced=replaced, labels=labels, counts=None)


@dataclass(frozen=True)
class Fitted:
    """A fitted copy of the model."""

    predict: Callable[[Replaced], Ints]
    """Predicts the class of every test row, with these values replaced. `{}` means clean rows."""
    class_scores: Callable[[Replaced], Floats]
    """Likewise gives scores by row and class, unless the trainer's `score_kind` is labels."""
    findings: Sequence[Finding] = ()
    """The fallbacks that were taken. Predicting may add to them."""
    precision: str | None = None
    """The floating-point type that it was trained in, if the trainer chose it."""


class Trainer(ABC):
    """Fits fresh copies of one subject's model. It lives for many runs, so it may cache."""

    score_kind = ScoreKind.LABELS
    """What scores the copies give. With a recipe, that may differ from the audited model's."""
    takes_counts = False
    """Whether it can fit on distinct rows with counts, in place of repeated rows."""
    single_threaded = False
    """Whether a fit uses one core, so that runs are worth spreading over workers."""
    ignores_seed = False
    """Whether the same rows are certain to give the same model, whatever the seed."""
    fits_blocks = False
    """Whether `fit_block` is faster than separate fits, for small training sets with counts."""
    why_no_forward: str | None = None
    """Why the forward correction cannot be applied, or None if it can."""

    @abstractmethod
    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        """Fit a fresh copy of the model."""

    def fit_block(self, sets: Sequence[TrainingSet], seeds: Sequence[int]) -> list[Fitted]:
        """Fit a copy on each of several training sets."""
        return list(map(self.fit, sets, seeds))


@contextmanager
def model_errors(data: TrainingSet) -> Iterator[None]:
    """Report a failure of the model's code as an `InputError`, and let a bug in ldpaudit through.

    Libraries call back into our loss functions, so the frame that raised decides whose fault it is.
    A `fit` that wants other arguments, and torch's kernels, fail in their caller's frame, so a
    `TypeError` or `RuntimeError` counts as the model's even there.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        in_ldpaudit = frame.f_globals.get("__name__", "").startswith("ldpaudit.")
        is_our_bug = in_ldpaudit and not isinstance(error, TypeError | RuntimeError)
        if is_our_bug or isinstance(error, AuditError):
            raise
        raise InputError(
            f"A copy of the model could not be fitted on {data.description} ({describe(error)}). "
            "Its `fit` gets the features and the labels alone, and a CSV file has no `category` "
            "dtype. Give a `recipe` that needs no other argument and names its categorical "
            "columns, or turn training off."
        ) from error
