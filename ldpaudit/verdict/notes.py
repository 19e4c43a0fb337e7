"""The sentences beside a check: which groups are behind it, and what would settle it."""

from collections.abc import Callable

from ldpaudit.estimate import Estimate
from ldpaudit.schema import Group, Grouping


def _change(group: Group) -> float:
    return group.accuracy_change.value if group.accuracy_change else 0.0


def _extremes(grouping: Grouping, key: Callable[[Group], float]) -> tuple[Group, Group]:
    ranked = sorted((group for group in grouping.groups if not group.small), key=key)
    return ranked[0], ranked[-1]


def groups_behind(figure: str, grouping: Grouping) -> str:
    if figure == "disparity":
        least, most = _extremes(grouping, lambda group: abs(_change(group)))
        return (
            f"Accuracy changes most for {most.name} ({_change(most):+.3f}) and least for "
            f"{least.name} ({_change(least):+.3f})."
        )
    if figure == "accuracy_ratio":

        def kept(group: Group) -> float:
            return (group.accuracy_private or 0.0) / (group.accuracy_clean or 1.0)

        low, high = _extremes(grouping, kept)
        return (
            f"The share of clean accuracy kept is lowest for {low.name} ({kept(low):.1%}) and "
            f"highest for {high.name} ({kept(high):.1%})."
        )
    if figure == "selection_ratio":
        low, high = _extremes(grouping, lambda group: group.selection_rate_private or 0.0)
        return (
            f"The selection rate is lowest for {low.name} ({low.selection_rate_private:.3f}) and "
            f"highest for {high.name} ({high.selection_rate_private:.3f})."
        )
    return ""


def why_undefined(figure: str, grouping: Grouping | None, min_group_size: int) -> str:
    if figure == "balanced_accuracy":
        return "The test rows hold one class only. Add rows of the others."
    if grouping is None:
        return "No groups were given to judge. Name them in `groups`, or turn this check off."
    if sum(not group.small for group in grouping.groups) < 2:
        return f"Under two groups have {min_group_size} rows or more. Add test rows."
    if figure == "selection_ratio":
        return "No group is ever selected, so the ratio is undefined."
    return "A group has no accuracy to keep, so the ratio is undefined."


def what_would_settle(figure: str, estimate: Estimate, limit: float, runs: int | None) -> str:
    """`runs` is None in inference."""
    if figure in ("utility", "worst_utility"):
        return "The limit lies within the error of the computation. Move the limit or ε a little."
    if figure == "runs_over_limit":
        return "More training runs would settle it."
    if runs == 1:
        return "One training run cannot show how much runs vary. Raise `runs`."
    assert estimate.lower is not None and estimate.upper is not None  # noqa: PT018
    reach = (
        estimate.upper - estimate.value
        if estimate.value < limit
        else estimate.value - estimate.lower
    )
    margin = abs(estimate.value - limit)
    more = "test rows" if runs is None else "test rows and training runs"
    if reach > 10 * margin:
        return f"The figure is so near the limit that even many more {more} may not settle it."
    # An interval narrows with the square root of the data.
    times = max(2, round((reach / max(margin, 1e-12)) ** 2))
    return f"If the figure holds, about {times} times the {more} would settle it."
