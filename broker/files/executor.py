"""Plans a file action, and carries it out once it is allowed."""

import contextlib
import os
from collections.abc import Callable

import trio
from msgspec import Struct

from stockade.backends.interface import Unavailable
from stockade.broker.authorization.authorizer import Authorizer
from stockade.broker.commands.concurrency import ConcurrencyLimit
from stockade.broker.commands.launch import Launch
from stockade.broker.commands.process import Stdio
from stockade.broker.commands.runner import Runner
from stockade.broker.events import Sink
from stockade.broker.files import (
    failure,
    lookalikes,
    reading,
    ripgrep,
    searching,
    trees,
    unlisted,
    writing,
)
from stockade.broker.files.arguments import checked, is_bulky
from stockade.broker.files.arrival import Arrival, holds_protected_names
from stockade.broker.files.atomic_write import Drafts
from stockade.broker.files.failure import Failure
from stockade.broker.files.view import Location, View
from stockade.broker.guard.guard import Guard
from stockade.broker.guard.writer import Writer
from stockade.broker.lifecycle import Begin, Operation
from stockade.broker.result import Result, Status
from stockade.broker.storage.session_folders import SessionFolders
from stockade.policy import paths
from stockade.policy.access import Widening
from stockade.policy.actions import Copy, Delete, Edit, FileAction, List, Move, Read, Search, Write
from stockade.policy.needs import Capability, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.snapshot import Snapshot

_MAX_WRITERS = 4
_SEARCH_SECONDS = 120
_TOO_SLOW = f"The search took more than {_SEARCH_SECONDS} seconds; narrow it down."


class _Plan(Struct):
    """What a file action touches and needs, as worked out from one View."""

    subject: Location
    needs: list[Need]
    act: Callable[[View, Widening], Result]
    """Does the work, in a thread, given what was granted."""
    target: Location | None = None
    """The path that the action writes, or None if it only reads."""
    view: View | None = None


class Files:
    """Plans a session's file actions. They run in the broker, under the same decisions."""

    def __init__(
        self, authorizer: Authorizer, folders: SessionFolders, guard: Guard, runner: Runner
    ) -> None:
        self.authorizer, self._folders, self.guard, self.runner = authorizer, folders, guard, runner
        self._drafts = Drafts(folders.folder)
        self._cached: View | None = None
        self.writing = ConcurrencyLimit(_MAX_WRITERS)

    def view(self) -> View:
        """Return the View of the latest Snapshot."""
        snapshot = self.guard.snapshot
        private, view = self.runner.homes.private(snapshot.policy), self._cached
        if not (view and view.snapshot is snapshot and view.private is private):
            view = self._cached = View(snapshot, private, self._folders.host.home)
        return view

    async def prepare(self, action: FileAction) -> Operation:
        """Validate a file action, and return its Operation."""
        await self.guard.current()
        action = (
            await trio.to_thread.run_sync(checked, action) if is_bulky(action) else checked(action)
        )
        return _FileOperation(self, action, await self.plan(action))

    async def plan(self, action: FileAction) -> _Plan:
        """Resolve a validated action's paths in the latest View, and work out its needs."""
        view = self.view()
        if isinstance(action, Move | Copy | Delete):  # they look through folders
            plan = await trio.to_thread.run_sync(self._plan_tree, action, view)
        elif isinstance(action, Search):  # a pattern can be slow to compile
            plan = await trio.to_thread.run_sync(self._plan, action, view)
        else:
            plan = self._plan(action, view)
        plan.view, plan.needs = view, list(dict.fromkeys(plan.needs))
        return plan

    def _plan(self, action: FileAction, view: View) -> _Plan:
        """Plan an action on a single path."""
        assert isinstance(action, Read | List | Search | Write | Edit)
        place = view.locate(str(action.path))
        read, write = place.needs(Capability.READ), place.needs(Capability.WRITE)
        path, drafts = place.real, self._drafts
        if isinstance(action, Write | Edit) and holds_protected_names(view, place):
            drafts = drafts.unnamed_only()
        match action:
            case Read():
                return _Plan(place, read, lambda *_: reading.read(path, action))
            case List():
                return _Plan(place, read, lambda v, g: reading.list_folder(v, place, action, g))
            case Search():
                pattern = searching.compile_pattern(action)
                return _Plan(
                    place, read, lambda v, g: searching.search(v, place, action, pattern, g)
                )
            case Write(data=data, expected_digest=digest):
                return _Plan(
                    place, write, lambda *_: writing.write(path, data or b"", digest, drafts), place
                )
            case Edit(edits=edits, expected_digest=digest):
                shown = view.shown(place)
                return _Plan(
                    place, write, lambda *_: writing.edit(path, shown, edits, digest, drafts), place
                )

    def _plan_tree(self, action: Move | Copy | Delete, view: View) -> _Plan:
        """Plan an action that also touches everything beneath its paths."""
        if isinstance(action, Delete):
            place = view.locate(str(action.path), follow=False)
            wanted = trees.to_delete(view, place)
            is_full = action.recursive and trees.has_contents(place)
            if is_full and not place.is_private:
                wanted.append(PathNeed(Capability.DELETE_FOLDER, place.judged))

            def delete(view: View, granted: Widening) -> Result:
                if is_full:
                    unlisted.require_none_beneath(view, place, granted)
                return trees.delete(place.real, with_contents=is_full)

            return _Plan(place, wanted, delete, place)
        move = isinstance(action, Move)
        source, destination = (
            view.locate(str(path), follow=not move) for path in (action.source, action.destination)
        )
        wanted = (trees.to_remove if move else trees.to_read_all)(view, source)
        arrival = Arrival(view, source, destination)
        wanted += trees.to_remove(view, destination) + arrival.needs_at_hand()
        # The names in a source that takes approval are not looked at, or told, before it is given.
        if view.may_read(source, Widening()):
            wanted += arrival.needs_beneath()

        def act(view: View, granted: Widening) -> Result:
            if move:
                unlisted.require_none_beneath(view, source, granted)
            return trees.transfer(arrival, granted, self._drafts, action)

        return _Plan(source, wanted, act, destination)


class _FileOperation(Operation):
    """A file action on its way through the lifecycle."""

    def __init__(self, files: Files, action: FileAction, plan: _Plan) -> None:
        self._files, self._action, self._plan, self.needs = files, action, plan, plan.needs
        # Contents are left out: nobody can change them, and a digest of them would be slow.
        arguments = type(action).__name__, plan.subject.real
        self.record = files.authorizer.record("file", action, arguments)
        self.is_recorded = plan.target is not None

    def for_history(self) -> tuple[str, str]:
        view, plan = self._files.view(), self._plan
        names = dict.fromkeys(view.shown(place) for place in (plan.subject, plan.target) if place)
        return "file", " ".join((type(self._action).__name__.lower(), *names))

    def turn(self) -> contextlib.AbstractAsyncContextManager[bool]:
        return (
            self._files.writing.turn(is_job_or_shell=False) if self._plan.target else super().turn()
        )

    async def run(self, begin: Begin) -> Result:
        if isinstance(self._action, Search):
            with trio.move_on_after(_SEARCH_SECONDS):
                return await self._ripgrep(self._action, begin) or await self._in_thread(begin)
            return Result(Status.TIMEOUT, "timeout", _TOO_SLOW)
        if self._plan.target is None:
            return await self._in_thread(begin)
        # The guard has to know whose a new dotenv file is, and other sessions what was approved.
        guard = self._files.guard
        writer = _FileWriter(self._plan, guard.snapshot)
        async with guard.guarding(writer, guard.snapshot):
            return await self._in_thread(begin)

    async def _in_thread(self, begin: Begin) -> Result:
        """Do the planned work, unless a change on disk makes it need more than was allowed."""
        files, plan = self._files, self._plan
        # What lies beneath a folder, or has another name, was worked out from an older survey.
        if plan.view is not files.view():
            plan = await files.plan(self._action)
            if not set(plan.needs) <= set(self.needs):
                changed = Failure("changed", "is not what it was when it was decided on; try again")
                return failure.as_result(changed, plan.subject.seen)
        view, granted = files.view(), files.authorizer.consent(self.record.ticket).paths
        begin()
        try:
            return await trio.to_thread.run_sync(plan.act, view, granted)
        except (Failure, OSError, RecursionError) as error:
            result = failure.as_result(error, view.shown(plan.subject))
        if result.reason == "not_found":
            hint = await trio.to_thread.run_sync(lookalikes.hint, view, plan.subject, granted)
            result.message += hint
        return result

    async def _ripgrep(self, action: Search, begin: Begin) -> Result | None:
        """Search a folder with ripgrep, in a sandbox. Return None where that cannot be done."""
        view, top, runner = self._files.view(), self._plan.subject, self._files.runner
        program = ripgrep.find(view.policy)
        is_in_scope = all(view.snapshot.decide(need).effect is Effect.ALLOW for need in self.needs)
        if not (program and is_in_scope and os.path.isdir(top.real)):
            return None

        async def start(argv: list[str], cwd: str, sink: Sink) -> Result:
            async with runner.concurrency.turn(is_job_or_shell=False):
                await self._files.guard.current()
                launch = Launch(self.record, self.needs, argv, cwd)
                return await runner.run(launch, Stdio(sink), None, begin)

        try:
            return await ripgrep.search(program, view, top, action, start)
        except Unavailable:
            return None


class _FileWriter(Writer):
    """A file action as the guard sees it. It creates no protected name that was not approved."""

    def __init__(self, plan: _Plan, snapshot: Snapshot) -> None:
        writes = (need for need in plan.needs if need.capability is Capability.WRITE)
        approved = (need for need in writes if snapshot.decide(need).effect is not Effect.ALLOW)
        super().__init__(frozenset(need.resource for need in approved))
        self._target = (plan.target or plan.subject).judged
        self._is_secret = any(paths.within(p, plan.subject.judged) for p in snapshot.survey.dotenvs)

    def may_have_written(self, dotenv: str) -> bool:
        """Return whether this action made the dotenv file, which is then no secret.

        One that was moved or copied from a hidden file stays secret.
        """
        return not self._is_secret and paths.within(dotenv, self._target)
