"""Gets the secrets of credential routes, on the host."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

import trio

from stockade.broker.network.host_programs import HostPrograms, output_of
from stockade.broker.network.http_error import HttpError
from stockade.policy.model import Policy
from stockade.policy.rules.routes import Route
from stockade.policy.scan import filesystem

KEPT_SECONDS = 60.0
"""How long the output of a `secret_command` is used before the program is run again."""
_MAX_BYTES = 1 << 14
_PROGRAM_SECONDS = 60.0  # enough to unlock a password manager


class Secrets:
    """Reads a route's secret at each use, so that it can be rotated."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._kept: dict[Route, tuple[bytes, float]] = {}
        self._turns: dict[Route, trio.Lock] = {}

    async def get(self, route: Route, policy: Policy, ever_writable: frozenset[str]) -> bytes:
        """Return the route's secret, or raise HttpError."""
        if route.secret_command:
            source = f"the output of {route.secret_command[0]}"
            text = (await self._output(route, policy, ever_writable)).decode(errors="replace")
        elif route.secret_file:
            source = route.secret_file
            found = filesystem.read_regular(route.secret_file, _MAX_BYTES) or b""
            text = found.decode("utf-8-sig", errors="replace")
        elif route.secret_from:
            from stockade.policy.scan.tools import registries

            source = f"the settings of {route.secret_from}"
            secret = await trio.to_thread.run_sync(registries.secret_for, route, self._environ)
            text = secret or ""
        else:
            source = f"the variable {route.secret_env}"
            text = self._environ.get(route.secret_env or "", "")
        if len(text) > _MAX_BYTES or not re.fullmatch(r"[ -~]+", text := text.strip()):
            self.forget(route)
            raise HttpError(
                502, f"The secret for {route.name} is missing from {source}, or is not one line."
            )
        return text.encode()

    def forget(self, route: Route) -> None:
        """Have the route's program run again at the next use."""
        self._kept.pop(route, None)

    async def _output(self, route: Route, policy: Policy, ever_writable: frozenset[str]) -> bytes:
        """Run the route's program, once for all the requests that wait for it."""
        async with self._turns.setdefault(route, trio.Lock()):
            output, until = self._kept.get(route, (b"", 0.0))
            if not output or until < trio.current_time():
                programs = await trio.to_thread.run_sync(
                    HostPrograms, policy, self._environ, ever_writable
                )
                output = await _run(route.secret_command or (), programs)
                self._kept[route] = output, trio.current_time() + KEPT_SECONDS
            return output


async def _run(argv: Sequence[str], programs: HostPrograms) -> bytes:
    """Return a program's output, or raise HttpError. Its errors may hold a secret, and are lost."""
    name = argv[0]
    program = os.path.expanduser(name) if "/" in name else programs.find(name)
    if program is None:
        raise HttpError(502, f"The program {name} was not found outside the writable roots.")
    if part := programs.writable_part(shlex.join([program, *argv[1:]])):
        raise HttpError(502, f"{name} was not run, as commands can write to {part}.")
    try:
        with trio.fail_after(_PROGRAM_SECONDS):
            status, output, _ = await output_of([program, *argv[1:]], programs.environ)
    except trio.TooSlowError:
        raise HttpError(504, f"{name} did not end within {_PROGRAM_SECONDS:g} s.") from None
    except OSError as error:
        raise HttpError(502, f"{name} could not be started: {error.strerror}.") from None
    if status:
        raise HttpError(502, f"{name} ended with {status}; run it yourself to see why.")
    return output
