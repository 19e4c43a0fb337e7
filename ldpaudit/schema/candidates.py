"""The candidates of both stages, with their figures.

A candidate's figures by class and by group.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from ldpaudit.schema.estimate import CleanAndPrivate, Estimate, Record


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


Stage = Literal["inference", "training"]


class Accuracy(Record):
    clean: float
    private: Estimate
    majority: float | None = None
    """Of always answering the commonest class."""


class Candidate(Record):
    """A mechanism and an ε, with what they do to accuracy."""

    stage: ClassVar[Stage]

    id: str | None = None
    """Made from the candidate's parameters, so it is the same in every audit that has them."""
    mechanism: str
    namesake: int = 1
    """Numbers the user's own mechanisms that share a name."""
    epsilon: float
    epsilon_by_column: dict[str, float]
    """An array has one entry, the sum over its elements."""
    epsilon_per_element: dict[str, float] = {}
    """For each randomised array, the ε of one element."""
    fill_by_column: dict[str, Any] = {}
    """The constants for columns that are not collected. Others of them get a random value."""
    epsilon_total: float
    delta_total: float
    formulas: dict[str, str]
    """For each randomised column, the rule to deploy."""
    rules: list[dict[str, Any]] = []
    """The same rules as data: each column's mechanism, ε, δ, domain, levels, share and `fill`."""
    plan: dict[str, Any] | None = None
    """The contents of `plan.json`, where the candidate is a plan."""
    accuracy: Accuracy
    accuracy_loss: Estimate
    balanced_accuracy: Estimate | None
    classes: dict[str, ClassRecall] = {}
    rare_classes: list[str] = []
    """The classes that under ten test people have. They have no figures."""
    groupings: dict[str, Grouping]

    @property
    def key(self) -> str:
        """What its checks know it by. A result that was stored without ids has only names."""
        return self.id or self.name

    @property
    def choices(self) -> dict[str, str]:
        """What the gate selects it by, beside its ε, under the gate's keys."""
        return {"mechanism": self.mechanism}

    @property
    def numbered_mechanism(self) -> str:
        return self.mechanism + f" ({self.namesake})" * (self.namesake > 1)

    @property
    def kind(self) -> str:
        """What it randomises, and how."""
        return self.numbered_mechanism

    @property
    def series(self) -> str:
        """What it is, apart from its stage and its ε."""
        return self.kind

    @property
    def name(self) -> str:
        return f"{self.stage}, {self.series}, ε = {self.epsilon:g}"


class AverageAndWorst(Record):
    average: Estimate
    worst: Estimate


class InferenceCandidate(Candidate):
    stage = "inference"

    method: str
    method_note: str | None = None
    """Why no exact method applied."""
    utility: AverageAndWorst
    utility_by_class: dict[str, float] = {}
    """The average among the rows of each predicted class."""
    region_mass: AverageAndWorst | None = None


class OneEnd(Record):
    """A candidate's accuracy with its rule at one end only, and clean rows at the other."""

    training: Estimate
    serving: Estimate


class TrainingCandidate(Candidate):
    stage = "training"

    setting: str
    correction: str
    serve: str = "clean"
    """Whether the test rows were "clean", or "private": randomised by the same rule."""
    one_end: OneEnd | None = None
    """Where the served rows are randomised."""
    gain: Estimate | None = None
    """There too: its accuracy minus that of the result's `without`, paired by row."""
    runs: int
    collapsed_runs: int = 0
    """Runs whose model gave every test row one class, though their baseline did not."""
    precision: str | None = None
    """The floats that torch's runs and their baselines were trained in, such as "float32"; both
    kinds where a fallback changed them. Null for other models, and with the user's own `fit`."""

    @property
    def lacks_gain(self) -> bool:
        """Whether it was compared with `without`, and is not surely better."""
        return self.gain is not None and (self.gain.lower or 0) <= 0

    @property
    def choices(self) -> dict[str, str]:
        return {"setting": self.setting, "training_mechanism": self.mechanism, "serve": self.serve}

    @property
    def kind(self) -> str:
        return collected_by(self.setting, self.numbered_mechanism)

    @property
    def series(self) -> str:
        return f"{self.kind}, {self.correction}{served(self.serve)}"

    @property
    def name(self) -> str:
        return (
            f"training, {self.kind}, ε = {self.epsilon:g}, correction {self.correction}"
            + served(self.serve)
        )


def collected_by(setting: str, mechanism: str) -> str:
    """In a name, the default mechanism goes unsaid."""
    return setting + f" by {mechanism}" * (mechanism != "rr")


def served(serve: str) -> str:
    """The end of a name. Clean rows go unsaid."""
    return f", served {serve}" * (serve != "clean")
