"""skorch's networks, which have scikit-learn's methods but hand their rows to a torch module."""

import inspect
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.data.elements import Layout
from ldpaudit.models.base import is_instance
from ldpaudit.models.torch.adapter import TorchModel


def is_network(estimator: Any) -> bool:
    return is_instance(estimator, "skorch", "NeuralNet")


def takes_array(estimator: Any, frame: pd.DataFrame) -> bool:
    """skorch passes a DataFrame's columns to `forward` as keywords, which few modules take."""
    if not is_network(estimator):
        return False
    module = getattr(estimator, "module_", estimator.module)
    instance = [None] if isinstance(module, type) else []
    try:
        inspect.signature(module.forward).bind(*instance, **dict.fromkeys(frame.columns))
    except (AttributeError, TypeError, ValueError):
        return True
    return False


def inputs(network: Any, frame: pd.DataFrame, layout: Layout) -> Array:
    """One array, in the shape and the precision of the module."""
    from ldpaudit.models.torch.precision import numpy_dtype

    module = TorchModel(getattr(network, "module_", None)).taking(layout)
    dtype = numpy_dtype(module.dtype) if network.initialized_ else np.float32
    cells = frame.to_numpy(dtype, copy=True, na_value=np.nan)
    return cells.reshape(len(frame), *module.row_shape(frame))


def targets(network: Any, labels: Array) -> Array:
    """Class positions, in the type that the network's loss takes."""
    if getattr(network, "classes", None) is not None:
        labels = pd.Index(network.classes).get_indexer(labels)
    is_binary = is_instance(network, "skorch", "NeuralNetBinaryClassifier")
    return labels.astype(np.float32 if is_binary else np.int64)


def why_not_refittable(network: Any) -> str | None:
    if network.initialized_ and is_instance(network.module, "torch", "nn.Module"):
        return (
            "skorch was given an instance of the module, so a copy would start from the trained "
            "weights. A `recipe` can give it the module's class"
        )
    callbacks = network.callbacks if isinstance(network.callbacks, list | tuple) else []
    for callback in (item[1] if isinstance(item, tuple) else item for item in callbacks):
        for kind in ("Checkpoint", "TrainEndCheckpoint", "LoadInitState"):
            if is_instance(callback, "skorch", f"callbacks.{kind}"):
                return (
                    f"its {kind} callback would read or overwrite your saved weights in every "
                    "run. A `recipe` can leave that callback out"
                )
    return None
