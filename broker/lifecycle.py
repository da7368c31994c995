"""The steps that every action goes through, whether a command, a shell's line or a file action.

    validate -> decide -> (ask -> grant -> decide again) -> before -> run and explain -> after

Three rules hold throughout.

1. An action has no effect until it has called `begin`, and there is no Trio checkpoint between
   that call and the effect. `begin` checks every need once more, so nothing acts on a decision
   that a new policy or a revoked grant has outdated.
2. An action whose decision is outdated is decided again. One that has had an effect is never run
   again.
3. Each action that was decided on gets one outcome in the audit log and one FINISHED event, even
   if it is cancelled.

To add an action that is no file action, subclass `Operation` and return it from `Session._prepare`.
"""

import abc
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Protocol

import trio

from stockade.backends import forks, shortages
from stockade.backends.interface import Unavailable
from stockade.broker.authorization.authorizer import (
    ActionRecord,
    Authorizer,
    Refused,
    StaleDecision,
)
from stockade.broker.events import Event, EventKind, Events
from stockade.broker.guard.guard import Guard
from stockade.broker.result import (
    CANCELLED,
    SESSION_CLOSED,
    Result,
    Status,
    note_nobody_to_ask,
    unavailable,
)
from stockade.broker.validation import Invalid
from stockade.policy.errors import PolicyError
from stockade.policy.grants import Grant
from stockade.policy.needs import Need
from stockade.policy.profiles import Approval
from stockade.policy.snapshot import Snapshot

Begin = Callable[[], list[Grant]]
"""Makes the last check before an action takes effect, and returns the grants that it rests on."""

_MAX_DECISIONS = 8  # for an action under which the policy keeps changing


class Operation(abc.ABC):
    """An action that has been validated. It knows what it needs, and how it is carried out."""

    record: ActionRecord
    needs: Sequence[Need]
    is_recorded = False
    """Whether it can change the workspace, so that the history takes a checkpoint around it."""
    is_background = False
    """Whether it is a job or a shell, which goes on while other actions come and go."""

    def for_history(self) -> tuple[str, str]:
        """Return its kind, `command` or `file`, and the text by which a person would know it."""
        raise NotImplementedError

    def may_have_written_unwatched(self) -> bool:
        """Return whether it may have changed a file, since the last call, with no inotify event."""
        return False

    def processes(self) -> tuple[int, bool] | None:
        """Return the pid above its processes, if it has any, and whether it is a shell."""
        return None

    def turn(self) -> contextlib.AbstractAsyncContextManager[bool]:
        """Return what the action holds while it runs. Entering it says whether it had to wait."""
        return contextlib.nullcontext(False)

    @abc.abstractmethod
    async def run(self, begin: Begin) -> Result:
        """Call `begin`, carry the action out, and return a result that explains how it went.

        Whatever `begin` raises must be passed on. If this is cancelled, all that it started must
        be dead by the time it returns.
        """


class ExternalOperation(Operation):
    """An External action. The caller acts on the result, so there is nothing to carry out."""

    def __init__(self, record: ActionRecord, need: Need) -> None:
        self.record, self.needs = record, [need]

    async def run(self, begin: Begin) -> Result:
        begin()
        return Result(Status.OK, "allowed", "The policy allows it.")


class Recording(Protocol):
    """The history, as the lifecycle sees it."""

    async def before(self, operation: Operation) -> bool:
        """Take a checkpoint, and return whether that took a wait. Raises Unavailable."""

    async def after(self, operation: Operation, result: Result | None) -> None:
        """Take a checkpoint, which cannot be cancelled, and put the changes in the result."""


class Files(Protocol):
    """The session's environment, as the lifecycle sees it."""

    @property
    def is_ready(self) -> bool:
        """Whether an action can go ahead without calling `make`."""

    async def make(self) -> None:
        """Bring the files into being, or wait for a fork of them. Raises Unavailable."""

    def complete(self, result: Result) -> None:
        """Add the notices about them, and put the result's paths as commands know them."""


class Lifecycle:
    """Takes a session's actions through their steps. Many tasks may use it at once."""

    def __init__(
        self, guard: Guard, authorizer: Authorizer, events: Events, history: Callable[[], Recording]
    ) -> None:
        self._history = history
        self._guard, self._authorizer, self._events = guard, authorizer, events
        self._in_flight: set[trio.Event] = set()
        self._owner, self.is_closed = os.getpid(), False
        self.files: Files | None = None
        self.notices: dict[str, Callable[[Snapshot], Iterable[str]]] = {}
        """What the user has yet to be told, by topic. The next result after a scan carries it."""

    @property
    def can_ask(self) -> bool:
        """Whether a need that takes an approval would be put to somebody."""
        policy = self._authorizer.policy
        return self._authorizer.has_reviewer and policy.approval is Approval.ON_REQUEST

    async def perform(self, validate: Callable[[], Awaitable[Operation]]) -> Result:
        """Carry out the operation that `validate` makes, if it is allowed.

        A bad argument, a denial and a sandbox that cannot be built are all results.
        """
        forks.refuse_if_inherited(self._owner)
        started, operation, result = time.monotonic(), None, CANCELLED.result()
        self._in_flight.add(done := trio.Event())
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            self._refuse_if_closed()
            try:
                if (files := self.files) and not files.is_ready:
                    await files.make()
                operation = await validate()
            except OSError as error:
                raise Refused(unavailable(error)) from error
            result = await self._decide_and_run(operation)
        except Refused as refusal:
            result = refusal.result
        except Invalid as invalid:
            result = Result(Status.INVALID, "invalid_argument", str(invalid))
        except Unavailable as refusal:
            result = unavailable(refusal)
        except RuntimeError as error:
            if not shortages.is_of_threads(error):
                raise
            message = f"The action broke off for lack of a thread; {shortages.PROCESSES}."
            result = Result(Status.UNAVAILABLE, "unavailable", message)
        except PolicyError as error:  # from a seed that had to wait for its image
            result = Result(Status.INVALID, "invalid_argument", str(error))
        finally:
            self._in_flight.remove(done)
            done.set()
            result.duration = time.monotonic() - started
            self._after(operation, result)
        if result.backend is None:  # only a command is sure to have let other tasks run
            await trio.lowlevel.cancel_shielded_checkpoint()
        return result

    async def _decide_and_run(self, operation: Operation) -> Result:
        record, needs, has_begun = operation.record, operation.needs, False

        def begin() -> list[Grant]:
            nonlocal has_begun
            self._refuse_if_closed()
            if self._guard.snapshot.policy is not policy:
                raise StaleDecision
            grants = self._authorizer.spend(record.ticket, needs)
            if not has_begun:  # a command calls this again if its warm sandbox had died
                self._events.emit(Event(EventKind.STARTED, record.ticket.id, action=record.action))
            has_begun = True
            return grants

        for _ in range(_MAX_DECISIONS):
            await self._guard.current()
            await self._authorizer.obtain(record, needs)
            policy = self._guard.snapshot.policy
            with contextlib.suppress(StaleDecision):
                async with operation.turn() as has_waited:
                    if policy.history and operation.is_recorded:
                        result = await self._recorded(operation, has_waited, begin)
                    else:
                        await self._before(operation, has_waited)
                        result = await operation.run(begin)
                result.policy_version = policy.version
                return result
        return Result(Status.DENIED, "grant_lapsed", "The policy kept changing; try again.")

    async def _recorded(self, operation: Operation, has_waited: bool, begin: Begin) -> Result:
        """Run an action between two checkpoints. It gets the second even if it is cancelled."""
        history, result = self._history(), None
        has_waited |= await history.before(operation)
        try:
            await self._before(operation, has_waited)
            result = await operation.run(begin)
        finally:
            await history.after(operation, result)
        return result

    async def _before(self, operation: Operation, has_waited: bool) -> None:
        """The one point before every action: it is allowed, has its turn, and has done nothing.

        The disk, the grants and the session may all have changed while it waited for its turn.
        """
        if has_waited:
            await self._guard.current()
        self._refuse_if_closed()
        self._authorizer.confirm(operation.record.ticket, operation.needs)

    def _after(self, operation: Operation | None, result: Result) -> None:
        """The one point after every action: all that it did is on the disk, or it was refused."""
        result.policy_version = result.policy_version or self._guard.snapshot.policy.version
        if result.changes is None and self._guard.snapshot.policy.history:
            result.changes = []
        if result.denials and not self.can_ask:
            note_nobody_to_ask(result)
        if self.notices and (snapshot := self._guard.snapshot).survey.protected:
            pending, self.notices = self.notices.values(), {}
            result.notices = [*(n for tell in pending for n in tell(snapshot)), *result.notices]
        if self.files:
            self.files.complete(result)
        if operation:
            result.notices += [new for new in self._guard.news() if new not in result.notices]
            self._authorizer.finish(ticket := operation.record.ticket, result)
            for denial in () if result.backend else result.denials:  # a command announces its own
                self._events.emit(Event(EventKind.DENIED, ticket.id, denial=denial))
            self._events.emit(Event(EventKind.FINISHED, ticket.id, result=result))

    def _refuse_if_closed(self) -> None:
        if self.is_closed:
            raise Refused(SESSION_CLOSED.result())

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    async def wait_until_idle(self) -> None:
        """Wait until every action that is under way has its result."""
        for done in list(self._in_flight):
            await done.wait()
