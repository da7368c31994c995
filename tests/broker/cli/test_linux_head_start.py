"""`stockade run` starts its fork server before its imports, and then uses and ends that one."""

import subprocess
from pathlib import Path

from support.processes import HANG_LIMIT, STOCKADE, started


def test_a_run_has_one_fork_server_and_leaves_none(scratch, backend):
    command = [STOCKADE, "run", f"--backend={backend}", "-c", "echo up; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(command, cwd=scratch.workspace, **pipes) as run:
        assert run.stdout.readline() == b"up\n"
        lists = Path(f"/proc/{run.pid}/task").glob("*/children")
        children = [Path("/proc", pid) for each in lists for pid in each.read_text().split()]
        servers = [each for each in children if b"fork_server" in (each / "cmdline").read_bytes()]
        assert len(servers) == (backend != "docker")
        run.stdin.close()
        assert run.wait(HANG_LIMIT) == 0
    assert not any(server.exists() for server in servers)
