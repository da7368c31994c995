"""Keeps the head and the tail of a stream, in bounded memory."""

from collections import deque

from stockade.broker.events import Stream
from stockade.broker.result import Result, keep_bytes


class Capture:
    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head = b""
        self._tail: deque[bytes] = deque()
        self._tail_size = self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        self._tail.append(data)
        self._tail_size += len(data)
        if not self._head:
            if self._tail_size <= 2 * self._half:
                return
            whole = b"".join(self._tail)
            self._head, self._tail = whole[: self._half], deque([whole[self._half :]])
            self._tail_size -= self._half
        while self._tail_size - len(self._tail[0]) >= self._half:
            self._tail_size -= len(self._tail.popleft())

    @property
    def dropped(self) -> int:
        return self._total - 2 * self._half if self._head else 0

    def content(self) -> bytes:
        tail = b"".join(self._tail)
        if not self._head:
            return tail
        return b"%s\n[%d bytes dropped]\n%s" % (self._head, self.dropped, tail[-self._half :])


class Output:
    """Both of a command's streams."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streams: dict[Stream, Capture] = {}

    def add(self, stream: Stream, data: bytes) -> None:
        if stream not in self._streams:
            self._streams[stream] = Capture(self._limit)
        self._streams[stream].add(data)

    def holds(self, lowercase: bytes) -> bool:
        return any(lowercase in capture.content().lower() for capture in self._streams.values())

    def put_into(self, result: Result) -> None:
        for stream, capture in self._streams.items():
            text, is_lossy = decode(data := capture.content())
            setattr(result, stream, text)
            if is_lossy:
                keep_bytes(result, stream, data)
            result.lossy |= is_lossy
            result.truncated += capture.dropped


def decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether any byte had to be replaced."""
    text = data.decode(errors="replace")
    return text, "\ufffd" in text and text.count("\ufffd") > data.count("\ufffd".encode())
