"""What every backend implements. Register one under the `stockade.backends` entry-point group."""

import contextlib
import socket
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import ClassVar, Protocol

from msgspec import Struct

from stockade.policy.confinement import Confinement, Network


class Unavailable(Exception):
    """The Confinement cannot be enforced, and nothing has run."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy


class OtherSystem(Unavailable):
    """The backend is for another operating system, so any other refusal says more."""

    def __init__(self, system: str) -> None:
        super().__init__(f"this is not {system}", "use another backend")


@contextlib.contextmanager
def starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"the sandbox could not be started ({error.strerror})",
            "check the limits on processes and open files",
        ) from error


class SandboxLost(Exception):
    """The sandbox died under its command, which is dead too."""


class Protection(StrEnum):
    """What may differ between backends. All else is required of each."""

    PRIVATE_TMP = "private_tmp"
    PRIVATE_LOOPBACK = "private_loopback"
    PRIVATE_PROCESSES = "private_processes"
    HARD_LIMITS = "hard_limits"
    OBSERVED_DENIALS = "observed_denials"
    KERNEL_ENDS_TREE = "kernel_ends_tree"


class Site(Struct, frozen=True):
    """What a session lends to its backend."""

    folder: str
    """Private to the session, and removed with it."""
    lifeline: int
    """After a crash, clean-up waits until this descriptor is closed in every process. Hand it to
    the one that outlives the commands."""
    network: Network
    """What the first Confinement will ask for, so that work on it can begin."""


class Command(Struct, frozen=True):
    """The sandbox duplicates the descriptors. Without `stdin` the command reads nothing.

    Unless it is a terminal, every command in a sandbox has the same two pipes for its output.
    """

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    """On top of the Confinement's."""
    stdin: int | None
    stdout: int
    stderr: int
    terminal: bool = False
    """Whether `stdin` came from `open_terminal`, and is to be the controlling terminal."""


class Exit(Struct, frozen=True):
    status: int
    """As `waitpid` gives it."""
    errno: int = 0
    """Why the command could not be started, if so."""
    in_cwd: bool = True
    cpu_seconds: float = 0
    peak_memory: int = 0


class Call(StrEnum):
    CREATE = "create"
    MAKE_FOLDER = "make_folder"
    CHANGE = "change"
    CONNECT = "connect"
    CONNECT_PATH = "connect_path"
    BIND = "bind"
    REFUSED_BIND = "refused_bind"
    """For want of `local_servers`."""


class Trace(Struct):
    """What was seen of one command. It comes from inside, so it never decides what is allowed."""

    attempts: list[tuple[Call, str]] = []
    """Calls that the Confinement may have stopped, each with its path or `address:port`."""
    named: set[str] = set()
    """The dotenv files that it opened for writing, and the empty roots that it asked to make."""
    observed: bool = False
    creates: bool = False
    """Whether it made any call that can create a name. If `observed`, this cannot be dodged."""


class Sandbox(Protocol):
    """Runs one command at a time, any number of times."""

    pid: int
    """The process, as the host numbers it, whose descendants are the command's."""

    def start(self, command: Command) -> None: ...

    async def wait(self) -> Exit:
        """Wait until the command has exited and all that it started is dead. Safe to cancel."""

    def poll(self, seconds: float) -> Exit | None:
        """The same, blocking for at most that long. It may always return None."""

    def signal(self, number: int, *, everyone: bool = False) -> None:
        """Signal the command's process group, or every process that it started."""

    def trace(self) -> Trace:
        """Of the current or last command, up to this moment."""

    def forget_attempts(self) -> None:
        """Empty the trace's `attempts`, and report afresh those that are made again."""

    def exceeded(self) -> str | None:
        """The field of `Limits` at which the kernel has stopped something here, if any.

        A backend must enforce `file_size`. The broker samples the other limits, beneath `pid`.
        """

    def open_terminal(self) -> tuple[int, int]:
        """A new terminal's controlling end and its command's end."""

    async def tighten(self, confinement: Confinement) -> None:
        """Add a newer Confinement's protections under a running command, or raise Unavailable."""

    async def aclose(self) -> None:
        """Kill all that is inside, and wait until it is dead."""


class Backend(Protocol):
    """One per session. Its sandboxes share the session's loopback."""

    name: ClassVar[str]

    def __init__(self, site: Site) -> None: ...

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        """The optional protections that it would not give, each with a remedy."""

    async def socket(self, family: int) -> socket.socket | None:
        """A new TCP socket on the session's own loopback, or None if that is the host's."""

    async def open(self, confinement: Confinement, proxy_port: int) -> Sandbox:
        """Build a sandbox that enforces all of the Confinement, or raise Unavailable.

        Its commands may connect to `proxy_port` at 127.0.0.1.
        """

    async def aclose(self) -> None: ...
