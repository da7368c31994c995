"""Reads a request into what the policy judges, and refuses one that servers could read otherwise.

This module does no I/O. What it returns is all that is sent on.
"""

import re
from urllib.parse import unquote_to_bytes

import h11
from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.network import websocket
from stockade.broker.network.exchange import Headers, end_to_end
from stockade.broker.network.http_error import HttpError
from stockade.policy.needs import HttpNeed
from stockade.policy.rules import hosts, http

# With these a server would act on another method, host or path than the one that was judged.
_OVERRIDES = {
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url", b"x-original-uri", b"x-forwarded-uri"),
    *(b"forwarded", b"x-forwarded-host", b"x-forwarded-server", b"x-forwarded-prefix", b"x-host"),
}
_FRAMING = {b"content-length", b"transfer-encoding"}
_OVERRIDE_IN_A_QUERY = re.compile(
    rb"(?i)[?&;][ +]*(?:[_.]method|\$httpmethod|x[_-]http[_-]method(?:[_-]override)?)(?:\[.?\])?="
)


class Reading(Struct, frozen=True):
    """A request as it is judged and sent on."""

    need: HttpNeed
    query: bytes
    """With its question mark, or empty."""
    headers: Headers
    server_name: str
    """What the server's certificate must name. Only `localhost` differs from the need's host."""
    has_body: bool
    is_upgrade: bool

    @property
    def needs(self) -> list[HttpNeed]:
        """All that must be allowed. A download with a body is an upload as well."""
        needs = [replace(self.need, method=http.WEBSOCKET) if self.is_upgrade else self.need]
        if self.has_body and self.need.method in http.DOWNLOADS:
            needs.append(replace(self.need, method="POST"))
        return needs


def read(request: h11.Request, scheme: str, host: str, port: int) -> Reading:
    """Read a request that came on a connection to `host:port`, or raise HttpError."""
    target, named = request.target, [value for name, value in request.headers if name == b"host"]
    if url := re.fullmatch(rb"(?i)%b://([^/?#]*)(.*)" % scheme.encode(), target):
        target, named = url[2] if url[2][:1] == b"/" else b"/" + url[2], [*named, url[1]]
    usual_port = 443 if scheme == "https" else 80
    path, mark, query = target.partition(b"?")
    fields = dict(request.headers)
    try:
        if any(hosts.parse_endpoint(n.decode(), usual_port) != (host, port) for n in named):
            raise ValueError(f"it names another host than {hosts.endpoint(host, port)}")
        if b"#" in target or path[:1] != b"/":
            raise ValueError("its target is no path")
        whole = f"{scheme}://{hosts.endpoint(host, port)}{path.decode('latin-1')}"
        need = HttpNeed.parse(request.method.decode(), whole)
        if need.method in ("CONNECT", http.WEBSOCKET):
            raise ValueError(f"its method is {need.method}")
        if fields.keys() >= _FRAMING:
            raise ValueError("it has both a length and chunks")
        if _OVERRIDE_IN_A_QUERY.search(unquote_to_bytes(mark + query)):
            raise ValueError("its query overrides its method")
    except ValueError as error:
        raise HttpError(400, f"The request cannot be judged, as {error}.") from None
    is_localhost = host == "127.0.0.1" and any(n.lower().startswith(b"localhost") for n in named)
    server_name = "localhost" if is_localhost else host
    authority = hosts.endpoint(server_name, port).removesuffix(f":{usual_port}")
    upgrade = websocket.upgrade_headers(request) if need.method == "GET" else []
    headers = [(b"Host", authority.encode()), *filter(_is_harmless, end_to_end(request)), *upgrade]
    has_body = b"transfer-encoding" in fields or int(fields.get(b"content-length", 0)) > 0
    return Reading(need, mark + query, headers, server_name, has_body, bool(upgrade))


def _is_harmless(header: tuple[bytes, bytes]) -> bool:
    """CGI and its heirs cannot tell a header's underscores from hyphens."""
    name = header[0].lower()
    plain = name.replace(b"_", b"-")
    is_disguised = plain != name and plain in _FRAMING
    return not (plain in _OVERRIDES or is_disguised or name == b"sec-websocket-extensions")
