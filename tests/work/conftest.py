import pytest


@pytest.fixture
def chunks(monkeypatch):
    monkeypatch.setattr("ldpaudit.survey.CHUNK_ROWS", 200)
