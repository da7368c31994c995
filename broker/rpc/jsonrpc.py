"""JSON-RPC 2.0, one message a line: framing, concurrent requests, cancellation and errors."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

import trio

from stockade.broker.rpc import encoding
from stockade.broker.validation import Invalid

MAX_LINE = 32 << 20
MAX_OPEN_REQUESTS = 1024
PARSE_ERROR, INVALID_REQUEST, NO_METHOD, INVALID_PARAMS = -32700, -32600, -32601, -32602
INTERNAL_ERROR, BUSY, CANCELLED = -32603, -32000, -32800
IN_ORDER = ("initialize", "cancel")
"""The next line is not read until these are done."""
_PARTING = 1.0  # for open requests, and then for their answers, once the input has ended

Identity = str | int
Method = Callable[[Identity, dict[str, Any]], Awaitable[object]]
Receive = Callable[[], Awaitable[bytes | bytearray]]
Send = Callable[[bytes], Awaitable[None]]


class Failure(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def _lines(receive: Receive) -> AsyncGenerator[bytes | None, None]:
    """None stands for a line that is too long, as soon as that is known."""
    pending, is_skipping = bytearray(), False
    while data := await receive():
        *ends, rest = data.split(b"\n")
        for piece, is_end in (*((end, True) for end in ends), (rest, False)):
            if not is_skipping:
                pending += piece
                if is_skipping := len(pending) > MAX_LINE:
                    pending.clear()
                    yield None
            if is_end:
                if pending and not pending.isspace():
                    yield bytes(pending)
                pending, is_skipping = bytearray(), False
    if pending.strip():
        yield bytes(pending)


class Connection:
    def __init__(self, receive: Receive, send: Send, has_left: Callable[[], bool]) -> None:
        """`has_left` tells a client that is gone from one that has only finished writing."""
        self._receive, self._send, self._has_left = receive, send, has_left
        self._outbox, self._outgoing = trio.open_memory_channel[bytes](0)
        self._open: dict[Identity, trio.CancelScope] = {}

    async def serve(self, methods: Mapping[str, Method]) -> None:
        """Until the client has gone, and all that its requests started is dead."""
        async with trio.open_nursery() as whole:
            whole.start_soon(self._deliver, whole.cancel_scope)
            async with trio.open_nursery() as requests:
                async with contextlib.aclosing(_lines(self._receive)) as lines:
                    async for line in lines:
                        await self._take(line, methods, requests)
                whole.cancel_scope.deadline = trio.current_time() + 2 * _PARTING
                with trio.move_on_after(_PARTING):
                    while self._open and not self._has_left():
                        await trio.sleep(0.005)
                for scope in self._open.values():
                    scope.cancel()
            self._outbox.close()

    async def _deliver(self, whole: trio.CancelScope) -> None:
        """One task writes, so that cancelling a request cannot leave half of a line."""
        try:
            async for line in self._outgoing:
                await self._send(line)
        except (OSError, trio.BrokenResourceError):
            whole.cancel()

    async def _take(
        self, line: bytes | None, methods: Mapping[str, Method], requests: trio.Nursery
    ) -> None:
        identity = None
        try:
            message = await _decode(line)
            if type(message.get("id")) in (str, int):
                identity = message["id"]
            name, params = _method_of(message, identity), message.get("params", {})
            if identity is None:  # a notification gets no reply, not even an error
                if name == "cancel" and isinstance(params, dict):
                    self.cancel(params.get("id"))
                return
            if not isinstance(params, dict):
                raise Failure(INVALID_PARAMS, "`params` must be an object.")
            if name not in methods:
                raise Failure(NO_METHOD, f"The method must be one of {', '.join(methods)}.")
            if identity in self._open:
                raise Failure(INVALID_REQUEST, "A request with this `id` is still open.")
            if len(self._open) >= MAX_OPEN_REQUESTS and name not in ("cancel", "answer"):
                raise Failure(BUSY, f"{MAX_OPEN_REQUESTS} requests are open; wait for one.")
        except Failure as failure:
            await self._write({"id": identity, **_error(failure.code, str(failure))})
            return
        self._open[identity] = trio.CancelScope()
        if name in IN_ORDER:
            await self._answer(methods[name], identity, params)
        else:
            requests.start_soon(self._answer, methods[name], identity, params)

    async def _answer(self, method: Method, identity: Identity, params: dict[str, Any]) -> None:
        reply = _error(CANCELLED, "The request was cancelled.")
        try:
            with self._open[identity]:
                reply = {"result": await method(identity, params)}
        except Failure as failure:
            reply = _error(failure.code, str(failure))
        except (Invalid, ValueError) as error:
            reply = _error(INVALID_PARAMS, str(error))
        except Exception as error:
            logging.getLogger("stockade").exception("A request failed.")
            reply = _error(INTERNAL_ERROR, f"The request failed: {error!r}.")
        finally:
            del self._open[identity]
        await self._write({"id": identity, **reply})

    def cancel(self, identity: object) -> bool:
        scope = self._open.get(identity) if isinstance(identity, Identity) else None
        if scope:
            scope.cancel()
        return scope is not None

    async def notify(self, method: str, params: object) -> None:
        """Waits while the client is slow to read."""
        await self._write({"method": method, "params": params})

    async def _write(self, message: dict[str, object]) -> None:
        line = await encoding.line_of({"jsonrpc": "2.0", **message})
        with contextlib.suppress(trio.ClosedResourceError):
            await self._outbox.send(bytes(line))


async def _decode(line: bytes | None) -> dict[str, Any]:
    if line is None:
        raise Failure(INVALID_REQUEST, f"The line is longer than {MAX_LINE} bytes.")
    try:
        message = await encoding.value_of(line)
    except (ValueError, RecursionError) as error:
        raise Failure(PARSE_ERROR, f"The line is not JSON: {error}.") from None
    if not isinstance(message, dict):
        raise Failure(INVALID_REQUEST, "A message is one object; batches are not taken.")
    return message


def _method_of(message: dict[str, Any], identity: Identity | None) -> str:
    name = message.get("method")
    if message.get("jsonrpc") != "2.0" or not isinstance(name, str):
        raise Failure(INVALID_REQUEST, 'A request has "jsonrpc": "2.0" and a `method`.')
    if identity is None and "id" in message:
        raise Failure(INVALID_REQUEST, "An `id` is a string or a whole number.")
    return name


def _error(code: int, message: str) -> dict[str, object]:
    return {"error": {"code": code, "message": message}}
