"""This module implements `Backend` for `linux`. A sandbox is tightened by adding mounts."""

import os
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from stockade.backends.interface import Overlay, Protection, Sandbox, Site, Unavailable, starting
from stockade.backends.launcher.host.backend import ForkingBackend, SessionProcess
from stockade.backends.launcher.host.fallback import ENFORCED, Mediation
from stockade.backends.launcher.protocol import (
    AttachMount,
    Descriptor,
    LendMount,
    MountOverlay,
    MountRequest,
    send_request,
)
from stockade.policy.confinement import Confinement, Network

if TYPE_CHECKING:
    from stockade.backends.linux.sandbox import NamespaceSandbox


class LinuxBackend(ForkingBackend):
    name = "linux"
    enforces = ENFORCED | {"sources", "root"}
    _MAIN = "stockade.backends.linux.supervisor:main"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._mediation = Mediation()
        self._with_overlay: SessionProcess | None = None

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return {**super().lacks(confinement), **self._mediation.lacks()}

    async def socket(self, family: int) -> socket.socket | None:
        with starting():
            process = self._process(Network.PRIVATE)
            # These load while the session process starts.
            from stockade.backends.launcher.host import client, seccomp

            seccomp.refusing_filter(True)
            return await client.borrow_socket(process.channel, family, process.wake)

    async def mount(self, overlay: Overlay) -> int:
        place, upper, work = map(os.fsencode, (overlay.place, overlay.upper, overlay.work))
        lower = [os.fsencode(layer) for layer in overlay.lower]
        return await self._ask(lambda reply_to: MountOverlay(place, lower, upper, work, reply_to))

    async def lend(self, place: str) -> int:
        return await self._ask(lambda reply_to: LendMount(os.fsencode(place), reply_to))

    async def attach(self, place: str, tree: int) -> None:
        at, lent = os.fsencode(place), Descriptor(tree)
        os.close(await self._ask(lambda reply_to: AttachMount(at, lent, reply_to)))

    async def _ask(self, request: Callable[[Descriptor], MountRequest]) -> int:
        """Send the session process a request about its overlay, and return the descriptor."""
        with starting():
            process = self._process(Network.PRIVATE)
            from stockade.backends.launcher.host import client, ruleset

            ruleset.kernel_abi()  # another backend is to serve if no sandbox could be built
            ours, theirs = client.channel()
            with ours:
                with theirs:
                    send_request(process.channel, request(Descriptor(theirs.fileno())))
                handle = await client.answer_with_descriptor(ours, process.wake)
        self._with_overlay = process
        return handle

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        async def build(is_mediated: bool) -> Sandbox:
            process = self._process(confinement.network)
            if self._with_overlay not in (None, process):
                cause = "the process that held the session's files was killed"
                raise Unavailable(cause, "open another session")
            sandbox = self._new_sandbox(confinement, is_mediated)
            await sandbox.build(process, sandbox.plan(confinement), confinement.limits)
            return sandbox

        with starting():
            return await self._mediation.open(confinement, build)

    def _new_sandbox(self, confinement: Confinement, is_mediated: bool) -> "NamespaceSandbox":
        from stockade.backends.linux.sandbox import NamespaceSandbox

        return NamespaceSandbox(confinement, is_mediated=is_mediated)
