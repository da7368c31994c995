"""This module defines the messages between the broker and the helper processes.

Each message is one packet on a SOCK_SEQPACKET socket, and its first byte is `VERSION`. The two
sides can differ if Stockade is upgraded under a running broker, so each checks that byte first.

    Receiver            Requests                                  Replies
    session process     OpenSandbox, LendSocket                   Ready or Failed
                        MountOverlay, LendMount, AttachMount      Ready or Failed
    supervisor          MountPlan                                 Ready or Failed
    mediator            MediatorRules                             Ready or Failed
                        AddTerminal                               none
    container's pid 1   StartLauncher, StartSession, LendSocket   Ready or Failed
    launcher            Run                                       Attempt, Named, Question; Exited
                        (none, while it keeps processes)          the same reports; Emptied
                        SetPathRules                              Ready
                        Signal, ForgetAttempts                    none

A part of a plan that is sent alone replaces that part under the running command.

Requests come from the broker, which is trusted. They are pickled, and may hold only built-in values
and the classes of this module, `plans` and `path_table`. `Run`, which every command waits for, is
marshalled, since that takes a third of the time. Replies can come from inside a sandbox, so they
are never unpickled: a reply is its class's name and its fields, separated by NUL bytes.

To add a message, declare its class and add it to `Request` or `Reply`. A reply's fields may be
bytes, numbers, booleans and string enums. Increase `VERSION` with any change to a message or plan.
"""

import _socket
import contextlib
import io
import marshal
import os
import pickle
import struct
import sys
from collections.abc import Callable, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple, get_args

from stockade.backends.call import Call
from stockade.backends.launcher import plans
from stockade.backends.launcher.path_table import PathTable
from stockade.backends.launcher.syscalls import Handle, memfd_create

VERSION = 3
MAX_BYTES = 1 << 16
MAX_GIT_FILE = 1 << 20
NO_DESCRIPTOR = -1
_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(struct.calcsize("8i"))
_PICKLED, _MARSHALLED = b"P", b"M"
"""The second byte of a request. A body that is too long for a packet is in the last descriptor."""


class Descriptor(Handle):
    """A file descriptor in a request. The receiver gets a duplicate, and must close it."""


class OpenSandbox(NamedTuple):
    """Fork a supervisor that builds a sandbox. A failure is reported on `launcher`."""

    plan: plans.SandboxPlan
    supervisor: Descriptor
    launcher: Descriptor


class LendSocket(NamedTuple):
    """Make a TCP socket in the receiver's network namespace, and send it on `reply_to`."""

    family: int
    reply_to: Descriptor


class MountOverlay(NamedTuple):
    """Mount an `interface.Overlay`, and send a descriptor for its root on `reply_to`."""

    place: bytes
    lower: list[bytes]
    upper: bytes
    work: bytes
    reply_to: Descriptor


class LendMount(NamedTuple):
    """Send a detached copy of the mount at `place`, for another session process to attach."""

    place: bytes
    reply_to: Descriptor


class AttachMount(NamedTuple):
    """Attach a lent mount at `place`, and reply as for `MountOverlay`."""

    place: bytes
    tree: Descriptor
    reply_to: Descriptor


class StartLauncher(NamedTuple):
    """Become the launcher of a container whose mounts the broker has checked."""

    plan: plans.LauncherPlan
    umask: int
    lifeline: Descriptor
    """Held open until every process in the container is dead. See `Site.lifeline`."""


class StartSession(NamedTuple):
    """Join these namespaces of the broker's, reply with the root, and become a session process."""

    namespaces: list[Descriptor]
    broker_pid: int
    has_private_network: bool
    umask: int
    open_files: tuple[int, int]
    """The soft and the hard limit."""
    lifeline: Descriptor


class Run(NamedTuple):
    """Start a command. The fields mean what those of `interface.Command` do."""

    argv: list[bytes]
    cwd: bytes
    env: dict[bytes, bytes]
    stdin: Descriptor | None
    stdout: Descriptor
    stderr: Descriptor
    terminal: bool
    stops: Descriptor | None = None
    mark: int | None = None


class Signal(NamedTuple):
    number: int
    everyone: bool


class ForgetAttempts(NamedTuple):
    """Report again whatever has been reported once already."""


class SetPathRules(NamedTuple):
    """Have the launcher's mediator judge by newer rules, and then reply on `reply_to`."""

    rules: plans.PathRules
    reply_to: Descriptor


class AddTerminal(NamedTuple):
    """Let commands open this terminal of the host's."""

    handle: Descriptor


class Step(StrEnum):
    """A part of the set-up. `with Step.MOUNTS:` turns an OSError into a `StepFailed` for it."""

    START = auto()
    NAMESPACES = auto()
    MOUNTS = auto()
    OVERLAY = auto()
    LANDLOCK = auto()
    CAPABILITIES = auto()
    LISTENER = auto()
    SECCOMP = auto()
    SERVICES = auto()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):
            detail = f" ({os.fsdecode(error.filename)})" if error.filename else ""
            raise StepFailed(Failed(self, os.fsencode(f"{error.strerror}{detail}")))


class Ready(NamedTuple):
    """The request has been carried out."""

    descriptor: int = NO_DESCRIPTOR
    """A lent socket, a sandbox's /dev/pts or a container's root. The receiver gets a duplicate."""
    pid: int = 0
    """From a supervisor or a mediator: the launcher's, as the host numbers it."""


class Failed(NamedTuple):
    step: Step
    detail: bytes = b""


class Exited(NamedTuple):
    """The command has ended. The fields mean what those of `interface.Exit` do."""

    status: int = 0
    errno: int = 0
    in_cwd: bool = True
    cpu_seconds: float = 0
    peak_memory: int = 0
    others: bool = False


class Emptied(NamedTuple):
    """The last of the processes that commands left running has ended, between two commands."""


class Attempt(NamedTuple):
    """An entry for `Trace.attempts`."""

    call: Call
    target: bytes


class Named(NamedTuple):
    """An entry for `Trace.named` and `Trace.inodes`."""

    path: bytes
    inode: int = -1
    """It is 0 if no file is there, and negative while the call is still being made."""


class Linked(NamedTuple):
    """The command has made a hard link, for `Trace.links`."""


class GitQuestion(StrEnum):
    INSTALL = auto()
    """Put the file's content at the path, with its mode, if the content is allowed."""
    READ = auto()
    """Fill the file with the hidden path's content, if git's index has the same."""


class Question(NamedTuple):
    """A question for the command's `GitArbiter`, on which a trapped call waits."""

    descriptor: int
    """A socket that holds a `Ready` with a file in memory. The answer is one byte, an errno."""
    kind: GitQuestion
    path: bytes


_NewRules = SetPathRules | plans.MountPlan | plans.MediatorRules
MountRequest = MountOverlay | LendMount | AttachMount
_Start = OpenSandbox | LendSocket | StartLauncher | StartSession | MountRequest
Request = _Start | Run | Signal | ForgetAttempts | AddTerminal | _NewRules
Reply = Ready | Failed | Exited | Emptied | Attempt | Named | Linked | Question

_REPLIES = {kind.__name__.encode(): kind for kind in get_args(Reply)}


class StepFailed(Exception):
    """A step of the set-up has failed. The one argument is the `Failed` reply that says so."""


class VersionMismatch(ValueError):
    """The other side speaks another version of this protocol."""


def send_request(channel: _socket.socket, request: Request) -> None:
    """Send a request, with a duplicate of each `Descriptor` in it."""
    if isinstance(request, Run):
        places = [at for at, field in enumerate(request) if isinstance(field, Descriptor)]
        fields = [None if isinstance(field, Descriptor) else field for field in request]
        descriptors: list[int] = [field for field in request if isinstance(field, Descriptor)]
        head, body = bytes([VERSION]) + _MARSHALLED, marshal.dumps((fields, places))
    else:
        encoder = _Encoder(pickled := io.BytesIO())
        encoder.descriptors = descriptors = []
        encoder.dump(request)
        head, body = bytes([VERSION]) + _PICKLED, pickled.getvalue()
    if len(head) + len(body) <= MAX_BYTES:
        _send(channel, head + body, descriptors)
        return
    with open(memfd_create(b"request"), "wb") as file:
        file.write(body)
        file.seek(0)
        _send(channel, head, [*descriptors, file.fileno()])


def receive_request(channel: _socket.socket) -> Request | None:
    """Wait for a request. Return None if the broker has gone, or speaks another version.

    A request of another version is not decoded, so it is not known where the broker awaits the
    reply. The refusal goes to the channel and to every socket that came with the request.
    """
    packet, descriptors = receive(channel)
    if not packet:
        return None
    if packet[0] != VERSION:
        for descriptor in (channel.fileno(), *descriptors):
            with contextlib.suppress(OSError):
                report_failure(_socket.socket(fileno=os.dup(descriptor)), VersionMismatch())
        return None
    if not (body := packet[2:]):
        with open(descriptors.pop(), "rb") as file:
            body = file.read()
    if packet[1:2] == _MARSHALLED:
        fields, places = marshal.loads(body)
        for at, descriptor in zip(places, descriptors, strict=True):
            fields[at] = Descriptor(descriptor)
        return Run(*fields)
    decoder = _Decoder(io.BytesIO(body))
    decoder.descriptors = descriptors
    request: Request = decoder.load()
    return request


class _Encoder(pickle.Pickler):
    """Pickles a request, putting each descriptor's index in `descriptors` in its place."""

    descriptors: list[int]

    def reducer_override(self, value: object) -> tuple[type, tuple[object]]:
        if isinstance(value, Descriptor):
            self.descriptors.append(value)
            return Descriptor, (len(self.descriptors) - 1,)
        if isinstance(value, Enum):  # some Pythons would pickle it as a call to `getattr`
            return type(value), (value.value,)
        return NotImplemented  # type: ignore[no-any-return]


class _Decoder(pickle.Unpickler):
    """Unpickles a request. It imports nothing, and calls nothing but the protocol's classes."""

    descriptors: list[int]

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if name == Descriptor.__name__:
            return lambda index: Descriptor(self.descriptors[index])
        if module in (__name__, plans.__name__, PathTable.__module__):
            found = getattr(sys.modules[module], name, None)
            if isinstance(found, type) and issubclass(found, tuple | Enum):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not part of the protocol")


def send_reply(channel: _socket.socket, reply: Reply) -> None:
    """Send a reply. If it is too long for a packet, its last field is cut short."""
    fields = (
        f if isinstance(f, bytes) else str(f).encode() for f in (type(reply).__name__, *reply)
    )
    descriptor = reply.descriptor if isinstance(reply, Ready | Question) else NO_DESCRIPTOR
    packet = (bytes([VERSION]) + b"\0".join(fields))[:MAX_BYTES]
    _send(channel, packet, [] if descriptor == NO_DESCRIPTOR else [descriptor])


def decode_reply(packet: bytes, descriptors: Sequence[int] = ()) -> Reply:
    """Parse an untrusted packet. Raises ValueError for anything but a well-formed reply."""
    if packet and packet[0] != VERSION:
        raise VersionMismatch(f"it speaks version {packet[0]} of the protocol, not {VERSION}")
    name, *fields = packet[1:].split(b"\0")
    if (kind := _REPLIES.get(name)) is None:
        raise ValueError("not a reply")
    reply: Reply = kind(
        *(_parse(*f) for f in zip(kind.__annotations__.values(), fields, strict=True))
    )
    if isinstance(reply, Exited) and (reply.status | reply.errno) >> 31:
        raise ValueError("not a wait status and an errno")
    if isinstance(reply, Ready | Question):  # the sender's number for it means nothing here
        return reply._replace(descriptor=descriptors[0] if descriptors else NO_DESCRIPTOR)
    return reply


def _parse(kind: type, field: bytes) -> object:
    if kind is bool:
        return field == b"True"
    value = field if kind is bytes else kind(field.decode())
    if isinstance(value, int | float) and not -(2**63) <= value < 2**64:  # nor is NaN
        raise ValueError("not a number that the kernel gives")
    return value


def report_failure(channel: _socket.socket, error: BaseException) -> None:
    """Tell the broker why the set-up failed, unless it has gone."""
    failed = Failed(Step.START, os.fsencode(repr(error)))
    with contextlib.suppress(OSError):
        send_reply(channel, error.args[0] if isinstance(error, StepFailed) else failed)


def _send(channel: _socket.socket, packet: bytes, descriptors: Sequence[int]) -> None:
    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
    extra = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if descriptors else []
    channel.sendmsg([packet], extra, _socket.MSG_NOSIGNAL)


def receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    """Return the next packet and its descriptors. The packet is empty if the peer has gone."""
    try:
        packet, extra, _, _ = channel.recvmsg(
            MAX_BYTES, _DESCRIPTOR_SPACE, _socket.MSG_CMSG_CLOEXEC
        )
    except ConnectionResetError:
        return b"", []
    return packet, memoryview(extra[0][2]).cast("i").tolist() if extra else []
