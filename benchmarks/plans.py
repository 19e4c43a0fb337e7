"""A designed plan's total ε against the best standard mechanism's, and the time of a design.

The plan and the recommendation, which may use constants, see the same 4,000 test rows (2,555 for
stroke) and no training set. Both must meet the task's `min_utility` and `min_class_utility = 0.8`,
with the default limits on recall and ε off, and are then checked on fresh rows. One more case has
`max_auc_loss = 0.02` as its only target, for the demo's model. There the training rows design,
8,000 test rows judge, and scikit-learn checks the plan on the other 8,281.
"""

import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import joblib
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.figure import Figure
from benchmarks.plan_tasks import Task, tasks, with_five_columns
from ldpaudit import Auditor, Categorical, Design, Gate, Inference, Numeric, Plan, Training
from ldpaudit.demo import write_demo

_JUDGING_ROWS, _NOISY_COPIES = 8000, 10


def _compared(task: Task, target: float) -> Figure:
    auditor, fresh = task.auditors()
    result = auditor.run(Inference(epsilons=4, regions=False), gate=task.gate, jobs=1)
    rival, design = result.recommendation, result.design
    if rival is None or design is None:
        raise SystemExit(f"{task.name}: {result.advice.note} {result.advice.design_note}")
    adopted = [
        Inference(plan=Plan.model_validate(design.plan), regions=False),
        Inference(**tomllib.loads(rival.toml)["inference"], regions=False),
    ]
    found = [
        fresh.run(inference, gate=Gate(), jobs=1).inference[0].utility for inference in adopted
    ]
    holds = all(u.population.upper >= task.utility and u.worst_class.upper >= 0.8 for u in found)
    kept = " and ".join(f"{u.average.value:.3f}/{u.worst_class.value:.3f}" for u in found)
    detail = f"{design.epsilon_total:.2f} against {rival.mechanism} at {rival.epsilon_total:g}"
    detail += f"; fresh rows keep {kept}"
    ratio = design.epsilon_total / rival.epsilon_total if holds else float("inf")
    return Figure(f"{task.name}: ε of the plan", ratio, target, detail, at_most=True)


def _timed(adult: Task, joint: bool) -> Figure:
    auditor, _ = with_five_columns(adult).auditors(10_000)
    started = time.process_time()
    plan = auditor.design(adult.gate, joint=joint)
    seconds = time.process_time() - started
    name = f"Design of 5 columns{'' if joint else ', one by one'}: share of 30 s"
    return Figure(
        name, seconds / 30, 1, f"{seconds:.1f} s; ε = {plan.epsilon_total:.2f}", at_most=True
    )


def _under_auc_loss(limit: float) -> Figure:
    """Design for the demo's model on its training rows. Half its test rows judge, and the other
    half check the plan with scikit-learn."""
    with TemporaryDirectory() as folder:
        write_demo(Path(folder))
        model = joblib.load(Path(folder, "model.joblib"))
        train, test = (pd.read_csv(Path(folder, name)) for name in ("train.csv", "test.csv"))
    married = Categorical(sorted(set(train["marital-status"])))
    private = {
        "age": Numeric(17, 90, integer=True),
        "education-num": Numeric(1, 16, integer=True),
        "marital-status": married,
    }
    auditor = Auditor(model, test[:_JUDGING_ROWS], train=train, label="income", private=private)
    gate = Gate(max_auc_loss=limit, max_recall_loss=False, max_total_epsilon=False)
    started = time.process_time()
    plan = auditor.design(gate)
    designed = time.process_time()
    stages = Inference(epsilons=4, regions=False), Training(enabled=False)
    result = auditor.run(*stages, gate=gate, design=Design(enabled=False), jobs=1)
    seconds = f"{designed - started:.0f} s and {time.process_time() - designed:.0f} s"
    if (rival := result.recommendation) is None:
        raise SystemExit(f"The demo under max_auc_loss: {result.advice.note}")

    def auc(rows: pd.DataFrame) -> float:
        inputs = rows.drop(columns="income")
        inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
        return float(roc_auc_score(rows["income"], model.predict_proba(inputs)[:, 1]))

    fresh = pd.concat([test[_JUDGING_ROWS:]] * _NOISY_COPIES, ignore_index=True)
    loss = auc(fresh) - auc(plan.randomise(fresh, seed=0))
    ratio = plan.epsilon_total / rival.epsilon_total if loss <= limit else float("inf")
    detail = f"{plan.epsilon_total:.2f} against {rival.mechanism} at {rival.epsilon_total:g}"
    detail += f", in {seconds}; fresh rows lose {loss:.4f}"
    return Figure(f"The demo, AUC loss of {limit:g}: ε of the plan", ratio, 1, detail, at_most=True)


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    every, ratios = list(tasks(data)), []
    yield from (_timed(every[1], joint) for joint in (True, False))
    for number, task in enumerate(every):
        yield (figure := _compared(task, 0.4 if number < 2 else 1))
        ratios.append(figure.ratio)
    yield Figure("The median of those tasks", median(ratios), 0.5, "", at_most=True)
    yield _under_auc_loss(0.02)
