"""Reading `audit.toml`. A faulty key is set aside, so that the rest can still be checked."""

import hashlib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field

from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, Problems
from ldpaudit.gate.limits import Gate
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.models.files import ModelCode
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.options import Levels, Number, Options, give, key
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Settings, Training

_Kind = TypeVar("_Kind", bound=Options)
_Section = dict[str, Any]


class _Document(AuditOptions):
    model: _Section | None = None
    data: _Section | None = None
    private: dict[str, _Section] | None = None
    inference: _Section | None = None
    training: _Section | None = None
    gate: _Section | None = None
    design: _Section | None = None


class _Model(Options):
    path: str = key(..., "A [model file](models.md#model-files), or an MLflow model folder.")
    factory: str | None = key(
        None, "`module:function` that returns the torch module for a file of weights."
    )
    recipe: str | None = key(
        None, "`module:function` that returns the unfitted estimator for the training stage."
    )
    preprocess: str | None = key(
        None,
        "What [turns the table into the model's input](models.md#preprocessing): a saved "
        "transformer's file, or `module:function`.",
    )


class _Data(DataOptions):
    test: str = key(
        ...,
        "The test [table](data.md#tables), [arrays](data.md#arrays) or "
        "[folder of Parquet files](scale.md#folders-of-parquet-files).",
    )
    train: str | None = key(
        None, "The training set, like `test`. Without it the training stage is skipped."
    )


_Range = Annotated[
    list[Number], Field(min_length=2, max_length=2), give("two numbers: [low, high]")
]


class _Private(Options):
    range: _Range | None = key(None, "`[low, high]`. Values outside are clipped.")
    categories: list[Any] | None = key(
        None, "Every possible value. Any other in the data is an error."
    )
    one_hot: list[str] | None = key(
        None,
        "For [one answer that the model takes as indicators](data.md#one-hot-answers): each "
        'category\'s column, or `""` for one that was dropped.',
    )
    levels: Levels | None = key(
        None,
        "The grid of `rr` and `exponential`.",
        unset="100 in inference, 10 in training, or [one for each whole number](mechanisms.md)",
    )
    integer: bool = key(
        False, "Round the output. Otherwise the model gets a float, even in an integer column."
    )
    share: Number = key(1.0, "The column's weight in a total budget. The label's is 1.")
    collect: bool = key(
        True,
        "With false, the column is [not collected](mechanisms.md#columns-that-are-not-collected), "
        "at ε = 0.",
    )
    fill: Any = key(
        None,
        "What [replaces a missing value](mechanisms.md#missing-values) before the noise. Where the "
        "column is not collected, the model gets it for everyone.",
        unset="the rounded median or the commonest category; a random value if not collected",
    )

    def domain(self) -> Domain | None:
        if self.range is not None and self.categories is not None:
            raise InputError("has both `range` and `categories`. Keep one.")
        shared = self.model_dump(include={"share", "collect", "fill"})
        if self.one_hot is not None and self.categories is None:
            raise InputError("`one_hot` needs `categories`. Add them, in the order of its columns.")
        if self.range is not None:
            return Numeric(*self.range, levels=self.levels, integer=self.integer, **shared)
        if self.levels or self.integer:
            raise InputError("`levels` and `integer` need a `range`. Add one, or drop them.")
        if self.categories is not None:
            return Categorical(self.categories, one_hot=self.one_hot, **shared)
        if self.model_fields_set:
            raise InputError(
                "`share`, `collect` and `fill` need a `range` or `categories`. Add one."
            )
        return None


SECTIONS: dict[str, type[Options]] = {
    "model": _Model,
    "data": _Data,
    "private": _Private,
    "inference": Inference,
    "training": Training,
    "gate": Gate,
    "design": Design,
}
"""The keys of each table; `private` holds such a table for each column."""


@dataclass(frozen=True)
class Config:
    """What could be read. With any problem recorded, it serves only to find more."""

    file_hash: str
    model: Path | None
    code: ModelCode | None
    tables: dict[str, Path]
    """The `test` and `train` files, where they are named."""
    settings: Settings | None
    inference: Inference
    training: Training | None
    gate: Gate
    design: Design
    sound: bool
    """Whether every key could be read."""


def _part(kind: type[_Kind], whole: Options) -> _Kind:
    """Some of the keys, which are not validated again."""
    keys = {name: getattr(whole, name) for name in kind.model_fields}
    return cast(_Kind, kind.model_construct(whole.model_fields_set & keys.keys(), **keys))


def read_config(path: Path, problems: Problems) -> Config:
    content, earlier = read_file(path, "config"), len(problems)
    try:
        raw = tomllib.loads(content.decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it.") from None

    def where(section: str) -> str:
        return f"{path}: [{section}] "

    def locate(name: str) -> Path:
        return path.parent / Path(name).expanduser()

    def with_plan_located(section: _Section) -> _Section:
        plan = section.get("plan")
        return section | {"plan": locate(plan)} if isinstance(plan, str) else section

    document = _Document.salvage(raw, problems, f"{path}: ") or _Document()
    model = _Model.salvage(document.model or {}, problems, where("model"))
    data = _Data.salvage(document.data or {}, problems, where("data"))
    private: dict[str, Domain | None] = {}
    for name, section in (document.private or {}).items():
        private[name] = None
        if column := _Private.salvage(section, problems, where(f"private.{name}")):
            with problems.collect(where(f"private.{name}")):
                private[name] = column.domain()
    inference = Inference.salvage(
        with_plan_located(document.inference or {}), problems, where("inference")
    )
    training = None
    if document.training is not None:
        training = Training.salvage(
            with_plan_located(document.training), problems, where("training")
        )
    gate = Gate.salvage(document.gate or {}, problems, where("gate"))
    design = Design.salvage(document.design or {}, problems, where("design"))

    named = {role: (document.data or {}).get(role) for role in ("test", "train")}
    tables = {role: locate(name) for role, name in named.items() if isinstance(name, str)}
    audit = _part(AuditOptions, document)
    return Config(
        file_hash=hashlib.sha256(content).hexdigest(),
        model=None if model is None else locate(model.path),
        code=None
        if model is None
        else ModelCode(path.parent, model.factory, model.recipe, model.preprocess),
        tables=tables,
        settings=None if data is None else Settings(audit, _part(DataOptions, data), private),
        inference=inference or Inference(),
        training=training,
        gate=gate or Gate(),
        design=design or Design(),
        sound=len(problems) == earlier,
    )
