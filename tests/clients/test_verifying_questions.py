"""`inputs.csv` and `verify` for a plan that asks."""

import math
import random
import re
import secrets
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

from ldpaudit import InputError
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.export import export, made_up_records
from ldpaudit.clients.verification import check_client
from tests.clients.running import asking, in_node
from tests.clients.test_export import call, inputs_in

SAMPLE_CLIENT = Path(__file__).parents[2] / "examples" / "ci" / "sample_client.py"
PLAN = asking(cells=12, classes=3, weights=(4, 1))


class Trial:
    """The rows of inputs.csv so many times, with their cells and their true answers."""

    def __init__(self, plan, repeats):
        inputs = pd.DataFrame(made_up_records(plan))
        cells = plan.cells(inputs)[:, 0]
        asked = zip(inputs.question, cells, strict=True)
        truth = [sorted(set(q)).index(q[cell]) if len(q) > 1 else 0 for q, cell in asked]
        inputs = inputs.assign(cell=cells, truth=truth, answers=inputs.question.map(set).map(len))
        self.plan, self.rows = plan, pd.concat([inputs] * repeats, ignore_index=True)
        self.samples = read_samples(plan, self.rows.assign(response_0=0))

    def honest(self, seed=0):
        rng, answers = np.random.default_rng(seed), self.rows.answers.to_numpy()
        true, other = self.plan.questions.weights
        is_kept = rng.random(len(answers)) < (true - other) / (true + other * (answers - 1))
        return np.where(is_kept, self.rows.truth, rng.integers(answers))

    def check(self, responses, **options):
        samples = replace(self.samples, responses=np.asarray(responses, float)[:, None])
        return check_client(self.plan, samples, **options)


@pytest.fixture(scope="module")
def trial():
    return Trial(PLAN, 200)


@pytest.mark.parametrize(
    ("cells", "classes", "counts"),
    [(1, 2, {1}), (2, 5, {1, 2}), (12, 3, {1, 2, 3}), (40, 30, {*range(1, 11), 30})],
)
def test_the_inputs_try_every_cell_with_each_number_of_answers(cells, classes, counts):
    plan = asking(cells, classes)
    rows = Trial(plan, 1).rows
    assert set(rows.answers) == counts
    assert (rows.groupby("answers").cell.nunique() == cells).all()
    assert plan.questions.letters[-1] in "".join(rows.question)
    by_record = rows.assign(
        alone=[q.count(q[c % len(q)]) == 1 for q, c in rows[["question", "cell"]].values]
    )
    assert by_record[rows.question.str.len() == cells].groupby("x").alone.any().all()


@pytest.mark.parametrize(
    "where",
    [
        "cell >= 0",
        "cell == 7",
        "answers == 3",
        "truth == 2",
        "question == 'bcabcabcabca'",
        "question == 'bcabcabcabca' and cell == 5",
        "question == 'aaabaaaaaaaa'",
        "x == ''",
    ],
)
def test_a_client_that_skips_the_noise_anywhere_fails(trial, where):
    skipped = trial.rows.eval(where)
    assert trial.check(np.where(skipped, trial.rows.truth, trial.honest())).verdict == "fail"


def test_other_faults_fail(trial):
    rows, honest = trial.rows, trial.honest()
    assert trial.check(honest).verdict == "pass"
    sometimes = np.where(np.random.default_rng(1).random(len(rows)) < 0.1, rows.truth, honest)
    moved = rows.assign(x=rows.x.replace("3.5", "4"))
    for responses, words in [
        (sometimes, "over all cells"),
        (np.where(rows.answers == 1, rows.cell % 2, honest), "1 possible answer"),
        (np.where(rows.answers == 2, 2 * honest, honest), "from 0 to 1"),
        (PLAN.respond(moved, seed=0, questions=rows.question)[:, 0], "x = '3.5'"),
    ]:
        found = trial.check(responses)
        assert (found.verdict, words in " ".join(found.reasons)) == ("fail", True)


def test_few_draws_or_few_questions_are_no_pass_at_any_tolerance(trial):
    few = Trial(PLAN, 8)
    skipped = few.rows.eval("question == 'bcabcabcabca' and cell == 5")
    found = few.check(np.where(skipped, few.rows.truth, few.honest()), tolerance=50)
    assert (found.verdict, "only true answers" in found.reasons[1]) == ("inconclusive", True)
    for left_out in ("answers == 3", "answers == 1", "answers > 1", "cell == 2"):
        rows = trial.rows.assign(response_0=trial.honest()).query(f"not ({left_out})")
        assert check_client(PLAN, read_samples(PLAN, rows), 50).verdict == "inconclusive"


def test_the_limit_is_that_of_the_number_of_answers_that_spends_most(trial):
    rows, limits = trial.rows.assign(sent=trial.honest()), []
    for _, case in rows[rows.answers > 1].groupby("answers"):
        hits = pd.crosstab(case.truth, case.sent).to_numpy()
        misses = hits.sum(axis=1, keepdims=True) - hits
        most, least = beta.ppf(0.975, hits + 1, misses), beta.ppf(0.025, hits, misses + 1)
        limits.append(math.log((most.max(axis=0) / least.min(axis=0)).max()))
    assert trial.check(rows.sent).epsilon_upper == pytest.approx(max(limits))
    # One draw under a question with other answers than those of inputs.csv bounds nothing.
    plan = asking(cells=12, classes=12, weights=(2, 1))
    wide = Trial(plan, 60)
    assert wide.check(wide.honest(), tolerance=50).verdict == "pass"
    lone = pd.DataFrame({"x": ["0"], "question": "abcdefghijkk", "response_0": 0})
    samples = read_samples(plan, pd.concat([wide.rows.assign(response_0=wide.honest()), lone]))
    assert check_client(plan, samples, 50).verdict == "inconclusive"


def test_honest_clients_seldom_fail_and_pass_with_the_draws_that_are_named():
    few = Trial(PLAN, 5)
    advice = few.check(few.honest()).reasons[-1]
    enough = Trial(PLAN, int(re.search(r"(\d+) for each row", advice)[1]))
    verdicts = [enough.check(enough.honest(seed)).verdict for seed in range(20)]
    assert (verdicts.count("fail") <= 1, verdicts.count("pass") >= 17) == (True, True)


def test_samples_need_the_questions_that_the_client_got(trial):
    rows = trial.rows[:9].assign(response_0=0)
    with pytest.raises(InputError, match="no column 'question'"):
        read_samples(PLAN, rows.drop(columns="question"))
    for wrong in ("ab", "z" * 12, None, 7):
        with pytest.raises(InputError, match="index 4 has a question"):
            read_samples(PLAN, rows.assign(question=[*rows.question[:4], *[wrong] * 5]))


def test_the_ci_script_samples_the_python_client_for_verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Seeded, since an honest client fails one verification in twenty.
    monkeypatch.setattr(secrets, "randbelow", random.Random(0).randrange)
    stored = asking(cells=4, classes=28, weights=(2, 1)).save(tmp_path)
    for folder in ("exported", "client"):
        assert "column question" in call("export", stored, "--out", folder).output
    client = Path("client/plan.py")
    noiseless = client.read_text().replace("else other for", "else other * (question < 'z') for")
    for code, exit_code in [(client.read_text(), 0), (noiseless, 1)]:
        client.write_text(code)
        exec(SAMPLE_CLIENT.read_text().replace("600_000", "10_000"), {})
        del sys.modules["client"], sys.modules["client.plan"]
        assert call("verify", stored, "samples.csv", "--tolerance", "0.5").exit_code == exit_code


def test_the_javascript_client_passes_verify(tmp_path):
    plan = asking(cells=4, classes=3, weights=(2, 1), name="question")
    export(plan, tmp_path)
    script = """
    const { respond } = await import(given[0]);
    let state = 1;  // Seeded, with the generator known as Mulberry32.
    globalThis.crypto.getRandomValues = (word) => {
      let t = (state = (state + 0x6d2b79f5) | 0);
      t = Math.imul(t ^ (t >>> 15), t | 1);
      t ^= t + Math.imul(t ^ (t >>> 7), t | 61);
      word[0] = t ^ (t >>> 14);
    };
    return given[1].map((row) => respond(row, new Map(), null, row.question_)[0]);
    """
    records = inputs_in(tmp_path) * 500
    sent = in_node(script, [(tmp_path / "plan.mjs").as_uri(), records])
    pd.DataFrame(records).assign(response_0=sent).to_csv(tmp_path / "samples.csv", index=False)
    done = call("verify", plan.save(tmp_path), tmp_path / "samples.csv")
    assert done.exit_code == 0, done.output
