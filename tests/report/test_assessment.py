"""The answers for an impact assessment, repeated collection, and the table of hazards."""

import re
import tomllib

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Gate, Inference, InputError
from ldpaudit.report import privacy
from ldpaudit.report.privacy import PrivacySection
from ldpaudit.report.wording import judged_among
from ldpaudit.schema.findings import Finding
from tests.metrics import planted
from tests.released.pins import command
from tests.report.audits import around, audit, check, inference, training
from tests.report.test_html import Page

PEOPLE = pd.DataFrame({"age": np.arange(20, 80), "y": (np.arange(60) > 30) * 1})
LARGE_EPSILON, DELTA, LOSS, BIAS = "epsilon", "delta", "loss", "bias"


def run(epsilon=2, **answers):
    private = {"age": ldpaudit.Numeric(0, 100)}
    auditor = Auditor(lambda f: (f.age > 50) * 1, PEOPLE, label="y", private=private, **answers)
    return auditor.run(Inference(mechanisms="laplace", epsilons=epsilon), jobs=1)


def checked(result):
    judged = judged_among(result.candidates, result)
    hazards = {
        LARGE_EPSILON: privacy.epsilon_hazard(result),
        DELTA: privacy.delta_hazard(result, judged),
        LOSS: privacy.loss_hazard(result, judged),
        BIAS: privacy.bias_hazard(result, judged),
    }
    return {name: note for name, (is_checked, note) in hazards.items() if is_checked}


def test_the_answers_are_stored_and_shown_as_text(tmp_path):
    answers = {"lawful_basis": "<b>Consent</b>", "retention": "{{ 90 }} days", "collections": 3}
    run(**answers, epsilon_rationale="The least that passes").save(tmp_path, ["json"])
    text = Page(ldpaudit.load(tmp_path / "result.json")).text
    assert "Lawful basis <b>Consent</b> Retention {{ 90 }} days" in text
    assert "Why this ε The least that passes Collections 3" in text
    assert "ε = 6 and δ = 0 after 3 collections" in text
    assert "initial public draft (December 2023)" in text


def test_no_number_of_collections_is_assumed():
    text = Page(audit()).text
    for head in ("Lawful basis", "Retention", "Why this ε", "Collections"):
        assert f"{head} not given" in text
    assert "ε = 6 and δ = 0 for each collection" in text
    assert "ε after 10 collections" in text
    assert "2.2 Left to the team No limit on ε was checked." in text
    assert "2.3 Checked here" in text


@pytest.mark.parametrize("collections", [0, -1, 2.5, True, "monthly"])
def test_collections_is_a_whole_number(collections):
    with pytest.raises(InputError, match=r"collections: .* Give a whole number, 1 or more"):
        run(collections=collections)


def test_the_total_is_that_of_the_least_private_judged_candidate():
    judged = [inference("gaussian", 1), training("both", 1)]
    checks = [check(candidate, around(0.1)) for candidate in judged]
    result = audit([*judged, inference("laplace", 8)], checks, collections=12)
    total = privacy.total_spent(judged_among(result.candidates, result), result.collections)
    assert total.startswith("ε = 48 and δ = 0 after 12 collections")
    assert "δ reaches 0.00024" in total
    section = PrivacySection(result)
    assert section.collections == 12
    assert [claim.repeated for *_, claim in section.rows] == [(48, 0), (36, pytest.approx(24e-5))]


def test_the_limit_on_epsilon_counts_every_collection():
    limited = run(collections=6).judged(Gate(max_total_epsilon=2))
    assert checked(limited)[LARGE_EPSILON] == "At most 2 in 6 collections: fail."


def test_the_default_limit_on_epsilon_passes_though_it_is_advisory():
    assert checked(run())[LARGE_EPSILON].startswith("At most 10 in 1 collection: pass.")


def test_only_what_was_judged_is_marked_as_checked():
    result = planted.audit(planted.group("A", 500, exposed=1), planted.group("B", 500))
    assert checked(result).keys() == {LARGE_EPSILON, DELTA, BIAS}
    no_groups = {"max_disparity": False, "min_accuracy_ratio": False}
    strict = checked(
        result.judged(planted.planted_gate(**no_groups, max_total_epsilon=0.01, min_accuracy=0.1))
    )
    assert strict.keys() == {DELTA, LARGE_EPSILON, LOSS}
    assert strict[LARGE_EPSILON].endswith(": fail.")
    assert strict[LOSS].endswith(": pass.")
    assert checked(result.judged(Gate(max_disparity=0.001)))[BIAS] == "For the groups of g: fail."
    assert checked(run().judged(Gate(max_total_epsilon=False))).keys() == {DELTA}


def test_a_limit_must_cover_every_judged_candidate():
    first, second = inference(), training()
    checks = [
        check(first, around(0.1), name="min_utility", grouping=None),
        check(first, around(0.1)),
        check(second, None),
        check(second, around(0.1), grouping="sex & race", advisory=True),
    ]
    assert checked(audit([first, second], checks)).keys() == {DELTA}
    assert checked(audit(checks=[])) == {}


def test_a_delta_is_left_to_the_team_unless_it_is_surely_zero():
    assert DELTA not in checked(audit([inference("gaussian")]))
    custom = Finding(code="own_mechanism", severity="warning", message="Unproved.")
    assert DELTA not in checked(audit(findings=[custom]))


def test_the_lines_of_init_work_once_uncommented(tmp_path):
    PEOPLE.to_csv(tmp_path / "test.csv", index=False)
    joblib.dump(DecisionTreeClassifier().fit(PEOPLE[["age"]], PEOPLE["y"]), tmp_path / "m.joblib")
    paths = tmp_path / "m.joblib", tmp_path / "test.csv", "--out", tmp_path
    assert command("init", *paths, "--label", "y", "--trust-model").exit_code == 0
    written = (tmp_path / "audit.toml").read_text("utf-8")
    keys = {"lawful_basis", "retention", "collections", "epsilon_rationale"}
    uncommented = re.sub(rf"^# (?={'|'.join(keys)})", "", written, flags=re.MULTILINE)
    assert tomllib.loads(uncommented).keys() - tomllib.loads(written).keys() == keys
