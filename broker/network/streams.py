"""Makes TLS streams that move large bodies in large pieces."""

import contextlib
import ssl
from typing import Any

import trio

PIECE = 1 << 19
_RECORD = 1 << 14  # the most that one read returns, however much room is allocated for it


class _GreedyObject(ssl.SSLObject):
    """Decrypts all the records that have arrived. Trio would go round its loop for each 16 KiB."""

    def read(self, room: int = 1024, buffer: Any = None) -> bytes:
        pieces = [super().read(min(room, _RECORD))]
        with contextlib.suppress(ssl.SSLWantReadError):
            while pieces[-1] and (room := room - len(pieces[-1])):
                pieces.append(super().read(min(room, _RECORD)))
        return b"".join(pieces)


class Resumed(trio.abc.Stream):
    """A stream from which `early` has been read already, and is to be read again."""

    def __init__(self, stream: trio.abc.Stream, early: bytes = b"") -> None:
        self.transport_stream, self._early = stream, early

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if not self._early:
            return await self.transport_stream.receive_some(max_bytes or PIECE)
        await trio.lowlevel.checkpoint()
        data, self._early = self._early[:max_bytes], self._early[max_bytes or len(self._early) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.transport_stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self.transport_stream.aclose()


async def secured(
    stream: trio.abc.Stream, context: ssl.SSLContext, name: str | None, early: bytes = b""
) -> trio.abc.Stream:
    """Shake hands as the client of `name`, or without one as the server, and return the stream."""
    context.sslobject_class = _GreedyObject
    tls = trio.SSLStream(
        Resumed(stream, early),
        context,
        server_hostname=name,
        server_side=name is None,
        https_compatible=True,
    )
    await tls.do_handshake()
    return tls


def socket_of(stream: trio.abc.Stream) -> trio.socket.SocketType:
    """Return the socket beneath all of a stream's layers."""
    while isinstance(stream, trio.SSLStream | Resumed):
        stream = stream.transport_stream
    assert isinstance(stream, trio.SocketStream)
    return stream.socket
