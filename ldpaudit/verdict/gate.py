"""The three-way gate. It reads stored figures only, so a result can be judged again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from ldpaudit.estimate import Estimate
from ldpaudit.options import Gate
from ldpaudit.schema import (
    Check,
    Grouping,
    InferenceCandidate,
    Setup,
    Stage,
    TrainingCandidate,
    Verdict,
)
from ldpaudit.verdict import notes
from ldpaudit.verdict.scope import binding_groupings, selects
from ldpaudit.verdict.single_runs import runs_over_limit

Comparison = Literal["at most", "at least", "above"]

_FIGURES = {
    "max_disparity": "disparity",
    "min_accuracy_ratio": "accuracy_ratio",
    "min_selection_ratio": "selection_ratio",
    "max_runs_over_limit": "runs_over_limit",
    "better_than_chance": "balanced_accuracy",
    "max_accuracy_loss": "accuracy_loss",
    "min_utility": "utility",
    "min_worst_utility": "worst_utility",
}
TARGETS = ("min_utility", "min_worst_utility", "max_accuracy_loss")
"""The limits for which the least ε is searched."""
_COMPARISONS: dict[str, Comparison] = {"max": "at most", "min": "at least", "better": "above"}


class Judgement(TypedDict):
    verdict: Verdict
    checks: list[Check]
    unsettled: list[Check]
    advisory: list[str]


def compare(estimate: Estimate | None, comparison: Comparison, limit: float) -> Verdict:
    """Pass when the whole interval meets the limit, and fail when none of it does."""
    if estimate is None or estimate.lower is None or estimate.upper is None:
        return "inconclusive"
    meets = [
        {"at most": end <= limit, "at least": end >= limit, "above": end > limit}[comparison]
        for end in (estimate.lower, estimate.upper)
    ]
    return "pass" if all(meets) else "inconclusive" if any(meets) else "fail"


def worst_verdict(checks: Sequence[Check]) -> Verdict:
    """With no checks, nothing has been shown to pass."""
    verdicts = {check.verdict for check in checks}
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"


def unselective(gate: Gate) -> Gate:
    """The same limits, for whichever candidate they are given."""
    return gate.model_copy(update=dict.fromkeys(("mechanism", "setting", "epsilon")))


def judge(
    gate: Gate, setup: Setup, candidates: Sequence[InferenceCandidate | TrainingCandidate]
) -> Judgement:
    groupings = candidates[0].groupings
    binding = binding_groupings(gate, [grouping.columns for grouping in groupings.values()])
    checks, unsettled = [], []
    for candidate in candidates:
        for check in _CandidateJudge(gate, setup, candidate, binding).checks():
            if check.advisory and check.verdict == "inconclusive":
                unsettled.append(check)
            else:
                checks.append(check)
    advisory = [name for name, g in groupings.items() if frozenset(g.columns) not in binding]
    advisory += [
        f"{name} = {group.name}"
        for name, grouping in groupings.items()
        for group in grouping.groups
        if group.small
    ]
    return Judgement(
        verdict=worst_verdict(checks), checks=checks, unsettled=unsettled, advisory=advisory
    )


@dataclass(frozen=True)
class _CandidateJudge:
    gate: Gate
    setup: Setup
    candidate: InferenceCandidate | TrainingCandidate
    binding: set[frozenset[str]]

    @property
    def stage(self) -> Stage:
        return "training" if isinstance(self.candidate, TrainingCandidate) else "inference"

    def checks(self) -> Iterator[Check]:
        candidate = self.candidate
        kind = (
            candidate.setting if isinstance(candidate, TrainingCandidate) else candidate.mechanism
        )
        if not selects(self.gate, self.stage, kind, candidate.epsilon):
            return
        for name, grouping in candidate.groupings.items():
            advisory = frozenset(grouping.columns) not in self.binding
            for key, estimate in self._group_figures(grouping).items():
                yield self._check(key, estimate, name, advisory=advisory)
                if gap := grouping.small_group_gaps.get(_FIGURES[key]):
                    note = f"The gap is between {' and '.join(gap.groups)}, despite few rows."
                    check = self._check(key, gap.estimate, name, advisory=True, note=note)
                    if check.verdict == "fail":
                        yield check
        if not self.binding:
            for key in self._group_figures(None):
                yield self._check(key, None)
        overall = {
            "better_than_chance": candidate.balanced_accuracy,
            "max_accuracy_loss": candidate.accuracy_loss,
        }
        if isinstance(candidate, InferenceCandidate):
            overall["min_utility"] = candidate.utility.average
            overall["min_worst_utility"] = candidate.utility.worst
        for key, estimate in self._in_force(overall).items():
            yield self._check(key, estimate)

    def _in_force(self, figures: dict[str, Estimate | None]) -> dict[str, Estimate | None]:
        return {key: e for key, e in figures.items() if getattr(self.gate, key) is not False}

    def _group_figures(self, grouping: Grouping | None) -> dict[str, Estimate | None]:
        figures = {
            "max_disparity": grouping.disparity if grouping else None,
            "min_accuracy_ratio": grouping.accuracy_ratio if grouping else None,
            "min_selection_ratio": grouping.selection_ratio.private if grouping else None,
        }
        if self.stage == "training":
            figures["max_runs_over_limit"] = (
                runs_over_limit(grouping, self.gate.max_disparity, self.setup.confidence)
                if grouping
                else None
            )
        return self._in_force(figures)

    def _check(
        self,
        key: str,
        estimate: Estimate | None,
        grouping_name: str | None = None,
        *,
        advisory: bool = False,
        note: str = "",
    ) -> Check:
        candidate, figure = self.candidate, _FIGURES[key]
        comparison = _COMPARISONS[key.partition("_")[0]]
        limit = 1 / self.setup.classes_in_test if comparison == "above" else getattr(self.gate, key)
        verdict = compare(estimate, comparison, limit)
        grouping = None if grouping_name is None else candidate.groupings[grouping_name]
        if estimate is None:
            note = notes.why_undefined(figure, grouping, self.setup.min_group_size)
        elif not note:
            note = notes.groups_behind(figure, grouping) if grouping else ""
            if verdict == "inconclusive":
                runs = candidate.runs if isinstance(candidate, TrainingCandidate) else None
                note += " " + notes.what_would_settle(figure, estimate, limit, runs)
        return Check(
            name=key,
            figure=figure,
            verdict=verdict,
            limit=limit,
            comparison=comparison,
            estimate=estimate,
            stage=self.stage,
            candidate=candidate.name,
            mechanism=candidate.mechanism,
            epsilon=candidate.epsilon,
            epsilon_total=candidate.epsilon_total,
            setting=getattr(candidate, "setting", None),
            correction=getattr(candidate, "correction", None),
            grouping=grouping_name,
            advisory=advisory,
            note=note.strip(),
        )
