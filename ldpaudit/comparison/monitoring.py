"""`monitor`: whether the responses that were collected are still those that an audit expects.

The measure of drift is the least share of people who must have changed. Take any set of a part's
responses. One person who moves to another cell changes their chance of sending one of them by at
most some amount, the set's reach. So if the set's share has moved by g, at least g / reach of the
people have changed. The drift is the largest such bound. For randomized response it is the total
variation distance between the two populations.

Both shares come from samples, and get Wilson's limits, which are combined as Newcombe (1998) does.
A fail needs one lower limit over the tolerance, so those have a Bonferroni correction. A pass needs
every upper limit within it, which takes no correction.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammaln, ndtri, ndtri_exp

from ldpaudit.clients.export import audited_plan
from ldpaudit.comparison.comparing import Comparison, Source, check_tolerance, opened
from ldpaudit.comparison.matching import Difference
from ldpaudit.data.collected import Collection, read_collection
from ldpaudit.data.columns import MISSING, match, typed_column
from ldpaudit.data.groups import FEW_PEOPLE, MISSING_GROUP, banded
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.metrics.intervals import wilson_reach
from ldpaudit.numerics import Floats, Ints
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.questions import Questions
from ldpaudit.schema.candidates import Candidate, ExpectedResponses
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted

_ALPHA = 0.05
_Z = -ndtri(_ALPHA / 2)
_MOST_RESPONSES_IN_ALL_SETS = 12
_ONLY_DECISIONS = (
    "This plan asks, so a change shows only where it alters who is asked or what they answer. "
    "More people than that may have other private values."
)
_Groups = list[ExpectedResponses]
_Limits = tuple[float, float, float] | None
"""An estimate with its lower and upper limit, or None where there are too few responses."""


def monitor(
    result: Source, collected: Any, tolerance: float = 0.05, **reading: Any
) -> "Monitoring":
    """Find out whether a collection has drifted from the audit of its plan.

    It needs neither the model nor raw values. Overall and in each group, it works out the least
    share of people who must have changed to explain the responses. It fails where that is surely
    over `tolerance`, passes where it is surely within, and is otherwise inconclusive. A pass means
    only that the responses show no drift.

    Parameters
    ----------
    result : Result or path
        The audit of the plan that was deployed.
    collected : DataFrame, other table, or path
        A row for each response, with `response_0` and so on, `question` if the plan asks, and any
        of the audit's public group columns. A path may be a folder of Parquet files.
    tolerance : float, default 0.05
        The share of people who may have changed, from 0 to 1.
    **reading
        How to read a file, such as `separator` or `encoding`, as for `Auditor`.

    Returns
    -------
    Monitoring
        It has the verdict, the exit code, the table and the files of a `Comparison`.

    Examples
    --------
    >>> import pandas as pd
    >>> from ldpaudit import Inference
    >>> plan = auditor.plan("rr", epsilon=4)
    >>> audited = auditor.run(Inference(plan=plan))
    >>> broken_client = pd.DataFrame({"response_0": [0] * 5000})
    >>> monitor(audited, broken_client).verdict
    'fail'
    """
    problems = Problems()
    check_tolerance(tolerance, problems)
    with problems.collect():
        audit, options = opened(result, "result"), ReadOptions(**reading)
        candidate = _deployed(audit)
    problems.raise_if_any()
    plan, expected = audited_plan(candidate, "the result"), candidate.expected_responses or []
    public = {n: group.bands.get(n, ()) for group in expected for n in group.public_columns}
    collection = read_collection(plan, collected, public, options)
    notes = [f"The audit's verdict was {audit.verdict}."] * (audit.verdict != "pass")
    if absent := [name for name in public if not collection.table.has(name)]:
        notes.append(f"The table has no {listing(absent)}, so those groups were not compared.")
    expected = [group for group in expected if set(group.public_columns).isdisjoint(absent)]
    if plan.questions:
        notes.append(_ONLY_DECISIONS)
    rows: list[Difference] = [*_Judge(expected, collection, audit.advisory, tolerance).drifts(plan)]
    rows.sort(key=lambda row: (row.verdict != "fail", not row.blocks_pass, row.verdict == "pass"))
    return Monitoring(audit.title, float(tolerance), 1, rows, notes, int(collection.counts.sum()))


def _deployed(audit: Audit) -> Candidate:
    """Find the plan that the audit judged, or else the one that it measured."""
    plans = [candidate for candidate in audit.candidates if candidate.plan]
    plans = [candidate for candidate in plans if audit.checks_of(candidate)] or plans
    if not plans or any(candidate.plan != plans[0].plan for candidate in plans):
        remedy = 'Name the plan that you deployed, as plan = "..." in [inference], and audit again.'
        raise InputError(f"The result covers {'several plans' if plans else 'no plan'}. {remedy}")
    if not plans[0].expected_responses:
        remedy = "Audit again with this release, on test rows that are not already randomised."
        raise InputError(f"The result does not hold the responses that it expects. {remedy}")
    return plans[0]


@dataclass(frozen=True, kw_only=True)
class Drift(Difference):
    """One part's responses in one group. `worse_by` is the least share who must have changed."""

    is_required: bool

    @property
    def blocks_pass(self) -> bool:
        return self.verdict == "inconclusive" and self.is_required


@dataclass
class _Judge:
    """Compares a collection with what the audit expects of each group. The first is everyone."""

    expected: _Groups
    collection: Collection
    advisory: list[str]
    tolerance: float

    def drifts(self, plan: Plan) -> Iterator[Drift]:
        """Judge each part that sends anything, in each group."""
        collection = self.collection
        parts = {n: part.chances for n, part in enumerate(plan.parts) if len(part.responses) > 1}
        for _, listed in itertools.groupby(self.expected, lambda group: group.columns):
            codes = _group_codes(collection, groups := list(listed))
            if asks := plan.questions:
                parts = {0: _outcome_chances(asks, groups[0].is_asked)}
                codes[groups[0].is_asked & (collection.outcomes[:, 0] < len(asks.classes))] = -1
            for number, chances in parts.items():
                totals = collection.totals(number, chances.shape[1], codes, len(groups))
                name, tests = plan.response_names[number], len(parts) * len(self.expected)
                for group, counts in zip(groups, totals, strict=True):
                    limits = least_change(chances, group, number, counts, tests)
                    yield self._judged(name, group, int(counts.sum()), limits)

    def _judged(self, name: str, group: ExpectedResponses, count: int, limits: _Limits) -> Drift:
        """Give its verdict to a group that has sent `count` responses.

        A group must pass unless the gate left it advisory, or its test rows are so few that no
        number of responses is likely to do. It can fail all the same. It also blocks a pass if it
        has surely drifted and its estimate is over the tolerance, or if most of it is absent.
        """
        grouping, values = " & ".join(group.columns) or None, " & ".join(group.values) or None
        pairs, most = zip(group.public_columns, group.values, strict=False), self.tolerance
        who = ", ".join([*map(" = ".join, pairs), *["those asked"] * group.is_asked]) or "all"
        has_rows = 2 * _Z * 0.5 / np.sqrt(group.people) + group.step <= most
        due = int(self.collection.counts.sum() * group.people / self.expected[0].people)
        is_absent = due >= 5 * max(count, FEW_PEOPLE)
        is_binding = has_rows and " & ".join(group.public_columns) not in self.advisory
        is_required = not values or is_absent or is_binding
        absence = f" About {due:,} were due, so check how the table spells this group." * is_absent
        row = partial(Drift, kind="figure", name=name, grouping=grouping, group=values)
        if limits is None:
            message = f"{name}, {who}: the table has under {FEW_PEOPLE} such responses.{absence}"
            return row(verdict="inconclusive", message=message, is_required=is_required)
        value, lower, upper = limits
        return row(
            verdict="fail" if lower > most else "pass" if upper <= most else "inconclusive",
            worse_by=value,
            worse_by_lower=lower,
            worse_by_upper=upper,
            message=f"{name}, {who}: the least share of people who must have changed is "
            f"{value:.3f} ({lower:.3f} to {upper:.3f}), from {counted(count, 'response')} and "
            f"about {group.people:,} people in the audit.{absence}",
            is_required=is_required or (lower > 0 and value > most),
        )


def _outcome_chances(questions: Questions, is_asked: bool) -> Floats:
    """Give the extremes of one person's chances of each outcome, under a plan that asks.

    Other public inputs can move a person from any outcome to any other. But between two classes,
    someone who is asked can change only from one true answer to the other.
    """
    if not is_asked or len(questions.classes) > 2:
        return np.eye(2 * len(questions.classes))
    true, other = questions.weights
    return np.array([[0, 0, true, other], [0, 0, other, true]]) / (true + other)


def _group_codes(collection: Collection, groups: _Groups) -> Ints:
    """Find each row's place among the groups of one grouping, or -1 where it is in none."""
    table, found, wanted = collection.table, [], []
    for place, name in enumerate(groups[0].public_columns):
        if name in groups[0].bands:
            positions, texts = banded(table, name, groups[0].bands[name])
        else:
            texts = sorted({group.values[place] for group in groups} - {MISSING_GROUP})
            positions = match(typed_column(table, name, codes_as_text=True), texts)
        known: Mapping[str, int] = {MISSING_GROUP: MISSING} | {t: at for at, t in enumerate(texts)}
        found.append(positions)
        wanted.append([known[group.values[place]] for group in groups])
    if not found:
        return np.zeros(len(collection.counts), dtype=np.intp)
    return pd.MultiIndex.from_arrays(wanted).get_indexer(pd.MultiIndex.from_arrays(found))


def _response_sets(gaps: Floats) -> Floats:
    """Give the sets of responses to test, as rows of 0 and 1, with at most half of them in each.

    They are all such sets where that is few, and otherwise those that rose most or fell most.
    """
    count = len(gaps)
    if count <= _MOST_RESPONSES_IN_ALL_SETS:
        sets = np.array(list(itertools.product((0.0, 1.0), repeat=count)))[1:]
        return sets[sets.sum(axis=1) <= count / 2]
    ranks = np.array([gaps.argsort().argsort(), (-gaps).argsort().argsort()])
    return (ranks[:, None] <= np.arange(count // 2)[:, None]).reshape(-1, count) * 1.0


def _wilson_errors(share: Floats, people: float, z: Any) -> list[Floats]:
    """How far below and above a sample's share the population's may be."""
    return [wilson_reach(room, share * (1 - share), people, z, 1) for room in (share, 1 - share)]


def least_change(
    chances: Floats, group: ExpectedResponses, part: int, counts: Floats, tests: int
) -> _Limits:
    """Estimate the least share of people who have changed, with its lower and upper limit.

    `chances` is by cell and response, and `counts` says how often the group sent each response of
    the part. The lower limits of so many `tests` hold together. There is no estimate from fewer
    than ten responses.
    """
    if (total := counts.sum()) < FEW_PEOPLE:
        return None
    expected, people = np.array(group.shares[part]), group.people
    sets = _response_sets(counts / total - expected)
    by_cell, sizes, count = sets @ chances.T, sets.sum(axis=1), len(counts)
    least, reach = by_cell.min(axis=1), np.maximum(np.ptp(by_cell, axis=1), 1e-9)
    observed, audited = (sets @ counts / total).clip(0, 1), sets @ expected
    rounding = sets @ np.ptp(chances, axis=0) * group.step / 2
    gap = observed - audited

    def errors(z: Any) -> tuple[Floats, Floats]:
        """How much smaller and larger than it looks each gap may be."""
        collected = _wilson_errors(observed, total, z)
        # People's chances lie within the reach, and vary most if all are at one of its ends.
        tested = _wilson_errors(((audited - least) / reach).clip(0, 1), people, z)
        below, above = (
            np.hypot(a, reach * b) for a, b in zip(collected, tested[::-1], strict=True)
        )
        return np.where(gap > 0, [below, above], [above, below]) + rounding

    # Every size of set gets the same part of the error rate, to share among all sets of that size.
    log_sets = gammaln(count + 1) - gammaln(sizes + 1) - gammaln(count - sizes + 1)
    corrected = -ndtri_exp(np.log(_ALPHA / 2 / tests / (count // 2)) - log_sets)
    ends = abs(gap), abs(gap) - errors(corrected)[0], abs(gap) + errors(_Z)[1]
    # A set that hardly depends on the cell would turn noise into drift, so its reach is raised.
    scale = np.maximum(reach, reach.max() / 2)
    value, lower, upper = (np.array(ends) / scale).max(axis=1).clip(0, 1).tolist()
    return value, lower, upper


@dataclass(frozen=True, repr=False)
class Monitoring(Comparison):
    """How a collection differs from its audit. `monitor` returns it.

    It is a `Comparison` whose rows are the plan's parts in each group, and whose files are
    `monitor.md`, `monitor.html` and `monitor.xml`.
    """

    noun, stem = "Monitoring", "monitor"
    purpose = "Collected responses against their audit"

    responses: int = 0

    def summary(self) -> list[str]:
        """Give the reason for the verdict, and say what it does not show."""
        change = f"over {100 * self.tolerance:g}% of the people have changed"
        reason = {
            "fail": f"Surely {change}, or the client does not follow the plan. Run ldpaudit "
            "verify on the client that you ship. If it passes, audit again on fresh test rows.",
            "inconclusive": f"The responses do not settle whether {change}. This is not a pass. "
            "Collect more of them, audit on more test rows, or raise the tolerance.",
            "pass": "The responses show no drift. A pass means only that: changes that leave the "
            "responses as they are, such as in the labels or within a cell, cannot be seen.",
        }[self.verdict]
        return [reason, f"Compared {counted(self.responses, 'response')} with the audit."]

    def sections(self) -> list[tuple[str, list[str]]]:
        """Give the heading and the lines of each list."""
        too_few = [row.message for row in self.unsettled if not row.blocks_pass]
        overall = [row.message for row in self.rows if row.verdict == "pass" and not row.group]
        return [
            ("Drift", [row.message for row in self.regressions]),
            ("Not settled", [row.message for row in self.unsettled if row.blocks_pass]),
            ("Within the tolerance, over everyone", overall),
            ("Too few to confirm, and not counted", too_few),
            ("Notes", self.changes),
        ]
