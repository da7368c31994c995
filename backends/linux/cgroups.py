"""Hard limits on memory and processes, in a cgroup (version 2) that was delegated to the user."""

import contextlib
import os
import re

from stockade.policy.limits import Limits

VARIABLE = "STOCKADE_CGROUP"
REMEDY = (
    "limits on memory and processes are sampled; for hard ones, start Stockade under `systemd-run "
    f"--user -p Delegate=yes -p DelegateSubgroup=main`, or name a delegated cgroup in {VARIABLE}"
)
_MOUNT = "/sys/fs/cgroup"


def delegated() -> str | None:
    """Where sessions may make cgroups. Raises OSError if the named one cannot serve."""
    if folder := os.environ.get(VARIABLE):
        _enable(folder)
        return folder
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
        own = re.search(r"(?m)^0::(/.+)$", file.read())
        # Processes live in leaves alone, so it is the parent that can have more children.
        folder = os.path.dirname(_MOUNT + own[1]) if own else None
        if folder and {"user.delegate", "trusted.delegate"} & set(os.listxattr(folder)):
            _enable(folder)
            return folder
    return None


def _write(path: str, value: object) -> None:
    with open(os.open(path, os.O_WRONLY), "w") as file:
        file.write(str(value))


def _enable(folder: str) -> None:
    _write(f"{folder}/cgroup.subtree_control", "+memory +pids")


class Cgroup:
    """One sandbox's, in its keeper's, which removes both if the broker dies."""

    def __init__(self, keepers: str, launcher: int, limits: Limits) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(keepers)
        _enable(keepers)
        self._folder = f"{keepers}/{launcher}"
        os.mkdir(self._folder)
        _write(f"{self._folder}/memory.max", limits.memory)
        with contextlib.suppress(FileNotFoundError):  # a kernel without swap
            _write(f"{self._folder}/memory.swap.max", 0)
        _write(f"{self._folder}/memory.oom.group", 1)
        _write(f"{self._folder}/pids.max", min(limits.processes + 1, 1 << 22))
        _write(f"{self._folder}/cgroup.procs", launcher)
        self._exceeded: str | None = None

    def exceeded(self) -> str | None:
        for name, events, key in (("memory", "memory", "oom_kill"), ("processes", "pids", "max")):
            with (
                contextlib.suppress(FileNotFoundError),
                open(f"{self._folder}/{events}.events") as file,
            ):
                if re.search(rf"(?m)^{key} [1-9]", file.read()):
                    self._exceeded = self._exceeded or name
        return self._exceeded

    def remove(self) -> None:
        self.exceeded()
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)
