"""Serves a session as MCP tools. None of them answers a request or changes the policy."""

import contextlib
import itertools
import logging
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

import mcp_types as types
import trio
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

from stockade.broker.exception_groups import unwrapped
from stockade.broker.mcp import listing, stray_bytes
from stockade.broker.mcp.elicitation import Calls, Context, Outcome
from stockade.broker.result import Result, Status
from stockade.broker.session import Session
from stockade.broker.tools import catalogue, replies

_PROGRESS_INTERVAL = 2  # seconds
_LAPSED = "That question is no longer open, and nothing more was done."


class _Handlers:
    """Answers one client's requests."""

    def __init__(self, session: Session, calls: Calls, reply_limit: int) -> None:
        self._session, self._calls, self._reply_limit = session, calls, reply_limit
        self._is_prepared = trio.Event()

    async def prepare(self) -> None:
        """Make "download only" a possible answer, during the greeting. Calls wait for this."""
        await self._session.offer_download_only()
        self._is_prepared.set()

    async def introduce(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Add the instructions to the greeting of either protocol, as middleware.

        They cannot be written sooner, since they offer approvals only if the client can ask.
        """
        reply = await call_next(ctx)
        self._calls.review_if_able(ctx)
        if ctx.method in ("initialize", "server/discover") and isinstance(reply, dict):
            return reply | {"instructions": self._session.describe()}
        return reply

    async def list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        self._calls.review_if_able(context)
        return types.ListToolsResult(tools=listing.offered(self._session))

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> Outcome:
        if params.name not in catalogue.ACTION_TOOLS | catalogue.JOB_TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r}.")
        async with _reporting_progress(context):
            if params.request_state is None:
                return await self._calls.begin(context, params, self._carry_out)
            outcome = await self._calls.resume(context, params)
        lapsed = Result(Status.INVALID, "invalid_argument", _LAPSED)
        return outcome or _as_mcp(replies.of_result(lapsed, self._reply_limit))

    async def _carry_out(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        await self._is_prepared.wait()
        arguments = stray_bytes.restored(arguments)
        try:
            return _as_mcp(await self._session.call_tool(name, arguments, limit=self._reply_limit))
        except Exception as error:  # or the server would end, with all of its jobs
            logging.getLogger("stockade").exception("A call failed.")
            content: Any = [types.TextContent(text=f"The call failed: {error!r}.")]
            return types.CallToolResult(content=content, is_error=True)


def _as_mcp(reply: replies.ToolReply) -> types.CallToolResult:
    content: Any = [types.TextContent(text=reply.text)]
    return types.CallToolResult(
        content=content, structured_content=reply.data, is_error=reply.is_error
    )


@contextlib.asynccontextmanager
async def _reporting_progress(context: Context) -> AsyncIterator[None]:
    """Tell the client that the call goes on, or it may give up on a long and quiet command.

    The SDK sends nothing unless the call has a `progressToken`.
    """

    async def report() -> None:
        for seconds in itertools.count(_PROGRESS_INTERVAL, _PROGRESS_INTERVAL):
            await trio.sleep(_PROGRESS_INTERVAL)
            await context.session.report_progress(seconds, message=f"{seconds} s so far")

    with unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(report)
            yield
            nursery.cancel_scope.cancel()


async def serve(session: Session, reply_limit: int) -> None:
    """Serve on the standard streams, until the client closes them."""
    lines: Any = stray_bytes.marked_lines()  # the SDK only iterates over its input
    async with trio.open_nursery() as nursery, stdio_server(lines) as (incoming, outgoing):
        handlers = _Handlers(session, Calls(session, nursery), reply_limit)
        nursery.start_soon(handlers.prepare)
        server: Server[Any] = Server(
            "stockade",
            version=version("stockade"),
            on_list_tools=handlers.list_tools,
            on_call_tool=handlers.call_tool,
        )
        server.middleware.append(handlers.introduce)
        await server.run(incoming, outgoing, server.create_initialization_options())
        nursery.cancel_scope.cancel()
