"""Encodes JSON a little at a time, since the encoder holds the GIL even in another thread."""

import json
from collections.abc import Iterator

import trio

_CHARACTERS, _ITEMS = 1 << 17, 256


async def line_of(value: object) -> bytearray:
    """Return plain values as a line of JSON. A large one lets other tasks run meanwhile."""
    line, since = bytearray(), 0
    for piece in _pieces(value):
        line += piece.encode()
        if len(line) - since >= _CHARACTERS:
            since = len(line)
            await trio.lowlevel.checkpoint()
    line += b"\n"
    return line


def _pieces(value: object) -> Iterator[str]:
    # Not msgspec's encoder, which refuses the surrogates that stand for a name's stray bytes.
    if not _is_large(value):
        yield json.dumps(value)
    elif isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield f"{', ' if at else '{'}{json.dumps(str(key))}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, str | list | tuple):
        step, ends, glue = (
            (_CHARACTERS, '""', "") if isinstance(value, str) else (_ITEMS, "[]", ", ")
        )
        for at in range(0, len(value), step):
            yield (glue if at else ends[0]) + json.dumps(value[at : at + step])[1:-1]
        yield ends[1]


def _is_large(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_large, value.values()))
    if isinstance(value, str):
        return len(value) > _CHARACTERS
    return isinstance(value, list | tuple) and len(value) > _ITEMS
