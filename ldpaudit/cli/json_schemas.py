"""The JSON Schemas of `ldpaudit/schemas/`, which `make generate` writes."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from ldpaudit.cli.config import SECTIONS
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import Candidate, Grouping
from ldpaudit.schema.options import without_links
from ldpaudit.schema.result import Audit
from ldpaudit.schema.settings import AuditOptions

_Schema = dict[str, Any]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _AsToml(_Untitled):
    """TOML has no null, and no way to write a function or a class."""

    def nullable_schema(self, schema: Any) -> _Schema:
        return self.generate_inner(schema["schema"])

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> _Schema:
        return {"not": {}}


class _AsStored(_Untitled):
    """Adds the figures, and the attributes' docstrings, which are too slow to read at import."""

    def model_schema(self, schema: Any) -> _Schema:
        record, kind = super().model_schema(schema), schema["cls"]
        for base in reversed(kind.__mro__[: kind.__mro__.index(BaseModel)]):
            for name, text in _docstrings(base).items():
                record["properties"].get(name, {})["description"] = text
        record["figures"] = [name for name, figure in METRICS.items() if _holds(kind, figure)]
        return record


def _holds(kind: type, figure: Metric) -> bool:
    if issubclass(kind, Candidate):
        return figure.of_candidates and figure.applies_to(kind.stage)
    return kind is Grouping and figure.of_groupings


def _docstrings(kind: type) -> dict[str, str]:
    body: Any = ast.parse(inspect.getsource(kind)).body[0]
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(body.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _add_figure(record: _Schema, figure: Metric) -> None:
    for clean in {False, bool(figure.without_privacy)}:
        place = record
        for key in figure.path(clean=clean):
            place = place.setdefault("properties", {}).setdefault(key, {})
        if not place:
            place["anyOf"] = [{"$ref": "#/$defs/Estimate"}, {"type": "null"}]
        place["description"] = without_links(figure.definition)


def _result_schema() -> _Schema:
    result = Audit.model_json_schema(schema_generator=_AsStored)
    result["required"].insert(0, "format_version")
    for record in (result, *result["$defs"].values()):
        if "description" in record:
            record["description"] = record["description"].partition("\n\n>>>")[0]
        for name in record.pop("figures", []):
            _add_figure(record, METRICS[name])
    return result


def _plan_schema() -> _Schema:
    plan = Plan.model_json_schema(schema_generator=_AsStored)
    plan["description"] = plan["description"].partition("\n\n>>>")[0]
    for record in (plan, *plan["$defs"].values()):
        del record["figures"]
    return plan


def _table(kind: type[BaseModel], definitions: _Schema) -> _Schema:
    table = kind.model_json_schema(schema_generator=_AsToml)
    definitions |= table.pop("$defs", {})
    for own in table["properties"].values():
        own["description"] = without_links(own["description"])
        if own.get("default") is None:
            own.pop("default", None)
    return {name: part for name, part in table.items() if name not in ("title", "description")}


def _config_schema() -> _Schema:
    definitions: _Schema = {}
    tables = {name: _table(kind, definitions) for name, kind in SECTIONS.items()}
    tables["private"] = {"type": "object", "additionalProperties": tables["private"]}
    top = _table(AuditOptions, definitions)
    top["properties"] |= tables
    return top | {"required": ["model", "data"], "$defs": definitions}


def schemas() -> dict[str, _Schema]:
    """By file name."""
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    return {
        "result.schema.json": dialect | _result_schema() | {"title": "ldpaudit's result.json"},
        "plan.schema.json": dialect | _plan_schema() | {"title": "ldpaudit's plan.json"},
        "config.schema.json": dialect | {"title": "ldpaudit's audit.toml"} | _config_schema(),
    }
