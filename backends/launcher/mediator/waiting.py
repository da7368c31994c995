"""Makes the calls that can block, each in a thread, so that the others go on."""

import _thread
import errno
import signal
from collections.abc import Callable

from stockade.backends.launcher.mediator.caller import Tracee, failure, field

Work = Callable[[], int | None]

INTERRUPTION = signal.SIGUSR1
_RESTART = 512  # ERESTARTSYS: the kernel runs the caller's handler, and restarts or fails the call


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
    """A signal for the whole process goes to its first thread, unless that blocks it."""
    try:
        status = caller.status(1 << 20)  # the list of groups comes first, and can be long
    except OSError:
        return True
    own, shared, blocked = (int(field(status, n), 16) for n in (b"SigPnd", b"ShdPnd", b"SigBlk"))
    is_first = int(field(status, b"Tgid")) == caller.thread
    return bool((own | (shared if is_first else 0)) & ~blocked)
