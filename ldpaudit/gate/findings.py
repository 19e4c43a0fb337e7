"""What the figures show that no check does."""

from collections.abc import Iterator, Sequence

from ldpaudit.data.pooling import is_pool
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.errors import listing
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.groups import Grouping

_NOTABLE_GAP = 0.05
_FOUR_FIFTHS = 0.8


def _about_small_groups(grouping: str, small: int, groups: int, pools: list[str], **_: bool) -> str:
    advisory = (
        f"{small} of the {groups} groups of {grouping} have too few rows for a required check, "
        "so their checks are advisory."
    )
    pooled = f"By {grouping}, groups of under {FEW_PEOPLE} people are pooled in {listing(pools)}."
    return " ".join([advisory] * bool(small) + [pooled] * bool(pools))


_SMALL_GROUPS = FindingKind(
    "small_groups",
    "Groups are too small for a required check, or were [pooled](gate.md#advisory-groups)",
    lambda crossing, small, **_: "warning" if small and not crossing else "info",
    _about_small_groups,
)
_SWAMPED_GROUPS = FindingKind(
    "swamped_groups",
    "The noise of an already randomised column leaves groups with no figures",
    lambda crossing, **_: "info" if crossing else "warning",
    "The noise of the randomised responses swamps {swamped} of the {groups} groups of {grouping}, "
    "so no check of that grouping can pass.",
)
_ACCURACY_GAP = FindingKind(
    "clean_accuracy_gap",
    "Groups differ by 0.05 or more in accuracy before any privacy",
    "info",
    "By {grouping}, with no privacy at all, the accuracy of {model} is lower for {lowest} "
    "({low:.3f}) than for {highest} ({high:.3f}). The disparity checks judge what privacy changes, "
    "not this gap.",
)
_SELECTION_GAP = FindingKind(
    "clean_selection_gap",
    "The selection ratio is under four fifths before any privacy",
    "warning",
    "By {grouping}, with no privacy at all, the lowest selection rate of {model} is {ratio:.3f} of "
    "the highest, which is under four fifths.",
)


def group_findings(candidates: Sequence[Candidate]) -> Iterator[Finding]:
    # Clean figures are the same for all candidates of a stage, and inference comes first.
    first = candidates[0]
    model = "the model" if first.stage == "inference" else "the retrained model"
    for name, grouping in first.groupings.items():
        crossing = len(grouping.columns) > 1
        if not crossing:
            yield from _before_privacy(name, grouping, model)
        small, count = sum(group.small for group in grouping.groups), len(grouping.groups)
        pools = [group.name for group in grouping.groups if is_pool(group.values)]
        if small or pools:
            yield _SMALL_GROUPS(
                grouping=name, crossing=crossing, small=small, groups=count, pools=pools
            )
        if swamped := sum(group.swamped for group in grouping.groups):
            yield _SWAMPED_GROUPS(grouping=name, crossing=crossing, swamped=swamped, groups=count)


def _before_privacy(name: str, grouping: Grouping, model: str) -> Iterator[Finding]:
    accuracies = [
        (g.accuracy_clean, g.name) for g in grouping.groups if g.accuracy_clean is not None
    ]
    if accuracies and max(accuracies)[0] - min(accuracies)[0] >= _NOTABLE_GAP:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        yield _ACCURACY_GAP(
            grouping=name, model=model, lowest=lowest, low=low, highest=highest, high=high
        )
    ratio = grouping.selection_ratio.clean
    if ratio is not None and ratio.upper is not None and ratio.upper < _FOUR_FIFTHS:
        yield _SELECTION_GAP(grouping=name, model=model, ratio=ratio.value)
