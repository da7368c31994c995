"""Puts a credential route's secret into a request, in the header that the route names."""

import base64
import binascii
import re
import urllib.parse

import h11

from stockade.broker.network import websocket
from stockade.broker.network.exchange import SHORTEST_MASK, Headers, end_to_end
from stockade.broker.network.http_error import HttpError
from stockade.policy.needs import HttpNeed
from stockade.policy.rules import http
from stockade.policy.rules.routes import Route

MAX_LOGIN_BYTES = 1024
"""The limit for a Basic login that holds a dummy, since each response is searched for it."""


def maskable(headers: Headers) -> Headers:
    """Return headers that ask for a response in which a secret can be found.

    A compressed or partial response could carry it past the redactor.
    """
    hiding = b"accept-encoding", b"range", b"sec-websocket-extensions"
    kept = [(name, value) for name, value in headers if name.lower() not in hiding]
    return [*kept, (b"accept-encoding", b"identity")]


def rewrite(request: h11.Request, rest: bytes, route: Route, secret: bytes) -> h11.Request:
    """Turn a request to a route's local URL into the one to send upstream.

    `rest` is what followed the route's base URL. Raises HttpError if it could leave the route.
    """
    path = urllib.parse.unquote_to_bytes(urllib.parse.unquote_to_bytes(rest.partition(b"?")[0]))
    if request.method == b"TRACE" or any(s.startswith(b"..") for s in re.split(rb"[/\\]", path)):
        raise HttpError(400, f"That request could leave {route.upstream}.")
    header = route.header.encode()
    headers = maskable(end_to_end(request, header.lower())) + websocket.upgrade_headers(request)
    headers += [(b"host", route.authority.encode()), (header, _formatted(route, secret))]
    target = route.path.encode() + rest
    return h11.Request(
        method=request.method,
        target=target if target[:1] == b"/" else b"/" + target,
        headers=headers,
    )


def _formatted(route: Route, secret: bytes) -> bytes:
    return route.format.encode().replace(b"{secret}", secret)


def is_wanted(route: Route, need: HttpNeed, headers: Headers) -> bool:
    """Return whether a request goes to a transparent route's upstream, with its dummy."""
    origin = "https" if route.is_tls else "http", *route.endpoint
    if not route.transparent or (need.scheme, need.host, need.port) != origin:
        return False
    is_beneath = f"{http.decoded(need.path)}/".startswith(f"{http.decoded(route.path)}/")
    return is_beneath and need.method != "TRACE" and swap(route, headers, b"")[0] != headers


def swap(route: Route, headers: Headers, secret: bytes) -> tuple[Headers, list[bytes]]:
    """Replace the dummy in the route's header, and return the headers with what to mask.

    The dummy is looked for nowhere else. In a URL or a body, a command could have the server store
    the secret, and read it back later. Raises HttpError for a login that is too long, or repeated.
    """
    dummy, masks = route.dummy.encode(), list[bytes]()

    def swapped(value: bytes) -> bytes:
        login = _basic_login(value)
        if dummy not in login and dummy not in value:
            return value
        if masks or len(login) > MAX_LOGIN_BYTES:
            raise HttpError(400, f"Send one login, of at most {MAX_LOGIN_BYTES} bytes.")
        if dummy in login:
            encoded = base64.b64encode(login.replace(dummy, secret, 1))
            masks.extend(masks_for_login(encoded, secret))
            return b"Basic " + encoded
        masks.append(secret)
        return _formatted(route, secret) if value == dummy else value.replace(dummy, secret, 1)

    header = route.header.lower().encode()
    return [(name, swapped(v) if name.lower() == header else v) for name, v in headers], masks


def masks_for_login(encoded: bytes, secret: bytes) -> list[bytes]:
    """Return what to mask after a Basic login. A short password counts only as it was sent."""
    return [encoded, secret] if len(secret) >= SHORTEST_MASK else [encoded]


def _basic_login(value: bytes) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded) if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
