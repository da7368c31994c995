"""Each way to run a command, set up to write the workspace, read the system and reach no host."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import trio

import stockade
from benchmarks.harness import CommandFailed, require_ok

Run = Callable[[list[str]], Awaitable[None]]
Way = Callable[[Path, bool], contextlib.AbstractAsyncContextManager[Run]]
"""Given a workspace, and whether commands will overlap."""

_SYSTEM = [p for p in ("/usr", "/etc", "/bin", "/lib", "/lib64", sys.prefix) if os.path.exists(p)]
_STOCKADE = str(Path(sys.executable).with_name("stockade"))


def _blocking(prepare: Callable[[Path], Callable[[list[str]], None]]) -> Way:
    @contextlib.asynccontextmanager
    async def way(workspace: Path, overlaps: bool) -> AsyncIterator[Run]:
        function = prepare(workspace)

        async def run(argv: list[str]) -> None:
            await trio.to_thread.run_sync(function, argv) if overlaps else function(argv)

        yield run

    return way


def _check(code: int, stderr: bytes) -> None:
    if code:
        raise CommandFailed(f"exit status {code}: {stderr[-500:]!r}")


def _command(prefix: Callable[[Path], list[str]]) -> Way:
    def prepare(workspace: Path) -> Callable[[list[str]], None]:
        words = prefix(workspace)

        def run(argv: list[str]) -> None:
            options = {"cwd": workspace, "stdin": subprocess.DEVNULL, "capture_output": True}
            done = subprocess.run([*words, *argv], **options)
            _check(done.returncode, done.stderr)

        return run

    return _blocking(prepare)


def _session(backend: str) -> Way:
    @contextlib.asynccontextmanager
    async def way(workspace: Path, _: bool) -> AsyncIterator[Run]:
        whole = {"output": "128M"}  # as the others keep all of it
        async with stockade.open_session(workspace, backend=backend, limits=whole) as session:

            async def run(argv: list[str]) -> None:
                require_ok(await session.run(argv))

            yield run

    return way


def _environment(workspace: Path) -> dict[str, str]:
    (workspace / ".tmp").mkdir(exist_ok=True)
    return {"PATH": os.environ["PATH"], "TMPDIR": str(workspace / ".tmp")}


def _nono(workspace: Path) -> Callable[[list[str]], None]:
    import nono_py as nono

    rights, env = nono.CapabilitySet(), list(_environment(workspace).items())
    for path in _SYSTEM:
        rights.allow_path(path, nono.AccessMode.READ)
    for path in (str(workspace), "/dev"):
        rights.allow_path(path, nono.AccessMode.READ_WRITE)
    rights.block_network()

    def run(argv: list[str]) -> None:
        done = nono.sandboxed_exec(rights, argv, cwd=str(workspace), env=env)
        _check(done.exit_code, done.stderr)

    return run


def _sandlock(workspace: Path) -> Callable[[list[str]], None]:
    import sandlock

    settings = {
        "fs_readable": [*_SYSTEM, "/proc"],
        "fs_writable": [str(workspace), "/dev"],
        "cwd": str(workspace),
        "env": _environment(workspace),
    }

    def run(argv: list[str]) -> None:
        done = sandlock.Sandbox(**settings).run(argv)  # one of these runs one command at a time
        _check(not done.success, done.stderr)

    return run


def _bubblewrap(workspace: Path) -> list[str]:
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    words += [word for path in _SYSTEM for word in ("--ro-bind", path, path)]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return [*words, "--bind", str(workspace), str(workspace), "--"]


def _srt(workspace: Path) -> list[str]:
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [str(workspace)], "denyWrite": []},
    }
    (file := workspace.with_suffix(".json")).write_text(json.dumps(settings))
    temp = _environment(workspace)["TMPDIR"]
    return ["srt", "--settings", str(file), "--", "env", f"TMPDIR={temp}"]


def ways() -> dict[str, Way]:
    """The first is the baseline."""
    backends = ["linux", "linux-landlock", *(["docker"] if "DOCKER_HOST" in os.environ else [])]
    return {
        "subprocess.run": _command(lambda _: []),
        **{f"Stockade, {backend}": _session(backend) for backend in backends},
        "nono-py": _blocking(_nono),
        "sandlock": _blocking(_sandlock),
        "bwrap": _command(_bubblewrap),
        "stockade run": _command(lambda _: [_STOCKADE, "run", "--"]),
        "codex sandbox": _command(lambda _: ["codex", "sandbox", "-P", ":workspace", "--"]),
        "srt": _command(_srt),
    }
