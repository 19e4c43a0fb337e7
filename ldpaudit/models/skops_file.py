"""skops archives. They need no trust as long as they hold only known types."""

import io
import json
import zipfile
from typing import Any

from ldpaudit.errors import listing
from ldpaudit.models.source import MOST_UNPACKED_BYTES, Source, zip_members

NAME = "a skops file"

# Beyond those that skops itself accepts. None of them runs code that the file chooses.
_KNOWN = {
    f"{module}.{name}"
    for module, names in {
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
    }.items()
    for name in names.split()
}


def matches(content: bytes) -> bool:
    return "schema.json" in zip_members(content)


def load(source: Source) -> Any:
    archive = zipfile.ZipFile(io.BytesIO(source.content))
    members = archive.infolist()
    if sum(member.file_size for member in members) > MOST_UNPACKED_BYTES:
        raise source.refusal(
            f"unpacks to over the limit of {MOST_UNPACKED_BYTES >> 30} GiB. Give a smaller model."
        )
    skops = source.library("skops.io", None)
    schema = json.loads(archive.read("schema.json"))
    # skops would read a protocol that it does not know as if it were its own.
    current = json.loads(zipfile.ZipFile(io.BytesIO(skops.dumps(None))).read("schema.json"))
    if schema["protocol"] > current["protocol"]:
        raise source.refusal(
            f"is in a newer format than skops {current['_skops_version']} reads. Run: pip install "
            f"'skops>={schema['_skops_version']}'"
        )
    source.is_pickle = True
    for member in members:
        source.note_boosters(archive.read(member))
    types = skops.get_untrusted_types(data=source.content)
    if unknown := sorted(set(types) - _KNOWN):
        source.need_trust(f"holds types that may run code: {listing(unknown, most=20)}")
    if any(name.startswith("xgboost.") for name in types):
        source.library("xgboost", "xgboost")
    return skops.loads(source.content, trusted=types)
