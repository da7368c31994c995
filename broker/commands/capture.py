"""Keeps the head and the tail of a stream, in bounded memory."""

from stockade.broker.events import Stream
from stockade.broker.result import Result, keep_bytes


class Capture:
    """One buffer grows in place, since most of what large output costs is fresh memory."""

    def __init__(self, limit: int) -> None:
        self._half, self._total = limit // 2, 0
        self._head, self._tail = b"", bytearray()

    def add(self, data: bytes) -> None:
        self._total += len(data)
        self._tail += data
        if self.dropped:
            self._head = self._head or bytes(self._tail[: self._half])
            del self._tail[: len(self._tail) - self._half]

    @property
    def dropped(self) -> int:
        return max(self._total - 2 * self._half, 0)

    def content(self) -> bytes | bytearray:
        """Return what was kept, without a copy if that is all of it."""
        if not self.dropped:
            return self._tail
        return b"%s\n[%d bytes dropped]\n%s" % (self._head, self.dropped, self._tail)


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
                keep_bytes(result, stream, bytes(data))
            result.lossy |= is_lossy
            result.truncated += capture.dropped


def decode(data: bytes | bytearray) -> tuple[str, bool]:
    """The text, and whether any byte had to be replaced."""
    text = data.decode(errors="replace")
    return text, "\ufffd" in text and text.count("\ufffd") > data.count("\ufffd".encode())
