"""What the figures show that no check does."""

from collections.abc import Iterator, Sequence

from ldpaudit.schema import Candidate, Finding, Grouping, InferenceCandidate

_NOTABLE_GAP = 0.05
_FOUR_FIFTHS = 0.8
_ORDER = {"serious": 0, "warning": 1, "info": 2}


def most_severe_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: _ORDER[finding.severity])


def about_figures(candidates: Sequence[Candidate]) -> Iterator[Finding]:
    # Clean figures are the same for all candidates of a stage, and inference comes first.
    first = candidates[0]
    model = "the model" if isinstance(first, InferenceCandidate) else "the retrained model"
    for name, grouping in first.groupings.items():
        if len(grouping.columns) == 1:
            yield from _before_privacy(name, grouping, model)
        if small := sum(group.small for group in grouping.groups):
            yield Finding(
                code="small_groups",
                severity="warning" if len(grouping.columns) == 1 else "info",
                message=f"{small} of the {len(grouping.groups)} groups of {name} have too few rows "
                "to judge. They show their count only, and a pass says nothing about them.",
            )


def _before_privacy(name: str, grouping: Grouping, model: str) -> Iterator[Finding]:
    accuracies = [
        (g.accuracy_clean, g.name) for g in grouping.groups if g.accuracy_clean is not None
    ]
    if accuracies and max(accuracies)[0] - min(accuracies)[0] >= _NOTABLE_GAP:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        yield Finding(
            code="clean_accuracy_gap",
            severity="info",
            message=f"By {name}, with no privacy at all, the accuracy of {model} is lower for "
            f"{lowest} ({low:.3f}) than for {highest} ({high:.3f}). The disparity checks judge "
            "what privacy changes, not this gap.",
        )
    ratio = grouping.selection_ratio.clean
    if ratio is not None and ratio.upper is not None and ratio.upper < _FOUR_FIFTHS:
        yield Finding(
            code="clean_selection_gap",
            severity="warning",
            message=f"By {name}, with no privacy at all, the lowest selection rate of {model} is "
            f"{ratio.value:.3f} of the highest, which is under four fifths.",
        )
