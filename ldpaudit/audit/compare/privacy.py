"""Whether people are less protected than they were. No tolerance applies."""

from collections.abc import Iterator

from ldpaudit.audit.compare.differences import Difference
from ldpaudit.audit.compare.matching import Pair, exceeds
from ldpaudit.schema.result import Audit


def _spent(
    name: str, words: str, was: float, now: float, rose: bool, pair: Pair | None
) -> Difference:
    return Difference(
        verdict="fail" if rose else "pass",
        kind="privacy",
        candidate=pair.name if pair else None,
        name=name,
        old=was,
        new=now,
        worse_by=now - was,
        message=f"The {words} {'rose' if rose else 'went'} from {was:g} to {now:g}.",
    )


def dearer_columns(pair: Pair) -> dict[str, tuple[float, float]]:
    was, now = pair.old.epsilon_by_column, pair.new.epsilon_by_column
    return {c: (was[c], now[c]) for c in was if c in now and exceeds(now[c], was[c])}


def columns_may_rise(pair: Pair) -> bool:
    """A lower total may be spread in another way, and a joint plan gives each column the total."""
    return bool(pair.new.plan) or exceeds(pair.old.epsilon_total, pair.new.epsilon_total)


def budgets(pair: Pair) -> Iterator[Difference]:
    was, now = pair.old.epsilon_total, pair.new.epsilon_total
    yield _spent("epsilon_total", "total ε", was, now, exceeds(now, was), pair)
    if not exceeds(now, was) and not columns_may_rise(pair):
        for column, (was, now) in dearer_columns(pair).items():
            yield _spent(f"epsilon[{column}]", f"ε of {column}", was, now, True, pair)
    was, now = pair.old.delta_total, pair.new.delta_total
    if now > was * (1 + 1e-9):
        yield _spent("delta_total", "total δ", was, now, True, pair)


def protection(old: Audit, new: Audit) -> Iterator[Difference]:
    """What a candidate's own total does not show: more collections, a column that is no longer
    private, and a column that was collected with more ε."""
    before, after = old.collections_per_person, new.collections_per_person
    if after > before:
        yield _spent("collections", "number of collections", before, after, True, None)
    exposed = set(new.setup.unprotected)
    for name, column in old.setup.private.items():
        if exposed & {name, *(column.one_hot or ())}:
            message = (
                f"{name} was private, and now reaches the model with no noise: its ε is infinite."
            )
            yield Difference(
                verdict="fail", kind="privacy", name=f"epsilon[{name}]", message=message
            )
    for name, was in old.setup.already_randomised.items():
        if exceeds(now := new.setup.already_randomised.get(name, 0), was):
            words = f"ε at which {name} was collected"
            yield _spent(f"already_randomised[{name}]", words, was, now, True, None)
