"""`person`: audits of tables in which people have several rows."""

import tomllib

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Gate, Inference, InputError, Numeric, Training
from ldpaudit.attach import attaching as intake
from ldpaudit.attach.people import repeats_people
from ldpaudit.attach.proxies import exposures
from ldpaudit.cli.init import write_config
from ldpaudit.inference import stage as summary
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.models.files import ModelFile
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.search.recommend import Trials
from ldpaudit.search.split import design_rows
from tests.models.people import NO_DESIGN

INFERENCE = Inference(mechanisms="piecewise", epsilons=4, regions=False)
GATE = Gate(max_total_epsilon=False, max_recall_loss=False)


def people(count, seed=0, first=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(0, 100, count), "height": rng.normal(size=count)})
    return table.assign(
        sex=rng.choice(["F", "M"], count),
        label=((table.age > 50) ^ (rng.random(count) < 0.1)).astype(int),
        person_id=[f"secret-{number}" for number in range(first, first + count)],
    )


def repeated(table, rows):
    return table.loc[table.index.repeat(rows)].reset_index(drop=True)


ONCE, OTHERS = people(100), people(200, seed=1, first=100)
TWENTY = repeated(ONCE, 20)
MODEL = DecisionTreeClassifier(max_depth=1).fit(OTHERS[["age", "height"]], OTHERS.label)


def auditor(test=TWENTY, model=MODEL, **keys):
    keys = {"label": "label", "private": {"age": Numeric(0, 100)}, "groups": "sex"} | keys
    return Auditor(model, test, **keys)


def run(test=TWENTY, gate=GATE, **keys):
    training = Training(settings="features", epsilons=4, runs=2) if "train" in keys else None
    return auditor(test, **keys).run(INFERENCE, training, gate, design=NO_DESIGN, jobs=1)


def serious(result):
    return {finding.code: finding for finding in result.findings if finding.severity == "serious"}


def attached(test, **keys):
    return {f.code: f.fields for f in auditor(test, **keys)._evaluator.subject.findings}


def limits(candidate):
    grouping = candidate.groupings["sex"]
    estimates = candidate.accuracy.private, candidate.accuracy_loss, grouping.disparity
    sizes = [group.rows for group in grouping.groups]
    return [*sizes, *(end for estimate in estimates for end in (estimate.lower, estimate.upper))]


def test_twenty_equal_rows_tell_no_more_than_one_and_spend_twenty_times_as_much(tmp_path):
    result = run(person="person_id", gate=Gate())
    assert limits(result.inference[0]) == pytest.approx(limits(run(ONCE).inference[0]))
    setup = result.setup
    assert (setup.person, setup.test_people, setup.test_rows) == ("person_id", 100, 2000)
    assert result.collections == setup.collections == 20
    (spend,) = (check for check in result.checks if check.name == "max_total_epsilon")
    assert (spend.estimate.value, spend.verdict) == (80, "fail")
    result.save(tmp_path, ["html", "markdown", "junit"])
    assert "2,000 test rows about 100 people" in (tmp_path / "report.html").read_text("utf-8")
    assert not any(b"secret-" in file.read_bytes() for file in tmp_path.rglob("*.*"))


def test_the_training_stage_takes_a_person_as_one_draw():
    once, twenty = (run(t, train=OTHERS, person="person_id") for t in (ONCE, TWENTY))
    assert limits(twenty.training[0]) == pytest.approx(limits(once.training[0]))
    assert "people_in_training" not in serious(twenty)


def test_too_few_collections_fail_the_audit():
    result = run(person="person_id", collections=19)
    assert (result.verdict, serious(result)["collections_understated"].blocks) == ("fail", "fail")
    assert run(person="person_id", collections=20).verdict == "pass"
    assert run(person="person_id", collections=30).setup.collections == 30


def test_rows_that_the_audit_leaves_out_were_collected_too():
    table = TWENTY.assign(weight=(TWENTY.index % 20 < 2).astype(int))
    assert run(table, person="person_id", weights="weight").collections == 20


def test_a_repeated_identifier_blocks_a_pass_until_the_rows_are_declared_independent():
    table = TWENTY.assign(height=0.0)  # A height of one's own would give the age away.
    result, independent = run(table), run(table, person=False)
    fields = {"column": "person_id", "table": "test", "people": 100, "rows": 2000, "most_rows": 20}
    assert (result.verdict, serious(result)["repeated_people"].fields) == ("inconclusive", fields)
    assert (independent.verdict, independent.setup.person) == ("pass", False)
    assert "repeated_people" not in attached(ONCE)


@pytest.mark.parametrize("form", ["csv", "parquet", "index", "function", "arrays", "training"])
def test_a_repeated_identifier_is_found_in_every_form_of_table(form, tmp_path):
    test, keys = TWENTY, {}
    if form in ("csv", "parquet"):
        getattr(TWENTY, f"to_{form}")(test := tmp_path / f"test.{form}", index=False)
    elif form == "index":
        test = TWENTY.set_index("person_id")
    elif form == "function":
        keys = {"model": lambda rows: (rows["age"] > 50).astype(int)}
    elif form == "arrays":
        test = {name: np.array(TWENTY[name].tolist()) for name in TWENTY}
    else:
        test, keys = ONCE, {"train": repeated(OTHERS[:100], 20)}
    assert attached(test, **keys)["repeated_people"]["people"] == 100


def test_blank_identifiers_and_inputs_of_the_model_are_not_repeated_people():
    blanks = ONCE.assign(person_id=[None, None, "", "", "NA", "NA", *ONCE.person_id[6:]])
    assert "repeated_people" not in attached(blanks)
    table = TWENTY.assign(person_id=TWENTY.index // 20)
    model = DecisionTreeClassifier(max_depth=1).fit(table[["age", "person_id"]], table.label)
    assert "repeated_people" not in attached(table, model=model)


def test_which_names_are_those_of_identifiers():
    def flagged(names, values):
        return [name for name in names if repeats_people(name, np.full(values, 3))]

    names = "patient_nbr,userId,customer,Subject ID,ID,PATIENTID,mrn,id_client,household_id"
    assert flagged(names.split(","), 100) == names.split(",")
    others = "zip_code,admission_type_id,row_id,index,customer_age,number_inpatient,paid,valid"
    assert not flagged(others.split(","), 100)
    assert flagged(["member", "subject", "tariff_id", "subject_id"], 5) == ["subject_id"]


def test_people_who_span_the_files_of_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "SAMPLE_ROWS", 50)
    for month in range(3):
        ONCE.to_parquet(tmp_path / f"{month}.parquet")
    assert serious(run(tmp_path))["repeated_people"].fields["rows"] == 300
    result = run(tmp_path, person="person_id")
    assert limits(result.inference[0]) == pytest.approx(limits(run(ONCE).inference[0]))
    assert result.collections == 3


@pytest.mark.parametrize("keys", [{}, {"already_randomised": {"sex": 3.0}}], ids=str)
def test_chunks_keep_people_whole(keys, monkeypatch):
    table = people(900).assign(person_id=np.random.default_rng(0).integers(150, size=900))
    whole = run(table, person="person_id", **keys)
    monkeypatch.setattr(summary, "CHUNK_ROWS", 200)
    chunked = run(table, person="person_id", **keys)
    assert limits(chunked.inference[0]) == pytest.approx(limits(whole.inference[0]))


@pytest.mark.parametrize("train", [None, repeated(ONCE, 2)], ids=["no train", "the same people"])
def test_searches_keep_a_person_on_one_side(train):
    audit = auditor(person="person_id", train=train)
    evaluator, result = audit._evaluator, run(person="person_id")
    stage = InferenceStage(evaluator, audit._settings, INFERENCE)
    trials = Trials(stage, Gate(min_utility=0.8), result.setup, result.inference[0])
    designing, judging, _ = design_rows(evaluator.subject, audit._settings)
    for sides in (
        (trials.choosing.rows, trials.held_out.rows),
        (designing.index, judging.index),
    ):
        one, other = (set(TWENTY.person_id[side]) for side in sides)
        assert (len(one | other), one & other) == (100, set())


def test_a_recommendation_and_a_design_count_every_collection():
    gate = Gate(min_utility=0.7, max_total_epsilon=30, max_recall_loss=False)
    result = auditor(repeated(people(200), 3), person="person_id").run(INFERENCE, gate=gate, jobs=1)
    assert result.design.held_out_rows % 3 == 0
    assert result.design.held_out_rows == pytest.approx(300, abs=60)
    for option in (result.recommendation, result.design):
        (spend,) = (check for check in option.checks if check.name == "max_total_epsilon")
        assert spend.estimate.value == pytest.approx(3 * option.epsilon_total)


def test_the_rows_of_one_person_do_not_make_a_proxy():
    def score(table, person):
        return exposures(auditor(table, person=person)._evaluator.subject, 0)[0].score

    assert score(TWENTY, False) > 0.9
    assert score(TWENTY, "person_id") < 0.2
    assert score(TWENTY.assign(height=TWENTY.age), "person_id") > 0.9


def test_people_in_both_tables_are_found_however_their_numbers_are_stored(tmp_path):
    test, train = ONCE.assign(person_id=range(100)), OTHERS.assign(person_id=np.arange(93.0, 293))
    test.to_csv(tmp_path / "test.csv", index=False)
    found = attached(tmp_path / "test.csv", train=train, person="person_id")
    assert found["people_in_training"]["people"] == 7
    one_table = pd.concat([test.assign(part="test"), train.assign(part="train")])
    found = attached(one_table, split="part", person="person_id")
    assert found["people_in_training"]["people"] == 7
    found = attached(test, train=train.drop(columns="person_id"), person="person_id")
    assert found["people_in_training"]["people"] is None


@pytest.mark.parametrize(
    ("test", "keys", "words"),
    [
        (TWENTY.assign(person_id=TWENTY.person_id.shift(2)), {}, "empty in 2 of the rows"),
        (TWENTY.replace("secret-5", " "), {}, "empty in 20 of the rows"),
        (TWENTY, {"person": "persn_id"}, "no column 'persn_id'"),
        (TWENTY, {"person": True}, "not a column's name"),
        (TWENTY, {"groups": "person_id"}, "could name people"),
    ],
)
def test_a_bad_person_is_a_clear_error(test, keys, words):
    with pytest.raises(InputError, match=words) as raised:
        auditor(test, **{"person": "person_id"} | keys)
    assert "secret-" not in str(raised.value)


def test_init_proposes_the_key(tmp_path):
    model, test, config = (tmp_path / name for name in ("model.joblib", "test.csv", "audit.toml"))
    joblib.dump(MODEL, model)
    repeated(ONCE, 2).to_csv(test, index=False)
    write_config(ModelFile(model, True), {"test": test}, "label", None, ReadOptions(), config)
    assert tomllib.loads(config.read_text("utf-8"))["data"]["person"] == "person_id"


def test_one_persons_many_rows_do_not_set_the_published_fill():
    table = pd.DataFrame({"who": np.arange(600) // 12, "y": np.arange(600) % 2})
    table["income"] = np.where(table["who"] == 0, 73.0, np.nan)
    auditor = Auditor(
        lambda rows: (rows["income"] > 60).astype(int),
        table,
        label="y",
        features=["income"],
        person="who",
        private={"income": Numeric(0, 100)},
    )
    result = auditor.run(Inference(mechanisms="rr", epsilons=1, regions=False))
    assert result.inference[0].rules[0]["fill"] == 50
