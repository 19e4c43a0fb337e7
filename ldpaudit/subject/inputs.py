"""Choosing the model's inputs among a table's columns."""

from collections.abc import Iterable

from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, listing
from ldpaudit.models import Model
from ldpaudit.schema.data_settings import DataOptions


def choose_features(
    model: Model, table: Table, options: DataOptions, private: Iterable[str]
) -> list[str]:
    """The model's own names; else `features`; else the private arrays, or all but the label."""
    layout, label, features = table.layout, options.label, options.features
    not_inputs = [label, options.split.column] if options.split else [label]
    names = list(layout.shapes or table.frame.columns)
    # A model that counts as many inputs as there are columns takes these too.
    for name in (options.person, options.weights):
        if name and name in names and model.input_count != len(names) - len(not_inputs):
            not_inputs.append(name)
    named = model.input_names(table.offered or names)
    if named is not None and (wide := [n for n in features or private if n in layout.wide]):
        raise InputError(
            f"The model names its inputs ({listing(named)}), but the elements of the array "
            f"{wide[0]!r} have no names. Give a table with those columns, or fit the model on an "
            "array."
        )
    if named is not None and features is not None and set(features) != set(named):
        raise InputError(
            f"features lists {listing(features)}, but the model names its inputs "
            f"{listing(named)}. Leave `features` out."
        )
    if layout:
        names = [*(n for n in names if n in private), *(n for n in private if n not in names)]
    chosen = named or list(features or (name for name in names if name not in not_inputs))
    if label in chosen:
        raise InputError(f"The label {label!r} is one of the model's inputs. Name another label.")
    if layout and not all(map(table.has, chosen)):
        return chosen  # An array that is missing has no size to count, and is reported anyway.
    count = len(layout.columns(chosen))
    if not chosen or model.input_count not in (None, count):
        raise InputError(
            f"The model takes {model.input_count or 'unnamed'} inputs and would get "
            f"{count} ({listing(chosen)}). List its inputs, in order, in `features`."
        )
    return chosen
