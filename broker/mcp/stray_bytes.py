"""Carries the stray bytes of names that are not UTF-8 past the MCP SDK's parser.

JSON writes such a byte as a lone surrogate, which the SDK refuses. So each is swapped for a marker
in the incoming line, and swapped back in the call's arguments.
"""

import os
import re
from collections.abc import AsyncIterator
from typing import Any

import trio

_MARKER = os.urandom(12).hex()
_LIKELY = re.compile(r"\\u[dD][cC][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that they are stepped over.
_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD]...|\\u([dD][cC][89a-fA-F][0-9a-fA-F])")


def _marked(line: str) -> str:
    if not _LIKELY.search(line):
        return line
    return _ESCAPE.sub(lambda found: _MARKER + found[1] if found[1] else found[0], line)


async def marked_lines() -> AsyncIterator[str]:
    """Yield the lines of standard input, which no child can then read."""
    with open(os.dup(0), encoding="utf-8", errors="replace") as source:
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(nothing)
        while line := await trio.to_thread.run_sync(lambda: _marked(source.readline())):
            yield line


def restored(value: Any) -> Any:
    """Return plain values with each marker turned back into its surrogate."""
    if isinstance(value, str) and _MARKER in value:
        return re.sub(f"{_MARKER}(....)", lambda found: chr(int(found[1], 16)), value)
    if isinstance(value, list):
        return [restored(item) for item in value]
    if isinstance(value, dict):
        return {restored(key): restored(item) for key, item in value.items()}
    return value
