"""The sentences beside a check that is not settled."""

from ldpaudit.figures.figure import Figure
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Verdict
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.groups import Grouping, SmallGroupGap


def why_undefined(figure: Figure, record: Candidate | Grouping, min_group_size: int) -> str:
    grouping = record if isinstance(record, Grouping) else None
    if grouping is None and not figure.of_candidates:
        return "No groups were given to judge. Name them in `groups`, or turn this check off."
    if not figure.is_stored_in(record):
        return "This result does not hold the figure. Run the audit again."
    if grouping and not figure.by_class and sum(not group.small for group in grouping.groups) < 2:
        return f"Under two groups have {min_group_size} rows or more. Add test rows."
    return figure.if_undefined


def about_small_group(gap: SmallGroupGap, verdict: Verdict) -> str:
    """Name the small group or rare class behind an advisory check."""
    note = f"The gap is {gap.where}, of which at least one has few rows."
    if recall := gap.recall:
        note = (
            f"Recall goes from {recall.clean:.3f} to {recall.private:.3f} {gap.where}, which has "
            f"{recall.rows:,} people."
        )
    return note + " Add test rows of theirs to settle it." * (verdict == "inconclusive")


def about_noise(figure: Figure, grouping: Grouping | None, estimate: Estimate | None) -> str | None:
    """Where the noise in an already randomised column keeps a check from passing."""
    if grouping is None or not grouping.corrected:
        return None
    names = [
        group.name if group.swamped else f"the class {group.swamped_classes[0]} of {group.name}"
        for group in grouping.groups
        if group.swamped or (figure.by_class and group.swamped_classes)
    ]
    if names:
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        return (
            f"The noise of the randomised responses swamps {names[0]}{more}. Add test rows, or "
            "audit rows whose true values are known."
        )
    if estimate and estimate.basis == "approximate":
        return "A single run's figure has no interval where true values are estimated."
    return None


def what_would_settle(figure: Figure, estimate: Estimate, limit: float, runs: int | None) -> str:
    """`runs` is None in inference."""
    if figure.if_inconclusive:
        return figure.if_inconclusive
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
