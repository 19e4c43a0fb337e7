"""What `load` does to a stored result: bring it up to date, and test it against itself.

The code after `load` sees every result in today's form. `migrated` only adds keys, so a result
opens whole and keeps its verdict. Some of the added values are worked out from the stored ones.
Two releases have written results before this one:

- Both gave their verdicts by gate version 1, and passed missing private values on unchanged.
- The first stored no `rules`, and no recall by class. The second stored none for a rare class.

`contradictions` catches a file whose verdict was edited. It does not judge afresh, since another
release may judge in another way. Of the limits that a later release adds, it can test only that
each check follows from its interval.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.domains import INFERENCE_LEVELS
from ldpaudit.gate import judging
from ldpaudit.gate.limits import Gate, binding_groupings
from ldpaudit.gate.rejudging import AnyAudit, later_keys, stored_gate
from ldpaudit.metrics.registry import LIMITED, METRICS
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Check, Setup

_Json = dict[str, Any]


def migrated(audit: AnyAudit) -> AnyAudit:
    """Return a stored result with the keys that its release did not write.

    A limit that the stored gate lacks was off, whatever its default is today.
    """
    defaults: _Json = {metric.key: False for metric in LIMITED} | {"accept": {}}
    gate = audit.gate | {key: value for key, value in defaults.items() if key not in audit.gate}
    version = audit.gate_version if "gate_version" in audit.model_fields_set else 1
    audit = audit.model_copy(update={"gate": gate, "gate_version": version})
    if all("unprotected_missing" in c.model_fields_set for c in audit.candidates):
        return audit
    stored = audit.model_dump(mode="json")
    candidates = [*stored["inference"], *stored["training"], stored["without"], stored["design"]]
    advice = [stored["advice"]["closest"], *stored["advice"]["without_column"].values()]
    for candidate in filter(None, [*candidates, stored["recommendation"], *advice]):
        _add_unprotected_missing(candidate, audit.setup)
        if not (candidate["rules"] or candidate["plan"]):
            _add_numeric_rules(candidate, audit.setup)
        for grouping in candidate["groupings"].values():
            if not (audit.setup.weights or audit.setup.person or grouping["corrected"]):
                for group in grouping["groups"]:
                    _add_implied_classes(group, audit.setup)
    return audit.model_validate(stored)


def _add_unprotected_missing(candidate: _Json, setup: Setup) -> None:
    """Record the private columns in which the candidate's rules left a missing value missing.

    Those are the collected columns with no `fill`, outside a plan. The first release, which stored
    no rules, kept the gaps even of a column that was not collected.
    """
    safe = [r.get("name") for r in candidate["rules"] if "fill" in r or r.get("epsilon") == 0]
    safe += (candidate["plan"] or {}).get("columns", [])
    private = [name for name in candidate["epsilon_by_column"] if name in setup.private]
    candidate["unprotected_missing"] = [name for name in private if name not in safe]


def _add_numeric_rules(candidate: _Json, setup: Setup) -> None:
    """Rebuild the rule of each collected number. Only its formula has the size of its grid."""
    epsilons = candidate["epsilon_by_column"] | candidate["epsilon_per_element"]
    numbers = {name: c for name, c in setup.private.items() if c.range and epsilons.get(name)}
    for name, column in numbers.items():
        delta = candidate["delta_total"] / sum(number.elements for number in numbers.values())
        grid = re.search(r"(\d+) evenly spaced points", candidate["formulas"].get(name, ""))
        rule = {"name": name, "mechanism": candidate["mechanism"], "epsilon": epsilons[name]}
        rule |= column.model_dump(mode="json", include={"range", "integer", "elements"})
        levels = int(grid[1]) if grid else INFERENCE_LEVELS
        candidate["rules"].append(rule | {"delta": float(f"{delta:.12g}"), "levels": levels})


def _add_implied_classes(group: _Json, setup: Setup) -> None:
    """With two classes, work out the size and recall of each from the group's stored rates.

    If p is the share of positive rows, then accuracy = 1 - selection rate + p × (2 × recall - 1),
    which gives p unless the recall is a half. Then accuracy = p × recall + (1 - p) × the recall of
    the other class. Classes of under ten people are left out.
    """
    names = "accuracy", "selection_rate", "recall"
    sides = {side: [group[f"{name}_{side}"] for name in names] for side in ("clean", "private")}
    if len(setup.classes) != 2 or any(None in rates for rates in sides.values()):
        return
    shares = [(a + s - 1) / (2 * r - 1) for a, s, r in sides.values() if abs(r - 0.5) >= 1e-6]
    if not shares or not 0 < (positives := round(shares[0] * group["rows"])) <= group["rows"]:
        return
    for label in setup.classes:
        rows = positives if label == setup.positive else group["rows"] - positives
        if rows >= FEW_PEOPLE and label not in (group["classes"] or {}) | group["small_classes"]:
            recall = {"rows": rows}
            for side, (accuracy, _, positive) in sides.items():
                rest = min(max(accuracy - shares[0] * positive, 0), 1 - shares[0])
                recall[side] = positive if label == setup.positive else rest / (1 - shares[0])
            key = "classes" if rows >= setup.min_group_size else "small_classes"
            group[key] = (group[key] or {}) | {label: recall}


def contradictions(audit: Audit) -> Iterator[str]:
    """Describe each way in which a result's verdicts do not follow from its numbers and gate."""
    gate, checks_by_key = stored_gate(audit), defaultdict(list)
    if not audit.candidates:
        yield "it has no candidates"
        return
    if audit.verdict != judging.worst_verdict(audit.checks, audit.findings):
        yield "the verdict is not the worst of its checks and findings"
    # Under gate version 1, findings did not count.
    for finding in audit.findings if audit.gate_version > 1 else ():
        is_accepted = finding.accepted and finding.accepted == gate.accept.get(finding.code)
        if finding.severity == "serious" and not (finding.blocks or is_accepted):
            yield f"the serious finding {finding.code} neither blocks a pass nor is accepted"
    groupings = audit.candidates[0].groupings
    binding = binding_groupings(gate, [grouping.columns for grouping in groupings.values()])
    optional = [name for name, g in groupings.items() if frozenset(g.columns) not in binding]
    for check in audit.unsettled:
        is_advisory = check.grouping in optional or audit.gate.get(check.name) == "auto"
        counts = audit.gate_version > 1 and judging.breaks_limit(check)
        if counts or not is_advisory or check.verdict != "inconclusive":
            yield f"{check.name} for {check.candidate} is set aside, and counts"
    for check in (*audit.checks, *audit.unsettled):
        checks_by_key[check.candidate_key].append(check)
        owners = [c for c in audit.candidates if c.key == check.candidate_key]
        if check.verdict != judging.interval_verdict(check.estimate, check.comparison, check.limit):
            yield f"the verdict on {check.name} for {check.candidate} is not that of its interval"
        if not any(_is_about(check, owner, gate, audit.setup) for owner in owners):
            yield f"{check.name} for {check.candidate} has another figure or limit than is stored"
    for candidate in audit.candidates:
        # A later release's key may be a selector, which left this candidate out.
        if checks_by_key[candidate.key] or (gate.judges(candidate) and not later_keys(audit)):
            yield from _missing_checks(candidate, checks_by_key[candidate.key], gate, audit)


def _is_about(check: Check, candidate: Candidate, gate: Gate, setup: Setup) -> bool:
    """Return whether a check has the candidate's stored estimate and the gate's limit."""
    if (metric := METRICS.get(check.figure)) is None or metric.key != check.name:
        return True  # A later release's check.
    if gate.limit(metric) is False or check.grouping not in (None, *candidate.groupings):
        return False
    metric, limit = gate.threshold(metric, candidate, setup)
    if check.grouping is None:
        # A total ε is rounded before it is judged, which gate version 1 did not do.
        other = metric.read(candidate) if setup.collections == 1 else None
        estimate = metric.judged_estimate(candidate, setup)
    else:
        gap = candidate.groupings[check.grouping].small_group_gaps.get(metric.name)
        other = gap.estimate if gap else None
        estimate = metric.read(candidate.groupings[check.grouping])
    has_limit = (check.comparison, check.limit) == (metric.comparison, limit)
    return has_limit and check.estimate in (estimate, other or estimate)


def _missing_checks(
    candidate: Candidate, checks: list[Check], gate: Gate, audit: Audit
) -> Iterator[str]:
    """Describe each check that the gate calls for and that is not among a candidate's `checks`."""
    made, groupings = {(check.name, check.grouping) for check in checks}, candidate.groupings
    for metric, name in judging.limits_to_check(gate, candidate, has_groups=bool(groupings)):
        if (metric.key, name) not in made:
            yield f"{candidate.name} lacks a check of {metric.key}"
        if name is not None and (gap := groupings[name].small_group_gaps.get(metric.name)):
            _, limit = gate.threshold(metric, candidate, audit.setup)
            fails = judging.interval_verdict(gap.estimate, metric.comparison, limit) == "fail"
            breaks = not judging.meets(gap.estimate.value, metric.comparison, limit)
            counts = breaks if audit.gate_version > 1 else fails
            if counts and all(check.estimate != gap.estimate for check in checks):
                yield f"{candidate.name} lacks a small group's check of {metric.key}"
