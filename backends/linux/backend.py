"""The `linux` backend: namespaces and mounts, with Landlock and seccomp on top."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping

import trio

from stockade.backends import interpreter
from stockade.backends.interface import (
    OtherSystem,
    Protection,
    Sandbox,
    Site,
    Unavailable,
    starting,
)
from stockade.backends.linux import cgroups
from stockade.policy.confinement import Confinement, Network

_MAIN = "stockade.backends.linux.inside.keeper:main"


class Keeper:
    """The process that holds a session's namespaces."""

    def __init__(self, site: Site, network: Network) -> None:
        try:
            parent = cgroups.delegated()
        except OSError as error:
            cause = f"the cgroup in {cgroups.VARIABLE} cannot be used ({error.strerror})"
            raise Unavailable(cause, "delegate memory and pids to it, or unset that") from None
        self.cgroup = f"{parent}/stockade-{os.urandom(6).hex()}" if parent else ""
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        numbers = (theirs.fileno(), os.getpid(), int(network is Network.PRIVATE))
        with theirs:
            try:
                self.process = subprocess.Popen(
                    interpreter.command(_MAIN, self.cgroup, *numbers),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    pass_fds=(theirs.fileno(), site.lifeline),
                    start_new_session=True,
                )
            except BaseException:
                self.channel.close()
                raise

    async def aclose(self) -> None:
        self.channel.shutdown(socket.SHUT_WR)
        with trio.move_on_after(10, shield=True):
            await trio.lowlevel.wait_readable(self.channel)  # at its exit
        self.channel.close()
        self.process.kill()
        self.process.wait()


class LinuxBackend:
    name = "linux"

    def __init__(self, site: Site) -> None:
        if sys.platform != "linux":
            raise OtherSystem("Linux")
        self._site = site
        self._keepers: dict[Network, Keeper] = {}
        with contextlib.suppress(OSError):  # `open` tries again, and reports it
            self._keepers[site.network] = Keeper(site, site.network)

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return {} if cgroups.delegated() else {Protection.HARD_LIMITS: cgroups.REMEDY}

    async def socket(self, family: int) -> socket.socket | None:
        with starting():
            keeper = self._keeper(Network.PRIVATE)
            # These load while the keeper starts.
            from stockade.backends.linux import sandbox, syscalls

            syscalls.refusing_filter(), syscalls.observing_filter()
            return await sandbox.borrow_socket(keeper.channel, family)

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        with starting():
            return await self._open(confinement)

    def _keeper(self, network: Network) -> Keeper:
        keeper = self._keepers.get(network)
        if keeper is None or keeper.process.poll() is not None:
            if keeper:
                keeper.channel.close()
            keeper = self._keepers[network] = Keeper(self._site, network)
        return keeper

    async def _open(self, confinement: Confinement) -> Sandbox:
        keeper = self._keeper(confinement.network)
        from stockade.backends.linux import plan, ruleset, sandbox
        from stockade.backends.linux.inside import wire

        order = plan.for_launcher(confinement) | {
            "mounts": plan.mount_steps(confinement),
            "pins": plan.pins(confinement),
            "ruleset": ruleset.plan(plan.landlock_rules(confinement), ruleset.kernel_abi()),
        }
        warden, for_warden = sandbox.channel()
        with for_warden:
            launcher, for_launcher = sandbox.channel()
            opened = sandbox.WardedSandbox(warden, launcher)
            try:
                with for_warden, for_launcher:
                    ends = [for_warden.fileno(), for_launcher.fileno()]
                    wire.order(keeper.channel, (order,), ends)
                await opened.wait_until_built()
                if keeper.cgroup:
                    opened.cgroup = cgroups.Cgroup(keeper.cgroup, opened.pid, confinement.limits)
            except BaseException:
                await opened.aclose()
                raise
        return opened

    async def aclose(self) -> None:
        while self._keepers:
            await self._keepers.popitem()[1].aclose()
