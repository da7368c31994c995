"""Chooses a session's backend, and keeps its idle sandboxes warm for the next command."""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.backends import forks, registry
from stockade.backends.interface import (
    Adapting,
    Backend,
    Layered,
    OtherSystem,
    Sandbox,
    Site,
    Unavailable,
    lacking,
    unknown_fields,
)
from stockade.broker.commands import building
from stockade.broker.commands.pipes import Pipes
from stockade.broker.environments.relocating import relocated
from stockade.broker.network import proxy_env
from stockade.broker.network.gateway import Gateway, ProxyPort, can_redirect
from stockade.broker.storage import folders
from stockade.policy.confinement import Confinement
from stockade.policy.scan.environment import HostEnvironment

T = TypeVar("T")

IDLE_SECONDS = 60
_KEYS = {"sources": "workdir"}
"""The policy keys behind the fields of a Confinement that have another name."""


class PooledSandbox(Struct):
    """A sandbox, with the pipes and the proxy port that belong to it for as long as it lasts."""

    sandbox: Sandbox
    backend: str
    confinement: Confinement
    pipes: Pipes
    proxy: ProxyPort
    own_folder: str = ""
    """A folder of files for its commands to read, if the Confinement has none for that."""
    has_fixed_services: bool = False
    """Whether it reaches the host's services directly, and cannot be relied on to give one up."""
    cpu_seconds: float = 0
    """What its commands have used so far."""
    idle_since: float = 0

    async def tighten(self, confinement: Confinement) -> None:
        """Apply a newer Confinement while a command runs, as `Sandbox.tighten` does."""
        await self.sandbox.tighten(_extended(confinement, self.proxy, self.own_folder))

    async def aclose(self) -> None:
        try:
            await self.sandbox.aclose()
        finally:
            self.pipes.close()
            self.proxy.close()
            if self.own_folder:
                folders.remove_tree(self.own_folder)


def _extended(confinement: Confinement, proxy: ProxyPort, own_folder: str) -> Confinement:
    """Return what the backend is given: the Confinement in commands' own paths, with the listeners
    and the folder that were made for its sandbox."""
    if proxy.redirects:
        redirects = tuple((*service, each.port) for service, each in proxy.redirects.items())
        confinement = replace(confinement, redirects=redirects)
    if own_folder:
        confinement = replace(confinement, readable=(*confinement.readable, own_folder))
    return relocated(confinement)


class Pool:
    """The first backend that builds a sandbox serves the session from then on.

    Commands share /tmp and a loopback only within one backend, so a later refusal is passed on,
    and no other backend is tried.
    """

    def __init__(
        self,
        choice: str,
        site: Site,
        host: HostEnvironment,
        gateway: Gateway,
        nursery: trio.Nursery,
    ) -> None:
        """`choice` is a backend's name, or `auto`."""
        self._host = host
        self._choice, self._site, self.gateway, self._nursery = choice, site, gateway, nursery
        self._backends: dict[str, Backend] = {}
        self._idle: list[PooledSandbox] = []
        self._chosen: str | None = None
        self._choosing = trio.Lock()
        nursery.start_soon(self._retire_the_idle)

    def prepare(self) -> None:
        """Let the likely backend start its helpers while the broker does other work."""
        if not self._backends:
            with contextlib.suppress(Unavailable):  # `take` reports it
                self._backend(next(registry.names()) if self._choice == "auto" else self._choice)

    async def take(self, confinement: Confinement, *, may_be_warm: bool) -> PooledSandbox:
        """Return a sandbox that enforces the Confinement, or raise Unavailable.

        The caller closes it, or hands it to `keep_warm`.
        """
        await self.gateway.prepare_for_command()
        while may_be_warm and self._idle:
            pooled = self._idle.pop()
            is_current = pooled.confinement is confinement or pooled.confinement == confinement
            if is_current and pooled.pipes.reset() and self.gateway.is_current(pooled.proxy):
                pooled.confinement = confinement
                return pooled
            self._nursery.start_soon(pooled.aclose)
        if self._chosen is None:
            async with self._choosing:
                if self._chosen is None:
                    return await self._open_first(confinement)
        return await self._open_first(confinement)

    def keep_warm(self, pooled: PooledSandbox) -> None:
        pooled.idle_since = trio.current_time()
        self._idle.append(pooled)

    async def choose(self, confinement: Confinement) -> Backend:
        """Return the session's backend. If none is chosen yet, build a sandbox to find out."""
        if self._chosen is None:
            self.keep_warm(await self.take(confinement, may_be_warm=False))
        return self._backend(self._chosen or self._choice)

    async def _retire_the_idle(self) -> None:
        while True:
            await trio.sleep(IDLE_SECONDS / 4)
            while self._idle and trio.current_time() - self._idle[0].idle_since >= IDLE_SECONDS:
                await self._idle.pop(0).aclose()

    async def _open_first(self, confinement: Confinement) -> PooledSandbox:
        """Build a sandbox with the first candidate that can enforce all of the Confinement."""

        async def build(name: str) -> PooledSandbox:
            async with building.turn():
                pooled = await self._open(self._backend(name), confinement)
            self._chosen = name
            return pooled

        return await self._with_first(build)

    async def with_layers(self, use: Callable[[Layered], Awaitable[None]], is_needed: bool) -> None:
        """Call `use` with the first candidate that has overlays and for which it works.

        Unless `is_needed`, nothing is done once a backend is reached that gives images in a way of
        its own. Raises Unavailable.
        """

        async def attempt(name: str) -> None:
            backend = self._backend(name)
            has_own_images = "image" in getattr(backend, "enforces", ())
            if has_own_images and not is_needed:
                return
            if not isinstance(backend, Layered):
                raise Unavailable("it cannot give this `image`", "use the backend linux or docker")
            async with building.turn():
                if not has_own_images and (trial := await backend.socket(socket.AF_INET)):
                    trial.close()  # one that cannot run here has refused before any work is done
            await use(backend)
            self._chosen = name

        async with self._choosing:
            await self._with_first(attempt)

    async def close_idle(self) -> None:
        """Destroy the warm sandboxes."""
        while self._idle:
            await self._idle.pop().aclose()

    async def _with_first(self, attempt: Callable[[str], Awaitable[T]]) -> T:
        """Try each candidate's name in turn. If all raise Unavailable, raise one for them all."""
        choice, refusals = self._chosen or self._choice, dict[str, Unavailable]()
        for name in registry.names() if choice == "auto" else [choice]:
            try:
                return await attempt(name)
            except Unavailable as refusal:
                refusals[name] = refusal
        causes = "; ".join(f"{name}: {refusal.cause}" for name, refusal in refusals.items())
        remedy = min(refusals.values(), key=lambda each: isinstance(each, OtherSystem)).remedy
        if choice != self._choice:
            remedy += " (a session keeps its first backend, and a new session chooses again)"
        raise Unavailable(f"no backend can enforce this policy ({causes})", remedy)

    async def _open(self, backend: Backend, confinement: Confinement) -> PooledSandbox:
        if isinstance(backend, Adapting):
            backend.expect(relocated(confinement))
        fields = unknown_fields(backend, relocated(confinement))
        if unknown := ", ".join(f"`{_KEYS.get(field, field)}`" for field in fields):
            remedy = f"use a backend that enforces {unknown}, or remove that from the policy"
            raise Unavailable(f"it does not enforce {unknown}", remedy)
        for protection, remedy in (
            lacking(backend, confinement).items() if confinement.require else ()
        ):
            if protection in confinement.require:
                raise Unavailable(f"the policy requires {protection}, which it lacks", remedy)
        with contextlib.ExitStack() as undo:
            undo.callback((proxy := await self.gateway.open_port(backend, confinement)).close)
            undo.callback((pipes := Pipes()).close)
            port, own_folder = proxy.listener.port, ""
            whole = proxy_env.with_proxy(confinement, port, proxy.token)
            if proxy.trusts_authority:
                if not (folder := confinement.private.settings if confinement.private else ""):
                    os.mkdir(own_folder := f"{self._site.folder}/trust-{os.urandom(4).hex()}")
                    undo.callback(folders.remove_tree, own_folder)
                whole = await trio.to_thread.run_sync(self._trusting, whole, folder or own_folder)
            with forks.by_backend():
                sandbox = await backend.open(_extended(whole, proxy, own_folder), port)
            undo.pop_all()
        is_fixed = proxy.is_on_host and not can_redirect(backend)
        return PooledSandbox(sandbox, backend.name, confinement, pipes, proxy, own_folder, is_fixed)

    def _trusting(self, confinement: Confinement, folder: str) -> Confinement:
        """Return the Confinement with the variables that make programs trust the authority."""
        from stockade.broker.network import trust

        authority, policy = self.gateway.authority, self.gateway.policy
        assert authority
        added = trust.install(folder, authority.certificate, confinement, policy, self._host)
        values = dict(confinement.environment) | added
        return replace(confinement, environment=tuple(values.items()))

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:
            with forks.by_backend():
                self._backends[name] = registry.load(name)(self._site)
        return self._backends[name]

    async def aclose(self) -> None:
        await self.close_idle()
        while self._backends:
            await self._backends.popitem()[1].aclose()
