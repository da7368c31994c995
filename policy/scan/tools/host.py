"""Describes the part of `HostEnvironment` that this package uses, since that class imports it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from stockade.policy.scan.filesystem import Trail

_XDG_FOLDERS = {
    ".config/": "XDG_CONFIG_HOME",
    ".cache/": "XDG_CACHE_HOME",
    ".local/share/": "XDG_DATA_HOME",
    ".local/state/": "XDG_STATE_HOME",
}


class User(Struct, frozen=True):
    """The home folder and the variables, which are enough to find the user's settings."""

    home: str
    environ: Mapping[str, str]

    def locate(self, place: str) -> str:
        """Return the path of a place in the home folder, which an XDG variable may have moved."""
        for usual, variable in _XDG_FOLDERS.items():
            if place.startswith(usual) and os.path.isabs(moved := self.environ.get(variable, "")):
                return os.path.join(moved, place.removeprefix(usual))
        return os.path.join(self.home, place)


class Host(Protocol):
    """The user's folders and variables. `HostEnvironment` documents each member."""

    @property
    def home(self) -> str: ...

    @property
    def environ(self) -> Mapping[str, str]: ...

    @property
    def own_folders(self) -> tuple[str, ...]: ...

    def credentials(self) -> Iterator[str]: ...

    def locate(self, place: str) -> str: ...

    def trusted(self, entry: str, writable: Sequence[str]) -> Trail | None: ...
