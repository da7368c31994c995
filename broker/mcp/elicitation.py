"""Puts a session's requests to an MCP client's user, on either protocol.

Since 2026-07-28 a server asks by answering the call with a question, and the client calls again.
So each call's work is a task of its own, which waits for the answer and is never started twice.
"""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
import trio
from mcp.server.context import ServerRequestContext
from mcp_types.version import is_version_at_least

from stockade.broker.events import Answer, Event, EventKind, Request
from stockade.broker.session import Session
from stockade.broker.terminal.reviewer import question
from stockade.policy.escaping import printable
from stockade.policy.grants import Scope

_MAX_PARKED = 256

Context = ServerRequestContext[Any, Any]
Outcome = types.CallToolResult | types.InputRequiredResult


class _Call:
    def __init__(self, params: types.CallToolRequestParams) -> None:
        self.subject = params.name, params.arguments or {}
        self.scope, self.finished = trio.CancelScope(), trio.Event()
        self.result: types.CallToolResult | None = None
        self.asking: list[Request] = []
        """What its client has been asked, and has yet to answer."""


class Calls:
    """A request goes with any call that is waiting, since a job's comes when it has no call."""

    def __init__(self, session: Session, nursery: trio.Nursery) -> None:
        self._session, self._nursery = session, nursery
        self._unasked: dict[str, Request] = {}
        self._dialogs: dict[str, trio.CancelScope] = {}
        self._parked: dict[str, _Call] = {}
        self._changed, self._is_reviewing = trio.Event(), False

    def _announce(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def _listen(self, events: trio.MemoryReceiveChannel[Event]) -> None:
        async for event in events:
            if event.request and event.kind is EventKind.APPROVAL_REQUESTED:
                self._unasked[event.request.id] = event.request
                self._announce()
            elif event.request:
                self._unasked.pop(event.request.id, None)
                if dialog := self._dialogs.get(event.request.id):
                    dialog.cancel()

    def review_if_able(self, context: Context) -> None:
        """Become the session's reviewer, once the client has said that it can ask its user."""
        if not self._is_reviewing and _can_elicit(context):
            self._is_reviewing = True
            self._nursery.start_soon(self._listen, self._session.events())

    async def begin(
        self,
        context: Context,
        params: types.CallToolRequestParams,
        work: Callable[[str, dict[str, Any]], Awaitable[types.CallToolResult]],
    ) -> Outcome:
        self.review_if_able(context)
        call = _Call(params)

        async def carry_out() -> None:
            with call.scope:
                call.result = await work(*call.subject)
            call.finished.set()
            self._announce()

        self._nursery.start_soon(carry_out)
        return await self._follow(context, call)

    async def resume(self, context: Context, params: types.CallToolRequestParams) -> Outcome | None:
        """None unless this same call waits under its state, which serves once."""
        call = self._parked.get(state := params.request_state or "")
        if call is None or call.subject != (params.name, params.arguments or {}):
            return None
        del self._parked[state]
        responses = params.input_responses or {}
        while call.asking:
            request = call.asking.pop()
            self._session.answer(request.id, _answer(request, responses.get(request.id)))
        return await self._follow(context, call)

    async def _follow(self, context: Context, call: _Call) -> Outcome:
        try:
            while call.result is None:
                if not self._unasked:
                    await self._changed.wait()
                    continue
                call.asking, self._unasked = list(self._unasked.values()), {}
                if _can_elicit(context) and is_version_at_least(
                    context.protocol_version, "2026-07-28"
                ):
                    return self._park(call)
                while call.asking:
                    self._session.answer(
                        call.asking[0].id, await self._ask(context, call.asking[0])
                    )
                    del call.asking[0]
        except BaseException:
            self._abandon(call)
            with trio.CancelScope(shield=True):
                await call.finished.wait()
            raise
        return call.result

    async def _ask(self, context: Context, request: Request) -> Answer:
        if _can_elicit(context):
            form = _form(request).params
            assert isinstance(form, types.ElicitRequestFormParams)
            try:
                with self._dialogs.setdefault(request.id, trio.CancelScope()):
                    reply = await context.session.elicit_form(
                        form.message, form.requested_schema, context.request_id
                    )
                    return _answer(request, reply)
            except Exception:
                pass  # whatever went wrong at the client, that is a no
            finally:
                del self._dialogs[request.id]
        return Answer(False, note="the client could not ask its user")

    def _park(self, call: _Call) -> types.InputRequiredResult:
        if len(self._parked) >= _MAX_PARKED:
            self._abandon(self._parked.pop(next(iter(self._parked))))
        self._parked[state := secrets.token_hex(16)] = call
        forms: Any = {request.id: _form(request) for request in call.asking}
        return types.InputRequiredResult(input_requests=forms, request_state=state)

    def _abandon(self, call: _Call) -> None:
        call.scope.cancel()
        for request in call.asking:
            self._session.answer(request.id, False)


def _can_elicit(context: Context) -> bool:
    capabilities = context.session.client_capabilities
    if context.method == "initialize":  # whose parameters the SDK records only after the reply
        declared = (context.params or {}).get("capabilities", {})
        capabilities = types.ClientCapabilities.model_validate(declared)
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _form(request: Request) -> types.ElicitRequest:
    """It has fields, as Codex may accept an empty form unasked. None is required, as some clients
    show only two buttons."""
    scopes = [scope.value for scope in request.scopes]
    fields = {
        "approve": {"type": "boolean", "title": "Allow it", "default": True},
        "scope": {"type": "string", "title": "For", "enum": scopes, "default": scopes[0]},
    }
    if request.offers_download:
        title = "Download only (GET and HEAD requests)"
        fields["download_only"] = {"type": "boolean", "title": title, "default": False}
    message = "\n".join(map(printable, question(request, "the session")))
    schema = {"type": "object", "properties": fields}
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=message, requested_schema=schema)
    )


def _answer(request: Request, reply: object) -> Answer:
    if not isinstance(reply, types.ElicitResult) or reply.action != "accept":
        return Answer(False)
    content = reply.content or {}
    scope = content.get("scope", request.scopes[0])
    if content.get("approve", True) is not True or scope not in request.scopes:
        return Answer(False)
    download_only = content.get("download_only", False)
    if download_only is not False and not (download_only is True and request.offers_download):
        return Answer(False)
    return Answer(True, Scope(str(scope)), download_only=download_only is True)
