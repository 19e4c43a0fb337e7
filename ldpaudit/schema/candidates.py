"""The records of the audited candidates, with their numbers by class and by group.

A candidate is one way to randomise: a mechanism at an ε and, in training, a setting and a
correction. `ldpaudit.metrics.measurements` gives a flat view of the numbers in these records.
"""

from typing import Any, ClassVar, Literal

from ldpaudit.schema import estimate
from ldpaudit.schema.estimate import AverageAndWorst, Estimate, Record, SmallGroupGap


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

    @property
    def change(self) -> str:
        """Both recalls as a phrase, such as "from 0.800 to 0.700"."""
        return f"from {self.clean:.3f} to {self.private:.3f}"


class Group(Record):
    """One group's rates. They are null for a small group, and for a class of under ten people."""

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
    precision_clean: float | None = None
    precision_private: float | None = None
    """Each is null where under ten people are selected, or 1 to 9 are positive or negative."""
    few_selected: bool = True
    """Whether too few are selected, with noise and without, to count in the gap in precision."""
    auc_clean: float | None = None
    auc_private: float | None = None
    auc_private_limits: tuple[float, float] | None = None
    auc_loss: Estimate | None = None
    """Clean minus private. The AUC ranks the group's rows among themselves."""
    brier_clean: float | None = None
    brier_private: float | None = None
    brier_private_limits: tuple[float, float] | None = None
    """The limits of the AUC, its loss and the Brier score are for this group alone."""
    classes: dict[str, ClassRecall] | None = None
    """The classes of which the group has enough rows for a required check."""
    small_classes: dict[str, ClassRecall] = {}
    """Its other classes of ten people or more, whose checks are advisory."""
    utility: float | None = None
    """The average over the group's rows; in inference only."""
    asked: float | None = None
    """The share of the group that is asked, under a plan that asks."""

    @property
    def name(self) -> str:
        return " & ".join(self.values)

    def counts_in_gap(self, rate: str) -> bool:
        """Whether this rate rests on enough rows for a required check of its gap."""
        return not (self.few_selected if rate == "precision" else rate in self.rare_rates)

    def has_under(self, rows: int) -> bool:
        """Whether the group is known to have fewer rows. A swamped group's size is not known."""
        return self.rows < rows and not self.swamped


class Grouping(Record):
    """Metrics across the full-size groups of a column or crossing. They need two such groups."""

    columns: list[str]
    disparity: Estimate | None
    accuracy_ratio: Estimate | None
    selection_ratio: estimate.CleanAndPrivate
    run_disparities: list[float] | None = None
    runs_over_limit: Estimate | None = None
    """The share of single training runs whose disparity exceeds the gate's `max_disparity`."""
    small_group_gaps: dict[str, SmallGroupGap] = {}
    """For each metric, what the advisory check of the small groups and rare classes judges."""
    corrected: bool = False
    """Whether its figures and its groups' rows are estimated from randomised responses."""
    groups: list[Group]

    @property
    def cells(self) -> list[tuple[str, str, ClassRecall]]:
        """The group, the class and the recall of each class that has a required check."""
        return [(g.name, *item) for g in self.groups for item in (g.classes or {}).items()]


StageName = Literal["inference", "training"]


class Change(Record):
    """A number over all test rows, without noise and under privacy."""

    clean: float
    private: Estimate


class Accuracy(Change):
    """The accuracy over all test rows, without noise and under privacy."""

    majority: float | None = None
    """The accuracy of always answering the commonest class."""


ASKED_GROUP = "(asked)"


class ExpectedResponses(Record):
    """What a plan would collect from one group of the test rows, or with no columns from all."""

    columns: list[str]
    values: list[str]
    """Under a plan that asks, each group comes again for those who are asked, with a last column
    for the question and the value "(asked)"."""
    bands: dict[str, list[float]] = {}
    people: int
    """The group's effective size under its weights, rounded down to tens."""
    step: float
    """At least the share of the group's weight that its ten heaviest people have."""
    shares: list[list[float]]
    """By part and response, rounded to what `step` of the people can add. A plan that asks has one
    part: each class without asking, and then each class with."""

    @property
    def is_asked(self) -> bool:
        return self.values[-1:] == [ASKED_GROUP]

    @property
    def public_columns(self) -> list[str]:
        return self.columns[:-1] if self.is_asked else self.columns


class Candidate(Record):
    """A mechanism and an ε, with what they do to accuracy."""

    stage: ClassVar[StageName]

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
    unprotected_missing: list[str] = []
    """The private columns whose missing values reach the model unchanged, so that ε does not
    cover whether a value is missing. Only the rules of an earlier release have any."""
    plan: dict[str, Any] | None = None
    """The contents of `plan.json`, where the candidate is a plan."""
    asked: float | None = None
    """Under a plan that asks, the weighted share of the test rows that get a question to answer."""
    expected_responses: list[ExpectedResponses] | None = None
    """For a plan, what `monitor` compares a collection with."""
    accuracy: Accuracy
    accuracy_loss: Estimate
    balanced_accuracy: Estimate | None
    selection_rate: Change | None = None
    """The share of people who get the `positive` class, or else the class of a `threshold`."""
    scored_rows: int | None = None
    """The test rows behind the AUC and the Brier score. Null where those were not worked out."""
    auc: Change | None = None
    """Under privacy, it is that of one noisy score for each person."""
    auc_loss: Estimate | None = None
    brier: Change | None = None
    classes: dict[str, ClassRecall] = {}
    rare_classes: list[str] = []
    """The classes that under ten test people have. They have no figures."""
    groupings: dict[str, Grouping]

    @property
    def key(self) -> str:
        """What checks and findings refer to it by: its id, or its name if it has none."""
        return self.id or self.name

    @property
    def asks(self) -> bool:
        """Whether it is a plan that asks each person a question."""
        return "questions" in (self.plan or ())

    @property
    def choices(self) -> dict[str, str]:
        """Its value for each of the gate's selector keys, apart from `epsilon`."""
        return {"mechanism": self.mechanism}

    @property
    def numbered_mechanism(self) -> str:
        """The mechanism's name, with a number if an earlier mechanism has the same name."""
        return self.mechanism + f" ({self.namesake})" * (self.namesake > 1)

    @property
    def kind(self) -> str:
        """What it randomises, and how."""
        return self.numbered_mechanism

    @property
    def series(self) -> str:
        """Its name without the stage and ε. The candidates of a series differ only in ε."""
        return self.kind

    @property
    def name(self) -> str:
        return f"{self.stage}, {self.series}, ε = {self.epsilon:g}"


class InferenceCandidate(Candidate):
    """A candidate that randomises the inputs of the model as it was trained."""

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
    """A candidate that randomises the training rows, on which the model is fitted again."""

    stage = "training"

    setting: str
    correction: str
    serve: str = "clean"
    """Whether the test rows were "clean", or "private": randomised by the same rule."""
    one_end: OneEnd | None = None
    """Null unless the served rows are randomised."""
    gain: Estimate | None = None
    """With randomised served rows, its accuracy minus that of the result's `without`."""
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
        correction = f"correction {self.correction}{served(self.serve)}"
        return f"training, {self.kind}, ε = {self.epsilon:g}, {correction}"


def collected_by(setting: str, mechanism: str) -> str:
    """Name a training setting with its mechanism, leaving out the default mechanism."""
    return setting + f" by {mechanism}" * (mechanism != "rr")


def served(serve: str) -> str:
    """Return the end of a training candidate's name, which is empty for clean served rows."""
    return f", served {serve}" * (serve != "clean")
