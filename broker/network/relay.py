"""Copies bytes between two streams, in both directions."""

import contextlib
import os

import trio

IDLE_SECONDS = 3600.0

# Shared by all of a session's tunnels: nothing waits between filling and emptying it.
_SCRATCH_BYTES = 1 << 19

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, OSError)


class Relay:
    def __init__(self) -> None:
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))

    async def between(self, first: trio.abc.Stream, second: trio.abc.Stream) -> None:
        """Until both have ended, either breaks, or nothing has passed for too long."""
        async with trio.open_nursery() as nursery:
            scope = nursery.cancel_scope
            scope.deadline = trio.current_time() + IDLE_SECONDS
            nursery.start_soon(self._copy, first, second, scope)
            nursery.start_soon(self._copy, second, first, scope)

    async def _copy(
        self, source: trio.abc.Stream, sink: trio.abc.Stream, scope: trio.CancelScope
    ) -> None:
        try:
            while True:
                if isinstance(source, trio.SocketStream) and isinstance(sink, trio.SocketStream):
                    rest = await self._pass_on(source.socket.fileno(), sink.socket.fileno())
                else:
                    rest = bytes(await source.receive_some()) or None
                if rest is None:
                    break
                if rest:
                    await sink.send_all(rest)
                if (
                    scope.deadline
                    < (later := trio.current_time() + IDLE_SECONDS) - IDLE_SECONDS / 20
                ):
                    scope.deadline = later
            if isinstance(sink, trio.abc.HalfCloseableStream):
                await sink.send_eof()
        except BROKEN:
            scope.cancel()

    async def _pass_on(self, source: int, sink: int) -> bytes | None:
        """What the sink had no room for, or None at the end."""
        await trio.lowlevel.wait_readable(source)
        for _ in range(8):
            try:
                count = os.readv(source, [self._scratch])
            except BlockingIOError:
                break
            if not count:
                return None
            sent = 0
            with contextlib.suppress(BlockingIOError):
                sent = os.write(sink, self._scratch[:count])
            if sent < count:
                return bytes(self._scratch[sent:count])
        return b""
