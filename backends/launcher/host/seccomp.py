"""The seccomp filters: which calls are refused, and which go to the mediator."""

import contextlib
import ctypes.util
import errno
import functools
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from types import ModuleType

from stockade.backends.interface import CannotTrap, Unavailable
from stockade.backends.launcher.plans import DRAFT_DESCRIPTORS, LOOKUPS
from stockade.backends.launcher.restrict import NEW_LISTENER, PR_SET_DUMPABLE
from stockade.backends.launcher.syscalls import AT_FDCWD, CLONE_NEWUSER, O_UNNAMED, memfd_create

# A comparison of one argument: (index, operator, value) or (index, MASKED, mask, value).
Test = tuple[int, ...]
Rule = tuple[int, str, tuple[Test, ...]]
NE, EQ, GT, MASKED = 1, 4, 6, 7

TRAP, _KILL, _ALLOW, _ERRNO = 0x7FC00000, 0x80000000, 0x7FFF0000, 0x50000
_REFUSE, _PRETEND_MISSING = _ERRNO | errno.EPERM, _ERRNO | errno.ENOSYS
_NO_FAMILY, _NO_PROTOCOL = _ERRNO | errno.EAFNOSUPPORT, _ERRNO | errno.EPROTONOSUPPORT
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Later calls (mseal is this one) have not been reviewed, and look missing. Callers fall back.
_LAST_REVIEWED = 462
# An older libseccomp does not know these.
_NUMBERS = {"openat2": 437, "faccessat2": 439, "mount_setattr": 442, "quotactl_fd": 443}
_NUMBERS |= {"fchmodat2": 452}
_UNKNOWN = -1

_REFUSED = {
    "they change what the sandbox is made of": "mount umount2 pivot_root chroot setns open_tree"
    " move_mount fsopen fsconfig fsmount fspick mount_setattr",
    "they open files without a path": "open_by_handle_at",
    "the kernel's keyrings are shared with the host": "add_key keyctl request_key",
    "they are large parts of the kernel that ordinary work does not use": "bpf perf_event_open"
    " userfaultfd fanotify_init",
    "they run the machine": "kexec_load kexec_file_load init_module finit_module delete_module"
    " reboot swapon swapoff acct quotactl quotactl_fd syslog iopl ioperm vhangup",
}
_MISSING = {
    "its arguments are in memory, where a filter cannot see them": "clone3",
    "a ring makes calls that no filter sees": "io_uring_setup io_uring_enter io_uring_register",
}
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_PROTOCOLS = (0, socket.IPPROTO_TCP, socket.IPPROTO_UDP)
_TYPING_INTO_A_TERMINAL = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
# Where each call takes a file's mode. A setuid file would hand this user's rights to the others.
_MODE_AT = {"creat": 1, "mknod": 1, "mknodat": 2}
# Where there is a mediator, it is the one that refuses these, so that it can report them.
_NEW_MODE_AT = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}
OPEN_FLAGS_AT = {"open": 1, "openat": 2}
_EXECUTE_BITS = (stat.S_IXUSR, stat.S_IXGRP, stat.S_IXOTH)
_CREATING = (os.O_CREAT, O_UNNAMED)

_ON_FILES = {
    "its flags are in memory, so it may do any of the below": "openat2",
    "they make, move or remove names": "creat mkdir mkdirat mknod mknodat symlink symlinkat link"
    " linkat rename renameat renameat2 unlink unlinkat rmdir",
    "they change a file by its path, and Landlock does not cover them": "chmod fchmodat fchmodat2"
    " chown lchown fchownat truncate utime utimes futimesat setxattr lsetxattr removexattr"
    " lremovexattr",
}
_CHANGING_USERS = "setuid setgid setreuid setregid setresuid setresgid setgroups fchown"
OF_A_PROCESS = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
_F_SETLEASE = 1024

NO_LISTENER = (
    "calls cannot be trapped",
    "use Linux 5.19 or newer, outside any other sandbox that traps calls; on WSL2, turn off "
    "networkingMode=mirrored",
)


def failing(error: int) -> int:
    return _ERRNO | error


def is_int(index: int, value: int) -> Test:
    """The kernel ignores the upper half of an `int`, so a filter must too."""
    return (index, MASKED, 0xFFFFFFFF, value)


def has_bit(index: int, bit: int) -> Test:
    return (index, MASKED, bit, bit)


def refusals(*, is_root: bool = False) -> Iterator[Rule]:
    """Yield the rules that refuse calls in every Linux sandbox."""
    for table, action in ((_REFUSED, _REFUSE), (_MISSING, _PRETEND_MISSING)):
        for names in table.values():
            yield from ((action, name, ()) for name in names.split())
    for name in ("clone", "unshare"):
        yield _REFUSE, name, (has_bit(0, CLONE_NEWUSER),)
    for request in _TYPING_INTO_A_TERMINAL:
        yield _REFUSE, "ioctl", (is_int(1, request),)
    yield from _as_root() if is_root else _making_setuid_files()
    # Some families, such as vsock, do not stop at a network namespace.
    for test in _none_of(0, _FAMILIES):
        yield _NO_FAMILY, "socket", (test,)
    yield _NO_FAMILY, "socketpair", ((0, NE, socket.AF_UNIX),)
    for family in (socket.AF_INET, socket.AF_INET6):
        for test in _none_of(2, _PROTOCOLS):
            yield _NO_PROTOCOL, "socket", ((0, EQ, family), test)
    yield _NO_PROTOCOL, "socket", ((0, EQ, socket.AF_NETLINK), (2, NE, 0))  # only routing tables


def _making_setuid_files() -> Iterator[Rule]:
    for name, index in _MODE_AT.items():
        yield _REFUSE, name, (has_bit(index, stat.S_ISUID),)
    for name, index in OPEN_FLAGS_AT.items():
        for flag in _CREATING:
            yield _REFUSE, name, (has_bit(index, flag), has_bit(index + 1, stat.S_ISUID))


def _as_root() -> Iterator[Rule]:
    """Yield the rules by which a change of user seems to succeed, where only one user exists.

    The mediator does the same for `chown` by path, and makes a setuid file without that bit.
    """
    yield from ((failing(0), name, ()) for name in _CHANGING_USERS.split())


def _none_of(index: int, allowed: tuple[int, ...]) -> Iterator[Test]:
    yield index, GT, max(allowed)
    yield from ((index, EQ, value) for value in range(max(allowed)) if value not in allowed)


def _sparing_pid_1() -> Iterator[Rule]:
    """Yield rules that protect the launcher, whose limits and priority later commands inherit."""
    for name in ("sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr"):
        yield _REFUSE, name, (is_int(0, 1),)
    yield _REFUSE, "prlimit64", (is_int(0, 1), (2, NE, 0))
    for name, whole_user in (("setpriority", 2), ("ioprio_set", 3)):
        yield _REFUSE, name, (is_int(1, 1),)
        yield _REFUSE, name, (is_int(0, whole_user),)


class Reads(IntEnum):
    """Which opens for reading are trapped."""

    NONE = 0
    FILES = 1
    ALL = 2


def is_among(index: int, numbers: range) -> Test:
    """Test for a range whose length is a power of two, and divides its start."""
    return (index, MASKED, 0xFFFFFFFF & -len(numbers), numbers[0])


def file_traps(reads: Reads) -> Iterator[Rule]:
    """Yield the rules that send calls to the part of the mediator that every backend has."""
    # Each is a mask and a value. A descriptor that is opened with O_PATH gives no access.
    opens = [(bit, bit) for bit in (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)]
    if reads:  # folders are left out where they can be, which keeps `find` fast
        opens.append((os.O_DIRECTORY if reads is Reads.FILES else 0, 0))
    for name, at in OPEN_FLAGS_AT.items():
        yield from ((TRAP, name, ((at, MASKED, mask | os.O_PATH, value),)) for mask, value in opens)
    yield from ((TRAP, name, ()) for names in _ON_FILES.values() for name in names.split())
    for name in ("close", "dup", "dup2", "dup3", "fcntl"):
        yield TRAP, name, (is_among(0, DRAFT_DESCRIPTORS),)
    yield from ((TRAP, name, ((0, NE, 0),)) for name in OF_A_PROCESS.split())


def lookup_traps(*, relative_too: bool) -> Iterator[Rule]:
    """Yield the rules that send look-ups by path to the mediator.

    Unless `relative_too`, those that start at a descriptor are left out, which keeps `find` fast.
    """
    from_cwd = () if relative_too else (is_int(0, AT_FDCWD & 0xFFFFFFFF),)
    yield from ((TRAP, name, from_cwd if call.path else ()) for name, call in LOOKUPS.items())
    yield TRAP, "open", ()
    yield TRAP, "openat", from_cwd


def mediator_refusals() -> Iterator[Rule]:
    """Yield the rules that keep a command from getting round a mediator, or stalling it."""
    # Once the mediator had died, a listener of the command's own could let its calls go on.
    yield failing(errno.EBUSY), "seccomp", (has_bit(1, NEW_LISTENER),)
    # The mediator has to read the command's memory, so this only seems to succeed.
    yield failing(0), "prctl", (is_int(0, PR_SET_DUMPABLE),)
    yield failing(errno.EINVAL), "fcntl", (is_int(1, _F_SETLEASE),)


def _without_a_mediator() -> Iterator[Rule]:
    """Yield the rules that refuse what a mediator would have judged."""
    yield _PRETEND_MISSING, "openat2", ()
    yield from ((_REFUSE, name, (has_bit(at, stat.S_ISUID),)) for name, at in _NEW_MODE_AT.items())


@functools.cache
def refusing_filter(is_mediated: bool) -> bytes:
    """Return the program that refuses calls in a sandbox with namespaces."""
    more = mediator_refusals() if is_mediated else _without_a_mediator()
    return compile_filter([*refusals(), *_sparing_pid_1(), *more])


@functools.cache
def refusing_filter_for_root() -> bytes:
    """Return the same for commands that are root. It must never be used without a mediator."""
    return compile_filter([*refusals(is_root=True), *_sparing_pid_1(), *mediator_refusals()])


@functools.cache
def trapping_filter(
    reads: Reads, observe: bool, explains: bool, has_unlisted_matches: bool
) -> tuple[bytes, dict[int, str]]:
    """Return the program that traps calls in a sandbox with namespaces, and each call's name."""
    rules = [*file_traps(reads), (TRAP, "bind", ())]
    if has_unlisted_matches:  # no mount covers those, and these need no right to write
        rules += [(TRAP, name, ()) for name in ("fchmod", "fchown", "utimensat", "fremovexattr")]
    else:
        rules.append((TRAP, "utimensat", ((1, NE, 0),)))  # without a path, the mounts decide
        # No mount covers the hooks of a nested repository, and these could make one executable.
        bits = (*_EXECUTE_BITS, stat.S_ISUID, stat.S_ISGID)
        rules += [(TRAP, "fchmod", (has_bit(1, bit),)) for bit in bits]
    rules.append((TRAP, "fsetxattr", ()))
    rules += ((TRAP, name, ((1, NE, 0),)) for name in ("setpriority", "ioprio_set"))
    if explains:
        rules += lookup_traps(relative_too=True)
    if observe:
        rules += [(TRAP, "connect", ()), (TRAP, "sendto", ((4, NE, 0),))]
    return compile_traps(rules)


def compile_traps(rules: Sequence[Rule]) -> tuple[bytes, dict[int, str]]:
    """Return the program, and the name of each call by its number. Raises CannotTrap."""
    try:
        return compile_filter(rules), {number(name): name for _, name, _ in rules}
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise CannotTrap(*NO_LISTENER) from None  # libseccomp has asked the kernel


def check_memory_is_readable() -> None:
    """Raise CannotTrap if Yama would keep a mediator from reading its commands' arguments."""
    with contextlib.suppress(FileNotFoundError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        if int(file.read()) > 1:
            cause = "Yama forbids the mediator to read a command's memory"
            raise CannotTrap(cause, "set kernel.yama.ptrace_scope to 1")


def number(name: str) -> int:
    """Return a system call's number, which is negative if this architecture lacks it."""
    library = _libseccomp()
    found: int = _NUMBERS.get(name) or library.resolve_syscall(library.Arch.NATIVE, name)
    if found == _UNKNOWN:
        raise Unavailable(f"libseccomp does not know the call {name}", "update it to 2.5 or newer")
    return found


def compile_filter(rules: Iterable[Rule]) -> bytes:
    library = _libseccomp()
    program = library.SyscallFilter(_ALLOW)
    program.set_attr(library.Attr.CTL_OPTIMIZE, 2)  # a binary search, and not a list
    for action, name, tests in rules:
        if (call := number(name)) >= 0:
            program.add_rule(action, call, *(library.Arg(*test) for test in tests))
    with open(memfd_create(b"filter"), "w+b", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return _prologue() + file.readall()


def _prologue() -> bytes:
    """Return BPF that stops foreign architectures and unreviewed calls, which libseccomp cannot."""
    load, if_equal, if_greater, give = 0x20, 0x15, 0x25, 0x06
    instructions = (
        (load, 0, 0, 4),
        (if_equal, 1, 0, _ARCHITECTURES[os.uname().machine]),
        (give, 0, 0, _KILL),
        (load, 0, 0, 0),
        (if_greater, 0, 1, _LAST_REVIEWED),
        (give, 0, 0, _PRETEND_MISSING),
    )
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)


@functools.cache
def _libseccomp() -> ModuleType:
    if os.uname().machine not in _ARCHITECTURES:
        raise Unavailable(f"{os.uname().machine} is not supported", "use x86_64 or aarch64")
    # pyseccomp's search would start ldconfig twice, and then compilers that it finds on PATH.
    search, known = ctypes.util.find_library, {"seccomp": "libseccomp.so.2", "c": ""}
    ctypes.util.find_library = lambda name: known[name] if name in known else search(name)
    try:
        import pyseccomp
    except OSError as error:
        if os.strerror(errno.EMFILE) in str(error):  # the loader gives no number
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
        raise Unavailable("libseccomp is missing", "install the libseccomp2 package") from None
    finally:
        ctypes.util.find_library = search
    library: ModuleType = pyseccomp
    return library
