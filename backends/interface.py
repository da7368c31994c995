"""This module defines what every backend implements. It is a released interface.

A session creates one `Backend`, asks it to `open` a `Sandbox` for each Confinement, and runs
commands in that sandbox one after another. A backend enforces all of a Confinement or raises
`Unavailable`; there is no best effort. The broker calls every method from the Trio thread.

To add a backend, register its class under the `stockade.backends` entry-point group.
"""

import contextlib
import functools
import socket
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import ClassVar, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import fields

from stockade.backends import shortages
from stockade.backends.call import Call as Call
from stockade.policy.confinement import Confinement, Network

MARK_LIMIT = 10
"""RLIMIT_LOCKS, which carries `Command.mark`."""


class Unavailable(Exception):
    """The Confinement cannot be enforced.

    From `Backend.open`, nothing has run. From `Sandbox.tighten`, the broker kills the command.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy

    def __reduce__(self) -> tuple[type["Unavailable"], tuple[str, str]]:
        return Unavailable, (self.cause, self.remedy)


class CannotTrap(Unavailable):
    """There can be no mediator here. A backend that has mounts can do without one."""


class OtherSystem(Unavailable):
    """The backend is for another operating system, so any other refusal says more."""

    def __init__(self, system: str) -> None:
        super().__init__(f"this is not {system}", "use another backend")


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Turn an OSError that is raised while a sandbox is being built into `Unavailable`."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"the sandbox could not be started ({error.strerror})",
            shortages.remedy(error, shortages.EITHER_LIMIT),
        ) from error


class SandboxLost(Exception):
    """The sandbox died. From `start`, nothing has run. From `wait`, the command is dead too."""


class Protection(StrEnum):
    """These protections are optional, so `Backend.lacks` may name them. All others are required."""

    PRIVATE_TMP = "private_tmp"
    PRIVATE_LOOPBACK = "private_loopback"
    PRIVATE_PROCESSES = "private_processes"
    HARD_LIMITS = "hard_limits"
    OBSERVED_DENIALS = "observed_denials"
    KERNEL_ENDS_TREE = "kernel_ends_tree"
    PREVENTS_CREATION = "prevents_creation"
    """A command cannot create a protected name. A backend that has this names `git` in `enforces`,
    and sets `Trace.prevented`."""


class Site(Struct, frozen=True):
    """A session gives this context to the backend that it creates."""

    folder: str
    """A folder that is private to the session, and is removed with it."""
    lifeline: int
    """After a crash, clean-up waits until this descriptor is closed in every process. Hand it to
    the one that outlives the commands."""
    network: Network
    """What the first Confinement will ask for, so that work on it can begin."""


class GitArbiter(Protocol):
    """The broker's answers to what a mediator cannot decide about git. Neither method waits."""

    def install(self, path: str, content: bytes, mode: int) -> int:
        """Judge new content for a control file, and put it in place. Return 0 or an errno."""

    def indexed_content(self, path: str) -> bytes | None:
        """Return the content of a hidden file, if git's index has the same already."""


class Command(Struct, frozen=True):
    """A Command says which program to run, and where its standard streams lead.

    The descriptors remain the caller's, and the sandbox duplicates them. Without `stdin` the
    command reads end-of-file. Unless it runs on a terminal, every command in one sandbox gets
    the same two pipes for its output, so a backend may keep the first ones.
    """

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    """Variables that add to those of the Confinement, or replace them."""
    stdin: int | None
    stdout: int
    stderr: int
    terminal: bool = False
    """Whether `stdin` came from `open_terminal`, and is to be the controlling terminal."""
    git: GitArbiter | None = None
    """Whom to ask under `Confinement.git`. Without one, the answer is always no."""
    stops: int | None = None
    """A pipe that asks for job control on the terminal. Each time that the first process stops, the
    signal's number is written there as one byte. A backend may ignore this."""
    mark: int | None = None
    """Given only under `Confinement.keep_processes`, to a command whose processes may outlive it.
    They inherit it as their hard `MARK_LIMIT`. Such a command has pipes of its own."""


class Exit(Struct, frozen=True):
    """An Exit says how a command ended, and what its whole process tree used."""

    status: int
    """The wait status, as `waitpid` returns it."""
    errno: int = 0
    """Why the command could not be started, or 0 if it was."""
    in_cwd: bool = True
    """False if `errno` came from entering the working folder, and not from the program."""
    cpu_seconds: float = 0
    peak_memory: int = 0
    others: bool = False
    """Whether other processes outlived the first. They were killed, unless it had a `mark`."""


class Trace(Struct):
    """A Trace holds what the backend saw one command do.

    It comes from inside the sandbox and never widens what a command may do, but the broker does
    rely on it. A new dotenv file stays readable only if it is in `named`, and is hidden
    otherwise. A protected name that appears during the command is quarantined unless `observed`
    is true and `creates` is false. So set `observed` only if no call that creates a name can go
    unseen.
    """

    attempts: list[tuple[Call, str]] = []
    """Calls that the Confinement may have stopped, each with its path or `address:port`."""
    named: set[str] = set()
    """The dotenv files that it opened for writing, and the empty roots that it asked to make."""
    observed: bool = False
    """Whether calls were being watched. If not, the broker assumes that names were created."""
    creates: bool = False
    """Whether it made any call that can create a name. If `observed`, this cannot be dodged."""
    prevented: bool = False
    """Whether the command was kept from creating any protected name. The broker then repairs
    nothing, and takes `named` to be complete. It asks before the first command starts, too."""
    inodes: dict[str, int] = {}
    """For a dotenv file in `named`, the inode that the command left at that name, or 0 for none.
    Another file that appears there is the user's, and is hidden."""
    links: bool = False
    """Whether it has made a hard link. Report it if `prevented`. The broker resets it."""


class Sandbox(Protocol):
    """A Sandbox enforces one Confinement, and runs any number of commands, one at a time."""

    pid: int
    """The host's id of the process whose descendants are exactly the command's processes."""

    def start(self, command: Command) -> None:
        """Start the command without waiting for it. The previous command must have ended.

        Raises `SandboxLost` if the sandbox can no longer be used; nothing has then run. A
        program that cannot be started is reported by `wait`, in `Exit.errno`.
        """

    async def wait(self) -> Exit:
        """Wait until the command has exited and every process that it started is dead.

        Raises `SandboxLost` if the sandbox dies first. Cancelling leaves the command running,
        and `wait` may be called again.
        """

    def poll(self, seconds: float) -> Exit | None:
        """Return None. The broker no longer calls this, and a new backend can inherit it.

        It remains because released backends implement it, as a `wait` that blocks for at most
        `seconds`.
        """
        return None

    def signal(self, number: int, *, everyone: bool = False) -> None:
        """Signal the command's process group, or with `everyone` all that it started. Nothing
        happens if the command has ended.
        """

    def trace(self) -> Trace:
        """Return what has been seen so far of the current command, or else of the last one."""

    def forget_attempts(self) -> None:
        """Empty the trace's `attempts`, and report afresh those that are made again."""

    def exceeded(self) -> str | None:
        """Return the field of `Limits` at which the kernel has stopped a process here, if any.

        A backend must enforce `file_size`. The broker samples the other limits, beneath `pid`.
        """

    def open_terminal(self) -> tuple[int, int]:
        """Return a new pseudo-terminal's controlling end and command's end. The caller closes
        them.
        """

    async def tighten(self, confinement: Confinement) -> None:
        """Apply a newer Confinement's protections while a command runs.

        Raises `Unavailable` if that cannot be done, and the broker then kills the command.
        """

    async def aclose(self) -> None:
        """Kill every process inside and wait until all are dead, even if the caller is
        cancelled.

        A sandbox that gives up waiting sets `may_have_outlived_closing`, and the result says so.
        """


class KeepingSandbox(Sandbox, Protocol):
    """A backend that names `keep_processes` in `enforces` opens these.

    After a command with a `mark`, `wait` returns as soon as the first process has exited. The
    others go on beneath `pid`, beside later commands, and the trace keeps what they have named.
    """

    async def wait_for_survivors(self) -> None:
        """Serve the kept processes between two commands, until none is left or the caller cancels.

        Raises `SandboxLost` if the sandbox dies first.
        """

    def forget_exceeded(self) -> None:
        """Have `exceeded` report only what happens from now on."""


class Backend(Protocol):
    """A Backend builds the sandboxes of one session, which share that session's loopback.

    A backend may have the class attribute `enforces: frozenset[str]`, which names the
    Confinement fields that it handles beyond the base set. See `unknown_fields`.
    """

    name: ClassVar[str]

    def __init__(self, site: Site) -> None:
        """Prepare for a session. This may raise `Unavailable`, and must not block for long."""

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        """Return the optional protections that this backend would not give, each with a remedy."""

    async def socket(self, family: int) -> socket.socket | None:
        """Return a new TCP socket on the session's own loopback, or None if it uses the host's."""

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        """Build a sandbox that enforces all of the Confinement, or raise Unavailable.

        Its commands may connect to `proxy_port` at 127.0.0.1.
        """

    async def aclose(self) -> None:
        """Release all that the backend holds. The broker has closed its sandboxes already."""


class Overlay(Struct, frozen=True):
    """An overlay file system that holds a session's files. Each path is a folder on the host."""

    place: str
    """Where it is mounted, and so where `Confinement.sources` names it. The host sees no mount."""
    lower: Sequence[str]
    """The layers that never change, from the bottom up."""
    upper: str
    work: str


@runtime_checkable
class Layered(Backend, Protocol):
    """A Backend that can mount an overlay, and so give an image and fork without copying.

    It names `sources` in `enforces`. Each method raises `Unavailable` if it fails.
    """

    async def mount(self, overlay: Overlay) -> int:
        """Mount it in place of any earlier one, and return a descriptor for its root.

        No sandbox is open. The caller closes the descriptor.
        """

    async def lend(self, place: str) -> int:
        """Return a descriptor that another session's backend can `attach`. The caller closes it."""

    async def attach(self, place: str, tree: int) -> None:
        """Show another session's overlay at the same place."""


@runtime_checkable
class Adapting(Backend, Protocol):
    """A Backend that has more than one way to serve a session, each with a loopback of its own."""

    def expect(self, confinement: Confinement) -> None:
        """Learn what is about to be opened, before `lacks` and `socket` are called for it.

        Raises `Unavailable` if the session is already being served in a way that cannot give it.
        """


_BASE_FIELDS = frozenset(
    {
        *("readable", "writable", "read_only", "hidden", "pinned", "links", "private", "system"),
        *("reserved", "reserved_patterns", "globs", "network", "local_services", "local_servers"),
        *("environment", "limits", "observe", "require", "stamp"),
    }
)
"""The Confinement fields that every backend must enforce or refuse. Never add to this set."""
_OPTIONAL_FIELDS = frozenset({"git"})
"""The fields that belong to an optional protection, which a backend lacks unless it names them."""


def lacking(backend: Backend, confinement: Confinement) -> Mapping[Protection, str]:
    """Return what the backend says that it lacks, and what it is too old to know of."""
    remedy = "a protected name that a command makes is renamed afterwards; use a Linux backend"
    unknown = (
        {} if "git" in getattr(backend, "enforces", ()) else {Protection.PREVENTS_CREATION: remedy}
    )
    return {**unknown, **backend.lacks(confinement)}


_fields_of = functools.cache(fields)  # it evaluates every annotation


def unknown_fields(backend: Backend | type[Backend], confinement: Confinement) -> list[str]:
    """Return the fields that the Confinement uses and the backend has not declared in `enforces`.

    A field is in use if it differs from its default. The broker refuses a backend for which this
    is not empty, so that a backend written before a field existed cannot ignore it in silence.
    """
    known = _BASE_FIELDS.union(_OPTIONAL_FIELDS, getattr(backend, "enforces", ()))
    return [
        field.name
        for field in _fields_of(type(confinement))
        if field.name not in known and getattr(confinement, field.name) != field.default
    ]
