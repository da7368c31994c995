"""Checks an image that the policy names, before the launcher is started in it.

The launcher starts before any of Stockade's restrictions, with the workspace mounted. So nothing of
the image may run in it, and nothing of the image may lie over the host's files.
"""

import posixpath
from collections.abc import Collection
from typing import NoReturn

from msgspec import Struct

from stockade.backends.docker.engine import Engine
from stockade.backends.docker.python_runtime import HOME
from stockade.backends.interface import Unavailable
from stockade.policy import paths

_PRELOAD = "/etc/ld.so.preload"  # the dynamic loader reads it, whatever it is told
_IS_FOLDER, _IS_LINK = 1 << 31, 1 << 27  # in a mode of Go's


class NamedImage(Struct, frozen=True):
    name: str
    id: str
    variables: dict[str, str]
    volumes: list[str]

    @classmethod
    def find(cls, engine: Engine, name: str) -> "NamedImage":
        """Return the image, which is pulled if it is missing. This blocks."""
        details = engine.details_of(name)
        settings = details["Config"] or {}
        return cls(
            name,
            details["Id"],
            dict(entry.partition("=")[::2] for entry in settings.get("Env") or ()),
            [posixpath.normpath(f"/{path.lstrip('/')}") for path in settings.get("Volumes") or ()],
        )

    def check(self, engine: Engine, mounted: Collection[str], passed: set[tuple[str, str]]) -> None:
        """Raise Unavailable unless the launcher can start in the image with those mounts.

        `passed` remembers the paths that were looked at in each image. This blocks.
        """
        taken = {*mounted, HOME, "/proc", "/dev"}
        # The engine makes no volume where a mount is, and /dev/shm holds nothing of the host.
        volumes = {path for path in self.volumes if path not in (*mounted, "/dev/shm")}
        for path in sorted(volumes):
            if above := paths.nearest(path, taken):
                self._refuse(f"the volume {path}, which would hide part of {above}")
        outermost = (path for path in mounted if not paths.holder(path, taken))
        places = {(self.id, path) for path in (*outermost, *volumes, _PRELOAD)} - passed
        if not places:
            return
        with engine.looking_into(self.id) as mode_of:
            for _, path in sorted(places):
                # A link could lead a mount over /etc or Stockade's code, or /etc into a mount.
                for step in reversed([*paths.lineage(path)]):
                    if (mode := mode_of(step) or 0) & _IS_LINK:
                        self._refuse(f"a link at {step}, which could lead {path} elsewhere")
                    if not mode & _IS_FOLDER:
                        break
            for path in (_PRELOAD, HOME):
                if mode_of(path) is not None:
                    self._refuse(f"{path}, which could run code before the sandbox is built")
        passed |= places

    def _refuse(self, what: str) -> NoReturn:
        raise Unavailable(
            f"the image {self.name} has {what}",
            "use another image, or set `root = true`, with which Stockade unpacks it itself",
        )
