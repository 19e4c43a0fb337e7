"""Turning a file's bytes into UTF-8."""

import re
from contextlib import suppress

import chardet

from ldpaudit.data.readers.context import ReadContext, UnsettledError

_DETECTED = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252"]
_DETECTED += ["cp1253", "gb18030", "cp932", "cp949"]
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")
_SAMPLE_BYTES = 2**20
_WORD = re.compile(rb"[@-~\x80-\xff]+")
_ACCENT_WITHIN = re.compile(rb"[\x80-\xff].")
_ALIKE = bytes(
    byte
    for byte in range(256)
    if bytes([byte]).decode("cp1250", "replace") == bytes([byte]).decode("cp1252", "replace")
)
# Without such a word chardet can only guess, and turns "España" into "Espańa" and "città" into
# Cyrillic. Nor does it tell Œ from Ś, œ from ś, ï from ď or ñ from ń.
_TELLING = re.compile(rb"[^%b\x8c\x9c\xef\xf1].|[\x80-\xff]{2}" % re.escape(_ALIKE))
_UTF8_ACCENT = re.compile(rb"\xc3[\x80-\xbf]|\A\xef\xbb\xbf")
# A letter that both code pages share would not show the reader a wrong choice.
_TO_CHECK = re.compile(f"[^{re.escape(_ALIKE.decode('cp1252', 'replace'))}]")


def as_utf8(content: bytes, context: ReadContext) -> bytes:
    if encoding := context.options.encoding:
        content = _decoded(content, encoding, context).encode()
    elif not _is_utf8(content):
        content = _detected(content, context).encode()
    if odd := _CONTROLS.search(content, 0, 4096) or re.search(rb"\0", content):
        line = content.count(b"\n", 0, odd.start()) + 1
        raise _not_text(context, f" (line {line} has a control character)")
    return content.removeprefix("\ufeff".encode())


def _is_utf8(content: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        # UTF-16 with no mark can pass as UTF-8, but has zero bytes throughout.
        sparse = content.count(b"\0", 0, 4096) * 10 < min(len(content), 4096)
        return not content or (sparse and (content.isascii() or bool(content.decode())))
    return False


def _decoded(content: bytes, encoding: str, context: ReadContext) -> str:
    try:
        return content.decode(encoding)
    except UnicodeError as error:
        line = content[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n") + 1
        raise UnsettledError(
            f"{context.source} is not text in {encoding}: see line {line}. Set `encoding` to the "
            "one that it was saved in, or save it as UTF-8."
        ) from None


def _sample(content: bytes) -> bytes:
    """chardet knows prose, so it gets the distinct accented words without the table around them."""
    if b"\0" in content or not (first := re.search(rb"[\x80-\xff]", content)):
        return content
    window = content[max(0, first.start() - 50) : first.start() + _SAMPLE_BYTES]
    words = list(filter(_ACCENT_WITHIN.search, dict.fromkeys(_WORD.findall(window))))
    return b" %b " % b" ".join(words) if any(map(_TELLING.search, words)) else b""


def _detected(content: bytes, context: ReadContext) -> str:
    encoding = chardet.detect(
        _sample(content), include_encodings=_DETECTED, empty_input_encoding="cp1252"
    )["encoding"]
    if encoding is None or (_CONTROLS.search(content, 0, 4096) and "utf" not in encoding.lower()):
        raise _not_text(context)
    text, name = _decoded(content, encoding, context), encoding.replace("cp125", "Windows-125")
    if name.upper().startswith("UTF"):
        if not re.search("[\r\n]", text):  # Any even bytes pass as UTF-16.
            raise _not_text(context)
        name = name[:6].upper()
    elif name in ("Windows-1250", "Windows-1252") and (odd := _UTF8_ACCENT.search(content)):
        line = content.count(b"\n", 0, odd.start()) + 1
        raise UnsettledError(
            f"{context.source} mixes two encodings: line {line} is in UTF-8, and others are not. "
            "Save all of it as UTF-8, or set `encoding`."
        )
    elif accent := _TO_CHECK.search(text) or re.search(r"[^\x00-\x7f]", text):
        name += f", so that it holds the character {accent[0]!r}"
    context.guesses.append(f"The text was read as {name}; `encoding` overrides this.")
    return text


def _not_text(context: ReadContext, cause: str = "") -> UnsettledError:
    return UnsettledError(
        f"{context.source} is not a table: it is not Parquet, Feather or Excel, nor clean "
        f"text{cause}. Check the path and the file; for a rare encoding, set `encoding`."
    )
