"""A session's listeners: a proxy port for each sandbox, local services, and exposed ports."""

import contextlib
import functools
import logging
import os
import resource
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import trio

from stockade.backends import forks
from stockade.backends.interface import Backend, Call, Unavailable
from stockade.broker.authorization.authorizer import ActionRecord, Authorizer
from stockade.broker.network.connections import Connections, Observer
from stockade.broker.network.http_error import HttpError
from stockade.broker.network.relay import BROKEN, Relay
from stockade.policy.actions import External
from stockade.policy.confinement import Confinement, Network
from stockade.policy.model import Policy
from stockade.policy.needs import HostNeed
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts

if TYPE_CHECKING:
    from stockade.broker.network.authority import Authority
    from stockade.broker.network.dialler import Dialler, Resolver
    from stockade.broker.network.inspection import Inspector

MAX_CONNECTIONS = 400
"""The limit is for each listener, so that one command cannot use up another's."""

Handler = Callable[[trio.SocketStream], Awaitable[None]]


class Listener:
    """Accepts connections for a handler until it is closed, which ends those connections too."""

    def __init__(self, bound: socket.socket, handler: Handler, nursery: trio.Nursery) -> None:
        self.port: int = bound.getsockname()[1]
        forks.withhold(bound.fileno())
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
            with client:
                # Descriptors are handed out lowest first. The rest of the broker needs some too.
                used = client.fileno() / resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                if self._count <= MAX_CONNECTIONS and used < 0.6:
                    await self._handler(trio.SocketStream(client))
                elif self._count <= MAX_CONNECTIONS * 5 // 4 and used < 0.8:
                    message = f"At most {MAX_CONNECTIONS} connections can be open at once."
                    if self._count <= MAX_CONNECTIONS:
                        message = "Too many connections are open for the broker's `ulimit -n`."
                    await HttpError(503, message).send(trio.SocketStream(client))
        except* BROKEN:  # the client has hung up
            pass
        except* Exception:  # one client must not take the session down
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
        self.observer: Observer | None = None
        self.services: list[Listener] = []
        self.inspected = authorizer.policy.inspected_services
        """The local services that had rules when the sandbox was built."""
        self.redirects: dict[tuple[str, int], Listener] = {}
        """On the host's loopback, the sandbox's own listener in place of each of those."""
        self.trusts_authority = False
        """Whether the sandbox's programs were told to trust the session's authority."""

    @contextlib.contextmanager
    def serving(self, record: ActionRecord, observer: Observer) -> Iterator[Connections]:
        """Make connections on a command's behalf during the block, and close them after it."""
        connections = Connections(
            self._authorizer, record, observer, trusts_authority=self.trusts_authority
        )
        self.connections, self.observer = connections, observer
        try:
            yield connections
        finally:
            self.connections = self.observer = None
            connections.end()

    @property
    def is_intact(self) -> bool:
        """Whether all its local services still listen. One that a policy closed never reopens."""
        return not any(service.is_closed for service in self.services)

    def close(self) -> None:
        for listener in (self.listener, *self.redirects.values()):
            listener.close()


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
        self._reached: dict[int, int] = {}
        """The port that each open connection to a service with rules went to, by the client's."""
        self._relay = Relay()
        self.authority: Authority | None = None
        """None until something needs it. Each sandbox that is built from then on trusts it."""
        self._making_authority = trio.Lock()

    @functools.cached_property
    def _dialler(self) -> "Dialler":
        from stockade.broker.network.dialler import Dialler

        return Dialler(self._environ, self._resolver)

    @functools.cached_property
    def _inspector(self) -> "Inspector":
        from stockade.broker.network.inspection import Inspector

        return Inspector(
            lambda: self._authorizer.policy,
            self._dialler,
            self._relay,
            self._environ,
            lambda: self.authority,
            self._nursery,
        )

    @property
    def policy(self) -> Policy:
        return self._authorizer.policy

    async def prepare_for_command(self) -> None:
        """Make the authority if the policy or a grant has the proxy read some host's requests."""
        if self.authority is None and (
            self.policy.inspects_any
            or any(
                isinstance(grant.need, HostNeed) and grant.need.is_download
                for grant in self._authorizer.grants()
            )
        ):
            await self.prepare_authority()

    def is_current(self, proxy: ProxyPort) -> bool:
        """Return whether a warm sandbox's port is still all that a new sandbox's would be."""
        return (
            proxy.is_intact
            and proxy.inspected == self.policy.inspected_services
            and proxy.trusts_authority == self._offers_authority
        )

    @property
    def _offers_authority(self) -> bool:
        return self.authority is not None and not self.policy.has_open_network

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
        proxy.trusts_authority = self._offers_authority
        bound = _listening(inside or socket.socket(), "127.0.0.1", 0)
        proxy.listener = Listener(bound, functools.partial(self._serve_proxy, proxy), self._nursery)
        self._proxies = [*(each for each in self._proxies if not each.listener.is_closed), proxy]
        try:
            if inside:
                for address, port in (*confinement.local_services, *proxy.inspected):
                    if service := await self._serve_locally(backend, address, port):
                        proxy.services.append(service)
            elif can_redirect(backend) and not is_open:
                for address, port in proxy.inspected:
                    self._redirect(proxy, address, port)
        except BaseException:
            proxy.close()
            raise
        return proxy

    @property
    def _own_ports(self) -> set[int]:
        listeners = [*self._services.values()]
        for proxy in self._proxies:
            listeners += (proxy.listener, *proxy.redirects.values())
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
                inspector=lambda: self._inspector,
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
                handler = functools.partial(self._serve_service, None, address, port)
                self._services[key] = Listener(bound, handler, self._nursery)
        return self._services.get(key)

    def _redirect(self, proxy: ProxyPort, address: str, port: int) -> None:
        """Listen on the host for what one sandbox sends to a service that has rules.

        The listener outlasts the rule, since the sandbox would reach whoever took its port next.
        """

        async def serve(stream: trio.SocketStream) -> None:
            if _is_from_this_user(stream):
                await self._serve_service(proxy, address, port, stream)

        with contextlib.suppress(OSError):  # such as ::1 without IPv6; nothing is reached then
            bound = _listening(socket.socket(_family(address)), address, 0)
            proxy.redirects[address, port] = Listener(bound, serve, self._nursery)

    async def _serve_service(
        self, proxy: ProxyPort | None, address: str, port: int, stream: trio.SocketStream
    ) -> None:
        """Serve a client that went straight to a local service, by the policy of this moment.

        `proxy` is its sandbox's, if the listener tells. A client that no command owns is dropped.
        """
        if not self.policy.inspects(address, port):
            await self._forward_to_host(stream, address, port)
            return
        client_port = stream.socket.getpeername()[1]
        self._reached[client_port] = stream.socket.getsockname()[1]
        try:
            proxy = proxy or await self._sandbox_of(client_port)
            if proxy and (connections := proxy.connections):
                with connections.link(client_port) as link:
                    await self._inspector.serve(stream, b"", connections, link, address, port)
        finally:
            self._reached.pop(client_port, None)

    async def _sandbox_of(self, client_port: int) -> ProxyPort | None:
        """Return the port of the sandbox whose command holds a connection's other end."""
        busy = [(proxy, proxy.observer) for proxy in self._proxies if proxy.observer]
        for proxy, observer in busy:
            is_its = len(busy) == 1 or await observer.program_at(client_port)
            if is_its and proxy.observer is observer:
                return proxy
        return None

    def port_reached(self, proxy: ProxyPort, client_port: int) -> int:
        """Return the port of the gateway's to which a sandbox's client is connected."""
        return self._reached.get(client_port, proxy.listener.port)

    async def _forward_to_host(self, stream: trio.SocketStream, address: str, port: int) -> None:
        """Relay a connection to a service on the host, for as long as the policy allows that."""
        if self._to_services is None:
            record = self._authorizer.record("service", External("local_service", ""), None)
            self._to_services = Connections(self._authorizer, record)
        connections = self._to_services
        with connections.link() as link, contextlib.suppress(HttpError):
            await connections.obtain(link, HostNeed(hosts.endpoint(address, port), is_tunnel=True))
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
        for key in self._services.keys() - self.policy.inspected_services:
            need = HostNeed(hosts.endpoint(*key), is_tunnel=True)
            is_named = key in self.policy.local_services
            if not is_named or self._authorizer.decide(need).effect is not Effect.ALLOW:
                self._services.pop(key).close()


def can_redirect(backend: Backend) -> bool:
    """Return whether the backend can send a connection to another port than the one it names."""
    return "redirects" in getattr(backend, "enforces", ())


def _as_in_proc(address: str, port: int) -> bytes:
    """Return the end of a connection as the tables in /proc/net write it."""
    words = memoryview(socket.inet_pton(_family(address), address)).cast("I")
    return b"".join(b"%08X" % word for word in words) + b":%04X" % port


def _is_from_this_user(stream: trio.SocketStream) -> bool:
    """Return whether the client's socket is this user's. Any user can reach a host port."""
    peer, own = stream.socket.getpeername(), stream.socket.getsockname()
    ends = _as_in_proc(*peer[:2]), _as_in_proc(*own[:2])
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
