"""Helpers for putting text into reports, messages and logs.

Names of columns and groups come from users' files, so they may hold characters that would hide or
reorder what a reviewer reads. These functions make such characters visible.
"""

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
    """Replace control characters and invisible marks by their backslash escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_toml(toml: str) -> str:
    """Like `printable`, with the escapes of TOML, so that the lines can still be pasted."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", toml)


def one_line(text: str) -> str:
    """Make text printable on one line, so that a name cannot pose as a verdict or CI command."""
    return printable(text.replace("\n", " "))


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(names: Sequence[str], most: int) -> str:
    """List the first few names and count the rest, with semicolons, as names hold commas."""
    rest = f"; and {len(names) - most:,} more" if len(names) > most else ""
    return "; ".join(names[:most]) + rest


def end_with_period(text: str) -> str:
    """Add a period unless the text already ends a sentence."""
    text = text.strip()
    return text if text.endswith((".", "?", "!")) else f"{text}."


def as_typed(value: object) -> str:
    """Write a setting's value as in a config. As text, a limit of 0 differs from `false`."""
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
