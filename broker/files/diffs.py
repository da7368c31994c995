"""Says what an edit changed, at a cost that does not grow with the rest of the file."""

import difflib
import io
import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any

from stockade.broker import piecewise
from stockade.policy.escaping import printable

_CONTEXT = 3
_MAX_BYTES = 1 << 20
_MAX_LINES = 50_000
_PIECE = 4096
_SECONDS = 1.0


class _Matcher(difflib.SequenceMatcher[bytes]):
    """A SequenceMatcher with a deadline, since comparing can take quadratic time.

    The lines that both begin and end with are not compared. Past the deadline, or if too many lie
    between those, all that is left counts as changed.
    """

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        head = _count_equal(old, new)
        tail = _count_equal(reversed(old[head:]), reversed(new[head:]))
        self._head, self._ends = head, (len(old) - tail, len(old), len(new) - tail, len(new))
        middles = old[head : len(old) - tail], new[head : len(new) - tail]
        super().__init__(None, *middles)
        is_feasible = max(map(len, middles)) <= _MAX_LINES
        self._deadline = time.monotonic() + _SECONDS if is_feasible else 0

    def get_opcodes(self) -> list[Any]:
        head = self._head
        middle = [(kind, *(at + head for at in span)) for kind, *span in super().get_opcodes()]
        first = [("equal", 0, head, 0, head)] if head else []
        return first + middle + ([("equal", *self._ends)] if self._ends[0] < self._ends[1] else [])

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.monotonic() > self._deadline:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _count_equal(old: Iterable[bytes], new: Iterable[bytes]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, old, new)))


def unified(before: bytes, after: bytes, name: str) -> str:
    """Return a unified diff of two versions of a file, cut short if it is very large."""
    if before == after:
        return ""
    start = _common_start(before, after)
    tail = min(_common_end(before, after), len(before) - start, len(after) - start)
    end = len(before) - tail
    for _ in range(_CONTEXT + 1):
        start = max(before.rfind(b"\n", 0, start), 0)
        end = before.find(b"\n", end) + 1 or len(before)
    start += start > 0
    tail = len(before) - end
    parts = [
        text[start : min(len(text) - tail, start + 4 * _MAX_BYTES)] for text in (before, after)
    ]
    old, new = (io.BytesIO(part).readlines(4 * _MAX_BYTES)[:_MAX_LINES] for part in parts)
    body = b"".join(hunks(old, new, piecewise.count_lines(before, 0, start)))
    label = printable(name.lstrip("/"))
    text = f"--- a/{label}\n+++ b/{label}\n{body[:_MAX_BYTES].decode(errors='replace')}"
    compared = sum(map(len, old + new)) + 2 * (start + tail)
    is_cut = len(body) > _MAX_BYTES or compared < len(before) + len(after)
    return text + "\n[the diff was cut here]\n" * is_cut


def hunks(old: list[bytes], new: list[bytes], skipped: int) -> Iterator[bytes]:
    """Yield the diff's hunks, for excerpts that begin after `skipped` lines of the file."""

    def span(first: int, last: int) -> bytes:
        return b"%d,%d" % (skipped + first + (last > first), last - first)

    def marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            yield mark + line + b"\n\\ No newline at end of file\n" * (not line.endswith(b"\n"))

    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        yield b"@@ -%s +%s @@\n" % (span(first[1], last[2]), span(first[3], last[4]))
        for kind, old_from, old_to, new_from, new_to in group:
            yield from marked(b" " if kind == "equal" else b"-", old[old_from:old_to])
            if kind != "equal":
                yield from marked(b"+", new[new_from:new_to])


def _common_start(first: bytes, second: bytes) -> int:
    """Return the length of the longest common prefix."""
    size, limit = 0, min(len(first), len(second))
    for step in (_PIECE, 1):
        while size + step <= limit and first[size : size + step] == second[size : size + step]:
            size += step
    return size


def _common_end(first: bytes, second: bytes) -> int:
    """Return the length of the longest common suffix."""
    size, limit = 0, min(len(first), len(second))
    for step in (_PIECE, 1):
        while size + step <= limit and (
            first[-size - step : -size or None] == second[-size - step : -size or None]
        ):
            size += step
    return size
