"""Sends a command's datagrams for it, from a twin of its socket that has the same address."""

import _socket
import errno
import os
import struct

from stockade.backends.launcher.mediator import loopback
from stockade.backends.launcher.mediator.caller import Tracee, failure
from stockade.backends.launcher.mediator.held import SocketCopies, SocketCopy
from stockade.backends.launcher.mediator.loopback import INET, Registry
from stockade.backends.launcher.mediator.sockets import UNIX, Sockets, address_at, on_loopback
from stockade.backends.launcher.mediator.waiting import BlockingCalls
from stockade.backends.launcher.syscalls import call

_HEADER = struct.Struct("QI4xQQQQ8x")  # address and size, vectors and count, control and size
_MAX_DATAGRAM, _MAX_VECTORS = 1 << 18, 1024
_REUSE = _socket.SOL_SOCKET, _socket.SO_REUSEADDR


class Datagrams:
    def __init__(
        self, copies: SocketCopies, sockets: Sockets, registry: Registry, blocking: BlockingCalls
    ) -> None:
        self._copies, self._sockets = copies, sockets
        self._registry, self._blocking = registry, blocking

    def _receive_only(self, caller: Tracee, descriptor: int) -> SocketCopy | None:
        """Any other call goes on, as nothing that the command holds can send to an address."""
        try:
            held = self._copies.find(caller, descriptor) if self._copies.held else None
        except OSError:
            held = None
        if held and self._sockets.is_receive_only(held):
            return held
        caller.proceed()
        return None

    def send_to(
        self,
        caller: Tracee,
        descriptor: int,
        data: int,
        size: int,
        flags: int = 0,
        to: int = 0,
        to_size: int = 0,
    ) -> int | None:
        held = self._receive_only(caller, descriptor)
        return self._send(caller, held, [(data, size)], flags, to, to_size) if held else None

    def send_vectors(self, caller: Tracee, descriptor: int, at: int, count: int) -> int | None:
        held = self._receive_only(caller, descriptor)
        return self._send(caller, held, _vectors(caller, at, count), 0, 0, 0) if held else None

    def send_message(
        self, caller: Tracee, descriptor: int, at: int, flags: int, *, is_list: bool
    ) -> int | None:
        """Of a list only the first is sent, as the kernel may do too."""
        if not (held := self._receive_only(caller, descriptor)):
            return None
        to, to_size, vectors, count, _, control = _HEADER.unpack(caller.read(at, _HEADER.size))
        if control and held.socket.family == UNIX:
            raise failure(errno.EOPNOTSUPP)
        pieces = _vectors(caller, vectors, count)
        if is_list:
            caller.write(at + _HEADER.size, struct.pack("I", sum(size for _, size in pieces)))
        return self._send(caller, held, pieces, flags, to, to_size, 1 if is_list else None)

    def _send(
        self,
        caller: Tracee,
        held: SocketCopy,
        pieces: list[tuple[int, int]],
        flags: int,
        to: int,
        to_size: int,
        answer: int | None = None,
    ) -> int | None:
        if sum(size for _, size in pieces) > _MAX_DATAGRAM:
            raise failure(errno.EMSGSIZE)
        if not (given := address_at(caller, to, to_size) if to and to_size else held.peer):
            raise failure(errno.EDESTADDRREQ)
        data = b"".join(caller.read(*piece) for piece in pieces)
        if not (address := self._sockets.destination(caller, held, given, if_served=True)):
            return len(data) if answer is None else answer
        twin = caller.keep(os.dup(self._twin(held, address).fileno()))

        def send(waiting: int = 0) -> int:
            how = waiting | flags & _socket.MSG_MORE
            count = call("sendto", twin, data, len(data), how, address, len(address))
            return count if answer is None else answer

        try:
            return send(_socket.MSG_DONTWAIT)
        except BlockingIOError:
            if not os.get_blocking(held.socket.fileno()):
                raise
        self._blocking.start(caller, send)
        return None

    def _twin(self, held: SocketCopy, to: bytes) -> _socket.socket:
        socket, family = held.socket, held.socket.family
        if family == UNIX:  # a name cannot be shared, so this one has none
            if not held.twins:
                held.twins[b""] = on_loopback(UNIX, socket.type)
            return held.twins[b""]
        if not socket.getsockname()[1]:
            self._sockets.bind_locally(held, bytes(4 if family == INET else 16), 0)
        text, port = socket.getsockname()[:2]
        host = loopback.parse(family, loopback.pack(family, _socket.inet_pton(family, text), 0))[0]
        if not any(host):
            host = loopback.LOCAL[len(loopback.parse(family, to)[0])]
        if host not in held.twins:
            self._registry.add(b"%d" % held.inode)
            held.twins[host] = self._make_twin(socket, host, port)
        return held.twins[host]

    def _make_twin(self, socket: _socket.socket, host: bytes, port: int) -> _socket.socket:
        """It is connected to a port that never sends, so that the command gets all that arrives."""
        twin, reused = on_loopback(socket.family, socket.type), socket.getsockopt(*_REUSE)
        self._registry.add(b"%d" % os.fstat(twin.fileno()).st_ino)
        for each in (socket, twin):
            each.setsockopt(*_REUSE, 1)
        try:
            for name, number in (("bind", port), ("connect", 1)):
                address = loopback.pack(socket.family, host, number)
                call(name, twin.fileno(), address, len(address))
        finally:
            socket.setsockopt(*_REUSE, reused)
        return twin


def _vectors(caller: Tracee, address: int, count: int) -> list[tuple[int, int]]:
    if count > _MAX_VECTORS:
        raise failure(errno.EMSGSIZE)
    return list(struct.iter_unpack("QQ", caller.read(address, 16 * count)))
