"""A heading and its sentences, and the short forms of users' names that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Topic:
    heading: str
    sentences: list[str]
    more: list[str] = field(default_factory=list)
    """Said where the page has room, the most telling first."""

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def brief(name: str, width: int = 40) -> str:
    words = name.split()
    short = " ".join(words[: width // 8]) if len(words) > width // 8 else name
    return short[: width - 1] + "…" if len(short) > width or short != name else name


def first_sentence(message: str, most_words: int = 30) -> str:
    words = message.partition(". ")[0].removesuffix(".").split()
    return " ".join(words[:most_words]) + ("…" if len(words) > most_words else ".")


def some(names: Sequence[str], most: int = 4) -> str:
    shown = list(map(brief, names if len(names) <= most else names[: most - 1]))
    shown += [f"{len(names) - len(shown):,} more"] * (len(shown) < len(names))
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
