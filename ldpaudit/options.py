"""The settings of the two stages and of the gate. Their keywords are the config's keys."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.mechanisms.base import Mechanism, check_epsilon
from ldpaudit.mechanisms.registry import MECHANISMS, find_mechanism

Setting = Literal["labels", "features", "both"]
Correction = Literal["auto", "reconstruct", "forward", "none"]
GroupSpec = str | tuple[str, ...]
T = TypeVar("T")


class Options(BaseModel):
    """Frozen keywords whose faults are raised together as one `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **keywords: Any) -> None:
        try:
            super().__init__(**keywords)
        except ValidationError as error:
            problems = [type(self)._explain(fault) for fault in error.errors()]
            raise InputError(*dict.fromkeys(problems)) from None

    @classmethod
    def salvage(cls, given: Mapping[str, Any], problems: Problems, where: str = "") -> Self | None:
        """Record the faults, and build from the keys that have none. None stands for a default."""
        keywords = {key: value for key, value in given.items() if value is not None}
        try:
            return cls(**keywords)
        except InputError as error:
            faults = error.problems
        for fault in faults:
            problems.add(where + fault)
        faulty = {key for key in keywords for fault in faults if fault.startswith(f"{key}: ")}
        try:
            return cls(**{key: value for key, value in keywords.items() if key not in faulty})
        except InputError:
            return None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        """One problem, which starts with its key."""
        key = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            return f"{key}: unknown key. {suggestion(key, cls.model_fields)}"
        if fault["type"] == "missing" and len(fault["loc"]) == 1:
            return f"{key}: this key is required. Add it."
        if fault["type"] == "value_error":
            return f"{key}: {fault['ctx']['error']}"
        return f"{key}: {fault['input']!r} is not valid. {fault['msg']}."


def _plain(value: Any) -> Any:
    """Python's own number or list for one of numpy's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _rule(holds: Callable[[Any], bool], wanted: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if not holds(value := _plain(value)):
            raise ValueError(f"{value!r} is not valid. Give {wanted}.")
        return value

    return BeforeValidator(check)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def whole_number(least: int) -> BeforeValidator:
    return _rule(lambda v: type(v) is int and v >= least, f"a whole number, {least} or more")


def _one_or_more(value: Any) -> tuple[Any, ...]:
    value = _plain(value)
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if several else [value]
    if not items:
        raise ValueError("the list is empty. Give at least one value, or leave the key out.")
    return tuple(item for i, item in enumerate(items) if item not in items[:i])


def _names(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _group_specs(value: Any) -> tuple[GroupSpec, ...]:
    specs = [value] if isinstance(value, str) else _plain(value)
    if isinstance(specs, list | tuple) and all(
        isinstance(spec, str)
        or (isinstance(spec, list | tuple) and spec and all(isinstance(c, str) for c in spec))
        for spec in specs
    ):
        return tuple(spec if isinstance(spec, str) else tuple(spec) for spec in specs)
    raise ValueError(
        f'{value!r} is not valid. Give columns and crossings: ["sex", ["sex", "race"]].'
    )


def _known_mechanism(choice: Any) -> Any:
    find_mechanism(choice)
    return choice


def _gate_epsilon(value: Any) -> float | dict[str, float]:
    if not isinstance(value, Mapping):
        return check_epsilon(_plain(value))
    for stage in value:
        if stage not in (stages := ("inference", "training")):
            raise ValueError(f"unknown stage {stage!r}. {suggestion(stage, stages)}")
    return {stage: check_epsilon(epsilon) for stage, epsilon in value.items()}


def _limit(value: Any) -> float | Literal[False]:
    value = _plain(value)
    if value is None or value is False:
        return False
    if not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{value!r} is not valid. Give a number from 0 to 1, or false for off.")
    return float(value)


OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_one_or_more)]
Epsilon = Annotated[float, BeforeValidator(check_epsilon)]
Limit = Annotated[float | Literal[False], BeforeValidator(_limit)]
Groups = Annotated[tuple[GroupSpec, ...], BeforeValidator(_group_specs)]
Number = Annotated[float, _rule(_is_number, "a number")]
Seed = Annotated[int, whole_number(0)]
GroupSize = Annotated[int, whole_number(1)]
Confidence = Annotated[
    float, _rule(lambda v: _is_number(v) and 0.5 <= v < 1, "a number from 0.5 to below 1")
]
Delta = Annotated[float, _rule(lambda v: _is_number(v) and 0 < v < 1, "a number between 0 and 1")]
Rate = Annotated[float, _rule(lambda v: _is_number(v) and v > 0, "a number above 0")]
Device = Annotated[
    str,
    _rule(
        lambda v: isinstance(v, str) and bool(re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", v)),
        '"auto", "cpu", "cuda" or "cuda:N"',
    ),
]
Function = Annotated[Callable[..., Any], _rule(callable, "a function, which only Python can do")]
MechanismChoice = Annotated[str | type[Mechanism], BeforeValidator(_known_mechanism)]


class Inference(Options):
    """Which mechanisms and ε to audit for inputs that arrive randomised."""

    enabled: bool = True
    mechanisms: OneOrMore[MechanismChoice] = tuple(MECHANISMS)
    epsilons: OneOrMore[Epsilon] = (0.5, 1.0, 2.0, 4.0, 8.0)
    delta: Delta = 1e-5
    regions: bool = True

    def audited(self, *, any_numeric: bool) -> list[type[Mechanism]]:
        """Categorical columns always use randomized response, so alone they leave no choice."""
        return list(dict.fromkeys(map(find_mechanism, self.mechanisms if any_numeric else ["rr"])))


_LOOP_KEYS = ("epochs", "batch_size", "optimiser", "learning_rate")
_TORCH_KEYS = (*_LOOP_KEYS, "weights", "freeze", "device", "fit")


class Training(Options):
    """How to simulate training on data that is collected by randomized response."""

    enabled: bool = True
    settings: OneOrMore[Setting] = ("labels", "features", "both")
    epsilons: OneOrMore[Epsilon] = (0.5, 1.0, 2.0, 4.0)
    runs: Annotated[int, whole_number(1)] = 20
    correction: OneOrMore[Correction] = ("auto",)

    # For torch modules only. The checks below look at the keys before their own.
    weights: Literal["fresh", "own"] = "fresh"
    freeze: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    device: Device = "auto"
    fit: Function | None = None
    epochs: Annotated[int, whole_number(1)] | None = None
    batch_size: Annotated[int, whole_number(1)] = 128
    optimiser: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: Rate | None = None

    @field_validator("freeze")
    @classmethod
    def _needs_own_weights(cls, names: tuple[str, ...], given: ValidationInfo) -> tuple[str, ...]:
        if names and given.data.get("weights") == "fresh":
            raise ValueError('fresh layers would stay random if frozen. Set `weights` to "own".')
        return names

    @field_validator(*_LOOP_KEYS)
    @classmethod
    def _needs_the_loop(cls, value: Any, given: ValidationInfo) -> Any:
        if value is not None and given.data.get("fit"):
            raise ValueError("`fit` replaces the loop that this key sets. Keep one of them.")
        return value

    @property
    def torch_keys(self) -> list[str]:
        """Those given that only a torch module can follow."""
        given = [key for key in _TORCH_KEYS if key in self.model_fields_set]
        return [key for key in given if getattr(self, key) not in (None, ())]


class Gate(Options):
    """The limits, and which candidates they judge. `False` turns a limit off."""

    mechanism: str | None = None
    setting: Setting | None = None
    epsilon: Annotated[float | dict[str, float], BeforeValidator(_gate_epsilon)] | None = None
    groups: Groups | None = None

    max_disparity: Limit = 0.20
    min_accuracy_ratio: Limit = 0.80
    better_than_chance: bool = True
    min_selection_ratio: Limit = False
    max_accuracy_loss: Limit = False
    min_utility: Limit = False
    min_worst_utility: Limit = False
    max_runs_over_limit: Limit = False
    allow_inconclusive: bool = False
