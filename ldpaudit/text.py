"""Text made fit for a page, a terminal, a log, XML or Markdown."""

import json
import re
from collections.abc import Sequence

# Controls, marks that reorder text or take no room, and what XML or UTF-8 cannot hold. The joiners
# U+200C and U+200D are left alone, since Persian and emoji are spelled with them.
_UNPRINTABLE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u206f"
    "\ud800-\udfff\ufeff\ufff9-\ufffb\ufffe\uffff]"
)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_toml(toml: str) -> str:
    """With the one escape that every TOML reader knows, so that the lines can still be pasted."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", toml)


def one_line(text: str) -> str:
    """So that a name cannot start a line of its own, and pose as a verdict or a CI command."""
    return printable(text.replace("\n", " "))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(names: Sequence[str], most: int) -> str:
    """The first few names and a count of the rest. Semicolons part them, as names hold commas."""
    rest = f"; and {len(names) - most:,} more" if len(names) > most else ""
    return "; ".join(names[:most]) + rest


def end_with_period(text: str) -> str:
    text = text.strip()
    return text if text.endswith((".", "?", "!")) else f"{text}."


def as_typed(value: object) -> str:
    """A setting's value. Compared so, a limit of 0 differs from False, which is no limit."""
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
