"""Recognises the requests of git's smart HTTP protocol, and gets them allowed.

A fetch is `GET REMOTE/info/refs?service=git-upload-pack`, and then `POST REMOTE/git-upload-pack`.
A push is the same with `git-receive-pack`. Servers accept many other spellings of these. Git sends
none of them, so they are refused: as ordinary requests they would pass round the rules on refs.
"""

import re
import zlib
from urllib.parse import quote

import h11
from msgspec import Struct

from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.exchange import HttpStream
from stockade.broker.network.git import pkt_lines, pushes
from stockade.broker.network.git.pkt_lines import Malformed
from stockade.broker.network.git.push_parser import MAX_HEAD_BYTES, Push, PushParser
from stockade.broker.network.http_error import HttpError
from stockade.policy.needs import GitNeed, HttpNeed
from stockade.policy.rules import http
from stockade.policy.rules.git import Remote

_SERVICE = "git-(upload|receive)-pack"
_PLAIN = re.compile(rf"GET ([^?]*)/info/refs\?service={_SERVICE}|POST ([^?]*)/{_SERVICE}\?")
_GZIP = 16 + zlib.MAX_WBITS


class GitRequest(Struct, frozen=True):
    """One request of a fetch or of a push."""

    remote: Remote
    is_push: bool
    is_advertisement: bool
    """Whether it only asks for the remote's refs, which both a fetch and a push do first."""


def classify(need: HttpNeed, query: bytes) -> GitRequest | None:
    """Return what a request means to git, or None if it is not git's. This is a pure function.

    Raise HttpError for one that a server might take for git's, but that is not in the plain form.
    """
    text = query.removeprefix(b"?").decode("latin-1")
    plain = _PLAIN.fullmatch(f"{need.method} {need.path}?{text}")
    if plain is None:
        if _resembles_git(need, text):
            raise HttpError(400, "That looks like a request of git's, but not as git spells it.")
        return None
    path, service = (group for group in plain.groups() if group is not None)
    try:
        remote = Remote.parse(f"{need.scheme}://{need.authority}{path}")
    except ValueError as error:
        raise HttpError(400, f"That git remote cannot be judged: {error}.") from None
    if re.sub("%..", lambda escape: escape[0].upper(), path) != quote(remote.path, "/~+@=,"):
        raise HttpError(400, f"Spell that git remote as {remote}.")
    return GitRequest(remote, service == "receive", is_advertisement=need.method == "GET")


def _resembles_git(need: HttpNeed, query: str) -> bool:
    path, names_service = http.loosely(need.path), "service" in http.decoded(query).casefold()
    if names_service and re.search(r"/info/refs(?![\w-])", path):
        return True
    if need.method in http.DOWNLOADS:  # which may well be of git's own manual, or its source
        return bool(re.search(rf"/{_SERVICE}[/. ]*\Z", path))
    # A gateway's URL may end in its query, and then git adds the service there.
    in_query = re.search(rf"(?i)service={_SERVICE}|/ *{_SERVICE}(?![\w-])", http.decoded(query))
    return bool(in_query or re.search(rf"/ *{_SERVICE}(?![\w-])", path))


async def authorize(
    git: GitRequest,
    client: HttpStream,
    request: h11.Request,
    connections: Connections,
    link: Connection,
) -> list[bytes] | None:
    """Obtain a request's needs, and return the pieces of its body that had to be read for that.

    The caller sends those on first. The body's end may have been read too. Return None if a push
    was refused, and the client has had its whole answer. Any other refusal raises HttpError.
    """
    await connections.obtain(link, GitNeed(git.remote))
    if git.is_advertisement or not git.is_push:
        return []
    is_gzip = _is_gzip(request)
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    try:
        push, pieces = await _read_head(client, is_gzip)
    except (Malformed, zlib.error) as error:
        raise HttpError(400, f"The push cannot be judged: {error}.") from None
    if not (refused := await pushes.refusals(push, git.remote, connections, link)):
        return pieces
    if (report := pushes.report(push, refused)) is None:
        raise HttpError(403, next(iter(refused.values())))
    while isinstance(await client.receive(), h11.Data):  # git reads nothing until it has sent all
        pass
    headers = [
        (b"content-type", b"application/x-git-receive-pack-result"),
        (b"content-length", b"%d" % len(report)),
    ]
    head = h11.Response(status_code=200, headers=headers, reason=b"OK")
    await client.send(head, h11.Data(report), h11.EndOfMessage())
    return None


def _is_gzip(request: h11.Request) -> bool:
    encodings = [value for name, value in request.headers if name == b"content-encoding"]
    if encodings not in ([], [b"identity"], [b"gzip"], [b"x-gzip"]):
        raise HttpError(415, "A push can be judged only if it is plain or in gzip.")
    return any(b"gzip" in encoding for encoding in encodings)


async def _read_head(client: HttpStream, is_gzip: bool) -> tuple[Push, list[bytes]]:
    """Read the body until the push's head is complete, and return that with the raw body so far."""
    parser, inflater, raw, push = PushParser(), zlib.decompressobj(_GZIP), bytearray(), None
    while push is None:
        event = await client.receive()
        if not isinstance(event, h11.Data) or inflater.eof or len(raw) > 2 * MAX_HEAD_BYTES:
            raise Malformed("its list of refs has no end")
        raw += (data := bytes(event.data))
        # With this much the parser either has the head or gives up, so no input is left over.
        enough = MAX_HEAD_BYTES + pkt_lines.MAX_LINE
        push = parser.feed(inflater.decompress(data, enough) if is_gzip else data)
    # Before a large push, git tries its login with a lone flush. No ref vouches for any more.
    if not push.updates and (
        parser.rest or is_gzip or isinstance(await client.receive(), h11.Data)
    ):
        raise Malformed("it has data but changes no ref")
    return push, [bytes(raw)]
