"""Keeping a wrongly guessed text encoding from earning a pass.

A file that is not Unicode does not say which code page it is in, and a table has too little prose
for any detector to be sure: `Łódź` in cp1250 reads as `£ódŸ` in cp1252. A model that ignores
unknown categories takes such text without an error, so every figure would be silently wrong. A
misread group name would go into a signed report, and a file in two encodings would split a group.

The guess is therefore checked against text that did not come from the file: the model's categories
and classes, and the values that the settings declare. A cell that equals one of these confirms the
characters in it. Any other character outside ASCII, in a column that the audit uses, is a serious
finding.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ldpaudit.data.columns import Vocabulary, folded
from ldpaudit.data.groups import names_in
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.tables import Table
from ldpaudit.domains import Domain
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
    return {
        name: characters
        for name, column in table.non_ascii.items()
        if (characters := {c for c in set("".join(column)) - confirmed if not c.isascii()})
    }


def encoding_findings(
    data: LoadedData,
    features: Sequence[str],
    private: Mapping[str, Domain | None],
    vocabularies: Iterable[Vocabulary],
    classes: Iterable[Any],
) -> Iterator[Finding]:
    """Yield a finding for each file whose guessed code page is unconfirmed where it matters.

    That is in the model's `features`, the label, the groups, and the columns of `split` and
    `person`. `vocabularies` and `classes` must come from the model, and never from the file.
    """
    if not any(table.code_page for table in data.tables):
        return
    options, split = data.options, data.options.split
    known = [*classes, *(value for vocabulary in vocabularies for value in vocabulary.values)]
    for column in [*private.values(), *options.already_randomised.values()]:
        known += getattr(column, "categories", None) or ()
    known += [*split.test, *(split.train or ())] if split else []
    used = names_in(
        [features, options.label, options.groups, options.person, split and split.column]
    )
    for role, table in zip(("test", "training"), data.tables, strict=False):
        unconfirmed = unconfirmed_characters(table, known)
        # `init` copies the keys of `label_map` from the file, so they vouch for no other column.
        if options.label not in unconfirmed_characters(table, [*known, *options.label_map]):
            unconfirmed.pop(options.label, None)
        if columns := [name for name in unconfirmed if name in used]:
            character = min(unconfirmed[columns[0]])
            yield _UNCONFIRMED(
                table=role, encoding=table.code_page, columns=columns, character=character
            )
