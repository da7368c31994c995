"""This module implements `Backend` for `linux-landlock`, which uses the host's loopback."""

import os
import socket
from collections.abc import Mapping

from stockade.backends.interface import Protection, Sandbox, Site, Unavailable, starting
from stockade.backends.launcher.host.backend import ForkingBackend
from stockade.backends.launcher.host.fallback import ENFORCED
from stockade.policy.confinement import Confinement

_USE_NAMESPACES = "allow unprivileged user namespaces, or use Docker"
_LACKING = {
    Protection.PRIVATE_LOOPBACK: f"commands' servers are on the host's loopback; {_USE_NAMESPACES}",
    Protection.PRIVATE_PROCESSES: f"other processes' names can be seen; {_USE_NAMESPACES}",
    Protection.KERNEL_ENDS_TREE: f"a search finds what to kill; {_USE_NAMESPACES}",
}


class LandlockBackend(ForkingBackend):
    name = "linux-landlock"
    enforces = ENFORCED | {"redirects"}
    _MAIN = "stockade.backends.landlock.supervisor:main"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._registry, self._prefix = f"{site.folder}/sockets", os.urandom(4).hex().encode()

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return _LACKING | dict(super().lacks(confinement))

    async def socket(self, family: int) -> socket.socket | None:
        return None

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        with starting():
            process = self._process(self._site.network)
            from stockade.backends.landlock import plan, sandbox
            from stockade.backends.launcher.host import seccomp

            _check_this_machine()
            seccomp.check_memory_is_readable()
            reads = plan.reads(confinement)
            if confinement.private:
                sandbox.refuse_hidden_programs(plan.in_writable_roots(confinement))
            os.makedirs(self._registry, 0o700, exist_ok=True)
            sandbox.link_the_kept(plan.stand_ins(confinement))
            # The sandbox notes the split folders' times first, so that no later change is missed.
            opened = sandbox.MediatedSandbox(confinement, proxy_port, reads)
            whole = plan.for_mediator(confinement, reads, proxy_port, self._registry, self._prefix)
            await opened.build(process, whole, confinement.limits)
            return opened


def _check_this_machine() -> None:
    if not os.path.isdir("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise Unavailable("/proc does not show this process", "mount /proc for its pid namespace")
