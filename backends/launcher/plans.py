"""A plan is the broker's complete description of one sandbox, as the helper processes get it.

Plans are plain data. The broker computes them from a Confinement, and the helpers apply them
without deciding anything. They are part of the protocol: to add a field, declare it here, fill it
in where mypy then asks for it, and increase `protocol.VERSION`.
"""

import os
from enum import Enum, auto
from typing import NamedTuple

from stockade.backends.launcher.path_table import PathTable, StandIns

DRAFT_DESCRIPTORS = range(944, 960)
"""The descriptors whose closing and duplication are trapped. See `mediator.git_files`."""
DATAGRAM_DESCRIPTORS = range(960, 1024)
"""The descriptors on which a mediated command's every way of sending is trapped. The filter tests
them with a mask, so their number is a power of two, and divides the first."""


class LookupCall(NamedTuple):
    """Where a call that only looks at a path has its arguments, each given by its index."""

    path: int
    follows: bool | int
    """Whether it follows a last link, or else the flags that say so."""
    answer: int | None = None
    """The buffer that it fills."""
    size: int = 0
    """That buffer's size in bytes. If this is 0, the argument after the buffer gives it."""


_STAT_SIZE = 128 if os.uname().machine == "aarch64" else 144
LOOKUPS = {
    "stat": LookupCall(0, True, 1, _STAT_SIZE),
    "lstat": LookupCall(0, False, 1, _STAT_SIZE),
    "newfstatat": LookupCall(1, 3, 2, _STAT_SIZE),
    "statx": LookupCall(1, 2, 4, 256),
    "statfs": LookupCall(0, True, 1, 120),
    "access": LookupCall(0, True),
    "faccessat": LookupCall(1, True),
    "faccessat2": LookupCall(1, 3),
    "readlink": LookupCall(0, False, 1),
    "readlinkat": LookupCall(1, False, 2),
    "listxattr": LookupCall(0, True, 1),
    "llistxattr": LookupCall(0, False, 1),
}


class Ruleset(NamedTuple):
    """A Landlock ruleset."""

    handled: int
    """The rights that are denied wherever no rule grants them."""
    file_rights: int
    """The rights that can be granted on a file that is not a folder."""
    scopes: int
    rules: dict[bytes, int]
    """The rights that are granted beneath each path."""


class GitPatterns(NamedTuple):
    """`policy.git_paths.GitRules`, for the mediator. Each folder here ends with a slash."""

    roots: tuple[bytes, ...] = ()
    other_git_dirs: tuple[bytes, ...] = ()
    judged: str = ""
    hooks: str = ""
    containers: str = ""
    modules: str = ""
    lifted_files: frozenset[bytes] = frozenset()
    lifted_folders: tuple[bytes, ...] = ()
    indexed: tuple[bytes, ...] = ()
    other_hooks: tuple[bytes, ...] = ()


class PathRules(NamedTuple):
    """How the mediator judges paths. These can be replaced while a command runs."""

    reading: PathTable
    writing: PathTable
    protected_beneath: dict[bytes, list[bytes]]
    """For each folder, the reserved names and globs that lie beneath it."""
    granted: set[bytes]
    """The readable and the writable roots."""
    links: set[bytes]
    """The links outside them through which they can be named."""
    ignores_case: bool
    judges_reads: bool
    """Whether only the mediator keeps some hidden path closed. If not, trapped reads continue."""
    git: GitPatterns


class FilePlan(NamedTuple):
    """The part of the mediator that every Linux backend has."""

    traps: bytes
    """The seccomp program that sends calls to the mediator."""
    calls: dict[int, str]
    """The name of each trapped call, by its number."""
    rules: PathRules
    observe: bool
    """Whether refused calls are reported."""
    has_mounts: bool
    """Whether the sandbox has mounts and terminals of its own, and sees nothing but its roots."""
    has_devices: bool = True
    direct: tuple[bytes, ...] = ()
    """The folders, with a final slash, in which Landlock lets commands open files themselves."""
    stand_ins: StandIns = StandIns()
    """The paths that the mediator leads elsewhere, where no mount does."""
    explains: bool = False
    """Whether reads and look-ups that miss are reported too."""
    homes: tuple[bytes, ...] = ()
    """The private home and cache, each with a final slash."""
    names_threads: bool = False
    """Whether a process may write its threads' names in /proc, as CUDA has to."""
    is_root: bool = False
    """Whether a change of owner seems to succeed, and a file's setuid and setgid bits are dropped
    from the mode that a command asks for."""


class LauncherPlan(NamedTuple):
    """The restrictions of the launcher, which every command inherits. Every sandbox has one."""

    rlimits: dict[int, int]
    ruleset: Ruleset | None
    """None only in a container on a kernel without Landlock."""
    filter: bytes
    """The seccomp program that refuses calls."""
    environment: dict[bytes, bytes]
    mediator: FilePlan | None = None
    """For a mediator in a thread of the launcher. None if calls cannot be trapped."""
    inner: Ruleset | None = None
    """With that mediator, the narrower domain of the launcher's main thread and of commands."""
    is_root: bool = False
    """Whether commands are user 0 of a user namespace, with `restrict.ROOT_CAPABILITIES`."""


class MountKind(Enum):
    BIND = auto()
    """Show the host's path `source`."""
    FOLDER = auto()
    """Mount an empty tmpfs with the octal mode `source`. It ends up read-only."""
    PROC = auto()
    TERMINALS = auto()
    LINK = auto()
    """Make a symbolic link to `source`."""
    FREEZE = auto()
    """Make what is there read-only."""
    MASK = auto()
    """Cover what is there, so that it cannot be opened."""


class MountStep(NamedTuple):
    kind: MountKind
    path: bytes
    source: bytes
    attributes: int
    """MOUNT_ATTR_* bits."""


class MountPlan(NamedTuple):
    steps: list[MountStep]
    """Parents come before what is in them, so the first step is the root."""
    pins: list[bytes]
    """Folders and links that must not be renamed or removed."""


class NamespacePlan(NamedTuple):
    """A sandbox of the `linux` backend."""

    launcher: LauncherPlan
    mounts: MountPlan


class MediatorRules(NamedTuple):
    """The part of `linux-landlock`'s plan that can be replaced while a command runs."""

    paths: PathRules
    services: set[tuple[bytes, int]]
    """The packed addresses and ports of the proxy, and of the host's servers that are allowed."""
    redirects: dict[tuple[bytes, int], int]
    """The host's servers whose requests the broker judges, each with the port of its listener."""


class MediatorPlan(NamedTuple):
    """A sandbox of the `linux-landlock` backend."""

    launcher: LauncherPlan
    ruleset: Ruleset
    """The mediator's own, inside which the launcher's is nested."""
    files: FilePlan
    services: set[tuple[bytes, int]]
    redirects: dict[tuple[bytes, int], int]
    registry: bytes
    """The folder in which the session's mediators record its sockets."""
    prefix: bytes
    """It goes before abstract socket names. If it is empty, the host's sockets are open."""
    is_open: bool
    """Whether the host's network is open to commands."""


SandboxPlan = NamespacePlan | MediatorPlan
