"""Authorizes the connections that the proxy makes on one command's behalf."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.authorization.authorizer import (
    ActionRecord,
    Authorizer,
    Refused,
    StaleDecision,
)
from stockade.broker.network.http_error import HttpError
from stockade.broker.result import Denial, DenialKind, Evidence
from stockade.policy import messages
from stockade.policy.decision import Decision
from stockade.policy.grants import Ticket
from stockade.policy.needs import Capability, HostNeed, HttpNeed, Need
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts, http

# A command may try this many new hosts in this many seconds, or it could flood the audit log.
_MAX_NEEDS, _PERIOD = 1000, 600.0
_MAX_OPEN_QUESTIONS = 32
_MAX_LOGGED_REQUESTS = 200  # allowed ones, after which the first of each kind is logged
_UNANSWERED = {*messages.NOT_APPROVED} - {"approval_never"}


class Observer(Struct, frozen=True):
    """How the owner of a command's connections takes part in them."""

    on_denial: Callable[[Denial], None]
    program_at: Callable[[int], Awaitable[str]]
    """Describes the program whose end of a connection has this port."""


class Connection:
    """One open connection, with the needs that must stay allowed. Cancelling `scope` closes it."""

    def __init__(self, client_port: int) -> None:
        self.client_port, self.scope = client_port, trio.CancelScope()
        self.needs: list[Need] = []
        self.is_anonymous = False
        """Whether the client may be another command's, and so gets only what all commands do."""
        self.names_checked: tuple[int, frozenset[str]] | None = None
        """For a tunnel to an address, its port and the names with rules that it is not one of."""


class Connections:
    """Tracks one command's connections, with its grants and denials. All end with the command."""

    def __init__(
        self,
        authorizer: Authorizer,
        record: ActionRecord,
        observer: Observer | None = None,
        *,
        trusts_authority: bool = False,
    ) -> None:
        self.trusts_authority = trusts_authority
        """Whether the command accepts the certificates of the session's own authority."""
        self._authorizer, self._record, self._observer = authorizer, record, observer
        self.denials: list[Denial] = []
        self._links: set[Connection] = set()
        self._turns: dict[Need, trio.Lock] = {}
        self._refused: dict[tuple[Need, str], tuple[HttpError, float]] = {}
        """Each refusal, with the time at which the need may be asked for again."""
        self._logged: set[tuple[Need, str]] = set()
        self._period_ends = trio.current_time() + _PERIOD
        self._waiting: list[tuple[Need, ActionRecord]] = []

    @property
    def ever_writable(self) -> frozenset[str]:
        """Every path that the session has been able to write. No host program may come from one."""
        return frozenset(self._authorizer.ever_writable)

    def hand_over(self, record: ActionRecord) -> list[Denial]:
        """Act for a shell's next line, or the shell itself, and return the denials until now."""
        self._deny_the_unanswered()
        denials, self.denials, self._record = self.denials, [], record
        self._refused, self._turns, self._logged = {}, {}, set()
        self.recheck()
        return denials

    @contextlib.contextmanager
    def link(self, client_port: int = 0) -> Iterator[Connection]:
        """Track a connection during the block, which is cancelled if it stops being allowed."""
        self._links.add(link := Connection(client_port))
        try:
            with link.scope:
                yield link
        finally:
            self._links.discard(link)

    def allows_anyone(self, need: Need) -> bool:
        """Return whether every command may connect, so that no proof is needed of who asks."""
        anyone = Ticket("", self._record.ticket.action, "")
        return self._authorizer.decide(need, anyone).effect is Effect.ALLOW

    def decide(self, need: Need) -> Decision:
        """Decide for the command, without asking or logging."""
        return self._authorizer.decide(need, self._record.ticket)

    async def obtain(self, link: Connection, need: Need) -> None:
        """Get a need allowed for one connection, or raise HttpError.

        Connections to one host take turns, so that one answer serves them all.
        """
        if link.is_anonymous and not self.allows_anyone(need):
            raise HttpError(407, f"{need.resource} takes the user and password in HTTPS_PROXY.")
        if isinstance(need, HttpNeed) and (decision := self.decide(need)).effect is Effect.ALLOW:
            await self._log_allowed(need, decision)
        else:
            await self._obtain_in_turn(link, need)
        link.needs.append(need)
        self._confirm(link)

    async def _log_allowed(self, need: HttpNeed, decision: Decision) -> None:
        """Log a request that is allowed. An install makes thousands, and none is turned away."""
        method = "GET" if need.method in http.DOWNLOADS else "POST"
        kind = replace(need, method=method, path=decision.rule), decision.policy_version
        key = need, decision.policy_version
        has_room = len(self._logged) < _MAX_LOGGED_REQUESTS
        if kind not in self._logged or (has_room and key not in self._logged):
            try:
                await self._authorizer.obtain(self._record, [need])
            except Refused as refused:
                raise HttpError(403, refused.result.message, refused.result.reason) from None
            self._logged |= {kind, key}

    async def _obtain_in_turn(self, link: Connection, need: Need) -> None:
        self._make_room_for(need)
        async with self._turns.setdefault(need, trio.Lock()):
            key, record = (need, self._authorizer.policy.version), self._record
            effect = self._authorizer.decide(need, record.ticket).effect
            if effect is not Effect.ALLOW and (earlier := self._standing_refusal(key)):
                raise earlier.with_traceback(None)
            will_ask = effect is Effect.ASK and self._authorizer.has_reviewer
            if will_ask and len(self._waiting) >= _MAX_OPEN_QUESTIONS:
                self.deny(need.resource, grantable=True)
                raise HttpError(429, f"{_MAX_OPEN_QUESTIONS} questions are open; try again later.")
            self._waiting.append((need, record))
            try:
                asking = record
                if will_ask and self._observer:
                    program = await self._observer.program_at(link.client_port)
                    trusts = self.trusts_authority
                    asking = replace(record, program=program, trusts_authority=trusts)
                # Once is enough, or a command could push all else out of the audit log.
                if effect is not Effect.ALLOW or key not in self._logged:
                    await self._authorizer.obtain(asking, [need])
                    self._logged.add(key)
            except Refused as refused:
                result = refused.result
                refusal = HttpError(403, result.message, result.reason)
                if record is self._record:  # and not a shell's earlier line
                    self.deny(need.resource, grantable=result.reason in messages.NOT_APPROVED)
                    self._refused[key] = refusal, trio.current_time() + refused.stands_for
                raise refusal from None
            finally:
                self._waiting.remove((need, record))

    def _make_room_for(self, need: Need) -> None:
        """Raise HttpError if the command has tried too many hosts lately."""
        if need in self._turns or len(self._turns) < _MAX_NEEDS:
            return
        if trio.current_time() < self._period_ends:
            self.deny(need.resource, grantable=False)
            problem = f"at most {_MAX_NEEDS} hosts in {_PERIOD / 60:g} minutes"
            raise HttpError(429, f"One command may try {problem}.")
        self._turns = {each: turn for each, turn in self._turns.items() if turn.locked()}
        self._refused, self._logged = {}, set()
        self._period_ends = trio.current_time() + _PERIOD

    def _standing_refusal(self, key: tuple[Need, str]) -> HttpError | None:
        """Return an earlier refusal, unless the person has since come, or allowed the need."""
        refusal, until = self._refused.get(key, (None, 0))
        if refusal is None or until < trio.current_time():
            return None
        is_back = refusal.reason == "no_reviewer" and self._authorizer.has_reviewer
        is_allowed = refusal.reason in _UNANSWERED and self._authorizer.is_remembered(key[0])
        return None if is_back or is_allowed else refusal

    def screen(
        self,
        link: Connection,
        host: str,
        port: int,
        addresses: Sequence[str],
        *,
        is_tunnel: bool = False,
    ) -> list[str]:
        """Return the host's addresses that may be dialled. This is the check against SSRF."""
        needs = [
            HostNeed(hosts.endpoint(address, port), Capability.DIAL, is_tunnel=is_tunnel)
            for address in addresses
        ]
        decisions = [self._authorizer.decide(need) for need in needs]
        allowed = [at for at, decision in enumerate(decisions) if decision.effect is Effect.ALLOW]
        if not allowed:
            self.deny(needs[0].resource, grantable=False)
            reason, rule = decisions[0].reason, decisions[0].rule
            message = messages.of_address(host, needs[0], "was denied", reason, rule)
            raise HttpError(403, message, reason)
        link.needs += (needs[at] for at in allowed)
        return [addresses[at] for at in allowed]

    def deny(self, resource: str, *, grantable: bool) -> None:
        """Report a denial in the command's result."""
        denial = Denial(DenialKind.NETWORK, resource, Evidence.OBSERVED, grantable)
        if len(self.denials) < _MAX_NEEDS and denial not in self.denials:
            self.denials.append(denial)
        if self._observer:
            self._observer.on_denial(denial)

    def _confirm(self, link: Connection) -> None:
        """Close the connection if it is no longer allowed, or else when its first grant expires."""
        try:
            grants = self._authorizer.confirm(self._record.ticket, link.needs)
        except StaleDecision:
            link.scope.cancel()
        else:
            link.scope.deadline = min((grant.expires for grant in grants), default=float("inf"))

    def recheck(self) -> None:
        """Close the connections that are no longer allowed."""
        for link in self._links:
            self._confirm(link)
            if link.names_checked:
                port, checked = link.names_checked
                if not checked.issuperset(self._authorizer.policy.names_with_rules(port)):
                    link.scope.cancel()  # its address may be the new name's

    def _deny_the_unanswered(self) -> None:
        """Report the open questions as denials, since the command gave up waiting for them."""
        for need, record in self._waiting:
            is_open = self._authorizer.decide(need, record.ticket).effect is Effect.ASK
            if is_open and record is self._record:
                self.deny(need.resource, grantable=True)

    def end(self) -> None:
        """Close every connection, since the command has ended."""
        self._deny_the_unanswered()
        for link in self._links:
            link.scope.cancel()
