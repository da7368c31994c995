"""Runs commands that have been allowed, each in a sandbox that is true to the disk as it is now."""

from collections.abc import Mapping, Sequence

import trio
from msgspec import Struct

from stockade.backends.interface import Protection, SandboxLost, Site, Unavailable
from stockade.broker import outcome
from stockade.broker.capture import Capture, decode
from stockade.broker.guard.guard import Guard, Tenant
from stockade.broker.pool import Pool
from stockade.broker.premises import Premises
from stockade.broker.process import Process, Wiring
from stockade.broker.result import Result
from stockade.policy.confinement import (
    Confinement,
    Network,
    Widening,
    compile_policy,
)
from stockade.policy.model import Policy
from stockade.policy.survey import Survey

_ATTEMPTS = 3
_OUTPUT_BYTES = 1 << 20


class Launch(Struct, frozen=True):
    """A command in its final form."""

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    timeout: float | None
    widening: Widening = Widening()


class Runner:
    def __init__(
        self, policy: Policy, premises: Premises, guard: Guard, backend: str, nursery: trio.Nursery
    ) -> None:
        self._policy, self._premises, self._guard = policy, premises, guard
        network = Network.PRIVATE if policy.has_defaults else Network.OPEN
        site = Site(premises.folder, premises.janitor.lifeline, network)
        self.pool = Pool(backend, site, nursery)
        self._compiled: tuple[Survey, Confinement] | None = None

    def _usual(self, survey: Survey) -> Confinement:
        if self._compiled is None or self._compiled[0] is not survey:
            private = self._premises.private(self._policy)
            self._compiled = survey, compile_policy(self._policy, survey, private, Widening())
        return self._compiled[1]

    async def lacks(self) -> Mapping[Protection, str]:
        """What the backend of the last command does not give."""
        return self.pool.lacks(self._usual(await self._guard.current()))

    async def run(self, launch: Launch, wiring: Wiring, survey: Survey) -> Result:
        """Nothing is tried again once it may have started."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return await self._run(launch, wiring, survey)
            except SandboxLost:  # a warm one had died while it was idle
                refusal = Unavailable("each new sandbox died", "look for what kills them")
            except Unavailable as error:
                refusal, planned = error, survey
                # It may have failed over a path that changed while it was being built.
                if attempt == _ATTEMPTS or (survey := await self._guard.current()) is planned:
                    break
        return outcome.of_refusal(refusal)

    async def _run(self, launch: Launch, wiring: Wiring, survey: Survey) -> Result:
        confinement = self._usual(survey)
        sandbox, backend = self.pool.take_warm(confinement) or await self.pool.open(confinement)
        tenant = Tenant(sandbox, confinement, launch.widening, self._usual)
        captured = {"stdout": Capture(_OUTPUT_BYTES), "stderr": Capture(_OUTPUT_BYTES)}
        process = Process(sandbox, wiring, lambda stream, data: captured[stream].add(data))
        try:
            await self._guard.admit(tenant, survey)
            try:
                process.start(launch.argv, launch.cwd, launch.env)
                await process.supervise(launch.timeout)
            finally:
                await self._guard.release(tenant)
        finally:
            if process.exit and tenant.confinement is confinement and not tenant.failure:
                self.pool.keep_warm(confinement, sandbox, backend)
            else:
                await sandbox.aclose()
        result = outcome.of_exit(process.exit, launch.argv[0], launch.cwd)
        if tenant.failure:
            result = outcome.of_refusal(tenant.failure, ran=True)
        if stop := process.stopped:
            result.status, result.reason, result.message = stop.status, stop.reason, stop.message
        result.stdout, lossy = decode(captured["stdout"].content())
        result.stderr, result.lossy = decode(captured["stderr"].content())
        result.lossy |= lossy
        result.truncated = captured["stdout"].dropped + captured["stderr"].dropped
        result.backend, result.notices = backend, tenant.notices
        return result
