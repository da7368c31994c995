"""Reads and verifies the log."""

import contextlib
import heapq
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from stockade.broker.audit import log
from stockade.broker.audit.log import GENESIS, Head

_MENTION = re.compile(rb',"side_logs":(\d{1,3}),"prev":')


def _lines(folder: str, first: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield each line from segment `first` on, after its place as `path:row`."""
    for number in log.segments(folder) if os.path.isdir(folder) else ():
        path = log.segment_path(folder, number)
        if number >= first:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as segment:
                yield from ((f"{path}:{row}", line) for row, line in enumerate(segment, 1))


def _sides(folder: str) -> list[str]:
    numbers = log.side_logs(folder) if os.path.isdir(folder) else []
    return [log.side_path(folder, number) for number in numbers]


def records(folder: str) -> Iterator[dict[str, Any]]:
    """Yield the records, oldest first. A damaged line is left to `verify` to report."""
    yield from heapq.merge(*map(_records_in, [folder, *_sides(folder)]), key=_time_of)


def _time_of(record: dict[str, Any]) -> float:
    return time if isinstance(time := record.get("time"), float) else 0


def _records_in(folder: str) -> Iterator[dict[str, Any]]:
    for _, line in _lines(folder):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                yield record


def verify(folder: str) -> tuple[int, list[str]]:
    """Check the hash chains. Return how many records are sound, and a sentence for each problem."""
    count, problems, mentioned = _verify_chain(folder)
    highest = max((int(side.rpartition("-")[2]) for side in mentioned), default=0)
    # A writer passes over a side log only if it is locked, so each lower one was there too.
    passed = [log.side_path(folder, number) for number in range(1, highest)]
    for side in dict.fromkeys([*passed, *mentioned, *_sides(folder)]):
        more, found, _ = _verify_chain(side)
        is_gone = side in passed and not os.path.exists(f"{side}/{log.HEAD}")
        if (is_gone or side in mentioned) and not (more or found):
            found = [f"{side} is missing or empty."]
        count, problems = count + more, problems + found
    return count, problems


def _read_head(folder: str) -> Head | None:
    """Read the head without its lock, for which a reader or a writer would have to wait."""
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/{log.HEAD}", "rb") as file:
        data = None
        while data != (data := os.pread(file.fileno(), 256, 0)):  # a write may be half done
            pass
        return Head.decode(data)
    return None


def _verify_chain(folder: str) -> tuple[int, list[str], dict[str, None]]:
    """Check one chain as `verify` does, and also return the side logs that it mentions."""
    head, mentioned = _read_head(folder), dict[str, None]()
    first = head.first_segment if head else 1
    problems: list[str] = []
    # What the first line follows is only known until old segments have been dropped.
    previous, count, has_head = GENESIS if first == 1 else None, 0, not (head and head.sequence)
    for place, line in _lines(folder, first):
        if not (count or problems or place.startswith(log.segment_path(folder, first))):
            problems.append(f"{log.segment_path(folder, first)} is missing or empty.")
        sealed = log.unseal(line)
        if sealed is None:
            if not (has_head and not line.endswith(b"\n")):  # else it is still being written
                problems.append(f"{place} was altered.")
            previous = None
            continue
        if previous not in (None, sealed[1]):
            problems.append(f"A line before {place} was removed or replaced.")
        previous, count = sealed[2], count + 1
        if mention := _MENTION.search(line):
            mentioned[log.side_path(folder, int(mention[1]))] = None
        has_head |= head is not None and previous == head.hash
    if head is None and count > 1 and not _read_head(folder):  # it may have been made since
        problems.append(f"{folder}/{log.HEAD} is missing, so the log's end is unknown.")
    elif head and not has_head:
        problems.append(f"The log should end with record {head.sequence}, which is not there.")
    return count, problems, mentioned
