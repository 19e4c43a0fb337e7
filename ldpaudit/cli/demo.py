"""`ldpaudit demo`: a standard mechanism fails, and a designed plan passes and is exported."""

import shlex
from dataclasses import replace

from ldpaudit.cli import clients
from ldpaudit.cli.commands import Workers, run_unlocked
from ldpaudit.cli.output import Output
from ldpaudit.cli.terminal import say
from ldpaudit.demo import write_demo, write_without_loss
from ldpaudit.errors import AuditError, Problems
from ldpaudit.keeping import writing_to
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.report import folder


def demo(output: Output, jobs: int | None) -> None:
    output.check(problems := Problems())
    problems.raise_if_any()
    with output.locked():
        say("Training a LightGBM model on UCI Adult", error=True)
        with writing_to(output.out):
            standard, approved = write_demo(output.out)

        say("\n1. A standard mechanism, which is to fail.")
        first = run_unlocked(
            standard, replace(output, out=output.out / "standard"), True, Workers(jobs)
        )
        if first.design is None:
            raise AuditError(f"The demo found no plan. {first.advice.design_note}")
        plan = Plan.model_validate(first.design.plan)
        with writing_to(output.out):
            write_without_loss(output.out, {folder.PLAN_FILE: plan.to_json().encode()})

        say("\n2. The plan that this audit designed, under the same limits.")
        if run_unlocked(approved, output, True, Workers(jobs)).verdict == "pass":
            say("\n3. The clients of the plan that passed.")
            clients.export(output.out / "result.json", output.out / "client")
    say(
        "\nTo audit your own model, copy and edit the demo's settings, then:\n"
        f"  ldpaudit run {shlex.quote(str(standard))} --trust-model"
    )
