"""Serves a `docker` session with `linux` sandboxes, whose session process the engine starts.

A container cannot give `root`, an overlay or a `workdir` to an ordinary user, whose files must stay
their own. So the engine lends only what the machine withholds: the right to make namespaces. The
container's side of this is `lent_namespaces`.
"""

import contextlib
import errno
import os
import resource
import socket
from collections.abc import Callable, Mapping

import trio

from stockade.backends import descriptor_limit, forks
from stockade.backends.docker import container, plan
from stockade.backends.docker.engine import Engine
from stockade.backends.interface import Protection, Sandbox, Site, Unavailable, starting
from stockade.backends.launcher import protocol
from stockade.backends.launcher.host import client, ruleset
from stockade.backends.launcher.host.backend import SessionProcess
from stockade.backends.launcher.protocol import Descriptor, MountRequest
from stockade.backends.launcher.syscalls import Handle
from stockade.backends.linux.backend import LinuxBackend
from stockade.backends.linux.sandbox import NamespaceSandbox
from stockade.policy.confinement import Confinement, Network


class _ContainedProcess(SessionProcess):
    def __init__(self, started: container.Container) -> None:
        super().__init__(started.channel)
        forks.withhold(started.channel.fileno())
        self._container = started

    def _pid(self) -> int:
        return self._container.pid

    def close(self) -> None:
        super().close()
        self._container.abandon()


class NestedBackend(LinuxBackend):
    """This is the `linux` backend, with its session processes in containers."""

    def __init__(self, site: Site, engine: Engine, folder: str) -> None:
        super().__init__(site)
        self._engine, self._folder, self._turn = engine, folder, trio.Lock()

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return self._mediation.lacks()  # and hard limits, which `DockerBackend` adds

    async def socket(self, family: int) -> socket.socket | None:
        await self._have_process(Network.PRIVATE)
        return await super().socket(family)

    async def _ask(self, request: Callable[[Descriptor], MountRequest]) -> int:
        await self._have_process(Network.PRIVATE)
        return await super()._ask(request)

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        await self._have_process(confinement.network)
        return await super().open(self._without_sockets(confinement), proxy_port)

    def _new_sandbox(self, confinement: Confinement, is_mediated: bool) -> NamespaceSandbox:
        without_sockets = self._without_sockets

        class WithoutSockets(NamespaceSandbox):
            async def tighten(self, confinement: Confinement) -> None:
                await super().tighten(without_sockets(confinement))

        return WithoutSockets(confinement, is_mediated=is_mediated)

    def _without_sockets(self, confinement: Confinement) -> Confinement:
        return plan.without_sockets(confinement, self._engine.sockets())

    def _start_process(self, network: Network) -> SessionProcess:
        """Fail, as starting a container takes a wait. `_have_process` has done it beforehand."""
        raise OSError(errno.ESRCH, "its container has ended")

    async def _have_process(self, network: Network) -> None:
        async with self._turn:
            with contextlib.suppress(ProcessLookupError):
                self._process(network)
                return
            with starting():
                self._processes[network] = await self._start_container(network)

    async def _start_container(self, network: Network) -> SessionProcess:
        if self._engine.is_rootless:
            raise Unavailable(
                "a rootless engine has no right to lend for `root`, `workdir` or this `image`",
                "use an engine that runs as root, or allow user namespaces for the backend linux",
            )
        ruleset.kernel_abi()
        started = await container.start(
            self._engine,
            self._folder,
            await self._engine.calls.run(self._engine.empty_image, ()),
            "lent_namespaces:serve",
            plan.Mounts({}, {}, {}),
            starts_as_root=True,
            **plan.lending_settings(os.getuid()),
        )
        process = _ContainedProcess(started)
        try:
            await self._hand_over(started, network)
        except BaseException:
            process.close()
            raise
        return process

    async def _hand_over(self, started: container.Container, network: Network) -> None:
        """Return once the process sees the broker's files and has made its user namespace."""
        is_private = network is Network.PRIVATE
        with contextlib.ExitStack() as stack:
            kinds = ("mnt", "uts", "cgroup", *(() if is_private else ("net",)))
            namespaces = [
                stack.enter_context(Descriptor(os.open(f"/proc/thread-self/ns/{k}", os.O_RDONLY)))
                for k in kinds
            ]
            files = descriptor_limit.original(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            lifeline = Descriptor(self._site.lifeline)
            request = protocol.StartSession(
                namespaces, os.getpid(), is_private, container.umask(), files, lifeline
            )
            protocol.send_request(started.channel, request)
        ready = await client.answer(started.channel, started.wake)
        with Handle(ready.descriptor) as root:
            if ready.pid != started.pid or not os.path.samestat(os.fstat(root), os.stat("/")):
                raise Unavailable(
                    "the container does not see the files and processes that Stockade does",
                    "run Stockade on the engine's own machine, outside any container or chroot",
                )
        started.channel.setblocking(True)  # as any session process's is
        try:
            (await client.borrow_socket(started.channel, socket.AF_INET, started.wake)).close()
        except Unavailable as refusal:
            raise Unavailable(
                f"even in a container, {refusal.cause}",
                "use a kernel with user namespaces, and with user.max_user_namespaces above 0",
            ) from None
