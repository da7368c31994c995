"""A policy file is loaded, or refused with PolicyError. No TOML gets past the limits on depth."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from harness import fuzz

from stockade.policy import bounded_toml, keys
from stockade.policy.errors import PolicyError
from stockade.policy.loading import build
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import Settings

FOLDER = os.path.realpath(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)
os.mkdir(WORKSPACE := f"{FOLDER}/workspace")
os.environ.clear()
os.environ.update(HOME=f"{FOLDER}/home", PATH="/nonexistent")
HOST = HostEnvironment.current()


def depth(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, dict | list) else 0


def check(data: bytes) -> None:
    content = b"[profiles.a]\n" + data
    try:
        document = bounded_toml.loads(content.decode())
    except ValueError:
        return
    assert depth(document) <= bounded_toml.MAX_DEPTH * (bounded_toml.MAX_DEPTH + 3)
    Path(WORKSPACE, ".stockade.toml").write_bytes(content)
    try:
        build.load(WORKSPACE, None, None, Settings(), HOST)
    except PolicyError:
        return


if __name__ == "__main__":
    check(b'deny = ["{a,b}"]\nhttp = [{host = "\xc3\xa9.test", effect = "deny"}]')  # for imports
    fuzz(
        check,
        *(f'{key} = ["' for key in keys.of_kind(keys.ROOTS, keys.GLOBS, keys.HOSTS, keys.ENV)),
        *('"]\n', '"}]\n', '"\n', '","', "[profiles.b]\n", "[agents.b]\n", 'extends = "'),
        *('commands = [{effect = "deny", prefix = ["a"], rest = "', 'git = [{remote = "a.test:'),
        *('http = [{effect = "deny", host = "a.test", path = "/', 'limits.memory = "'),
        *('workdir = "/', 'image = "', 'sockets = ["', 'devices = ["', 'history_size = "'),
        *("{a,b}", "{1..9}", "**/", "../", "$HOME/", "\\u0000", "\\n", "a." * 150, '"""', "'''"),
    )
