"""Finds and kills a command's processes, which macOS does not keep together.

A process can leave its group, its session and its parent, but not its profile. So each sandbox's
profile allows the look-up of one made-up service, its mark, and the kernel is asked who may.
"""

import contextlib
import ctypes
import os
import signal
import time

import psutil

_GLOBAL_NAME, _NO_REPORT = 2, 0x40000000
_ALLOWED, _DENIED = 0, 1
_ROUNDS = 2000


class Tree:
    def __init__(self, library: str, mark: str) -> None:
        self._mark = mark
        self._check = ctypes.CDLL(library).sandbox_check
        # The name is a variadic argument, which Apple's processors pass differently.
        self._check.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int)

    def _ask(self, pid: int, service: str) -> int:
        return int(self._check(pid, b"mach-lookup", _GLOBAL_NAME | _NO_REPORT, service.encode()))

    def is_kept_from(self, pid: int, service: str) -> bool:
        return self._ask(pid, service) == _DENIED

    def holds(self, pid: int) -> bool:
        """A process with no sandbox may look up anything, so the mark alone is not enough."""
        return self._ask(pid, self._mark) == _ALLOWED and self.is_kept_from(pid, f"{self._mark}.no")

    def members(self) -> list[psutil.Process]:
        found = []
        for pid in filter(self.holds, psutil.pids()):
            with contextlib.suppress(psutil.Error):
                # Asked again, now that psutil will notice if the pid goes to another process.
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and self.holds(pid):
                    found.append(process)
        return found

    def signal(self, number: int, *, but_group: int = 0) -> bool:
        """Whether there was anything to signal."""
        members = self.members()
        for process in members:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) != but_group:
                    process.send_signal(number)
        return bool(members)

    def end(self) -> bool:
        """Whether all are dead. One may fork during a search, so two must find nothing."""
        for _ in range(_ROUNDS):
            if not (self.signal(signal.SIGKILL) or self.signal(signal.SIGKILL)):
                return True
            time.sleep(0.001)
        return False
