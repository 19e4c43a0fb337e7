"""The audit, the library and both clients read a record alike, or all refuse it."""

import datetime
import enum
import runpy

import numpy as np
import pandas as pd
import pytest

import ldpaudit
from ldpaudit.clients.export import export
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.mechanisms.rule_set import plan_rules
from tests.clients.running import STATUSES, attempt, in_node, survey
from tests.clients.test_export import for_json
from tests.plans.random_plans import odd_records, random_plan

PLAN = survey()
PRIVATE = PLAN.domains
USUAL = pd.DataFrame(
    {"status": STATUSES, "income": np.arange(7) * 15_000.5, "y": [0] * 4 + [1] * 3}
)

# Each text with its cell, or None where it is refused.
STATUS_CELLS = {"MARIÉ": 0, "Marie\u0301": 0, "Marié\xa0": 0, "\u3000\uff2darié\x85": 0}
STATUS_CELLS |= {"STRASSE": 1, "STRAẞE": 1, "ΟΔΌΣ": 2, "οδόσ": 2, "İZMIR": 3, "Kır": 4}
STATUS_CELLS |= {"ab": 5, "AB": 6, "": 7, "\xa0": 7}
STATUS_CELLS |= dict.fromkeys(["Ab", "izmir", "kir", "Marie", "Marié\x1f", "Marié\ufeff", "?"])
INCOME_CELLS = {"76705.00": 1, " 5e4\xa0": 0, "\uff17\uff10\uff10\uff10\uff10": 1, "": 2, "NaN": 2}
INCOME_CELLS |= dict.fromkeys(["76,705.00", "76 705", "$5", "10²", "٣", "0x10", "1_0"])


def model(rows):
    return (pd.to_numeric(rows["income"]) > 50_000).astype(int)


def auditor_of(table, **options):
    options = {"private": PRIVATE, "features": list(PRIVATE), **options}
    return ldpaudit.Auditor(model, table, label="y", **options)


def audited_cell(record, folder):
    pd.concat([USUAL, pd.DataFrame([record | {"y": 0}])]).to_csv(folder / "rows.csv", index=False)
    try:
        auditor = auditor_of(folder / "rows.csv")
        InferenceStage(auditor._evaluator, auditor._settings, ldpaudit.Inference(plan=PLAN))
    except ldpaudit.InputError as error:
        return str(error)
    subject = auditor._evaluator.subject
    values = {name: column.values for name, column in subject.test.private.items()}
    return [rule.cells(values)[-1] for rule in plan_rules(PLAN, subject.domains).parts]


def three_readings(jobs):
    """For each plan, folder and records: the cells or the error of the library and each client."""
    for plan, folder, _ in jobs:
        export(plan, folder)
    script = """
    const found = [];
    for (const [file, records] of given) {
      const { cells } = await import(file);
      found.push(records.map((record) => attempt(() => cells(record))));
    }
    return found;
    """
    sent = [
        [(folder / "plan.mjs").as_uri(), [{k: for_json(r[k]) for k in r} for r in records]]
        for _, folder, records in jobs
    ]
    for (plan, folder, records), in_javascript in zip(jobs, in_node(script, sent), strict=True):
        cells = runpy.run_path(folder / "plan.py")["cells"]
        for record, javascript in zip(records, in_javascript, strict=True):
            library = attempt(lambda one, plan=plan: plan.cells([one])[0].tolist(), record)
            yield record, [library, attempt(cells, record), javascript]


def cells_or_none(readings):
    return [None if isinstance(reading, str) else reading for reading in readings]


def test_all_four_give_the_same_cell_or_all_refuse(tmp_path):
    rng = np.random.default_rng(0)
    pairs = [(status, "1") for status in STATUS_CELLS] + [("ab", income) for income in INCOME_CELLS]
    pairs += zip(
        rng.choice(list(STATUS_CELLS), 12), rng.choice(list(INCOME_CELLS), 12), strict=True
    )
    records = [{"status": str(status), "income": str(income)} for status, income in pairs]
    for record, readings in three_readings([(PLAN, tmp_path, records)]):
        cells = [STATUS_CELLS[record["status"]], INCOME_CELLS.get(record["income"], 0)]
        readings.append(audited_cell(record, tmp_path))
        assert cells_or_none(readings) == [None if None in cells else cells] * 4, record


def test_a_files_word_for_missing_and_its_declared_marks_never_reach_a_client(tmp_path):
    assert "cannot be read" in attempt(PLAN.cells, [{"status": "ab", "income": "N/A"}])
    assert audited_cell({"status": "ab", "income": "N/A"}, tmp_path) == [5, 2]
    USUAL.to_csv(file := tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    inference = ldpaudit.Inference(plan=PLAN, regions=False)
    with pytest.raises(ldpaudit.InputError, match="declare its `decimal`"):
        auditor_of(file).run(inference)
    declared, plain = auditor_of(file, decimal=",").run(inference), auditor_of(USUAL).run(inference)
    assert declared.inference[0].utility == plain.inference[0].utility


def test_the_library_and_the_clients_agree_on_random_plans(tmp_path):
    plans = [random_plan(seed) for seed in range(20)]
    jobs = [(p, tmp_path / str(n), odd_records(p, 40, readable=False)) for n, p in enumerate(plans)]
    refused = []
    for record, readings in three_readings(jobs):
        library, *clients = cells_or_none(readings)
        assert clients == [library] * 2, record
        refused.append(library is None)
    assert 0.1 < np.mean(refused) < 0.9


def test_an_error_names_the_column_and_never_the_value(tmp_path):
    records = [{"status": "secret", "income": 1}, {"status": "ab", "income": "secret"}]
    records += [{"status": ["secret"], "income": 1}, {"status": "ab", "Income": "secret"}]
    found = three_readings([(PLAN, tmp_path, records)])
    for name, (_, messages) in zip(["status", "income"] * 2, found, strict=True):
        assert all(f"'{name}'" in text and "secret" not in text for text in messages)


def test_python_values_of_other_kinds_are_refused(tmp_path):
    export(PLAN, tmp_path)
    cells = runpy.run_path(tmp_path / "plan.py")["cells"]
    odd = [enum.Enum("Status", {"ab": "ab"}).ab, np.datetime64(1, "ns"), np.timedelta64(1, "ns")]
    for value in [*odd, datetime.date(2030, 1, 1), b"1", np.ones(1), 1j]:
        for name in PRIVATE:
            record = {"status": "ab", "income": 1, name: value}
            assert f"'{name}' cannot be read" in attempt(cells, record)
            assert f"'{name}' cannot be read" in attempt(PLAN.cells, [record])


def test_javascript_reads_forms_and_refuses_what_is_no_record(tmp_path):
    export(PLAN, tmp_path)
    script = """
    const { cells } = await import(given);
    const form = (...pairs) => pairs.reduce((f, pair) => (f.append(...pair), f), new FormData());
    const record = { status: "ab", income: 60000 };
    return [
      new Map(Object.entries(record)), form(...Object.entries(record)), new URLSearchParams(record),
      form(["status", "ab"]), new URLSearchParams("income=1"),
      form(["Status", "ab"]), new URLSearchParams("status=ab&status=AB"),
      form(["status", new Blob(["ab"])]), Promise.resolve(record), [record], "status=ab",
      new Map([["status", "ab"]]), { ...record, income: undefined },
      { ...record, income: new Date(0) }, { ...record, status: Promise.resolve("ab") },
    ].map((one) => attempt(() => cells(one)));
    """
    found = cells_or_none(in_node(script, (tmp_path / "plan.mjs").as_uri()))
    assert found == [[5, 1]] * 3 + [[5, 2], [7, 0]] + [None] * 10


def test_randomise_never_returns_a_true_value_under_a_misspelt_key():
    right, misspelt = {"status": "ab", "income": 1}, {"status": "ab", "Income": 1}
    for rows in ([misspelt], [right, misspelt], pd.DataFrame([misspelt])):
        with pytest.raises(ldpaudit.InputError, match="'income'"):
            PLAN.randomise(rows)


def test_a_randomiser_with_a_plan_refuses_what_a_client_refuses():
    rows = USUAL[list(PRIVATE)]
    randomiser = ldpaudit.Randomiser(plan=PLAN).fit(rows)
    assert len(randomiser.transform(rows.assign(status="MARIÉ\xa0"))) == len(rows)
    with pytest.raises(ldpaudit.InputError, match="'status' cannot be read"):
        randomiser.transform(rows.assign(status="other"))


def test_an_audit_refuses_marks_that_a_client_would_read_as_another_number(tmp_path):
    table = USUAL.assign(income=[f"{n}.500" for n in range(20, 90, 10)])
    table.to_csv(tmp_path / "rows.csv", sep=";", index=False)
    auditor = auditor_of(tmp_path / "rows.csv", decimal=",")
    with pytest.raises(ldpaudit.InputError, match="line 2 has a value of 'income'") as raised:
        auditor.run(ldpaudit.Inference(plan=PLAN), jobs=1)
    assert "500" not in str(raised.value).replace(str(tmp_path), "")
    assert auditor.run(ldpaudit.Inference(mechanisms="rr", epsilons=1), jobs=1).inference


def test_an_audit_refuses_a_category_that_the_plan_lacks_only_if_a_row_holds_it():
    private = PRIVATE | {"status": ldpaudit.Categorical([*STATUSES, "other"])}
    inference = ldpaudit.Inference(plan=PLAN)
    with_blank = USUAL.assign(status=[" ", *STATUSES[1:]])
    assert auditor_of(with_blank, private=private).run(inference, jobs=1).inference
    with pytest.raises(ldpaudit.InputError, match="index 0 has a value of 'status'"):
        auditor_of(USUAL.replace("Marié", "other"), private=private).run(inference, jobs=1)


def test_every_file_of_a_folder_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("ldpaudit.attach.attaching.SAMPLE_ROWS", 20)
    private = PRIVATE | {"status": ldpaudit.Categorical([*STATUSES, "other"])}
    pd.concat([USUAL] * 100).to_parquet(tmp_path / "a.parquet", index=False)
    USUAL.replace("Marié", "other").to_parquet(tmp_path / "b.parquet", index=False)
    inference = ldpaudit.Inference(plan=survey(responses=2))
    with pytest.raises(ldpaudit.InputError, match="has a value of 'status'"):
        auditor_of(tmp_path, private=private).run(inference, jobs=1)
