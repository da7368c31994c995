"""A PostgreSQL server of a test's own, whose user is `tester`."""

import contextlib
import glob
import os
import pwd
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support.processes import HANG_LIMIT, started


@contextlib.contextmanager
def serving() -> Iterator[Path]:
    """Yield the folder that holds a new server's socket. It has no TCP port."""
    programs = Path(max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))).parent
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pg-", dir="/var/tmp"))
        os.chmod(folder, 0o755)
        options = {"cwd": folder, "env": {}}
        if os.getuid() == 0:  # as whom it refuses to run
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        create = [programs / "initdb", "--no-sync", "-A", "trust", "-U", "tester", "data"]
        subprocess.run(create, check=True, capture_output=True, timeout=HANG_LIMIT, **options)
        serve = [programs / "postgres", "-D", "data", "-F", "-k", folder, "-h", ""]
        server = stack.enter_context(started(serve, stderr=subprocess.PIPE, **options))
        stack.callback(server.wait, HANG_LIMIT)
        stack.callback(server.send_signal, signal.SIGINT)
        assert any(b"ready to accept connections" in line for line in server.stderr)
        yield Path(folder)
