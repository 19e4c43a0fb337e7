"""The sentences beside a check that did not pass: why, and what would settle it."""

import math

from ldpaudit.figures.figure import Figure
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Verdict
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import FindingKind
from ldpaudit.schema.groups import Grouping, SmallGroupGap

_NEAR_THE_LIMIT = 100
"""From this many times the rows, no number is promised."""

BROKEN_WITHOUT_NOISE = FindingKind(
    "broken_without_noise",
    "The model breaks a limit with no noise at all, so more ε cannot mend that",
    "warning",
    lambda model, key, grouping, clean, comparison, limit: (
        f"The {model} breaks {key}{f' by {grouping}' if grouping else ''} with no noise at all: "
        f"its figure is {clean:.3f}, and must be {comparison} {limit:.3f}. More ε cannot mend "
        "that. Change the model, or set a limit that suits what it is for."
    ),
)


def why_undefined(figure: Figure, record: Candidate | Grouping, min_group_size: int) -> str:
    grouping = record if isinstance(record, Grouping) else None
    if grouping is None and not figure.of_candidates:
        return "No groups were given to judge. Name them in `groups`."
    if not figure.is_stored_in(record):
        return "This result does not hold the figure. Run the audit again."
    if grouping and not figure.by_class and sum(not group.small for group in grouping.groups) < 2:
        return f"Under two groups have {min_group_size} people or more. Add test rows."
    return figure.if_undefined


def about_small_group(gap: SmallGroupGap, grouping: Grouping, verdict: Verdict) -> str:
    """Name the small group or rare class behind an advisory check."""
    note = f"The gap is {gap.where}, of which at least one has few rows."
    if gap.label is not None:
        note = f"The loss is {gap.where}, which has few rows."
    if recall := grouping.recall_behind(gap):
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
    more = "test rows" if runs is None else "test rows and training runs"
    if (times := times_the_rows(estimate, limit)) > _NEAR_THE_LIMIT:
        return f"The figure is so near the limit that even many more {more} may not settle it."
    return f"If the figure holds, about {times:.0f} times the {more} would settle it."


def times_the_rows(estimate: Estimate, limit: float) -> float:
    """How many times the rows would move the interval clear of the limit, if the estimate holds.

    An interval narrows with the square root of the data.
    """
    end = estimate.upper if estimate.value < limit else estimate.lower
    if end is None or estimate.value == limit:
        return math.inf
    return max(2, round(((end - estimate.value) / (limit - estimate.value)) ** 2))


def thinnest(figure: Figure, record: Candidate | Grouping, estimate: Estimate, limit: float) -> str:
    """Name the judged group or class that has the fewest rows, and the rows that it needs."""
    if isinstance(record, Candidate):
        classes = record.classes if figure.by_class else {}
        sizes = {f"the class {label}": recall.rows for label, recall in classes.items()}
    elif figure.by_class:
        sizes = {
            f"the class {label} of {group.name}": recall.rows
            for group in record.groups
            for label, recall in (group.classes or {}).items()
        }
    else:
        sizes = {group.name: group.rows for group in record.groups if not group.small}
    if not sizes or figure.if_inconclusive:
        return ""
    name, times = min(sizes, key=lambda name: sizes[name]), times_the_rows(estimate, limit)
    needed = f", and would need about {times * sizes[name]:,.0f}" * (times <= _NEAR_THE_LIMIT)
    return f" The fewest rows are in {name}, which has {sizes[name]:,}{needed}."
