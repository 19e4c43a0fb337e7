"""A server asks each applicant one question. Its model is retrained, and the client stays as it is.

The server and the devices run in this one process. Only a question and a response pass between
them. The reports and the client are written to reports/questions.
"""

import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import ldpaudit

FOLDER = Path("reports/questions")
PUBLIC = ["credit_score"]
PRIVATE = {"debts": ldpaudit.Numeric(0, 9, integer=True)}
INPUTS = [*PUBLIC, *PRIVATE]
GATE = ldpaudit.Gate(mechanism="plan", min_utility=0.95)
rng = np.random.default_rng(0)


def applicants(count: int, cost_of_a_debt: float) -> pd.DataFrame:
    """Make up loan applicants, and whether each repaid."""
    people = pd.DataFrame({"credit_score": rng.normal(0, 3, count)})
    people["debts"] = rng.integers(0, 10, count)
    people["region"] = rng.choice(["north", "south"], count)
    score = people["credit_score"] - cost_of_a_debt * (people["debts"] - 4.5)
    return people.assign(repaid=np.where(score + rng.logistic(size=count) > 0, "yes", "no"))


def train(cost_of_a_debt: float) -> tuple[LogisticRegression, ldpaudit.Auditor]:
    """Fit a model on the records that the lender already has, and prepare its audit."""
    train, test = applicants(2000, cost_of_a_debt), applicants(2000, cost_of_a_debt)
    model = LogisticRegression().fit(train[INPUTS], train["repaid"])
    # A new model gives some people a new question, so each may be asked twice.
    return model, ldpaudit.Auditor(
        model, test, train=train, label="repaid", private=PRIVATE, groups=["region"], collections=2
    )


def release(auditor: ldpaudit.Auditor, plan: ldpaudit.Plan, folder: Path) -> Path:
    """Audit the plan with this model, and export its client. That is refused without a pass."""
    result = auditor.run(ldpaudit.Inference(plan=plan), ldpaudit.Training(enabled=False), gate=GATE)
    result.save(folder, formats=["json"])
    print(f"{folder.name}: the audit's verdict is {result.verdict}.")
    export = ["export", str(folder / "result.json"), "--out", str(folder / "client")]
    subprocess.run([sys.executable, "-m", "ldpaudit", *export], check=True, stdout=subprocess.PIPE)
    return folder / "client" / "plan.py"


class Device:
    """One person's device. Their private record and their store never leave it."""

    def __init__(self, client: Callable[..., list[int]], record: dict[str, int]) -> None:
        self._client, self._record, self._store = client, record, {}

    def answer(self, question: str) -> list[int]:
        return self._client(self._record, self._store, question=question)


def serve(
    plan: ldpaudit.Plan, model: LogisticRegression, public: pd.DataFrame, devices: list[Device]
) -> np.ndarray:
    """The server's side: it has the public inputs, and gets one small number from each device."""
    questions = plan.ask(model, public)
    responses = [
        device.answer(question) if len(question) > 1 else [0]
        for device, question in zip(devices, questions, strict=True)
    ]
    print(f"  {np.mean([len(question) > 1 for question in questions]):.0%} of people are asked.")
    return plan.decide(questions, responses)


people = applicants(1000, cost_of_a_debt=0.5)[INPUTS]

model, auditor = train(cost_of_a_debt=0.5)
# A stricter target than the audit's leaves room for later models.
plan = auditor.design(gate=ldpaudit.Gate(min_utility=0.965), ask=True)
print(f"Each answer spends ε = {plan.epsilon_total:.2f}.")
shipped = release(auditor, plan, FOLDER / "first")
respond = runpy.run_path(str(shipped))["respond"]
devices = [Device(respond, record) for record in people[list(PRIVATE)].to_dict("records")]
decisions = serve(plan, model, people[PUBLIC], devices)
print(f"  {np.mean(decisions == model.predict(people)):.0%} get the model's own decision.")

# Debts have come to matter less. The plan and the devices stay, and only the questions change.
model, auditor = train(cost_of_a_debt=0.4)
exported_again = release(auditor, plan, FOLDER / "retrained")
decisions = serve(plan, model, people[PUBLIC], devices)
print(f"  {np.mean(decisions == model.predict(people)):.0%} get the model's own decision.")
print("The client is unchanged:", exported_again.read_bytes() == shipped.read_bytes())
