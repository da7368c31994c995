"""All that this process and its brokers could leave behind."""

import contextlib
import ctypes
import glob
import os
from pathlib import Path

import docker
import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """So that what a killed broker leaves is still found among this process's descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def count() -> dict[str, int]:
    """Only while no session is open, as it collects every dead child."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    with contextlib.closing(docker.from_env()) as engine:
        containers = engine.api.containers(all=True, filters={"label": "stockade.session"})
    me = psutil.Process()
    return {
        "descriptors": me.num_fds(),
        "processes": len(me.children(recursive=True)),
        "threads": me.num_threads(),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "containers": len(containers),
        "temporary folders": sum(
            len(glob.glob(f"{parent}/stockade-{os.getuid()}/*")) for parent in ("/var/tmp", "/tmp")
        ),
    }
