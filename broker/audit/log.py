"""Appends to the log. Any number of brokers may do so at once, and be killed at any point."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Mapping

import msgspec

from stockade.broker.audit import format as audit_format
from stockade.broker.audit.format import Head

SEGMENT_BYTES = 16 << 20
KEPT_SEGMENTS = 16
_LOCK_SECONDS = 2  # a writer holds the lock for microseconds, unless it has been suspended

_encode = msgspec.json.Encoder().encode


class AuditLog:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._head_file = self._segment_file = -1
        self._head = Head()

    def append(self, fields: Mapping[str, object]) -> None:
        """Raises OSError if the record is not in the log."""
        try:
            record = _encode(fields)
        except UnicodeError:  # a file's name need not be Unicode
            import json

            record = json.dumps(msgspec.to_builtins(fields), separators=(",", ":")).encode()
        try:
            self._lock()
            if not self._is_as_we_left_it():
                self._catch_up()
            self._write(record)
        except BaseException:
            self.close()
            raise
        fcntl.flock(self._head_file, fcntl.LOCK_UN)

    def _lock(self) -> None:
        if self._head_file < 0:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            path = f"{self._folder}/{audit_format.HEAD}"
            self._head_file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        deadline = None
        while True:
            try:
                fcntl.flock(self._head_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                deadline = deadline or time.monotonic() + _LOCK_SECONDS
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "Another broker holds its lock") from None
                time.sleep(0.0001)
            else:
                return

    def _is_as_we_left_it(self) -> bool:
        """Any other writer would have made the segment longer, or found it full."""
        if self._segment_file < 0 or self._head.size >= SEGMENT_BYTES:
            return False
        status = os.fstat(self._segment_file)
        return status.st_size == self._head.size and status.st_nlink > 0

    def _catch_up(self) -> None:
        if not os.fstat(self._head_file).st_nlink:  # the folder was emptied
            self.close()
            self._lock()
        head = Head.decode(os.pread(self._head_file, 256, 0))
        is_rebuilt = head is None
        if head is None:
            numbers = audit_format.segments(self._folder) or [1]
            head = Head(first_segment=numbers[0], segment=numbers[-1])
            os.ftruncate(self._head_file, 0)
        self._head = head
        self._open_segment()
        # A writer that was killed between its line and the head left a line, or a part of one.
        with open(self._segment_file, "rb", closefd=False) as segment:
            segment.seek(head.size)
            for line in segment:
                sealed = audit_format.unseal(line)
                if sealed and (is_rebuilt or sealed[1] == head.hash):
                    head.sequence, _, head.hash = sealed
                elif not line.endswith(b"\n"):
                    os.ftruncate(self._segment_file, segment.tell() - len(line))
        head.size = os.fstat(self._segment_file).st_size

    def _open_segment(self) -> None:
        if self._segment_file >= 0:
            os.close(self._segment_file)
            self._segment_file = -1
        path = audit_format.segment_path(self._folder, self._head.segment)
        self._segment_file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

    def _write(self, record: bytes) -> None:
        head = self._head
        if head.size >= SEGMENT_BYTES:
            self._rotate()
        line, digest = audit_format.seal(record, head.sequence + 1, head.hash)
        if os.write(self._segment_file, line) != len(line):
            os.ftruncate(self._segment_file, head.size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        head.size, head.sequence, head.hash = head.size + len(line), head.sequence + 1, digest
        self._write_head()

    def _write_head(self) -> None:
        os.pwrite(self._head_file, self._head.encode(), 0)

    def _rotate(self) -> None:
        head = self._head
        head.segment, head.size = head.segment + 1, 0
        head.first_segment = max(head.first_segment, head.segment - KEPT_SEGMENTS + 1)
        self._write_head()
        self._open_segment()
        for number in audit_format.segments(self._folder):
            if number < head.first_segment:
                with contextlib.suppress(OSError):
                    os.unlink(audit_format.segment_path(self._folder, number))

    def close(self) -> None:
        for descriptor in (self._segment_file, self._head_file):
            if descriptor >= 0:
                os.close(descriptor)
        self._head_file = self._segment_file = -1
