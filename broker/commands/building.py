"""Limits how many sandboxes a process builds at once, over all of its sessions and event loops.

Hundreds at once would each take long enough to time out. They would also have more descriptors in
flight than a helper's limit allows, since the kernel counts those for the whole user.
"""

import contextlib
import os
import threading
from collections.abc import AsyncIterator

import trio

AT_ONCE = 32


class _Turns:
    def __init__(self) -> None:
        self.start_anew()
        os.register_at_fork(after_in_child=self.start_anew)

    def start_anew(self) -> None:
        self.lock = threading.Lock()
        self.building: set[trio.Event] = set()
        self.waiting: dict[trio.Event, trio.lowlevel.TrioToken] = {}

    def admit(self) -> None:
        while self.waiting and len(self.building) < AT_ONCE:
            self.building.add(first := next(iter(self.waiting)))
            self.waiting.pop(first).run_sync_soon(first.set)


_turns = _Turns()


@contextlib.asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """Wait until a sandbox may be built. The first to come is the first to be served."""
    admitted = trio.Event()
    with _turns.lock:
        if must_wait := len(_turns.building) >= AT_ONCE:
            _turns.waiting[admitted] = trio.lowlevel.current_trio_token()
        else:
            _turns.building.add(admitted)
    try:
        if must_wait:
            await admitted.wait()
        yield
    finally:
        with _turns.lock:
            _turns.waiting.pop(admitted, None)
            _turns.building.discard(admitted)
            _turns.admit()
