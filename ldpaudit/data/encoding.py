"""Keeping a wrongly guessed text encoding from earning a pass.

A file that is not Unicode does not say which code page it is in, and a table has too little prose
for any detector to be sure: `Łódź` in cp1250 reads as `£ódŸ` in cp1252. A model that ignores
unknown categories takes such text without an error, so every figure would be silently wrong. A
misread group name would go into a signed report, and a file in two encodings would split a group.

The guess is therefore checked against text that did not come from the file: the model's categories
and classes, and the values that the settings declare. A cell that equals one of these confirms the
characters in it. Any other character outside ASCII, in a column that the audit uses, is a serious
finding, which `expected_accuracy` does not settle. Columns that the audit does not use never count.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ldpaudit.data.columns import folded
from ldpaudit.data.groups import names_in
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.private import Declared
from ldpaudit.data.tables import Table
from ldpaudit.schema.findings import Finding, FindingKind

_UNCONFIRMED = FindingKind(
    "encoding_unconfirmed",
    "A file's code page was guessed, and no known category confirms the text of a column in use",
    "serious",
    lambda table, encoding, columns, character: (
        f"The {table} file's encoding was guessed to be {encoding}. Neither the model's categories "
        f"nor the declared ones confirm that for {', '.join(columns)}, which then holds the "
        f"character {character!r}. If that character is wrong, so is the guess. Save the file "
        "as UTF-8, or set `encoding` to the one that it was saved in. Excel's is cp1252 in "
        "Western Europe and the Americas."
    ),
)


def unconfirmed_characters(table: Table, known: Iterable[Any]) -> dict[str, set[str]]:
    """Find, by column, the characters that depend on a guessed code page and nothing confirms.

    A character is confirmed once it occurs in a cell, of any column, that equals one of the
    `known` values apart from letter case and spaces.
    """
    texts = {folded(value) for value in known if isinstance(value, str)}
    cells = (cell for column in table.non_ascii.values() for cell in column)
    confirmed = set("".join(cell for cell in cells if folded(cell) in texts))
    held = {name: set("".join(column)) for name, column in table.non_ascii.items()}
    doubtful = {name: {c for c in held[name] - confirmed if not c.isascii()} for name in held}
    return {name: characters for name, characters in doubtful.items() if characters}


def encoding_findings(
    data: LoadedData, features: Sequence[str], private: Declared, known: list[Any]
) -> Iterator[Finding]:
    """Yield a finding for each file whose guessed code page is unconfirmed where it matters.

    That is in the model's `features`, the label, the groups, and the columns of `split` and
    `person`. `known` has the model's categories and classes, and must not come from the file.
    """
    options, split = data.options, data.options.split
    for column in [*private.values(), *options.already_randomised.values()]:
        known = [*known, *(getattr(column, "categories", None) or ())]
    used = names_in([features, options.label, options.groups, options.person])
    if split:
        known, used = [*known, *split.test, *(split.train or ())], [*used, split.column]
    for role, table in zip(("test", "training"), data.tables, strict=False):
        unconfirmed = unconfirmed_characters(table, known)
        # `init` copies the keys of `label_map` from the file, so they vouch for no other column.
        if options.label not in unconfirmed_characters(table, [*known, *options.label_map]):
            unconfirmed.pop(options.label, None)
        if columns := [name for name in unconfirmed if name in used]:
            doubt = {"columns": columns, "character": min(unconfirmed[columns[0]])}
            yield _UNCONFIRMED(table=role, encoding=table.code_page, **doubt)
