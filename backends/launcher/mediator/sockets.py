"""Makes, binds and connects a command's sockets."""

import _socket
import errno
import os
import struct

from stockade.backends.call import Call
from stockade.backends.launcher.mediator import loopback
from stockade.backends.launcher.mediator.caller import Tracee, failure, read_proc
from stockade.backends.launcher.mediator.held import SocketCopies, SocketCopy
from stockade.backends.launcher.mediator.loopback import INET, INET6, Registry
from stockade.backends.launcher.mediator.unix import UnixNames
from stockade.backends.launcher.mediator.waiting import BlockingCalls
from stockade.backends.launcher.plans import DATAGRAM_DESCRIPTORS
from stockade.backends.launcher.reports import Reports
from stockade.backends.launcher.seccomp_notify import as_int
from stockade.backends.launcher.syscalls import call

UNIX, STREAM, DATAGRAM = _socket.AF_UNIX, _socket.SOCK_STREAM, _socket.SOCK_DGRAM
_KIND, _MAX_ADDRESS = 0xF, 128

Endpoint = tuple[bytes, int]


def address_at(caller: Tracee, address: int, size: int) -> bytes:
    if not 2 <= as_int(size) <= _MAX_ADDRESS:
        raise failure(errno.EINVAL)
    return caller.read(address, as_int(size))


def on_loopback(family: int, kind: int, protocol: int = 0) -> _socket.socket:
    """Only a capability could take it off that device again."""
    made = _socket.socket(family, kind, protocol)
    if family in (INET, INET6):
        made.setsockopt(_socket.SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
    return made


class Sockets:
    def __init__(
        self,
        copies: SocketCopies,
        names: UnixNames,
        registry: Registry,
        blocking: BlockingCalls,
        reports: Reports,
        is_open: bool,
    ) -> None:
        self._copies, self._names, self._registry = copies, names, registry
        self._blocking, self._reports, self.is_open = blocking, reports, is_open
        self.services: set[Endpoint] = set()
        """The proxy, and those of the host's servers that the policy names."""
        self.redirects: dict[Endpoint, int] = {}
        """The host's servers that have rules, each with the broker's port that stands in for it."""
        self.used: set[Endpoint] = set()
        self.listening: set[int] = set()

    def make(self, caller: Tracee, family: int, flags: int, protocol: int) -> int:
        family, kind = as_int(family), flags & _KIND
        if family == UNIX and kind == _socket.SOCK_RAW:  # which the kernel takes for this
            flags, kind = flags & ~_KIND | DATAGRAM, DATAGRAM
        if family in (INET, INET6) and kind not in (STREAM, DATAGRAM):
            raise failure(errno.EPERM)
        made = (_socket.socket if self.is_open else on_loopback)(family, as_int(flags), protocol)
        held, number = SocketCopy(made), None
        if self.is_receive_only(held):
            try:
                made.shutdown(_socket.SHUT_WR)
            except OSError as error:
                if error.errno != errno.ENOTCONN:  # on which it has taken effect all the same
                    raise
            number = _free_number(caller)
        number = caller.traps.give(caller.identity, made.fileno(), flags, at=number, ends=False)
        held.seen_at = b"/proc/%d/fd/%d" % (caller.thread, number)
        self._copies.add(held)
        return number

    def is_receive_only(self, held: SocketCopy) -> bool:
        """A datagram names its address in memory, so the command's socket can only receive."""
        socket = held.socket
        return not self.is_open and socket.type == DATAGRAM and socket.family in (UNIX, INET, INET6)

    def make_pair(self, caller: Tracee, flags: int, address: int) -> int:
        """In place of a pair for datagrams, which could send to any address."""
        ends = _socket.socketpair(UNIX, as_int(flags) & ~_KIND | _socket.SOCK_SEQPACKET)
        numbers = [caller.traps.give(caller.identity, e.fileno(), flags, ends=False) for e in ends]
        caller.write(address, struct.pack("2i", *numbers))
        return 0

    def bind(self, caller: Tracee, descriptor: int, at: int, size: int) -> int:
        held, address = self._copies.find(caller, descriptor), address_at(caller, at, size)
        if held is None:
            raise failure(errno.EINVAL)
        self._copies.collect(only_if_bound=True)
        socket = held.socket
        if socket.family == UNIX:
            self._names.bind(caller, socket.fileno(), address)
        elif socket.family in (INET, INET6) and not self.is_open:
            self.bind_locally(held, *loopback.parse(socket.family, address))
        else:
            call("bind", socket.fileno(), address, len(address))
        held.is_bound = True
        return 0

    def bind_locally(self, held: SocketCopy, host: bytes, port: int) -> None:
        socket, local = held.socket, loopback.as_loopback(host)
        if local is None:
            raise failure(errno.EADDRNOTAVAIL)
        if host == bytes(16) and not socket.getsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY):
            local = host  # for both versions; its device keeps it to the loopback
        self._claim(held, port)
        address = loopback.pack(socket.family, local, port)
        call("bind", socket.fileno(), address, len(address))
        held.is_bound, held.chose_port = True, bool(port)
        self._reports.endpoint(Call.BIND, address)

    def _claim(self, held: SocketCopy, port: int) -> None:
        """With SO_REUSEPORT the kernel would let it share a server's port, and its callers."""
        if _protocol(held) == b"tcp" and any(port == taken for _, taken in self.redirects):
            raise failure(errno.EADDRINUSE)  # or it would get what the broker sends that server
        if port and False in self._registry.owners(_protocol(held), port):
            raise failure(errno.EADDRINUSE)
        self._registry.add(b"%d" % held.inode)

    def listen(self, caller: Tracee, descriptor: int, backlog: int) -> int:
        held = self._copies.find(caller, descriptor)
        if held is None:
            if os.fstat(caller.handle(descriptor)).st_ino not in self.listening:
                raise failure(errno.EINVAL)
            return 0  # it keeps its backlog
        socket = held.socket
        if socket.family in (INET, INET6) and socket.type == STREAM and not self.is_open:
            if held.is_bound:
                self._claim(held, socket.getsockname()[1])
            else:
                self.bind_locally(held, bytes(4 if socket.family == INET else 16), 0)
        call("listen", socket.fileno(), as_int(backlog))
        self.listening.add(held.inode)
        self._copies.release(held)
        return 0

    def connect(self, caller: Tracee, descriptor: int, at: int, size: int) -> int | None:
        held, address = self._copies.find(caller, descriptor), address_at(caller, at, size)
        if held is None:
            raise failure(errno.EISCONN)
        socket = held.socket
        if socket.type == STREAM or socket.type == _socket.SOCK_SEQPACKET:
            return self._connect_stream(caller, held, self.destination(caller, held, address))
        is_undone = address[:2] == bytes(2)
        checked = address if is_undone else self.destination(caller, held, address)
        if self.is_receive_only(held) and socket.family != UNIX:
            if is_undone:
                return _disconnect(held, address)
            if not held.is_bound:
                self.bind_locally(held, bytes(4 if socket.family == INET else 16), 0)
        call("connect", socket.fileno(), checked, len(checked))
        held.peer = b"" if is_undone else address
        return 0

    def _connect_stream(self, caller: Tracee, held: SocketCopy, address: bytes) -> int | None:
        """The copy goes at once, or the peer would not see the command close the socket."""
        copy = caller.keep(os.dup(held.socket.fileno()))

        def connect() -> int:
            try:
                return call("connect", copy, address, len(address))
            except OSError as error:
                if error.errno != errno.EINPROGRESS:
                    self._copies.take_back(held, copy)
                raise

        self._copies.release(held)
        if not os.get_blocking(copy):
            return connect()
        self._blocking.start(caller, connect)
        return None

    def destination(
        self, caller: Tracee, held: SocketCopy, address: bytes, *, if_served: bool = False
    ) -> bytes:
        """The address to use for the one that the command gave. Raises if it is out of reach.

        With `if_served` it is empty for a port that nobody has, which a NAT rule may lead on from.
        """
        family = held.socket.family
        if family == UNIX:
            return self._names.destination(caller, address)
        if family not in (INET, INET6) or self.is_open:
            return address
        host, port = loopback.parse(family, address)
        local, protocol = loopback.as_loopback(host), _protocol(held)
        if local and protocol == b"tcp" and (local, port) in self.redirects:
            port = self.redirects[local, port]
        elif local and protocol == b"tcp" and (local, port) in self.services:
            self.used.add((local, port))
        elif local is None or False in (owners := self._registry.owners(protocol, port)):
            self._reports.endpoint(Call.CONNECT, address)
            raise failure(errno.ECONNREFUSED if local else errno.ENETUNREACH)
        elif not owners and protocol == b"tcp":
            raise failure(errno.ECONNREFUSED)
        elif not owners and if_served:
            return b""
        return loopback.pack(family, local, port)


def _disconnect(held: SocketCopy, address: bytes) -> int:
    """Undo a datagram socket's `connect`, as `getaddrinfo` does to try one address after another.

    The kernel also takes the socket off the loopback device. That is safe only if it frees the
    port as well, so that nothing can arrive before the socket is put back.
    """
    held.peer = b""
    if not held.chose_port:
        call("connect", held.socket.fileno(), address, len(address))
        held.socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
        held.is_bound = False
        while held.twins:
            held.twins.popitem()[1].close()
    return 0


def _protocol(held: SocketCopy) -> bytes:
    return b"tcp" if held.socket.type == STREAM else b"udp"


def _free_number(caller: Tracee) -> int:
    """Or 0 for any, with which the socket can still send to an address through `sendto`."""
    limits = read_proc(b"/proc/%d/limits" % caller.thread)
    most = int(limits.partition(b"Max open files")[2].split()[0])
    for number in DATAGRAM_DESCRIPTORS:
        place = b"/proc/%d/fd/%d" % (caller.thread, number)
        if number < most and not os.access(place, os.F_OK, follow_symlinks=False):
            return number
    return 0
