"""Encodes and decodes JSON in pieces, since `json` holds the GIL even in another thread."""

import json
import json.scanner
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import trio

from stockade.broker import piecewise
from stockade.broker.result import Result

_scan = json.decoder.scanstring  # type: ignore[attr-defined]
_CHARACTERS = 3 << 15  # a multiple of three, so that pieces of base64 can be joined
_ITEMS = 256
# A string may be cut before an escape that is not the second of a pair, or well after any.
_CUT = re.compile(r"(?<!\\)\\(?!u[dD][c-fC-F])|(?<=[^\\]{6})(?!\\)")


async def value_of(line: bytes) -> Any:
    """Parse a line of JSON, or raise ValueError or RecursionError."""
    if len(line) <= piecewise.PIECE:
        return json.loads(line.decode("utf-8-sig"))
    # The scanner in Python would take digits from outside ASCII, so `loads` reads each number.
    decoder: Any = json.JSONDecoder(parse_int=json.loads, parse_float=json.loads)
    decoder.parse_string = _string_at
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]

    def parse() -> Any:
        return decoder.decode(piecewise.decode(line, "utf-8-sig"))

    try:
        # A limiter of its own keeps a `cancel` behind this line from waiting for busy actions.
        return await trio.to_thread.run_sync(parse, limiter=trio.CapacityLimiter(1))
    except RuntimeError:  # no thread could be started, or else it is raised again
        return parse()


def _string_at(text: str, start: int, strict: bool) -> tuple[str, int]:
    """Return the string whose opening quote is before `start`, and the offset after its end."""
    parts, size = [], 64
    while cut := _CUT.search(text, min(start + size, len(text))):
        if (end := cut.start()) == len(text):
            break
        part, after = _scan(text[start:end] + '"', 0, strict)
        parts.append(part)
        if start + after <= end:
            return "".join(parts), start + after
        start, size = end, min(4 * size, _CHARACTERS)
    part, after = _scan(text, start, strict)
    return "".join([*parts, part]), after


async def line_of(value: object) -> bytearray:
    """Return plain values and Results as a line of JSON. A large one lets other tasks run."""
    line, since = bytearray(), 0
    for piece in _pieces(value):
        line += piece.encode()
        if len(line) - since >= _CHARACTERS:
            since = len(line)
            await trio.lowlevel.checkpoint()
    line += b"\n"
    return line


def _whole(value: object) -> str:
    # Not msgspec's encoder, which refuses the surrogates that stand for a name's stray bytes.
    return json.dumps(msgspec.to_builtins(value))


def _pieces(value: object) -> Iterator[str]:
    if not _is_large(value):
        yield _whole(value)
    elif isinstance(value, Result):
        yield from _pieces(msgspec.structs.asdict(value))
    elif isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield f"{', ' if at else '{'}{json.dumps(str(key))}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, str | bytes | list):
        step, ends, glue = (
            (_ITEMS, "[]", ", ") if isinstance(value, list) else (_CHARACTERS, '""', "")
        )
        for at in range(0, len(value), step):
            yield (glue if at else ends[0]) + _whole(value[at : at + step])[1:-1]
        yield ends[1]


def _is_large(value: object) -> bool:
    if isinstance(value, Result):
        return any(map(_is_large, msgspec.structs.astuple(value)))
    if isinstance(value, dict):
        return any(map(_is_large, value.values()))
    if isinstance(value, str | bytes):
        return len(value) > _CHARACTERS
    return isinstance(value, list) and len(value) > _ITEMS
