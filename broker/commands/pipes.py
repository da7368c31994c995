"""The pipes for a command's output. Backends are promised the same two for a whole sandbox."""

import contextlib
import fcntl
import os
import select
import sys

import trio

from stockade.backends import forks
from stockade.broker.events import Stream

CHUNK = 1 << 18
_DISCARD_PAUSE = 0.002  # so that endless output does not keep the broker busy
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class Pipes:
    def __init__(self) -> None:
        self.readers: dict[Stream, int] = {}
        self.writers: list[int] = []
        self._poll = select.poll()
        try:
            for stream in _STREAMS:
                reader, writer = forks.pipe()
                self.readers[stream] = reader
                self.writers.append(writer)
                os.set_blocking(reader, False)
                self._poll.register(reader, select.POLLIN)
        except OSError:
            self.close()
            raise
        if sys.platform == "linux":  # so that a busy writer need not wait for the next read
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(self.writers[0], fcntl.F_SETPIPE_SZ, CHUNK)

    def are_empty(self) -> bool:
        return not self._poll.poll(0)

    def reset(self) -> bool:
        """Undo the last command's flags, and return whether the pipes can serve the next."""
        for writer in self.writers:
            fcntl.fcntl(writer, fcntl.F_SETFL, 0)
        return len(self.readers) == 2 and self.are_empty()

    async def discard(self) -> None:
        """Drop all that is written from now on, and close once nobody holds a writing end."""

        async def empty(reader: int) -> None:
            while True:
                await trio.lowlevel.wait_readable(reader)
                with contextlib.suppress(BlockingIOError):
                    if not os.read(reader, CHUNK):
                        return
                await trio.sleep(_DISCARD_PAUSE)

        try:
            while self.writers:
                os.close(self.writers.pop())
            async with trio.open_nursery() as nursery:
                for reader in self.readers.values():
                    nursery.start_soon(empty, reader)
        finally:
            self.close()

    def close(self) -> None:
        while self.readers:
            os.close(self.readers.popitem()[1])
        while self.writers:
            os.close(self.writers.pop())
