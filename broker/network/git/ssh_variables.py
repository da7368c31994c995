"""Sets the variables that make git in a sandbox use the broker in place of `ssh`."""

import contextlib
import functools
import os
import shlex
import shutil

from stockade.backends import interpreter
from stockade.policy import paths
from stockade.policy.confinement import Confinement

_CLIENT_SOURCE = os.path.join(os.path.dirname(__file__), "ssh_client.py")
_CLIENT_COPY = "git-ssh.py"


def for_sandbox(confinement: Confinement, port: int, token: str) -> dict[str, str]:
    """Return git's variables for a sandbox, or none if its policy names an ssh of its own.

    The program that they name is copied into the sandbox's folder of settings, if it is not there.
    """
    if any(name in ("GIT_SSH", "GIT_SSH_COMMAND") for name, _ in confinement.environment):
        return {}
    client = _CLIENT_SOURCE
    if confinement.private and confinement.private.settings:
        client = f"{confinement.private.settings}/{_CLIENT_COPY}"
        if not os.path.exists(client):
            # Other commands must still start on a full disk. Python names the file that git lacks.
            with contextlib.suppress(OSError):
                shutil.copyfile(_CLIENT_SOURCE, client)
    return {
        "GIT_SSH_COMMAND": shlex.join([_python_in(confinement), "-I", "-S", client]),
        "GIT_SSH_VARIANT": "ssh",
        # Not an argument, which the machine's other users could read.
        "STOCKADE_GIT_PROXY": f"http://stockade:{token}@127.0.0.1:{port}",
    }


def _python_in(confinement: Confinement) -> str:
    """Return the broker's own Python if the sandbox has it, or else the one on its PATH."""
    roots = {*confinement.readable, *confinement.writable}
    python, library = _own_python()
    is_there = paths.nearest(python, roots) and paths.nearest(library, roots)
    return python if is_there and not confinement.image else "python3"


@functools.cache
def _own_python() -> tuple[str, str]:
    return interpreter.python(), os.path.realpath(os.path.dirname(os.__file__))
