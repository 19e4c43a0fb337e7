"""A plan holds nobody's record, and is never judged on the rows that designed it."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit import Categorical, Design, Gate, Inference, InputError, Numeric, Training
from ldpaudit.plans.plan import RowSplit
from ldpaudit.search.cells import ResponseMaker, common_numbers
from ldpaudit.search.fixed_sequence import FixedSequenceTest
from ldpaudit.search.split import design_side
from tests.search.test_design import QUICK, TARGETS_ONLY, audited, auditor, people

TABLE = people(500).assign(number=range(500))


def codes(result):
    return {finding.code for finding in result.findings}


@pytest.fixture(scope="module")
def design():
    return auditor(TABLE, groups="g").run(QUICK, design=Design(epsilon=2)).design


@pytest.fixture(scope="module")
def plan(design):
    return ldpaudit.Plan.model_validate(design.plan)


def held_out(plan, table, **options):
    subject = auditor(table, **options)._evaluator.subject
    return ~design_side(plan.provenance.split, subject)


@pytest.mark.parametrize("domain", [Categorical(range(12)), Numeric(0, 11, integer=True)])
def test_no_response_is_a_design_row_or_one_value_away(domain):
    values = np.random.default_rng(0).integers(12, size=(600, 9))
    table = pd.DataFrame(values, columns=(names := list("abcdefghi")))

    def model(rows):
        return rows[names].sum(axis=1).to_numpy() // 25 % 3

    audit = auditor(table.assign(y=model), model, private=dict.fromkeys(names, domain))
    (part,) = audit.design(epsilon=4).parts
    responses = pd.DataFrame(list(part.responses))[names].to_numpy()
    assert len(responses) > 1
    assert (responses[:, None] != values).sum(axis=2).min() > 1


def test_a_made_up_response_that_happens_to_be_near_somebody_is_not_used():
    """In this smaller domain, about a third of all combinations are one value from a row."""
    rng, names = np.random.default_rng(0), list("abcde")
    values = rng.integers(8, size=(400, 5))
    table = pd.DataFrame(values, columns=names).assign(y=lambda rows: rows["a"] % 2)
    private = dict.fromkeys(names, Categorical(range(8)))
    subject = auditor(table, lambda rows: rows["a"] % 2, private=private)._evaluator.subject
    responses = ResponseMaker(subject, [], rng)
    for made in (first := responses.first(), responses.near(first)):
        table = np.column_stack(list(made.values()))
        assert len(table) >= 60
        assert (table[:, None] != values).sum(axis=2).min() > 1


def test_no_cut_or_response_is_the_value_of_one_person_in_a_long_tail():
    rng, domain = np.random.default_rng(0), Numeric(0, 10**6, integer=True)
    tail = np.arange(1, 41) * 20_000 + 1_370
    table = pd.DataFrame({"pay": np.append(rng.integers(100, 1000, 560), tail)})

    def model(rows):
        return 1 * (rows["pay"] > 300_000)

    train, test = (rows.assign(y=model) for rows in (table, table[::20] + 1000))
    plan = auditor(test, model, private={"pay": domain}, train=train).design(epsilon=8)
    assert len(plan.parts[0].responses) == 2
    numbers = set(map(float, re.findall(r"[\d.]+", json.dumps(plan.to_dict()["parts"]))))
    assert not numbers & {*tail, *(tail + 10)}
    # One person's many rows do not make a value common.
    values = np.append(np.arange(200.0), [780] * 30)
    persons = np.minimum(np.arange(230), 200)
    assert 780 in common_numbers(values, None, domain)
    assert 780 not in common_numbers(values, persons, domain)


def test_provenance_is_the_same_whatever_one_person_holds(plan):
    other = TABLE.assign(y=TABLE["y"].mask(TABLE.index == 0, 1 - TABLE["y"][0]))
    stored = [p.to_dict()["provenance"] for p in (plan, auditor(other).design(epsilon=2))]
    assert stored[0] | {"design_rows": 0} == stored[1] | {"design_rows": 0}
    for each in (plan, auditor(TABLE).plan("rr", 1)):
        assert not re.search(r"[0-9a-f]{32}|design_tables", each.to_json())


def test_a_rare_inferred_category_must_be_declared():
    table = people(200)
    table.loc[0, "c"] = "secret"
    audit = auditor(table, private={"a": Numeric(0, 1), "c": None})
    for call in (lambda: audit.design(epsilon=1), lambda: audit.plan("rr", 1)):
        with pytest.raises(InputError, match=r"'c'.* declare") as raised:
            call()
        assert "secret" not in str(raised.value)
    result = audit.run(QUICK, design=Design(epsilon=1))
    assert (result.design, "declare" in result.advice.design_note) == (None, True)
    assert "secret" not in json.dumps(result.to_dict())

    train = people(200, 1)
    train.loc[:9, "c"] = "secret"
    assert "secret" in auditor(table, train=train, private={"c": None}).plan("rr", 1).to_json()
    declared = auditor(table, private={"c": Categorical(["x", "y", "z", "secret"])})
    assert {"c": "secret"} not in declared.design(epsilon=1).parts[0].responses


def test_a_group_is_one_constant_unless_no_plan_passes_that_way(monkeypatch):
    private = {"a": Numeric(0, 1), "c": Categorical(["x", "y", "z"])}

    def sent(model, gate):
        audit = auditor(people(600).assign(y=model), model, private=private, groups="c")
        return {response["c"] for response in audit.design(gate).parts[0].responses}

    gate = Gate(max_accuracy_loss=0.2, **TARGETS_ONLY)
    assert len(sent(lambda rows: 1 * (rows["a"] + 0.3 * (rows["c"] == "z") > 0.6), gate)) == 1
    confidences, audit = set(), FixedSequenceTest.audit

    def spy(test, proposal):
        confidences.add(test.settings.audit.confidence)
        return audit(test, proposal)

    monkeypatch.setattr(FixedSequenceTest, "audit", spy)
    assert len(sent(lambda rows: 1 * (rows["c"] == "z"), gate)) == 2
    # One sequence has half of the error rate, and the three that may follow share the other half.
    assert sorted(confidences) == pytest.approx([0.95, 1 - 0.05 / 3])


def test_adopting_a_design_gives_its_figures_and_says_which_rows_judged(design, plan, tmp_path):
    inference = Inference(plan=plan, mechanisms="piecewise", epsilons=2, regions=False)
    result = auditor(TABLE, groups="g").run(inference)
    adopted = next(candidate for candidate in result.inference if candidate.plan)
    for field in ("utility", "accuracy", "groupings"):
        assert getattr(adopted, field) == getattr(design, field)
    assert {candidate.accuracy.clean for candidate in result.inference} == {design.accuracy.clean}
    assert result.setup.test_rows == design.held_out_rows
    assert [dropped.rows for dropped in result.setup.dropped_rows] == [design.design_rows]
    (finding,) = (finding for finding in result.findings if finding.code == "held_out_rows")
    assert finding.fields == {"rows": design.held_out_rows, "left_out": design.design_rows}
    result.save(tmp_path, "html")
    assert "may have designed the plan" in (tmp_path / "report.html").read_text("utf-8")


def test_a_row_keeps_its_side_whatever_happens_to_the_table(plan, tmp_path):
    sides = held_out(plan, TABLE)
    changed = pd.concat([TABLE.sample(frac=0.9, random_state=0), people(50, 1).set_axis([-1] * 50)])
    changed = changed.assign(number=range(500), note="new").iloc[:, ::-1]
    old = changed.index >= 0
    changed.to_csv(tmp_path / "rows.csv", index=False)
    changed.astype({"a": "float32", "c": "category", "y": float}).to_parquet(tmp_path / "r.parquet")
    for table in (changed, tmp_path / "rows.csv", tmp_path / "r.parquet", changed.round(10)):
        assert (held_out(plan, table)[old] == sides[changed.index[old]]).all()


def test_duplicates_are_shared_out_and_never_change_sides(plan):
    table = people(2000).round({"a": 0, "b": 0, "open": 0})

    def judged(rows):
        return rows[held_out(plan, rows, groups="g")].value_counts().sort_index()

    whole = judged(table)
    assert whole.sum() == pytest.approx(1000, abs=80)
    assert judged(table.sample(frac=1, random_state=0)).equals(whole)
    inputs = ["a", "b", "c", "open", "y"]
    fewer, whole = (n.groupby(inputs).sum() for n in (judged(table[:1900][::-1]), whole))
    assert (fewer <= whole[fewer.index]).all()


def test_the_hash_never_changes_as_stored_plans_rest_on_it():
    table = people(16).assign(who=list("abcdefghijklmnop"), a=np.arange(16) / 15)
    subject = auditor(table, person="who")._evaluator.subject
    sides = [
        design_side(RowSplit(key=1, design_share=0.5, **by), subject) @ 2 ** np.arange(16)
        for by in ({"columns": ("a", "c")}, {"person": "who"})
    ]
    assert sides == [17956, 20581]


def test_a_person_keeps_their_side_with_new_rows(plan):
    first, later = (people(400, seed).assign(who=np.arange(400) % 100) for seed in (0, 1))
    by_person = auditor(first, person="who").design(epsilon=2)
    judged = set(first["who"][held_out(by_person, first, person="who")])
    later = later[::-1].astype({"who": str})
    assert set(later["who"][held_out(by_person, later, person="who")].astype(int)) == judged
    assert audited(by_person, later, person="who").setup.test_people == len(judged)
    renamed = audited(by_person, later.assign(email=later["who"].astype(str) + "@"), person="email")
    for result in (audited(by_person, later), audited(plan, later, person="who"), renamed):
        assert "plan_split_lost" in codes(result)
        assert result.verdict != "pass"


def test_a_row_number_among_very_many_inputs_does_not_move_a_row():
    noise = pd.DataFrame(np.random.default_rng(0).random((500, 66))).add_prefix("x")
    table = TABLE[["number", "a", "b", "c", "open", "y"]].join(noise)
    split = auditor(table).design(epsilon=2).provenance.split
    assert ("number" in split.columns, "x1" in split.columns) == (False, True)


def test_a_cut_reads_a_float32_as_a_client_reads_its_text():
    values = np.clip(np.random.default_rng(0).normal(6.3, 1, 2000), 3, 12).round(1)
    table = pd.DataFrame({"level": values.astype("float32"), "y": 1 * (values > 6.35)})
    audit = auditor(
        table, lambda rows: 1 * (rows["level"] > 6.35), private={"level": Numeric(3, 12)}
    )
    plan = audit.design(epsilon=6)
    typed = pd.DataFrame({"level": [f"{value:.1f}" for value in values]})
    assert (plan.cells(table) == plan.cells(typed)).all()
    assert (
        1 * (plan.decode(plan.respond(typed, seed=0))["level"] > 6.35) == table["y"]
    ).mean() > 0.99


def test_a_plan_in_training_is_judged_on_held_out_rows_too():
    train = people(200, 1)
    features = ["a", "b", "open"]
    options = {"private": dict.fromkeys("ab", Numeric(0, 1)), "features": features}
    model = LogisticRegression(C=20).fit(train[features], train["y"])
    designed = auditor(TABLE, model, **options).design(epsilon=2)
    audit = auditor(TABLE, model, train=train, **options)
    training = Training(plan=designed, settings="features", runs=2)
    result = audit.run(Inference(enabled=False), training, jobs=1)
    assert result.setup.test_rows == 500 - designed.provenance.design_rows
    assert result.setup.train_rows == 200
    fewer = {"private": options["private"], "features": ["a", "b"]}
    without = audited(designed, TABLE, model=lambda rows: 1 * (rows["a"] > 0.5), **fewer)
    assert "plan_split_lost" in codes(without)


def test_a_folder_is_judged_on_the_same_rows_as_one_file(design, plan, tmp_path):
    for number in range(2):
        TABLE[number::2].to_parquet(tmp_path / f"{number}.parquet", index=False)
    result = audited(plan, tmp_path)
    assert result.setup.test_rows == design.held_out_rows
    assert result.inference[0].accuracy.private.value == pytest.approx(
        design.accuracy.private.value
    )


def test_a_plan_from_training_rows_costs_no_test_rows_unless_they_overlap():
    train, off = people(400, 1), Training(enabled=False)
    plan = auditor(people(100), train=train).design(epsilon=2)
    inference = Inference(plan=plan, regions=False)
    fresh = auditor(people(100), train=train).run(inference, off)
    assert (fresh.setup.test_rows, "plan_saw_test_rows" in codes(fresh)) == (100, False)
    mixed = auditor(pd.concat([people(100), train[:30]]), train=train)
    seen = mixed.run(inference, off, Gate(accept={"test_rows_in_training": "Known."}))
    assert [f.blocks for f in seen.findings if f.code == "plan_saw_test_rows"] == ["inconclusive"]
    assert mixed.run(QUICK, off, design=Design(epsilon=2)).design.designed_on == "test"
    assert "design_rows_unchecked" in codes(audited(plan, people(100)))


def test_a_plan_of_an_earlier_release_is_still_recognised_by_its_table(plan):
    audit = auditor(TABLE)
    provenance = {"design_rows": 250, "design_tables": [audit._hashes["test"]]}
    stored = plan.to_dict() | {"provenance": provenance}
    assert (earlier := ldpaudit.Plan.model_validate(stored)).to_dict() == stored
    assert "plan_saw_test_rows" in codes(audit.run(Inference(plan=earlier, regions=False)))


def coin_flip_trial(seed, rows=600):
    """Whether the plan's accuracy passes, on a shuffled 95% of the rows that it came from."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((rows, 2)), columns=["a", "b"])
    table["y"] = rng.integers(2, size=rows)
    options = {
        "model": lambda rows: 1 * (rows["a"] > 0.5),
        "private": dict.fromkeys("ab", Numeric(0, 1)),
        "seed": seed,
    }
    gate = Gate(min_accuracy="majority", **TARGETS_ONLY)
    plan = auditor(table, **options).design(gate, epsilon=8)
    result = audited(plan, table.sample(frac=0.95, random_state=seed), gate, **options)
    (check,) = (check for check in result.checks if check.name == "min_accuracy")
    return check.verdict == "pass", result.inference[0].accuracy.private.value


@pytest.mark.filterwarnings("ignore:The model breaks")
def test_coin_flip_labels_do_not_pass_on_the_rows_that_the_plan_came_from():
    passed, accuracies = zip(*map(coin_flip_trial, range(4)), strict=True)
    assert not any(passed)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.03)


def trial_on_training_rows(seed):
    """Audits of a plan from coin-flip training rows: on most of those rows, and on fresh ones."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(100, size=(2000, 3)), columns=list("abc"))
    table["y"] = rng.integers(2, size=len(table))
    train, test = table[:1500], table[1500:]
    options = {
        "model": lambda rows: 1 * (rows["a"] + rows["b"] + rows["c"] >= 149),
        "private": dict.fromkeys("abc", Numeric(0, 99, integer=True)),
    }
    gate = Gate(min_accuracy="majority", **TARGETS_ONLY)
    plan = auditor(test, train=train, **options).design(gate, epsilon=5)
    seen = train.sample(frac=0.95, random_state=seed)
    return [audited(plan, rows, gate, **options) for rows in (seen, test)]


@pytest.mark.filterwarnings("ignore:The model breaks")
def test_a_plan_that_fits_the_labels_of_its_training_rows_does_not_pass_on_them():
    seen, fresh = trial_on_training_rows(0)
    assert seen.inference[0].accuracy.private.value > 0.55
    assert (seen.verdict, "plan_beats_the_model" in codes(seen)) == ("inconclusive", True)
    assert "plan_beats_the_model" not in codes(fresh)
