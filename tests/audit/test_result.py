import json

import pytest

import ldpaudit
from tests.models.people import AGE, people

pytestmark = pytest.mark.quick


def audit(**gate):
    auditor = ldpaudit.Auditor(
        lambda frame: frame.age > 49, people(600), label="y", private=AGE, groups=["sex"]
    )
    inference = ldpaudit.Inference(mechanisms=["rr"], epsilons=[1, 8], regions=False)
    return auditor.run(inference, gate=ldpaudit.Gate(epsilon=8, **gate))


@pytest.fixture(scope="module")
def failed():
    return audit(min_utility=1, max_recall_loss=False)


def test_saved_result_is_strict_json_and_loads_the_same(failed, tmp_path):
    [path] = failed.save(tmp_path, "json")
    assert json.loads(path.read_text("utf-8"), parse_constant=pytest.fail) == failed.to_dict()
    assert ldpaudit.load(path) == ldpaudit.load(tmp_path) == failed


def test_frame_has_a_row_per_candidate(failed):
    frame, judged = failed.to_frame(), failed.inference[1]
    assert list(frame.epsilon) == [1, 8]
    assert list(frame.verdict.fillna("-")) == ["-", "fail"]
    assert frame.utility[1] == judged.utility.average.value
    assert frame["disparity[sex]_upper"][1] == judged.groupings["sex"].disparity.upper


def test_raise_for_verdict(failed):
    with pytest.raises(ldpaudit.VerdictError, match=r"(?si)FAIL.*utility"):
        failed.raise_for_verdict()
    with pytest.raises(ldpaudit.AuditError, match="INCONCLUSIVE"):
        audit(max_disparity=0.001).raise_for_verdict()
    assert audit(max_disparity=0.001, allow_inconclusive=True).raise_for_verdict() is None


def drop_failures(stored):
    stored["checks"] = [check for check in stored["checks"] if check["verdict"] == "pass"]
    stored["verdict"] = "pass"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.clear(), "not a result"),
        (lambda s: s.update(format_version=2), "Upgrade ldpaudit"),
        (lambda s: s.pop("setup"), "damaged at setup"),
        (lambda s: s["inference"][0]["accuracy_loss"].update(value=float("nan")), "damaged at"),
        (lambda s: s["gate"].update(max_disparity="low"), "damaged at gate.max_disparity"),
        (lambda s: s["gate"].update(min_utility=0.1), "do not follow"),
        (lambda s: s.update(verdict="pass"), "do not follow"),
        (lambda s: s.update(inference=[]), "do not follow"),
        (drop_failures, "do not follow"),
    ],
)
def test_damaged_result_is_refused(failed, tmp_path, damage, message):
    damage(stored := failed.to_dict())
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(ldpaudit.InputError, match=message):
        ldpaudit.load(tmp_path)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1', b"\xff\xfe\x00", b"[1]"])
def test_other_file_is_refused(tmp_path, content):
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(ldpaudit.InputError, match=r"result\.json.*as ldpaudit wrote it"):
        ldpaudit.load(tmp_path)


def set_aside(stored):
    stored["unsettled"] = [check for check in stored["checks"] if check["verdict"] != "pass"]
    drop_failures(stored)


def borrow_a_figure(stored):
    (failing,) = (check for check in stored["checks"] if check["verdict"] == "fail")
    failing |= {"verdict": "pass", "estimate": dict.fromkeys(["value", "lower", "upper"], 1)}
    failing["estimate"]["basis"], stored["verdict"] = "exact", "pass"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (set_aside, "is set aside, and counts"),
        (borrow_a_figure, "another figure or limit"),
        (lambda s: s["gate"].update(epsilon=None), "ε = 1 lacks a check"),
        (lambda s: s["gate"].update(min_worst_utility=0.5), "lacks a check of min_worst_utility"),
    ],
)
def test_a_result_that_contradicts_itself_is_refused(failed, tmp_path, damage, message):
    damage(stored := failed.to_dict())
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(ldpaudit.InputError, match=message):
        ldpaudit.load(tmp_path)
