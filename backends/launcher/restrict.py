"""These functions give up rights irrevocably, for this process and all that it starts.

Each raises OSError if the kernel refuses, and the caller must then run nothing.
"""

import contextlib
import ctypes
import errno
import os
import resource
import stat
import struct
from collections.abc import Iterator

from stockade.backends.launcher.plans import Ruleset
from stockade.backends.launcher.syscalls import CLONE_NEWUSER, Handle, call, open_exactly, prctl

PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS = 4, 24, 28, 38
_NO_ROOT_LOCKED, _MAX_CAPABILITIES = 0b11, 64
NEW_LISTENER, WAIT_KILLABLE = 1 << 3, 1 << 5
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH, _CAP_FOWNER = 1 << 1, 1 << 2, 1 << 3
ROOT_CAPABILITIES = _CAP_DAC_OVERRIDE | _CAP_FOWNER
"""What commands keep with `root`. Without these, dpkg cannot reopen its own files of mode 0."""
_RULE_PATH_BENEATH, _SET_MODE_FILTER, _BPF_INSTRUCTION_SIZE = 1, 1, 8


def set_limits(limits: dict[int, int]) -> None:
    """Lower the soft and hard resource limits. A limit that is already lower stays as it is."""
    for kind, most in limits.items():
        present = resource.getrlimit(kind)
        soft, hard = (most if value < 0 else min(value, most) for value in present)
        resource.setrlimit(kind, (soft, hard))


def drop_root() -> None:
    """Stop uid 0 from getting capabilities back when it starts a program."""
    prctl(_PR_SET_SECUREBITS, _NO_ROOT_LOCKED)
    _bound_capabilities(0)


def become_root(proc: int) -> None:
    """Become user 0 of a new user namespace, in which programs start with `ROOT_CAPABILITIES`.

    Only this user and its group exist there, so the capabilities apply to nobody else's files. The
    namespace owns none of the sandbox's other namespaces, and gives no right over them. `proc` is
    a writable view of /proc. The process must have one thread.
    """
    maps = {b"self/uid_map": os.geteuid(), b"self/gid_map": os.getegid()}
    call("unshare", CLONE_NEWUSER)
    for name, outside in maps.items():
        with Handle(os.open(name, os.O_WRONLY, dir_fd=proc)) as file:
            os.write(file, b"0 %d 1" % outside)
    _bound_capabilities(ROOT_CAPABILITIES)


def _bound_capabilities(kept: int) -> None:
    for capability in range(_MAX_CAPABILITIES):
        try:
            if not kept >> capability & 1:
                prctl(_PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL or capability == 0:
                raise
            break  # past the kernel's last


def _set_capabilities(effective: int, permitted: int) -> None:
    """Set the first 32 capabilities, and drop the later ones, which no helper uses."""
    sets = struct.pack("III12x", effective, permitted, 0)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), sets)


@contextlib.contextmanager
def bound_by_modes() -> Iterator[None]:
    """Have files' modes hold for this process within the block. It must have every capability."""
    everything = 0xFFFFFFFF
    _set_capabilities(everything & ~(_CAP_DAC_OVERRIDE | _CAP_DAC_READ_SEARCH), everything)
    try:
        yield
    finally:
        _set_capabilities(everything, everything)


def drop_capabilities(kept: int = 0) -> None:
    """Drop all other capabilities, forbid new privileges, and make this process untraceable."""
    _set_capabilities(kept, kept)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_DUMPABLE, 0)  # commands may not read or trace this process


def restrict_files(ruleset: Ruleset) -> None:
    """Enter a Landlock domain. No symbolic link in a rule is followed."""
    handle = _new_ruleset(ruleset.handled, ruleset.scopes)
    root = os.open(b"/", os.O_PATH)
    for path, rights in ruleset.rules.items():
        try:
            place = open_exactly(root, path)
        except FileNotFoundError:
            continue  # which grants less
        mode = os.fstat(place).st_mode
        if stat.S_ISSOCK(mode):  # a socket that is granted by name is there to be connected to
            rights = ruleset.handled
        if not stat.S_ISDIR(mode):
            rights &= ruleset.file_rights
        call("landlock_add_rule", handle, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        os.close(place)
    call("landlock_restrict_self", handle, 0)
    os.close(root)
    os.close(handle)


def _new_ruleset(handled: int, scopes: int) -> int:
    attributes = struct.pack("QQQ", handled, 0, scopes)
    try:
        return call("landlock_create_ruleset", attributes, len(attributes), 0)
    except OSError as error:
        if error.errno != errno.EINVAL or not scopes:
            raise
    # Some RHEL 9 kernels report ABI 6 and lack its scopes. They are then treated as older ones.
    return _new_ruleset(handled, 0)


def restrict_to(folder: int, rights: int) -> None:
    """Leave the calling thread these Landlock rights only beneath the folder."""
    with Handle(_new_ruleset(rights, 0)) as handle:
        call("landlock_add_rule", handle, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, folder), 0)
        call("landlock_restrict_self", handle, 0)


def load_filter(program: bytes, flags: int = 0) -> int:
    """Load a seccomp program. With `NEW_LISTENER`, return the listener's descriptor."""
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // _BPF_INSTRUCTION_SIZE, ctypes.addressof(code))
    return call("seccomp", _SET_MODE_FILTER, flags, header)


def load_listener(program: bytes) -> int:
    """Load a filter that traps calls, and return the descriptor on which they arrive.

    With WAIT_KILLABLE, which came in Linux 5.19, a signal cannot make a program repeat a call that
    the mediator has already made for it.
    """
    return load_filter(program, NEW_LISTENER | WAIT_KILLABLE)
