"""Made-up results for the report's tests."""

import math

from ldpaudit.cli.output import print_decision, print_details
from ldpaudit.schema.candidates import (
    Accuracy,
    Group,
    Grouping,
    InferenceCandidate,
    TrainingCandidate,
)
from ldpaudit.schema.estimate import AverageAndWorst, CleanAndPrivate, Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import (
    Advice,
    Audit,
    Check,
    Exposure,
    PrivateColumn,
    Provenance,
    Proxy,
    Recommendation,
    RegionSummary,
    Setup,
    Surface,
    SurfaceAxis,
    TrainingAdvice,
)

MECHANISMS = ("piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential")
SEXES = ["Female", "Male"]
RACES = ["Asian", "Black", "Indigenous", "Other", "White"]
GROUPS = {
    "sex": SEXES,
    "race": RACES,
    "sex & race": [f"{sex} & {race}" for sex in SEXES for race in RACES],
}
AWKWARD_NAMES = [
    "<img src=x>",
    "$10k-$20k",
    "_other",
    "=1+1",
    "a|b",
    "{{ 7 * 7 }}",
    "العربية",
    "中文组",
    "Unbroken" * 12,
]


def around(value, reach=0.02):
    return Estimate.between(value, value - reach, value + reach)


def group(name, clean=0.8, private=0.7, **changes):
    fields = {
        "values": [name],
        "rows": 1200,
        "small": False,
        "accuracy_clean": clean,
        "accuracy_private": private,
        "accuracy_change": around(private - clean),
        "selection_rate_clean": 0.412,
        "selection_rate_private": 0.387,
        "recall_clean": 0.731,
        "recall_private": 0.664,
    }
    return Group(**fields | changes)


def grouping(groups, disparity=0.0312, **changes):
    fields = {
        "columns": ["sex"],
        "disparity": around(disparity),
        "accuracy_ratio": around(0.97 - disparity),
        "selection_ratio": CleanAndPrivate(clean=around(0.7123), private=around(0.7634)),
        "groups": groups,
    }
    return Grouping(**fields | changes)


def _candidate(mechanism, epsilon, columns, groups, loss):
    return {
        "mechanism": mechanism,
        "epsilon": epsilon,
        "epsilon_by_column": dict.fromkeys(columns, epsilon),
        "epsilon_total": epsilon * len(columns),
        "delta_total": 2e-5 if mechanism == "gaussian" else 0.0,
        "formulas": {
            column: f"Randomise {column} by {'rr' if column == 'sex' else mechanism} at "
            f"{epsilon:g}: keep the true value with probability 0.731059, or else report another."
            for column in columns
        },
        "accuracy": Accuracy(clean=0.8123, private=around(0.8123 - loss)),
        "accuracy_loss": around(loss),
        "balanced_accuracy": around(0.7912 - loss),
        "groupings": {
            name: grouping(
                [
                    group(value, 0.8123, 0.8123 - loss * (1 + i % 5 / 4))
                    for i, value in enumerate(values)
                ],
                disparity=0.0212 + loss,
            )
            for name, values in groups.items()
        },
    }


def _with_rules(fields):
    """Add the stored rule of each number that is collected."""
    domains = {"age": {"range": [17, 90]}, "hours": {"range": [1, 99], "integer": True}}
    shared = {"mechanism": fields["mechanism"], "delta": fields["delta_total"] / 2, "levels": 100}
    rules = [
        {"name": name, "epsilon": epsilon, **domains[name], **shared}
        for name, epsilon in fields["epsilon_by_column"].items()
        if epsilon and name in domains
    ]
    return {"rules": rules} | fields


def inference(mechanism="piecewise", epsilon=2.0, groups=GROUPS, **changes):
    handicap = MECHANISMS.index(mechanism) if mechanism in MECHANISMS else 0
    loss = (0.17 + 0.02 * handicap) * math.exp(-epsilon / 2.3)
    fields = _candidate(mechanism, epsilon, ["age", "hours", "sex"], groups, loss) | {
        "method": "trees",
        "utility": AverageAndWorst(
            average=Estimate.exact(0.987 - loss), worst=around(0.812 - 3 * loss, 0.03)
        ),
        "region_mass": AverageAndWorst(
            average=Estimate.exact(0.887 - loss), worst=Estimate.exact(0.712 - 3 * loss)
        ),
    }
    return InferenceCandidate(**_with_rules(fields | changes))


def training(setting="both", epsilon=1.0, groups=GROUPS, **changes):
    columns = {"labels": ["income"], "features": ["age", "hours", "sex"]}
    randomised = columns.get(setting, columns["labels"] + columns["features"])
    loss = 0.04 * len(randomised) * math.exp(-epsilon)
    fields = _candidate("rr", epsilon, randomised, groups, loss)
    fields |= {"setting": setting, "correction": "reconstruct", "runs": 20}
    return TrainingCandidate(**_with_rules(fields | changes))


def check(candidate=None, estimate=None, limit=0.2, comparison="at most", **changes):
    """Judged as the gate would, unless `verdict` is given."""
    candidate = candidate or inference()
    verdict = "inconclusive"
    if estimate is not None:
        met = {
            (end <= limit) == (comparison == "at most") for end in (estimate.lower, estimate.upper)
        }
        verdict = "inconclusive" if len(met) == 2 else "pass" if True in met else "fail"
    fields = {
        "name": "max_disparity",
        "figure": "disparity",
        "verdict": verdict,
        "limit": limit,
        "comparison": comparison,
        "estimate": estimate,
        "stage": "training" if isinstance(candidate, TrainingCandidate) else "inference",
        "candidate": candidate.name,
        "mechanism": candidate.mechanism,
        "epsilon": candidate.epsilon,
        "epsilon_total": candidate.epsilon_total,
        "grouping": "sex",
    }
    return Check(**fields | changes)


def checks_of(candidate):
    chance = {"figure": "balanced_accuracy", "grouping": None}
    found = [check(candidate, candidate.balanced_accuracy, 0.5, "above", **chance)]
    for name, figures in candidate.groupings.items():
        note = f"Accuracy changes most for {figures.groups[-1].name}; more rows would narrow it."
        shared = {"grouping": name, "advisory": "&" in name, "note": note}
        ratio = {"figure": "accuracy_ratio", **shared}
        found.append(check(candidate, figures.disparity, **shared))
        found.append(check(candidate, figures.accuracy_ratio, 0.8, "at least", **ratio))
    return found


def audit(candidates=None, checks=None, **changes):
    """One inference candidate with one grouping, unless told otherwise."""
    candidates = [inference(groups={"sex": SEXES})] if candidates is None else candidates
    if checks is None:
        checks = [found for candidate in candidates for found in checks_of(candidate)]
    unsettled = [c for c in checks if c.advisory and c.verdict == "inconclusive"]
    counting = [c for c in checks if not (c.advisory and c.verdict == "inconclusive")]
    verdicts = {c.verdict for c in counting} or {"inconclusive"}
    fields = {
        "title": "Income model",
        "verdict": next(v for v in ("fail", "inconclusive", "pass") if v in verdicts),
        "setup": Setup(
            model="LGBMClassifier",
            features=["age", "hours", "sex", "education"],
            label="income",
            classes=["<=50K", ">50K"],
            classes_in_test=2,
            positive=">50K",
            test_rows=12000,
            train_rows=48000,
            private={
                "age": PrivateColumn(range=(17, 90)),
                "hours": PrivateColumn(range=(1, 99), integer=True, inferred=True),
                "sex": PrivateColumn(categories=SEXES),
            },
            budget="per_column",
            confidence=0.95,
            min_group_size=30,
        ),
        "gate": {"max_disparity": 0.2, "min_accuracy_ratio": 0.8, "min_utility": False},
        "provenance": Provenance(
            versions={"ldpaudit": "0.1.0", "numpy": "2.3.1"},
            seed=0,
            hashes={"model": "ab" * 32, "test": "cd" * 32, "train": "ef" * 32, "config": None},
            time="2026-01-15T09:30:00Z",
        ),
        "skipped": [],
        "regions": RegionSummary(
            rows=12000,
            proved_share=1.0,
            empty_share=0.0,
            radius_quantiles={"0": 0.001, "0.05": 0.012, "0.5": 0.164, "0.95": 0.71, "1": 1.0},
            tolerance=None,
        ),
        "inference": [c for c in candidates if isinstance(c, InferenceCandidate)],
        "training": [c for c in candidates if isinstance(c, TrainingCandidate)],
        "checks": counting,
        "unsettled": unsettled,
        "advisory": sorted({c.grouping for c in checks if c.advisory}),
        "findings": [
            Finding(code="note", severity="info", message="Utility is exact."),
            Finding(code="domain", severity="serious", message="A range was inferred."),
        ],
    }
    return Audit(**fields | changes)


def default_audit():
    """The size of an audit with every setting at its default."""
    return audit(
        [inference(name, epsilon) for name in MECHANISMS for epsilon in (0.5, 1, 2, 4, 8)]
        + [training(name, e) for name in ("labels", "features", "both") for e in (0.5, 1, 2, 4)]
    )


def awkward_audit():
    names = AWKWARD_NAMES + [f"group {number}" for number in range(31)]
    groups = {"<b>band</b>": names}
    return audit(
        [inference("$mine_<i>", epsilon, groups) for epsilon in (0.001, 1, 1000)],
        title="</title><script>alert(1)</script> 模型",
        findings=[Finding(code="x", severity="serious", message="<link href=style.css>")],
    )


def option(epsilon_by_column, verdict="pass", **changes):
    total = sum(epsilon_by_column.values())
    candidate = inference(
        epsilon=total,
        groups={"sex": SEXES},
        epsilon_by_column=epsilon_by_column,
        epsilon_total=total,
    )
    disparity = {"pass": 0.05, "inconclusive": 0.2, "fail": 0.4}[verdict]
    fields = {
        "verdict": verdict,
        "meets_targets": verdict != "fail",
        "checks": [check(candidate, around(disparity))],
        "toml": '[private."</pre><img src=x>"]\nshare = 2\n',
        "even_split_total": 9.0,
    }
    return Recommendation(**dict(candidate) | fields | changes)


def advised(result, verdict="pass"):
    """With everything that stands beside the verdict."""
    proxy = Proxy(column="<u>education</u>", score=0.61, flagged=True)
    axes = [
        SurfaceAxis(column="age", cells=48, point=10, box=list(range(4, 16))),
        SurfaceAxis(column="hours", cells=48, point=12, box=list(range(24))),
    ]
    classes = [[(x + y >= 40) + (x + y >= 75) for y in range(48)] for x in range(48)]
    advice = Advice(
        without_column={"age": option({"age": 0, "hours": 3, "sex": 1}, "fail")},
        training=[
            TrainingAdvice(setting="both", correction="none", epsilon=1, epsilon_total=4),
            TrainingAdvice(
                setting="labels", correction="forward", epsilon=None, epsilon_total=None
            ),
        ],
    )
    return result.model_copy(
        update={
            "owner": "Risk <team>",
            "purpose": "Pre-screening of loan applications",
            "version": "2.1",
            "gate": result.gate | {"max_accuracy_loss": 0.05},
            "provenance": result.provenance.model_copy(update={"command": "ldpaudit run a.toml"}),
            "recommendation": option({"age": 2.5, "hours": 0, "sex": 1}, verdict),
            "advice": advice,
            "exposure": [Exposure(column="sex", measure="m", score=0.7, proxies=[proxy])],
            "surface": Surface(axes=axes, classes=classes),
        }
    )


def print_summary(result, written=()):
    """Print all that `run` and `gate` print."""
    print_details(result, written)
    print_decision(result)
