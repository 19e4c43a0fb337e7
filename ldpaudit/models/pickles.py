"""Files that hold Python objects: pickle, cloudpickle and joblib files, and skops archives.

Loading a pickle runs whatever code it holds, so it always needs the user's trust. A skops archive
lists the types that it holds, and needs trust only if one of them is not known to be safe.

Both hold only the names of the user's functions and classes. Those must be defined in a module
beside the config or in an installed one, and not in the script or notebook that saved the model.
"""

import bz2
import io
import json
import lzma
import pickletools
import re
import sys
import zipfile
import zlib
from contextlib import suppress
from typing import Any

import cloudpickle
import joblib
import sklearn.base

from ldpaudit.errors import listing
from ldpaudit.models.source import Format, Source, version_findings, zip_members
from ldpaudit.parallel.pool import UNPICKLABLE
from ldpaudit.schema.findings import Finding

MOST_UNPACKED_BYTES = 8 * 2**30
_HEAD_BYTES = 2**16
_ENOUGH_OPCODES = 16
_LZ4 = b"\x04\x22\x4d\x18"
_WARNING = re.compile(r"Trying to unpickle estimator (?P<name>\w+) from version (?P<version>\S+)")
# These are safe as well as those that skops accepts: none runs code that the file chooses.
_SAFE_NAMES = {
    "collections": "OrderedDict defaultdict",
    "numpy": "dtype",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRFClassifier",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector _RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.metrics._classification": "accuracy_score balanced_accuracy_score f1_score",
    "sklearn.metrics._dist_metrics": "EuclideanDistance64 ManhattanDistance64",
    "sklearn.metrics._ranking": "roc_auc_score",
    "sklearn.metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._split": "KFold StratifiedKFold",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}
_SAFE_TYPES = {f"{module}.{name}" for module in _SAFE_NAMES for name in _SAFE_NAMES[module].split()}


def _is_pickle(content: bytes) -> bool:
    """Check whether the content, once decompressed, starts with valid pickle opcodes."""
    if content.startswith((_LZ4, b"ZF0x")):  # The second is joblib's oldest format.
        return True
    with suppress(ValueError, OSError, EOFError, zlib.error, lzma.LZMAError):
        opcodes = pickletools.genops(_decompressed(content, _HEAD_BYTES))
        for count, (opcode, value, _) in enumerate(opcodes):
            if opcode.name == "PROTO":
                return isinstance(value, int) and 2 <= value <= 5
            if count >= _ENOUGH_OPCODES or (count and opcode.name in ("STOP", "REDUCE")):
                return True
    return False


def _decompressed(content: bytes, most: int = sys.maxsize) -> bytes:
    """Return up to `most` bytes of content that may be compressed with zlib, gzip, bz2 or xz."""
    if content.startswith((b"\x1f\x8b", b"\x78")):
        return zlib.decompressobj(wbits=47).decompress(content, most)
    if content.startswith(b"BZh"):
        return bz2.BZ2Decompressor().decompress(content, most)
    if content.startswith((b"\xfd7zXZ", b"\x5d\x00")):
        return lzma.LZMADecompressor().decompress(content, most)
    return content[:most]


def _load_pickle(source: Source) -> Any:
    source.need_trust(f"is {PICKLE.name}, and loading one runs any code in it")
    is_lz4 = source.content.startswith(_LZ4)
    decompress = source.library("lz4.frame").decompress if is_lz4 else _decompressed
    source.is_pickle = True
    source.note_boosters(decompress(source.content))
    return joblib.load(io.BytesIO(source.content))


def _load_skops(source: Source) -> Any:
    archive = zipfile.ZipFile(io.BytesIO(source.content))
    if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
        limit = f"{MOST_UNPACKED_BYTES >> 30} GiB"
        raise source.refusal(f"unpacks to over the limit of {limit}. Give a smaller model.")
    skops = source.library("skops.io")
    schema = json.loads(archive.read("schema.json"))
    # skops would read a newer protocol as if it were the current one.
    current = json.loads(zipfile.ZipFile(io.BytesIO(skops.dumps(None))).read("schema.json"))
    if schema["protocol"] > current["protocol"]:
        problem = f"is in a newer format than skops {current['_skops_version']} reads."
        raise source.refusal(f"{problem} Run: pip install 'skops>={schema['_skops_version']}'")
    source.is_pickle = True
    for member in archive.infolist():
        source.note_boosters(archive.read(member))
    types = skops.get_untrusted_types(data=source.content)
    if unknown := sorted(set(types) - _SAFE_TYPES):
        source.need_trust(f"holds types that may run code: {listing(unknown, most=20)}")
    if any(name.startswith("xgboost.") for name in types):
        source.library("xgboost", "xgboost")
    return skops.loads(source.content, trusted=types)


PICKLE = Format("a pickle or joblib file", _load_pickle, _is_pickle)
SKOPS = Format("a skops file", _load_skops, lambda content: "schema.json" in zip_members(content))


def shown_warnings() -> dict[Any, Any]:
    """Return Python's record of warnings shown from `sklearn.base`. A key starts with the text."""
    return vars(sklearn.base).setdefault("__warningregistry__", {})


def unpickled_versions(model: Any) -> list[Finding]:
    """Give findings for an object that the user unpickled from another version of scikit-learn.

    The object keeps no trace of that version. But Python remembers the warnings that it has shown,
    and scikit-learn's warning names the class and the version. So the object is pickled again, and
    the pickle is searched for those classes.
    """
    warned = [match for key in list(shown_warnings()) if (match := _WARNING.match(str(key[0])))]
    if not warned:
        return []
    file = io.BytesIO()
    with suppress(*UNPICKLABLE):  # The parts that were written before a failure are still searched.
        cloudpickle.dump(model, file, protocol=3)
    held = [match for match in warned if f"\n{match['name']}\n".encode() in file.getvalue()]
    return version_findings({("scikit-learn", match["version"]) for match in held}, pickled=True)
