"""Holds what the sessions of one process share, whichever thread or event loop each runs in.

1. A shared thing is made for its first user. Its last user closes it, so a program that opens one
   session is left with nothing.
2. A program that has come back for it will probably do so again. From then on it is kept for
   `LINGER_SECONDS` after its last user, or until the program exits.
3. A forked child starts with nothing, and never closes what its parent made.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

LINGER_SECONDS = 10.0


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Shared(Generic[T]):
    """This counts the users of one kind of thing, of which there is one for each key."""

    def __init__(self) -> None:
        self._start_anew()
        _KINDS.append(self.close_unused)
        os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        self._lock, self._closing = threading.Lock(), threading.Lock()
        self._things: dict[Hashable, T] = {}
        self._users: dict[T, int] = {}
        self._taken, self._due = 0, 0.0
        self._timer: threading.Timer | None = None

    def take(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the thing for this key. The caller must `release` it once."""
        with self._lock:
            if (thing := self._things.get(key)) is None:
                thing = self._things[key] = make()
            self._users[thing] = self._users.get(thing, 0) + 1
            self._taken += 1
            return thing

    def retire(self, thing: T) -> None:
        """Give a thing that has stopped working to no further user."""
        with self._lock:
            self._things = {key: each for key, each in self._things.items() if each is not thing}

    def release(self, thing: T) -> None:
        with self._lock:
            if thing not in self._users:  # it is the parent's
                return
            self._users[thing] -= 1
            if self._users[thing]:
                return
            self._due = time.monotonic() + LINGER_SECONDS
            if self._taken > 1 and self._close_later():
                return
        self.close_unused()

    def _close_later(self) -> bool:
        if self._timer is None:
            timer = threading.Timer(self._due - time.monotonic(), self._expire)
            timer.name, timer.daemon = "stockade-linger", True
            try:
                timer.start()
            except RuntimeError:  # no more threads
                return False
            self._timer = timer
        return True

    def _expire(self) -> None:
        with self._lock:
            self._timer = None
            if time.monotonic() < self._due and self._close_later():
                return
        self.close_unused()

    def close_unused(self) -> None:
        """Close each thing that has no user, and return once all of those are closed."""
        with self._closing:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                self._timer = None
                unused = [thing for thing, users in self._users.items() if not users]
                self._users = {thing: users for thing, users in self._users.items() if users}
                self._things = {k: t for k, t in self._things.items() if t in self._users}
            for thing in unused:
                thing.close()


_KINDS: list[Callable[[], None]] = []


@atexit.register
def close_unused() -> None:
    """Close at once all that is only kept for a later session."""
    for close in _KINDS:
        close()
