"""A session: one workspace and one policy, through which every action goes."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import trio

from stockade.backends.interface import Unavailable
from stockade.broker import outcome
from stockade.broker.guard.guard import Guard
from stockade.broker.nurseries import unwrapped
from stockade.broker.premises import Premises
from stockade.broker.process import Process, Sink, Wiring
from stockade.broker.result import Result, Status
from stockade.broker.runner import Launch, Runner
from stockade.policy import model, paths
from stockade.policy.actions import Path, Run
from stockade.policy.decision import Capability, Need, decide
from stockade.policy.errors import PolicyError
from stockade.policy.host import Host
from stockade.policy.profiles import Effect, Profile
from stockade.policy.settings import from_keywords


class Session:
    def __init__(self, policy: model.Policy, guard: Guard, runner: Runner) -> None:
        self._policy, self._guard, self._runner = policy, guard, runner

    async def run(
        self,
        command: str | Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: Sink | None = None,
    ) -> Result:
        async def feed(process: Process) -> None:
            await process.write(stdin.encode() if isinstance(stdin, str) else stdin or b"")
            process.close_stdin()

        wiring = Wiring(on_output, feed if stdin is not None else None, stdin is not None)
        return await self._run(Run(command, cwd, env, stdin, timeout), wiring)

    async def _run(self, action: Run, wiring: Wiring) -> Result:
        started = time.monotonic()
        try:
            result = await self._decide_and_run(action, wiring)
        except OSError as error:
            result = outcome.of_refusal(Unavailable(str(error), "free some resources"))
        result.policy_version, result.duration = self._policy.version, time.monotonic() - started
        return result

    async def _decide_and_run(self, action: Run, wiring: Wiring) -> Result:
        policy, command = self._policy, action.command
        argv = (
            ["/bin/bash", "-c", command]
            if isinstance(command, str)
            else [os.fspath(w) for w in command]
        )
        if not argv or any("\0" in word for word in argv):
            return Result(
                Status.INVALID, "invalid", "The command is empty or holds a NUL character."
            )
        self._runner.pool.prepare()
        survey = await self._guard.current()
        if decide(policy, survey, Need(Capability.RUN, "")).effect is not Effect.ALLOW:
            return Result(
                Status.DENIED, "profile", f"The {policy.profile} profile runs no command unasked."
            )
        cwd = policy.workspace
        if action.cwd is not None:
            cwd = paths.canonical(os.path.join(cwd, action.cwd))
            if decide(policy, survey, Need(Capability.READ, cwd)).effect is not Effect.ALLOW:
                return Result(
                    Status.DENIED, "cwd_outside_roots", f"The cwd {cwd} is outside the roots."
                )
        launch = Launch(argv, cwd, action.env or {}, action.timeout or policy.limits.timeout)
        return await self._runner.run(launch, wiring, survey)


@contextlib.asynccontextmanager
async def open_session(
    workspace: Path, profile: str | None = None, backend: str = "auto", **settings: Any
) -> AsyncIterator[Session]:
    host = Host.current()
    try:
        chosen = Profile(profile or Profile.WORKSPACE_WRITE)
    except ValueError:
        raise PolicyError(f"There is no profile named {profile!r}.") from None
    policy = model.build(os.fspath(workspace), chosen, from_keywords(settings), host)
    with contextlib.ExitStack() as stack, unwrapped():
        premises = Premises(host)
        stack.callback(premises.remove)
        guard = Guard(policy, host, premises.janitor)
        stack.callback(guard.close)
        async with trio.open_nursery() as nursery:
            runner = Runner(policy, premises, guard, backend, nursery)
            nursery.start_soon(guard.keep_watch)
            try:
                yield Session(policy, guard, runner)
            finally:
                nursery.cancel_scope.cancel()
                await runner.pool.aclose()
