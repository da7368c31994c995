"""Hard limits on memory and processes, in a cgroup (version 2) that was delegated to the user."""

import contextlib
import os
import re

from stockade.backends.interface import Unavailable
from stockade.backends.launcher.syscalls import write_setting
from stockade.policy.limits import Limits

VARIABLE = "STOCKADE_CGROUP"
REMEDY = (
    "limits on memory and processes are sampled; for hard ones, start Stockade under `systemd-run "
    "--user --pty --same-dir -p Delegate=yes -p DelegateSubgroup=main` (systemd 254 or newer), or "
    f"name a delegated cgroup in {VARIABLE}, which docs/jobs.md shows for an older systemd"
)
MAX_PIDS = 1 << 22  # the most that the kernel accepts as a limit
_MOUNT = "/sys/fs/cgroup"


def delegated() -> str | None:
    """Return the cgroup in which sessions may make theirs, if there is one.

    Raises OSError if the one that the environment names cannot be used.
    """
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


def _enable(folder: str) -> None:
    write_setting(f"{folder}/cgroup.subtree_control", "+memory +pids")


class Counters:
    """Reads how often the kernel has enforced a cgroup's limits."""

    def __init__(self, memory: str, pids: str) -> None:
        self._files = {"memory": (memory, "oom_kill"), "processes": (pids, "max")}
        self._exceeded: str | None = None
        self._counts, self._forgotten = dict.fromkeys(self._files, 0), dict.fromkeys(self._files, 0)

    @classmethod
    def of(cls, pid: int) -> "Counters":
        """Return the counters of the cgroup, of either version, that already holds the process."""
        with open(f"/proc/{pid}/cgroup") as file:
            folders = dict(line.rstrip("\n").split(":", 2)[1:] for line in file)
        if "memory" in folders:
            memory = f"{_MOUNT}/memory{folders['memory']}/memory.oom_control"
            return cls(memory, f"{_MOUNT}/pids{folders.get('pids')}/pids.events")
        return cls(*(f"{_MOUNT}{folders.get('')}/{name}.events" for name in ("memory", "pids")))

    def exceeded(self) -> str | None:
        for name, (path, key) in self._files.items():
            with contextlib.suppress(OSError), open(path) as file:  # it goes with its sandbox
                if count := re.search(rf"(?m)^{key} (\d+)", file.read()):
                    self._counts[name] = int(count[1])
            if self._counts[name] > self._forgotten[name]:
                self._exceeded = self._exceeded or name
        return self._exceeded

    def forget(self) -> None:
        """Have `exceeded` report only what happens from now on."""
        self.exceeded()
        self._exceeded, self._forgotten = None, dict(self._counts)


class Cgroup(Counters):
    """A Cgroup limits one sandbox. It lies in the session process's cgroup, and that process
    removes both if the broker dies.
    """

    def __init__(self, parent_cgroup: str, launcher: int, limits: Limits) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(parent_cgroup)
        _enable(parent_cgroup)
        self._folder = f"{parent_cgroup}/{launcher}"
        os.mkdir(self._folder)
        write_setting(f"{self._folder}/memory.max", limits.memory)
        with contextlib.suppress(FileNotFoundError):  # a kernel without swap
            write_setting(f"{self._folder}/memory.swap.max", 0)
        write_setting(f"{self._folder}/memory.oom.group", 1)
        try:
            write_setting(f"{self._folder}/cgroup.procs", launcher)
        except PermissionError:
            parent = os.path.dirname(parent_cgroup)
            cause = f"no process can be moved into {parent} from outside it"
            raise Unavailable(cause, "start Stockade in a child of that cgroup") from None
        # No command has started, so these tasks are the launcher's own threads.
        with open(f"{self._folder}/pids.current") as file:
            own_tasks = int(file.read())
        write_setting(f"{self._folder}/pids.max", min(limits.processes + own_tasks, MAX_PIDS))
        super().__init__(f"{self._folder}/memory.events", f"{self._folder}/pids.events")

    def remove(self) -> None:
        self.exceeded()
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)
