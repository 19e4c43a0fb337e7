"""Single training runs. The share depends on a limit, so `gate.single_runs` works it out.

Errors by true class. Accuracy can hide the loss of a whole rare class.

The two gaps are equal opportunity and, together, equalised odds (Hardt, Price and Srebro 2016).
"""

from collections.abc import Callable

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.gaps import Gap, HighestCell
from ldpaudit.metrics.metric import Estimates, Evidence, Metric
from ldpaudit.metrics.tally import CORRECT, SELECTED, Breakdown
from ldpaudit.schema.candidates import Candidate, ClassRecall, Grouping
from ldpaudit.schema.options import ShareOrAuto


def _largest_loss(sums: Breakdown, evidence: Evidence) -> Estimates:
    classes = sums.by_cell(CORRECT)
    return gaps.over_classes(gaps.highest, classes, intervals.fall, evidence.alpha)


def _moves(recall: ClassRecall) -> str:
    return f"from {recall.clean:.3f} to {recall.private:.3f}"


def _behind_overall(candidate: Candidate) -> str:
    label, recall = max(candidate.classes.items(), key=lambda item: item[1].loss)
    rarest, fewest = min(candidate.classes.items(), key=lambda item: item[1].rows)
    note = f"The class {label} fares worst: its recall goes {_moves(recall)}."
    if rare := candidate.rare_classes:
        return f"{note} The class {rare[0]} has under {FEW_PEOPLE} people, so it may fare worse."
    return f"{note} The rarest class, {rarest}, has {fewest.rows:,} people."


def _behind_groups(grouping: Grouping) -> str:
    cells = [(g.name, *item) for g in grouping.groups for item in (g.classes or {}).items()]
    group, label, recall = max(cells, key=lambda cell: cell[2].loss)
    return f"The class {label} fares worst for {group}: its recall goes {_moves(recall)}."


def _behind_gap(field: str, words: str) -> Callable[[Grouping], str]:
    def behind(grouping: Grouping) -> str:
        counted = [group for group in grouping.groups if field not in group.rare_rates]
        rates = [(getattr(g, f"{field}_private"), g.name) for g in counted]
        known = [(rate, name) for rate, name in rates if rate is not None]
        (low, lowest), (high, highest) = min(known), max(known)
        ends = f"lowest for {lowest} ({low:.3f}) and highest for {highest} ({high:.3f})"
        return f"The {words} is {ends}."

    return behind


RECALL_LOSS = Metric(
    name="recall_loss",
    words="largest loss of recall",
    heading="Largest loss of recall",
    detail="of any class",
    definition="The largest fall in any class's recall, clean minus private: overall, and in each "
    'group. "auto" is an advisory check at 0.1.',
    overall=_largest_loss,
    by_groups=HighestCell(CORRECT, intervals.fall),
    by_class=True,
    key="max_recall_loss",
    comparison="at most",
    default="auto",
    auto_limit=0.1,
    limit_type=ShareOrAuto,
    is_target=True,
    behind=_behind_groups,
    behind_overall=_behind_overall,
    if_undefined="No group has enough rows of any one class. Add test rows.",
)

RECALL_GAP = Metric(
    name="recall_gap",
    words="gap in recall",
    heading="Gap in recall",
    definition="The highest group's recall of the `positive` class under privacy, minus the "
    "lowest: equal opportunity.",
    score=SELECTED,
    by_groups=Gap(SELECTED, intervals.level, gaps.difference, "positive"),
    without_privacy=Gap(SELECTED, intervals.clean_level, gaps.difference, "positive"),
    by_class=True,
    needs_positive=True,
    key="max_recall_gap",
    comparison="at most",
    behind=_behind_gap("recall", "recall"),
    if_undefined="Under two groups have enough rows of the positive class. Add test rows.",
)

FALSE_POSITIVE_GAP = Metric(
    name="false_positive_gap",
    words="gap in false positive rates",
    heading="Gap in false positive rates",
    definition="The highest group's false positive rate under privacy, minus the lowest. With the "
    "gap in recall, that is equalised odds.",
    score=SELECTED,
    by_groups=Gap(SELECTED, intervals.level, gaps.difference, "negative"),
    without_privacy=Gap(SELECTED, intervals.clean_level, gaps.difference, "negative"),
    by_class=True,
    needs_positive=True,
    key="max_false_positive_gap",
    comparison="at most",
    behind=_behind_gap("false_positive_rate", "false positive rate"),
    if_undefined="Under two groups have enough rows outside the positive class. Add test rows.",
)


RUNS_OVER_LIMIT = Metric(
    name="runs_over_limit",
    words="share of training runs over the disparity limit",
    heading="Share of runs over the limit",
    definition="The share of single training runs whose disparity on the test rows exceeds "
    "`max_disparity`. A deployed model is one run.",
    given_for="grouping",
    stages=("training",),
    section="stages",
    key="max_runs_over_limit",
    comparison="at most",
    if_inconclusive="More training runs would settle it.",
)
