"""Writes the files of `stored/` that came from release 5ad2230, and changes none that exist.

With a checkout of that release in RELEASE, from the root of this repository:

    PYTHONPATH=RELEASE:. OMP_NUM_THREADS=1 python -P -m tests.released.record_5ad2230
"""

import gzip
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import ldpaudit
from ldpaudit import Auditor, Gate, Inference, Training
from tests.released import audits
from tests.released.pins import STORED, command, outline
from tests.released.record import write_parts


def results():
    """Each passed under that release, and all but the plan's would not pass today."""
    test, train = audits.people(1500, seed=1), audits.people(2000, seed=2)
    model = audits.trees(train[audits.INPUTS], train["income"])

    def auditor(title, test=test, model=model, **keys):
        keys = {"private": {"age": audits.AGE}, "groups": ["sex"], "title": title} | keys
        return Auditor(model, test, **audits.INCOME, **keys)

    def piecewise(epsilon):
        return Inference(mechanisms="piecewise", epsilons=epsilon, regions=False)

    yield auditor("serious_harms").run(piecewise([1, 50]))
    yield auditor("repeated", collections=365).run(piecewise(8), gate=Gate(max_total_epsilon=10))
    both = [table.assign(born=2020 - table["age"]) for table in (test, train)]
    with_year = audits.trees(both[1][[*audits.INPUTS, "born"]], train["income"])
    yield auditor("proxy", both[0], with_year).run(piecewise(4))
    towns = np.repeat(["Zennor", "Bude", "Looe", "Truro"], [3, 12, 60, 1425])
    gaps = test.assign(town=towns, age=test["age"].mask(test.index % 9 == 0))
    gate = Gate(groups=["sex"], max_recall_loss=0.12)
    yield auditor("tiny_group", gaps, groups=["sex", "town", ["sex", "town"]]).run(
        piecewise(5), gate=gate
    )
    private = {"age": audits.AGE, "sex": audits.SEX}
    designer, gate = auditor("plan", train=train, private=private), Gate(min_utility=0.9)
    plan = designer.design(gate)
    if not (file := STORED / "plan.json").exists():
        plan.save(file)
    yield designer.run(Inference(plan=plan), Training(enabled=False), gate)


def record_config():
    audits.write_files(Path())
    files = "model.joblib", "test.csv", "--train", "train.csv", "--out", "init-5ad2230.toml"
    command("init", *files, "--label", "income", "--trust-model")
    command("run", files[-1], "--trust-model", "--out", "out", "--format", "json", "--jobs", 1)
    write_parts("configs/init-5ad2230.json", outline(ldpaudit.load("out")))
    shutil.copy(files[-1], STORED / "configs")


if __name__ == "__main__":
    print(f"Recording with {ldpaudit.__file__}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for result in results():
            if not (file := STORED / f"results/{result.title}.json.gz").exists():
                result.save(result.title, "json")
                written = Path(result.title, "result.json")
                file.write_bytes(gzip.compress(written.read_bytes(), mtime=0))
                print(result.title, result.verdict)
        if not (STORED / "configs/init-5ad2230.toml").exists():
            record_config()
