"""From a gate or a budget to a plan that has been judged on rows that it never saw.

The designer's sequence of plans, from much ε to none, is fixed by the design rows. The last plan
before the first miss is therefore wrongly accepted with half of the audit's error rate at most,
which leaves the other half to be shared by the sequences that follow if the first gives no plan.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ldpaudit.attach import provenance
from ldpaudit.attach.people import refuse_rare_categories
from ldpaudit.errors import InputError
from ldpaudit.gate.judging import breaks_limit, margin, times_the_rows
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.chunks import Evaluator
from ldpaudit.inference.stage import audit_rules
from ldpaudit.mechanisms import Categorical
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.catalogue.recall import RECALL_LOSS
from ldpaudit.numerics import stream
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.parallel.pool import one_thread
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import Part
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.rule import plan_rules
from ldpaudit.progress import Progress
from ldpaudit.schema.result import Check, DesignedOption, Option, PlanPoint
from ldpaudit.schema.settings import Design, Settings
from ldpaudit.search.cells import FEWEST_ROWS
from ldpaudit.search.constraints import Constraints
from ldpaudit.search.designers import ColumnDesigner, Designer, JointDesigner
from ldpaudit.search.recommend import plan_lines
from ldpaudit.search.split import design_rows
from ldpaudit.search.trials import (
    TARGET_KEYS,
    binding,
    has_target,
    is_blocked,
    obstacle,
    option_of,
    unmet_targets,
)
from ldpaudit.stage import evidence_of, refuse_arrays

_STEP, _STEPS = "Designing a plan", 8
_FEW_CELLS = 10
_TIMES_THE_ROWS = 10
_UNCONFIRMED = {"meets_targets": False, "verdict": "inconclusive"}


@dataclass(frozen=True)
class Designed:
    option: DesignedOption | None
    note: str | None
    """Why there is none, or which rows the plan lacks to be confirmed."""
    tried: list[PlanPoint]


def _times_the_rows(check: Check) -> float:
    return times_the_rows(check.estimate, check.limit) if check.estimate else math.inf


def _rows_needed(chosen: Option, first: Option) -> str:
    check = max(unmet_targets(chosen) or unmet_targets(first), key=_times_the_rows)
    where = f" by {check.grouping}" if check.grouping else ""
    return (
        "The plan's estimates meet the limits, but there are too few test rows to confirm "
        f"{check.name}{where}, so it is inconclusive. {check.note}"
    )


class PlanSearch:
    def __init__(
        self,
        evaluator: Evaluator,
        settings: Settings,
        hashes: Mapping[str, str | None],
        gate: Gate | None,
        options: Design,
        progress: Progress,
    ) -> None:
        """With no gate, a plan is steered by the average utility alone."""
        subject = evaluator.subject
        if options.epsilon is None and not has_target(gate):
            raise InputError(f"A design needs `epsilon`, or a gate that sets one of {TARGET_KEYS}.")
        refuse_arrays(subject)
        if not any(domain.collect for domain in subject.domains.values()):
            raise InputError("No private column is collected, so there is nothing to design.")
        refuse_rare_categories(subject)
        self._settings, self._gate, self._options, self._progress = (
            settings,
            gate or Gate(),
            options,
            progress,
        )
        self._columns, self._done = columns_of(subject.domains), 0
        self._rows = rows = design_rows(subject, settings)
        self._judges = [self._judge(settings.audit.confidence)]
        self._setup = provenance.setup(rows.judging, settings)
        self._most = min(options.epsilon or math.inf, self._gate.most_epsilon(self._setup))
        if options.epsilon and self._gate.is_advisory(TOTAL_EPSILON):
            self._most = options.epsilon  # A default never overrules the total that was asked for.
        self._origin = provenance.origin(
            "design", subject.model, hashes, design_rows=len(rows.designing.test), split=rows.split
        )
        self._steering = gate
        progress(_STEP, 0, _STEPS)

    def _judge(self, confidence: float) -> tuple[Evaluator, Settings]:
        audit = self._settings.audit.model_copy(update={"confidence": confidence})
        evaluator = Evaluator(self._rows.judging, audit.seed, confidence, None)
        return evaluator, replace(self._settings, audit=audit)

    def _designer(self, constant: Sequence[str], made_up: bool) -> Designer:
        subject = self._rows.designing
        together = self._options.joint or sum(d.collect for d in subject.domains.values()) == 1
        evidence, judging = evidence_of(self._settings), self._rows.judging.people
        return (JointDesigner if together else ColumnDesigner)(
            subject,
            constant,
            lambda some: Constraints(some, self._steering, evidence, judging),
            stream(self._settings.audit.seed, "design"),
            self._advance,
            made_up=made_up,
        )

    def _advance(self) -> None:
        self._done = min(self._done + 1, _STEPS - 1)
        self._progress(_STEP, self._done, _STEPS)

    def _judged(self, parts: list[Part]) -> Option:
        plan = Plan.of(self._columns, parts, self._origin, self._setup.collections)
        rule_set, found = plan_rules(plan, self._rows.judging.domains), []
        for evaluator, settings in self._judges:
            (candidate,), _ = audit_rules(evaluator, settings, [rule_set], Work())
            found.append(option_of(candidate, self._gate, self._setup, plan_lines(self._gate)))
            if not found[-1].meets_targets:
                break
        if found[-1].meets_targets:
            return found[0]
        # The figures are those that an audit gives, also where a stricter judge refused the plan.
        refusal = {key: getattr(found[-1], key) for key in (*_UNCONFIRMED, "checks", "findings")}
        return found[0].model_copy(update=refusal)

    def _attempts(self) -> list[tuple[list[str], bool]]:
        """For each sequence, the columns that it holds constant, and whether it makes up rows."""
        if self._has_target_on_labels:
            kinds = [False, True]
        elif self._options.epsilon:
            kinds = [False]
        else:  # Made-up rows give the better cells, but only real labels can steer recall.
            limits_recall = self._gate.limit(RECALL_LOSS) is not False
            kinds = [False, True] if limits_recall else [True, False]
        # Where responses differ in a group's column, a high-risk answer can decode to one race.
        grouped = {
            name for partition in self._rows.judging.partitions for name in partition.columns
        }
        collected = {
            name: domain for name, domain in self._rows.judging.domains.items() if domain.collect
        }
        groups = [
            name
            for name, domain in collected.items()
            if isinstance(domain, Categorical) and grouped & {name, *domain.indicators}
        ]
        constants = [groups, []] if 0 < len(groups) < len(collected) else [[]]
        return [(constant, made_up) for constant in constants for made_up in kinds]

    def _first_accepted(self) -> tuple[list[Option], Option | None]:
        first, *later = self._attempts()
        tried, chosen = self._search(*first)
        if len(later) > 1:  # They share the half of the error rate that the first one leaves.
            self._judges.append(self._judge(1 - (1 - self._settings.audit.confidence) / len(later)))
        for constant, made_up in later:
            if chosen and chosen.meets_targets:
                break
            if chosen and made_up != first[1] and not self._has_target_on_labels:
                continue  # That plan lacks only test rows.
            again, other = self._search(constant, made_up)
            if other and (other.meets_targets or not chosen):
                tried, chosen = again, other
        return tried, chosen

    def run(self) -> Designed:
        # The last bits of a matrix product depend on the number of threads.
        with one_thread("blas"):
            tried, chosen = self._first_accepted()
        self._progress(_STEP, _STEPS, _STEPS)
        by_total = {own.epsilon_total: own for own in tried}
        points = [
            PlanPoint(
                epsilon_total=total, utility=own.utility.average, meets_targets=own.meets_targets
            )
            for total, own in sorted(by_total.items())
        ]
        if chosen is None:
            return Designed(None, self._how_near(tried), points)
        option = DesignedOption(
            **dict(chosen),
            design_rows=len(self._rows.designing.test),
            designed_on="test" if self._rows.split else "train",
            held_out_rows=self._rows.judging.row_count,
        )
        is_confirmed = chosen.meets_targets or self._options.epsilon
        return Designed(option, None if is_confirmed else _rows_needed(chosen, tried[0]), points)

    @property
    def _has_target_on_labels(self) -> bool:
        keys = {figure.key for figure in self._gate.targets()}
        return bool(keys & {"max_accuracy_loss", "min_accuracy", "max_recall_loss"})

    def _search(self, constant: Sequence[str], made_up: bool) -> tuple[list[Option], Option | None]:
        designer = self._designer(constant, made_up)
        if not self._options.epsilon:
            return self._descend(designer)
        tried = [self._judged((designer.best if self._most else designer.dearest)(self._most))]
        while tried[-1].epsilon_total:
            tried.append(self._judged(designer.cheaper(finely=False)))
        return tried, tried[0]

    def _descend(self, designer: Designer) -> tuple[list[Option], Option | None]:
        """All that were tried, and the answer. Those after the first miss fill in the curve."""
        tried = [self._judged(designer.dearest(self._most))]
        # A check that even the first plan cannot settle lacks rows. It is held to its estimate,
        # with room enough for a larger test set to settle it.
        patience = {
            (check.name, check.grouping): max(_TIMES_THE_ROWS, _times_the_rows(check))
            for check in unmet_targets(tried[0])
        }

        def holds(check: Check) -> bool:
            most = patience.get((check.name, check.grouping), 0)
            return not breaks_limit(check) and _times_the_rows(check) <= most

        chosen, unbroken = None, True
        while True:
            unbroken = unbroken and all(map(holds, unmet_targets(tried[-1])))
            if unbroken and not is_blocked(tried[-1]):
                chosen = tried[-1]
            elif chosen:  # Advisory checks promise no error rate, so the first plans may miss them.
                unbroken = False
            if not tried[-1].epsilon_total:
                break
            tried.append(self._judged(designer.cheaper(finely=unbroken)))
            if len(tried) % 10 == 0:
                self._advance()
        # A fixed sequence that stops at its first plan confirms none of the later ones.
        return tried, chosen.model_copy(update=_UNCONFIRMED) if chosen and patience else chosen

    def _how_near(self, tried: list[Option]) -> str:
        def room(option: Option) -> list[float]:
            """By how much it misses the required checks, and then the advisory ones."""
            missed = [check for check in binding(option.checks) if check.verdict != "pass"]
            rooms = [(c.advisory, margin(c.estimate, c.comparison, c.limit)) for c in missed]
            return [min((r for a, r in rooms if a == kind), default=0) for kind in (False, True)]

        missed = [own for own in tried if not own.meets_targets]
        note = obstacle(max(missed, key=room), tried[0].epsilon_total, self._rows.judging.row_count)
        if (rows := len(self._rows.designing.test)) < _FEW_CELLS * FEWEST_ROWS:
            note += (
                f" A cell needs {FEWEST_ROWS} design rows, and there are only {rows}. Add test "
                "rows, or give a training set."
            )
        return note
