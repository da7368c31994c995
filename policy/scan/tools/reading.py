"""Finds the user's settings files, and reads the allowed part of each."""

import functools
import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from stockade.policy import paths
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools.allowlist import FILES, Keys, SettingsFile
from stockade.policy.scan.tools.filtering import Filter
from stockade.policy.scan.tools.formats import Tree
from stockade.policy.scan.tools.host import Host, User

UNTRUSTED = "a command could have changed it"
LARGEST = 1 << 20


class Source(Struct, frozen=True):
    """A settings file that exists on the host."""

    row: SettingsFile
    place: str
    path: str
    is_above: bool = False
    """Whether it is in a folder above the workspace, and not the user's own file."""


class Reading(Struct, frozen=True):
    """The allowed part of a file, with the lists of `Filter`."""

    tree: Tree = {}
    left_out: Sequence[str] = ()
    scrubbed: Sequence[str] = ()
    certificates: Sequence[str] = ()
    problem: str = ""
    """Why none of the file comes along."""


def sources(host: Host, workspace: str, rows: Sequence[SettingsFile] = FILES) -> Iterator[Source]:
    """Yield the files that tools would read on the host. Of those for one place, the last wins."""
    folders = folders_above(workspace)
    for row in rows:
        own = own_path(User(host.home, host.environ), row)
        if row.place.endswith("*.toml"):
            for name in entries(folder := os.path.dirname(own)):
                if name.endswith(".toml"):
                    yield Source(row, f"{os.path.dirname(row.place)}/{name}", f"{folder}/{name}")
        elif os.path.isabs(own) and os.path.isfile(own):
            yield Source(row, row.place, own)
        for folder in folders if row.above else ():
            for name in row.above:
                if (path := f"{folder}/{name}") != own and os.access(path, os.F_OK):
                    yield Source(row, row.place, path, is_above=True)


def folders_above(workspace: str) -> list[str]:
    """Return the folders above a canonical path from the top down, with `/` as the empty string."""
    return [folder.rstrip("/") for folder in paths.lineage(workspace)][:0:-1]


def entries(folder: str) -> list[str]:
    """Return the sorted names in a folder, or none if it cannot be listed."""
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if error.errno in filesystem.EXHAUSTED:
            raise
        return []


def read(source: Source, host: Host, writable: Sequence[str]) -> Reading:
    """Read a file, unless a command could have written it or aimed a link on the way to it."""
    trail = host.trusted(source.path, writable)
    # A folder above this workspace may have been the workspace of an earlier session. So a file in
    # it brings only its own text: no link's target, no variable's value and no other file.
    is_doubtful = source.is_above and not _is_in_home(source, host)
    if not trail or trail.real in writable or (is_doubtful and trail.links):
        return Reading(problem=UNTRUSTED)
    content = filesystem.read_regular(trail.real, LARGEST)
    if content is None:
        return Reading(problem="it is unreadable or too large")
    allowed = filter_for(source.row.keys, host, writable)
    if is_doubtful:
        allowed = Filter(source.row.keys, host.home, {}, lambda path: False)
    try:
        tree = allowed.apply(parsed(source.row, content))
        source.row.format.render(tree)  # some values can be read and not written
    except (ValueError, RecursionError):  # the error's own text could quote a secret
        return Reading(problem="it could not be parsed")
    return Reading(tree, allowed.left_out, allowed.scrubbed, allowed.certificates)


def filter_for(keys: Keys, host: Host, writable: Sequence[str]) -> Filter:
    def holds_only_certificates(path: str) -> bool:
        if paths.nearest(path, writable):
            return True  # commands have it already, and it is made no root
        trail = host.trusted(path, writable)
        content = trail and filesystem.read_regular(trail.real, 8 * LARGEST)
        return bool(content and b"CERTIFICATE-----" in content and b"PRIVATE KEY" not in content)

    return Filter(keys, host.home, host.environ, holds_only_certificates)


def _is_in_home(source: Source, host: Host) -> bool:
    return source.path.removeprefix(f"{host.home}/") in source.row.above


def own_path(user: User, row: SettingsFile) -> str:
    """Return where the user's own file would be, which a variable may have moved."""
    for moved in row.moved_by:
        variable, slash, rest = moved.partition("/")
        if value := user.environ.get(variable):
            return (user.home + value[1:] if value.startswith("~/") else value) + slash + rest
    return user.locate(row.source or row.place)


@functools.lru_cache(maxsize=32)
def parsed(row: SettingsFile, content: bytes) -> Tree:
    """Parse a file once, although both the policy and the session read it."""
    is_wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    return row.format.parse(text.replace("\r\n", "\n").replace("\r", "\n"))
