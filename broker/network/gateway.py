"""A session's listeners: a proxy port for each sandbox, local services, and exposed ports."""

import contextlib
import functools
import logging
import os
import resource
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import trio

from stockade.backends.interface import Backend, Call, Unavailable
from stockade.broker.authorization.authorizer import ActionRecord, Authorizer
from stockade.broker.network.connections import Connections, Observer
from stockade.broker.network.http_error import HttpError
from stockade.broker.network.relay import BROKEN, Relay
from stockade.policy.actions import External
from stockade.policy.confinement import Confinement, Network
from stockade.policy.needs import HostNeed
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts

if TYPE_CHECKING:
    from stockade.broker.network.authority import Authority
    from stockade.broker.network.dialler import Dialler, Resolver

MAX_CONNECTIONS = 400
"""The limit is for each listener, so that one command cannot use up another's."""

Handler = Callable[[trio.SocketStream], Awaitable[None]]


class Listener:
    """Accepts connections for a handler until it is closed, which ends those connections too."""

    def __init__(self, bound: socket.socket, handler: Handler, nursery: trio.Nursery) -> None:
        self.port: int = bound.getsockname()[1]
        self._socket, self._handler = trio.socket.from_stdlib_socket(bound), handler
        self._scope = trio.CancelScope()
        self._count = 0
        nursery.start_soon(self._accept)

    @property
    def is_closed(self) -> bool:
        return self._scope.cancel_called

    def close(self) -> None:
        self._scope.cancel()
        self._socket.close()

    async def _accept(self) -> None:
        with self._socket, self._scope:
            async with trio.open_nursery() as nursery:
                while self._socket.fileno() >= 0:
                    try:
                        client, _ = await self._socket.accept()
                    except (OSError, trio.ClosedResourceError):
                        await trio.sleep(0.05)  # out of descriptors, most likely
                    else:
                        nursery.start_soon(self._serve, client)

    async def _serve(self, client: trio.socket.SocketType) -> None:
        self._count += 1
        try:
            with client, contextlib.suppress(*BROKEN):
                # Descriptors are handed out lowest first. The rest of the broker needs some too.
                used = client.fileno() / resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                if self._count <= MAX_CONNECTIONS and used < 0.6:
                    await self._handler(trio.SocketStream(client))
                elif self._count <= MAX_CONNECTIONS * 5 // 4 and used < 0.8:
                    message = f"At most {MAX_CONNECTIONS} connections can be open at once."
                    if self._count <= MAX_CONNECTIONS:
                        message = "Too many connections are open for the broker's `ulimit -n`."
                    await HttpError(503, message).send(trio.SocketStream(client))
        except Exception:  # one client must not take the session down
            logging.getLogger("stockade").exception("A connection failed.")
        finally:
            self._count -= 1


class ProxyPort:
    """A sandbox's proxy port. Other commands can reach it too, but do not know its token."""

    listener: Listener

    def __init__(self, authorizer: Authorizer, *, is_on_host: bool) -> None:
        self._authorizer, self.is_on_host = authorizer, is_on_host
        self.token = os.urandom(16).hex()
        self.connections: Connections | None = None
        """None while no command runs in the sandbox. The port then serves nobody."""
        self.services: list[Listener] = []
        self.trusts_authority = False
        """Whether the sandbox's programs were told to trust the session's authority."""

    @contextlib.contextmanager
    def serving(self, record: ActionRecord, observer: Observer) -> Iterator[Connections]:
        """Make connections on a command's behalf during the block, and close them after it."""
        self.connections = connections = Connections(self._authorizer, record, observer)
        try:
            yield connections
        finally:
            self.connections = None
            connections.end()

    @property
    def is_intact(self) -> bool:
        """Whether all its local services still listen. One that a policy closed never reopens."""
        return not any(service.is_closed for service in self.services)

    def close(self) -> None:
        self.listener.close()


def _listening(unbound: socket.socket, address: str, port: int) -> socket.socket:
    try:
        unbound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        unbound.bind((address, port))
        unbound.listen(1024)
    except OSError:
        unbound.close()
        raise
    return unbound


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _new_authority() -> "Authority | None":
    try:
        from stockade.broker.network.authority import Authority
    except ImportError:
        return None
    return Authority()


class Gateway:
    """The only ways into and out of the session's network. Each goes through the Authorizer."""

    def __init__(
        self,
        authorizer: Authorizer,
        environ: Mapping[str, str],
        resolver: "Resolver | None",
        nursery: trio.Nursery,
    ) -> None:
        self._authorizer, self._environ = authorizer, environ
        self._resolver, self._nursery = resolver, nursery
        self._proxies: list[ProxyPort] = []
        self._services: dict[tuple[str, int], Listener] = {}
        self._to_services: Connections | None = None
        self._bound: set[int] = set()
        self._relay = Relay()
        self.authority: Authority | None = None
        """None until something needs it. Each sandbox that is built from then on trusts it."""
        self._making_authority = trio.Lock()

    @functools.cached_property
    def _dialler(self) -> "Dialler":
        from stockade.broker.network.dialler import Dialler

        return Dialler(self._environ, self._resolver)

    async def prepare_authority(self) -> bool:
        """Make the session's authority if there is none. Return False without the `https` extra."""
        async with self._making_authority:
            if self.authority is None:
                self.authority = await trio.to_thread.run_sync(_new_authority)
        return self.authority is not None

    async def open_port(self, backend: Backend, confinement: Confinement) -> ProxyPort:
        """Listen for a new sandbox on the backend's loopback. The caller closes the port."""
        is_open = confinement.network is Network.OPEN
        inside = None if is_open else await backend.socket(socket.AF_INET)
        proxy = ProxyPort(self._authorizer, is_on_host=inside is None)
        bound = _listening(inside or socket.socket(), "127.0.0.1", 0)
        proxy.listener = Listener(bound, functools.partial(self._serve_proxy, proxy), self._nursery)
        self._proxies = [*(each for each in self._proxies if not each.listener.is_closed), proxy]
        try:
            for address, port in confinement.local_services if inside else ():
                if service := await self._serve_locally(backend, address, port):
                    proxy.services.append(service)
        except BaseException:
            proxy.close()
            raise
        return proxy

    @property
    def _own_ports(self) -> set[int]:
        listeners = (*(proxy.listener for proxy in self._proxies), *self._services.values())
        return {listener.port for listener in listeners if not listener.is_closed}

    @property
    def session_ports(self) -> set[int]:
        """The loopback ports that are the session's: the gateway's, and those of its commands."""
        return self._own_ports | self._bound

    def learn(self, attempts: Iterable[tuple[Call, str]]) -> None:
        """Remember the ports that commands have bound."""
        for call, target in attempts:
            if call is Call.BIND:
                with contextlib.suppress(ValueError):
                    self._bound.add(int(target.rpartition(":")[2]))

    async def _serve_proxy(self, proxy: ProxyPort, stream: trio.SocketStream) -> None:
        from stockade.broker.network.proxy import ProxyConnection

        if (connections := proxy.connections) is None:
            return
        in_use = sum(other.connections is not None for other in self._proxies)

        def is_ours() -> bool:
            return not proxy.is_on_host or _is_from_this_user(stream)

        with connections.link(stream.socket.getpeername()[1]) as link:
            await ProxyConnection(
                stream,
                connections,
                link,
                proxy.token.encode(),
                policy=lambda: self._authorizer.policy,
                is_known=in_use == 1 and not proxy.is_on_host,
                is_ours=is_ours,
                dialler=self._dialler,
                relay=self._relay,
                environ=self._environ,
            ).serve()

    async def _serve_locally(self, backend: Backend, address: str, port: int) -> Listener | None:
        """Listen in the session's network for a service of the host's, as some clients use no
        proxy.
        """
        key = address, port
        if key not in self._services and (inside := await backend.socket(_family(address))):
            # A job may have the port, and its server is then the one that commands reach.
            with contextlib.suppress(OSError):
                bound = _listening(inside, address, port)
                self._services[key] = Listener(bound, self._forward_to_host, self._nursery)
        return self._services.get(key)

    async def _forward_to_host(self, stream: trio.SocketStream) -> None:
        """Relay a connection to the same address on the host, if the policy allows it."""
        address, port = stream.socket.getsockname()[:2]
        if self._to_services is None:
            record = self._authorizer.record("service", External("local_service", ""), None)
            self._to_services = Connections(self._authorizer, record)
        connections = self._to_services
        with connections.link() as link, contextlib.suppress(HttpError):
            await connections.obtain(link, HostNeed(hosts.endpoint(address, port)))
            async with await trio.open_tcp_stream(address, port) as far:
                await self._relay.between(stream, far)

    async def expose(self, backend: Backend, port: int, host_port: int) -> Listener | None:
        """Forward a host port to one of the session's. Return None if they share a loopback."""

        async def forward(stream: trio.SocketStream) -> None:
            if port in self._own_ports:  # the proxy is for commands alone
                return
            for address in ("127.0.0.1", "::1"):
                with contextlib.suppress(OSError, Unavailable):
                    inside = await backend.socket(_family(address))
                    assert inside is not None
                    with trio.socket.from_stdlib_socket(inside) as far:
                        await far.connect((address, port))
                        await self._relay.between(stream, trio.SocketStream(far))
                        return

        if (trial := await backend.socket(socket.AF_INET)) is None:
            return None
        trial.close()
        return Listener(_listening(socket.socket(), "127.0.0.1", host_port), forward, self._nursery)

    def recheck(self) -> None:
        """Close what the policy and the grants no longer allow."""
        for connections in (self._to_services, *(proxy.connections for proxy in self._proxies)):
            if connections:
                connections.recheck()
        for key in list(self._services):
            need = HostNeed(hosts.endpoint(*key))
            is_named = key in self._authorizer.policy.local_services
            if not is_named or self._authorizer.decide(need).effect is not Effect.ALLOW:
                self._services.pop(key).close()


def _is_from_this_user(stream: trio.SocketStream) -> bool:
    """Return whether the client's socket is this user's. Any user can reach a host port."""
    ends = [
        b"%08X:%04X" % (int.from_bytes(socket.inet_aton(address), sys.byteorder), port)
        for address, port in (stream.socket.getpeername(), stream.socket.getsockname())
    ]
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}", "rb") as file:
            for row in map(bytes.split, file):
                # A socket that has been closed has no inode, and shows root as its owner.
                if row[1].endswith(ends[0]) and row[2].endswith(ends[1]) and row[9] != b"0":
                    return int(row[7]) == os.getuid()
    return False


class Exposure:
    """A port of the session's, forwarded from the host's loopback by `Session.expose`.

    It lasts until it or its session is closed. Every user of the machine can connect to it.
    """

    def __init__(self, listener: Listener | None, port: int) -> None:
        self._listener = listener
        self.port = listener.port if listener else port
        """On the host's 127.0.0.1."""
        self.url = f"http://127.0.0.1:{self.port}"

    def close(self) -> None:
        if self._listener:
            self._listener.close()
