import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta
from typer.testing import CliRunner

from ldpaudit import Plan
from ldpaudit.cli import app
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.export import made_up_records
from ldpaudit.clients.verification import check_client
from tests.plans.random_plans import plan_with, random_plan

KEEP = round(1000 * math.exp(2))


def banded(name, bands, cells):
    """Band i is (i, i + 1] and in cell i mod `cells`, which randomized response at ε = 2 sends."""

    def tree(first, end):
        if end - first == 1:
            return {"cell": first % cells}
        cut = (first + end) // 2
        sides = {"yes": tree(first, cut), "no": tree(cut, end)}
        return {"column": name, "at_most": cut, "missing": "yes", **sides}

    return [name], tree(0, bands), (1000 + (KEEP - 1000) * np.eye(cells, dtype=int)).tolist()


def plan_of(*parts):
    columns = {names[0]: {"range": [0, 256]} for names, _, _ in parts}
    return Plan.model_validate(plan_with(columns, *parts))


ONE, TWO = plan_of(banded("a", 8, 4)), plan_of(banded("a", 4, 2), banded("b", 3, 3))


def inputs(plan, draws):
    rows = pd.DataFrame(made_up_records(plan))
    rows = pd.DataFrame({n: c.read(rows[n]) for n, c in plan.columns.items()})
    return rows.iloc[np.arange(draws) % len(rows)].reset_index(drop=True)


def table(rows, responses):
    return rows.assign(**{f"response_{at}": sent for at, sent in enumerate(responses.T)})


def check(plan, rows, responses, **options):
    return check_client(plan, read_samples(plan, table(rows, responses)), **options)


@pytest.mark.parametrize("plan", [ONE, plan_of(banded("a", 256, 20))], ids=["small", "large"])
def test_skipping_the_noise_one_time_in_fifty_fails(plan):
    rows = inputs(plan, 1_000_000)
    responses = plan.respond(rows, seed=0)
    assert check(plan, rows, responses).verdict == "pass"
    skipped = np.random.default_rng(1).random(responses.shape) < 1 / 50
    found = check(plan, rows, np.where(skipped, plan.cells(rows), responses))
    assert found.verdict == "fail"
    assert any("over all cells" in reason for reason in found.reasons)


def test_honest_clients_fail_in_at_most_one_trial_in_twenty():
    verdicts = []
    for plan in [ONE, TWO, *map(random_plan, range(4))]:
        rows = pd.DataFrame(made_up_records(plan) * 40)
        samples = read_samples(plan, rows.assign(**dict.fromkeys(plan.response_names, 0)))
        cells = plan.cells(rows).T
        for rng in map(np.random.default_rng, range(25)):
            drawn = [part.draw(at, rng) for part, at in zip(plan.parts, cells, strict=True)]
            trial = replace(samples, responses=np.column_stack(drawn))
            verdicts.append(check_client(plan, trial, tolerance=50).verdict)
    assert verdicts.count("fail") <= 0.05 * len(verdicts)


def test_one_wrong_cut_fails():
    plan = plan_of(banded("a", 256, 4))
    rows = inputs(plan, 100_000)
    found = check(plan, rows, plan.respond(rows.mask(rows == 77, 77.5), seed=0))
    assert found.verdict == "fail"
    assert "for a = 77.0" in found.reasons[1]


def test_telling_a_cells_leaves_apart_fails():
    rows = pd.DataFrame({"a": np.random.default_rng(0).uniform(0, 8, 40_000)})
    responses, cells = ONE.respond(rows, seed=1), ONE.cells(rows)
    # Of two responses with the same chance, the lower leaves send one and the upper the other.
    swapped = (responses - cells) % 4 % 2 == 1
    told = (cells + np.where(rows[["a"]] <= 4, 1, 3)) % 4
    found = check(ONE, rows, np.where(swapped, told, responses))
    assert found.verdict == "fail"
    assert ["in the leaf of" in reason for reason in found.reasons[1:]] == [True]


@pytest.mark.parametrize("shared", ["ticket", "coin"])
def test_parts_that_share_their_randomness_fail(shared):
    rows, rng = inputs(TWO, 20_000), np.random.default_rng(0)
    ticket, drawn = rng.random(len(rows)), []
    for part, cells in zip(TWO.parts, TWO.cells(rows).T, strict=True):
        k = len(part.responses)
        other = (cells + rng.integers(1, k, len(rows))) % k
        by_coin = np.where(ticket < part.chances[0, 0], cells, other)
        by_ticket = (part.chances.cumsum(axis=1)[cells] < ticket[:, None]).sum(axis=1)
        drawn.append(by_coin if shared == "coin" else by_ticket)
    found = check(TWO, rows, np.column_stack(drawn))
    assert found.verdict == "fail"
    assert "given the other draws" in found.reasons[1]


@pytest.mark.parametrize("sent", [1, -1, 0.5, 1e30])
def test_one_impossible_response_fails_even_where_nothing_is_collected(sent):
    plan = plan_of(banded("a", 1, 1))
    rows, responses = inputs(plan, 9), np.zeros((9, 1))
    assert check(plan, rows, responses, tolerance=0).verdict == "pass"
    responses[4] = sent
    assert check(plan, rows, responses).verdict == "fail"


def test_the_upper_limit_is_clopper_and_pearsons():
    plan = plan_of(banded("a", 2, 2))
    rows = pd.DataFrame({"a": [0] * 1000 + [2] * 500})
    responses = np.repeat([0, 1, 0, 1], [880, 120, 55, 445])[:, None]
    limit = math.log(beta.ppf(0.975, 881, 120) / beta.ppf(0.025, 55, 446))
    assert check(plan, rows, responses).epsilon_upper == pytest.approx(limit)
    assert check(plan, rows, responses, tolerance=limit - 1.999).verdict == "pass"
    assert check(plan, rows, responses, tolerance=limit - 2.001).verdict == "inconclusive"


@pytest.mark.parametrize("plan", [ONE, TWO])
def test_the_draws_that_are_named_suffice(plan):
    rows = inputs(plan, 300)
    found = check(plan, rows, plan.respond(rows, seed=0))
    assert found.verdict == "inconclusive"
    needed = int(found.reasons[-1].split()[1].replace(",", ""))
    for draws, passes in [(needed, range(8, 11)), (needed // 8, range(5))]:
        rows = inputs(plan, draws)
        verdicts = [check(plan, rows, plan.respond(rows, seed)).verdict for seed in range(10)]
        assert verdicts.count("pass") in passes


@pytest.fixture
def verify(tmp_path):
    def verify(frame, *flags, **saving):
        frame.to_csv(tmp_path / "samples.csv", **{"index": False} | saving)
        arguments = ["verify", str(ONE.save(tmp_path)), str(tmp_path / "samples.csv"), *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return verify


@pytest.fixture(scope="module")
def honest():
    rows = inputs(ONE, 20_000)
    return table(rows, ONE.respond(rows, seed=0))


def test_exit_codes(verify, honest):
    assert verify(honest).exit_code == 0
    assert verify(honest.assign(response_0=ONE.cells(honest))).exit_code == 1
    assert verify(honest[:200]).exit_code == 3
    assert "Raise --tolerance" in verify(honest, "--tolerance", "0").stdout
    for wrong, words in [
        (verify(honest, "--tolerance", "nan"), "--tolerance is nan"),
        (verify(honest[:0]), "no rows"),
        (verify(honest[["a"]]), "no column 'response_0'"),
        (verify(honest.assign(response_1=0)), "has 1 part"),
        (verify(honest.assign(response_0=honest.response_0.drop(1))), "line 3 has '' for"),
    ]:
        assert wrong.exit_code == 2
        assert words in wrong.output


def test_samples_as_users_save_them_give_the_same_answer(verify, honest):
    expected = verify(honest).stdout
    assert verify(honest, sep=";", decimal=",", encoding="utf-16", index=True).stdout == expected
    assert verify(honest.astype(float).rename(columns=str.upper), na_rep="NA").stdout == expected
    assert verify(honest, "--columns", "a,response_0", header=False).stdout == expected
    done = verify(pd.concat([honest, honest[:500].assign(a=math.inf, response_0=3)]))
    assert (done.stdout, "500 row(s) with inf" in done.stderr) == (expected, True)
