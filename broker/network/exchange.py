"""Passes one HTTP request on, and its response back."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence

import h11
import trio
from msgspec import Struct

from stockade.broker.exception_groups import unwrapped
from stockade.broker.network import relay, streams, websocket
from stockade.broker.network.http_error import HttpError

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
SHORTEST_MASK = 12
"""A secret with fewer bytes may be an ordinary word, or turn up in a download by chance."""
_HALF_CLOSED_SECONDS = 30.0

Headers = list[tuple[bytes, bytes]]

_HOLDS_SHORT_SECRET = (
    "A response was broken off, as it holds a credential's secret. That is too short to be masked "
    f"without the risk of corrupting a download; use one of {SHORTEST_MASK} characters or more."
)
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"host"),
    *(b"proxy-authorization", b"proxy-authenticate", b"proxy-connection"),
}


class HttpStream:
    """A stream with the state of the HTTP conversation on it, as its client or as its server."""

    def __init__(self, stream: trio.abc.Stream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.via: Headers = []
        """What is added to the messages that are passed on for a client that knows of the proxy."""

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            is_in_body = self.http.their_state is h11.SEND_BODY
            data = await self.stream.receive_some(streams.PIECE if is_in_body else 1 << 16)
            self.http.receive_data(bytes(data))
        return event

    def start_again(self) -> bool:
        """Get ready for the next request, and return False if the connection cannot carry one."""
        if is_done := (self.http.our_state, self.http.their_state) == (h11.DONE, h11.DONE):
            self.http.start_next_cycle()
        return is_done

    async def has_left(self) -> bool:
        """After a request, wait for more from the client, and return whether that is its EOF.

        This is safe to cancel, and loses no data.
        """
        if self.http.trailing_data[0]:
            return False
        self.http.receive_data(data := bytes(await self.stream.receive_some(1 << 16)))
        return not data

    async def send(self, *events: h11.Event) -> None:
        await self.stream.send_all(b"".join(self.http.send(event) or b"" for event in events))


async def converse(client: HttpStream, handle: Callable[[h11.Request], Awaitable[None]]) -> None:
    """Have each of a client's requests handled in turn. An HttpError is the last response."""
    try:
        while request := await _next_request(client):
            await handle(request)
            if not client.start_again():
                return
    except h11.ProtocolError as error:
        status = error.error_status_hint
        problem = "is too long" if status == 431 else "is not valid HTTP"
        await _refuse(client, HttpError(status, f"The request {problem}."))
    except HttpError as refusal:
        await _refuse(client, refusal)


async def _next_request(client: HttpStream) -> h11.Request | None:
    with trio.move_on_after(HEAD_SECONDS):
        request = await client.receive()
        return request if isinstance(request, h11.Request) else None
    if client.http.trailing_data[0]:
        raise HttpError(408, f"The request did not arrive within {HEAD_SECONDS:g} s.")
    return None


async def _refuse(client: HttpStream, refusal: HttpError) -> None:
    """Send the refusal, unless a response has already begun."""
    if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
        await refusal.send(client.stream)


class _Start:
    """Finds the start of a secret at the end of some data, in linear time (Knuth-Morris-Pratt)."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._fallbacks = secret, [0, 0]
        for byte in secret[1:]:
            self._fallbacks.append(self._after(self._fallbacks[-1], byte))

    def _after(self, matched: int, byte: int) -> int:
        while matched and self._secret[matched] != byte:
            matched = self._fallbacks[matched]
        return matched + (self._secret[matched] == byte)

    def length_at_end(self, data: bytes) -> int:
        """Return the length of the longest end of the data that is a part of the secret's start."""
        matched = 0
        for byte in data[max(0, len(data) - len(self._secret) + 1) :]:
            matched = self._after(matched, byte)
        return matched


class Redactor:
    """Takes secrets out of a response, in case the upstream repeats one. Lengths stay the same."""

    def __init__(self, *secrets: bytes, refused: Sequence[bytes] = ()) -> None:
        """A response that holds one of `refused` is not altered, but ends with an HttpError."""
        self._secrets = sorted(filter(None, {*secrets, *refused}), key=len, reverse=True)
        self._starts = [_Start(secret) for secret in self._secrets]
        self._refused, self._held = refused, b""

    def whole(self, data: bytes) -> bytes:
        """Mask the secrets in data that is complete, such as a header."""
        for secret in self._secrets:
            if secret in self._refused and secret in data:
                logging.getLogger("stockade").warning(_HOLDS_SHORT_SECRET)
                raise HttpError(502, _HOLDS_SHORT_SECRET)
            data = data.replace(secret, b"*" * len(secret))
        return data

    def head(self, response: h11.Response, via: Headers) -> h11.Response:
        """Return the head with the secret masked, or raise HttpError if the body could hide it."""
        encodings = {v.lower() for name, v in response.headers if name == b"content-encoding"}
        if self._secrets and encodings - {b"identity"}:
            raise HttpError(
                502, "The answer is compressed, so it cannot be checked for the secret."
            )
        headers = self.headers(response) + via
        reason = self.whole(response.reason)
        return h11.Response(status_code=response.status_code, headers=headers, reason=reason)

    def switch(self, response: h11.InformationalResponse) -> h11.InformationalResponse:
        """Return a 101 with the secret masked, or raise HttpError unless it opens a WebSocket."""
        if not (upgrade := websocket.upgrade_headers(response)):
            raise HttpError(502, "The server switched to another protocol than WebSocket.")
        self._refused = ()  # its messages are no download, and are masked
        return h11.InformationalResponse(status_code=101, headers=self.headers(response) + upgrade)

    def headers(self, response: h11.Response | h11.InformationalResponse) -> Headers:
        """Return the headers to pass on, with the secret masked."""
        return [(self.whole(name), self.whole(value)) for name, value in end_to_end(response)]

    def piece(self, data: bytes) -> bytes:
        """Mask the secret in a piece of the body, holding back an end that could be its start."""
        data = self.whole(self._held + data)
        cut = len(data) - max((start.length_at_end(data) for start in self._starts), default=0)
        self._held = data[cut:]
        return data[:cut]

    def rest(self) -> bytes:
        """Return what was held back, once the body or a frame has ended."""
        rest, self._held = self._held, b""
        return rest


def end_to_end(
    message: h11.Request | h11.Response | h11.InformationalResponse, *dropped: bytes
) -> Headers:
    """Return the headers to pass on: all but the hop-by-hop ones and those in `dropped`."""
    named: Iterable[bytes] = (v.lower() for name, v in message.headers if name == b"connection")
    skipped = {word.strip() for value in named for word in value.split(b",")}
    skipped -= {b"content-length", b"transfer-encoding"}
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        skipped.add(b"content-length")  # or the two ends could disagree on where it ends
    skipped |= {*_HOP_BY_HOP, *dropped}
    return [(name, v) for name, v in message.headers.raw_items() if name.lower() not in skipped]


class Answered(Struct, frozen=True):
    """How a request ended."""

    status: int
    socket: trio.abc.Stream | None = None
    """If the server opened a WebSocket, its redacted stream, which the caller then relays."""


class Unanswered(HttpError):
    """The server hung up, or answered with something else than HTTP, before any response."""


async def forward(
    client: HttpStream,
    server: HttpStream,
    request: h11.Request,
    redactor: Redactor,
    read_ahead: Sequence[bytes] = (),
) -> Answered:
    """Send the request to the server, and its redacted response to the client, or raise HttpError.

    The body goes up while the response comes down, since a server may answer early. `read_ahead`
    is the start of the body, if that has been taken from the client already.
    """
    patience, status = relay.IDLE_SECONDS, 0
    if client.via:
        headers = [*request.headers.raw_items(), *client.via]
        request = h11.Request(method=request.method, target=request.target, headers=headers)

    def keep_alive() -> None:
        nursery.cancel_scope.deadline = trio.current_time() + patience

    async def send_body() -> None:
        nonlocal patience
        try:
            await server.send(request, *map(h11.Data, read_ahead))
        except relay.BROKEN:
            return
        while server.http.our_state is h11.SEND_BODY:
            event = await client.receive() if client.http.their_state is h11.SEND_BODY else None
            keep_alive()
            try:
                await server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            except relay.BROKEN:
                return
        # One that has hung up looks like one that has only finished sending.
        if not websocket.upgrade_headers(request) and await client.has_left():
            patience = min(patience, _HALF_CLOSED_SECONDS)
            keep_alive()

    with unwrapped(HttpError, h11.ProtocolError, *relay.BROKEN):  # a hang-up fails both tasks
        async with trio.open_nursery() as nursery:
            keep_alive()
            nursery.start_soon(send_body)
            while not isinstance(event := await _from_server(server), h11.EndOfMessage):
                keep_alive()
                if isinstance(event, h11.Response):
                    status = event.status_code
                    await client.send(redactor.head(event, client.via))
                elif isinstance(event, h11.Data):
                    if data := redactor.piece(bytes(event.data)):
                        await client.send(h11.Data(data))
                elif server.http.their_state is h11.SWITCHED_PROTOCOL:
                    assert isinstance(event, h11.InformationalResponse)
                    await client.send(redactor.switch(event))
                    nursery.cancel_scope.cancel()
                    early = server.http.trailing_data[0]
                    masking = redactor.piece, redactor.rest
                    return Answered(101, websocket.Downstream(server.stream, early, *masking))
                elif isinstance(event, h11.InformationalResponse) and _wants(client, event):
                    code, headers = event.status_code, redactor.headers(event) + client.via
                    await client.send(h11.InformationalResponse(status_code=code, headers=headers))
            rest = [h11.Data(held)] if (held := redactor.rest()) else []
            await client.send(*rest, h11.EndOfMessage())
            nursery.cancel_scope.cancel()
    if client.http.our_state is h11.SEND_RESPONSE:
        raise HttpError(504, "The server did not answer in time.")
    return Answered(status)


def _wants(client: HttpStream, interim: h11.InformationalResponse) -> bool:
    """Return whether the client can take an interim response, which HTTP/1.0 does not have."""
    if interim.status_code == 100:
        return client.http.they_are_waiting_for_100_continue
    return client.http.their_http_version == b"1.1"


async def _from_server(server: HttpStream) -> object:
    failure = HttpError if server.http.their_state is h11.SEND_BODY else Unanswered
    try:
        event = await server.receive()
    except (h11.ProtocolError, *relay.BROKEN):
        event = None
    if not isinstance(
        event, h11.Response | h11.InformationalResponse | h11.Data | h11.EndOfMessage
    ):
        raise failure(502, "The server's answer broke off, or was not HTTP.")
    return event
