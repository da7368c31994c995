"""Works on many megabytes a piece at a time, for use in a thread.

One call to a method of `bytes` or `str` holds the GIL until it returns, and so holds up the event
loop from any thread. Between two pieces the loop gets its turn, and joining bytes frees the GIL.
"""

import codecs
from collections.abc import Iterator
from typing import AnyStr

PIECE = 1 << 18


def pieces(whole: AnyStr, start: int = 0, end: int | None = None) -> Iterator[AnyStr]:
    end = len(whole) if end is None else end
    for at in range(start, end, PIECE):
        yield whole[at : min(at + PIECE, end)]


def encode(text: str, errors: str) -> bytes:
    return b"".join([piece.encode(errors=errors) for piece in pieces(text)])


def decode(data: bytes, encoding: str = "utf-8") -> str:
    """Return the text, or raise UnicodeError."""
    return "".join([*codecs.iterdecode(pieces(data), encoding)])


def count_lines(data: bytes, start: int, end: int) -> int:
    """Return the number of line feeds between two offsets."""
    return sum(data.count(b"\n", at, min(at + PIECE, end)) for at in range(start, end, PIECE))


def with_lf(data: bytes) -> bytes:
    """Return the data with each CRLF as LF. If it has no CR, that is the same object."""
    if b"\r" not in data:
        return data
    done, start = [], 0
    while start < len(data):
        end = start + PIECE + (data[start + PIECE : start + PIECE + 1] == b"\n")
        done.append(data[start:end].replace(b"\r\n", b"\n"))
        start = end
    return b"".join(done)
