"""Reading `audit.toml`.

Most tables map straight to a class of the Python API, such as `Gate`. The keys that only a config
has, such as file paths, are declared here. A faulty key is reported and set aside, so that the rest
can still be checked and the user sees every problem at once.
"""

import hashlib
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from ldpaudit.data.tables import read_file
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError, Problems
from ldpaudit.gate.limits import Gate
from ldpaudit.models.files import ModelCode
from ldpaudit.schema.data_settings import DataOptions, DecisionOptions, TableOptions
from ldpaudit.schema.options import Levels, Number, Options, give, key
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Settings, Training

_Kind = TypeVar("_Kind", bound=Options)
_Section = dict[str, Any]


class _Document(AuditOptions):
    """The top level of the file, whose tables are each validated later."""

    model: _Section | None = None
    data: _Section | None = None
    private: dict[str, _Section] | None = None
    inference: _Section | None = None
    training: _Section | None = None
    gate: _Section | None = None
    design: _Section | None = None


class _Model(DecisionOptions):
    """The keys of `[model]`."""

    path: str = key(..., "A [model file](models.md#model-files), or an MLflow model folder.")
    factory: str | None = key(None, "`module:function` that builds the torch module for weights.")
    recipe: str | None = key(None, "`module:function` that builds the estimator to retrain.")
    preprocess: str | None = key(
        None, "A file or `module:function` that [prepares the inputs](models.md#preprocessing)."
    )


class _Data(TableOptions):
    """The keys of `[data]`: those that `Auditor` takes, and the paths of the tables."""

    test: str = key(..., "The test [table](data.md#tables), [arrays](data.md#arrays) or folder.")
    train: str | None = key(None, "The training set, which the training stage needs.")


_Range = Annotated[tuple[Number, Number], give("two numbers: [low, high]")]


class _Private(Options):
    """The keys of one `[private.NAME]` table."""

    range: _Range | None = key(None, "`[low, high]`, to which values are clipped.")
    categories: list[Any] | None = key(None, "Every possible value.")
    one_hot: list[str] | None = key(
        None, 'Each category\'s [indicator column](data.md#one-hot-answers), or `""` if dropped.'
    )
    levels: Levels | None = key(
        None, "The grid of `rr` and `exponential`.", unset="see [Mechanisms](mechanisms.md)"
    )
    integer: bool = key(False, "Round the output to whole numbers.")
    share: Number = key(1.0, "The column's weight in a total budget, where the label's is 1.")
    collect: bool = key(
        True, "With false, it is [not collected](mechanisms.md#columns-that-are-not-collected)."
    )
    fill: Any = key(
        None,
        "What replaces a [missing](mechanisms.md#missing-values) or uncollected value.",
        unset="the median or commonest; random if not collected",
    )

    def domain(self) -> Domain | None:
        """Build the column's domain, or return None if it is to be inferred from the data."""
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
            raise InputError("`share`, `collect` and `fill` need `range` or `categories`. Add one.")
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
    """The valid parts of a config. If it had faults, this serves only to find more of them."""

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


def _narrowed(kind: type[_Kind], *tables: Options | None) -> _Kind:
    """Gather the keys of a class from the tables that have them, without validating again."""
    present = [table for table in tables if table]
    keys = {name: value for table in present for name, value in table if name in kind.model_fields}
    given = {name for table in present for name in table.model_fields_set}
    return cast(_Kind, kind.model_construct(given & keys.keys(), **keys))


def _parse(content: bytes, path: Path) -> _Section:
    """Parse TOML. An error quotes its line, so that a character such as a no-break space shows."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        cause = str(error)
    if place := re.search(r"at line (\d+)", cause):
        line = content.decode("utf-8-sig").split("\n")[int(place[1]) - 1]
        cause += f", which reads {line[:100]!r}"
    raise InputError(f"{path} is not valid TOML in UTF-8: {cause}. Correct it.")


def read_config(path: Path, problems: Problems) -> Config:
    """Read as much of a config as is valid, and add its faults to `problems`.

    Only a file that cannot be read as TOML at all raises an error. Paths start from its folder.
    """
    content, earlier = read_file(path, "config"), len(problems)
    document = _Document.salvage(_parse(content, path), problems, f"{path}: ") or _Document()

    def locate(name: str) -> Path:
        return path.parent / Path(name).expanduser()

    def section(kind: type[_Kind], name: str) -> _Kind | None:
        keys = getattr(document, name) or {}
        if "plan" in kind.model_fields and isinstance(keys.get("plan"), str):
            keys = keys | {"plan": locate(keys["plan"])}
        return kind.salvage(keys, problems, f"{path}: [{name}] ")

    model, data = section(_Model, "model"), section(_Data, "data")
    private: dict[str, Domain | None] = dict.fromkeys(document.private or ())
    for name, keys in (document.private or {}).items():
        if column := _Private.salvage(keys, problems, where := f"{path}: [private.{name}] "):
            with problems.collect(where):
                private[name] = column.domain()
    files = {role: (document.data or {}).get(role) for role in ("test", "train")}
    code = ModelCode(path.parent, model.factory, model.recipe, model.preprocess) if model else None
    audit = _narrowed(AuditOptions, document)
    return Config(
        file_hash=hashlib.sha256(content).hexdigest(),
        model=locate(model.path) if model else None,
        code=code,
        tables={role: locate(name) for role, name in files.items() if isinstance(name, str)},
        settings=Settings(audit, _narrowed(DataOptions, data, model), private) if data else None,
        inference=section(Inference, "inference") or Inference(),
        training=None if document.training is None else section(Training, "training"),
        gate=section(Gate, "gate") or Gate(),
        design=section(Design, "design") or Design(),
        sound=len(problems) == earlier,
    )
