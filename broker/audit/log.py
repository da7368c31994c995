"""Defines the audit log's format, and appends to it.

The log is a series of numbered files, the segments. Each line holds the hash of the line before,
and a separate file, the head, holds the hash of the last. So a line that was altered or removed
shows. Any number of brokers may append at once, and be killed at any point.

A writer locks the head for microseconds, but can be suspended just then. So nobody waits for the
lock. A record that cannot go to the main log goes to the first free side log, which has the same
format in a subfolder. The writer's next record in the main log says how many there are.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct

from stockade.backends import forks
from stockade.backends.sharing import Shared

VERSION = 1
GENESIS = b"0" * 64
HEAD = "audit.head"

_SEAL = b',"hash":"'
_SEAL_SIZE = len(_SEAL) + 64 + len(b'"}\n')
_HEAD_FORMAT = b"%012d %012d %020d %020d %s\n"
SEGMENT_BYTES = 16 << 20
KEPT_SEGMENTS = 16
_KEPT_SIDE_SEGMENTS = 2
_MAX_SIDE_LOGS = 256
_PATIENCE_SECONDS = 0.001  # enough for a writer that is running

_encode = msgspec.json.Encoder().encode


class Head(Struct):
    """Records where the log ends, so that losing its last lines shows. Writers lock its file."""

    first_segment: int = 1
    segment: int = 1
    size: int = 0
    sequence: int = 0
    hash: bytes = GENESIS

    def encode(self) -> bytes:
        return _HEAD_FORMAT % msgspec.structs.astuple(self)

    @classmethod
    def decode(cls, data: bytes) -> "Head | None":
        match = re.fullmatch(rb"(\d{12}) (\d{12}) (\d{20}) (\d{20}) ([0-9a-f]{64})\n", data)
        return match and cls(int(match[1]), int(match[2]), int(match[3]), int(match[4]), match[5])


def segment_path(folder: str, number: int) -> str:
    return f"{folder}/audit-{number:06d}.jsonl"


def side_path(folder: str, number: int) -> str:
    return f"{folder}/audit-side-{number}"


def side_logs(folder: str) -> list[int]:
    """Return the numbers of the side logs that exist."""
    found = (re.fullmatch(r"audit-side-([1-9]\d*)", name) for name in os.listdir(folder))
    return sorted(int(match[1]) for match in found if match)


def segments(folder: str) -> list[int]:
    """Return the numbers of the segments that exist, oldest first."""
    found = (re.fullmatch(r"audit-(\d{6,})\.jsonl", name) for name in os.listdir(folder))
    return sorted(int(match[1]) for match in found if match)


def _hash(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=32).hexdigest().encode()


def seal(fields: bytes, sequence: int, previous: bytes) -> tuple[bytes, bytes]:
    """Return the log line for a JSON object, and its hash, which covers the rest of the line."""
    body = b'{"v":%d,"seq":%d,%s,"prev":"%s"' % (VERSION, sequence, fields[1:-1], previous)
    digest = _hash(body)
    return b'%s%s%s"}\n' % (body, _SEAL, digest), digest


def unseal(line: bytes) -> tuple[int, bytes, bytes] | None:
    """Return a line's sequence number, the previous hash and its own, or None if it was altered."""
    body = line[:-_SEAL_SIZE]
    digest = _hash(body)
    start = re.match(rb'\{"v":\d+,"seq":(\d+),', body)
    if not start or line[-_SEAL_SIZE:] != b'%s%s"}\n' % (_SEAL, digest):
        return None
    return int(start[1]), body[-65:-1], digest


class AuditLog:
    """Appends records to the log in a folder. Any thread may use it, and it never waits."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._main = _Chain(folder, KEPT_SEGMENTS)
        self._unmentioned = 0
        """The highest side log that was written since the last record in the main log."""

    def append(self, fields: Mapping[str, object]) -> None:
        """Append a record, or raise OSError, in which case the action must not go ahead."""
        try:
            record = _encode(fields)
        except UnicodeError:  # a file's name need not be Unicode
            import json

            record = json.dumps(msgspec.to_builtins(fields), separators=(",", ":")).encode()
        with self._lock:
            if self._append_to_main(record):
                return
            for number in range(1, _MAX_SIDE_LOGS + 1):
                side = _Chain(side_path(self._folder, number), _KEPT_SIDE_SEGMENTS)
                with contextlib.closing(side):
                    if side.append(record):
                        self._unmentioned = max(self._unmentioned, number)
                        return
        raise OSError(errno.EBUSY, "Other brokers hold all of its locks")

    def _append_to_main(self, record: bytes) -> bool:
        if self._unmentioned:  # it was locked the last time too, so one try is enough
            if not self._main.append(b'%s,"side_logs":%d}' % (record[:-1], self._unmentioned)):
                return False
            self._unmentioned = 0
            return True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._main.append(record):
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def close(self) -> None:
        self._main.close()


_logs = Shared[AuditLog]()


@contextlib.contextmanager
def shared(folder: str) -> Iterator[AuditLog]:
    """Give this process's one writer of the log in a folder."""
    log = _logs.take(folder, lambda: AuditLog(folder))
    try:
        yield log
    finally:
        _logs.release(log)


class _Chain:
    """Appends to the segments in one folder, which is opened when it is first needed."""

    def __init__(self, folder: str, kept: int) -> None:
        self._folder, self._kept = folder, kept
        self._head_file = self._segment_file = -1
        self._head = Head()

    def append(self, record: bytes) -> bool:
        """Append a JSON object, unless another process holds the lock. Raises OSError."""
        try:
            self._lock()
            if not self._is_as_we_left_it():
                self._catch_up()
            self._write(record)
        except BlockingIOError:
            return False
        except BaseException:
            self.close()
            raise
        fcntl.flock(self._head_file, fcntl.LOCK_UN)
        return True

    def _lock(self) -> None:
        if self._head_file < 0:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            path = f"{self._folder}/{HEAD}"
            self._head_file = forks.withhold(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        fcntl.flock(self._head_file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _is_as_we_left_it(self) -> bool:
        """Return whether the head in memory is current, and its segment has room.

        Any other writer would have made the segment longer, or found it full.
        """
        if self._segment_file < 0 or self._head.size >= SEGMENT_BYTES:
            return False
        status = os.fstat(self._segment_file)
        return status.st_size == self._head.size and status.st_nlink > 0

    def _catch_up(self) -> None:
        """Read the head again, or rebuild it, and recover from a writer that was killed."""
        if not os.fstat(self._head_file).st_nlink:  # the folder was emptied
            self.close()
            self._lock()
        head = Head.decode(os.pread(self._head_file, 256, 0))
        is_rebuilt = head is None
        if head is None:
            numbers = segments(self._folder) or [1]
            head = Head(first_segment=numbers[0], segment=numbers[-1])
            os.ftruncate(self._head_file, 0)
        self._head = head
        self._open_segment()
        # A writer that was killed between its line and the head left a line, or a part of one.
        with open(self._segment_file, "rb", closefd=False) as segment:
            segment.seek(head.size)
            for line in segment:
                sealed = unseal(line)
                if sealed and (is_rebuilt or sealed[1] == head.hash):
                    head.sequence, _, head.hash = sealed
                elif not line.endswith(b"\n"):
                    os.ftruncate(self._segment_file, segment.tell() - len(line))
        head.size = os.fstat(self._segment_file).st_size

    def _open_segment(self) -> None:
        if self._segment_file >= 0:
            os.close(self._segment_file)
            self._segment_file = -1
        path = segment_path(self._folder, self._head.segment)
        self._segment_file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

    def _write(self, record: bytes) -> None:
        head = self._head
        if head.size >= SEGMENT_BYTES:
            self._rotate()
        line, digest = seal(record, head.sequence + 1, head.hash)
        if os.write(self._segment_file, line) != len(line):
            os.ftruncate(self._segment_file, head.size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        head.size, head.sequence, head.hash = head.size + len(line), head.sequence + 1, digest
        self._write_head()

    def _write_head(self) -> None:
        os.pwrite(self._head_file, self._head.encode(), 0)

    def _rotate(self) -> None:
        """Begin a new segment, and delete those beyond the number to keep."""
        head = self._head
        head.segment, head.size = head.segment + 1, 0
        head.first_segment = max(head.first_segment, head.segment - self._kept + 1)
        self._write_head()
        self._open_segment()
        for number in segments(self._folder):
            if number < head.first_segment:
                with contextlib.suppress(OSError):
                    os.unlink(segment_path(self._folder, number))

    def close(self) -> None:
        for descriptor in (self._segment_file, self._head_file):
            if descriptor >= 0:
                os.close(descriptor)
        self._head_file = self._segment_file = -1
