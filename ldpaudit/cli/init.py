"""`ldpaudit init`: write a commented `audit.toml` that runs as it is.

`proposal` guesses the settings. This module tries them on a real `Auditor`, so that whatever would
stop the audit is said now, chooses limits that the test rows are able to meet, and writes the TOML
with each guess marked REVIEW.
"""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit import items

from ldpaudit.atomic_files import staged
from ldpaudit.audit.auditor import Auditor
from ldpaudit.audit.steps import WithoutNoise
from ldpaudit.cli.proposal import Proposal, propose
from ldpaudit.cli.terminal import say
from ldpaudit.data.groups import AlikeGroupingsError
from ldpaudit.data.tables import Table, as_table
from ldpaudit.domains import Numeric
from ldpaudit.errors import InputError, Problems
from ldpaudit.gate.limits import Gate
from ldpaudit.models import ScoreKind, open_model
from ldpaudit.models.files import ModelFile
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.text import printable_toml

_Keys = dict[str, Any]
_Names = list[str] | None
_LIMITS = {"max_disparity": 0.2, "min_accuracy_ratio": 0.8, "max_accuracy_loss": 0.05}
_HALF_THE_ROOM = {"max_disparity": 0.1, "min_accuracy_ratio": 0.9, "max_recall_loss": 0.05}
"""Test rows that pass these with no noise leave the other half of each limit for the noise."""


_HEADING = """\
# Paths are relative to this file. Lines marked REVIEW are guesses.

# For an impact assessment. The report says "not given" for each that is left out.
# lawful_basis = ""  # on what ground the data is collected
# retention = ""  # how long it is kept
# collections = 1  # how many times one person is asked afresh: each spends ε again
# epsilon_rationale = ""  # why this ε

"""
_ALREADY_RANDOMISED = """\
REVIEW: was a column of the test set itself collected by randomized response? Taken as true,
it hides gaps between groups, and the gate may pass them. Name it with its ε:
already_randomised = { sex = 1.0 }"""
_THRESHOLD = """\
REVIEW: do you serve the model's `predict`, or cut its probability yourself? If you cut it,
give the least probability at which you answer `positive`, or the audit is of another decision:
threshold = 0.5"""
_AUC_LOSS = """\
If the model's scores rank people, limit what the noise may cost that ranking:
max_auc_loss = 0.02"""
_ASK = """\
If your server can send each person one question, the designed plan usually needs less ε.
The server then gets the class alone, with no score and no values to train on:
ask = true"""
_PRIVATE = """\
REVIEW: will this be collected privately? Its domain here
comes from the data, and a deployment must fix it beforehand."""


def write_config(
    model: ModelFile, paths: _Keys, label: str, features: _Names, reading: ReadOptions, out: Path
) -> None:
    """Write a config for this model and data to the new file `out`, and print the guesses.

    `paths` holds the `test` file, and the `train` file if there is one.
    """
    problems, train, adapter, tables = Problems(), paths.get("train"), None, []
    out = out / "audit.toml" if out.is_dir() else out
    with problems.collect():
        _refuse_existing(out)
    with problems.collect():
        adapter, _ = open_model(model)
    names = [label, *(features or (adapter.input_names([]) if adapter else None) or [])]
    for role, path in paths.items():
        with problems.collect():
            tables.append(_read(path, role, names, reading))
    if adapter and train and (reason := adapter.why_not_retrainable()):
        problems.add(f"The model cannot be retrained: {reason}. Leave --train out.")
    problems.raise_if_any()
    assert adapter is not None

    proposal = propose(adapter, tables, label, features)
    keys: _Keys = {"label": label} | reading.model_dump(exclude_none=True)
    auditor, left_out = None, []
    while auditor is None:
        try:  # Whatever would stop the audit is said now.
            auditor = Auditor(model, **paths, **proposal.keywords(), **keys)
        except AlikeGroupingsError as alike:
            proposal.groups.remove(alike.later)
            proposal.bands.pop(alike.later, None)
            left_out.append(alike.later)
    for stray in proposal.stray_labels:
        del proposal.label_map[stray]
    located = {key: _relative(p, out.parent) for key, p in ({"model": model.path} | paths).items()}
    gate = _proposed_gate(auditor._without_noise, proposal, trains=bool(train))
    subject = auditor._evaluator.subject
    if subject.score_kind:
        _comment(gate, _AUC_LOSS)
    has_two_classes = len(subject.classes.values) == 2
    takes_threshold = has_two_classes and subject.score_kind is ScoreKind.PROBABILITIES
    text = _config_text(proposal, located, keys, gate, takes_threshold)
    with staged(out.parent, {out.name: text.encode()}):
        _refuse_existing(out)  # It may have appeared while the model was being checked.
    for table in tables:
        for guess in table.guesses:
            say(f"{table.name}: {guess}")
    say(f"Wrote {out}. These are guesses, so check each line marked REVIEW:")
    say(f"  private columns: {', '.join(proposal.private)}")
    say(f"  groups: {', '.join(proposal.groups) or 'none found, so the audit cannot pass yet'}")
    if left_out:
        say(f"  not in groups, as nearly the same as one that is: {', '.join(left_out)}")
    if proposal.label_map:
        say(f"  labels to classes: {_inline(proposal.label_map).as_string()}")
    say(f"Then run: ldpaudit run {shlex.quote(str(out))}{' --trust-model' * model.trusted}")


def _refuse_existing(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise InputError(f"{out} exists, and is not overwritten. Move it, or give another --out.")


def _read(path: Path, role: str, names: list[str], reading: ReadOptions) -> Table:
    """Read a table. Arrays are read by name, so if no input is named, the first one is taken."""
    table = as_table(path, role, names, reading)
    if table.layout and len(names) == 1:
        if not (others := [name for name in table.offered if name != names[0]]):
            raise InputError(f"{path} holds the labels alone. Add an array of inputs.")
        return as_table(path, role, [*names, others[0]])
    return table


def _relative(path: Path, folder: Path) -> str:
    """Write a path as seen from the config's folder."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # On another drive.
        return path.resolve().as_posix()


def _inline(values: dict[Any, Any]) -> items.InlineTable:
    """Make an inline table. A key is text in TOML, so the label 1.0 becomes "1"."""
    table = tomlkit.inline_table()
    for key, value in values.items():
        name = key if isinstance(key, str) else tomlkit.item(key).as_string().removesuffix(".0")
        table[name] = value
    return table


def _comment(table: items.Table, text: str) -> items.Table:
    """Add a comment, which may have several lines."""
    for line in text.splitlines():
        table.add(tomlkit.comment(line))
    return table


def _review(table: items.Table, key: str, value: Any, question: str) -> None:
    """Add a guessed key under a comment that asks the user to check it."""
    _comment(table, f"REVIEW: {question}").add(key, value)


def _config_text(
    proposal: Proposal, paths: dict[str, str], keys: _Keys, gate: items.Table, takes_threshold: bool
) -> str:
    """Write the whole config. `keys` holds those of `[data]` that the user gave as flags."""
    model = _comment(tomlkit.table().add("path", paths["model"]), _THRESHOLD * takes_threshold)
    data = tomlkit.table().add("test", paths["test"])
    if "train" in paths:
        data["train"] = paths["train"]
    else:
        _comment(data, 'train = "train.csv"  # add it to audit training by randomized response too')
    data.update(keys)
    if proposal.is_encoding_guessed:
        _comment(data, "REVIEW: the file is not in UTF-8, and its guessed encoding can be wrong.")
        _comment(data, 'encoding = "..."  # Excel\'s is cp1252 in Western Europe and the Americas')
    if proposal.features:
        question = "the model does not name its inputs: is this their order?"
        _review(data, "features", proposal.features, question)
    if proposal.label_map:
        _review(data, "label_map", _inline(proposal.label_map), "the model's class for each label")
    if proposal.stray_labels:
        _comment(data, "REVIEW: it leaves out labels of under ten rows. Add them.")
    if proposal.unlabelled:
        _review(data, "drop_unlabelled", True, f"{proposal.unlabelled:,} rows have no label")
    if proposal.person:
        question = "is this who each row is about? Its values repeat. If not, write false."
        _review(data, "person", proposal.person, question)
    if proposal.positive is not None:
        _review(data, "positive", proposal.positive, "the class that counts as being selected")
    question = "whose accuracy is compared. With no groups, the audit is inconclusive."
    _review(data, "groups", proposal.groups, question)
    if proposal.bands:
        data["bands"] = _inline(proposal.bands)
    config = {
        "title": f"Audit of {Path(paths['model']).name}",
        "model": model,
        "data": _comment(data, _ALREADY_RANDOMISED),
        "private": {name: _private_table(name, proposal) for name in proposal.private},
        "inference": {"epsilons": tomlkit.item([0.5, 1, 2, 4, 8]).comment("per column")},
        "design": _comment(tomlkit.table(), _ASK),
        "gate": gate,
    }
    return _HEADING + printable_toml(tomlkit.dumps(config))


def _private_table(name: str, proposal: Proposal) -> items.Table:
    """Write one private column's domain."""
    table, domain = _comment(tomlkit.table(), _PRIVATE), proposal.private[name]
    if isinstance(domain, Numeric):
        table["range"] = [domain.low, domain.high]
        if domain.levels:  # Only a column of a few whole numbers is proposed with any.
            table["integer"] = True
    elif reason := proposal.unlisted.get(name):
        _comment(table, f"REVIEW: add its `categories`. They are not listed,\nbecause {reason}.")
    else:
        table["categories"] = domain.categories
        if domain.one_hot:
            gap = '\n"" is for the rows that have none of them set.' * (None in domain.one_hot)
            indicators = [indicator or "" for indicator in domain.one_hot]
            _review(table, "one_hot", indicators, f"do these columns hold one answer?{gap}")
    return table


def _proposed_gate(
    judge: Callable[[int], WithoutNoise], proposal: Proposal, *, trains: bool
) -> items.Table:
    """Write a `[gate]` whose limits this model and these test rows are able to meet."""
    gate = tomlkit.table()
    any_numeric = any(isinstance(domain, Numeric) for domain in proposal.private.values())
    question = "the gate judges the one candidate that you mean to deploy."
    _review(gate, "mechanism", "piecewise" if any_numeric else "rr", question)
    gate.update(({"setting": "both"} if trains else {}) | {"epsilon": 2} | _LIMITS)
    model = judge(1)
    recall_loss, required = _strictest_reachable(model, proposal.groups)
    # With no training set, a plan takes half of the rows, and is judged on the rest.
    if not trains and len(required) > 1:
        limit_on_half, on_half = _strictest_reachable(judge(2), required)
        required = on_half if on_half and limit_on_half == recall_loss else required
    if required and required != proposal.groups:
        _review(gate, "groups", required, "these have the rows to pass. The others are advisory.")
    question = "the largest allowed drop in recall, for any class in any group"
    if recall_loss == "auto":
        question += '. Some class has too few rows to require it, so "auto" is advisory at 0.1'
    _review(gate, "max_recall_loss", recall_loss, question)
    checks = model.checks(Gate.model_validate({"min_accuracy": "majority"}))
    if all(check.verdict == "pass" for check in checks if check.name == "min_accuracy"):
        question = "to beat always answering the commonest class; or what the product needs"
        _review(gate, "min_accuracy", "majority", question)
    else:
        note = "With no noise, the model does not surely beat always answering the commonest class,"
        _comment(gate, f"{note}\nso that limit is left out.")
    question = "the total per person, over all collections. Over 10 promises next to nothing"
    _review(gate, "max_total_epsilon", 10, question)
    return gate


def _strictest_reachable(model: WithoutNoise, groups: list[str]) -> tuple[float | str, list[str]]:
    """Choose the limit on recall, and the groupings that the gate is to require.

    With few rows, an interval is too wide to pass even with no noise. So this takes the strictest
    choice under which the model without noise passes for some grouping.
    """
    no_recall: _Keys = {"max_recall_loss": False}
    for limits in (_HALF_THE_ROOM, _HALF_THE_ROOM | no_recall, no_recall):
        checks = model.checks(Gate.model_validate(limits | {"better_than_chance": False}))
        unsettled = {check.grouping for check in checks if check.verdict != "pass"}
        required = [name for name in groups if name not in unsettled]
        if required and None not in unsettled:
            return 0.1 if limits["max_recall_loss"] else "auto", required
    return "auto", []
