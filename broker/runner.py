"""Runs commands, each in a sandbox that is true to the policy and the disk as they are now."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import trio
from msgspec import Struct

from stockade.backends.interface import Backend, Call, Protection, SandboxLost, Site, Unavailable
from stockade.broker import outcome
from stockade.broker.authority import Authority, Errand, Lapsed, Refused
from stockade.broker.capture import Output
from stockade.broker.events import Event, EventKind, Events
from stockade.broker.guard.guard import Guard
from stockade.broker.guard.tenant import CommandTenant
from stockade.broker.network.gateway import Gateway
from stockade.broker.pipes import Stream
from stockade.broker.pool import Berth, Pool
from stockade.broker.premises import Premises
from stockade.broker.process import Process, Stop, Wiring
from stockade.broker.result import Denial, Result, Status, Usage
from stockade.broker.watchdog import Ward, Watchdog
from stockade.policy import limits
from stockade.policy.access import Widening, judge
from stockade.policy.confinement import Confinement, Network, PrivateFolders, compile_policy
from stockade.policy.decision import SHELL, Capability, Need
from stockade.policy.grants import Grant, Scope
from stockade.policy.model import Policy
from stockade.policy.profiles import Effect
from stockade.policy.survey import Survey

MAX_LASTING = 64
_ATTEMPTS = 3
_NO_WIDENING = Widening()


class Launch(Struct, frozen=True):
    """A command in its final form, with all that it needs."""

    errand: Errand
    needs: Sequence[Need]
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    timeout: float | None
    is_internal: bool = False
    """Whether it serves a file action or a shell, so that nobody is told of its output."""


class Running(Struct, eq=False):
    launch: Launch
    tenant: CommandTenant
    berth: Berth
    ward: Ward
    grants: list[Grant] = []
    line: tuple[Sequence[Need], list[Grant]] = (), []
    """What the line that a shell is running needs and rests on."""


class Runner:
    def __init__(
        self,
        authority: Authority,
        premises: Premises,
        guard: Guard,
        events: Events,
        gateway: Gateway,
        backend: str,
        nursery: trio.Nursery,
    ) -> None:
        self._authority, self._premises = authority, premises
        self._guard, self._events, self._gateway = guard, events, gateway
        network = Network.OPEN if authority.policy.has_open_network else Network.PRIVATE
        site = Site(premises.folder, premises.janitor.lifeline, network)
        self.pool = Pool(backend, site, gateway, nursery)
        self._compiled: tuple[Policy, Survey, Confinement] | None = None
        self._running: list[Running] = []
        self._started: set[str] = set()
        self._own_ports: set[int] = set()
        self._wanted: dict[Call, set[str]] = {Call.CREATE: set(), Call.MAKE_FOLDER: set()}
        self._made_for_policy: tuple[Policy | None, list[str]] = None, []
        self._turns = trio.CapacityLimiter(authority.policy.limits.concurrent)
        self._lasting = 0
        self._closed: Stop | None = None
        self._watchdog = Watchdog()
        authority.on_revoke = self._end_dependants
        nursery.start_soon(self._watchdog.keep_watch)
        nursery.start_soon(self.pool.retire_the_idle)

    def _usual(self, policy: Policy, survey: Survey) -> Confinement:
        compiled = self._compiled
        if compiled is None or compiled[0] is not policy or compiled[1] is not survey:
            confinement = compile_policy(
                policy, survey, self._premises.private(policy), _NO_WIDENING
            )
            compiled = self._compiled = policy, survey, confinement
        return compiled[2]

    async def lacks(self) -> Mapping[Protection, str]:
        """What the backend of the last command does not give."""
        return self.pool.lacks(self._usual(self._authority.policy, await self._guard.current()))

    async def backend(self) -> Backend | None:
        """The one whose loopback commands share. None if that is simply the host's."""
        usual = self._usual(self._authority.policy, await self._guard.current())
        return None if usual.network is Network.OPEN else await self.pool.in_use(usual)

    async def run(self, launch: Launch, wiring: Wiring) -> Result:
        """Raises Lapsed unless the command is allowed at the moment that it starts."""
        turn = launch.errand.ticket
        if wiring.is_lasting and self._lasting >= MAX_LASTING:
            message = f"A session can have {MAX_LASTING} jobs and shells at once; stop one."
            raise Refused(Result(Status.LIMIT, "limit_jobs", message))
        is_queued = not wiring.is_lasting and not self._turns.available_tokens
        if wiring.is_lasting:
            self._lasting += 1
        elif is_queued:
            await self._turns.acquire_on_behalf_of(turn)
        else:
            self._turns.acquire_on_behalf_of_nowait(turn)
        try:
            if is_queued:
                await self._guard.current()
            return await self._prepare_and_try(launch, wiring)
        except OSError as error:
            if launch.errand.ticket.id in self._started:
                raise  # from the caller's own `on_output`
            remedy = "free some disk space or file descriptors"
            raise Unavailable(f"the sandbox could not be prepared ({error})", remedy) from error
        finally:
            self._started.discard(launch.errand.ticket.id)
            if wiring.is_lasting:
                self._lasting -= 1
            else:
                self._turns.release_on_behalf_of(turn)

    async def _prepare_and_try(self, launch: Launch, wiring: Wiring) -> Result:
        policy, widening = self._authority.policy, self._widening(launch)
        if self._made_for_policy[0] is not policy:
            self._made_for_policy = policy, self._make_roots(policy.write)
            if self._made_for_policy[1]:
                await self._guard.current()
        if not widening:
            return await self._try(launch, wiring, policy, widening, None)
        made = self._make_roots(sorted(widening.write), widening, " ".join(launch.argv))
        private = self._premises.fresh(policy)
        self._premises.hold_roots(made)
        try:
            await self._guard.current()
            return await self._try(launch, wiring, policy, widening, private)
        finally:
            self._premises.release_roots()
            if private:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._premises.discard, private)

    def _make_roots(
        self, roots: Sequence[str], widening: Widening = _NO_WIDENING, command: str = ""
    ) -> list[str]:
        """A protected name in a writable folder needs no making: it only stops being reserved."""
        policy, survey = self._authority.policy, self._guard.last

        def may_write(path: str) -> bool:
            return judge(policy, survey, path, True, widening).effect is Effect.ALLOW

        wanted = [
            root for root in roots if may_write(root) and not may_write(os.path.dirname(root))
        ]
        files, folders = self._wanted[Call.CREATE], self._wanted[Call.MAKE_FOLDER]
        return self._premises.make_roots(wanted, files, folders, command)

    def _widening(self, launch: Launch) -> Widening:
        """Exactly the paths and hosts that it named and that the policy alone does not allow."""
        if len(launch.needs) == 1:
            return _NO_WIDENING

        def beyond(capability: Capability) -> frozenset[str]:
            named = (need for need in launch.needs if need.capability is capability)
            decided = ((need.resource, self._authority.decide(need).effect) for need in named)
            return frozenset(path for path, effect in decided if effect is not Effect.ALLOW)

        return Widening(
            beyond(Capability.READ), beyond(Capability.WRITE), beyond(Capability.CONNECT)
        )

    async def _try(
        self,
        launch: Launch,
        wiring: Wiring,
        policy: Policy,
        widening: Widening,
        private: PrivateFolders | None,
    ) -> Result:
        """Nothing is tried again once it may have started."""

        def confine(survey: Survey) -> Confinement:
            if widening:
                return compile_policy(policy, survey, private, widening)
            return self._usual(policy, survey)

        survey = self._guard.last
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                confinement = confine(survey)
                warm = None if widening else self.pool.take_warm(confinement)
                berth = warm or await self.pool.open(confinement)
                tenant = CommandTenant(berth.sandbox, confinement, widening, confine)
                return await self._run(launch, wiring, policy, tenant, survey, berth)
            except SandboxLost:  # a warm one had died while it was idle
                refusal = Unavailable("each new sandbox died", "look for what kills them")
            except Unavailable as error:
                refusal, planned = error, survey
                # It may have failed over a path that changed while it was being built.
                if attempt == _ATTEMPTS or (survey := await self._guard.current()) is planned:
                    break
        raise refusal

    async def _run(
        self,
        launch: Launch,
        wiring: Wiring,
        policy: Policy,
        tenant: CommandTenant,
        survey: Survey,
        berth: Berth,
    ) -> Result:
        confinement = tenant.confinement
        identity, events = launch.errand.ticket.id, self._events
        output = Output(policy.limits.output)

        def keep(stream: Stream, data: bytes) -> None:
            output.add(stream, data)
            if events and not launch.is_internal:
                events.emit(Event(EventKind.OUTPUT, identity, stream=stream, data=data))

        process = Process(berth.sandbox, berth.pipes, wiring, keep)
        private = confinement.private
        folders = (private.tmp, private.shm, private.home) if private else ()
        ward = Ward(berth.sandbox, process, policy.limits, folders, berth.cpu_seconds)
        running = Running(launch, tenant, berth, ward)
        try:
            await self._guard.admit(tenant, survey)
            self._gateway.lend(berth.door, launch.errand)
            try:
                await self._supervise(running, policy, is_lasting=wiring.is_lasting)
            finally:
                caller = self._gateway.take_back(berth.door)
                await self._guard.release(tenant)
            hit = await self._watchdog.judge(ward, output)
        finally:
            self._watchdog.remove(ward)
            is_unchanged = tenant.confinement is confinement and not tenant.failure
            if process.exit and is_unchanged and not (tenant.widening or berth.sandbox.exceeded()):
                berth.cpu_seconds += process.exit.cpu_seconds
                self.pool.keep_warm(berth)
            else:
                await berth.aclose()
        result = outcome.of_exit(process.exit, launch.argv[0], launch.cwd)
        if tenant.failure:
            result = outcome.of_refusal(tenant.failure, ran=True)
        if stop := process.stopped or hit:
            stop.put_into(result)
        if result.usage and ward.peak_memory > result.usage.peak_memory:
            result.usage = Usage(result.usage.cpu_seconds, ward.peak_memory)
        output.put_into(result)
        result.backend, result.notices = berth.backend, tenant.notices
        if caller:
            result.denials = caller.denials
        self._explain(result, launch.cwd, policy, tenant)
        return result

    async def _supervise(self, running: Running, policy: Policy, *, is_lasting: bool) -> None:
        launch, process = running.launch, running.ward.process
        if why := self._closed:
            raise Refused(Result(why.status, why.reason, why.message))
        if policy is not self._authority.policy:
            raise Lapsed
        grants = running.grants = self._authority.spend(launch.errand.ticket, launch.needs)
        process.start(launch.argv, launch.cwd, launch.env)
        self._started.add(launch.errand.ticket.id)
        self._running.append(running)
        self._watchdog.add(running.ward)
        if self._events:
            errand = launch.errand
            self._events.emit(Event(EventKind.STARTED, errand.ticket.id, action=errand.action))
        timeout = policy.limits.seconds(launch.timeout)
        if not is_lasting:
            timeout = timeout or limits.USUAL_TIMEOUT
        elif launch.needs[0].variant == SHELL:  # it is each line that has one
            timeout = None
        for grant in grants:
            if grant.scope is Scope.SESSION:
                process.stop_at(grant.expires, _GRANT_LAPSED)
        try:
            await process.supervise(timeout, alone=len(self._running) == 1)
        finally:
            self._running.remove(running)

    def find(self, process: Process | None) -> Running | None:
        return next((each for each in self._running if each.ward.process is process), None)

    def begin_line(
        self, shell: Running, errand: Errand, needs: Sequence[Need], grants: list[Grant]
    ) -> None:
        """Until `end_line`, what the shell asks for and is denied is this line's."""
        shell.line = needs, grants
        shell.berth.sandbox.forget_attempts()
        self._lend_door(shell, errand)

    async def end_line(self, shell: Running, result: Result, cwd: str) -> None:
        shell.line, result.backend = ((), []), shell.berth.backend
        result.denials = self._lend_door(shell, shell.launch.errand)
        if shell in self._running:
            await self._guard.sweep_after(shell.tenant)
            result.notices += shell.tenant.notices
            shell.tenant.notices.clear()
        self._explain(result, cwd, self._authority.policy, shell.tenant)

    def _lend_door(self, shell: Running, errand: Errand) -> list[Denial]:
        if shell not in self._running:
            return []
        door = shell.berth.door
        self._gateway.lend(door, errand)
        return door.caller.hand_over(errand) if door.caller else []

    def _explain(self, result: Result, cwd: str, policy: Policy, tenant: CommandTenant) -> None:
        trace = tenant.sandbox.trace()
        if trace.named:
            self._premises.unmake_roots(trace.named, wanted=trace.named)
        if not (trace.attempts or result.denials) and result.status is not Status.FAILED:
            return
        from stockade.broker.denials import Reporter

        for each in (trace, *(running.tenant.sandbox.trace() for running in self._running)):
            for call, target in each.attempts:
                if call is Call.BIND:
                    with contextlib.suppress(ValueError):
                        self._own_ports.add(int(target.rpartition(":")[2]))
                elif call in self._wanted and len(self._wanted[call]) < 1000:
                    self._wanted[call].add(target)
        survey, ports = self._guard.last, self._own_ports | self._gateway.ports
        reporter = Reporter(policy, survey, tenant.confinement, tenant.widening, ports)
        reporter.explain(result, trace, cwd)

    def _end_dependants(self, grant: Grant) -> None:
        self._gateway.recheck()
        for running in self._running:
            if grant in running.grants or grant in running.line[1]:
                running.ward.process.stop(_GRANT_LAPSED)

    def end_those_beyond(self, policy: Policy, survey: Survey | None) -> None:
        """End the running commands that a new policy would not have started as they are."""
        self._turns.total_tokens = policy.limits.concurrent
        for running in self._running:
            confinement, needs = (
                running.tenant.confinement,
                (*running.launch.needs, *running.line[0]),
            )
            allowed = survey is not None and all(
                self._authority.decide(need).effect is Effect.ALLOW for need in needs
            )
            if (
                survey is None
                or not allowed
                or (policy.has_defaults and confinement.private is None)
                or confinement.exceeds(
                    compile_policy(policy, survey, confinement.private, _NO_WIDENING)
                )
            ):
                why = "The command was ended, as the policy no longer allows all that it had."
                running.ward.process.stop(Stop(Status.CANCELLED, "policy_narrowed", why))

    def end_all(self, why: Stop) -> None:
        self._closed = why
        for running in self._running:
            running.ward.process.stop(why)


_GRANT_LAPSED = Stop(
    Status.CANCELLED,
    "grant_lapsed",
    "The command was ended, as an approval that it used has lapsed.",
)
