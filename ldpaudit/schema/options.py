"""The base class of all settings, and the value types that their keys share.

A key is declared once, with `key(...)`. Its description feeds `help()`, `--help`, the JSON Schema
and the manual. Each type below rejects a bad value with a sentence that says what to give instead.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.mechanisms.base import check_epsilon

Setting = Literal["labels", "features", "both"]
Serve = Literal["clean", "private"]
Correction = Literal["auto", "reconstruct", "forward", "none"]
GroupSpec = str | tuple[str, ...]
T = TypeVar("T")


class Options(pydantic.BaseModel):
    """Immutable settings. All bad keywords are reported together, in one `InputError`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **keywords: Any) -> None:
        try:
            super().__init__(**keywords)
        except ValidationError as error:
            problems = [type(self)._explain(fault) for fault in error.errors()]
            raise InputError(*dict.fromkeys(problems)) from None

    @classmethod
    def salvage(cls, keys: Mapping[str, Any], problems: Problems, where: str = "") -> Self | None:
        """Add each bad key to `problems`, and build the settings from the good keys.

        That lets the caller go on to find further problems. A value of None stands for the key's
        default, and `where` starts each message. Returns None if the good keys are not enough.
        """
        keywords = {key: value for key, value in keys.items() if value is not None}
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
        """Word one of pydantic's errors as a message that starts with the key."""
        key = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            return f"{key}: unknown key. {suggestion(key, cls.model_fields)}"
        if fault["type"] == "missing" and len(fault["loc"]) == 1:
            return f"{key}: this key is required. Add it."
        if fault["type"] == "value_error":
            return f"{key}: {fault['ctx']['error']}"
        return f"{key}: {fault['input']!r} is not valid. {fault['msg']}."


def plain_value(value: Any) -> Any:
    """Convert a numpy number or array to a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def key(default: Any, description: str, *, unset: str = "", typed: str = "") -> Any:
    """Declare a key, with a description in Markdown.

    `unset` says what holds without the key, and `typed` how its flag is written, where the default
    and the type do not show that.
    """
    notes: dict[str, Any] = {"x-unset": unset, "x-typed": typed}
    extra = {name: note for name, note in notes.items() if note}
    return Field(default, description=description, json_schema_extra=extra)


def without_links(markdown: str) -> str:
    """Replace each Markdown link by its text."""
    return re.sub(r"\[([^][]+)\]\([^()]+\)", r"\1", markdown)


def describing(*kinds: type[Options]) -> Callable[[type[T]], type[T]]:
    """Make a decorator that lists keys in a class's docstring, before its examples.

    The keys are those of `kinds` or, with no `kinds`, those of the class itself.
    """

    def describe(cls: Any) -> Any:
        text, marker, examples = inspect.cleandoc(cls.__doc__).partition("\n\nExamples\n")
        heading = "Other Parameters" if kinds else "Parameters"
        fields = [field for kind in kinds or [cls] for field in kind.model_fields.items()]
        lines = [f"{name}\n    {without_links(field.description or '')}" for name, field in fields]
        cls.__doc__ = "\n".join([text, "", heading, "-" * len(heading), *lines]) + marker + examples
        return cls

    return describe


def give(wanted: str) -> WrapValidator:
    """Make a validator that replaces pydantic's error by "… is not valid. Give `wanted`."."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value := plain_value(value))
        except ValidationError:
            raise ValueError(f"{value!r} is not valid. Give {wanted}.") from None

    return WrapValidator(check)


def require(is_valid: Callable[[Any], object], problem: str) -> BeforeValidator:
    """Make a validator that raises `problem` unless the value, as it was given, passes a test.

    Unlike `give`, it does not quote the value, which may be a column of private data.
    """

    def check(value: Any) -> Any:
        if not is_valid(value):
            raise ValueError(problem)
        return value

    return BeforeValidator(check)


def _off_or_limit(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Read None and False as "off", and validate anything else as a limit."""
    if (value := plain_value(value)) is None or value is False:
        return False
    # 0 equals False, and must never turn a limit off.
    if (limit := validate(0.0 if value == 0 else value)) is False:
        raise ValueError(f"{value!r} is not valid. Give another limit, or false for off.")
    return limit


def _item_or_list(core: Any, describe: Any) -> dict[str, Any]:
    """Give the JSON Schema of a key that takes one item or a list of them."""
    several = describe(core) | {"minItems": 1}
    return {"anyOf": [several.get("items") or {"not": {"type": "array"}}, several]}


def _one_or_more(value: Any) -> tuple[Any, ...]:
    """Turn one value or several into a tuple without repeats."""
    value = plain_value(value)
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if several else [value]
    if not items:
        raise ValueError("the list is empty. Give at least one value, or leave the key out.")
    return tuple(item for i, item in enumerate(items) if item not in items[:i])


def _is_group_spec(spec: Any) -> bool:
    names = spec if isinstance(spec, list | tuple) else [spec]
    return bool(names) and all(isinstance(name, str) for name in names)


def _group_specs(value: Any) -> tuple[GroupSpec, ...]:
    """Turn `groups` into a tuple of column names and of crossings, which are tuples of names."""
    specs = [value] if isinstance(value, str) else plain_value(value)
    if isinstance(specs, list | tuple) and all(map(_is_group_spec, specs)):
        return tuple(spec if isinstance(spec, str) else tuple(spec) for spec in specs)
    raise ValueError(f'{value!r} is not valid. Give columns and crossings: ["a", ["a", "b"]].')


Whole = Annotated[int, Field(strict=True)]
Real = Annotated[float, Field(strict=True)]
Positive = Annotated[Real, Field(gt=0)]
_GroupsAsWritten = str | list[str | Annotated[list[str], Field(min_length=1)]]
_ITEM_OR_LIST = pydantic.GetPydanticSchema(get_pydantic_json_schema=_item_or_list)

OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_one_or_more), _ITEM_OR_LIST]
Groups = Annotated[tuple[GroupSpec, ...], BeforeValidator(_group_specs, _GroupsAsWritten)]
Epsilon = Annotated[Positive, BeforeValidator(check_epsilon)]
Number = Annotated[Real, give("a number that is finite")]
Seed = Annotated[Whole, Field(ge=0), give("a whole number, 0 or more")]
Count = Annotated[Whole, Field(ge=1), give("a whole number, 1 or more")]
Levels = Annotated[Whole, Field(ge=2), give("a whole number, 2 or more")]
Confidence = Annotated[Real, Field(ge=0.5, lt=1), give("a number from 0.5 to below 1")]
Delta = Annotated[Positive, Field(lt=1), give("a number between 0 and 1")]
Probability = Annotated[Positive, Field(lt=1), give("a probability above 0 and below 1")]
NotNegative = Annotated[Real, Field(ge=0), give("a number, 0 or more")]
Rate = Annotated[Positive, give("a number above 0")]
_DeviceName = Annotated[str, Field(strict=True, pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")]
Device = Annotated[_DeviceName, give('"auto", "cpu", "cuda" or "cuda:N"')]
Function = Annotated[Callable[..., Any], give("a function, which only Python can do")]

Limit = Annotated[T | Literal[False], WrapValidator(_off_or_limit)]
"""A gate's limit, or false for off: `Annotated[Limit[Positive], give("a number above 0")]`."""
Share = Annotated[Real, Field(ge=0, le=1)]
ShareLimit = Annotated[Limit[Share], give("a number from 0 to 1, or false for off")]
ShareOrMajority = Annotated[
    Limit[Share | Literal["majority"]], give('a number from 0 to 1, "majority", or false for off')
]
_Auto = Literal["auto"]
ShareOrAuto = Annotated[Limit[Share | _Auto], give('a number from 0 to 1, "auto", or false')]
EpsilonOrAuto = Annotated[Limit[NotNegative | _Auto], give('a number, 0 or more, "auto", or false')]
