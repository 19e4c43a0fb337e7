"""torch: an exported program, TorchScript, a whole module, or weights for a factory's module."""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from typing import Any

from ldpaudit.errors import InputError, describe
from ldpaudit.models import user_code
from ldpaudit.models.source import Source, zip_members
from ldpaudit.schema.findings import FindingKind

NAME = "a torch file"

_OLD_FORMAT = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_PROGRAMS = ("models/model.json", "serialized_exported_program.json")
_ON_GPU = re.compile(rb'"type":\s*"cuda"')
_IN_TRAINING = FindingKind(
    "exported_in_training",
    "A `.pt2` had live dropout or batch statistics, which the audit turned off",
    "serious",
    "The torch program was exported in training mode. The audit turned off its dropout and batch "
    "statistics; the file, served as it is, predicts differently. Call the module's `eval()`, and"
    " export it again.",
)


def _kind(content: bytes) -> str | None:
    if content[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    names = zip_members(content)
    if any(name.endswith(_PROGRAMS) for name in names):
        return "exported"
    if any(name.endswith("/constants.pkl") for name in names):
        return "script"
    if any(name.endswith("/data.pkl") for name in names):
        return "pickle"
    return "pickle" if content.startswith(b"\x80") and _OLD_FORMAT in content[:32] else None


def matches(content: bytes) -> bool:
    return _kind(content) is not None


def load(source: Source) -> Any:
    kind, content = _kind(source.content), source.content
    if kind == "safetensors" and not source.factory:
        raise _needs_factory(source)
    source.need_trust(f"is {NAME}, and loading one runs any code in it")
    torch = source.library("torch", "torch")
    if kind == "safetensors":
        return _built(source, source.library("safetensors.torch", "torch").load(content))
    if kind == "pickle":
        source.is_pickle = True
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        if isinstance(saved, Mapping):
            return _built(source, saved)
    if source.factory:
        raise source.refusal("holds a whole model, not only weights. Leave `factory` out.")
    if kind == "pickle":
        return saved
    from ldpaudit.models.torch import programs as torch_programs

    if kind == "script":
        script = torch_programs.TorchScript(content)
        if script.traced_in_training():
            raise source.refusal(
                "was traced in training mode, with dropout or batch statistics fixed in it. Call "
                "the module's `eval()`, and trace it again."
            )
        return script
    archive = zipfile.ZipFile(io.BytesIO(content))
    program = next(name for name in archive.namelist() if name.endswith(_PROGRAMS))
    graph = archive.read(program)
    source.saved_by("torch", json.loads(graph).get("torch_version"))
    if _ON_GPU.search(graph) and not torch.cuda.is_available():
        raise source.refusal(
            "was exported on a GPU, and torch loads it only where there is one. Call the module's "
            "`cpu()`, and export it again."
        )
    exported = torch_programs.Exported(content)
    if exported.was_training:
        source.findings.append(_IN_TRAINING())
    return exported


def _needs_factory(source: Source) -> InputError:
    where = "to ldpaudit.load_model" if source.in_python else "under [model]"
    return source.refusal(
        f"holds only weights. Give the function that builds their module as `factory` {where}."
    )


def _built(source: Source, weights: Mapping[str, Any]) -> Any:
    import torch

    if not source.factory:
        raise _needs_factory(source)
    module = user_code.call(source.factory, source.folder, "factory")
    if not isinstance(module, torch.nn.Module):
        raise source.refusal(
            f"needs a torch module, but the factory gave a {type(module).__name__}. Correct it."
        )
    inner = [weights.get(key) for key in ("state_dict", "model_state_dict", "model")]
    if len(found := [part for part in inner if isinstance(part, Mapping)]) == 1:
        weights = found[0]
    try:
        module.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise source.refusal(
            f"does not fit the module from {user_code.name_of(source.factory)} "
            f"({describe(error)}). Name the factory that these weights were trained with."
        ) from error
    return module
