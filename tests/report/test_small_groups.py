"""No output describes fewer than ten people, and the report shows every check that counts."""

import json

import numpy as np
import pandas as pd
import pytest

import ldpaudit
from ldpaudit import Auditor, Categorical, Design, Gate, Inference, Numeric
from ldpaudit.report.pages import render_html
from ldpaudit.report.rounding import format_estimate
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.report.summary import render_junit, render_markdown
from ldpaudit.schema.candidates import Group
from ldpaudit.schema.estimate import SmallGroupGap
from tests.released.test_results import unpack
from tests.report.audits import around, audit, check, group, grouping, inference, print_summary

AGE = {"age": Numeric(0, 100)}


def rendered(result, capsys):
    print_summary(result)
    texts = [capsys.readouterr().out, render_markdown(result), render_junit(result).decode()]
    texts += [str(result), result._repr_html_(), *result.metrics(), result.to_frame().to_csv()]
    return "\n".join([*texts, render_html(result, folded_parts=True)])


def every_output(result, capsys):
    return rendered(result, capsys) + json.dumps(result.to_dict(), ensure_ascii=False)


def people(tiny=1):
    age = np.random.default_rng(0).uniform(0, 100, 400).round(1)
    town = np.array(["Avon", "Brent", "Brent", "Avon", "Avon"] * 80, dtype=object)
    town[:tiny] = "Zennor"
    return pd.DataFrame({"age": age, "town": town, "sex": ["f", "m"] * 200, "y": (age > 50) * 1})


def older(frame):
    return (frame.age > 50) * 1


def audited(table, private=AGE, groups=("town",), gate=None, model=older, epsilon=8, **keys):
    auditor = Auditor(model, table, label="y", private=private, groups=list(groups), **keys)
    stage = Inference(mechanisms="laplace", epsilons=epsilon)
    return auditor.run(stage, gate=gate, design=Design(enabled=False), jobs=1)


@pytest.mark.parametrize(
    ("tiny", "keys"),
    [
        (1, {}),
        (9, {"min_group_size": 1}),
        (2, {"private": AGE | {"town": None}, "gate": Gate(min_utility=0.7)}),
        (2, {"groups": [["sex", "town"]]}),
        (
            2,
            {
                "groups": ["town", ["sex", "town"]],
                "already_randomised": {"sex": 3.0},
                "features": ["age"],
            },
        ),
    ],
)
def test_a_tiny_group_is_pooled_and_never_named(tiny, keys, capsys):
    result = audited(people(tiny), **keys)
    assert "Zennor" not in every_output(result, capsys)
    assert without_tiny_groups(result) is result
    for split in result.inference[0].groupings.values():
        assert sum(each.rows for each in split.groups) == pytest.approx(400, abs=2)


def test_the_group_that_it_joins_is_still_required():
    result = audited(people(), gate=Gate(max_recall_loss=0.3))
    groups = result.inference[0].groupings["town"].groups
    assert [(g.name, g.rows) for g in groups] == [("Avon", 239), ("Brent and others", 161)]
    assert (result.verdict, result.advisory) == ("pass", [])
    (finding,) = (f for f in result.findings if f.code == "small_groups")
    assert finding.fields["pools"] == ["Brent and others"]


def test_ten_people_and_declared_categories_are_named(capsys):
    assert "town = Zennor" in audited(people(10)).advisory
    result = audited(people(), AGE | {"town": Categorical(["Avon", "Brent", "Zennor"])})
    assert "Zennor" in result.setup.private["town"].categories


def test_many_rows_of_few_people_are_pooled(capsys):
    table = people(40).assign(who=np.r_[np.arange(40) % 4, 4:364])
    result = audited(table, AGE | {"town": None}, person="who", features=["age", "town"])
    assert "Zennor" not in every_output(result, capsys)


@pytest.mark.parametrize(("tiny", "is_named"), [(8, False), (12, True)])
def test_a_folder_is_pooled_as_a_whole(tiny, is_named, tmp_path, capsys):
    table = people(tiny)
    for number in range(2):
        table[number::2].to_parquet(tmp_path / f"{number}.parquet")
    results = [audited(source, groups=["town", ["sex", "town"]]) for source in (tmp_path, table)]
    assert ("Zennor" in every_output(results[0], capsys)) == is_named
    by_file, whole = (
        {(g.name, g.rows) for split in r.inference[0].groupings.values() for g in split.groups}
        for r in results
    )
    assert by_file == whole


def test_a_class_of_under_ten_in_a_group_has_no_figures():
    table = people(0)
    table = table.drop(table.index[(table.town == "Brent") & (table.y == 1)][9:])
    result = audited(table, positive=1, min_group_size=1)
    _, brent = result.inference[0].groupings["town"].groups
    assert (brent.recall_clean, brent.recall_private, list(brent.classes)) == (None, None, ["0"])
    assert brent.false_positive_rate_private is not None
    assert result.advisory == ["town = Brent, class 1"]


def test_a_class_of_under_ten_overall_has_no_figures_and_earns_no_pass():
    def model(frame):
        return older(frame) + (frame.age > 99)

    table = people(0).assign(y=model)
    assert 0 < (table.y == 2).sum() < 10
    result = audited(table, model=model, epsilon=10)
    (candidate,) = result.inference
    assert (list(candidate.classes), list(candidate.utility_by_class)) == (["0", "1"], ["0", "1"])
    assert candidate.recall_loss.value == pytest.approx(
        max(recall.loss for recall in candidate.classes.values())
    )
    assert "class 2" in result.advisory
    for limit in ({"max_recall_loss": 0.9}, {"min_class_utility": 0.1}):
        checks = result.judged(Gate(**limit)).checks
        verdicts = [c.verdict for c in checks if c.name in limit and c.grouping is None]
        assert verdicts == ["inconclusive"]


def test_no_guess_or_finding_quotes_a_cell(tmp_path, capsys):
    table = people(0).assign(name="Ann", pay="1.000,5")
    table.loc[0, ["name", "pay", "town"]] = "Zoë Müller", "87.654,3", "AVON"
    table.to_csv(tmp_path / "test.csv", encoding="cp1252", index=False, sep=";")
    result = audited(tmp_path / "test.csv", features=["age", "town", "pay"], decimal=",")
    assert sum(finding.code == "input_guess" for finding in result.findings) >= 3
    text = every_output(result, capsys)
    assert [cell for cell in ("Zoë", "Müller", "87.654", "87654", "AVON") if cell in text] == []


@pytest.mark.parametrize("folded_parts", [True, False])
def test_the_report_shows_an_advisory_check_that_counts(folded_parts):
    table = people(12)
    table.loc[(table.town == "Brent") & (table.sex == "f") & (table.y == 1), "age"] = 60.0
    result = audited(table, groups=["sex", ["sex", "town"], "town"], gate=Gate(groups=["sex"]))
    unsure = [c for c in result.checks if c.verdict != "pass" and c.grouping == "sex & town"]
    assert {c.verdict for c in unsure} == {"inconclusive"}
    page = render_html(result, folded_parts=folded_parts).replace("&amp;", "&")
    assert "by sex & town (advisory)</h3>" in page
    assert all(format_estimate(c.estimate, limit=c.limit).split()[0] in page for c in unsure)
    assert all(name in page for name in result.advisory)


def test_a_stored_tiny_group_stays_in_result_json_alone(tmp_path, capsys):
    result = ldpaudit.load(unpack("tiny_group", tmp_path))
    assert "Zennor" in json.dumps(result.to_dict())
    assert "Zennor" not in rendered(result, capsys)


@pytest.mark.parametrize(("rows", "is_shown"), [(9, False), (10, True)])
def test_a_stored_gap_of_a_tiny_group_keeps_its_verdict_alone(rows, is_shown, capsys):
    gap = SmallGroupGap(groups=["Zennor", "A"], estimate=around(0.6543))
    groups = [group("A"), group("B"), Group(values=["Zennor"], rows=rows, small=True)]
    candidate = inference(groupings={"sex": grouping(groups, small_group_gaps={"disparity": gap})})
    failed = check(candidate, gap.estimate, advisory=True, note="Between Zennor and A.")
    text = rendered(ldpaudit.Result(**dict(audit([candidate], [failed]))), capsys)
    assert ("Zennor" in text, "0.654" in text, "FAIL" in text) == (is_shown, is_shown, True)
