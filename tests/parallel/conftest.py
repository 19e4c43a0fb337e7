import pytest


@pytest.fixture
def chunks(monkeypatch):
    monkeypatch.setattr("ldpaudit.inference.chunks.CHUNK_ROWS", 200)
