"""PyTorch files: an exported program, TorchScript, a whole module, or weights for a `factory`.

All of them load as a torch module, which `adapter.TorchModel` wraps. `programs` holds the code that
needs torch at import, so it is imported only once a model has brought torch in.

Every kind needs trust. A program may have a fixed batch size. Dropout and batch statistics are
turned off in a `.pt2` that was exported in training mode, with a serious finding, while a trace
from training mode is refused. Weights must fit the factory's module key for key, and may lie under
`state_dict`, `model_state_dict` or `model` in a checkpoint.
"""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from typing import Any

from ldpaudit.errors import describe
from ldpaudit.models import user_code
from ldpaudit.models.source import Format, Source, zip_members
from ldpaudit.schema.findings import FindingKind

_OLD_FORMAT = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
"""The magic number of `torch.save` from before it wrote zip archives."""
_GRAPH_FILES = ("models/model.json", "serialized_exported_program.json")
_ARCHIVES = {_GRAPH_FILES: "exported", ("/constants.pkl",): "script", ("/data.pkl",): "pickle"}
"""The kind of a zip archive, by how the name of one of its members ends. The first match counts."""
_IN_TRAINING = FindingKind.serious(
    "exported_in_training",
    "A `.pt2` had live dropout or batch statistics, which the audit turned off",
    "The torch program was exported in training mode. The audit turned that off, so the file as "
    "served predicts differently. Call the module's `eval()`, and export it again.",
)


def _kind(content: bytes) -> str | None:
    """Tell which kind of torch file this is, or return None if it is not one."""
    if content[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    names = zip_members(content)
    for endings, kind in _ARCHIVES.items():
        if any(name.endswith(endings) for name in names):
            return kind
    return "pickle" if content.startswith(b"\x80") and _OLD_FORMAT in content[:32] else None


def _load(source: Source) -> Any:
    kind, content = _kind(source.content), source.content
    if kind == "safetensors":
        _need_factory(source)  # That comes first, since trust alone would not help.
    source.need_trust(f"is {FILE.name}, and loading one runs any code in it")
    torch = source.library("torch", "torch")
    if kind == "safetensors":
        return _with_weights(source, source.library("safetensors.torch", "torch").load(content))
    if kind == "pickle":
        source.is_pickle = True
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        if isinstance(saved, Mapping):
            return _with_weights(source, saved)
    if source.factory:
        raise source.refusal("holds a whole model, not only weights. Leave `factory` out.")
    if kind == "pickle":
        return saved
    from ldpaudit.models.torch import programs

    if kind == "script":
        if (script := programs.TorchScript(content)).traced_in_training():
            problem = "was traced in training mode, with dropout or batch statistics fixed in it."
            raise source.refusal(f"{problem} Call the module's `eval()`, and trace it again.")
        return script
    archive = zipfile.ZipFile(io.BytesIO(content))
    graph = archive.read(next(name for name in archive.namelist() if name.endswith(_GRAPH_FILES)))
    source.saved_by("torch", json.loads(graph).get("torch_version"))
    if re.search(rb'"type":\s*"cuda"', graph) and not torch.cuda.is_available():
        problem = "was exported on a GPU, and torch loads it only where there is one."
        raise source.refusal(f"{problem} Call the module's `cpu()`, and export it again.")
    if (exported := programs.Exported(content)).was_training:
        source.findings.append(_IN_TRAINING())
    return exported


def _need_factory(source: Source) -> None:
    if not source.factory:
        where = "to ldpaudit.load_model" if source.in_python else "under [model]"
        remedy = f"Give the function that builds their module as `factory` {where}."
        raise source.refusal(f"holds only weights. {remedy}")


def _with_weights(source: Source, weights: Mapping[str, Any]) -> Any:
    """Build the factory's module and load the weights, which may lie inside a checkpoint."""
    _need_factory(source)
    module = user_code.call(source.factory, "factory", source.folder)
    if not isinstance(module, source.library("torch").nn.Module):
        kind = type(module).__name__
        raise source.refusal(f"needs a torch module, but the factory gave a {kind}. Correct it.")
    keys = ("state_dict", "model_state_dict", "model")
    inner = [weights[key] for key in keys if isinstance(weights.get(key), Mapping)]
    try:
        module.load_state_dict(inner[0] if len(inner) == 1 else weights, strict=True)
    except RuntimeError as error:
        problem = f"does not fit the module from {user_code.name_of(source.factory)}"
        remedy = "Name the factory that these weights were trained with."
        raise source.refusal(f"{problem} ({describe(error)}). {remedy}") from error
    return module


FILE = Format("a torch file", _load, _kind)
