"""What was audited, with what, and when."""

from typing import Literal

from ldpaudit.schema.record import Record


class Skipped(Record):
    stage: str
    reason: str


class PrivateColumn(Record):
    """A declared domain: `range` or `categories`."""

    range: tuple[float, float] | None = None
    integer: bool = False
    categories: list[str] | None = None
    inferred: bool = False
    elements: int = 1
    """Over 1 for an array, whose elements are each randomised on their own."""
    shape: list[int] | None = None
    """Of one row of such an array."""
    one_hot: list[str | None] | None = None
    """For one answer that the model takes as indicators: each category's, or null if dropped."""


class DroppedRows(Record):
    table: str
    rows: int
    reason: str


class Setup(Record):
    """What was audited."""

    model: str
    features: list[str]
    label: str
    classes: list[str]
    classes_in_test: int
    positive: str | None
    test_rows: int
    train_rows: int | None
    person: str | Literal[False] | None = None
    """The column that says who each row is about; false where rows were declared independent."""
    test_people: int | None = None
    """With such a column, the people in the test rows. Every `rows` of a group or a class then
    counts people too."""
    dropped_rows: list[DroppedRows] = []
    private: dict[str, PrivateColumn]
    budget: Literal["per_column", "total"]
    inference_budget: Literal["per_column", "total"] | None = None
    """Where inference has a budget of its own."""
    weights: str | None = None
    """The column that weighs the test rows."""
    already_randomised: dict[str, float] = {}
    """The ε of each test column that was collected by randomized response."""
    collections: int = 1
    """How many collections from one person the check of the total ε counts."""
    confidence: float
    min_group_size: int

    def budget_of(self, stage: str) -> str:
        return (self.inference_budget if stage == "inference" else None) or self.budget

    @property
    def unprotected(self) -> list[str]:
        covered = {c for name, own in self.private.items() for c in own.one_hot or [name]}
        return [name for name in self.features if name not in covered]

    @property
    def has_arrays(self) -> bool:
        return any(column.elements > 1 for column in self.private.values())


class Provenance(Record):
    versions: dict[str, str]
    seed: int
    hashes: dict[str, str | None]
    """SHA-256 of `model`, `test`, `train` and `config`: of the file where there is one."""
    time: str
    command: str | None = None
    """What repeats the audit, if it came from the command line."""
