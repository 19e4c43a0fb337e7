import pytest


@pytest.fixture
def chunks(monkeypatch):
    monkeypatch.setattr("ldpaudit.inference.stage.CHUNK_ROWS", 200)
