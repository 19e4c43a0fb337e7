"""The commands that audit a model: `ldpaudit run` and `ldpaudit demo`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ldpaudit.atomic_files import writing_to
from ldpaudit.audit.auditor import Auditor
from ldpaudit.audit.result import Result
from ldpaudit.cli import stored
from ldpaudit.cli.config import Config, read_config
from ldpaudit.cli.output import (
    Output,
    append_step_summary,
    command_line,
    print_decision,
    print_details,
)
from ldpaudit.cli.terminal import say, say_files_written, show_progress
from ldpaudit.data.groups import columns_of
from ldpaudit.data.tables import check_file
from ldpaudit.demo import write_demo, write_without_loss
from ldpaudit.domains import Categorical
from ldpaudit.errors import AuditError, Problems
from ldpaudit.gate.limits import Scope, check_gate, settle_stages
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile
from ldpaudit.parallel import checkpoints
from ldpaudit.report.folder import PLAN_FILE
from ldpaudit.training.stage import NO_TRAINING_SET

CHECKPOINTS = ".checkpoints"


def run(path: Path, output: Output, trust_model: bool, **workers: Any) -> int:
    """Run the audit that a config describes, and return its exit code.

    `workers` holds `jobs` and `scheduler`, as `Auditor.run` takes them.
    """
    with output.locked():
        result = _audit_and_save(path, output, trust_model, **workers)
    append_step_summary(result)
    print_decision(result)
    return result.exit_code


def _audit_and_save(path: Path, output: Output, trust_model: bool, **workers: Any) -> Result:
    """Audit, write the report and print its details. The caller holds the folder's lock.

    If only the design of a plan crashed, the report is still written before that error is raised.
    """
    # The workers are left out of the command, since the result does not depend on them.
    command = command_line("run", path, *output.flags(), *["--trust-model"] * trust_model)
    design_fault, saved_work = None, output.out / CHECKPOINTS
    with output.replacing():
        config, auditor = _prepare(path, output, trust_model)
        stages = config.inference, config.training, config.gate
        audit = partial(auditor.run, *stages, design=config.design, checkpoints=saved_work)
        try:
            with show_progress() as progress:
                result = audit(progress=progress, **workers)
        except Exception as error:
            if "audit_result" not in vars(error):
                raise
            result, design_fault = vars(error)["audit_result"], error
        hashes = result.provenance.hashes | {"config": config.file_hash}
        provenance = result.provenance.model_copy(update={"hashes": hashes, "command": command})
        result = result.model_copy(update={"provenance": provenance})
        say("Writing the report", error=True)
        written = output.save(result)
    if design_fault is not None:
        say_files_written(written)
        raise design_fault
    checkpoints.clear(saved_work)
    print_details(result, written)
    return result


def _prepare(path: Path, output: Output, trust_model: bool) -> tuple[Config, Auditor]:
    """Read the config and load its model and data, raising all their faults in one error."""
    problems, config, auditor = Problems(), None, None
    output.check(problems)
    with problems.collect():
        config = read_config(path, problems)
    if config is None:
        raise problems.as_error()
    model = config.model and ModelFile(config.model, trust_model, config.code)
    if model and config.settings:
        with problems.collect():
            test, train = config.tables["test"], config.tables.get("train")
            auditor = Auditor._from_settings(model, test, train, config.settings)
    else:  # A required key is missing, but the files that are named can still be checked.
        if model:
            with problems.collect():
                open_model(model)
        for role, table in config.tables.items():
            with problems.collect():
                check_file(table, role)
    _check_stages(config, problems)
    problems.raise_if_any()
    assert auditor is not None
    return config, auditor


def _check_stages(config: Config, problems: Problems) -> None:
    """Find the faults that the settings alone show, so that they are listed with the files'."""
    if (settings := config.settings) is None or settings.data.split:
        return  # With a split, only the table shows whether there are training rows.
    has_train, any_private = "train" in config.tables, bool(settings.private)
    if config.training and config.training.enabled and not has_train:
        problems.add(NO_TRAINING_SET)
    if config.sound and (any_private or has_train):
        with problems.collect():
            inference, training, _ = settle_stages(
                config.inference, config.training, any_private=any_private, has_train=has_train
            )
            scope = Scope.of(
                inference,
                training,
                any_numeric=not all(isinstance(d, Categorical) for d in settings.private.values()),
                groupings=[columns_of(spec) for spec in settings.data.groups],
                has_positive=settings.data.positive is not None,
                confidence=settings.audit.confidence,
            )
            check_gate(config.gate.for_stage(inference), scope)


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
