"""A linear model's scores as each row's own offset plus a term per numeric private column."""

from functools import cached_property

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Unreadable
from ldpaudit.parallel.seeds import stream
from ldpaudit.stages.inference.cells import combination_of, joint_chances
from ldpaudit.stages.inference.methods.linear.terms import read_term, single_rounding
from ldpaudit.stages.inference.methods.traced_model import Mismatch, TracedModel, random_values

_PROBES = 4096
_MOST_OFFSETS = 100_000_000


class AdditiveScores:
    def __init__(self, traced: TracedModel, moving: dict[str, Floats]) -> None:
        """`moving` holds the weighted segment ends of the columns that move the scores."""
        if traced.cut is None and not traced.structure.plain:
            raise Unreadable("calibration bends the boundary between several numeric columns")
        self.traced, self.subject = traced, traced.subject
        (self._trace,), numeric = traced.traces, traced.subject.numeric
        single = single_rounding(traced, moving)
        self.terms = [read_term(self._trace, n, numeric[n], e, single) for n, e in moving.items()]
        scale = np.abs(self._offsets).max() + sum(np.abs(t.values).max() for t in self.terms)
        self.rounding = max(single, (1e-7 if single else 1e-13) * (float(scale) + 1e-300))
        """Scores this near to a tie may fall either way."""
        self._check()

    @cached_property
    def _offsets(self) -> Floats:
        traced, leaders = self.traced, self.subject.patterns[0]
        if len(leaders) * traced.combinations > _MOST_OFFSETS:
            raise Unreadable("the rows and their combinations of categories are too many")
        step = max(1, self.subject.batch_rows // traced.combinations)
        parts = [
            self._trace.member.scorer.scores(self._trace.prepared(*traced.variants(part)))
            for part in np.split(leaders, range(step, len(leaders), step))
        ]
        return np.concatenate(parts).reshape(len(leaders), traced.combinations, -1)

    def offsets(self, rows: Ints) -> Floats:
        """The scores with every term at 0, by row, combination and score."""
        return self._offsets[self.subject.patterns[1][rows]]

    def combination_weights(self, rows: Ints, rule_set: RuleSet) -> Floats:
        weights: list[Floats] = [np.ones((len(rows), 1))]
        for name in self.traced.categories:
            rule = rule_set.categorical[name]
            weights.append(rule.probabilities(self.subject.test.private[name].values[rows]))
        return joint_chances(weights)

    def _check(self) -> None:
        """At random points, the sums must give the library's scores and the model's classes."""
        subject, traced = self.subject, self.traced
        rows = np.resize(subject.patterns[0], max(_PROBES, len(subject.patterns[0])))
        rng = stream(0, "self-check")
        for part in np.split(rows, range(subject.batch_rows, len(rows), subject.batch_rows)):
            values = random_values(subject, part, rng)
            combination = combination_of(subject, values, len(part))
            scores = self._offsets[subject.patterns[1][part], combination]
            for term in self.terms:
                scores = scores + term.at(values[term.name])
            allowed = 10 * (self.rounding + sum(term.error for term in self.terms))
            actual = self._trace.member.scorer.scores(self._trace.prepared(part, values))
            if cut := traced.cut:
                classes = np.where(scores[:, 0] > cut.score, cut.above, cut.below)
                clear = np.abs(scores[:, 0] - cut.score) > allowed
            else:
                classes, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
                clear = ranked[:, -1] - ranked[:, -2] > 2 * allowed
            wrong = (subject.predict(part, values) != classes) & clear
            if wrong.any() or not np.abs(actual - scores).max() <= allowed:
                raise Mismatch
