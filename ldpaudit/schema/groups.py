"""A candidate's figures by class and by group."""

from collections.abc import Callable

from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.record import CleanAndPrivate, Record


class ClassRecall(Record):
    """The share of one true class that is predicted rightly."""

    rows: int
    clean: float
    private: float
    private_limits: tuple[float, float] | None = None
    """For this class alone, at the audit's confidence."""

    @property
    def loss(self) -> float:
        return self.clean - self.private


class Group(Record):
    """One group's figures. A small group's are null, as are those of a class of under ten."""

    values: list[str]
    rows: int
    small: bool
    swamped: bool = False
    """Whether the noise in an already randomised column leaves it with no figures."""
    swamped_classes: list[str] = []
    """The classes of which that is true."""
    accuracy_clean: float | None = None
    accuracy_private: float | None = None
    accuracy_private_limits: tuple[float, float] | None = None
    """For this group alone, at the audit's confidence."""
    accuracy_change: Estimate | None = None
    """Private minus clean. The intervals hold for all groups of the grouping at once."""
    selection_rate_clean: float | None = None
    selection_rate_private: float | None = None
    recall_clean: float | None = None
    recall_private: float | None = None
    false_positive_rate_clean: float | None = None
    false_positive_rate_private: float | None = None
    rare_rates: list[str] = []
    """Those of its rates that rest on too few rows to count in a gap."""
    classes: dict[str, ClassRecall] | None = None
    """The classes of which the group has enough rows for a required check."""
    small_classes: dict[str, ClassRecall] = {}
    """Its other classes of ten people or more, whose checks are advisory."""
    utility: float | None = None
    """The average over the group's rows; in inference only."""

    @property
    def name(self) -> str:
        return " & ".join(self.values)

    def has_under(self, rows: int) -> bool:
        """A swamped group's size is not known."""
        return self.rows < rows and not self.swamped


class SmallGroupGap(Record):
    """A figure with the small groups or rare classes counted, where one of them is behind it."""

    groups: list[str]
    label: str | None = None
    """Set where the figure is that of one class in one group."""
    estimate: Estimate

    @property
    def where(self) -> str:
        if self.label is None:
            return f"between {' and '.join(self.groups)}"
        return f"in the class {self.label} of {self.groups[0]}"


class Grouping(Record):
    """Figures over the full-size groups of a column or crossing; null with under two."""

    columns: list[str]
    disparity: Estimate | None
    accuracy_ratio: Estimate | None
    selection_ratio: CleanAndPrivate
    run_disparities: list[float] | None = None
    runs_over_limit: Estimate | None = None
    """The share of those over the gate's `max_disparity`."""
    small_group_gaps: dict[str, SmallGroupGap] = {}
    """By figure, what the advisory check of the small groups and rare classes judges."""
    corrected: bool = False
    """Whether its figures and its groups' rows are estimated from randomised responses."""
    groups: list[Group]

    def recall_behind(self, gap: SmallGroupGap) -> ClassRecall | None:
        """The recall of the one class in one group that a gap is about, if it is about one."""
        groups = (group for group in self.groups if group.name == gap.groups[0])
        return next((group.small_classes.get(gap.label or "") for group in groups), None)

    def extremes(self, key: Callable[[Group], float]) -> tuple[Group, Group]:
        """The lowest and the highest of the full-size groups."""
        ranked = sorted((g for g in self.groups if not (g.small or g.swamped)), key=key)
        return ranked[0], ranked[-1]
