"""Relates the paths that commands use to the host's, where a session has a `workdir` or an image.

The broker scans, decides and records in the host's paths. A path is translated only where it
crosses to or from commands: in an action's arguments, in a Confinement, and in a result.
"""

from collections.abc import Mapping

from msgspec import Struct

from stockade.policy import paths


def rebased(path: str, table: Mapping[str, str]) -> str:
    """Replace the longest start of a path that is a key of `table` with that key's value."""
    if (old := paths.nearest(path, table)) is None:
        return path
    return (table[old].rstrip("/") + path.removeprefix(old.rstrip("/"))).rstrip("/") or "/"


class Relocation(Struct, frozen=True):
    """Where a session's own files are, for the broker, for commands and for the backend."""

    files: str
    """The folder, or the link to a mount, through which the broker reaches them."""
    anchor: str
    """The topmost session's workspace. It lies in `files` if it is temporary."""
    workdir: str
    """Where commands find `anchor`."""
    mount: str = ""
    """Where the backend has `files`, if that is an overlay which it has mounted."""
    has_image: bool = False
    """Whether `files` is an image's root, which commands find at `/`."""
    is_shared: bool = False
    """Whether they are a parent session's, so that the image cannot be changed."""

    def for_commands(self, path: str) -> str:
        """Return the path by which commands know one of the host's."""
        image = {self.files: "/"} if self.has_image else {}
        return rebased(path, image | {self.anchor: self.workdir})

    def in_workspace(self, path: str) -> str:
        """Return the host's path for one in `workdir`. Any other is returned as it is."""
        return rebased(path, {self.workdir: self.anchor})

    def for_backend(self, path: str) -> str:
        """Return the path at which the backend finds one of the broker's."""
        return rebased(path, {self.files: self.mount or self.files})

    def shown(self, text: str) -> str:
        """Return a message with the paths in it as commands know them."""
        text = text.replace(self.anchor, self.workdir)
        return text.replace(f"{self.files}/", "/") if self.has_image else text
