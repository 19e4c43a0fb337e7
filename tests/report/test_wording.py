import subprocess
import sys

from ldpaudit.report.wording import deciding_checks, describe_check, verdict_lines
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Skipped
from tests.report.audits import around, audit, check, inference


def test_a_check_names_its_candidate_budget_grouping_figure_limit_and_note():
    gaussian = inference("gaussian")
    failed = check(gaussian, Estimate.between(0.31, 0.25, 0.37), note="b loses most")
    assert describe_check(failed, audit([gaussian], [failed])) == (
        "For inference, gaussian, ε = 2 (total ε = 6 and δ = 2e-05 per person), the disparity in "
        "accuracy change by sex is 0.310 (0.250 to 0.370), which breaks the limit of at most 0.2. "
        "b loses most."
    )


def test_a_failure_is_decided_by_the_failing_checks_furthest_from_their_limits():
    slight = check(estimate=around(0.25))
    gross = check(estimate=around(0.5), limit=0.8, comparison="at least")
    result = audit(checks=[check(estimate=around(0.1)), slight, check(), gross])
    assert deciding_checks(result, most=5) == [gross, slight]
    assert deciding_checks(result, most=1) == [gross]


def test_a_pass_is_decided_by_the_interval_that_comes_nearest_its_limit():
    narrow, wide = check(estimate=around(0.15, 0.001)), check(estimate=around(0.1, 0.09))
    assert deciding_checks(audit(checks=[narrow, wide]), most=2) == [wide, narrow]


def test_the_verdict_names_what_it_leaves_out():
    result = audit(
        [inference(), inference("laplace")],
        [check(estimate=around(0.1)), check(advisory=True)],
        skipped=[Skipped(stage="training", reason="no training set")],
        advisory=list("abcdef"),
    )
    assert verdict_lines(result) == [
        "1 check over 1 of the 2 audited candidates: 1 passed, 0 failed, 0 inconclusive.",
        "The training stage did not run: no training set.",
        "Too few rows or not required to pass, so advisory: a; b; c; d; and 2 more.",
        "1 advisory check is inconclusive and does not count.",
    ]


def test_allow_inconclusive_is_named_only_where_it_changes_the_outcome():
    gate = {"allow_inconclusive": True}
    unchecked = " ".join(verdict_lines(audit(checks=[], gate=gate)))
    assert "no required checks" in unchecked
    assert "allow_inconclusive" in unchecked
    assert "allow_inconclusive" not in " ".join(verdict_lines(audit(gate=gate)))


def test_wording_loads_no_drawing_library():
    code = "import sys, ldpaudit.report.wording; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"weasyprint", "jinja2"} & set(loaded)
