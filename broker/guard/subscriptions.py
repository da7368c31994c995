"""Gives every guard and history of a process its events from one inotify instance.

A stock kernel allows a user 128 instances. The rules:

1. A subscription gets the events that it asked for and no others, as if the instance were its own.
   Subscriptions that watch one inode share its watch, which goes with the last of them.
2. `read` first empties the kernel's queue, so it returns all that happened before the call.
3. A thread empties that queue too, so that one busy workspace does not make the others lose events.
   A subscription that falls behind gets an overflow of its own.
"""

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable

import trio

from stockade.backends import forks
from stockade.backends.sharing import Shared

if sys.platform == "linux":
    import ctypes

    import inotify_simple

    # Left to find the C library itself, inotify_simple would run ldconfig at every start.
    libc = inotify_simple._libc = ctypes.CDLL(None, use_errno=True)

Event = tuple[int, int, int, str]
"""The watch, the mask, the cookie and the name."""

_KINDS, _UNMOUNT, _OVERFLOW, _IGNORED, _MASK_ADD = 0xFFF, 0x2000, 0x4000, 0x8000, 0x20000000
_MAX_QUEUED = 1 << 16
_BATCH_SECONDS = 0.002  # in which the kernel merges events that are the same


class _Instance:
    """This is the kernel's instance, with the thread that hands out its events."""

    def __init__(self) -> None:
        self.changing = threading.Lock()
        """It is held while a watch is added or removed, or one could be removed as it is added."""
        self.reading = threading.Lock()
        """It guards the tables and the queues, and is never held while a path is looked up."""
        self.subscriptions: set[Subscription] = set()
        self.users: dict[int, set[Subscription]] = {}
        self.masks: dict[tuple[int, str | None], dict[Subscription, int]] = {}
        """Who wants which events, by watch and name. None stands for any name."""
        with contextlib.ExitStack() as undo:
            self.kernel = undo.enter_context(inotify_simple.INotify(nonblocking=True))
            self._bell = forks.pipe()
            for end in self._bell:
                undo.callback(os.close, end)
            self._queued = select.poll()
            self._queued.register(self.kernel, select.POLLIN)
            self._thread = threading.Thread(target=self._run, name="stockade-inotify", daemon=True)
            self._thread.start()
            undo.pop_all()
        _open.add(self)

    def _run(self) -> None:
        poll = select.poll()
        for descriptor in (self.kernel.fileno(), self._bell[0]):
            poll.register(descriptor, select.POLLIN)
        while all(descriptor != self._bell[0] for descriptor, _ in poll.poll()):
            with self.reading:
                self.hand_out()
            time.sleep(_BATCH_SECONDS)

    def hand_out(self) -> None:
        """Move all that the kernel has queued to the subscriptions. The caller holds `reading`."""
        for event in self.kernel.read(timeout=0) if self._queued.poll(0) else ():
            watch, mask, _, name = event
            if mask & _OVERFLOW:
                takers = self.subscriptions
            elif mask & (_IGNORED | _UNMOUNT):
                takers = self.users.get(watch, set())
            else:
                wanted = (self.masks.get((watch, key), {}) for key in (None, name))
                takers = {each for masks in wanted for each in masks if masks[each] & mask}
            for taker in takers:
                taker.deliver(event)
            if mask & _IGNORED:
                for user in self.users.pop(watch, ()):
                    user.forget(watch)

    def close(self) -> None:
        _open.discard(self)
        os.write(self._bell[1], b".")
        self._thread.join()
        for end in self._bell:
            os.close(end)
        with self.changing:
            self.kernel.close()


_instances, _open = Shared[_Instance](), set[_Instance]()


def _close_the_parents() -> None:
    while _open:
        _open.pop().kernel.close()


os.register_at_fork(after_in_child=_close_the_parents)


class Subscription:
    """This stands for an inotify instance of one's own. Any thread may use it."""

    def __init__(self) -> None:
        """Raise OSError or RuntimeError if there is no instance, or no thread, to be had."""
        self._instance = _instances.take(None, _Instance)
        self._names: dict[int, set[str | None]] = {}
        self._queue: list[Event] = []
        self.on_event: Callable[[], object] = lambda: None
        """It is called, in any thread, when an event comes and no other is waiting."""
        with self._instance.reading:
            self._instance.subscriptions.add(self)

    def add_watch(self, path: str, mask: int, *, by_name: bool = False) -> int:
        """Add to the events that are wanted of a path, and return its watch. Raises OSError.

        With `by_name` only those that `want` names are delivered. Every session watches the folders
        above its own, and would otherwise hear of every other session.
        """
        instance = self._instance
        with instance.changing:
            if self not in instance.subscriptions:
                raise OSError(0, "The subscription is closed")
            watch = int(instance.kernel.add_watch(path, mask | _MASK_ADD))
            with instance.reading:
                instance.users.setdefault(watch, set()).add(self)
                self._names.setdefault(watch, set())
                if not by_name:
                    self._want(watch, None, mask)
        return watch

    def want(self, watch: int, name: str | None, mask: int) -> None:
        """Deliver from now on a watched folder's events for this name."""
        with self._instance.reading:
            if watch in self._names:
                self._want(watch, name, mask)

    def _want(self, watch: int, name: str | None, mask: int) -> None:
        self._names[watch].add(name)
        masks = self._instance.masks.setdefault((watch, name), {})
        masks[self] = masks.get(self, 0) | mask & _KINDS

    def read(self) -> list[Event]:
        """Return the events since the last call, without waiting."""
        with self._instance.reading:
            if self in self._instance.subscriptions:
                self._instance.hand_out()
            events, self._queue = self._queue, []
        return events

    def deliver(self, event: Event) -> None:
        if len(self._queue) < _MAX_QUEUED:
            self._queue.append(event)
        else:
            self._queue[-1] = -1, _OVERFLOW, 0, ""
        if len(self._queue) == 1:
            self.on_event()

    def forget(self, watch: int) -> None:
        masks = self._instance.masks
        for name in self._names.pop(watch):
            del masks[watch, name][self]
            if not masks[watch, name]:
                del masks[watch, name]

    def close(self) -> None:
        """Free the watches that no other subscription has. A second call does nothing."""
        instance = self._instance
        with instance.reading:
            if self not in instance.subscriptions:
                return
            instance.subscriptions.remove(self)
        with instance.changing:
            watches = list(self._names)
        _instances.release(instance)
        for watch in watches:
            with instance.changing:
                if instance.kernel.closed:  # which has freed them all, and much faster
                    return
                with instance.reading:
                    if watch not in self._names:
                        continue
                    self.forget(watch)
                    instance.users[watch].remove(self)
                    if instance.users[watch]:
                        continue
                    del instance.users[watch]
                with contextlib.suppress(OSError):  # its file has been removed
                    instance.kernel.rm_watch(watch)


class Alarm:
    """One Trio task waits on this, and any thread may ring it. A ring is kept until it is heard."""

    def __init__(self) -> None:
        self._has_rung = False
        self._waiter: tuple[trio.lowlevel.TrioToken, trio.Event] | None = None

    def ring(self) -> None:
        self._has_rung = True
        if waiter := self._waiter:
            with contextlib.suppress(trio.RunFinishedError):
                waiter[0].run_sync_soon(waiter[1].set, idempotent=True)

    async def wait(self) -> None:
        self._waiter = trio.lowlevel.current_trio_token(), (rung := trio.Event())
        try:
            await (trio.lowlevel.checkpoint() if self._has_rung else rung.wait())
        finally:
            self._waiter = None
        self._has_rung = False
