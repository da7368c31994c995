"""Serves one client, in HTTP, CONNECT or SOCKS5."""

import base64
import contextlib
import functools
import hmac
import re
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

import h11
import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.network import credentials, exchange, socks
from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.dialler import Dialler, Proxy
from stockade.broker.network.exchange import HttpStream, Redactor
from stockade.broker.network.http_error import HttpError
from stockade.broker.network.inspection import Caller, Inspector
from stockade.broker.network.proxy_env import route_token
from stockade.broker.network.relay import BROKEN, Relay
from stockade.policy.model import Policy
from stockade.policy.needs import ExternalNeed, HostNeed
from stockade.policy.rules import hosts, routes

T = TypeVar("T")

_SOCKS_CODES = {403: socks.NOT_ALLOWED, 407: socks.NOT_ALLOWED, 502: socks.UNREACHABLE}


class ProxyConnection(Struct):
    """Serves one client of a command's proxy port."""

    stream: trio.SocketStream
    connections: Connections
    link: Connection
    token: bytes
    policy: Callable[[], Policy]
    is_known: bool
    """Whether the client can only be the port's command, and so need not show the token."""
    is_ours: Callable[[], bool]
    """Tells whether the client is in the session's network, or else is at least this user's."""
    dialler: Dialler
    relay: Relay
    environ: Mapping[str, str]
    inspector: Callable[[], Inspector]

    async def serve(self) -> None:
        """Tell SOCKS5 from HTTP by the first byte, and serve the client until either side ends."""
        with contextlib.suppress(*BROKEN):
            first = b""
            with trio.move_on_after(exchange.HEAD_SECONDS):
                first = bytes(await self.stream.receive_some())
            if first[:1] == socks.VERSION:
                await self._serve_socks(first)
            elif first:
                await self._serve_http(first)

    def _authenticate(self, password: bytes) -> None:
        """Raise HttpError for a stranger. A client without the password is anonymous."""
        self.link.needs = []
        self.link.is_anonymous = not (hmac.compare_digest(password, self.token) or self.is_known)
        if self.link.is_anonymous and not self.is_ours():
            raise HttpError(407, "This proxy takes the user and password in HTTPS_PROXY.")

    async def _authorize(self, host: str, port: int, password: bytes) -> bool:
        """Get a host allowed, or raise HttpError. Return whether it may be sent anything."""
        self._authenticate(password)
        need = HostNeed(hosts.endpoint(host, port))
        await self.connections.obtain(self.link, need)
        if self.connections.decide(need).reason == "inspected_host":
            return False
        self.link.needs.append(replace(need, is_tunnel=True))
        return True

    async def _dial(
        self, host: str, port: int, *, is_plain_http: bool = False, tls_name: str | None = None
    ) -> tuple[trio.abc.Stream, Proxy | None]:
        """Open a connection whose requests nobody judges, or raise HttpError."""
        if hosts.as_address(host):
            await self._refuse_names_with_rules(host, port)
        screen = functools.partial(self.connections.screen, self.link, host, port, is_tunnel=True)
        return await self.dialler.open(
            host, port, screen, is_plain_http=is_plain_http, tls_name=tls_name
        )

    async def _refuse_names_with_rules(self, address: str, port: int) -> None:
        """Raise HttpError unless the address is known not to be that of a name with rules."""
        names = self.policy().names_with_rules(port)
        # This comes first, so that a rule that is added during a look-up closes the link too.
        self.link.names_checked = port, frozenset(names)
        for name in names:
            found = await self.dialler.known_addresses(name.removeprefix("."), port)
            if found is None or address in found:
                self.connections.deny(hosts.endpoint(address, port), grantable=False)
                if found is None:
                    problem = f"may be {name}, which has rules and could not be looked up"
                    raise HttpError(403, f"{address} {problem}; try again.")
                raise HttpError(403, f"{address} is {name}, which has rules; use that name.")

    async def _open(self, host: str, port: int, password: bytes) -> trio.abc.Stream | None:
        """Return the far end of a tunnel, or None if the host's requests are to be judged."""
        if await self._authorize(host, port, password):
            return (await self._dial(host, port))[0]
        if not self.connections.trusts_authority:
            self.connections.deny(endpoint := hosts.endpoint(host, port), grantable=False)
            raise HttpError(
                403,
                f"The requests to {endpoint} are judged one by one, which takes the `https` extra "
                "and a command that has started since; run the command again.",
                "inspected_host",
            )
        return None

    async def _carry(
        self, far: trio.abc.Stream | None, host: str, port: int, answer: bytes, early: bytes
    ) -> None:
        """Send the client its `answer`, and serve what `_open` has allowed."""
        if far:
            await self._tunnel(far, answer, early)
        else:
            await self.stream.send_all(answer)
            inspector = self.inspector()
            await inspector.serve(self.stream, early, self.connections, self.link, host, port)

    async def _tunnel(self, far: trio.abc.Stream, answer: bytes, early: bytes) -> None:
        """Send the client its `answer`, pass on what it sent `early`, and relay until the end."""
        async with far:
            await self.stream.send_all(answer)
            await far.send_all(early)
            await self.relay.between(self.stream, far)

    async def _serve_socks(self, data: bytes) -> None:
        async def message(parse: Callable[[bytes], tuple[T, int] | None]) -> T:
            nonlocal data
            while (parsed := parse(data)) is None:
                if not (more := await self.stream.receive_some(1024)):
                    raise socks.Malformed
                data += more
            data = data[parsed[1] :]
            return parsed[0]

        try:
            with trio.fail_after(exchange.HEAD_SECONDS):
                offered, password = await message(socks.parse_greeting), b""
                method = next(
                    (m for m in (socks.LOGIN, socks.NO_LOGIN) if m in offered), socks.NO_METHOD
                )
                await self.stream.send_all(bytes([5, method]))
                if method == socks.NO_METHOD:
                    return
                if method == socks.LOGIN:
                    password = await message(socks.parse_login)
                    try:
                        self._authenticate(password)
                    except HttpError:
                        await self.stream.send_all(b"\1\1")
                        return
                    await self.stream.send_all(b"\1\0")
                host, port = await message(socks.parse_request)
            far = await self._open(host, port, password)
        except (socks.Malformed, trio.TooSlowError) as error:
            await self.stream.send_all(socks.reply(getattr(error, "code", socks.FAILED)))
        except HttpError as refusal:
            await self.stream.send_all(socks.reply(_SOCKS_CODES.get(refusal.status, socks.FAILED)))
        else:
            await self._carry(far, host, port, socks.reply(socks.SUCCEEDED), data)

    async def _serve_http(self, first: bytes) -> None:
        client = HttpStream(self.stream, h11.SERVER)
        client.http.receive_data(first)

        async def handle(request: h11.Request) -> None:
            client.via = []
            if request.method == b"CONNECT":
                await self._connect(client, request)
            elif (request.method, request.target) == (b"GIT", b"/"):
                await self._git(client, request)
            else:
                await (self._route if request.target[:1] == b"/" else self._plain)(client, request)

        await exchange.converse(client, handle)

    def _caller(self, client: HttpStream) -> Caller:
        return Caller(client, self.connections, self.link)

    async def _git(self, client: HttpStream, request: h11.Request) -> None:
        """Serve the sandbox's stand-in for `ssh`."""
        from stockade.broker.network.git import ssh

        self._authenticate(_password(request))
        connections, link = self.connections, self.link
        await ssh.serve(client, request, connections, link, self.policy, self.dialler, self.environ)

    async def _connect(self, client: HttpStream, request: h11.Request) -> None:
        """Serve a CONNECT request."""
        host, port = _endpoint(request.target, 443)
        with trio.move_on_after(exchange.HEAD_SECONDS):
            await client.receive()
        if client.http.their_state in (h11.SEND_BODY, h11.ERROR):
            raise HttpError(400, "A CONNECT has no body.")
        far = await self._open(host, port, _password(request))
        answer = client.http.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
        await self._carry(far, host, port, answer, client.http.trailing_data[0])

    async def _plain(self, client: HttpStream, request: h11.Request) -> None:
        """Serve a request for an absolute http:// URL."""
        url = re.fullmatch(rb"(?i)(https?)://([^/?#]*)([^#]*)", request.target)
        if url is None:
            raise HttpError(400, "The target is no http:// URL.")
        if url[1].lower() == b"https":
            raise HttpError(400, "HTTPS goes through CONNECT.")
        host, port = _endpoint(url[2], 80)
        client.via = [(b"Via", request.http_version + b" stockade")]
        if not await self._authorize(host, port, _password(request)):
            await self.inspector().pass_on(self._caller(client), request, "http", host, port)
            return
        far, proxy = await self._dial(host, port, is_plain_http=True)
        async with far:
            # The Host header is made from what was judged, whatever the client put there.
            authority = hosts.endpoint(host, port).removesuffix(":80").encode()
            target = url[3] if url[3][:1] == b"/" else b"/" + url[3]
            headers = [
                (b"host", authority),
                *exchange.end_to_end(request),
                (b"connection", b"close"),
            ]
            if proxy:
                target, headers = b"http://" + authority + target, headers + proxy.headers
            onward = h11.Request(method=request.method, target=target, headers=headers)
            await exchange.forward(client, HttpStream(far, h11.CLIENT), onward, Redactor())

    async def _route(self, client: HttpStream, request: h11.Request) -> None:
        """Serve a request to a credential route: add the secret, and send it upstream."""
        url = re.fullmatch(rb"/(\w+)/([\w-]+)([/?].*|)", request.target)
        known = {route.name.encode(): route for route in self.policy().credentials}
        key = route_token(self.token.decode()).encode()
        is_right = url and hmac.compare_digest(url[1], key) and url[2] in known
        # A route's URL may be on a command line, where the machine's other users can read it.
        if not (url and is_right and (sys.platform != "linux" or self.is_ours())):
            raise HttpError(404, "This is Stockade's proxy, and that is no credential route's URL.")
        route = known[url[2]]
        host, port = route.endpoint
        self.link.needs, self.link.is_anonymous = [], False
        need = HostNeed(hosts.endpoint(host, port), is_for_route=True)
        await self.connections.obtain(self.link, need)
        await self.connections.obtain(self.link, ExternalNeed(routes.EFFECT, route.upstream))
        secrets = self.inspector().secrets
        secret = await secrets.get(route, self.policy(), self.connections.ever_writable)
        onward = credentials.rewrite(request, url[3], route, secret)
        if self.policy().inspects(host, port):
            scheme = "https" if route.is_tls else "http"
            await self.inspector().pass_on(self._caller(client), onward, scheme, host, port, secret)
            return
        self.link.needs.append(replace(need, is_tunnel=True))
        far, _ = await self._dial(host, port, tls_name=route.server_name if route.is_tls else None)
        async with far:
            server = HttpStream(far, h11.CLIENT)
            if socket := (await exchange.forward(client, server, onward, Redactor(secret))).socket:
                await self._tunnel(socket, b"", client.http.trailing_data[0])


def _endpoint(authority: bytes, default_port: int) -> tuple[str, int]:
    try:
        return hosts.parse_endpoint(authority.decode(), default_port)
    except ValueError as error:
        raise HttpError(400, f"That is no host name: {error}.") from None


def _password(request: h11.Request) -> bytes:
    value = dict(request.headers).get(b"proxy-authorization", b"")
    try:
        return base64.b64decode(value.partition(b" ")[2]).partition(b":")[2]
    except ValueError:
        return b""
