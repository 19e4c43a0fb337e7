"""`ldpaudit demo`: a standard mechanism fails, and a designed plan passes and is exported.

The commands that audit a model.
"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from ldpaudit.atomic_files import writing_to
from ldpaudit.audit.auditor import Auditor
from ldpaudit.audit.result import Result
from ldpaudit.cli import stored as clients
from ldpaudit.cli.config import Config, read_config
from ldpaudit.cli.output import (
    Output,
    append_step_summary,
    command_line,
    print_summary,
    with_command,
)
from ldpaudit.cli.terminal import list_files, say, show_progress
from ldpaudit.data.groups import columns_of
from ldpaudit.data.tables import check_file
from ldpaudit.demo import write_demo, write_without_loss
from ldpaudit.errors import AuditError, Problems
from ldpaudit.gate.scope import Scope, check_gate, settle_stages
from ldpaudit.mechanisms import Categorical
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile
from ldpaudit.parallel import checkpoints
from ldpaudit.plans.plan import Plan
from ldpaudit.report import folder
from ldpaudit.training.planning import NO_TRAINING_SET

CHECKPOINTS = ".checkpoints"


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    scheduler: str | None = None


def run(config: Path, output: Output, trust_model: bool, workers: Workers) -> int:
    with output.locked():
        result = run_unlocked(config, output, trust_model, workers)
    append_step_summary(result)
    return result.exit_code


def run_unlocked(config: Path, output: Output, trust_model: bool, workers: Workers) -> Result:
    # The workers are left out, since the result does not depend on them.
    command = command_line("run", config, *output.flags(), *["--trust-model"] * trust_model)
    with output.replacing():
        result, design_fault = _audit(config, output, trust_model, workers)
        result = with_command(result, command)
        say("Writing the report", error=True)
        written = output.save(result)
    if design_fault is not None:
        list_files(written)
        raise design_fault
    checkpoints.clear(output.out / CHECKPOINTS)
    print_summary(result)
    list_files(written)
    return result


def _audit(
    path: Path, output: Output, trust_model: bool, workers: Workers
) -> tuple[Result, Exception | None]:
    """The result, and the unexpected exception that stopped its design, if there was one."""
    problems, config, auditor = Problems(), None, None
    output.check(problems)
    with problems.collect():
        config = read_config(path, problems)
    if config is not None:
        auditor = _attach(config, trust_model, problems)
        _check_stages(config, problems)
    problems.raise_if_any()
    assert config is not None and auditor is not None  # noqa: PT018

    design_fault = None
    try:
        with show_progress() as progress:
            result = auditor.run(
                config.inference,
                config.training,
                config.gate,
                design=config.design,
                jobs=workers.jobs,
                scheduler=workers.scheduler,
                checkpoints=output.out / CHECKPOINTS,
                progress=progress,
            )
    except Exception as error:
        if "audit_result" not in vars(error):
            raise
        result, design_fault = vars(error)["audit_result"], error
    hashes = result.provenance.hashes | {"config": config.file_hash}
    provenance = result.provenance.model_copy(update={"hashes": hashes})
    return result.model_copy(update={"provenance": provenance}), design_fault


def _attach(config: Config, trust_model: bool, problems: Problems) -> Auditor | None:
    """Where a required key is missing, the files that are named are still checked."""
    with problems.collect():
        if config.model is not None:
            model = ModelFile(config.model, trust_model, config.code)
            if config.settings is not None:
                return Auditor._from_settings(
                    model, config.tables["test"], config.tables.get("train"), config.settings
                )
            open_model(model)
    if config.model is None or config.settings is None:
        for role, path in config.tables.items():
            with problems.collect():
                check_file(path, role)
    return None


def _check_stages(config: Config, problems: Problems) -> None:
    """What the settings alone show, so that it is listed with the faults of the files."""
    if (settings := config.settings) is None or settings.data.split:
        return  # With a split, only the table shows whether there are training rows.
    has_train = "train" in config.tables
    if config.training and config.training.enabled and not has_train:
        problems.add(NO_TRAINING_SET)
    if config.sound and (settings.private or has_train):
        with problems.collect():
            inference, training, _ = settle_stages(
                config.inference,
                config.training,
                any_private=bool(settings.private),
                has_train=has_train,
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
