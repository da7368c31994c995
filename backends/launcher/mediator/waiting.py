"""Makes the calls that can block, each in a thread, so that the others go on."""

import _thread
import contextlib
import errno
import os
import signal
from collections.abc import Callable

from stockade.backends.launcher.mediator.caller import Tracee, failure, field, read_proc

Work = Callable[[], int | None]

INTERRUPTION = signal.SIGUSR1
_RESTART = 512  # ERESTARTSYS: the kernel runs the caller's handler, and restarts or fails the call

_STATUS_BYTES = 1 << 20  # the list of groups comes first, and can be long


class BlockingCalls:
    def __init__(self) -> None:
        self.threads: dict[int, Tracee] = {}
        """The calls that are under way, by the thread that makes each."""
        self._lock = _thread.allocate_lock()
        signal.signal(INTERRUPTION, lambda *_: None)

    def start(self, caller: Tracee, work: Work) -> None:
        """`work` makes its call through ctypes, which does not retry after a signal."""
        waiting = Tracee(caller.traps, caller.identity, caller.thread)
        waiting.handles = list(caller.handles)
        with self._lock:
            try:
                thread = _thread.start_new_thread(self._carry_out, (waiting, work))
            except RuntimeError:
                raise failure(errno.ENOMEM) from None
            self.threads[thread] = waiting
            caller.handles.clear()

    def _carry_out(self, caller: Tracee, work: Work) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [INTERRUPTION])
        while True:
            try:
                result = work()
            except InterruptedError:
                if not _is_to_stop(caller):  # with no signal, it would get this code as an errno
                    continue
                result = -_RESTART
            except OSError as error:
                result = -(error.errno or errno.EIO)
            break
        with self._lock:
            del self.threads[_thread.get_ident()]
        caller.finish(result)

    def interrupt(self) -> None:
        """Those whose caller has died, or has a signal to handle."""
        with self._lock:
            for thread, caller in self.threads.items():
                if _is_to_stop(caller):
                    signal.pthread_kill(thread, INTERRUPTION)


def become_uninterruptible() -> None:
    """For the rest of a work, once the part that can block is over."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPTION])


def _is_to_stop(caller: Tracee) -> bool:
    return not caller.traps.is_waiting(caller.identity) or _is_signalled(caller)


def _is_signalled(caller: Tracee) -> bool:
    """Return whether the caller surely has a signal to handle.

    A signal for the whole process goes to its first thread, unless that blocks it. The kernel then
    picks another, and which one is known only if all the rest block it too.
    """
    try:
        status = caller.status(_STATUS_BYTES)
        blocked, shared = _signals(status, b"SigBlk"), _signals(status, b"ShdPnd")
        if shared & ~blocked and int(field(status, b"Tgid")) != caller.thread:
            for other in map(int, os.listdir(b"/proc/%d/task" % caller.thread)):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    if other != caller.thread:
                        theirs = read_proc(b"/proc/%d/status" % other, _STATUS_BYTES)
                        shared &= _signals(theirs, b"SigBlk")
            # Another may have taken the signal meanwhile, and blocked it for its handler.
            shared &= _signals(caller.status(_STATUS_BYTES), b"ShdPnd")
    except OSError:
        return True
    return bool((_signals(status, b"SigPnd") | shared) & ~blocked)


def _signals(status: bytes, name: bytes) -> int:
    return int(field(status, name), 16)
