"""The design: a plan made for the model, and judged on rows that it never saw.

This module proposes plans to the fixed-sequence test. A designer makes each sequence, from much ε
down to none, out of the design rows alone. If the first sequence gives no plan, others follow: with
made-up rows, and with responses that may differ in a group's column. The first sequence has half of
the audit's error rate, and those that follow share the other half. Each is fixed without the
judging rows, so the answer has the audit's confidence.

A plan is accepted when every target passes and no other check fails. At first, a private column
that is also a group has one constant in all responses, so that a high-risk response does not decode
to one race. Made-up rows come first where no limit needs the true labels, and otherwise second.

A plan that asks has one sequence. If that gives no plan, the sequences of fixed plans follow, only
so that the note can say whether one of them would do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import tomlkit

from ldpaudit.attach import provenance
from ldpaudit.attach.asking import input_record
from ldpaudit.attach.people import refuse_rare_categories
from ldpaudit.domains import Categorical
from ldpaudit.errors import InputError
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.analysis import check_can_ask
from ldpaudit.inference.stage import Evaluator
from ldpaudit.mechanisms.rule_set import PLAN, plan_rules
from ldpaudit.numerics import stream
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.parallel.pool import one_thread
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import Part
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.questions import Questions
from ldpaudit.progress import Progress
from ldpaudit.schema.result import DesignedOption, Option, PlanPoint
from ldpaudit.schema.settings import Design, Settings
from ldpaudit.search import fixed_sequence
from ldpaudit.search.cells import FEWEST_ROWS
from ldpaudit.search.designers import ColumnDesigner, Designer, JointDesigner
from ldpaudit.search.fixed_sequence import TARGET_KEYS, FixedSequenceTest, Proposal, unmet_targets
from ldpaudit.search.linear_program import Constraints
from ldpaudit.search.questions import QuestionDesigner
from ldpaudit.search.split import design_rows
from ldpaudit.stage import ASKS_NO_SCORES, evidence_of, refuse_arrays

_STEP_NAME, _STEPS = "Designing a plan", 8
_FEW_CELLS = 10
_Tested = tuple[list[Option], Option | None]


@dataclass(frozen=True)
class Designed:
    """The outcome of a design."""

    option: DesignedOption | None = None
    note: str | None = None
    """Why there is no plan, or which rows the plan lacks to be confirmed."""
    tried: list[PlanPoint] = field(default_factory=list)
    """The utility of the plans in the sequence, by rising ε."""


def check_design(options: Design, gate: Gate) -> None:
    """Refuse the settings that a plan which asks cannot follow."""
    keys = [metric.key for metric in gate.metrics() if metric.needs_scores]
    problems = [f"The gate's {key} cannot be judged with `ask`: {ASKS_NO_SCORES}" for key in keys]
    if not options.joint:
        problems.insert(0, "`ask` puts one question about all columns, so `joint` cannot be false.")
    if problems and options.enabled and options.ask:
        raise InputError(*problems)


@dataclass
class PlanSearch:
    """Finds the plan with the least ε that the gate accepts, or the best one at a given ε."""

    evaluator: Evaluator
    settings: Settings
    hashes: Mapping[str, str | None]
    steering: Gate | None
    """With no gate, the average utility alone steers the plan."""
    options: Design
    progress: Progress

    def __post_init__(self) -> None:
        """Refuse what cannot be designed, and split the rows."""
        subject, settings, options = self.evaluator.subject, self.settings, self.options
        self._gate, self._done = self.steering or Gate(), 0
        if options.epsilon is None and not self._gate.targets():
            raise InputError(f"A design needs `epsilon`, or a gate that sets one of {TARGET_KEYS}.")
        check_design(options, self._gate)
        if options.ask:
            check_can_ask(subject)
        refuse_arrays(subject)
        self._collected = {name: d for name, d in subject.domains.items() if d.collect}
        if not self._collected:
            raise InputError("No private column is collected, so there is nothing to design.")
        refuse_rare_categories(subject)
        self._columns = columns_of(subject.domains)
        self._designing, self._judging, split = design_rows(subject, settings)
        setup = provenance.setup(self._judging, settings)
        held_out = Evaluator(self._judging, settings.audit.seed, settings.audit.confidence, None)
        self._test = FixedSequenceTest(held_out, settings, self._gate, setup, Work())
        self._most = self._gate.most_epsilon(setup, options.epsilon)
        self._has_target_on_labels = any(metric.uses_labels for metric in self._gate.targets())
        rows = {"design_rows": len(self._designing.test), "split": split}
        inputs = input_record(subject) if options.ask else {}
        self._origin = provenance.origin("design", subject.model, self.hashes, **rows, **inputs)

    def run(self) -> Designed:
        """Design the plans and test them."""
        self.progress(_STEP_NAME, 0, _STEPS)
        # The last bits of a matrix product depend on the number of threads.
        with one_thread("blas"):
            if self.options.ask:
                tried, chosen = self._test_sequence(QuestionDesigner, [], False)
            else:
                tried, chosen = self._first_accepted()
            rival = self._about_a_fixed_plan() if self.options.ask and not chosen else ""
        self.progress(_STEP_NAME, _STEPS, _STEPS)
        points = [
            PlanPoint(epsilon_total=total, utility=o.utility.average, meets_targets=o.meets_targets)
            for total, o in sorted({option.epsilon_total: option for option in tried}.items())
        ]
        if chosen is None:
            return Designed(None, self._explain_miss(tried) + rival, points)
        option = DesignedOption(
            **dict(self._test.with_scores(chosen)),
            design_rows=len(self._designing.test),
            designed_on="test" if self._origin.split else "train",
            held_out_rows=self._judging.row_count,
        )
        if chosen.meets_targets or self.options.epsilon:
            return Designed(option, None, points)
        unmet = unmet_targets(chosen) or unmet_targets(tried[0])
        check = max(unmet, key=fixed_sequence.rows_needed)
        where = f" by {check.grouping}" if check.grouping else ""
        note = (
            "The plan's estimates meet the limits, but there are too few test rows to confirm "
            f"{check.name}{where}, so it is inconclusive. {check.note}"
        )
        return Designed(option, note, points)

    def _attempts(self) -> list[tuple[list[str], bool]]:
        """List the sequences: each one's constant columns, and whether it makes up rows."""
        # Made-up rows give the better cells, but only real rows can steer a limit on the labels.
        needs_labels = any(m.is_target and m.uses_labels for m in self._gate.metrics())
        made_up = [False, True] if needs_labels else [True, False]
        if self.options.epsilon and not self._has_target_on_labels:
            made_up = [False]
        # Where responses differ in a group's column, a high-risk answer can decode to one race.
        grouped = {name for partition in self._judging.partitions for name in partition.columns}
        groups = [
            name
            for name, domain in self._collected.items()
            if isinstance(domain, Categorical) and grouped & {name, *domain.indicators}
        ]
        constants = [groups, []] if 0 < len(groups) < len(self._collected) else [[]]
        return [(constant, makes_up) for constant in constants for makes_up in made_up]

    def _first_accepted(self) -> _Tested:
        """Test sequences until one gives a plan. Return that sequence's audits, and its answer."""
        first, *later = self._attempts()
        kind = JointDesigner if self.options.joint or len(self._collected) == 1 else ColumnDesigner
        tried, chosen = self._test_sequence(kind, *first)
        if len(later) > 1:
            self._test = self._test.shared_by(len(later))
        for constant, made_up in later:
            if chosen and chosen.meets_targets:
                break
            if chosen and made_up != first[1] and not self._has_target_on_labels:
                continue  # The chosen plan lacks only test rows.
            tried_next, answer = self._test_sequence(kind, constant, made_up)
            if answer and (answer.meets_targets or not chosen):
                tried, chosen = tried_next, answer
        return tried, chosen

    def _about_a_fixed_plan(self) -> str:
        """Say whether a fixed plan meets the targets that no plan that asks has met."""
        fixed = self._first_accepted()[1]
        if fixed is None:
            return " No fixed plan meets them either."
        how = "it meets them" if fixed.meets_targets else "its estimates meet them"
        where = f"{how} at a total ε of {fixed.epsilon_total:.3g}"
        return f" A fixed plan does better: {where}. Design without `ask` to get it."

    def _test_sequence(self, kind: type[Designer], constant: list[str], made_up: bool) -> _Tested:
        """Return the audits of one designer's plans, and the plan that is chosen among them."""
        evidence, rng = evidence_of(self.settings), stream(self.settings.audit.seed, "design")
        constraints = partial(Constraints, self.steering, evidence, self._judging.people)
        designer = kind(self._designing, constant, made_up, constraints, rng, self._advance)
        tried: list[Option] = []
        path = tomlkit.item("plan.json").comment("once it is copied beside audit.toml")
        lines = fixed_sequence.config_lines({"plan": path}, self._gate, PLAN, None)

        def propose(rules: list[Part] | Questions) -> Proposal:
            plan = Plan.of(self._columns, rules, self._origin, self._test.setup.collections)
            proposal = Proposal(plan_rules(plan, self._judging.domains), lambda: lines)
            tried.append(self._test.audit(proposal))
            if len(tried) % 10 == 0:
                self._advance()
            return proposal

        def sequence(first: Proposal) -> Iterator[Proposal]:
            yield first
            while tried[-1].epsilon_total:
                yield propose(designer.next_plan(small_step=True))

        spends_all = bool(self.options.epsilon and self._most)
        plans = sequence(propose(designer.first_plan(self._most, spends_all=spends_all)))
        chosen = tried[0] if self.options.epsilon else self._test.run(plans)
        # The remaining plans only fill in the report's curve of utility against ε.
        while tried[-1].epsilon_total:
            propose(designer.next_plan(small_step=False))
        return tried, chosen

    def _advance(self) -> None:
        self._done = min(self._done + 1, _STEPS - 1)
        self.progress(_STEP_NAME, self._done, _STEPS)

    def _explain_miss(self, tried: list[Option]) -> str:
        missed = [option for option in tried if not option.meets_targets]
        closest = max(missed, key=fixed_sequence.worst_margins)
        note = fixed_sequence.explain_miss(closest, tried[0].epsilon_total, self._judging.row_count)
        if (rows := len(self._designing.test)) < _FEW_CELLS * FEWEST_ROWS:
            note += (
                f" A cell needs {FEWEST_ROWS} design rows, and there are only {rows}. Add test "
                "rows, or give a training set."
            )
        return note
