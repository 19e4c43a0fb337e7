"""Builds the JSON Schemas of `result.json`, `plan.json` and `audit.toml` from the pydantic models.

`generate.py` writes them to `ldpaudit/schemas/`, where they ship with the package.
"""

import ast
import inspect
import re
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from ldpaudit.cli.config import DataKeys, ModelKeys, PrivateKeys
from ldpaudit.gate.limits import Gate
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import Candidate, Grouping
from ldpaudit.schema.options import Options, without_links
from ldpaudit.schema.result import Audit
from ldpaudit.schema.settings import AuditOptions, Design, Inference, Training

_Schema = dict[str, Any]
SECTIONS: dict[str, type[Options]] = {
    "model": ModelKeys,
    "data": DataKeys,
    "private": PrivateKeys,
    "inference": Inference,
    "training": Training,
    "gate": Gate,
    "design": Design,
}
"""The keys of each table; `private` holds such a table for each column."""


class _Untitled(GenerateJsonSchema):
    """Leaves out the title that pydantic would make from each field's name."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _AsToml(_Untitled):
    """For the config. TOML has no null, and no way to write a function or a class."""

    def nullable_schema(self, schema: Any) -> _Schema:
        return self.generate_inner(schema["schema"])

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> _Schema:
        return {"not": {}}


class _AsStored(_Untitled):
    """For stored files. Adds the metrics, and the attributes' docstrings as descriptions."""

    def model_schema(self, schema: Any) -> _Schema:
        record, kind = super().model_schema(schema), schema["cls"]
        for base in reversed(kind.__mro__[: kind.__mro__.index(BaseModel)]):
            for name, text in _docstrings(base).items():
                record["properties"].get(name, {})["description"] = text
        record["metrics"] = [name for name, metric in METRICS.items() if _holds(kind, metric)]
        return record


def _holds(kind: type, metric: Metric) -> bool:
    """Whether a record of this class stores the metric."""
    if issubclass(kind, Candidate):
        return metric.of_candidates and metric.applies_to(kind.stage)
    return kind is Grouping and metric.of_groupings


def _docstrings(kind: type) -> dict[str, str]:
    """Read the docstrings of a class's attributes from its source."""
    body: Any = ast.parse(inspect.getsource(kind)).body[0]
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(body.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _add_metric(record: _Schema, metric: Metric) -> None:
    """Describe a metric at the path where a record stores it."""
    for clean in {False, bool(metric.without_privacy)}:
        place = record
        for key in metric.path(clean=clean):
            place = place.setdefault("properties", {}).setdefault(key, {})
        if not place:
            place["anyOf"] = [{"$ref": "#/$defs/Estimate"}, {"type": "null"}]
        place["description"] = without_links(metric.definition)


def _prose(docstring: str) -> str:
    """Cut a docstring before its first numpy-style section or example."""
    return re.split(r"\n\n(?:>>>|[\w ]+\n---)", docstring)[0]


def _result_schema() -> _Schema:
    result = Audit.model_json_schema(schema_generator=_AsStored)
    result["required"].insert(0, "format_version")
    for record in (result, *result["$defs"].values()):
        if "description" in record:
            record["description"] = _prose(record["description"])
        for name in record.pop("metrics", []):
            _add_metric(record, METRICS[name])
    return result


def _plan_schema() -> _Schema:
    plan = Plan.model_json_schema(schema_generator=_AsStored)
    plan["description"] = _prose(plan["description"])
    for record in (plan, *plan["$defs"].values()):
        del record["metrics"]
    return plan


def _table(kind: type[BaseModel], definitions: _Schema) -> _Schema:
    """Build one TOML table's schema, and move the types that it refers to into `definitions`."""
    table = kind.model_json_schema(schema_generator=_AsToml)
    definitions |= table.pop("$defs", {})
    for key in table["properties"].values():
        key["description"] = without_links(key["description"])
        if key.get("default") is None:
            key.pop("default", None)
    return {name: part for name, part in table.items() if name not in ("title", "description")}


def _config_schema() -> _Schema:
    definitions: _Schema = {}
    tables = {name: _table(kind, definitions) for name, kind in SECTIONS.items()}
    tables["private"] = {"type": "object", "additionalProperties": tables["private"]}
    top = _table(AuditOptions, definitions)
    top["properties"] |= tables
    return top | {"required": ["model", "data"], "$defs": definitions}


def schemas() -> dict[str, _Schema]:
    """Return each schema by its file name."""
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    return {
        "result.schema.json": dialect | _result_schema() | {"title": "ldpaudit's result.json"},
        "plan.schema.json": dialect | _plan_schema() | {"title": "ldpaudit's plan.json"},
        "config.schema.json": dialect | {"title": "ldpaudit's audit.toml"} | _config_schema(),
    }
