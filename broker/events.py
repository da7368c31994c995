"""What a session tells its user interfaces, and what they answer."""

import math
import os
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Literal

import trio
from msgspec import Struct

from stockade.broker.result import Denial, Result
from stockade.policy.actions import Action
from stockade.policy.grants import Scope
from stockade.policy.messages import Reason
from stockade.policy.needs import Capability

_OUTPUT_BACKLOG = 256  # events behind which a listener gets no more output
_BACKLOG = 100_000  # and behind which it is cut off


Stream = Literal["stdout", "stderr"]
Sink = Callable[[Stream, bytes], Awaitable[object] | object]
"""Gets a command's output as it comes. BrokenPipeError from it closes that stream."""


class Request(Struct, frozen=True):
    """A question for a reviewer. Its text comes from the agent, so show it escaped."""

    id: str
    action: Action
    capability: Capability
    resource: str
    reason: Reason
    """A stable code."""
    rule: str
    message: str
    scopes: tuple[Scope, ...]
    prefixes: tuple[tuple[str, ...], ...] = ()
    """An approval for the session also covers later commands that start with any of these words."""
    program: str = ""
    """For a connection, the program that made it, if that could be found out."""
    offers_download: bool = False
    """Whether the answer may be `download_only`, and the waiting command can then go on."""


class Answer(Struct, frozen=True):
    """A reviewer's reply to a Request."""

    approved: bool
    scope: Scope = Scope.ONCE
    expires_in: float | None = None
    """In seconds. A refused host may be asked for again after it."""
    note: str = ""
    """For the agent, with a refusal."""
    download_only: bool = False
    """For a host, whether only downloads from it are approved."""


Reviewer = Callable[[Request], Awaitable[bool | Answer]]


def new_id() -> str:
    return os.urandom(6).hex()


class EventKind(StrEnum):
    STARTED = "started"
    OUTPUT = "output"
    APPROVAL_REQUESTED = "approval_requested"
    APPROVAL_RESOLVED = "approval_resolved"
    DENIED = "denied"
    FINISHED = "finished"
    REPAIRED = "repaired"
    PROGRESS = "progress"


class Event(Struct, frozen=True, omit_defaults=True):
    """One step in an action's life. Each kind fills in the fields that concern it."""

    kind: EventKind
    action_id: str
    action: Action | None = None
    stream: str | None = None
    data: bytes | None = None
    request: Request | None = None
    answer: Answer | None = None
    """None in a request that was resolved without one."""
    result: Result | None = None
    notice: str | None = None
    """Which file was renamed, and how to put it back; or how far a long checkpoint has come."""
    denial: Denial | None = None


class Events:
    """Sends events to a session's listeners and its ancestors'. A slow one holds nothing up."""

    def __init__(self, parent: "Events | None") -> None:
        self._parent = parent
        self._listeners: dict[trio.MemorySendChannel[Event], bool] = {}
        self._is_closed = False

    @property
    def has_reviewer(self) -> bool:
        reviewing = (channel for channel, reviews in self._listeners.items() if reviews)
        return any(channel.statistics().open_receive_channels for channel in reviewing) or (
            self._parent is not None and self._parent.has_reviewer
        )

    @property
    def has_listener(self) -> bool:
        return bool(self._listeners) or (self._parent is not None and self._parent.has_listener)

    def listen(self, *, review: bool) -> trio.MemoryReceiveChannel[Event]:
        send, receive = trio.open_memory_channel[Event](math.inf)
        self._listeners[send] = review
        if self._is_closed:
            self.close()
        return receive

    def emit(self, event: Event) -> None:
        for channel in list(self._listeners):
            state = channel.statistics()
            if not state.open_receive_channels or state.current_buffer_used >= _BACKLOG:
                del self._listeners[channel]
                channel.close()
            elif event.kind is not EventKind.OUTPUT or state.current_buffer_used < _OUTPUT_BACKLOG:
                channel.send_nowait(event)
        if self._parent:
            self._parent.emit(event)

    def close(self) -> None:
        self._is_closed = True
        while self._listeners:
            self._listeners.popitem()[0].close()
