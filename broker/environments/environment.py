"""Holds the files that are a session's own: its temporary workspace, and its copy of an image.

They are at `<session folder>/files`, which is one of two things:

    a folder    if the session has no image and has not been forked by freezing
    a link      to the broker's descriptor for an overlay, which the backend has mounted in a
                namespace of its own. Through it the broker works as it does on any folder.

An overlay's layers are the image's, the frozen ones, and an upper folder that takes all changes.
To fork, the upper folder is frozen, and each side gets a new one. That takes a new mount, so it is
done only while nothing runs. Otherwise the upper folder is copied. A frozen layer stays in the
folder of the session that made it, and that folder stays until the last fork has closed.
"""

import contextlib
import os
import stat
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.backends.interface import Layered, Overlay, Unavailable, starting
from stockade.broker.result import Result
from stockade.broker.storage import folders
from stockade.broker.storage.session_folders import SessionFolders
from stockade.policy import defaults, paths
from stockade.policy.errors import PolicyError
from stockade.policy.escaping import printable
from stockade.policy.model import Policy
from stockade.policy.relocation import Relocation
from stockade.policy.scan import filesystem

if TYPE_CHECKING:
    from stockade.broker.environments.images.store import Image

MAX_FROZEN_LAYERS = 200
"""Past this a fork copies, since the kernel allows 500 layers and each one slows a look-up."""
_STICKY = 0o777 | stat.S_ISVTX


class Sandboxes(Protocol):
    """The session's pool, as its environment sees it."""

    async def with_layers(self, use: Callable[[Layered], Awaitable[None]], is_needed: bool) -> None:
        """Call `use` with the first backend for which it works, and keep that for the session."""

    async def close_idle(self) -> None:
        """Destroy the warm sandboxes."""


class Layers(Struct, frozen=True):
    """The part of an overlay that never changes, and that forks share."""

    image: "Image | None" = None
    frozen: tuple[str, ...] = ()


class Environment:
    """Brings one session's files into being, and gives copies of them to its forks."""

    def __init__(
        self,
        session: SessionFolders,
        sandboxes: Sandboxes,
        policy: Callable[[], Policy],
        on_mount: Callable[[], None],
        parent: "Environment | None",
    ) -> None:
        """`on_mount` is called when the files have been mounted anew, so that no earlier watch on
        them hears of changes. `parent` is the parent session's, whose files a child shares."""
        self._session, self._sandboxes, self._policy = session, sandboxes, policy
        self._on_mount, self._parent, self._is_closed = on_mount, parent, False
        self._turn = trio.Lock()
        self.in_place = trio.Lock()
        """The files are not mounted anew, and so gone for a moment, while another holds this."""
        self._layers, self._upper, self._count = Layers(), "", 0
        self._backend: Layered | None = None
        """The one that has mounted the overlay."""
        self._handle = -1
        self._made_for: tuple[str | None] | None = None
        """The `image` for which the files were made, once they have been."""
        self.notices: list[str] = []
        self.seed: str | None = None
        """The folder from which the workspace has yet to be filled."""
        session.on_removal(self._let_go)

    @property
    def is_overlay(self) -> bool:
        return self._backend is not None

    @property
    def is_ready(self) -> bool:
        """Whether the files are there for the present policy, and no fork is being made."""
        return self._made_for == (self._policy().image,) and not self._turn.locked()

    async def make(self) -> None:
        """Make the files unless they are there, after any fork that is under way.

        Raises Unavailable if no backend can give the image, and PolicyError for a bad seed. After
        Unavailable it can be called again.
        """
        async with self._turn:
            if self._made_for == ((policy := self._policy()).image,):
                return
            with starting():
                if self._parent:
                    await self._share(self._parent)
                elif policy.image or self.is_overlay:
                    await self._mount_image(policy)
                elif policy.workdir:
                    self._relocate(policy.workdir)
            if seed := self.seed:
                from stockade.broker.environments import seeding

                host = self._session.host
                self.notices += await trio.to_thread.run_sync(seeding.fill, policy, seed, host)
                self.seed = None
            self._made_for = (policy.image,)

    def complete(self, result: Result) -> None:
        """Add the notices that are due, and put a result's paths as commands know them."""
        if self.notices:
            result.notices, self.notices = [*self.notices, *result.notices], []
        if relocation := self._session.relocation:
            seen = relocation.for_commands
            result.message = relocation.shown(result.message)
            result.notices = [relocation.shown(notice) for notice in result.notices]
            result.denials = [
                replace(
                    each, resource=seen(each.resource), folder=each.folder and seen(each.folder)
                )
                if each.resource.startswith("/")
                else each
                for each in result.denials
            ]

    def check_change(self, old: Policy, new: Policy) -> None:
        """Raise PolicyError if a new policy would need other files than the session has."""
        if new.workdir != old.workdir:
            raise PolicyError("A session's `workdir` cannot change; open another session.")
        if new.image != old.image and old.is_temporary and (self.is_overlay or new.root):
            raise PolicyError("This session's files lie in its `image`, which cannot change.")
        if self._session.relocation and not new.has_defaults:
            raise PolicyError("full-access shows the host's files, and not this session's own.")

    async def _share(self, parent: "Environment") -> None:
        """Give a child session its parent's overlay, if that has one."""
        sandboxes = self._sandboxes
        await parent.make()
        async with parent._turn:
            relocation, lender = parent._session.relocation, parent._backend
            if relocation and lender:

                async def attach(backend: Layered) -> None:
                    with folders.closing(await lender.lend(relocation.mount)) as tree:
                        await backend.attach(relocation.mount, tree)
                    self._backend = backend

                await sandboxes.close_idle()
                await sandboxes.with_layers(attach, True)
            self._session.relocation = relocation and replace(relocation, is_shared=True)
            self._session.variables = parent._session.variables

    async def _mount_image(self, policy: Policy) -> None:
        """Mount a fresh overlay of the image, unless the backend can give images in its own way."""
        reference, session, sandboxes = policy.image, self._session, self._sandboxes
        if reference is None:
            raise Unavailable("a session that had an `image` needs one", "open another session")
        if not policy.has_defaults:
            raise Unavailable(
                "full-access shows the host's files, not an image's", "remove `image`"
            )
        if self._made_for and policy.is_temporary:  # its workspace is in use, and is no overlay
            return

        async def mount(backend: Layered) -> None:
            from stockade.broker.environments import furnishing
            from stockade.broker.environments.images import store

            image = await trio.to_thread.run_sync(store.resolve, reference, session.host)
            session.on_removal(image.release)
            await sandboxes.close_idle()
            async with self.in_place:
                await self._mount(backend, Layers(image))
                if not os.path.islink(session.files):
                    folders.remove_tree(session.files)
                self._link()
                relocation = self._relocate(None)
                needed = {"/tmp": _STICKY, "/var/tmp": _STICKY, "/etc": 0o755}
                if policy.is_temporary:
                    needed |= {defaults.image_home(policy.root): 0o700, relocation.workdir: 0o755}
                furnishing.make_folders(session.files, needed)
            furnishing.furnish(session.files, defaults.image_home(False))
            self.notices += (*image.notices, *_rules_that_miss_the_image(policy, session.files))

        is_needed = bool(policy.root or policy.workdir or reference.startswith("/"))
        await sandboxes.with_layers(mount, is_needed or self.is_overlay)

    def _relocate(self, workdir: str | None) -> Relocation:
        """Tell the session where commands and the backend find the files."""
        session, image, policy = self._session, self._layers.image, self._policy()
        mount = session.mount if self.is_overlay else ""
        relocation = Relocation(session.files, policy.anchor, policy.anchor, mount, bool(image))
        if image and policy.is_temporary:
            workdir = policy.anchor.removeprefix(session.files)
        session.relocation = relocation = replace(relocation, workdir=workdir or policy.anchor)
        session.variables = image.variables if image else ()
        return relocation

    def _new_layer(self) -> str:
        self._count += 1
        os.makedirs(layer := f"{self._session.folder}/layers/{self._count}", 0o755)
        return layer

    async def _mount(self, backend: Layered, layers: Layers, upper: str = "") -> None:
        """Mount an overlay in place of any earlier one, and point the broker's descriptor at it."""
        session, upper = self._session, upper or self._new_layer()
        os.makedirs(session.mount, exist_ok=True)
        if self._handle >= 0:  # the kernel keeps the earlier overlay while this is open
            self._take(os.open(session.mount, os.O_PATH))
        lower = (*(layers.image.layers if layers.image else ()), *layers.frozen)
        self._take(await backend.mount(Overlay(session.mount, lower, upper, self._new_layer())))
        self._backend, self._layers, self._upper = backend, layers, upper
        self._on_mount()

    def _take(self, handle: int) -> None:
        """Own a descriptor, under the number that the link names."""
        if self._handle < 0:
            self._handle = handle
        else:
            os.dup2(handle, self._handle, inheritable=False)
            os.close(handle)

    def _link(self) -> None:
        filesystem.MOUNT_LINKS.add(self._session.files)
        with contextlib.suppress(FileExistsError):
            os.symlink(f"/proc/{os.readlink('/proc/self')}/fd/{self._handle}", self._session.files)

    async def copy_into(self, fork: "Environment", is_idle: Callable[[], bool]) -> None:
        """Give a new session a copy of the files. This session's actions wait meanwhile.

        `is_idle` says whether nothing at all has the files in use. Raises Unavailable.
        """
        from stockade.broker.environments.copying import copy_tree

        await self.make()
        async with self._turn:
            if self._is_closed:
                raise trio.ClosedResourceError("The session that this would come from is closed.")
            session, policy, is_frozen = self._session, self._policy(), False
            workdir = session.relocation.workdir if session.relocation else policy.anchor
            if len(self._layers.frozen) < MAX_FROZEN_LAYERS and policy.has_defaults and is_idle():
                with trio.CancelScope(shield=True):
                    async with self.in_place:
                        is_frozen = await self._freeze(workdir)
            layers, source, target = self._layers, session.files, fork._session.files
            if is_overlay := self.is_overlay:
                fork._session.on_removal(session.hold())
                source, target = self._upper, fork._new_layer()
            if not is_frozen:
                with copying():
                    await trio.to_thread.run_sync(lambda: copy_tree(source, target, is_own=True))

        async def mount(backend: Layered) -> None:
            await fork._mount(backend, layers, target)
            folders.remove_tree(fork._session.files)
            fork._link()
            fork._relocate(workdir)

        async def relocate(backend: Layered) -> None:
            fork._relocate(workdir)

        if is_overlay:
            with starting():
                await fork._sandboxes.with_layers(mount, True)
        elif policy.workdir:
            fork._relocate(workdir)
        elif policy.has_defaults:
            with contextlib.suppress(Unavailable):  # the fork's workspace has its own path then
                await fork._sandboxes.with_layers(relocate, policy.root)
        fork.seed, fork._made_for = None, self._made_for

    async def _freeze(self, workdir: str) -> bool:
        """Make all the files lower layers. Return False if the backend has no overlays."""
        session, layers, sandboxes = self._session, self._layers, self._sandboxes
        if backend := self._backend:
            if os.listdir(self._upper):
                await sandboxes.close_idle()
                with starting():
                    frozen = (*layers.frozen, self._upper)
                    await self._mount(backend, replace(layers, frozen=frozen))
            return True

        async def mount(backend: Layered) -> None:
            await sandboxes.close_idle()
            await self._mount(backend, Layers(frozen=(session.files,)))
            os.rename(session.files, layer := self._new_layer())
            self._layers = Layers(frozen=(layer,))
            self._link()
            self._relocate(workdir)

        with contextlib.suppress(Unavailable):
            policy = self._policy()
            await sandboxes.with_layers(mount, bool(policy.root or policy.workdir))
        return self.is_overlay

    async def stop_forking(self) -> None:
        """Wait for a fork that is being made, and refuse any later one."""
        self._is_closed = True
        async with self._turn:
            pass

    def close(self) -> None:
        """Let go of the overlay. Its layers go when the session's folder does."""
        if self._handle >= 0:
            with contextlib.suppress(OSError):
                os.unlink(self._session.files)
            filesystem.MOUNT_LINKS.discard(self._session.files)
            os.close(self._handle)
            self._handle = -1

    def _let_go(self) -> None:
        """Open the folders that the kernel keeps closed, so that they can be removed."""
        for number in range(1, self._count + 1):
            work = f"{self._session.folder}/layers/{number}/work"
            with contextlib.suppress(OSError):
                if os.lstat(work).st_mode == stat.S_IFDIR:
                    os.chmod(work, 0o700)


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """Turn an OSError that is raised while a fork's files are copied into `Unavailable`."""
    try:
        yield
    except OSError as error:
        where = printable(error.filename or ".")
        cause = f"the files could not be copied ({error.strerror}: {where})"
        raise Unavailable(cause, "make room on the disk, or remove that") from None


def _rules_that_miss_the_image(policy: Policy, files: str) -> Sequence[str]:
    """Return a notice for each restriction that seems to be meant for the image's own files."""
    return [
        f"`{key}` names {pattern.base} on the host, and does not apply to the image's own files."
        for key in ("read_only", "hide", "deny")
        for pattern in getattr(policy, key)
        if not paths.nearest(pattern.base, policy.readable)
        and os.path.lexists(files + pattern.base)
    ]
