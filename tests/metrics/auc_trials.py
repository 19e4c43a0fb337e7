"""Simulated test sets whose true loss of AUC is known, to count how often its interval misses.

`python -m tests.metrics.auc_trials` prints the misses of every case, from 2,000 trials each.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from ldpaudit.metrics.ranking import RowScores, ScoredRows
from ldpaudit.metrics.tally import Population


@dataclass(frozen=True)
class Case:
    """A class's score is normal, and `gap` higher for the rows of that class.

    The noise is normal too. For a share of the people, `spoilt`, it also takes the gap away twice
    over. With `repeats`, a person has that many rows on average, all alike but for the noise.
    """

    people: int = 400
    positive: float = 0.3
    gap: float = 1.5
    noise: float = 0.5
    spoilt: float = 0.0
    copies: int = 4
    weight_spread: float = 0.0
    repeats: float = 1
    mixed_labels: bool = False
    """Whether a person's rows have separate labels."""
    classes: int = 2
    runs: int = 0
    run_spread: float = 0.0
    """The mean of the exponential share of the gap that a training run loses."""

    @property
    def true_loss(self):
        kept = 1 - self.run_spread * -np.log((np.arange(4000) + 0.5) / 4000)
        gaps = self.gap * kept / np.sqrt(2 * (1 + self.noise**2))
        private = (1 - self.spoilt) * ndtr(gaps) + self.spoilt * ndtr(-gaps)
        return ndtr(self.gap / np.sqrt(2)) - private.mean()

    def misses(self, trials, seed=0):
        """The shares of trials whose interval is wholly above, and wholly below, the truth.

        A third number is its mean width, over that of a normal interval with the true variance.
        Each trial is one group, so that all are measured at once.
        """
        rng, count = np.random.default_rng(seed), trials * self.people
        persons = np.repeat(np.arange(count), rng.geometric(1 / self.repeats, count))
        shares = [1 - self.positive * (self.classes - 1), *[self.positive] * (self.classes - 1)]
        labels = rng.choice(self.classes, len(persons), p=shares)
        labels = labels if self.mixed_labels else labels[persons]
        weights = rng.lognormal(0, self.weight_spread, count)[persons]
        trial_of, gap = persons // self.people, self.gap * np.eye(self.classes)[labels]
        base = rng.normal(size=(count, self.classes))[persons]
        signs = np.where(rng.random(count) < self.spoilt, -1, 1)[persons, None]
        rows, private = np.repeat(np.arange(len(persons)), self.copies), []
        for _ in range(self.runs or 1):
            kept = 1 - rng.exponential(self.run_spread, trials)[trial_of, None]
            scores = (base + signs * kept * gap)[rows]
            scores += rng.normal(0, self.noise, scores.shape)
            private.append(RowScores.of(scores, rows, np.full(len(rows), 1 / self.copies)))
        people = Population(labels, [], None, weights=weights, persons=persons)
        clean = [RowScores.of(base + gap)] * len(private)
        scored = ScoredRows.of(people, clean, [private], trained=bool(self.runs)).by(trial_of)
        loss, shown = scored.auc_loss(0.05), scored.has_auc
        lower, upper = loss.lower[0, shown], loss.upper[0, shown]
        width = (upper - lower).mean() / (2 * 1.96 * loss.value[0, shown].std())
        return (lower > self.true_loss).mean(), (upper < self.true_loss).mean(), width


CASES = {
    "plain": Case(),
    "small": Case(people=40, positive=0.4),
    "rare class": Case(people=600, positive=0.025, copies=2),
    "near 1": Case(people=200, gap=3.5, noise=0.8),
    "few rows lose": Case(gap=2.5, noise=0.05, spoilt=0.02, copies=1),
    "one noisy copy": Case(people=150, noise=2, copies=1),
    "skewed weights": Case(weight_spread=1.2, spoilt=0.05, copies=1),
    "people": Case(people=150, repeats=4, spoilt=0.1, copies=1),
    "people in both classes": Case(people=100, repeats=4, spoilt=0.1, mixed_labels=True, copies=1),
    "rare people": Case(people=300, positive=0.06, repeats=3, spoilt=0.05, copies=1),
    "four classes": Case(people=200, positive=0.1, classes=4, spoilt=0.05, copies=1),
    "runs": Case(people=200, runs=10, run_spread=0.15, copies=1),
    "many people": Case(people=1000, positive=0.4, noise=1, spoilt=0.3, repeats=1.5, copies=1),
    "large": Case(people=2000, positive=0.25, noise=1, spoilt=0.1, copies=1),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        above, below, width = case.misses(2000)
        print(f"{name}: {above:.1%} above, {below:.1%} below, {width:.2f} times the normal width")
