"""The Confinement: all that a backend is told, and how a policy compiles to it."""

import os
from enum import StrEnum

from msgspec import Struct

from stockade.policy import defaults, paths
from stockade.policy.model import Limits, Policy
from stockade.policy.survey import HARD, HIDING, Survey


class Network(StrEnum):
    PRIVATE = "private"
    """The session's own loopback, and nothing else."""
    OPEN = "open"


class Access(StrEnum):
    READ = "read"
    WRITE = "write"
    NONE = "none"


class PrivateFolders(Struct, frozen=True):
    """Host folders that belong to one session. `tmp` and `shm` stand in for /tmp and /dev/shm."""

    home: str
    cache: str
    tmp: str
    shm: str


class Widening(Struct, frozen=True):
    """What grants add for one command."""

    read: frozenset[str] = frozenset()
    write: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.read or self.write)


class Confinement(Struct, frozen=True, cache_hash=True, kw_only=True):
    """Every path is canonical and exists, but for `reserved`. The deepest entry that holds a path
    says what may be done with it, and a path that none holds is out of reach."""

    readable: tuple[str, ...]
    writable: tuple[str, ...]
    read_only: tuple[str, ...]
    """Readable, in a writable root. It cannot be changed, renamed or removed."""
    hidden: tuple[str, ...]
    """Neither readable nor changeable, in a root."""
    pinned: tuple[str, ...] = ()
    """Folders and links that must stay where they are. What is in them is not affected."""
    reserved: tuple[str, ...] = ()
    """Names that do not exist and should not be created. The broker quarantines any that is."""
    reserved_patterns: tuple[str, ...] = ()
    """The same as regular expressions over whole paths. What matches today is listed above."""
    links: tuple[tuple[str, str], ...] = ()
    """Links outside the roots, with their targets, through which roots can be named."""
    private: PrivateFolders | None = None
    """None where the host's own home, /tmp and /dev are to be used."""
    network: Network = Network.PRIVATE
    environment: tuple[tuple[str, str], ...] = ()
    limits: Limits = Limits()
    observe: bool = True
    stamp: int = 0
    """Differs once the host has replaced one of the paths."""

    def access(self) -> dict[str, Access]:
        """The four lists of paths as one table."""
        return (
            dict.fromkeys(self.readable, Access.READ)
            | dict.fromkeys(self.writable, Access.WRITE)
            | dict.fromkeys(self.read_only, Access.READ)
            | dict.fromkeys(self.hidden, Access.NONE)
        )


def compile_policy(
    policy: Policy, survey: Survey, private: PrivateFolders | None, widening: Widening
) -> Confinement:
    writable = {*policy.write, *survey.write, *widening.write}
    readable = {*policy.read, *policy.system, *survey.read, *widening.read, *writable}
    mine = {private.home, private.cache} if private else set()
    missing = set(survey.missing.values())
    table: dict[str, Access] = {}
    for path in sorted(readable | survey.protected.keys()):
        access = _access(path, survey, readable, writable, widening)
        if path not in missing and (path in survey.protected or os.path.lexists(path)):
            table[path] = access

    def above(path: str) -> Access:
        holder = paths.nearest(os.path.dirname(path), table) if path != "/" else None
        return table[holder] if holder else Access.NONE

    changes = {path: access for path, access in table.items() if access is not above(path)}

    def of(access: Access) -> list[str]:
        return [path for path, other in changes.items() if other is access]

    reserved = [
        path
        for path in sorted(missing)
        if above(path) is Access.WRITE and survey.reserves(path, widening.write)
    ]
    steps = {policy.workspace}
    for path in survey.protected.keys() & {*changes, *reserved}:
        steps |= survey.steps[path]
    for path in (policy.workspace, *changes):
        steps.update(paths.lineage(path))
    pinned = [s for s in sorted(steps) if s not in changes and above(s) is Access.WRITE]
    return Confinement(
        readable=tuple(p for p in of(Access.READ) if above(p) is Access.NONE),
        writable=(*of(Access.WRITE), *sorted(mine)),
        read_only=tuple(p for p in of(Access.READ) if above(p) is Access.WRITE),
        hidden=tuple(of(Access.NONE)),
        pinned=tuple(pinned),
        reserved=tuple(reserved),
        reserved_patterns=tuple(p.regex.pattern for p in policy.deny + policy.read_only if p.glob),
        links=tuple(link for link in policy.links if not paths.nearest(link[0], changes)),
        private=private,
        network=Network.PRIVATE if policy.has_defaults else Network.OPEN,
        environment=_environment(policy, private),
        limits=policy.limits,
        observe=policy.observe,
        stamp=survey.stamp,
    )


def _access(
    path: str, survey: Survey, readable: set[str], writable: set[str], widening: Widening
) -> Access:
    """A grant lifts the protections at and above its own path, and none beneath it."""
    may_read = may_write = lifted_read = lifted_write = False
    stops_read = stops_write = False
    for step in paths.lineage(path):
        may_read |= step in readable
        may_write |= step in writable
        lifted_write |= step in widening.write
        lifted_read |= step in widening.read or lifted_write
        for rule in survey.protected.get(step, ()):
            stops_read |= rule in HIDING and (rule in HARD or not lifted_read)
            stops_write |= rule in HARD or not lifted_write
    if stops_read or not may_read:
        return Access.NONE
    return Access.WRITE if may_write and not stops_write else Access.READ


def _environment(policy: Policy, private: PrivateFolders | None) -> tuple[tuple[str, str], ...]:
    # A root can be a mount point, at which git would stop looking for its repository.
    values = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    if os.getuid() == 0:  # without capabilities, root cannot give files away
        values["TAR_OPTIONS"] = "--no-same-owner"
    if private:
        values["HOME"] = private.home
        values["XDG_CACHE_HOME"] = private.cache
        for name, folder in defaults.CACHE_VARIABLES.items():
            values[name] = f"{private.cache}/{folder}"
    return tuple((values | dict(policy.env)).items())
