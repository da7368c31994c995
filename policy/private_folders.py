"""Defines the folders on the host that Stockade makes for a session's commands."""

from collections.abc import Iterable

from msgspec import Struct

from stockade.policy import paths
from stockade.policy.relocation import Relocation


class PrivateFolders(Struct, frozen=True):
    """Host folders that are made for commands. `tmp` and `shm` stand in for /tmp and /dev/shm.

    Those two belong to one session. The home and the cache last for the workspace.
    """

    home: str
    cache: str
    tmp: str
    shm: str
    settings: str = ""
    """A folder of files that the broker writes for commands, which can only read them."""
    stores: tuple[str, ...] = ()
    """More folders that last for the workspace, and that commands may write."""
    stand_ins: tuple[tuple[str, str], ...] = ()
    """Paths on the host, each with a store or a file of `settings` that commands find in its place.
    They grant and forbid nothing, so a backend may ignore them.
    """
    pinned: tuple[str, ...] = ()
    """The links in the home that must stay where they are."""
    variables: tuple[tuple[str, str], ...] = ()
    """The variables that carry the settings of the user's tools."""
    var_tmp: str = ""
    """In a temporary session, the folder that stands in for /var/tmp."""
    relocation: Relocation | None = None
    """Where commands find the session's files, if not at the host's paths. A backend learns of that
    from `Confinement.sources`."""
    writes_image: bool = False
    """Whether commands may change the session's copy of its image."""

    @property
    def shadows(self) -> dict[str, str]:
        """The folders of which the session has its own, each with where that is."""
        more = {"/var/tmp": self.var_tmp} if self.var_tmp else {}
        return {"/tmp": self.tmp, "/dev/shm": self.shm, **more}

    def on_host(self, roots: Iterable[str]) -> dict[str, str]:
        """Return what `rebased` needs to find a relocated path on the host, given the roots."""
        if (relocation := self.relocation) is None:
            return {}
        table = {}
        if relocation.has_image:
            hosts = (root for root in roots if not paths.within(root, relocation.files))
            table = {"/": relocation.files, **self.shadows}
            table |= {path: path for path in (*hosts, "/proc", "/dev")}
        return table | {relocation.workdir: relocation.anchor}

    @property
    def tilde(self) -> str:
        """What `~` means to commands: `home`, unless they may write all of the real one."""
        return dict(self.variables).get("HOME", self.home)

    @property
    def readable(self) -> tuple[str, ...]:
        """The folders that commands may read and not write."""
        return (self.settings,) if self.settings else ()

    @property
    def writable(self) -> tuple[str, ...]:
        """The folders that commands may write at their own paths."""
        return paths.outermost((self.home, self.cache, *self.stores))
