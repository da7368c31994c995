"""Serves the connections to hosts that have rules or a transparent credential.

The proxy ends the client's TLS itself, and each request then takes these steps:

1. `requests` reads it, and refuses one that a server could understand in another way.
2. Its needs are authorized. For a push, that takes the refs at the start of its body.
3. A secret is put in, if the request has a transparent route's dummy or goes to a named remote.
4. It is written anew to a verified connection, and the response streams back.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import h11
import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.network import credentials, exchange, requests, streams
from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.dialler import Dialler
from stockade.broker.network.exchange import Answered, HttpStream, Redactor
from stockade.broker.network.git import smart_http
from stockade.broker.network.git.logins import Logins
from stockade.broker.network.http_error import HttpError
from stockade.broker.network.relay import BROKEN, Relay
from stockade.broker.network.secrets import Secrets
from stockade.broker.network.upstreams import Upstream, Upstreams
from stockade.policy.model import Policy
from stockade.policy.needs import ExternalNeed, HttpNeed
from stockade.policy.rules import hosts, http, routes

if TYPE_CHECKING:
    from stockade.broker.network.authority import Authority

_TLS_HANDSHAKE = b"\x16"


class Caller(Struct, frozen=True):
    """A client of the proxy, with the command that it belongs to."""

    client: HttpStream
    connections: Connections
    link: Connection


class Inspector:
    """Judges and passes on single requests, for all of a session's commands."""

    def __init__(
        self,
        policy: Callable[[], Policy],
        dialler: Dialler,
        relay: Relay,
        environ: Mapping[str, str],
        authority: Callable[[], "Authority | None"],
        nursery: trio.Nursery,
    ) -> None:
        self._policy, self._authority = policy, authority
        self._dialler, self._relay = dialler, relay
        self.secrets, self._logins = Secrets(environ), Logins(environ)
        self._upstreams = Upstreams(nursery)

    async def serve(
        self,
        stream: trio.abc.Stream,
        early: bytes,
        connections: Connections,
        link: Connection,
        host: str,
        port: int,
    ) -> None:
        """Serve TLS or plain HTTP on a stream that was meant for `host:port`, until it ends."""
        with contextlib.suppress(trio.TooSlowError, *BROKEN):
            with trio.fail_after(exchange.HEAD_SECONDS):
                early = early or bytes(await stream.receive_some())
                if is_tls := early[:1] == _TLS_HANDSHAKE:
                    stream = await self._secure(stream, early, connections, host, port)
            caller = Caller(HttpStream(stream, h11.SERVER), connections, link)
            if not is_tls:
                caller.client.http.receive_data(early)

            async def handle(request: h11.Request) -> None:
                link.needs = []
                await self.pass_on(caller, request, "https" if is_tls else "http", host, port)

            await exchange.converse(caller.client, handle)
            if is_tls:
                await stream.aclose()

    async def _secure(
        self, stream: trio.abc.Stream, early: bytes, connections: Connections, host: str, port: int
    ) -> trio.abc.Stream:
        if (authority := self._authority()) is None:
            connections.deny(hosts.endpoint(host, port), grantable=False)
            raise trio.BrokenResourceError
        return await streams.secured(stream, authority.context_for(host), None, early)

    async def pass_on(
        self,
        caller: Caller,
        request: h11.Request,
        scheme: str,
        host: str,
        port: int,
        secret: bytes = b"",
    ) -> None:
        """Get one request allowed, send it, and relay its response, or raise HttpError.

        `secret` is one that a route with a local URL has already put into the request.
        """
        client, connections, link = caller.client, caller.connections, caller.link
        reading, policy = requests.read(request, scheme, host, port), self._policy()
        need, headers, masks = reading.need, reading.headers, list[bytes]()
        wanted = [r for r in policy.credentials if credentials.is_wanted(r, need, headers)]
        is_judged = policy.judges_git(host, port)
        git = smart_http.classify(need, reading.query[1:]) if is_judged else None
        needs = [
            replace(each, is_for_route=bool(secret or wanted), is_git=bool(git) and each == need)
            for each in reading.needs
        ]
        for each in needs:
            await connections.obtain(link, each)
        body = await smart_http.authorize(git, client, request, connections, link) if git else []
        if body is None:
            return
        for route in wanted:
            await connections.obtain(link, ExternalNeed(routes.EFFECT, route.upstream))
            real = await self.secrets.get(route, policy, connections.ever_writable)
            headers, added = credentials.swap(route, headers, real)
            masks += added
        has_login = any(name.lower() == b"authorization" for name, _ in headers)
        login = None
        if git and not has_login:
            login = await self._logins.authorization(git.remote, policy, connections.ever_writable)
        if login:
            headers, masks = [*headers, (b"Authorization", login[0])], masks + login[1]
        if secret or masks:
            reading = replace(reading, headers=credentials.maskable(headers))
        short = [mask for mask in masks if len(mask) < exchange.SHORTEST_MASK]
        redactor = Redactor(secret, *masks, refused=short)
        answered = await self._send(caller, reading, needs, body, redactor)
        if answered.status == 401:  # the secret may have been replaced meanwhile
            for route in wanted:
                self.secrets.forget(route)
            if git and login:
                self._logins.forget(git.remote)

    async def _send(
        self,
        caller: Caller,
        reading: requests.Reading,
        needs: Sequence[HttpNeed],
        body: Sequence[bytes],
        redactor: Redactor,
    ) -> Answered:
        """Send an allowed request on an idle connection, or else on a new one."""
        need = reading.need
        origin = need.host, need.port, reading.server_name if need.scheme == "https" else None
        can_repeat = need.method in http.DOWNLOADS and not reading.has_body
        use = functools.partial(self._use, caller, reading, needs, body, redactor)
        if idle := self._upstreams.take(origin, can_repeat=can_repeat):
            try:
                return await use(idle)
            except exchange.Unanswered:
                if not can_repeat:
                    raise
        screened: list[str] = []

        def screen(addresses: Sequence[str]) -> Sequence[str]:
            screened.extend(kept := caller.connections.screen(caller.link, *origin[:2], addresses))
            return kept

        stream, proxy = await self._dialler.open(
            need.host, need.port, screen, is_plain_http=origin[2] is None, tls_name=origin[2]
        )
        return await use(Upstream(origin, HttpStream(stream, h11.CLIENT), proxy, screened))

    async def _use(
        self,
        caller: Caller,
        reading: requests.Reading,
        needs: Sequence[HttpNeed],
        body: Sequence[bytes],
        redactor: Redactor,
        upstream: Upstream,
    ) -> Answered:
        """Send the request on one connection, which is then kept or closed."""
        need, client = reading.need, caller.client
        target, headers = need.path.encode() + reading.query, reading.headers
        if upstream.proxy:
            target = f"http://{need.authority}".encode() + target
            headers = headers + upstream.proxy.headers
        try:
            await self._authorize_addresses(caller, reading, needs, upstream.addresses)
            onward = h11.Request(method=need.method, target=target, headers=headers)
            answered = await exchange.forward(client, upstream.server, onward, redactor, body)
            if answered.socket:
                await answered.socket.send_all(client.http.trailing_data[0])
                await self._relay.between(client.stream, answered.socket)
        except BaseException:
            upstream.close()
            raise
        self._upstreams.give_back(upstream)
        return answered

    async def _authorize_addresses(
        self,
        caller: Caller,
        reading: requests.Reading,
        needs: Sequence[HttpNeed],
        addresses: Sequence[str],
    ) -> None:
        """Hold a request to the rules of the addresses that its host leads to, as they are now."""
        host, port = needs[0].host, needs[0].port
        for address in addresses:
            caller.connections.screen(caller.link, host, port, [address])
            if address != host and self._policy().has_rules(address, port):
                self._refuse_git_by_another_name(caller, reading, address)
                for need in needs:
                    await caller.connections.obtain(caller.link, replace(need, host=address))

    def _refuse_git_by_another_name(
        self, caller: Caller, reading: requests.Reading, address: str
    ) -> None:
        """Raise HttpError for a fetch or a push that would pass round an address's `git` rules."""
        need, policy = reading.need, self._policy()
        git = policy.serves_git(address) and smart_http.classify(need, reading.query[1:])
        if git and not policy.names_remote(git.remote):
            caller.connections.deny(need.resource, grantable=False)
            raise HttpError(403, f"{need.host} is {address}, which has `git` rules; use that.")
