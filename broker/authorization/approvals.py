"""Puts a request to a session's reviewers, and waits for the first answer."""

from collections.abc import Callable

import trio
from msgspec import Struct

from stockade.broker.events import Answer, Event, EventKind, Events, Request, Reviewer
from stockade.policy.grants import Scope
from stockade.policy.messages import Reason


class NoAnswer(Struct, frozen=True):
    """Why there is no answer. Without a `reason`, the need is to be decided again."""

    reason: Reason | None


WITHDRAWN = NoAnswer(None)


class Pending:
    """A request that is open. The first outcome stands."""

    def __init__(self, request: Request, timeout: float) -> None:
        self.request = request
        self.outcome: Answer | NoAnswer | None = None
        self.waiting = trio.CancelScope(deadline=trio.current_time() + timeout)

    def resolve(self, outcome: Answer | NoAnswer) -> bool:
        if self.outcome is not None:
            return False
        if isinstance(outcome, Answer) and trio.current_time() >= self.waiting.deadline:
            return False  # a reviewer that blocks, or shields itself, outlasts its cancellation
        self.outcome = outcome
        self.waiting.cancel()
        return True


def as_answer(value: object) -> Answer:
    """Check what a reviewer gave. Nothing but True or an Answer approves, however truthy."""
    if isinstance(value, bool):
        return Answer(value)
    if not isinstance(value, Answer) or not isinstance(value.approved, bool):
        raise TypeError(f"an answer is True, False or an Answer, not {value!r}")
    if value.expires_in is not None and not value.expires_in >= 0:
        raise ValueError("`expires_in` must not be negative")
    scope, is_limited = Scope(value.scope), bool(value.download_only)
    return Answer(value.approved, scope, value.expires_in, str(value.note), is_limited)


class Approvals:
    """A session's open requests, which its reviewer or a listener to its events may answer."""

    def __init__(
        self, reviewer: Reviewer | None, events: Events, parent: "Approvals | None"
    ) -> None:
        self.reviewer, self._events = reviewer, events
        self._pending: dict[str, Pending] = {}
        self._is_closed = False
        self._answerable: dict[str, Pending] = {}
        # A session answers for its children, and never for its parent or siblings.
        self._lineage: list[Approvals] = [self, *(parent._lineage if parent else ())]

    @property
    def has_reviewer(self) -> bool:
        return not self._is_closed and (self.reviewer is not None or self._events.has_reviewer)

    @property
    def open_requests(self) -> list[Request]:
        """The requests that wait for an answer, here and in child sessions, oldest first."""
        return [each.request for each in self._answerable.values() if each.outcome is None]

    async def ask(self, request: Request, action_id: str, timeout: float) -> Answer | NoAnswer:
        """Wait `timeout` seconds at most for the first answer, or until nobody can give one."""
        pending = self._pending[request.id] = Pending(request, timeout)
        for approvals in self._lineage:
            approvals._answerable[request.id] = pending
        self._events.emit(Event(EventKind.APPROVAL_REQUESTED, action_id, request=request))
        try:
            with pending.waiting:
                if self.reviewer:
                    pending.resolve(await self._consult(self.reviewer, request))
                while self.has_reviewer:
                    await trio.sleep(0.25)
                pending.resolve(NoAnswer("no_reviewer"))
        finally:
            pending.resolve(NoAnswer("approval_timeout"))
            del self._pending[request.id]
            for approvals in self._lineage:
                del approvals._answerable[request.id]
            answer = pending.outcome if isinstance(pending.outcome, Answer) else None
            resolved = Event(EventKind.APPROVAL_RESOLVED, action_id, request=request, answer=answer)
            self._events.emit(resolved)
        return pending.outcome or WITHDRAWN

    @staticmethod
    async def _consult(reviewer: Reviewer, request: Request) -> Answer | NoAnswer:
        try:
            return as_answer(await reviewer(request))
        except Exception:
            import logging

            logging.getLogger("stockade").exception("The reviewer failed, which counts as a no.")
            return NoAnswer("reviewer_failed")

    def answer(self, identity: str, answer: bool | Answer) -> bool:
        checked, pending = as_answer(answer), self._answerable.get(identity)
        return pending is not None and pending.resolve(checked)

    def withdraw(self, applies: Callable[[Request], bool], why: NoAnswer = WITHDRAWN) -> None:
        """End the open requests that `applies` picks, without an answer."""
        for pending in list(self._pending.values()):
            if applies(pending.request):
                pending.resolve(why)

    def close(self) -> None:
        """End every open request, and leave nobody to ask."""
        self._is_closed = True
        self.withdraw(lambda request: True, NoAnswer("no_reviewer"))
