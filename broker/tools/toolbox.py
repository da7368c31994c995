"""Carries out a model's tool calls, for `Session.call_tool`, JSON-RPC and MCP alike."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from stockade.broker import validation
from stockade.broker.jobs.shell import Shell
from stockade.broker.result import Result, Status
from stockade.broker.tools import jobs, replies
from stockade.broker.tools.catalogue import ACTION_TOOLS, JOB_TOOLS
from stockade.broker.tools.jobs import Jobs, JobState
from stockade.broker.tools.replies import ToolReply
from stockade.broker.validation import Invalid


class Toolbox:
    """Holds what lasts between one model's calls: its shell, its jobs and how far it has read.

    The callables are a Session's methods, so a tool that is not offered is still the policy's to
    deny. Many tasks may call at once.
    """

    def __init__(
        self,
        perform: Callable[[Mapping[str, Any]], Awaitable[Result]],
        open_shell: Callable[[], Awaitable[Shell]],
        own_jobs: Jobs,
    ) -> None:
        self._perform, self._open_shell, self._jobs = perform, open_shell, own_jobs
        self._shell: Shell | None = None
        self._opening = trio.Lock()

    async def call(self, name: str, arguments: Mapping[str, Any], limit: int) -> ToolReply:
        """Carry out one call. A wrong name or argument is a reply, and a wrong `limit` raises."""
        if limit < replies.LEAST_LIMIT:
            raise ValueError(f"A reply's limit is {replies.LEAST_LIMIT} bytes or more.")
        try:
            outcome = await self._carry_out(name, arguments)
        except (Invalid, ValueError) as error:
            outcome = Result(Status.INVALID, "invalid_argument", str(error))
        if isinstance(outcome, Result):
            return replies.of_result(outcome, limit, is_command=name in ("run", "shell"))
        if isinstance(outcome, list):
            return replies.of_listing(outcome, limit)
        # No checkpoint has come since the state was read, so no other call has seen its cursor.
        reply = replies.of_job(outcome, limit)
        self._jobs.rewind(outcome.job, reply.data["cursor"])
        return reply

    async def _carry_out(
        self, name: str, arguments: Mapping[str, Any]
    ) -> Result | JobState | list[dict[str, Any]]:
        if not isinstance(arguments, Mapping):
            raise Invalid("arguments", f"must be an object, not {type(arguments).__name__}")
        if name in ACTION_TOOLS:
            return await self._perform({**_with_stray_bytes(arguments), "action": name})
        if name not in JOB_TOOLS:
            raise Invalid("name", f"is no tool: {name!r}")
        match params := validation.from_model(arguments, JOB_TOOLS[name]):
            case jobs.Line():
                return await self._run_line(params)
            case jobs.Start():
                return await self._jobs.start(params)
            case jobs.Follow():
                return await self._jobs.follow(params)
            case jobs.Feed():
                return await self._jobs.feed(params)
            case jobs.Stop():  # after its subclasses
                return await self._jobs.stop(params)
        return self._jobs.listing()

    async def _run_line(self, params: jobs.Line) -> Result:
        """Run a line in the one shell. A shell that was refused is asked for again."""
        async with self._opening:
            if self._shell is None or (self._shell.result and not self._shell.result.backend):
                self._shell = await self._open_shell()
        return await self._shell.run(params.line, timeout=params.timeout)

    async def aclose(self) -> None:
        """End the shell and the jobs, for a client that leaves a session which goes on."""
        await self._jobs.aclose()
        if self._shell:
            await self._shell.aclose()


def _with_stray_bytes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with the bytes in their paths that a reply spells as `\\udcff`."""
    return {
        key: re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), value)
        if key in ("path", "source", "destination", "cwd") and isinstance(value, str)
        else value
        for key, value in arguments.items()
    }
