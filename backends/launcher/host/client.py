"""This module is the broker's end of the protocol, and implements `Sandbox` on top of it."""

import contextlib
import errno
import fcntl
import functools
import os
import socket
from collections.abc import Callable

import trio
from msgspec.structs import replace

from stockade.backends import forks, shortages
from stockade.backends.interface import (
    CannotTrap,
    Command,
    Exit,
    GitArbiter,
    KeepingSandbox,
    SandboxLost,
    Trace,
    Unavailable,
    starting,
)
from stockade.backends.launcher import plans, protocol
from stockade.backends.launcher.host import plan, seccomp, waking
from stockade.backends.launcher.host.backend import SessionProcess
from stockade.backends.launcher.host.cgroups import Cgroup, Counters
from stockade.backends.launcher.protocol import NO_DESCRIPTOR, Descriptor, Step
from stockade.backends.launcher.syscalls import TIOCGPTPEER, Handle
from stockade.policy.confinement import Confinement
from stockade.policy.limits import Limits

TIMEOUT = 30  # seconds, for a step that takes milliseconds
_MAX_QUESTIONS = 64
_MAX_ATTEMPTS = 8192
_TIOCSPTLCK = 0x40045431

_USER_NAMESPACES = (
    "allow unprivileged user namespaces (on Ubuntu, with an AppArmor profile for this Python), "
    "or use another backend"
)
# For each step of the set-up: what failed, and what to do about it.
_STEPS = {
    Step.START: ("the sandbox's helper could not start", shortages.EITHER_LIMIT),
    Step.NAMESPACES: ("namespaces could not be set up", _USER_NAMESPACES),
    Step.MOUNTS: (
        "the sandbox's files could not be mounted",
        f"check that this user can reach every root, {_USER_NAMESPACES}",
    ),
    Step.OVERLAY: (
        "an overlay could not be mounted",
        "keep /var/tmp on a local file system that is no overlay itself, such as ext4, XFS or "
        f"btrfs, and {_USER_NAMESPACES}",
    ),
    Step.LANDLOCK: (
        "Landlock could not be applied",
        "allow its system calls, or use another backend",
    ),
    Step.CAPABILITIES: ("capabilities could not be dropped", "allow capset and prctl"),
    Step.LISTENER: seccomp.NO_LISTENER,
    Step.SERVICES: ("it has used a local service that is no longer allowed", "run it again"),
    Step.SECCOMP: ("the seccomp filter was refused", "use a kernel with CONFIG_SECCOMP_FILTER"),
}
# These can fail any step. ENOSPC is not among them, as it also stands for too many namespaces.
_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


async def borrow_socket(lender: socket.socket, family: int, wake: waking.Wake) -> socket.socket:
    """Return a new TCP socket in the network namespace of the process at the other end."""
    ours, theirs = channel()
    with ours:
        with theirs:
            protocol.send_request(
                lender, protocol.LendSocket(int(family), Descriptor(theirs.fileno()))
            )
        return socket.socket(fileno=await answer_with_descriptor(ours, wake))


async def answer_with_descriptor(source: socket.socket, wake: waking.Wake | None = None) -> int:
    """Return the descriptor of a `Ready`. The kernel drops it if this process has no room."""
    if (descriptor := (await answer(source, wake)).descriptor) == NO_DESCRIPTOR:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return descriptor


def channel() -> tuple[socket.socket, socket.socket]:
    """Return a new channel's two ends. The first is the broker's, and never blocks."""
    ours, theirs = forks.socketpair(socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


async def answer(source: socket.socket, wake: waking.Wake | None = None) -> protocol.Ready:
    """Wait for a `Ready`. Any other reply, or none in time, raises `Unavailable` with a remedy."""
    reply = None
    with trio.move_on_after(TIMEOUT), contextlib.suppress(ValueError):
        await waking.until_readable(source, wake)
        try:
            reply = protocol.decode_reply(*protocol.receive(source))
        except protocol.VersionMismatch as error:
            cause = f"the sandbox's helper is from another version of Stockade: {error}"
            raise Unavailable(cause, "restart this program after upgrading Stockade") from None
    if isinstance(reply, protocol.Ready):
        return reply
    step, detail = reply if isinstance(reply, protocol.Failed) else protocol.Failed(Step.START)
    cause, remedy = _STEPS[step]
    for number in _SHORTAGES:
        if os.fsencode(os.strerror(number)) in detail:
            cause = _STEPS[Step.START][0]
            raise Unavailable(f"{cause}: {os.strerror(number)}", shortages.REMEDIES[number])
    refusal = CannotTrap if step is Step.LISTENER else Unavailable
    raise refusal(f"{cause}: {os.fsdecode(detail[:4096])}" if detail else cause, remedy)


class LaunchedSandbox(KeepingSandbox):
    """This class implements `Sandbox` by talking to a launcher, wherever that runs.

    The launcher is inside the sandbox, so its replies are not trusted. After one that is malformed,
    or too many names, it counts as lost. A subclass supplies `tighten`, `_wake` and `_kill`.
    """

    _launcher: socket.socket
    """The channel to the launcher, which the subclass opens and this class closes."""
    _wake: waking.Wake

    def __init__(self, confinement: Confinement, *, is_mediated: bool) -> None:
        self._is_mediated, self._observes = is_mediated, is_mediated and confinement.observe
        self._git: GitArbiter | None = None
        self._terminals = self.pid = NO_DESCRIPTOR
        self._counters: Counters | None = None
        self._lost = self.may_have_outlived_closing = False
        self._trace = Trace(prevented=is_mediated)
        self._exit: Exit | None = None
        self._keeps = self._has_survivors = False
        self._is_free, self._is_judging = trio.Lock(), trio.Lock()
        self._questions: list[trio.Event] = []
        """For each question that the arbiter has yet to answer, the event that says it has."""

    async def wait_until_built(self) -> None:
        """Wait for the launcher to finish its set-up. On failure, the caller must still close."""
        ready = await answer(self._launcher, self._wake)
        if ready.descriptor == NO_DESCRIPTOR:
            raise Unavailable("the broker is out of file descriptors", "raise `ulimit -n`")
        self._terminals = ready.descriptor

    def start(self, command: Command) -> None:
        if self._has_survivors:  # what they have named is still theirs
            self._trace = replace(self.trace(), attempts=[])
        else:
            self._trace = Trace(observed=self._observes, prevented=self._is_mediated)
        self._exit, self._git, self._keeps = None, command.git, command.mark is not None
        run = protocol.Run(
            argv=[os.fsencode(word) for word in command.argv],
            cwd=os.fsencode(command.cwd),
            env=plan.encode_variables(command.env),
            stdin=None if command.stdin is None else Descriptor(command.stdin),
            stdout=Descriptor(command.stdout),
            stderr=Descriptor(command.stderr),
            terminal=command.terminal,
            stops=None if command.stops is None else Descriptor(command.stops),
            mark=command.mark,
        )
        try:
            protocol.send_request(self._launcher, run)
        except ConnectionError:
            raise SandboxLost from None

    async def wait(self) -> Exit:
        while self._exit is None:
            await self._wait_for_replies()
        if self._questions:
            await self._wait_for_answers()
        return self._exit

    async def wait_for_survivors(self) -> None:
        while self._has_survivors:
            await self._wait_for_replies()

    async def _wait_for_replies(self) -> None:
        if self._lost:
            raise SandboxLost
        with contextlib.suppress(trio.ClosedResourceError):  # `trace` took the last message
            await trio.lowlevel.wait_readable(self._launcher)
        self._receive()

    def trace(self) -> Trace:
        before = self._exit, self._has_survivors, self._lost
        self._receive()
        if before != (self._exit, self._has_survivors, self._lost):
            trio.lowlevel.notify_closing(self._launcher)
        return self._trace

    def forget_attempts(self) -> None:
        self.trace().attempts.clear()
        with contextlib.suppress(OSError):
            protocol.send_request(self._launcher, protocol.ForgetAttempts())

    def exceeded(self) -> str | None:
        return self._counters.exceeded() if self._counters else None

    def forget_exceeded(self) -> None:
        if self._counters:
            self._counters.forget()

    def _receive(self) -> None:
        """Take the replies that have arrived, without blocking."""
        trace = self._trace
        for _ in range(_MAX_ATTEMPTS):
            if self._lost or (self._exit and not self._has_survivors):
                return
            try:
                reply = protocol.decode_reply(*protocol.receive(self._launcher))
            except BlockingIOError:
                return
            except (OSError, ValueError):
                reply = None
            match reply:
                case protocol.Exited():
                    self._exit = Exit(**reply._asdict())
                    self._has_survivors = self._keeps and reply.others
                case protocol.Emptied():
                    self._has_survivors = False
                case protocol.Linked():
                    trace.links = True
                case protocol.Question() if len(self._questions) < _MAX_QUESTIONS:
                    self._questions.append(answered := trio.Event())
                    trio.lowlevel.spawn_system_task(self._judge, reply, self._git, answered)
                case protocol.Question(descriptor):
                    with contextlib.suppress(OSError):
                        os.close(descriptor)  # which means no
                case protocol.Named(path, inode) if len(trace.named) < _MAX_ATTEMPTS:
                    trace.named.add(name := os.fsdecode(path))
                    trace.inodes.pop(name, None)
                    if inode >= 0:
                        trace.inodes[name] = inode
                case protocol.Attempt(call, target):
                    if len(trace.attempts) >= _MAX_ATTEMPTS:  # the first and the latest stay
                        del trace.attempts[_MAX_ATTEMPTS // 8 : _MAX_ATTEMPTS // 2]
                    trace.attempts.append((call, os.fsdecode(target)))
                case protocol.Ready(descriptor) if descriptor != NO_DESCRIPTOR:
                    os.close(descriptor)  # the build was cancelled before it read this reply
                    self._lost = True
                case _:
                    self._lost = True

    async def _judge(
        self, question: protocol.Question, git: GitArbiter | None, answered: trio.Event
    ) -> None:
        """Answer in a thread, as a large configuration or index takes long to read."""
        try:
            with trio.CancelScope(shield=True):
                async with self._is_judging:
                    await trio.to_thread.run_sync(self._answer, question, git)
        except Exception:  # from a system task, it would end every session
            self._lost = True
        finally:
            self._questions.remove(answered)
            answered.set()

    async def _wait_for_answers(self) -> None:
        """Return once the arbiter writes nothing more for a command that has ended."""
        with trio.CancelScope(shield=True):
            for answered in list(self._questions):
                await answered.wait()

    @staticmethod
    def _answer(question: protocol.Question, git: GitArbiter | None) -> None:
        """Have the arbiter answer. If anything goes wrong, the socket closes, which means no."""
        with (
            contextlib.suppress(OSError, ValueError),
            socket.socket(fileno=question.descriptor) as asker,
        ):
            asker.setblocking(False)
            _, (descriptor,) = protocol.receive(asker)
            path, error = os.fsdecode(question.path), errno.EACCES
            with Handle(descriptor) as file:
                if git and question.kind is protocol.GitQuestion.INSTALL:
                    content = os.pread(file, protocol.MAX_GIT_FILE + 1, 0)
                    is_whole = len(content) <= protocol.MAX_GIT_FILE
                    mode = os.fstat(file).st_mode
                    error = git.install(path, content, mode) if is_whole else errno.EFBIG
                elif git and (indexed := git.indexed_content(path)) is not None:
                    error = 0 if os.pwrite(file, indexed, 0) == len(indexed) else errno.EIO
            asker.send(bytes([error]))

    def signal(self, number: int, *, everyone: bool = False) -> None:
        with contextlib.suppress(OSError):  # it is dead already, which `wait` reports
            protocol.send_request(self._launcher, protocol.Signal(int(number), everyone))

    def open_terminal(self) -> tuple[int, int]:
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        controller = os.open("ptmx", flags | os.O_NOFOLLOW, dir_fd=self._terminals)
        try:
            fcntl.ioctl(controller, _TIOCSPTLCK, bytes(4))
            return controller, fcntl.ioctl(controller, TIOCGPTPEER, flags)
        except BaseException:
            os.close(controller)
            raise

    async def set_path_rules(self, rules: plans.PathRules) -> None:
        """Return once the mediator in the launcher judges by newer rules, or raise Unavailable."""
        with starting(), trio.CancelScope(shield=True):
            ours, theirs = channel()
            with ours:
                with theirs:
                    request = protocol.SetPathRules(rules, Descriptor(theirs.fileno()))
                    protocol.send_request(self._launcher, request)
                await answer(ours, self._wake)

    async def _kill(self) -> bool:
        """Kill all that is inside, and release what the subclass holds. Return whether it died."""
        raise NotImplementedError

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._is_free:
                if self._launcher.fileno() < 0:
                    return
                self.may_have_outlived_closing = not await self._kill()
                self.trace()
                self._lost = True
                await self._wait_for_answers()
                trio.lowlevel.notify_closing(self._launcher)
                self._launcher.close()
                if self._terminals >= 0:
                    os.close(self._terminals)


class SupervisedSandbox(LaunchedSandbox):
    """This sandbox is forked from a session process, under a supervisor that outlives it."""

    _HELPERS = 2
    """The generations from the supervisor down to the launcher."""

    def __init__(
        self,
        confinement: Confinement,
        tightening: Callable[[Confinement], protocol.Request],
        *,
        is_mediated: bool,
    ) -> None:
        """`tightening` gives the request that applies a newer Confinement, or raises Unavailable.

        The sandbox owns nothing until `build` is called.
        """
        super().__init__(confinement, is_mediated=is_mediated)
        self._tightening = tightening

    async def build(
        self, process: SessionProcess, whole: plans.SandboxPlan, limits: Limits
    ) -> None:
        """Have the session process build the sandbox. If that fails or is cancelled, close it."""
        self._wake = functools.partial(process.wake, self._HELPERS)
        self._supervisor, supervisor = channel()
        try:
            self._launcher, launcher = channel()
        except OSError:
            with self._supervisor, supervisor:
                raise
        try:
            with supervisor, launcher:
                ends = Descriptor(supervisor.fileno()), Descriptor(launcher.fileno())
                protocol.send_request(process.channel, protocol.OpenSandbox(whole, *ends))
            await self.wait_until_built()
            self.pid = (await answer(self._supervisor, self._wake)).pid
            if process.cgroup:
                self._counters = Cgroup(process.cgroup, self.pid, limits)
        except BaseException:
            await self.aclose()
            raise

    async def tighten(self, confinement: Confinement) -> None:
        async with self._is_free:
            try:
                protocol.send_request(self._supervisor, self._tightening(confinement))
            except OSError as error:
                raise Unavailable(f"the sandbox is gone ({error.strerror})", "run again") from None
            with trio.CancelScope(shield=True):
                await answer(self._supervisor, self._wake)

    async def _kill(self) -> bool:
        with self._supervisor, contextlib.suppress(OSError), (wait := trio.move_on_after(TIMEOUT)):
            self._supervisor.shutdown(socket.SHUT_WR)
            while True:
                await waking.until_readable(self._supervisor, self._wake)
                if not self._supervisor.recv(protocol.MAX_BYTES):
                    break
        if isinstance(self._counters, Cgroup):
            self._counters.remove()
        return not wait.cancelled_caught
