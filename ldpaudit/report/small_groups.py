"""Keeps groups of under ten people out of everything that is rendered from a result.

An audit pools such groups before it measures anything. But a stored `result.json` can come from
anywhere and is always opened whole, so every output applies this guard before it shows anything.
"""

import re

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Check

_UNNAMED = f"a group of under {FEW_PEOPLE} people"
_NOT_SHOWN = f"It concerns {_UNNAMED}, so only result.json has the details."


def has_tiny_groups(audit: Audit) -> bool:
    """Whether the result describes a group or a class of under ten, so that no PDF may hold it."""
    advice = audit.advice
    options = audit.without, audit.recommendation, audit.design, advice.closest
    candidates = [*audit.candidates, *filter(None, options), *advice.without_column.values()]
    groups = [group for c in candidates for g in c.groupings.values() for group in g.groups]
    classes = [c.classes for c in candidates] + [group.classes or {} for group in groups]
    has_tiny_class = any(recall.rows < FEW_PEOPLE for each in classes for recall in each.values())
    return has_tiny_class or any(group.has_under(FEW_PEOPLE) for group in groups)


def without_tiny_groups(audit: Audit) -> Audit:
    """Copy the result with the same verdicts, but with no name or number of such a group.

    A result that has no such group is returned as it is.
    """
    groupings = audit.candidates[0].groupings if audit.candidates else {}
    tiny = {
        name: {group.name for group in grouping.groups if group.has_under(FEW_PEOPLE)}
        for name, grouping in groupings.items()
    }
    if not (names := sorted(set().union(*tiny.values()), key=len, reverse=True)):
        return audit
    mention = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, names))})(?!\w|\.\d)")

    def candidate_to_show(candidate: Candidate) -> Candidate:
        shown = {}
        for name, grouping in candidate.groupings.items():
            groups = [group for group in grouping.groups if group.name not in tiny[name]]
            gaps = grouping.small_group_gaps.items()
            kept = {figure: gap for figure, gap in gaps if tiny[name].isdisjoint(gap.groups)}
            shown[name] = grouping.model_copy(update={"groups": groups, "small_group_gaps": kept})
        return candidate.model_copy(update={"groupings": shown})

    def check_to_show(check: Check) -> Check:
        if not (hidden := tiny.get(check.grouping or "")):
            return check
        is_tiny_gap = (gap := audit.small_group_gap_of(check)) and hidden & set(gap.groups)
        if is_tiny_gap or mention.search(check.note):
            return check.model_copy(update={"estimate": None, "note": _NOT_SHOWN})
        return check

    labels = {f"{name} = {group}" for name, groups in tiny.items() for group in groups}
    advisory = [name for name in audit.advisory if name.partition(", class ")[0] not in labels]
    changes: dict[str, object] = {
        "inference": list(map(candidate_to_show, audit.inference)),
        "training": list(map(candidate_to_show, audit.training)),
        "checks": list(map(check_to_show, audit.checks)),
        "unsettled": list(map(check_to_show, audit.unsettled)),
        "advisory": advisory + [_UNNAMED] * (advisory != audit.advisory),
    }
    if (option := audit.recommendation) and any(name in option.toml for name in names):
        changes["recommendation"] = option.model_copy(update={"toml": f"# {_NOT_SHOWN}"})
    return audit.model_copy(update=changes)
