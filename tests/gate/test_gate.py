import pytest
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Estimate, Gate, Inference, InputError, Numeric, Training
from ldpaudit.gate.judging import interval_verdict, runs_over_limit
from ldpaudit.schema.candidates import Grouping
from ldpaudit.schema.estimate import CleanAndPrivate
from tests.metrics.planted import audit, group, verdicts

pytestmark = pytest.mark.quick

FAIR = group("A", 2000, exposed=0.4), group("B", 2000, exposed=0.4)
# Disparity 0.1, accuracy ratio 0.9, loss 0.05, utility 0.95 on average and 0.75 at worst.
UNEVEN = group("A", 4000, exposed=0.4), group("B", 4000)
NOTHING = dict.fromkeys(
    ["max_disparity", "min_accuracy_ratio", "better_than_chance", "max_total_epsilon"], False
)


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        ("at most", ["fail", "inconclusive", "inconclusive", "pass", "pass"]),
        ("at least", ["pass", "pass", "inconclusive", "inconclusive", "fail"]),
        ("above", ["pass", "inconclusive", "inconclusive", "fail", "fail"]),
    ],
)
def test_the_whole_interval_decides(comparison, expected):
    estimate = Estimate.between(0.3, 0.2, 0.4)
    assert [
        interval_verdict(estimate, comparison, x) for x in (0.1, 0.2, 0.3, 0.4, 0.5)
    ] == expected
    assert interval_verdict(None, comparison, 0.3) == "inconclusive"
    assert interval_verdict(Estimate.approximate(0.9), comparison, 0.3) == "inconclusive"


@pytest.mark.parametrize(
    ("key", "value", "limits"),
    [
        ("max_disparity", 0.1, {0.15: "pass", 0.1: "inconclusive", 0.05: "fail", 0: "fail"}),
        ("min_accuracy_ratio", 0.9, {0.85: "pass", 0.9: "inconclusive", 0.95: "fail"}),
        ("min_selection_ratio", 1, {0.8: "pass", 0.99: "inconclusive"}),
        ("max_accuracy_loss", 0.05, {0.07: "pass", 0.05: "inconclusive", 0.03: "fail"}),
        ("min_utility", 0.95, {0.94: "pass", 0.949: "inconclusive", 0.96: "fail"}),
        ("min_worst_utility", 0.75, {0.749: "pass", 0.751: "fail"}),
    ],
)
def test_each_key_judges_its_own_figure(key, value, limits):
    for limit, expected in limits.items():
        result = audit(*UNEVEN, positive=1, gate=NOTHING | {key: limit})
        (check,) = result.checks
        assert (check.name, check.limit, check.verdict) == (key, limit, expected)
        assert check.estimate.value == pytest.approx(value)
        assert result.verdict == expected


def test_unequal_selection_is_shown_and_fails_only_when_asked():
    rarely = group("B", 4000).assign(copy=[1, 0, 0, 0] * 1000, y=[1, 0, 0, 0] * 1000)
    shown = audit(group("A", 4000), rarely, positive=1)
    assert (shown.verdict, "clean_selection_gap" in {f.code for f in shown.findings}) == (
        "pass",
        True,
    )
    judged = audit(group("A", 4000), rarely, positive=1, gate={"min_selection_ratio": 0.8})
    assert verdicts(judged)["min_selection_ratio"] == "fail"


def test_the_default_limits():
    checks = audit(*FAIR, epsilons=8).judged(Gate()).checks
    assert {check.name: (check.limit, check.advisory) for check in checks} == {
        "max_disparity": (0.2, False),
        "min_accuracy_ratio": (0.8, False),
        "better_than_chance": (0.5, False),
        "max_recall_loss": (0.1, True),
        "max_total_epsilon": (10, True),
    }


def test_a_model_that_is_always_wrong_fails():
    result = audit(group("A", 100, wrong=1), group("B", 100, wrong=1))
    assert verdicts(result)["better_than_chance"] == "fail"
    assert verdicts(result)["min_accuracy_ratio"] == "inconclusive"


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (FAIR, {"gate": NOTHING}),
        (FAIR, {"gate": NOTHING | {"max_total_epsilon": "auto"}}),
        (FAIR, {"groups": None}),
        (FAIR, {"gate": {"groups": []}}),
        ((FAIR[0], group("B", 29)), {}),
        ([part.assign(y=1, bit=1, copy=1) for part in FAIR], {}),
    ],
    ids=[
        "no checks",
        "advisory only",
        "no groups",
        "no judged groups",
        "one full group",
        "one class",
    ],
)
def test_what_cannot_be_judged_does_not_pass(parts, options):
    assert audit(*parts, **options).verdict == "inconclusive"


def test_a_small_group_shows_its_count_and_does_not_hold_the_gate():
    result = audit(*FAIR, group("C", 12, exposed=0.5))
    small = result.inference[0].groupings["g"].groups[2]
    assert small.model_dump(exclude_defaults=True) == {"values": ["C"], "rows": 12, "small": True}
    assert (result.verdict, result.advisory) == ("pass", ["g = C"])


def test_a_small_group_whose_estimate_breaks_a_limit_is_inconclusive():
    result = audit(group("A", 2000), group("B", 2000), group("C", 12, exposed=1))
    values = {c.name: c.estimate.value for c in result.checks if c.verdict == "inconclusive"}
    assert values == pytest.approx({"max_disparity": 0.25, "min_accuracy_ratio": 0.75})
    assert (result.verdict, result.exit_code) == ("inconclusive", 3)


def test_a_small_group_fails_the_gate_when_its_gap_is_certain():
    parts = group("A", 2000), group("B", 2000), group("C", 300, exposed=1)
    result = audit(*parts, epsilons=0.01, min_group_size=500)
    failed = [check for check in result.checks if check.verdict == "fail"]
    assert result.verdict == "fail"
    assert [(c.advisory, "C" in c.note) for c in failed] == [(True, True)] * 2


def crossed(rows, exposed):
    """Alike by `g` and by `h`; only the crossing can differ."""
    return [group(g, rows, exposed=exposed * (g == h)).assign(h=h) for g in "AB" for h in "AB"]


def test_a_crossing_holds_the_gate_only_when_it_is_named():
    parts, groups = crossed(150, 0.76), ["g", "h", ["g", "h"]]
    result = audit(*parts, groups=groups)
    assert (result.verdict, result.advisory) == ("pass", ["g & h"])
    assert {check.grouping for check in result.unsettled} == {"g & h"}
    for named in (["g", "h"], ["h", "g"], "g & h"):
        assert audit(*parts, groups=groups, gate={"groups": [named]}).verdict == "inconclusive"


def test_a_crossing_whose_estimate_breaks_a_limit_is_inconclusive():
    result = audit(*crossed(1000, 0.84), groups=["g", "h", ["g", "h"]])
    assert result.verdict == "inconclusive"
    assert {check.grouping for check in result.checks if check.verdict != "pass"} == {"g & h"}


def test_an_advisory_crossing_can_fail_the_gate():
    result = audit(*crossed(1000, 1), groups=["g", "h", ["g", "h"]], epsilons=0.01)
    assert result.verdict == "fail"
    assert {check.grouping for check in result.checks if check.verdict == "fail"} == {"g & h"}


def both_stages(gate, *, runs=2, progress=None, inference=True, training=True):
    table = group("A", 80).assign(g=["A", "A", "B", "B"] * 20)
    model = DecisionTreeClassifier().fit(table[["bit"]], table["y"])
    private = {"bit": Numeric(0, 1, levels=2)}
    return Auditor(model, table, train=table, label="y", groups=["g"], private=private).run(
        Inference(
            enabled=inference, mechanisms=["rr", "exponential"], epsilons=[1, 2], regions=False
        ),
        Training(enabled=training, settings=["labels", "both"], epsilons=[1, 3], runs=runs),
        Gate(**gate),
        jobs=1,
        progress=progress,
    )


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        ({}, "rr1 rr2 exponential1 exponential2 labels1 labels3 both1 both3"),
        ({"epsilon": 1}, "rr1 exponential1 labels1 both1"),
        ({"mechanism": "rr"}, "rr1 rr2 labels1 labels3 both1 both3"),
        ({"setting": "both", "epsilon": 1}, "rr1 exponential1 both1"),
        ({"epsilon": {"inference": 2, "training": 3}}, "rr2 exponential2 labels3 both3"),
        ({"epsilon": {"training": 3}, "mechanism": "rr"}, "rr1 rr2 labels3 both3"),
    ],
)
def test_selectors_narrow_their_own_stage(gate, expected):
    judged = {f"{c.setting or c.mechanism}{c.epsilon:g}" for c in both_stages(gate).checks}
    assert judged == set(expected.split())


@pytest.mark.parametrize(
    ("gate", "options", "words"),
    [
        ({"epsilon": 2}, {}, "matches no training candidate"),
        ({"mechanism": "laplace"}, {}, "matches no inference candidate"),
        ({"setting": "features"}, {}, "matches no training candidate"),
        ({"groups": ["race"]}, {}, "'race', which is not audited"),
        ({"min_selection_ratio": 0.8}, {}, "needs `positive`"),
        ({"min_utility": 0.8}, {"inference": False}, "needs the inference stage"),
        ({"max_runs_over_limit": 0.5}, {"training": False}, "needs the training stage"),
        ({"max_runs_over_limit": 0.5, "max_disparity": False}, {}, "Set that too"),
        ({"max_runs_over_limit": 0}, {}, "No number of runs"),
        ({"max_runs_over_limit": 0.1}, {"runs": 35}, "at least 36"),
        ({}, {"inference": False, "training": False}, "Neither stage"),
    ],
)
def test_a_gate_that_cannot_judge_is_refused_before_any_work(gate, options, words):
    steps = []
    with pytest.raises(InputError, match=words):
        both_stages(gate, progress=lambda *step: steps.append(step), **options)
    assert steps == []


def test_the_runs_that_the_error_asks_for_are_enough():
    gate = {"max_runs_over_limit": 0.5, "epsilon": 3}
    with pytest.raises(InputError, match="at least 6"):
        both_stages(gate, runs=5, inference=False)
    assert verdicts(both_stages(gate, runs=6, inference=False))["max_runs_over_limit"] == "pass"


def test_one_run_settles_nothing_and_says_why():
    result = both_stages({"max_total_epsilon": False}, runs=1, inference=False)
    assert {check.verdict for check in result.checks} == {"inconclusive"}
    assert all("Raise `runs`" in check.note for check in result.checks)


def test_a_run_right_at_the_limit_is_not_over_it():
    grouping = Grouping(
        columns=["g"],
        disparity=None,
        accuracy_ratio=None,
        selection_ratio=CleanAndPrivate(),
        run_disparities=[0.8 - 0.6, 0.21, 0.1, 0.0],
        groups=[],
    )
    share = runs_over_limit(grouping, 0.2, 0.95)
    assert share.value == 0.25
    assert (share.lower, share.upper) == pytest.approx(tuple(stats.binomtest(1, 4).proportion_ci()))
