"""Checks an image that the policy names, before the launcher is started in it.

The launcher starts before any of Stockade's restrictions, with the workspace mounted. So nothing of
the image may run in it, and nothing of the image may lie over the host's files.
"""

import posixpath
from collections.abc import Collection

from msgspec import Struct

from stockade.backends.docker.engine import Engine
from stockade.backends.docker.python_runtime import HOME
from stockade.backends.interface import Unavailable
from stockade.policy import paths

_PRELOAD = "/etc/ld.so.preload"  # the dynamic loader reads it, whatever it is told
_IS_FOLDER = 1 << 31  # in a mode of Go's
_UNPACK_IT = "use another image, or set `root = true`, with which Stockade unpacks it itself"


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

    def check_files(self, engine: Engine) -> None:
        """Raise Unavailable if the launcher would load code from the image. This blocks."""
        modes = engine.modes_in(self.id, ("/etc", _PRELOAD, HOME))
        if modes.get("/etc", _IS_FOLDER) & _IS_FOLDER:  # a link could lead into the workspace
            modes.pop("/etc", None)
        for path in modes:
            raise Unavailable(
                f"{path} in the image {self.name} could run code before the sandbox is built",
                _UNPACK_IT,
            )

    def check_volumes(self, mounted: Collection[str]) -> None:
        """Raise Unavailable if the engine would put a volume inside one of those mounts.

        It would hide the host's folder there, and what commands wrote in it would be lost. The
        engine makes none where a mount is.
        """
        for path in self.volumes:
            if path not in mounted and (above := paths.holder(path, mounted)):
                cause = f"the volume {path} of the image {self.name} would hide part of {above}"
                raise Unavailable(cause, _UNPACK_IT)
