"""The core of the mediator: which part of it answers each call on a file, and the loop's step."""

import _socket
import _thread
import errno
import fcntl
import functools
import os
import struct
from collections.abc import Callable

from stockade.backends.call import Call
from stockade.backends.launcher.mediator.caller import Tracee
from stockade.backends.launcher.mediator.copy_up import FolderCopier
from stockade.backends.launcher.mediator.git_files import GitFiles
from stockade.backends.launcher.mediator.looking import Looker
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.metadata import BY_DESCRIPTOR, NO_FOLLOW, Metadata
from stockade.backends.launcher.mediator.naming import AT_REMOVEDIR, Namer
from stockade.backends.launcher.mediator.opening import Opener
from stockade.backends.launcher.mediator.roots import Roots
from stockade.backends.launcher.mediator.waiting import BlockingCalls
from stockade.backends.launcher.plans import LOOKUPS, FilePlan, PathRules
from stockade.backends.launcher.reports import Reports
from stockade.backends.launcher.seccomp_notify import Traps
from stockade.backends.launcher.syscalls import AT_FDCWD as CWD

Handler = Callable[[Tracee, tuple[int, ...]], int | None]
"""Gives the call's result, or None if it has been answered or will be."""

TICK = 0.05
"""Seconds between looks at blocked calls."""
INT = 0xFFFFFFFF
_DUPLICATING = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)


class FileMediator:
    """Answers trapped calls on files. A subclass adds its own `handlers`, and runs the loop."""

    traps: Traps

    def __init__(self, plan: FilePlan, broker: _socket.socket) -> None:
        self._calls = plan.calls
        self._lock = _thread.RLock()
        """Held while a call is made, for a launcher's main thread to wait on."""
        self.reports, self._blocking = Reports(broker, plan.observe), BlockingCalls()
        self._homes = plan.homes
        outside_error = errno.EROFS if plan.has_mounts else errno.EACCES
        self.roots = roots = Roots(self.reports, plan.rules, outside_error)
        self._lookup, self._git = lookup, git = Lookup(plan.stand_ins), GitFiles(roots, broker)
        self._looker = looker = Looker(lookup, roots, plan)
        self._opener = Opener(lookup, looker, roots, git, self._blocking, plan)
        copier = FolderCopier(lookup, roots, self._lock)
        self._namer = Namer(lookup, looker, roots, git, copier, self._blocking, plan.is_root)
        self._own_handlers: dict[int, Handler] = {}
        """By thread, what answers every call of one that is no command's."""
        self._handlers: dict[str, Handler] = {
            **{name: functools.partial(looker.look, name) for name in LOOKUPS},
            **_for_names(self._opener, self._namer),
            **_for_metadata(Metadata(lookup, roots, self._opener.terminals, plan.is_root)),
            "close": lambda c, a: git.close(c, a[0]),
            **dict.fromkeys(("dup", "dup2", "dup3"), lambda c, a: git.duplicate(c, a[0])),
            "fcntl": self._fcntl,
        }

    def _fcntl(self, caller: Tracee, arguments: tuple[int, ...]) -> int | None:
        if arguments[1] & INT in _DUPLICATING:
            return self._git.duplicate(caller, arguments[0])
        return caller.proceed()

    def answer(self) -> None:
        """Receive one trapped call, and make it, refuse it or let it continue."""
        if (notice := self.traps.receive()) is None:
            return
        caller = Tracee(self.traps, notice[0], notice[1])
        handler = self._own_handlers.get(notice[1]) or self._handlers[self._calls[notice[2]]]
        try:
            with self._lock:
                try:
                    result = handler(caller, notice[3:])
                except FileNotFoundError:
                    for call, folder, name in caller.wanted:
                        path = self._lookup.seeming_path(caller, folder, name)
                        self._report_if_outside(call, path)
                    raise
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except (OverflowError, ValueError, struct.error):
            result = -errno.EINVAL
        self.reports.call_is_over()
        caller.finish(result)

    def _report_if_outside(self, call: Call, path: bytes) -> None:
        """Report a write that was never judged, since the sandbox lacks the host's folder."""
        seen = self._lookup.stand_ins.seen_as(path)
        is_shadowed = seen.startswith((b"/tmp/", b"/dev/shm/", *self._homes)) and not os.path.isdir(
            os.path.dirname(path)
        )
        is_outside = is_shadowed and (
            seen.startswith(self._homes) or not self.roots.is_in_a_root(seen)
        )
        if is_outside or not self.roots.is_unprotected(path):
            self.reports.attempt(call, seen)

    def conclude(self) -> None:
        """Release all that was held for a command, once its whole tree is dead."""
        with self._lock:
            self._git.conclude()
            self._blocking.interrupt()
            self.reports.reset()

    def adopt(self, rules: PathRules) -> None:
        """Judge every call from now on by newer rules."""
        with self._lock:
            self.roots.adopt(rules)


def _for_names(opener: Opener, namer: Namer) -> dict[str, Handler]:
    return {
        "open": lambda c, a: opener.open(c, CWD, *a[:3]),
        "openat": lambda c, a: opener.open(c, a[0], a[1], a[2], a[3]),
        "openat2": lambda c, a: opener.open_with_limits(c, *a[:4]),
        "creat": lambda c, a: opener.open(
            c, CWD, a[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC, a[1]
        ),
        "mkdir": lambda c, a: namer.make_folder(c, CWD, *a[:2]),
        "mkdirat": lambda c, a: namer.make_folder(c, *a[:3]),
        "mknod": lambda c, a: namer.make_node(c, CWD, *a[:2]),
        "mknodat": lambda c, a: namer.make_node(c, *a[:3]),
        "symlink": lambda c, a: namer.symlink(c, a[0], CWD, a[1]),
        "symlinkat": lambda c, a: namer.symlink(c, *a[:3]),
        "link": lambda c, a: namer.link(c, CWD, a[0], CWD, a[1], 0),
        "linkat": lambda c, a: namer.link(c, *a[:5]),
        "rename": lambda c, a: namer.rename(c, CWD, a[0], CWD, a[1], 0),
        "renameat": lambda c, a: namer.rename(c, a[0], a[1], a[2], a[3], 0),
        "renameat2": lambda c, a: namer.rename(c, *a[:5]),
        "unlink": lambda c, a: namer.remove(c, CWD, a[0], 0),
        "unlinkat": lambda c, a: namer.remove(c, *a[:3]),
        "rmdir": lambda c, a: namer.remove(c, CWD, a[0], AT_REMOVEDIR),
    }


def _for_metadata(files: Metadata) -> dict[str, Handler]:
    def at(a: tuple[int, ...], flags: int) -> tuple[int, int, int]:
        return a[0], a[1], flags & INT

    def at_or_own(a: tuple[int, ...], flags: int) -> tuple[int, int, int]:
        return at(a, flags) if a[1] else (a[0], 0, BY_DESCRIPTOR)

    def by(flags: int) -> dict[str, Handler]:
        """The calls that take a path, the path of a link, or a descriptor."""

        def of(a: tuple[int, ...]) -> tuple[int, int, int]:
            return a[0] if flags == BY_DESCRIPTOR else CWD, a[0], flags

        return {
            "chmod": lambda c, a: files.chmod(c, of(a), a[1]),
            "chown": lambda c, a: files.chown(c, of(a), a[1], a[2]),
            "setxattr": lambda c, a: files.set_attribute(c, of(a), *a[1:5]),
            "getxattr": lambda c, a: files.get_attribute(c, of(a), *a[1:4]),
            "removexattr": lambda c, a: files.remove_attribute(c, of(a), a[1]),
        }

    ways = {"": 0, "l": NO_FOLLOW, "f": BY_DESCRIPTOR}
    return {way + name: each for way, flags in ways.items() for name, each in by(flags).items()} | {
        "fchmodat": lambda c, a: files.chmod(c, at(a, 0), a[2]),
        "fchmodat2": lambda c, a: files.chmod(c, at(a, a[3]), a[2]),
        "fchownat": lambda c, a: files.chown(c, at(a, a[4]), a[2], a[3]),
        "truncate": lambda c, a: files.truncate(c, (CWD, a[0], 0), a[1]),
        "utime": lambda c, a: files.set_times(c, (CWD, a[0], 0), a[1], 0),
        "utimes": lambda c, a: files.set_times(c, (CWD, a[0], 0), a[1], 1000),
        "futimesat": lambda c, a: files.set_times(c, at_or_own(a, 0), a[2], 1000),
        "utimensat": lambda c, a: files.set_times(c, at_or_own(a, a[3]), a[2], 1),
    }
