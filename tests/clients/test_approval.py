"""`export` and `verify` on a result: only the plan that passed its audit."""

import json

import pytest
from sklearn.naive_bayes import GaussianNB

import ldpaudit
from ldpaudit import Gate, Inference
from tests.clients.test_export import call, inputs_in, save_samples
from tests.models.people import people
from tests.released.pins import STORED
from tests.released.test_results import unpack

pytestmark = pytest.mark.quick

NO_DESIGN = ldpaudit.Design(enabled=False)
LOOSE = {"max_disparity": False, "min_accuracy_ratio": False}


@pytest.fixture(scope="module")
def auditor():
    rows = people(1200)
    train, test = rows[:600], rows[600:]
    model = GaussianNB().fit(train[["age", "zone"]], train.y)
    private = {"age": ldpaudit.Numeric(18, 80, levels=20)}
    return ldpaudit.Auditor(model, test, train=train, label="y", groups=["sex"], private=private)


def audit(auditor, plan=None, training=None, **options):
    inference = Inference(plan=plan, mechanisms=["rr"], epsilons=[8], regions=False)
    return auditor.run(inference, training or ldpaudit.Training(enabled=False), **options)


@pytest.fixture(scope="module")
def passed(auditor):
    return audit(auditor, auditor.plan("rr", 7), gate=Gate(mechanism="plan"))


def export(result, folder):
    result.save(folder, "json")
    return call("export", folder / "result.json", "--out", folder / "client")


def honest_samples(plan, folder, repeats):
    records = inputs_in(folder)
    responses = plan.respond(records * repeats, seed=0)
    return save_samples(plan, folder, records * repeats, responses)


def test_the_judged_plan_is_exported_whatever_lies_beside_the_result(auditor, passed, tmp_path):
    judged, other = auditor.plan("rr", 7), auditor.plan("rr", 1)
    other.save(tmp_path)
    done = export(passed, tmp_path)
    assert (done.exit_code, "No audit was checked" in done.output) == (0, False)
    assert judged.hash[:16] in (tmp_path / "client" / "plan.py").read_text()
    samples = honest_samples(other, tmp_path / "client", 20)
    assert call("verify", tmp_path / "result.json", samples).exit_code == 1
    for unchecked in (tmp_path, tmp_path / "plan.json"):
        exported = call("export", unchecked, "--out", tmp_path / "other")
        verified = call("verify", unchecked, samples)
        assert (exported.exit_code, verified.exit_code) == (0, 3)
        assert other.hash[:16] in (tmp_path / "other" / "plan.py").read_text()
        assert all("No audit was checked" in done.output for done in (exported, verified))


def assert_refused(result, folder, words):
    for done in (export(result, folder), call("verify", folder / "result.json", "samples.csv")):
        assert (done.exit_code, words in done.stderr) == (2, True), done.output
    assert not (folder / "client").exists()


def test_a_result_that_did_not_pass_is_refused(passed, tmp_path):
    failed = passed.judged(Gate(mechanism="plan", max_total_epsilon=1))
    assert_refused(failed, tmp_path, "verdict is fail")
    loss = next(c for c in passed.inference if c.plan).accuracy_loss
    limit = (max(loss.lower, 0) + loss.upper) / 2
    allowed = passed.judged(
        Gate(mechanism="plan", max_accuracy_loss=limit, allow_inconclusive=True)
    )
    assert (allowed.verdict, allowed.exit_code) == ("inconclusive", 0)
    assert_refused(allowed, tmp_path, "allow_inconclusive")


def test_a_plan_that_was_not_judged_is_refused(auditor, passed, tmp_path):
    compared = passed.judged(Gate(mechanism="rr"))
    designed = audit(auditor, design=ldpaudit.Design(epsilon=1))
    assert (compared.verdict, designed.verdict) == ("pass", "pass")
    assert_refused(compared, tmp_path, 'mechanism = "plan"')
    assert_refused(designed, tmp_path, "the plan that it designed")
    assert_refused(designed.model_copy(update={"design": None}), tmp_path, "Auditor.plan")


def test_both_stages_must_have_judged_the_same_plan(auditor, tmp_path):
    def both(epsilon):
        plan = auditor.plan("rr", epsilon)
        training = ldpaudit.Training(plan=plan, settings=["features"], runs=5)
        gate = Gate(max_accuracy_loss=0.5, **LOOSE)
        result = audit(auditor, auditor.plan("rr", 7), training, gate=gate, design=NO_DESIGN)
        assert result.verdict == "pass"
        return result

    assert_refused(both(8), tmp_path, "2 different plans")
    assert export(both(7), tmp_path).exit_code == 0


def test_a_plan_that_was_swapped_inside_the_result_is_refused(auditor, passed, tmp_path):
    stored = passed.to_dict()
    next(c for c in stored["inference"] if c["plan"])["plan"] = auditor.plan("rr", 9).to_dict()
    (tmp_path / "result.json").write_text(json.dumps(stored))
    done = call("export", tmp_path / "result.json")
    assert (done.exit_code, "not the one that was audited" in done.stderr) == (2, True)
    assert "result.json" in call("export", tmp_path).stderr


@pytest.mark.parametrize("from_result", [False, True])
def test_a_plan_of_release_5ad2230_opens_whole_exports_and_verifies(tmp_path, from_result):
    plan = ldpaudit.load_plan(STORED / "plan.json")
    assert plan.to_dict() == json.loads((STORED / "plan.json").read_bytes())
    given = unpack("plan", tmp_path) if from_result else STORED / "plan.json"
    assert call("export", given, "--out", tmp_path).exit_code == 0
    assert plan.hash[:16] in (tmp_path / "plan.mjs").read_text()
    done = call("verify", given, honest_samples(plan, tmp_path, 1000))
    assert done.exit_code == 0, done.output
