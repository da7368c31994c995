"""What a JSON-RPC client can call. docs/protocol.md is the contract."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import trio
from msgspec import structs

from stockade.backends.interface import Unavailable
from stockade.broker import validation
from stockade.broker.events import Answer, Event, Stream, new_id
from stockade.broker.jobs.job import Job
from stockade.broker.jobs.shell import Shell
from stockade.broker.result import Result
from stockade.broker.rpc.jsonrpc import INVALID_REQUEST, Connection, Failure, Identity, Method
from stockade.broker.session import Session
from stockade.broker.tools import jobs, replies
from stockade.broker.tools.jobs import Jobs, Params, Seconds
from stockade.broker.tools.toolbox import Toolbox
from stockade.broker.validation import Invalid
from stockade.policy.errors import PolicyError
from stockade.policy.grants import Scope

PROTOCOL = 1
A = TypeVar("A", bound=Params)


class Initialize(Params, frozen=True):
    protocol: Literal[1] = 1
    review: bool = False
    output: bool = False
    workspace: str | None = None
    profile: str | None = None
    settings: dict[str, Any] = {}
    denials: bool = False


class InFork(Params, frozen=True):
    session: str | None = None


class Close(Params, frozen=True):
    session: str


class Check(Params, frozen=True):
    capability: Literal["read", "write", "run", "connect", "http", "git"]
    resource: str | list[str]


class Tools(Params, frozen=True):
    jobs: bool = False
    strict: bool = False


class CallTool(Params, frozen=True):
    name: str
    arguments: dict[str, Any] = {}
    limit: int = replies.USUAL_LIMIT


class Reply(Params, frozen=True):
    request: str
    approved: bool
    scope: Scope = Scope.ONCE
    expires_in: Seconds | None = None
    note: str = ""
    download_only: bool = False


class Show(Params, frozen=True):
    id: str | None = None
    paths: list[str] = []


class TakeBack(Show, frozen=True):
    force: bool = False


class Restore(Params, frozen=True):
    id: str
    paths: list[str] = []
    force: bool = False


class Cancel(Params, frozen=True):
    id: Identity


class Attach(Params, frozen=True):
    action: dict[str, Any]
    stdin: bool = False
    merged: bool = False


class Input(Cancel, frozen=True):
    data: bytes = b""


class Signal(Cancel, frozen=True):
    number: int


class JobSignal(jobs.Stop, frozen=True):
    number: int


class JobSize(jobs.Stop, frozen=True):
    rows: int
    columns: int


class OfShell(Params, frozen=True):
    shell: str


class ShellLine(jobs.Line, frozen=True, kw_only=True):
    shell: str


async def attend(session: Session, connection: Connection) -> None:
    """Serve one client. When it has gone, so has all of its work."""
    async with trio.open_nursery() as nursery:
        client = _Client(session, connection, nursery)
        try:
            await connection.serve(_Forks(client, connection, nursery).methods())
        finally:
            await client.aclose()
        nursery.cancel_scope.cancel()


class _Forks:
    """Holds one client's forks, and sends each request to the one that its `session` names."""

    def __init__(self, first: "_Client", connection: Connection, nursery: trio.Nursery) -> None:
        self._first, self._connection, self._nursery = first, connection, nursery
        self._open: dict[str, tuple[_Client, trio.CancelScope, trio.Event]] = {}

    def methods(self) -> dict[str, Method]:
        forwarded = {name: functools.partial(self._forward, name) for name in self._first.methods}
        return {
            **forwarded,
            "fork": _typed(InFork, self._fork),
            "close": _typed(Close, self._close),
        }

    def _find(self, name: object) -> "_Client":
        if name is None:
            return self._first
        if not isinstance(name, str) or name not in self._open:
            raise Invalid("session", "is none of this client's forks")
        return self._open[name][0]

    def _forward(self, name: str, identity: Identity, params: dict[str, Any]) -> Awaitable[object]:
        return self._find(params.pop("session", None)).methods[name](identity, params)

    async def _fork(self, params: InFork) -> object:
        name, origin = new_id(), self._find(params.session)
        origin.has_begun = True
        fork = await self._nursery.start(self._hold, name, origin)
        if isinstance(fork, Exception):
            raise ValueError(str(fork))
        return {"session": name, "workspace": fork.workspace, "workdir": fork.workdir}

    async def _hold(self, name: str, origin: "_Client", task_status: trio.TaskStatus[Any]) -> None:
        ended = trio.Event()
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(ended.set)
            try:
                session = await stack.enter_async_context(origin.session.fork())
            except (PolicyError, Unavailable, OSError) as error:
                task_status.started(error)
                return
            async with trio.open_nursery() as nursery:
                client = _Client(session, self._connection, nursery)
                self._open[name] = client, nursery.cancel_scope, ended
                task_status.started(session)
                await trio.sleep_forever()

    async def _close(self, params: Close) -> None:
        self._find(params.session)
        _, scope, ended = self._open.pop(params.session)
        scope.cancel()
        await ended.wait()


def _typed(kind: type[A], handler: Callable[[A], Awaitable[object]]) -> Method:
    return lambda _, params: handler(validation.convert(params, kind))


class _Client:
    def __init__(self, session: Session, connection: Connection, nursery: trio.Nursery) -> None:
        self.session, self._connection, self._nursery = session, connection, nursery
        self._shells: dict[str, Shell] = {}
        self._attached: dict[Identity, tuple[Job, trio.StrictFIFOLock]] = {}
        self._options, self.has_begun = Initialize(), False

    # These two are made when first used, by which time `initialize` has chosen the session.
    @functools.cached_property
    def _jobs(self) -> Jobs:
        return Jobs(self.session.start)

    @functools.cached_property
    def _toolbox(self) -> Toolbox:
        """The client's own, since other clients may share its session but not its shell or jobs."""
        return Toolbox(self.session.perform, self.session.shell, self._jobs)

    @functools.cached_property
    def methods(self) -> dict[str, Method]:
        def beginning(method: Method) -> Method:
            def call(identity: Identity, params: dict[str, Any]) -> Awaitable[object]:
                self.has_begun = True
                return method(identity, params)

            return call

        others: dict[str, Method] = {
            "perform": self._perform,
            "check": _typed(Check, lambda p: self.session.check(p.capability, p.resource)),
            "tools": _typed(Tools, self._tools),
            "call_tool": _typed(CallTool, self._call_tool),
            "checkpoint": _typed(Params, lambda p: self.session.checkpoint()),
            "diff": _typed(Show, lambda p: self.session.diff(p.id, p.paths)),
            "undo": _typed(TakeBack, lambda p: self.session.undo(p.id, p.paths, force=p.force)),
            "restore": _typed(
                Restore, lambda p: self.session.restore(p.id, p.paths, force=p.force)
            ),
            "cancel": _typed(Cancel, self._cancel),
            "answer": _typed(Reply, self._answer),
            "attach": self._attach,
            "input": _typed(Input, self._input),
            "signal": _typed(Signal, self._signal),
            "suspend": _typed(Cancel, self._suspend),
            "resume": _typed(Cancel, self._resume),
            "job.start": _typed(jobs.Start, self._start_job),
            "job.read": _typed(jobs.Follow, lambda p: self._jobs.follow(p)),
            "job.write": _typed(jobs.Feed, lambda p: self._jobs.feed(p)),
            "job.stop": _typed(jobs.Stop, lambda p: self._jobs.stop(p)),
            "job.signal": _typed(JobSignal, self._signal_job),
            "job.resize": _typed(JobSize, self._resize_job),
            "job.list": _typed(Params, self._list_jobs),
            "shell.open": _typed(jobs.Place, self._open_shell),
            "shell.run": _typed(ShellLine, lambda p: self._shell(p).run(p.line, timeout=p.timeout)),
            "shell.close": _typed(OfShell, self._close_shell),
        }
        begun = {name: beginning(method) for name, method in others.items()}
        return {"initialize": _typed(Initialize, self._initialize), **begun}

    async def _initialize(self, options: Initialize) -> object:
        if self.has_begun:
            raise Failure(INVALID_REQUEST, "`initialize` comes once, before any other request.")
        is_listening = options.review or options.denials
        if is_listening or options.workspace or options.profile or options.settings:
            child = await self._nursery.start(self._hold_child, options)
            if isinstance(child, Exception):
                raise ValueError(str(child))
            self.session = child
        if options.review:
            await self.session.offer_download_only()
        if is_listening:
            self._nursery.start_soon(self._relay_events, self.session.events(review=options.review))
        self._options, self.has_begun, session = options, True, self.session
        return {
            "protocol": PROTOCOL,
            "workspace": session.workspace,
            "workdir": session.workdir,
            "profile": session.profile,
            "policy_version": session.policy_version,
            "description": session.describe(),
        }

    async def _hold_child(self, options: Initialize, task_status: trio.TaskStatus[Any]) -> None:
        """A session of the client's own, so that what it grants serves nobody else."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                opening = self.session.child(
                    options.workspace, options.profile, None, **options.settings
                )
                task_status.started(await stack.enter_async_context(opening))
            except (PolicyError, OSError, TypeError, ValueError) as error:
                task_status.started(error)
            else:
                await trio.sleep_forever()

    async def _relay_events(self, events: trio.MemoryReceiveChannel[Event]) -> None:
        with events:
            async for event in events:
                if event.denial and self._options.denials:
                    await self._connection.notify(event.kind, {"denial": event.denial})
                elif event.request and self._options.review:
                    told = {"request": event.request, "answer": event.answer}
                    await self._connection.notify(event.kind, told)

    async def _tell_output(self, identity: Identity, stream: Stream, data: bytes) -> None:
        await self._connection.notify("output", {"id": identity, "stream": stream, "data": data})

    async def _perform(self, identity: Identity, action: dict[str, Any]) -> Result:
        sink = functools.partial(self._tell_output, identity) if self._options.output else None
        return await self.session.perform(action, on_output=sink)

    async def _tools(self, params: Tools) -> object:
        return self.session.tools(jobs=params.jobs, strict=params.strict)

    async def _call_tool(self, params: CallTool) -> object:
        return await self._toolbox.call(params.name, params.arguments, params.limit)

    async def _cancel(self, params: Cancel) -> bool:
        return self._connection.cancel(params.id)

    async def _answer(self, reply: Reply) -> bool:
        if not self._options.review:
            raise Failure(INVALID_REQUEST, "Only a client that began with `review` can answer.")
        answer = Answer(
            reply.approved, reply.scope, reply.expires_in, reply.note, reply.download_only
        )
        return self.session.answer(reply.request, answer)

    async def _attach(self, identity: Identity, fields: dict[str, Any]) -> Result | None:
        params = validation.convert(fields, Attach)
        if params.action.get("stdin") is not None:
            raise Invalid("stdin", "cannot be in an attached action; send it with `input`")

        sink = functools.partial(self._tell_output, identity)
        async with self.session.attach(
            params.action, on_output=sink, stdin=params.stdin, merged=params.merged
        ) as job:
            self._attached[identity] = job, trio.StrictFIFOLock()
            try:
                if not job.result or job.result.backend:
                    await self._connection.notify("attached", {"id": identity})
                return await job.wait()
            finally:
                self._attached.pop(identity, None)

    async def _input(self, params: Input) -> bool:
        if params.id not in self._attached:
            return False
        job, turn = self._attached[params.id]
        async with turn:
            if params.data:
                return await job.write(params.data)
            job.close_stdin()
            return False

    async def _signal(self, params: Signal) -> bool:
        number = validation.signal_number(params.number)
        if attached := self._attached.get(params.id):
            attached[0].signal(number)
        return attached is not None

    async def _suspend(self, params: Cancel) -> bool:
        attached = self._attached.get(params.id)
        return attached is None or await attached[0].suspend()

    async def _resume(self, params: Cancel) -> None:
        if attached := self._attached.get(params.id):
            attached[0].resume()

    async def _start_job(self, params: jobs.Start) -> object:
        state = await self._jobs.start(params)
        if self._options.output:
            self._nursery.start_soon(self._relay_job, self._jobs.find(state.job))
        return state

    async def _relay_job(self, job: Job) -> None:
        cursor = 0
        while chunk := await job.wait_for("(?s).+", cursor=cursor):
            await self._connection.notify("job.output", {"job": job.id, **structs.asdict(chunk)})
            cursor = chunk.cursor
        await self._connection.notify("job.ended", {"job": job.id, "result": job.result})

    async def _signal_job(self, params: JobSignal) -> None:
        self._jobs.find(params.job).signal(params.number)

    async def _resize_job(self, params: JobSize) -> None:
        self._jobs.find(params.job).resize(params.rows, params.columns)

    async def _list_jobs(self, _: Params) -> object:
        return self._jobs.listing()

    async def _open_shell(self, params: jobs.Place) -> object:
        shell = await self.session.shell(**structs.asdict(params))
        if not shell.result:
            self._shells[shell.id] = shell
        return {"shell": None if shell.result else shell.id, "result": shell.result}

    def _shell(self, params: OfShell | ShellLine) -> Shell:
        if params.shell not in self._shells:
            raise Invalid("shell", "is none of this client's")
        return self._shells[params.shell]

    async def _close_shell(self, params: OfShell) -> None:
        await self._shells.pop(self._shell(params).id).aclose()

    async def aclose(self) -> None:
        await self._toolbox.aclose()
        for shell in self._shells.values():
            await shell.aclose()
