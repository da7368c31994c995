"""Values for the names in `stockade.backends.seatbelt.macos`. Only a test can put them there."""

import shlex
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def script(path: Path, text: str) -> str:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def stand_ins(folder: Path) -> dict[str, object]:
    """Empty on a Mac, which has the real things."""
    if sys.platform == "darwin":
        return {}
    log, library = folder / "log.ndjson", folder / "sandbox_check.so"
    log.write_text('Filtering the log data using "..."\n')
    subprocess.run(["gcc", "-shared", "-o", library, _HERE / "sandbox_check.c"], check=True)
    program = [sys.executable, "-I", str(_HERE / "stand_in.py"), str(log)]
    follow = ["tail", "-s", "0.01", "-n", "+1", "-f", str(log)]
    return {
        "IS_RUNNING": True,
        "LIBRARY": str(library),
        "SANDBOX_EXEC": script(folder / "sandbox-exec", f'exec {shlex.join(program)} "$@"'),
        "LOG": script(folder / "log", f'test "$1" = stream && exec {shlex.join(follow)}'),
    }
