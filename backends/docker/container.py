"""This module starts a container, meets its pid 1, and implements `Sandbox` on top of it."""

import contextlib
import os
import signal
import socket
import struct
from collections.abc import Iterable
from typing import Any

import trio
from msgspec import Struct

from stockade.backends.docker import plan, verify_mounts
from stockade.backends.docker.engine import Engine
from stockade.backends.docker.python_runtime import SOCKET, runtime
from stockade.backends.interface import Unavailable, starting
from stockade.backends.launcher.host import cgroups, client, path_rules
from stockade.backends.launcher.host import plan as shared
from stockade.backends.launcher.syscalls import Handle, call, pidfd_open
from stockade.policy.confinement import Confinement


class Container(Struct):
    id: str
    channel: socket.socket
    pid: int
    handle: int
    """On its pid 1, with whose death all else in it dies."""
    root: int

    async def kill(self) -> bool:
        """Kill pid 1, even if the engine is down, and return whether it was seen to die.

        The engine removes what is left.
        """
        self._signal()
        with trio.move_on_after(client.TIMEOUT, shield=True) as wait:
            await trio.lowlevel.wait_readable(self.handle)
        self.abandon()
        return not wait.cancelled_caught

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._signal(signal.SIGCONT)

    def abandon(self) -> None:
        """Kill pid 1 and let go of it, without waiting."""
        self._signal()
        os.close(self.handle)
        os.close(self.root)

    def _signal(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(ProcessLookupError):
            call("pidfd_send_signal", self.handle, number, None, 0)


class DockerSandbox(client.LaunchedSandbox):
    def __init__(
        self, container: Container, confinement: Confinement, layout: plan.Mounts, is_mediated: bool
    ) -> None:
        super().__init__(confinement, is_mediated=is_mediated)
        self._container, self._confinement, self._layout = container, confinement, layout
        self._launcher, self.pid, self._wake = container.channel, container.pid, container.wake
        self._counters = cgroups.Counters.of(container.pid)

    async def tighten(self, confinement: Confinement) -> None:
        """Have the mediator stand in for the mounts, since a running container cannot get any.

        Without a mediator, this raises Unavailable if a mount would have to change.
        """
        async with self._is_free:
            with starting():
                path = plan.newly_protected(confinement, self._confinement, self._layout)
                path = path or verify_mounts.misplaced(self._layout, self.pid, self._container.root)
            if self._is_mediated:
                judges_reads = bool(path) or shared.needs_reads_judged(self._confinement)
                mediated = path_rules.mediated(confinement)
                rules = shared.rules_with_mounts(mediated, judges_reads=judges_reads)
                await self.set_path_rules(rules)
            elif path:
                raise Unavailable(
                    f"{path} changed on the host, and a running container cannot protect it anew",
                    "run the command again",
                )

    async def _kill(self) -> bool:
        self.exceeded()  # while its cgroup is there
        return await self._container.kill()


async def start(
    engine: Engine,
    folder: str,
    image: str,
    function: str,
    layout: plan.Mounts,
    unset: Iterable[str] = (),
    *,
    starts_as_root: bool = False,
    **more: Any,
) -> Container:
    """Start a container that runs `module:function`, and return once its mounts are verified.

    `folder` is the backend's own, `unset` names the image's variables, which the function must not
    get, and `more` goes into the host settings. On failure or cancellation the container is
    removed. With `starts_as_root`, the function is also passed the id of the user, whom it must
    have become before it calls the broker.
    """
    tools, path = await trio.to_thread.run_sync(runtime), f"{folder}/{os.urandom(4).hex()}"
    lent = {place: plan.Bind(source) for place, source in (tools.files | {SOCKET: path}).items()}
    host_settings = plan.host_settings(layout.binds | layout.rack | lent) | more
    if engine.uses_selinux:  # its label for containers may not reach the host's files or sockets
        host_settings["SecurityOpt"] = [*host_settings["SecurityOpt"], "label=disable"]
    if not engine.is_rootless:  # whose root is the caller
        host_settings["GroupAdd"] = [str(group) for group in _own_groups(engine)]
    user = 0 if starts_as_root else os.getuid()
    settings = {
        "Image": image,
        "Entrypoint": tools.command(function, *[os.getuid()] * starts_as_root),
        "Cmd": [],
        "Env": [
            *(name for name in unset if name not in tools.environment),  # no `=` removes one
            *(f"{name}={value}" for name, value in tools.environment.items()),
        ],
        "User": "0:0" if engine.is_rootless else f"{user}:{os.getgid()}",
        "WorkingDir": "/",
        # The runtime still makes a namespace with a loopback. This skips the engine's own set-up of
        # it, which is a quarter of a session's start.
        "NetworkDisabled": host_settings["NetworkMode"] == "none",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": host_settings,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with Handle(os.open(folder, os.O_PATH)) as place:  # its path may be too long to bind to
            listener.bind(f"/proc/self/fd/{place}/{os.path.basename(path)}")
        listener.listen()
        try:
            identity = await engine.calls.run(engine.start, settings)
            try:
                return await _meet(engine, identity, listener, layout)
            except BaseException:
                with trio.CancelScope(shield=True), contextlib.suppress(Unavailable):
                    await engine.calls.run(engine.remove, identity)
                raise
        finally:
            os.unlink(path)


def umask() -> int:
    """Return this process's umask. `os.umask` can read it only by changing it, for every thread."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))


def _own_groups(engine: Engine) -> set[int]:
    """Return the caller's groups less the engine's, with which a command could leave a setgid
    program that leads to root."""
    return set(os.getgroups()) - {os.stat(engine.socket).st_gid}


def _groups_of(pid: int) -> set[int]:
    with open(f"/proc/{pid}/status", "rb") as status:
        rows = (line.split()[1:] for line in status if line.startswith((b"Gid:", b"Groups:")))
        return {int(group) for row in rows for group in row}


async def _meet(
    engine: Engine, identity: str, listener: socket.socket, layout: plan.Mounts
) -> Container:
    for _ in range(client.TIMEOUT * 2):
        with trio.move_on_after(0.5) as waiting:
            await trio.lowlevel.wait_readable(listener)
        if not waiting.cancelled_caught:
            break
        if not await engine.calls.run(engine.is_running, identity):
            break
    if waiting.cancelled_caught:
        raise Unavailable(
            "the launcher did not start in the container",
            "use an engine that shares this machine's files, with an image for its processor",
        )
    with contextlib.ExitStack() as undo:
        channel = undo.enter_context(listener.accept()[0])
        channel.setblocking(False)
        peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", peer)
        if not pid or user != os.getuid():
            raise Unavailable(
                "the engine runs its containers out of Stockade's sight, or as another user",
                "run Stockade on the engine's own machine, outside any container",
            )
        handle = undo.enter_context(Handle(pidfd_open(pid)))
        # The engine takes a group's number for a name, if the image's /etc/group has such a name.
        if not (engine.is_rootless or _groups_of(pid) <= {os.getgid(), *_own_groups(engine)}):
            raise Unavailable(
                "the image's /etc/group gave the container a group that is not yours",
                "use another image",
            )
        root = undo.enter_context(Handle(await client.answer_with_descriptor(channel)))
        if path := verify_mounts.misplaced(layout, pid, root):
            raise Unavailable(f"{path} was not mounted as planned", "run again")
        undo.pop_all()
    return Container(identity, channel, pid, handle, root)
