"""The loop of `linux-landlock`'s mediator, and which part answers each call that is no file's."""

import _socket
import contextlib
import errno
import fcntl
import select
import time
from enum import IntEnum

from stockade.backends.launcher import protocol
from stockade.backends.launcher.mediator import restarting, tree
from stockade.backends.launcher.mediator.caller import Tracee, failure
from stockade.backends.launcher.mediator.datagrams import Datagrams
from stockade.backends.launcher.mediator.files import INT, TICK, FileMediator, Handler
from stockade.backends.launcher.mediator.held import SocketCopies
from stockade.backends.launcher.mediator.ipc import IpcObjects
from stockade.backends.launcher.mediator.loopback import Registry
from stockade.backends.launcher.mediator.processes import Processes
from stockade.backends.launcher.mediator.sockets import Sockets
from stockade.backends.launcher.mediator.unix import UnixNames
from stockade.backends.launcher.mediator.watches import Watches
from stockade.backends.launcher.plans import MediatorPlan, MediatorRules
from stockade.backends.launcher.protocol import Failed, Ready, Step
from stockade.backends.launcher.seccomp_notify import Traps, as_int

_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D  # they write only to a file open for writing
_GETFLAGS, _FSGETXATTR, _FIEMAP = 0x80086601, 0x801C581F, 0xC020660B
_HARMLESS_IOCTLS = (_FICLONE, _FICLONERANGE, _GETFLAGS, _FSGETXATTR, _FIEMAP)
_FIOSETOWN, _SIOCSPGRP = 0x8901, 0x8902  # they would aim SIGIO at any process
_OF_SOCKETS = 0x89
_OF_FILE_SYSTEMS = (ord("X"), ord("f"), ord("r"), ord("v"), 0x94, 0xBC, 0xF5)
"""The ioctl types of XFS, the generic file calls, FAT, inode versions, Btrfs, bcachefs and F2FS."""


class LauncherRequest(IntEnum):
    """What the launcher asks of the mediator, by calling `kill` with one of these as the pid.

    No such process group can exist. A trapped call is used because it blocks until it is answered,
    and because the kernel says who made it, so a command cannot forge one.
    """

    SIGNAL_EVERYONE = -0x7FFFFFFF
    CONCLUDE = -0x7FFFFFFE
    FORGET = -0x7FFFFFFD
    CONCLUDE_FILES = -0x7FFFFFFC


class Mediator(FileMediator):
    """The mediator of `linux-landlock` is a process, and also stands in for namespaces."""

    def __init__(
        self, plan: MediatorPlan, traps: Traps, launcher: int, broker: _socket.socket
    ) -> None:
        super().__init__(plan.files, broker)
        self.traps, self._launcher, self._has_devices = traps, launcher, plan.files.has_devices
        self._own_handlers[launcher] = self._serve_launcher
        self._copies, self._registry = SocketCopies(launcher), Registry(plan.registry)
        self._objects = {kind: IpcObjects(kind) for kind in ("shm", "sem", "msg")}
        names = UnixNames(self._lookup, self.roots, self._namer, self._registry, plan.prefix)
        shared, self._processes = (self._registry, self._blocking), Processes(launcher)
        self._sockets = Sockets(self._copies, names, *shared, self.reports, plan.is_open)
        self._sockets.services, self._sockets.redirects = plan.services, plan.redirects
        self._looker.scratch, lookup = plan.registry, self._lookup
        self._watches = watches = Watches(self._lookup, self.roots)
        self._handlers |= {
            **_for_sockets(self._sockets, Datagrams(self._copies, self._sockets, *shared)),
            **_for_processes(self._processes),
            **_for_objects(**self._objects),
            "ioctl": self._ioctl,
            "chdir": lambda c, a: restarting.change_folder(lookup, c, a[0]),
            "execve": lambda c, a: restarting.execute(lookup, self.roots, c, *a[:2]),
            "inotify_init": lambda c, _: watches.make(c, 0),
            "inotify_init1": lambda c, a: watches.make(c, a[0]),
            "inotify_add_watch": lambda c, a: watches.add(c, *a[:3]),
        }

    def serve(self, control: _socket.socket, *deaths: int) -> None:
        """Answer calls until the broker lets go, or one of the `deaths` pidfds is readable."""
        poll, listener, tick = select.poll(), self.traps.listener, 0.0
        for descriptor in (control.fileno(), *deaths, listener):  # requests come first
            poll.register(descriptor, select.POLLIN)
        while True:
            has_chores = bool(self._blocking.threads or self._copies.held)
            for descriptor, events in poll.poll(TICK * 1000 if has_chores else None):
                if descriptor == listener and events & select.POLLIN:
                    self.answer()
                elif descriptor != control.fileno() or not self._obey(control):
                    return
            if has_chores and (now := time.monotonic()) > tick:
                self._blocking.interrupt()
                with contextlib.suppress(OSError):  # the next tick tries again
                    self._copies.collect()
                tick = now + TICK

    def _fcntl(self, caller: Tracee, arguments: tuple[int, ...]) -> int | None:
        if arguments[1] & INT == fcntl.F_SETOWN:
            return self._processes.own(caller, arguments[2])
        return super()._fcntl(caller, arguments)

    def _serve_launcher(self, caller: Tracee, arguments: tuple[int, ...]) -> int | None:
        request = as_int(arguments[0])
        if request == LauncherRequest.SIGNAL_EVERYONE:
            tree.signal_beneath(self._launcher, arguments[1])
        elif request == LauncherRequest.CONCLUDE:
            self.conclude()
        elif request == LauncherRequest.CONCLUDE_FILES:
            super().conclude()
        elif request == LauncherRequest.FORGET:
            self.reports.reset()
        else:
            caller.proceed()
            return None
        return 0

    def conclude(self) -> None:
        """Release all that was held for a command, once its whole tree is dead."""
        super().conclude()
        self._copies.clear()
        self._watches.clear()
        self._registry.clear()
        self._sockets.used.clear()
        self._sockets.listening.clear()
        for objects in self._objects.values():
            objects.clear()

    def _obey(self, control: _socket.socket) -> bool:
        match protocol.receive_request(control):
            case protocol.AddTerminal(handle):
                self._opener.terminals.add(handle)
            case MediatorRules() as rules:
                self.adopt(rules.paths)
                self._sockets.services, self._sockets.redirects = rules.services, rules.redirects
                is_within = self._sockets.used <= rules.services
                protocol.send_reply(control, Ready() if is_within else Failed(Step.SERVICES))
            case _:
                return False
        return True

    def _ioctl(self, caller: Tracee, arguments: tuple[int, ...]) -> None:
        """Allow only harmless requests: a file system's own can change a file that is open
        read-only.
        """
        request = arguments[1] & INT
        kind = request >> 8 & 0xFF
        if request in (_FIOSETOWN, _SIOCSPGRP) or not (
            request in _HARMLESS_IOCTLS
            or kind == _OF_SOCKETS
            or (self._has_devices and kind not in _OF_FILE_SYSTEMS)
        ):
            raise failure(errno.ENOTTY)
        caller.proceed()


def _for_sockets(sockets: Sockets, datagrams: Datagrams) -> dict[str, Handler]:
    return {
        "socket": lambda c, a: sockets.make(c, *a[:3]),
        "socketpair": lambda c, a: sockets.make_pair(c, a[1], a[3]),
        "bind": lambda c, a: sockets.bind(c, *a[:3]),
        "listen": lambda c, a: sockets.listen(c, *a[:2]),
        "connect": lambda c, a: sockets.connect(c, *a[:3]),
        "write": lambda c, a: datagrams.send_to(c, *a[:3]),
        "writev": lambda c, a: datagrams.send_vectors(c, *a[:3]),
        "sendto": lambda c, a: datagrams.send_to(c, *a[:6]),
        "sendmsg": lambda c, a: datagrams.send_message(c, *a[:3], is_list=False),
        "sendmmsg": lambda c, a: datagrams.send_message(c, a[0], a[1], a[3], is_list=True),
    }


def _for_processes(processes: Processes) -> dict[str, Handler]:
    first = "tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo prlimit64 sched_setaffinity"
    first += " sched_setscheduler sched_setparam sched_setattr"
    return {
        **dict.fromkeys(first.split(), lambda c, a: processes.own(c, a[0])),
        "kill": lambda c, a: processes.kill(c, *a[:2]),
        "pidfd_send_signal": lambda c, a: processes.kill_by_descriptor(c, *a[:2]),
        "setpriority": lambda c, a: processes.priority(c, as_int(a[0]), a[1]),
        "ioprio_set": lambda c, a: processes.priority(c, as_int(a[0]) - 1, a[1]),
        **dict.fromkeys(("setsid", "setpgid"), lambda c, _: c.proceed()),
    }


def _for_objects(shm: IpcObjects, sem: IpcObjects, msg: IpcObjects) -> dict[str, Handler]:
    return {
        "shmget": lambda _, a: shm.get(*a[:3]),
        "semget": lambda _, a: sem.get(*a[:3]),
        "msgget": lambda _, a: msg.get(*a[:2]),
        "shmctl": lambda c, a: shm.control(c, a[0], a[1]),
        "semctl": lambda c, a: sem.control(c, a[0], a[2]),
        "msgctl": lambda c, a: msg.control(c, a[0], a[1]),
        "shmat": lambda c, a: shm.use(c, a[0]),
        **dict.fromkeys(("semop", "semtimedop"), lambda c, a: sem.use(c, a[0])),
        **dict.fromkeys(("msgsnd", "msgrcv"), lambda c, a: msg.use(c, a[0])),
    }
