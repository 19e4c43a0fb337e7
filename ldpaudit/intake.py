"""From the data arguments of `Auditor` to the subject that is audited, and its hashes."""

from contextlib import suppress
from typing import Any

from ldpaudit import provenance
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Domain
from ldpaudit.models import Model
from ldpaudit.subject import DataOptions, Subject, attach
from ldpaudit.subject.arguments import names_in
from ldpaudit.subject.sources import (
    Sources,
    implied_features,
    read_images,
    read_sources,
    select_rows,
    with_groups,
)

_MOST_NAMED_GROUPS = 100


class Intake:
    """Goes on past a bad argument, so that one error can list every problem.

    `model` is None and `domains` is empty where those were refused. `private` and `groups` are as
    the user gave them.
    """

    def __init__(
        self,
        model: Model | None,
        test: Any,
        train: Any,
        options: DataOptions,
        domains: dict[str, Domain | None],
        private: Any,
        groups: Any,
    ) -> None:
        own_names = model.input_names([]) if model else None
        implied = implied_features(test, options, any_private=bool(domains))
        if implied and not options.features and not own_names:
            options = options.model_copy(update={"features": tuple(implied)})
        self._model, self._test, self._train = model, test, train
        self._options, self._domains, self._groups = options, domains, groups
        self.needed = names_in([domains or private, own_names, options.images])
        """The inputs that the tables are known to need."""
        named = names_in(groups) if isinstance(groups, str | list | tuple) else []
        self.grouped = named if len(named) < _MOST_NAMED_GROUPS else []
        """The group columns. Very many names are the rows' values instead."""

    def folder(self) -> ParquetFolder | None:
        """The test set, where it is a folder that can be audited file by file."""
        groups, options = self._groups, self._options
        no_groups = groups is None or (isinstance(groups, list | tuple) and not groups)
        by_name = no_groups or bool(self.grouped)
        declared = bool(self._domains) and all(self._domains.values())
        # Training, inferred domains and groups given row by row all need the table in one piece.
        if by_name and declared and self._train is None and not (options.split or options.images):
            with suppress(InputError):  # Reading it whole then says what is wrong.
                return ParquetFolder.at(self._test)
        return None

    def read(self, test: Any, problems: Problems) -> Sources:
        """`test` is the test set, or one file of its folder."""
        sources = read_sources(
            test, self._train, self._options, self.needed, self.grouped, problems
        )
        if "test" not in sources.tables:
            raise problems.as_error()
        return sources

    def attach(
        self, sources: Sources, problems: Problems
    ) -> tuple[Subject, DataOptions, dict[str, str | None]]:
        """The subject, the options with their groups settled, and each table's hash."""
        hashes: dict[str, str | None] = {"test": None, "train": None}
        hashes |= {role: provenance.table_hash(table) for role, table in sources.tables.items()}
        options = with_groups(sources, self._options, self._groups, problems)
        select_rows(sources, options, problems)
        hashes = provenance.with_files(hashes, read_images(sources, options, problems))
        return attach(self._model, sources, options, self._domains, problems), options, hashes

    def whole(self) -> Subject:
        """The subject with every test row."""
        problems = Problems()
        return self.attach(self.read(self._test, problems), problems)[0]
