"""The broker's own Python, lent to a container, so that any image can run the launcher."""

import functools
import os
import subprocess
import sys
import sysconfig

from msgspec import Struct

from stockade import backends
from stockade.backends import interpreter
from stockade.backends.interface import Unavailable

HOME = "/.stockade"
SOCKET = f"{HOME}/socket"
_PACKAGE = "stockade.backends.docker"


class Runtime(Struct, frozen=True):
    files: dict[str, str]
    """Each place in the container, with its source."""
    python: list[str]
    environment: dict[str, str]

    def command(self, function: str, *numbers: int) -> list[str]:
        """Return a command that calls `module:function` of this package, with the socket's path."""
        module, _, name = function.partition(":")
        code = f"from {_PACKAGE}.{module} import {name}; {name}(*{(SOCKET, *numbers)!r})"
        return [*self.python, "-B", "-P", "-S", "-c", code]


@functools.cache
def runtime() -> Runtime:
    lister = interpreter.command(f"{_PACKAGE}.init:list_libraries")
    listed = subprocess.run(lister, env={}, cwd="/", stdin=subprocess.DEVNULL, capture_output=True)
    if listed.returncode:
        raise Unavailable("the container's launcher does not start", "reinstall Stockade")
    lines = os.fsdecode(listed.stdout).splitlines()
    loaders = {line[1:] for line in lines if line[0] == "*"}
    library = os.path.realpath(sysconfig.get_path("stdlib"))
    shared = sorted(
        {line for line in lines if line[0] == "/" and not line.startswith(f"{library}/")} - loaders
    )
    shared = [path for path in shared if "/lib-dynload/" not in path]
    sources = {
        "python": lister[0],
        "library": library,
        "code/stockade/__init__.py": sys.modules["stockade"].__file__ or "",
        "code/stockade/backends": backends.__path__[0],
        **dict(zip(["loader"], loaders, strict=False)),
        **{f"shared/{number}.so": path for number, path in enumerate(shared)},
    }
    return Runtime(
        {f"{HOME}/{place}": os.path.realpath(source) for place, source in sources.items()},
        [f"{HOME}/{program}" for program in ("loader", "python") if program in sources],
        {
            # What is loaded already is not looked for in the image.
            "LD_PRELOAD": ":".join(f"{HOME}/{name}" for name in sources if name[:7] == "shared/"),
            "PYTHONHOME": HOME,
            "PYTHONPATH": f"{HOME}/library:{HOME}/library/lib-dynload:{HOME}/code",
            "PYTHONUTF8": "1",
            "PYTHONCOERCECLOCALE": "0",
            "LC_ALL": "C",
        },
    )
