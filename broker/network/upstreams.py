"""Keeps a session's connections to the hosts whose requests are judged, for the next request."""

from collections.abc import Sequence

import trio
from msgspec import Struct

from stockade.broker.network import streams
from stockade.broker.network.dialler import Proxy
from stockade.broker.network.exchange import HttpStream

MAX_IDLE = 32
IDLE_SECONDS = 30.0
_FRESH_SECONDS = 1.5  # less than any common server keeps an idle connection

Origin = tuple[str, int, str | None]
"""A host, a port, and the name that TLS has verified, if it is TLS."""


class Upstream(Struct, eq=False):
    """One connection to a server."""

    origin: Origin
    server: HttpStream
    proxy: Proxy | None
    """The user's own proxy, if the connection leads to that and carries plain HTTP."""
    addresses: Sequence[str]
    """The addresses that passed the check against SSRF, of which it leads to one."""
    idle_since: float = 0.0

    def close(self) -> None:
        streams.socket_of(self.server.stream).close()


class Upstreams:
    """The idle connections. Whoever takes one closes it, or gives it back."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._idle: list[Upstream] = []
        nursery.start_soon(self._close_the_old)

    def take(self, origin: Origin, *, can_repeat: bool) -> Upstream | None:
        """Return an idle connection, if there is one.

        A server may close it just as a request sets out. So a request that cannot be repeated
        gets only a connection that was in use a moment ago.
        """
        oldest = trio.current_time() - (IDLE_SECONDS if can_repeat else _FRESH_SECONDS)
        for upstream in reversed([each for each in self._idle if each.origin == origin]):
            if upstream.idle_since < oldest:
                break
            self._idle.remove(upstream)
            if not streams.socket_of(upstream.server.stream).is_readable():
                return upstream
            upstream.close()
        return None

    def give_back(self, upstream: Upstream) -> None:
        """Keep the connection if both sides have finished their messages, or else close it."""
        if upstream.server.http.trailing_data != (b"", False) or not upstream.server.start_again():
            upstream.close()
            return
        upstream.idle_since = trio.current_time()
        self._idle.append(upstream)
        if len(self._idle) > MAX_IDLE:
            self._idle.pop(0).close()

    async def _close_the_old(self) -> None:
        try:
            while True:
                await trio.sleep(IDLE_SECONDS)
                while self._idle and self._idle[0].idle_since < trio.current_time() - IDLE_SECONDS:
                    self._idle.pop(0).close()
        finally:
            while self._idle:
                self._idle.pop().close()
