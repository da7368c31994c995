"""A session: one workspace and one policy, through which every action goes.

A Session makes the objects in the diagram of docs/architecture.md, and is the only way to them.
Front ends use its public members and nothing else.
"""

import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Unpack

import trio

from stockade.backends.interface import Protection, Unavailable, lacking
from stockade.broker import loading, opening, unwinding, validation
from stockade.broker.audit import log as audit_log
from stockade.broker.authorization.approvals import Approvals
from stockade.broker.authorization.authorizer import Authorizer
from stockade.broker.authorization.memory import memory_for
from stockade.broker.commands.process import Stdio
from stockade.broker.commands.runner import Runner
from stockade.broker.commands.running import Attendant
from stockade.broker.environments.environment import Environment, copying
from stockade.broker.events import Answer, Event, Events, Request, Reviewer, Sink
from stockade.broker.exception_groups import unwrapped
from stockade.broker.guard.guard import Guard
from stockade.broker.jobs.job import Job, checked_size, drop_oldest_ended
from stockade.broker.lifecycle import ExternalOperation, Lifecycle, Operation
from stockade.broker.network.gateway import Exposure, Gateway
from stockade.broker.opening import Opening
from stockade.broker.options import SessionOptions
from stockade.broker.result import SESSION_CLOSED, Checkpoint, HistoryError, Result, Timeline
from stockade.broker.storage.home.private import Homes
from stockade.broker.storage.session_folders import SessionFolders
from stockade.policy import notices, paths
from stockade.policy.actions import Action, Data, Diff, External, FileAction, Path, Run, Undo
from stockade.policy.decision import Decision
from stockade.policy.errors import PolicyError
from stockade.policy.grants import Grant
from stockade.policy.loading import environments
from stockade.policy.loading.source import ChildSource, Loaded, RootSource, Source
from stockade.policy.model import Policy
from stockade.policy.needs import Capability, ExternalNeed
from stockade.policy.profiles import Profile
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import SettingKeywords

if TYPE_CHECKING:
    from stockade.broker.files.executor import Files
    from stockade.broker.history.operations import History
    from stockade.broker.history.recorder import Recorder
    from stockade.broker.jobs.shell import Shell
    from stockade.broker.network.dialler import Resolver
    from stockade.broker.tools.catalogue import Tool
    from stockade.broker.tools.replies import ToolReply
    from stockade.broker.tools.toolbox import Toolbox

P = ParamSpec("P")


def _opens_a_session(
    method: Callable[Concatenate["Session", P], AsyncIterator["Session"]],
) -> Callable[Concatenate["Session", P], Opening["Session"]]:
    """Turn a method that yields a session once into one that returns an Opening."""
    context = contextlib.asynccontextmanager(method)

    @functools.wraps(method)
    def call(self: "Session", /, *arguments: P.args, **keywords: P.kwargs) -> Opening["Session"]:
        return Opening(context(self, *arguments, **keywords), self._spawn)

    return call


class Session:
    """One workspace under one policy, made by `open_session` or `Session.child`.

    Its methods may be called from many tasks at once.
    """

    def __init__(
        self,
        source: Source,
        loaded: Loaded,
        folders: SessionFolders,
        backend: str,
        reviewer: Reviewer | None,
        resolver: "Resolver | None",
        parent: "Session | None",
        nursery: trio.Nursery,
        stack: contextlib.ExitStack,
    ) -> None:
        """Build the parts. The caller unwinds `stack` once the tasks in `nursery` have ended."""
        host, self._folders = source.host, folders
        stack.callback((homes := Homes(self._folders, backend)).close)
        if parent and loaded.policy.is_temporary:
            self._folders.make_var_tmp()
        self._source, self._backend, self._resolver = source, backend, resolver
        self._parent, self._nursery, self._stack = parent, nursery, stack
        self._events: Events = Events(parent._events if parent else None)
        self._guard: Guard = Guard(
            loaded.policy, host, self._folders.janitor, self._events, nursery
        )
        stack.callback(self._guard.close)
        log = stack.enter_context(audit_log.shared(host.state))
        self._approvals: Approvals = Approvals(
            reviewer, self._events, parent._approvals if parent else None
        )
        memory = memory_for(loaded.policy, host)
        self._authorizer: Authorizer = Authorizer(
            self._guard, self._approvals, log, memory, parent._authorizer if parent else None
        )
        self._lifecycle = Lifecycle(
            self._guard, self._authorizer, self._events, lambda: self._history
        )
        self._lifecycle.notices = {"policy": loaded.notices, "hidden": notices.hidden_files}
        self._gateway = Gateway(self._authorizer, host.environ, resolver, nursery)
        self._runner = Runner(
            self._authorizer,
            self._folders,
            homes,
            self._guard,
            self._events,
            self._gateway,
            backend,
            nursery,
            lambda: self._history,
        )
        self._environment: Environment = Environment(
            self._folders,
            self._runner.pool,
            lambda: self._policy,
            self._guard.forget_disk,
            parent._environment if parent else None,
        )
        stack.callback(self._environment.close)
        self._environment.seed = source.seed if isinstance(source, RootSource) else None
        self._lifecycle.files = self._environment
        if loaded.policy.agent:
            nursery.start_soon(homes.follow_logins)
        self._changing_policy = trio.Lock()
        self._children: list[Session] = []
        self._jobs: dict[str, Job] = {}

    @property
    def _policy(self) -> Policy:
        return self._guard.snapshot.policy

    @property
    def workspace(self) -> str:
        """The workspace's canonical path, by which this program can reach it."""
        return self._policy.workspace

    @property
    def workdir(self) -> str:
        """The path at which commands find the workspace. It differs only in a temporary session."""
        relocation = self._folders.relocation
        return relocation.for_commands(self.workspace) if relocation else self.workspace

    def _on_host(self, path: str) -> str:
        """Return the host's path for one that may lie in `workdir`."""
        relocation = self._folders.relocation
        return relocation.in_workspace(path) if relocation and path.startswith("/") else path

    @property
    def profile(self) -> Profile:
        """The built-in profile that the policy is based on."""
        return self._policy.profile

    @property
    def policy_version(self) -> str:
        """A digest of the policy, which results and the audit log carry too."""
        return self._policy.version

    @property
    def has_root(self) -> bool:
        """Whether the policy has `root`, which makes commands root in their sandbox."""
        return self._policy.root

    @property
    def is_closed(self) -> bool:
        """Whether the session has ended, or has begun to."""
        return self._lifecycle.is_closed

    async def run(
        self,
        command: str | Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | None = None,
        read: Sequence[Path] = (),
        write: Sequence[Path] = (),
        hosts: Sequence[str] = (),
        on_output: Sink | None = None,
        merged: bool = False,
    ) -> Result:
        """Run a command and wait for it to end. This is short for `perform(Run(...))`."""
        action = Run(command, cwd, env, stdin, timeout, read, write, hosts)
        return await self._perform(action, Stdio(on_output, merged=merged))

    async def perform(
        self,
        action: Action | Mapping[str, Any],
        *,
        on_output: Sink | None = None,
        merged: bool = False,
    ) -> Result:
        """Decide on an action, or on its JSON form, and carry it out if it is allowed.

        A denial or a bad argument is a Result. If this call is cancelled, all that it started is
        dead when it returns. `on_output(stream, data)` gets a command's output as it comes.
        With `merged`, a command's stderr goes to its stdout, in the order of writing.
        """
        return await self._perform(action, Stdio(on_output, merged=merged))

    async def _perform(
        self, action: Action | Mapping[str, Any], stdio: Stdio, attend: Attendant | None = None
    ) -> Result:
        return await self._lifecycle.perform(lambda: self._prepare(action, stdio, attend))

    async def _prepare(
        self, action: Action | Mapping[str, Any], stdio: Stdio, attend: Attendant | None
    ) -> Operation:
        """Validate an action, and return the Operation that carries out one of its kind."""
        match action := validation.as_action(action):
            case Run():
                return await self._runner.prepare(validation.checked_run(action), stdio, attend)
            case FileAction():
                return await self._files.prepare(action)
            case Diff() | Undo():
                return self._history_operation(action, None)
            case External():
                action = validation.checked_external(action)
                record = self._authorizer.record(
                    "external", action, (action.effect, action.resource)
                )
                return ExternalOperation(record, ExternalNeed(action.effect, action.resource))
        raise validation.Invalid("action", "is of no known kind")

    @functools.cached_property
    def _files(self) -> "Files":
        from stockade.broker.files.executor import Files

        return Files(self._authorizer, self._folders, self._guard, self._runner)

    @property
    def has_history(self) -> bool:
        """Whether the session records what its actions change."""
        return self._policy.history

    @functools.cached_property
    def _recorder(self) -> "Recorder":
        """The topmost session's, which its children share."""
        if self._parent:
            return self._parent._recorder
        from stockade.broker.history import store
        from stockade.broker.history.recorder import Recorder

        host, workspace = self._source.host, self._policy.anchor
        is_temporary = paths.nearest(workspace, host.runtimes)
        folder = store.folder_for(self._folders.folder if is_temporary else host.state, workspace)
        recorder = Recorder(folder, self._guard, self._events, self._nursery)
        self._stack.callback(recorder.close)
        return recorder

    @functools.cached_property
    def _history(self) -> "History":
        from stockade.broker.history.operations import History

        return History(self._recorder, self._authorizer, self._guard, self._folders.folder)

    def _open_history(self) -> "History":
        if self._lifecycle.is_closed:
            raise HistoryError("the session is closed")
        if not self.has_history:
            raise HistoryError("the history is off; turn it on with `history`")
        return self._history

    def _history_operation(self, action: Diff | Undo, terms: tuple[bool, bool] | None) -> Operation:
        from stockade.broker.history.operations import DiffOperation, Terms, UndoOperation

        if not self.has_history:
            raise validation.Invalid("action", "needs the history, which is off")
        if isinstance(action, Diff):
            return DiffOperation(self._history, action)
        return UndoOperation(self._history, action, Terms(*terms) if terms else None)

    async def checkpoint(self) -> Checkpoint:
        """Record the workspace as it is now. Raises HistoryError if the history is off or fails."""
        return await self._open_history().checkpoint()

    async def history(self, most: int = 30) -> Timeline:
        """Return the latest changes of the workspace, from any session. Raises HistoryError."""
        return await self._open_history().timeline(most)

    async def diff(
        self,
        what: Checkpoint | str | None = None,
        paths: Sequence[Path] = (),
        *,
        binary: bool = True,
    ) -> str:
        """Return a diff of all since a checkpoint, of one change, or else of the latest change.

        `git apply` accepts it once it is encoded with `surrogateescape`. Without `binary`, it only
        names binary files. Raises HistoryError if there is no such change.
        """
        patch = await self._open_history().diff(_id_of(what), paths, None, with_binary=binary)
        return patch.decode(errors="surrogateescape")

    async def undo(
        self, change: str | None = None, paths: Sequence[Path] = (), *, force: bool = False
    ) -> Result:
        """Take back a result's `change_id`, or else the latest action that has not been undone.

        A path that has been changed since is left alone and named in `conflicts`, unless `force` is
        given. The result has a `change_id` of its own, by which the undo can be undone.
        """
        return await self._undo(Undo(_id_of(change), paths), (force, False))

    async def restore(
        self, point: Checkpoint | str, paths: Sequence[Path] = (), *, force: bool = False
    ) -> Result:
        """Take back every action since a checkpoint, or from a `change_id` on, as `undo` does.

        What the person has done meanwhile stays, unless `force` is given.
        """
        return await self._undo(Undo(_id_of(point), paths), (force, True))

    async def _undo(self, action: Undo, terms: tuple[bool, bool]) -> Result:
        async def validate() -> Operation:
            return self._history_operation(action, terms)

        return await self._lifecycle.perform(validate)

    async def start(
        self,
        command: str | Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        read: Sequence[Path] = (),
        write: Sequence[Path] = (),
        hosts: Sequence[str] = (),
        pty: bool = False,
        size: tuple[int, int] = (24, 80),
    ) -> Job:
        """Decide on a command as `run` does, and leave it running in the background.

        With `pty` it has a terminal of its own, of `size` rows and columns.
        """
        action = Run(command, cwd, env, None, timeout, read, write, hosts)
        stdio = Stdio(has_stdin=True, terminal=checked_size(*size) if pty else None)
        job = Job(command, self._policy.limits.output)
        await job._start(self._spawn, functools.partial(self._perform, action), stdio)
        drop_oldest_ended(self._jobs)
        self._jobs[job.id] = job
        return job

    @contextlib.asynccontextmanager
    async def attach(
        self,
        action: Action | Mapping[str, Any],
        *,
        on_output: Sink | None = None,
        stdin: bool = True,
        merged: bool = False,
        terminal: tuple[int, int] | None = None,
        on_stop: Callable[[int], object] | None = None,
    ) -> AsyncIterator[Job]:
        """Start a command whose streams the caller relays, as `stockade run` does.

        The block gets a Job, for its input, signals and result, and leaving the block kills it.
        `on_output` gets its output in place of `Job.read`, and holds it up while it waits. Without
        `stdin` it reads nothing. With `merged` its stderr goes to its stdout. `terminal` gives it a
        terminal of that many rows and columns. It has no timeout unless it or the policy sets one.
        With `on_stop`, Ctrl-Z on that terminal can stop it, and `on_stop` then gets the signal.
        """
        size = terminal and checked_size(*terminal)
        stdio = Stdio(on_output, has_stdin=stdin, merged=merged, terminal=size, on_stop=on_stop)
        job = Job(action.command if isinstance(action, Run) else "", self._policy.limits.output)
        with unwrapped():
            async with trio.open_nursery() as nursery:
                await job._start(
                    nursery.start_soon, functools.partial(self._perform, action), stdio
                )
                yield job
                nursery.cancel_scope.cancel()

    @property
    def jobs(self) -> list[Job]:
        """The jobs that run and the latest that have ended, oldest first."""
        return list(self._jobs.values())

    async def shell(
        self,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        read: Sequence[Path] = (),
        write: Sequence[Path] = (),
        hosts: Sequence[str] = (),
    ) -> "Shell":
        """Open a persistent shell. If that is refused, each of its lines gets the refusal."""
        from stockade.broker.jobs.bash_driver import ARGV
        from stockade.broker.jobs.shell import Shell

        action = Run(ARGV, cwd, env, None, None, read, write, hosts)
        shell = Shell(action, self._lifecycle, self._authorizer, self._runner, self._spawn)
        await shell._open()
        return shell

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start the task of a job or shell. After the close it runs only to get its refusal."""
        if self._lifecycle.is_closed:
            trio.lowlevel.spawn_system_task(work)
        else:
            self._nursery.start_soon(work)

    def tools(self, *, jobs: bool = False, strict: bool = False) -> "list[Tool]":
        """Return the actions as tools for a model, with whether the policy lets it use each.

        `jobs` adds a persistent shell and the job tools. With `strict`, the schemas are in the form
        that OpenAI's strict mode takes.
        """
        from stockade.broker.tools import catalogue

        return catalogue.tools(self._policy, self._lifecycle.can_ask, jobs, strict)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], *, limit: int = 10_000
    ) -> "ToolReply":
        """Carry out a model's call to any of the `tools`, and reply in at most `limit` bytes.

        A denial, a wrong name and a bad argument are replies. Raises ValueError if `limit` is under
        2,000. The shell and the jobs last until the session closes.
        """
        return await self._toolbox.call(name, arguments, limit)

    @functools.cached_property
    def _toolbox(self) -> "Toolbox":
        from stockade.broker.tools.jobs import Jobs
        from stockade.broker.tools.toolbox import Toolbox

        return Toolbox(self.perform, self.shell, Jobs(self.start))

    def describe(self) -> str:
        """Return a paragraph for a system prompt, which says what the policy allows."""
        from stockade.broker.tools import description

        text = description.describe(self._policy, self._lifecycle.can_ask)
        return relocation.shown(text) if (relocation := self._folders.relocation) else text

    async def expose(self, port: int, host_port: int = 0) -> Exposure:
        """Make a server in the sandbox reachable on the host's 127.0.0.1, at a free port.

        Raises OSError if `host_port` is taken, and Unavailable if no backend can serve.
        """
        if not (0 < port < 65536 and 0 <= host_port < 65536):
            raise ValueError("A port is a number from 1 to 65535.")
        if self._lifecycle.is_closed:
            raise trio.ClosedResourceError(SESSION_CLOSED.message)
        if self._policy.has_open_network:  # the server is on the host's loopback already
            return Exposure(None, port)
        backend, _ = await self._runner.choose_backend()
        return Exposure(await self._gateway.expose(backend, port, host_port), port)

    async def listen(self, path: Path) -> socket.socket:
        """Return a listening Unix socket at `path`, which no sandboxed command can reach.

        The caller closes the socket, and the session removes the path. Raises OSError if the path
        is taken.
        """
        listener, link = self._folders.listen(os.fspath(path))
        with contextlib.ExitStack() as undo:
            undo.callback(listener.close)
            if self._policy.has_defaults and paths.nearest(link, self._policy.write):
                denied = self._source.settings.get("deny") or ()
                await self.set_policy(deny=[*denied, link])  # or a command could replace it
            undo.pop_all()
        return listener

    async def backend(self) -> str:
        """Return the name of the backend that runs the commands. Raise Unavailable if none can."""
        backend, _ = await self._runner.choose_backend()
        return backend.name

    async def missing_protections(self) -> Mapping[Protection, str]:
        """Return the optional protections that the session's backend lacks, each with a remedy.

        Raises Unavailable if no backend can serve.
        """
        backend, confinement = await self._runner.choose_backend()
        return lacking(backend, confinement)

    async def check(
        self,
        capability: Literal["read", "write", "run", "connect", "http", "git"] | Capability,
        resource: str | Sequence[str],
    ) -> Decision:
        """Say what the policy would do about a path, a command, a host or a request.

        An `http` resource is `METHOD URL`. A `git` one is `fetch REMOTE`, `push REF to REMOTE` or
        `delete REF from REMOTE`.

        Nothing is asked, done or logged, and grants are left out. Raises ValueError if the
        resource does not suit the capability.
        """
        snapshot = await self._guard.current()
        home = self._source.host.home
        if capability in ("read", "write") and isinstance(resource, str):
            resource = self._on_host(resource)
        return snapshot.decide(validation.as_need(capability, resource, self.workspace, home))

    async def offer_download_only(self) -> bool:
        """Let a reviewer approve a host for downloads alone while a command waits for it.

        The session makes its certificate authority, which the commands that start from now on
        trust. Returns False if the `https` extra is missing.
        """
        return await self._gateway.prepare_authority()

    def events(self, *, review: bool = True) -> trio.MemoryReceiveChannel[Event]:
        """Return a channel of what happens from now on, here and in child sessions.

        With `review`, the listener is a reviewer, and is expected to call `answer`. The channel
        ends when the session is closed.
        """
        return self._events.listen(review=review)

    @property
    def requests(self) -> list[Request]:
        """The requests that wait for an answer, here and in child sessions, oldest first."""
        return self._approvals.open_requests

    def answer(self, request_id: str, answer: bool | Answer) -> bool:
        """Answer a request. False means that it was no longer open, and nothing has changed."""
        return self._approvals.answer(request_id, answer)

    @property
    def grants(self) -> list[Grant]:
        """The approvals that are in force."""
        return self._authorizer.grants()

    def revoke(self, grant_id: str) -> bool:
        """Take back a grant, and end the commands and connections that rest on it."""
        if grant := self._authorizer.revoke(grant_id):
            self._gateway.recheck()
            self._runner.stop_dependants(grant)
        return grant is not None

    async def set_policy(
        self,
        /,
        profile: str | None = None,
        policy: Path | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        """Change the arguments that the session was opened with, and read its files again.

        Grants lapse, waiting actions are decided again, and running commands that exceed the new
        policy are dead when this returns. After a PolicyError the last policy stays.
        """
        await self._adopt(self._source.changed(profile, policy, settings))

    async def _resolve_rules_again(self) -> None:
        """Follow the links in a workspace that was still empty when the rules were resolved."""
        policy = self._policy
        if not (policy.hides_dotenvs or self._parent) and (
            policy.read_only or policy.hide or policy.deny
        ):
            await self._adopt(self._source)

    async def _adopt(self, source: Source) -> None:
        """Load a policy from `source`, and bring this session and its children under it."""
        async with self._changing_policy:
            async with self._environment.in_place:
                loaded = await loading.load(source, self._parent._policy if self._parent else None)
                self._environment.check_change(self._policy, policy := loaded.policy)
                self._authorizer.ever_writable |= policy.changeable
                with trio.CancelScope(shield=True):
                    await self._guard.set_policy(policy)  # which stops the commands that exceed it
            with trio.CancelScope(shield=True):
                self._source, self._lifecycle.notices["policy"] = source, loaded.notices
                self._authorizer.forget_answers()
                self._gateway.recheck()
                self._runner.concurrency.resize(policy.limits.concurrent)
                for child in list(self._children):
                    try:
                        await child._adopt(child._source)
                    except PolicyError:  # it cannot follow, so it cannot go on
                        child._refuse_all()
                await self._runner.wait_for_the_stopped()

    @_opens_a_session
    async def child(
        self,
        workspace: Path | None = None,
        profile: str | None = None,
        reviewer: Reviewer | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> AsyncIterator["Session"]:
        """Open a session that can do no more than this one, now and after `set_policy`.

        `workspace` is a folder in this one's. The child has private folders, a loopback and grants
        of its own, and this session's reviewer unless it is given one.
        """
        folder = self._on_host(os.path.join(self.workspace, workspace or ""))
        source = ChildSource(self._source.host, folder, profile, settings)
        reviewer = reviewer or self._approvals.reviewer
        async with open_from(source, self._backend, reviewer, self._resolver, self) as session:
            self._children.append(session)
            try:
                if self._lifecycle.is_closed:
                    session._refuse_all()
                yield session
            finally:
                self._children.remove(session)

    def fork(self) -> Opening["Session"]:
        """Open a session that starts with a copy of this temporary session's files and policy.

        The two are independent from then on, and either may close first. Processes and grants are
        not copied. Opening it raises PolicyError unless this is a temporary session, and
        Unavailable if the files cannot be copied.
        """
        return Opening(self._forked())

    @contextlib.asynccontextmanager
    async def _forked(self) -> AsyncIterator["Session"]:
        if not (isinstance(source := self._source, RootSource) and source.is_temporary):
            raise PolicyError("Only a session that was opened with temporary=True can be forked.")
        source, reviewer = source.forked(), self._approvals.reviewer
        async with open_from(source, self._backend, reviewer, self._resolver, origin=self) as fork:
            yield fork

    async def _copy_into(self, fork: "Session") -> None:
        from stockade.broker.environments import forking

        def is_idle() -> bool:
            """The history and child sessions hold on to the files as they are mounted now."""
            is_held = self.has_history or self._children or self._runner.has_processes
            return self._lifecycle.is_idle and not is_held

        hidden = (await self._guard.current()).survey.dotenvs if self._policy.hides_dotenvs else {}
        await self._environment.copy_into(fork._environment, is_idle)
        with copying():
            if (ours := self._runner.homes.private(self._policy)) and not ours.writes_image:
                fork._folders.former_homes = (
                    *self._folders.former_homes,
                    os.path.dirname(ours.home),
                )
            theirs = fork._runner.homes.private(fork._policy)
            await trio.to_thread.run_sync(forking.copy_home, ours, theirs)
            removed = forking.remove_hidden(hidden, self.workspace, fork.workspace)
        fork._environment.notices += removed

    async def aclose(self) -> None:
        """End a session that `open()` returned, as leaving a block would. Any task may call it.

        All is gone when it returns, even if it was cancelled, and a second call does no harm.
        Raises RuntimeError if the session belongs to a block.
        """
        await opening.close(self)

    def _refuse_all(self) -> None:
        """Stop all that runs or waits, here and in child sessions, and let nothing more start."""
        self._lifecycle.is_closed = True
        self._approvals.close()
        self._runner.stop_all()
        for child in self._children:
            child._refuse_all()

    async def _close(self) -> None:
        """End the session, once the actions that other tasks are waiting on have their results."""
        with trio.CancelScope(shield=True):
            self._refuse_all()
            await self._lifecycle.wait_until_idle()
            await self._environment.stop_forking()
            self._nursery.cancel_scope.cancel()
            await self._runner.aclose()
            self._events.close()


def _id_of(what: Checkpoint | str | None) -> str | None:
    return what.id if isinstance(what, Checkpoint) else None if what is None else str(what)


@contextlib.asynccontextmanager
async def open_from(
    source: Source,
    backend: str,
    reviewer: Reviewer | None = None,
    resolver: "Resolver | None" = None,
    parent: Session | None = None,
    origin: Session | None = None,
) -> AsyncIterator[Session]:
    """Open a session whose policy, and view of the host's environment, come from `source`.

    It is the child of `parent`, or the fork of `origin`, if either is given.
    """
    with unwrapped():
        async with unwinding.holdings() as stack, trio.open_nursery() as nursery:
            with opening.explaining_failure():
                stack.callback((folders := SessionFolders(source.host)).remove)
                inherited = parent._policy if parent else None
                source, loaded = await loading.load_first(source, inherited, folders.make_workspace)
                session = Session(
                    source, loaded, folders, backend, reviewer, resolver, parent, nursery, stack
                )
            try:
                if origin:
                    await origin._copy_into(session)
                else:
                    with contextlib.suppress(Unavailable):  # each action tries again, and says why
                        await session._environment.make()
                await session._resolve_rules_again()
                with unwinding.exiting_if_forked():
                    yield session
            finally:
                await session._close()


def open_session(
    workspace: Path | SessionOptions | None = None,
    profile: str | None = None,
    policy: Path | None = None,
    backend: str = "auto",
    reviewer: Reviewer | None = None,
    *,
    temporary: bool = False,
    seed: Path | None = None,
    resolver: "Resolver | None" = None,
    **settings: Unpack[SettingKeywords],
) -> Opening[Session]:
    """Open a session, with `async with` or `open()`. Closing it ends all that it started.

    `workspace` may be a SessionOptions, and the other arguments then take the place of its own.

    `profile` is a built-in one or one from the policy files, and is their default or
    workspace-write unless given. `policy` is a policy file. `settings` are a profile's keys, and
    go on top. With `temporary`, the session makes a workspace and removes it at the end. It
    is empty, or a copy of the folder `seed`.
    `await resolver(name, port)` gives a name's addresses in place of the system's resolver.

    Raises PolicyError if the workspace, a file or a setting is wrong.
    """
    if isinstance(workspace, SessionOptions):
        named: dict[str, Any] = {"profile": profile, "policy": policy, "temporary": temporary}
        named |= {"backend": backend != "auto" and backend, "seed": seed}
        keywords = workspace.keywords() | {k: v for k, v in named.items() if v}
        keywords.update(settings)
        return open_session(reviewer=reviewer, resolver=resolver, **keywords)
    if temporary == (workspace is not None):
        raise PolicyError("Give either a workspace or temporary=True.")
    folder = "" if workspace is None else os.fspath(workspace)
    source = RootSource(HostEnvironment.current(), folder, profile, settings, policy, temporary)
    if seed is not None:
        if not temporary:
            raise PolicyError("A `seed` fills a temporary workspace; give temporary=True.")
        source.seed = environments.seed(os.fspath(seed), source.host)
    return Opening(open_from(source, backend, reviewer, resolver))
