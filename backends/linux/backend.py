"""This module implements `Backend` for `linux`. A sandbox is tightened by adding mounts."""

import socket
from collections.abc import Mapping

from stockade.backends.interface import Protection, Sandbox, Site, starting
from stockade.backends.launcher.host.backend import ForkingBackend
from stockade.backends.launcher.host.fallback import ENFORCED, Mediation
from stockade.policy.confinement import Confinement, Network


class LinuxBackend(ForkingBackend):
    name = "linux"
    enforces = ENFORCED | {"root"}
    _MAIN = "stockade.backends.linux.supervisor:main"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._mediation = Mediation()

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return {**super().lacks(confinement), **self._mediation.lacks()}

    async def socket(self, family: int) -> socket.socket | None:
        with starting():
            process = self._process(Network.PRIVATE)
            # These load while the session process starts.
            from stockade.backends.launcher.host import client, seccomp

            seccomp.refusing_filter(True)
            return await client.borrow_socket(process.channel, family)

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        async def build(is_mediated: bool) -> Sandbox:
            process = self._process(confinement.network)
            from stockade.backends.linux.sandbox import NamespaceSandbox

            sandbox = NamespaceSandbox(confinement, is_mediated=is_mediated)
            await sandbox.build(process, sandbox.plan(confinement), confinement.limits)
            return sandbox

        with starting():
            return await self._mediation.open(confinement, build)
