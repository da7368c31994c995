"""Reads and writes git's pkt-lines: four hex digits of length, which count themselves, and data."""

import re

FLUSH = b"0000"
MAX_LINE = 65520


class Malformed(ValueError):
    """The bytes are not in the one form that every server reads alike. The message says how."""


def encode(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def decode(buffer: bytes | bytearray, start: int) -> tuple[bytes | None, int] | None:
    """Return the line at `start` and where it ends, or None if it has not all arrived.

    The line is None for a flush. An empty line and protocol v2's other markers raise Malformed,
    since a push has none, and servers differ on whether they end a list.
    """
    digits = bytes(buffer[start : start + 4])
    if not re.fullmatch(rb"[0-9a-f]*", digits):
        raise Malformed("a line does not start with its length")
    if len(digits) < 4:
        return None
    if digits == FLUSH:
        return None, start + 4
    if not 4 < (size := int(digits, 16)) <= MAX_LINE:
        raise Malformed("a line has an impossible length")
    end = start + size
    return (bytes(buffer[start + 4 : end]), end) if end <= len(buffer) else None


def on_side_band(data: bytes, line_size: int) -> bytes:
    """Return data as the whole of a multiplexed answer, in lines of at most `line_size` bytes."""
    step = line_size - 5
    return (
        b"".join(encode(b"\1" + data[at : at + step]) for at in range(0, len(data), step)) + FLUSH
    )
