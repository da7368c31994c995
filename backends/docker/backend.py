"""The `docker` backend serves a session in one of two ways, and keeps to the first that it uses.

Usually one container holds the session's loopback, and each sandbox is another. A session that
needs `root`, `sources` or an overlay is passed on to `nested`.
"""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from stockade.backends.interface import (
    OtherSystem,
    Overlay,
    Protection,
    Sandbox,
    Site,
    Unavailable,
    starting,
)
from stockade.backends.launcher.host.fallback import ENFORCED, Mediation
from stockade.policy.confinement import Confinement, Network

if TYPE_CHECKING:
    from stockade.backends.docker.container import Container
    from stockade.backends.docker.engine import Engine
    from stockade.backends.docker.nested import NestedBackend
    from stockade.backends.docker.plan import Mounts

_SAMPLED = (
    "with `root`, `workdir` or an overlay, docker samples the limits on memory and processes; for "
    "hard ones, use the backend linux with a delegated cgroup"
)
_NOT_BOUND = ("/proc", "/sys", "/dev")


class DockerBackend:
    name = "docker"
    enforces = ENFORCED | {"image", "root", "sources"}

    def __init__(self, site: Site) -> None:
        self._site, self._folder = site, f"{site.folder}/docker"
        self._engine: Engine | None = None
        self._network: Container | None = None
        self._turn, self._mediation = trio.Lock(), Mediation()
        self._has_containers = self._is_nested = False
        self._nested: NestedBackend | None = None
        self._passed_in_images: set[tuple[str, str]] = set()

    def expect(self, confinement: Confinement) -> None:
        if confinement.root or confinement.sources:
            self._choose_nested()

    def _choose_nested(self) -> None:
        if self._has_containers:
            raise Unavailable(
                "a session that began in plain containers cannot take on `root` or an overlay",
                "open another session with this policy",
            )
        self._is_nested = True
        self.enforces = self.enforces - {"image"}  # from now on one comes as an overlay

    async def _nested_backend(self) -> "NestedBackend":
        self._choose_nested()
        async with self._turn:
            with starting():
                engine = await self._connected()
            from stockade.backends.docker.nested import NestedBackend

            self._nested = self._nested or NestedBackend(self._site, engine, self._folder)
            return self._nested

    async def mount(self, overlay: Overlay) -> int:
        return await (await self._nested_backend()).mount(overlay)

    async def lend(self, place: str) -> int:
        return await (await self._nested_backend()).lend(place)

    async def attach(self, place: str, tree: int) -> None:
        await (await self._nested_backend()).attach(place, tree)

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        if self._is_nested:
            lacking = self._nested.lacks(confinement) if self._nested else {}
            return {**lacking, Protection.HARD_LIMITS: _SAMPLED}
        info = self._engine.info if self._engine else None
        if info is None or (info.get("MemoryLimit") and info.get("PidsLimit")):
            return self._mediation.lacks()
        remedy = "give the engine the memory and pids cgroup controllers"
        return {Protection.HARD_LIMITS: remedy, **self._mediation.lacks()}

    async def _connected(self) -> "Engine":
        if sys.platform != "linux":
            raise OtherSystem("Linux")
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if self._engine is None:
            from stockade.backends.docker.engine import Engine, socket_path
            from stockade.backends.docker.engine_calls import EngineCalls

            session = os.path.basename(self._site.folder)
            self._engine = await EngineCalls(socket_path()).run(Engine, session)
        return self._engine

    async def _loopback(self) -> "Container":
        async with self._turn:
            engine = await self._connected()
            from stockade.backends.docker import container, plan

            if self._network and _has_gone(self._network.channel):
                await self._drop_loopback()
            if self._network is None:
                image = await engine.calls.run(engine.empty_image, ())
                nothing = plan.Mounts({}, {}, {})
                self._network = await container.start(
                    engine, self._folder, image, "init:hold_loopback", nothing, NetworkMode="none"
                )
            return self._network

    async def socket(self, family: int) -> socket.socket | None:
        if self._is_nested:
            return await (await self._nested_backend()).socket(family)
        with starting():
            self._has_containers = True
            holder = await self._loopback()
            from stockade.backends.launcher.host import client

            return await client.borrow_socket(holder.channel, family, holder.wake)

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        self.expect(confinement)
        if self._is_nested:
            return await (await self._nested_backend()).open(confinement, proxy_port)
        self._has_containers = True
        with starting():
            network = "host"
            if confinement.network is Network.PRIVATE:
                network = f"container:{(await self._loopback()).id}"
            async with self._turn:
                engine = await self._connected()
            lacking = self.lacks(confinement)
            for protection in lacking.keys() & confinement.require:
                cause = f"the policy requires {protection}, which it lacks"
                raise Unavailable(cause, lacking[protection])
            build = functools.partial(self._open, engine, confinement, network)
            return await self._mediation.open(confinement, build)

    async def _open(
        self, engine: "Engine", asked: Confinement, network: str, is_mediated: bool
    ) -> Sandbox:
        from stockade.backends.docker import container, plan
        from stockade.backends.launcher import protocol

        planned = await engine.calls.run(self._plan, engine, asked, is_mediated)
        confinement, image, unset, layout = planned
        lifeline = protocol.Descriptor(self._site.lifeline)
        request = protocol.StartLauncher(
            plan.for_launcher(confinement, is_mediated=is_mediated), container.umask(), lifeline
        )
        limits = (
            {}
            if Protection.HARD_LIMITS in self.lacks(confinement)
            else plan.limit_settings(confinement)
        )
        limits |= plan.device_settings(confinement)
        started = await container.start(
            engine, self._folder, image, "init:launch", layout, unset, NetworkMode=network, **limits
        )
        sandbox = container.DockerSandbox(started, asked, layout, is_mediated)
        try:
            protocol.send_request(started.channel, request)
            await sandbox.wait_until_built()
        except BaseException:
            await sandbox.aclose()
            raise
        return sandbox

    def _plan(
        self, engine: "Engine", asked: Confinement, is_mediated: bool
    ) -> tuple[Confinement, str, list[str], "Mounts"]:
        """Return what to enforce, the image and the names of its variables, and the mounts."""
        from stockade.backends.docker import mount_sources, plan
        from stockade.backends.docker.named_image import NamedImage
        from stockade.backends.launcher.host import path_rules
        from stockade.backends.launcher.host import plan as shared

        entries = [f"/{name}" for name in sorted(os.listdir("/"))] if not asked.private else []
        links = [(path, os.readlink(path)) for path in entries if os.path.islink(path)]
        top_level = [p for p in entries if not os.path.islink(p) and p not in _NOT_BOUND]
        if asked.image and not asked.private:
            raise Unavailable(
                "full-access shows the host's files, not an image's", "remove `image`"
            )
        mounted = confinement = plan.in_container(asked, top_level, engine.sockets())
        if is_mediated:
            confinement = path_rules.mediated(confinement)
            # A container cannot pin a link, which the mediator does.
            pinned = tuple(path for path in confinement.pinned if not os.path.islink(path))
            mounted = replace(shared.unmasked(confinement), pinned=pinned)
        layout = mount_sources.create(mounted, self._folder)
        if not asked.image:
            return confinement, engine.empty_image([*links, *asked.links]), [], layout
        image = NamedImage.find(engine, asked.image)
        image.check(engine, layout.binds, self._passed_in_images)
        own = image.variables
        values = own | dict(confinement.environment) | {k: own[k] for k in own.keys() & {"PATH"}}
        return replace(confinement, environment=tuple(values.items())), image.id, [*own], layout

    async def _drop_loopback(self) -> None:
        if holder := self._network:
            self._network = None
            await holder.kill()
            holder.channel.close()

    async def aclose(self) -> None:
        await self._drop_loopback()
        if self._nested:
            await self._nested.aclose()
        if engine := self._engine:
            await engine.calls.finish()
            with contextlib.suppress(Unavailable):  # a later session removes what is left
                await engine.calls.run(engine.close)


def _has_gone(channel: socket.socket) -> bool:
    try:
        return not channel.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
