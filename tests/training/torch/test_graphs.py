"""torch's own `graph` context, over a mock of the GPU's streams."""

from contextlib import AbstractContextManager
from unittest.mock import Mock

import pytest
import torch

from ldpaudit.training.torch import loop
from ldpaudit.training.torch.loop import PLAIN, Speed
from tests.training.torch.setups import audit, network


@pytest.mark.parametrize("failing", ["capture_begin", "capture_end"])
def test_a_failed_capture_restores_the_stream_and_is_on_record(failing, monkeypatch):
    plain, current, at_start = audit(network()).training, ["default"], []

    class OnStream(AbstractContextManager):
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.earlier, current[0] = current[0], self.stream

        def __exit__(self, *_):
            current[0] = self.earlier

    def optimiser(module, options, _, real=loop._optimiser):
        at_start.append(current[0])
        return real(module, options, PLAIN)

    graph = Mock(**{f"{failing}.side_effect": RuntimeError("capture failed")})
    mocks = {"stream": OnStream, "Stream": lambda: "side", "CUDAGraph": lambda: graph}
    for name in ("synchronize", "empty_cache", "get_sync_debug_mode", "set_sync_debug_mode"):
        mocks[name] = Mock()
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch._C, "_host_emptyCache", Mock(), raising=False)
    monkeypatch.setattr("ldpaudit.training.torch.loop.host_generators", bytes)
    monkeypatch.setattr(loop, "speeds", lambda *_: [Speed(graph=True), PLAIN])
    monkeypatch.setattr(loop, "_optimiser", optimiser)

    result = audit(network())
    assert at_start == ["default"] * 3
    assert result.training == plain
    (found,) = (f for f in result.findings if f.code == "training_shortcut_failed")
    assert found.fields == {"shortcuts": "graph", "error": "RuntimeError: capture failed"}
