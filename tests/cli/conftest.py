import joblib
import pytest
from sklearn.naive_bayes import GaussianNB
from typer.testing import CliRunner

from ldpaudit.cli import app
from tests.models.people import people

CONFIG = """\
[model]
path = "model.joblib"

[data]
test = "test.csv"
label = "y"
groups = ["sex"]

[private.age]
range = [18, 80]
levels = 20

[inference]
mechanisms = ["rr"]
epsilons = [8]
regions = false
"""


class Project:
    """A folder with a model, its data and a config that passes."""

    def __init__(self, folder):
        self.folder, self.config, self.out = folder, folder / "audit.toml", folder / "reports"
        self.test = people(600)
        self.model = GaussianNB().fit(self.test[["age", "zone"]], self.test.y)
        joblib.dump(self.model, folder / "model.joblib")
        self.test.to_csv(folder / "test.csv", index=False)
        self.config.write_text(CONFIG)

    def edit(self, old, new):
        text = self.config.read_text()
        assert old in text
        self.config.write_text(text.replace(old, new, 1) if old else text + new)

    def call(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def run(self, formats="json"):
        return self.call("run", self.config, "--trust-model", "--format", formats)

    def files(self):
        paths = (path for path in self.out.rglob("*") if path.is_file())
        return {path.relative_to(self.out).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
