"""Opens connections that have been allowed, directly or through the user's own upstream proxy.

A name is resolved once, and the address that was checked is the one that is dialled. That is the
defence against DNS rebinding.
"""

import base64
import functools
import os
import socket
import ssl
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping, Sequence

import h11
import trio
from msgspec import Struct

from stockade.broker.network import streams
from stockade.broker.network.http_error import HttpError
from stockade.broker.network.relay import BROKEN
from stockade.policy.rules import hosts

_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
Resolver = Callable[[str, int], Awaitable[Sequence[str]]]
"""Gives the addresses of a name, for a port."""

Screen = Callable[[Sequence[str]], Sequence[str]]
"""Keeps the addresses that may be dialled, and raises HttpError if there is none."""

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_AFTER = 0.25
_LOOKUPS_AT_ONCE = 32
_GLANCE_SECONDS = 2


class _NoAnswer(HttpError):
    """No name server answered, so the name may have addresses all the same."""


class Proxy(Struct, frozen=True):
    """The upstream proxy that the broker's own environment names."""

    host: str
    port: int
    is_tls: bool
    headers: list[tuple[bytes, bytes]]


def proxy_for(
    environ: Mapping[str, str], host: str, port: int, *, is_plain_http: bool
) -> Proxy | None:
    """Return the upstream proxy for a host, or None to dial it directly. Raise HttpError if bad."""

    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.upper(), "")

    url = variable("http_proxy" if is_plain_http else "https_proxy") or variable("all_proxy")
    address, bypass = hosts.as_address(host), {"no": variable("no_proxy").replace("*.", ".")}
    if not url or (address and not hosts.is_public(address)):
        return None
    from urllib import request

    if request.proxy_bypass_environment(hosts.endpoint(host, port), bypass):  # type: ignore[attr-defined]
        return None
    try:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        hosts.parse_host(parts.hostname)
        is_tls = parts.scheme == "https"
        proxy = Proxy(parts.hostname, parts.port or (443 if is_tls else 80), is_tls, [])
    except ValueError:
        raise HttpError(
            502, "The broker's own proxy variable is no http:// or https:// URL."
        ) from None
    if parts.username is not None:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        proxy.headers.append((b"proxy-authorization", b"Basic " + base64.b64encode(login)))
    return proxy


async def _tunnel(stream: trio.abc.Stream, proxy: Proxy, target: str) -> None:
    """Have the upstream proxy CONNECT to the target, or raise HttpError.

    The answer is read a byte at a time, since what follows it belongs to the tunnel.
    """
    connection = h11.Connection(h11.CLIENT)
    request = h11.Request(
        method="CONNECT", target=target, headers=[(b"host", target.encode()), *proxy.headers]
    )
    await stream.send_all(connection.send(request) + connection.send(h11.EndOfMessage()))
    try:
        while not isinstance(answer := connection.next_event(), h11.Response):
            connection.receive_data(bytes(await stream.receive_some(1)))
    except h11.ProtocolError:
        raise HttpError(502, "The upstream proxy's answer was not HTTP.") from None
    if not 200 <= answer.status_code < 300:
        raise HttpError(502, f"The upstream proxy answered {answer.status_code} for {target}.")


def _tls_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Return a context that trusts the system's CAs and those that the user's variables name."""
    context = ssl.create_default_context()
    for bundle in dict.fromkeys(environ.get(name, "") for name in _BUNDLES):
        if os.path.isfile(bundle):
            try:
                context.load_verify_locations(bundle)
            except OSError as error:
                raise HttpError(502, f"The CA bundle {bundle} cannot be used: {error}") from None
    return context


class Dialler:
    """Resolves names and opens TCP and TLS connections for one session."""

    def __init__(self, environ: Mapping[str, str], resolver: Resolver | None) -> None:
        self._environ, self._resolve = environ, resolver or self._ask_the_system
        self._context: ssl.SSLContext | None = None
        # Not Trio's own, or slow lookups would hold up every other use of a thread.
        self._lookups = trio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    async def _ask_the_system(self, host: str, port: int) -> Sequence[str]:
        look_up = functools.partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        found = await trio.to_thread.run_sync(
            look_up, abandon_on_cancel=True, limiter=self._lookups
        )
        return [str(entry[4][0]).partition("%")[0] for entry in found]

    async def open(
        self,
        host: str,
        port: int,
        screen: Screen,
        *,
        is_plain_http: bool = False,
        tls_name: str | None = None,
    ) -> tuple[trio.abc.Stream, Proxy | None]:
        """Connect to an address of the host that `screen` keeps, or raise HttpError.

        Return the stream, which the caller closes. For plain HTTP through an upstream proxy the
        stream leads to that proxy, which is then returned too. With `tls_name`, the stream is TLS,
        verified against that name.
        """
        target, stream = hosts.endpoint(host, port), None
        proxy = proxy_for(self._environ, host, port, is_plain_http=is_plain_http)
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                if proxy is None:
                    stream = await _first_to_answer(screen(await self._addresses(host, port)), port)
                else:
                    await self._screen_for_upstream(host, port, screen)
                    addresses = await self._addresses(proxy.host, proxy.port)
                    stream = await _first_to_answer(addresses, proxy.port)
                    stream = await self._secured(stream, proxy.host) if proxy.is_tls else stream
                    if not is_plain_http:
                        await _tunnel(stream, proxy, target)
                stream = await self._secured(stream, tls_name) if tls_name else stream
        except BaseException as error:
            if stream:
                await trio.aclose_forcefully(stream)
            target += " (through the upstream proxy)" if proxy else ""
            if isinstance(error, trio.TooSlowError):
                raise HttpError(504, f"{target} did not answer in time.") from None
            if isinstance(error, BROKEN):
                raise HttpError(
                    502, f"{target} could not be reached: {error.__cause__ or error}"
                ) from None
            raise
        return stream, proxy if is_plain_http else None

    async def glance(self, host: str, port: int) -> list[str]:
        """Return the addresses that the host has here, or none if a short look-up finds none."""
        return await self.known_addresses(host, port) or []

    async def known_addresses(self, host: str, port: int) -> list[str] | None:
        """Return the addresses that the host has here, or None if a short look-up cannot tell."""
        addresses: list[str] | None = None
        with trio.move_on_after(_GLANCE_SECONDS):
            try:
                addresses = await self._addresses(host, port)
            except HttpError as error:
                addresses = None if isinstance(error, _NoAnswer) else []
        return addresses or (["127.0.0.1"] if host.endswith(".localhost") else addresses)

    async def _screen_for_upstream(self, host: str, port: int, screen: Screen) -> None:
        """Raise HttpError unless every address that the host has here may be dialled.

        An upstream proxy picks the address itself, so one good address is not enough. A network
        with such a proxy often resolves no outside name, and then the proxy alone can judge.
        """
        for address in await self.glance(host, port):
            screen([address])

    async def _addresses(self, host: str, port: int) -> list[str]:
        """Return the host's addresses in canonical form, or raise HttpError."""
        if hosts.as_address(host):
            return [host]
        try:
            found = [hosts.parse_host(address) for address in await self._resolve(host, port)]
        except (OSError, ValueError, LookupError) as error:
            if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
                raise _NoAnswer(502, f"The name {host} could not be resolved.") from None
            found = []
        if not found or not all(map(hosts.as_address, found)):
            raise HttpError(502, f"The name {host} could not be resolved.")
        return list(dict.fromkeys(found))[:16]

    async def _secured(self, stream: trio.abc.Stream, host: str) -> trio.abc.Stream:
        if self._context is None:
            self._context = await trio.to_thread.run_sync(_tls_context, self._environ)
        return await streams.secured(stream, self._context, host)


async def _first_to_answer(addresses: Sequence[str], port: int) -> trio.abc.Stream:
    """Connect to whichever address answers first, by happy eyeballs (RFC 8305)."""
    opened: list[trio.SocketStream] = []
    errors: list[OSError] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        try:
            opened.append(await trio.open_tcp_stream(address, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(_NEXT_ADDRESS_AFTER):
                    await failed.wait()
        if not opened:
            cause = errors[0].__cause__
            raise cause.exceptions[0] if isinstance(cause, ExceptionGroup) else errors[0]
        return opened.pop(0)
    finally:
        for stream in opened:
            stream.socket.close()
