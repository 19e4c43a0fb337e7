"""Reading `audit.toml`, and loading the model and the data that it names.

Most tables map straight to a class of the Python API, such as `Gate`. The keys that only a config
has, such as file paths, are declared here. A faulty key is reported and set aside, so that the rest
can still be checked and the user sees every problem at once.
"""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from ldpaudit.audit.auditor import Auditor
from ldpaudit.data.groups import columns_of
from ldpaudit.data.tables import check_file, read_file
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError, Problems
from ldpaudit.gate.limits import Gate, Scope, check_gate, settle_stages
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelCode, ModelFile
from ldpaudit.schema.data_settings import DataOptions, DecisionOptions, TableOptions
from ldpaudit.schema.options import Levels, Number, Options, give, key
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Settings, Training
from ldpaudit.training.stage import NO_TRAINING_SET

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


class ModelKeys(DecisionOptions):
    """The keys of `[model]`."""

    path: str = key(..., "A [model file](models.md#model-files), or an MLflow model folder.")
    factory: str | None = key(None, "`module:function` that builds the torch module for weights.")
    recipe: str | None = key(None, "`module:function` that builds the estimator to retrain.")
    preprocess: str | None = key(
        None, "A file or `module:function` that [prepares the inputs](models.md#preprocessing)."
    )


class DataKeys(TableOptions):
    """The keys of `[data]`: those that `Auditor` takes, and the paths of the tables."""

    test: str = key(..., "The test [table](data.md#tables), [arrays](data.md#arrays) or folder.")
    train: str | None = key(None, "The training set, which the training stage needs.")


_Range = Annotated[tuple[Number, Number], give("two numbers: [low, high]")]


class PrivateKeys(Options):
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


class Config:
    """As much of a config as is valid. Its faults are added to `problems`.

    Only a file that cannot be read as TOML at all raises an error. Paths start from its folder.
    """

    def __init__(self, path: Path, problems: Problems, trust_model: bool = False) -> None:
        content, folder, earlier = read_file(path, "config"), path.parent, len(problems)
        document = _Document.salvage(_parse(content, path), problems, f"{path}: ") or _Document()

        def locate(name: str) -> Path:
            return folder / Path(name).expanduser()

        def section(kind: type[_Kind], name: str) -> _Kind | None:
            keys = getattr(document, name) or {}
            if "plan" in kind.model_fields and isinstance(keys.get("plan"), str):
                keys = keys | {"plan": locate(keys["plan"])}
            return kind.salvage(keys, problems, f"{path}: [{name}] ")

        model, data = section(ModelKeys, "model"), section(DataKeys, "data")
        private: dict[str, Domain | None] = dict.fromkeys(document.private or ())
        for name, keys in (document.private or {}).items():
            if column := PrivateKeys.salvage(keys, problems, where := f"{path}: [private.{name}] "):
                with problems.collect(where):
                    private[name] = column.domain()
        self.file_hash = hashlib.sha256(content).hexdigest()
        code = ModelCode(folder, model.factory, model.recipe, model.preprocess) if model else None
        self.model = ModelFile(locate(model.path), trust_model, code) if model else None
        files = {role: (document.data or {}).get(role) for role in ("test", "train")}
        self.tables = {role: locate(name) for role, name in files.items() if isinstance(name, str)}
        """The `test` and `train` files, where they are named."""
        audit, options = _narrowed(AuditOptions, document), _narrowed(DataOptions, data, model)
        self.settings = Settings(audit, options, private) if data else None
        self.inference = section(Inference, "inference") or Inference()
        self.training = None if document.training is None else section(Training, "training")
        self.gate = section(Gate, "gate") or Gate()
        self.design = section(Design, "design") or Design()
        self.sound = len(problems) == earlier
        """Whether every key could be read."""

    def load(self, problems: Problems) -> Auditor:
        """Load the model and the data, or raise their faults and all `problems` in one error."""
        if self.model and self.settings:
            with problems.collect():
                test, train = self.tables["test"], self.tables.get("train")
                auditor = Auditor._from_settings(self.model, test, train, self.settings)
        else:  # A required key is missing, but the files that are named can still be checked.
            if self.model:
                with problems.collect():
                    open_model(self.model)
            for role, table in self.tables.items():
                with problems.collect():
                    check_file(table, role)
        # With a split, only the table shows whether there are training rows.
        if self.settings and not self.settings.data.split:
            with problems.collect():
                self._check_stages(self.settings, problems)
        problems.raise_if_any()
        return auditor

    def _check_stages(self, settings: Settings, problems: Problems) -> None:
        """Find the faults that the settings alone show, to list them with those of the files."""
        has_train, any_private = "train" in self.tables, bool(settings.private)
        if self.training and self.training.enabled and not has_train:
            problems.add(NO_TRAINING_SET)
        if self.sound and (any_private or has_train):
            inference, training, _ = settle_stages(
                self.inference, self.training, any_private=any_private, has_train=has_train
            )
            scope = Scope.of(
                inference,
                training,
                any_numeric=not all(isinstance(d, Categorical) for d in settings.private.values()),
                groupings=[columns_of(spec) for spec in settings.data.groups],
                has_positive=settings.data.positive is not None,
                confidence=settings.audit.confidence,
            )
            check_gate(self.gate.for_stage(inference), scope)
