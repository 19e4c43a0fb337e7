"""The commands that audit a model: `ldpaudit run` and `ldpaudit demo`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ldpaudit.atomic_files import writing_to
from ldpaudit.audit.result import Result
from ldpaudit.cli import stored
from ldpaudit.cli.config import Config
from ldpaudit.cli.output import Output, command_line, conclude, print_decision, print_details
from ldpaudit.cli.terminal import say, say_files_written, show_progress
from ldpaudit.demo import write_demo, write_without_loss
from ldpaudit.errors import AuditError, Problems
from ldpaudit.parallel import checkpoints
from ldpaudit.report.folder import PLAN_FILE

CHECKPOINTS = ".checkpoints"


def run(path: Path, output: Output, trust_model: bool, **workers: Any) -> int:
    """Run the audit that a config describes, and return its exit code.

    `workers` holds `jobs` and `scheduler`, as `Auditor.run` takes them.
    """
    with output.locked():
        result = _audit_and_save(path, output, trust_model, **workers)
    return conclude(result)


def _audit_and_save(path: Path, output: Output, trust_model: bool, **workers: Any) -> Result:
    """Audit, write the report and print its details. The caller holds the folder's lock.

    If only the design of a plan crashed, the report is still written before that error is raised.
    """
    # The workers are left out of the command, since the result does not depend on them.
    command = command_line("run", path, *output.flags(), *["--trust-model"] * trust_model)
    design_fault, saved_work = None, output.out / CHECKPOINTS
    with output.replacing():
        output.check(problems := Problems())
        with problems.collect():
            config = Config(path, problems, trust_model)
            auditor = config.load(problems)
        problems.raise_if_any()
        stages = config.inference, config.training, config.gate
        keywords: dict[str, Any] = workers | {"design": config.design, "checkpoints": saved_work}
        try:
            with show_progress() as progress:
                result = auditor.run(*stages, progress=progress, **keywords)
        except Exception as error:
            if "audit_result" not in vars(error):
                raise
            result, design_fault = vars(error)["audit_result"], error
        hashes = result.provenance.hashes | {"config": config.file_hash}
        say("Writing the report", error=True)
        written = output.save(result, hashes=hashes, command=command)
    if design_fault is not None:
        say_files_written(written)
        raise design_fault
    checkpoints.clear(saved_work)
    print_details(result, written)
    return result


def demo(output: Output, jobs: int | None) -> None:
    """Audit the demo's model twice: a standard mechanism fails, and the designed plan passes."""
    output.check(problems := Problems())
    problems.raise_if_any()
    with output.locked():
        say("Training a LightGBM model on UCI Adult", error=True)
        with writing_to(output.out):
            standard, approved = write_demo(output.out)

        say("\n1. A standard mechanism, which is to fail.")
        subfolder = replace(output, out=output.out / "standard")
        first = _audit_and_save(standard, subfolder, trust_model=True, jobs=jobs)
        print_decision(first)
        if first.design is None:
            raise AuditError(f"The demo found no plan. {first.advice.design_note}")
        with writing_to(output.out):
            write_without_loss(output.out, {PLAN_FILE: (subfolder.out / PLAN_FILE).read_bytes()})

        say("\n2. The designed plan, six standard mechanisms and training, under the same limits.")
        second = _audit_and_save(approved, output, trust_model=True, jobs=jobs)
        if second.verdict == "pass":
            say("\n3. The clients of the plan that passed.")
            stored.export(output.out / "result.json", output.out / "client")
    say("\nTo audit your own model, copy and edit the demo's settings, then:")
    say(f"  {command_line('run', standard, '--trust-model')}")
    say(f"The second audit's report is in {output.out}.")
    print_decision(second)
