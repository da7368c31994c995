"""How Stockade starts a Python process of its own."""

import contextlib
import os
import re
import resource
import subprocess
import sys
from collections.abc import Hashable, Sequence
from types import ModuleType

from stockade.backends import descriptor_limit

_INHERITED_STATUS = (
    rb"(?m)^(?:Umask|[UG]id|Groups|Cap|NoNewPrivs|Seccomp|Cpus_allowed|Mems_allowed).*"
)
_LIMITS = sorted(
    {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
    - {resource.RLIMIT_NOFILE}
)
_NAMESPACES = ("mnt", "net", "user", "ipc", "uts", "cgroup", "pid_for_children")


def python() -> str:
    """Not a virtual environment's link to it, which may lie in the workspace."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def command(function: str, *arguments: object, needs: tuple[ModuleType, ...] = ()) -> list[str]:
    """Calls `module:function` with the arguments as text.

    The process takes nothing from the environment, the current folder or site-packages but
    Stockade and the packages that it `needs`. Its soft limit on descriptors is the one that this
    program had before Stockade raised it.
    """
    packages = (sys.modules["stockade"], *needs)
    folders = {os.path.dirname(os.path.dirname(p.__file__ or "")): None for p in packages}
    module, _, name = function.partition(":")
    code = f"import sys; sys.path += {list(folders)!a}; from {module} import {name}"
    limits = descriptor_limit.original(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    code += f"; import resource; resource.setrlimit(resource.RLIMIT_NOFILE, {limits})"
    return [python(), "-I", "-S", "-c", f"{code}; {name}(*sys.argv[1:])", *map(str, arguments)]


def inheritance() -> Hashable:
    """Return a value that changes with what a helper would inherit if it were started now.

    That is the user, the umask, the limits, the cgroup, the namespaces and the scheduling. A helper
    is shared only between sessions for which this is equal.
    """
    found: list[Hashable] = [os.getuid(), os.geteuid(), os.getpriority(os.PRIO_PROCESS, 0)]
    found += descriptor_limit.original(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    found += map(resource.getrlimit, _LIMITS)
    if sys.platform == "linux":
        try:
            with open("/proc/thread-self/status", "rb", 0) as file:
                found += re.findall(_INHERITED_STATUS, file.readall())
        except OSError:
            return object()  # which equals nothing
        for name in ("cgroup", "oom_score_adj", "attr/current"):
            with contextlib.suppress(OSError), open(f"/proc/thread-self/{name}", "rb", 0) as file:
                found.append(file.readall())
        for name in ("root", *(f"ns/{kind}" for kind in _NAMESPACES)):
            with contextlib.suppress(OSError):
                found.append(os.stat(f"/proc/thread-self/{name}")[1:3])
    return tuple(found)


def start(argv: list[str], descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    """Start a helper in a session of its own, where it inherits nothing but those descriptors."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        pass_fds=descriptors,
        start_new_session=True,
    )
