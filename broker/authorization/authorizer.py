"""Gets each of an action's needs decided, asked about and logged. Only the broker asks."""

import contextlib
import errno
import hashlib
import marshal
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.backends import shortages
from stockade.broker.audit.log import AuditLog
from stockade.broker.authorization.approvals import Approvals
from stockade.broker.authorization.memory import Memory
from stockade.broker.events import Answer, Request, new_id
from stockade.broker.guard.guard import Guard
from stockade.broker.result import Denial, DenialKind, Evidence, Result, Status
from stockade.policy import grants as granting
from stockade.policy import messages
from stockade.policy.actions import Action
from stockade.policy.decision import NO_CONSENT, Consent, Decision
from stockade.policy.errors import PolicyError
from stockade.policy.grants import Grant, Grants, Scope, Ticket
from stockade.policy.messages import Reason
from stockade.policy.model import Policy
from stockade.policy.needs import Capability, ExternalNeed, HostNeed, Need
from stockade.policy.profiles import Effect

_LIFETIMES = {Scope.ONCE: 3600.0, Scope.SESSION: 24 * 3600.0, Scope.ALWAYS: math.inf}
_AFTER_A_TIMEOUT = 60.0  # seconds until a question that nobody answered may be put again
_NEEDS_IN_A_TURN = 200
_MAX_ROUNDS = 8
_DENIAL_KINDS = {
    Capability.READ: DenialKind.READ,
    Capability.WRITE: DenialKind.WRITE,
    Capability.DELETE_FOLDER: DenialKind.WRITE,
    Capability.CONNECT: DenialKind.NETWORK,
    Capability.DIAL: DenialKind.NETWORK,
    Capability.HTTP: DenialKind.NETWORK,
    Capability.GIT: DenialKind.NETWORK,
}


class Refused(Exception):
    """The action ends here, with this result."""

    def __init__(self, result: Result, stands_for: float = math.inf) -> None:
        super().__init__(result.message)
        self.result = result
        self.stands_for = stands_for
        """The seconds until a command that goes on running may ask for the same again."""


class StaleDecision(Exception):
    """What was allowed no longer is. Nothing has been done, so it can be decided again."""


class ActionRecord(Struct, frozen=True):
    """An action with its identity in the audit log, in events and in grants."""

    ticket: Ticket
    action: Action
    scopes: tuple[Scope, ...] = (Scope.ONCE, Scope.SESSION)
    """The scopes for which it can be approved. A need that can be remembered adds `always`."""
    program: str = ""
    """Which of a command's programs has the need, where that is known."""
    trusts_authority: bool = False
    """Whether the command can be held to downloads, as it accepts the session's certificates."""


class Authorizer:
    """Holds a session's grants, and writes every decision to the audit log before it is acted on.

    It decides nothing itself: each answer comes from the guard's latest Snapshot.
    """

    def __init__(
        self,
        guard: Guard,
        approvals: Approvals,
        log: AuditLog,
        memory: Memory | None,
        parent: "Authorizer | None",
    ) -> None:
        """`memory` is None in a session whose answers cannot be remembered."""
        self._guard, self._approvals, self._log, self._memory = guard, approvals, log, memory
        self.ever_writable: set[str] = parent.ever_writable if parent else set()
        """Every path that a policy or a grant has made writable, here or in a related session.
        It only grows, since what was written there stays."""
        self.ever_writable |= self.policy.changeable
        self.session_id = new_id()
        self._grants = Grants(self.session_id)
        self._salt = os.urandom(16)  # or a short secret in an argument could be found by guessing
        self._count = 0
        self._asking: dict[str, tuple[Ticket, Need]] = {}

    @property
    def policy(self) -> Policy:
        return self._guard.snapshot.policy

    @property
    def has_reviewer(self) -> bool:
        return self._approvals.has_reviewer

    def is_remembered(self, need: Need) -> bool:
        """Return whether the user has allowed the need for the workspace during this session."""
        memory = self._memory
        return memory is not None and (memory.has_learnt(need) or memory.has_learnt_download(need))

    def digest(self, value: Any) -> str:
        """Return a keyed digest of plain values.

        The audit log can then match equal calls without storing their arguments.
        """
        return hashlib.blake2s(marshal.dumps(value, 2), digest_size=16, key=self._salt).hexdigest()

    def record(self, kind: str, action: Action, arguments: object) -> ActionRecord:
        """Give an action its id. A grant for the session serves later actions of its `kind`."""
        self._count += 1
        return ActionRecord(
            Ticket(f"{self.session_id}-{self._count}", kind, self.digest(arguments)), action
        )

    def consent(self, ticket: Ticket) -> Consent:
        """Return all that the live grants allow to that action."""
        return granting.consent(self._serving(ticket))

    def _serving(self, ticket: Ticket) -> list[Grant]:
        return self._grants.serving(ticket, self.policy.version, trio.current_time())

    def decide(self, need: Need, ticket: Ticket | None = None) -> Decision:
        """Decide without asking or logging, and count the grants of the action if one is given."""
        return self._guard.snapshot.decide(need, self.consent(ticket) if ticket else NO_CONSENT)

    async def obtain(self, record: ActionRecord, needs: Sequence[Need]) -> None:
        """Return once every need is allowed and logged, or raise Refused.

        Nobody is asked about an action that a denial would stop anyway. After each answer all the
        needs are decided again, because the disk or the policy may have changed meanwhile.
        """
        ticket = record.ticket
        for _ in range(len(needs) + _MAX_ROUNDS):
            decisions = []
            for need in needs:
                decisions.append((need, self.decide(need, ticket)))
                if not len(decisions) % _NEEDS_IN_A_TURN:  # `confirm` sees what changes meanwhile
                    await trio.lowlevel.checkpoint()
            if all(decision.effect is Effect.ALLOW for _, decision in decisions):
                for need, decision in decisions:
                    self._record_decision(ticket, need, decision)
                return
            need, decision = max(decisions, key=lambda pair: pair[1].effect.strictness)
            self._record_decision(ticket, need, decision)
            if decision.effect is Effect.DENY:
                raise _refusal(need, decision.reason, decision.rule)
            await self._ask(record, need, decision)
            await self._guard.current()
        raise _refusal(need, "grant_lapsed", decision.rule)

    def spend(self, ticket: Ticket, needs: Sequence[Need]) -> list[Grant]:
        """Confirm the needs right before the action, and use up what was granted only once."""
        used = self.confirm(ticket, needs)
        self._grants.spend(ticket, keep_hosts=True)
        return used

    def confirm(self, ticket: Ticket, needs: Sequence[Need]) -> list[Grant]:
        """Return the grants that the needs rest on. Raises StaleDecision unless all are allowed."""
        serving = self._serving(ticket)
        consent, used = granting.consent(serving), list[Grant]()
        for need in needs:
            decision = self._guard.snapshot.decide(need, consent)
            if decision.effect is not Effect.ALLOW:
                raise StaleDecision
            if decision.reason == "granted":
                used += self._needed(need, serving)
        return used

    def _needed(self, need: Need, grants: list[Grant]) -> list[Grant]:
        """Return the fewest of `grants` that still allow the need."""
        for grant in list(grants):
            rest = [other for other in grants if other is not grant]
            decision = self._guard.snapshot.decide(need, granting.consent(rest))
            grants = rest if decision.effect is Effect.ALLOW else grants
        return grants

    async def _ask(self, record: ActionRecord, need: Need, decision: Decision) -> None:
        """Put one need to the reviewers. Raises Refused unless it is granted or withdrawn."""
        memory = self._memory
        if memory and not memory.can_keep(need, decision.reason):
            memory = None
        if memory and self.is_remembered(need):
            if isinstance(need, HostNeed) and not memory.has_learnt(need):
                need = replace(need, is_download=True)
            self._record_approval(record.ticket, None, "remembered")
            self._grant(record.ticket, need, decision, Answer(True, Scope.ALWAYS))
            return
        if not self._approvals.has_reviewer:
            self._record_approval(record.ticket, None, "no_reviewer")
            raise _refusal(need, "no_reviewer", decision.rule)
        request = Request(
            id=new_id(),
            action=record.action,
            capability=need.capability,
            resource=need.resource,
            reason=decision.reason,
            rule=decision.rule,
            message=messages.sentence(need, "needs approval", decision.reason, decision.rule),
            scopes=(*record.scopes, Scope.ALWAYS) if memory else record.scopes,
            prefixes=decision.prefixes,
            program=record.program,
            offers_download=record.trusts_authority and isinstance(need, HostNeed),
        )
        self._asking[request.id] = record.ticket, need
        try:
            answer = await self._approvals.ask(
                request, record.ticket.id, self.policy.approval_timeout
            )
        finally:
            del self._asking[request.id]
        if not isinstance(answer, Answer):
            self._record_approval(record.ticket, request, answer.reason or "withdrawn")
            if answer.reason:
                pause = _AFTER_A_TIMEOUT if answer.reason == "approval_timeout" else None
                raise _refusal(need, answer.reason, decision.rule, pause)
            return
        self._record_approval(record.ticket, request, "approved" if answer.approved else "declined")
        if not answer.approved:
            raise _refusal(need, "declined", answer.note or decision.rule, answer.expires_in)
        if answer.download_only:
            if not isinstance(need, HostNeed):
                raise _refusal(need, "declined", "only a host can be approved for downloads alone")
            need = replace(need, is_download=True)
        if answer.scope is Scope.ALWAYS and not (memory and answer.expires_in is None):
            answer = replace(answer, scope=Scope.SESSION)
        if answer.scope not in request.scopes:
            raise _refusal(need, "declined", "a shell can only be approved for the session")
        if memory and answer.scope is Scope.ALWAYS:
            try:
                memory.keep(need)
            except PolicyError as error:
                message = f"Nothing was done, as the answer could not be remembered. {error}"
                raise Refused(Result(Status.UNAVAILABLE, "unavailable", message)) from error
        self._grant(record.ticket, need, decision, answer)

    def _grant(self, ticket: Ticket, need: Need, decision: Decision, answer: Answer) -> None:
        lifetime = _LIFETIMES[answer.scope] if answer.expires_in is None else answer.expires_in
        expires, version = trio.current_time() + lifetime, decision.policy_version
        if need.capability is Capability.WRITE:
            self.ever_writable.add(need.resource)
        grant = self._grants.add(ticket, need, answer.scope, version, expires, decision.prefixes)
        try:
            self._record("grant", ticket, self._about(need), grant=grant.id, scope=grant.scope)
        except Refused:
            self._grants.revoke(grant.id)
            raise
        if version == self.policy.version and self.decide(need, ticket).effect is Effect.ASK:
            raise _refusal(need, "grant_lapsed", decision.rule)

        def is_answered_too(request: Request) -> bool:
            ticket, need = self._asking[request.id]
            return self.decide(need, ticket).effect is Effect.ALLOW

        self._approvals.withdraw(is_answered_too)

    def grants(self) -> list[Grant]:
        return self._grants.live(self.policy.version, trio.current_time())

    def revoke(self, identity: str) -> Grant | None:
        """Remove a grant and return it, if there is one. One for always is forgotten too."""
        for each in self.grants():
            if self._memory and (each.id, each.scope) == (identity, Scope.ALWAYS):
                self._memory.forget(each.need)
        if grant := self._grants.revoke(identity):
            with contextlib.suppress(Refused):
                self._record("revocation", grant.ticket, {}, grant=grant.id)
        return grant

    def forget_answers(self) -> None:
        """Drop every grant, and have each open question decided again, under a new policy."""
        self._grants.clear()
        self._approvals.withdraw(lambda request: True)

    def finish(self, ticket: Ticket, result: Result) -> None:
        """Log an action's outcome, and drop what was granted to it alone."""
        self._grants.spend(ticket)
        outcome: dict[str, object] = {"status": result.status, "reason": result.reason}
        if result.backend:
            outcome |= {"backend": result.backend, "exit_code": result.exit_code}
        if result.denials:
            outcome |= {"denials": result.denials, "workspace": self.policy.workspace}
        try:
            self._record("outcome", ticket, outcome, duration=result.duration)
        except Refused as refusal:
            if result.reason != refusal.result.reason:
                result.notices.append("The outcome could not be written to the audit log.")

    def _about(self, need: Need) -> dict[str, object]:
        """Describe a need for the log, which never holds a command or an External's resource."""
        if need.capability is Capability.RUN:
            return {"capability": need.capability}
        if isinstance(need, ExternalNeed):
            return {"capability": need.capability, "name": need.effect}
        limit = {"download_only": True} if isinstance(need, HostNeed) and need.is_download else {}
        return {"capability": need.capability, "resource": need.resource, **limit}

    def _record_decision(self, ticket: Ticket, need: Need, decision: Decision) -> None:
        self._record(
            "decision",
            ticket,
            self._about(need),
            digest=ticket.digest,
            effect=decision.effect,
            reason=decision.reason,
            rule=decision.rule,
            policy_version=decision.policy_version,
            workspace=self.policy.workspace,
        )

    def _record_approval(self, ticket: Ticket, request: Request | None, answer: str) -> None:
        self._record("approval", ticket, {}, request=request and request.id, answer=answer)

    def _record(self, event: str, ticket: Ticket, about: dict[str, object], **more: object) -> None:
        try:
            self._log.append(
                {"time": time.time(), "event": event, "id": ticket.id, **about, **more}
            )
        except OSError as error:
            remedy = shortages.remedy(error)
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                remedy = "make room, or set XDG_STATE_HOME to a writable folder"
            message = (
                f"Nothing was done, as the audit log cannot be written ({error.strerror}"
                f"{f': {error.filename}' if error.filename else ''}); {remedy}."
            )
            raise Refused(Result(Status.UNAVAILABLE, "audit_failed", message)) from error


def _refusal(need: Need, reason: Reason, rule: str, stands_for: float | None = None) -> Refused:
    result = Result(Status.DENIED, reason, messages.sentence(need, "was denied", reason, rule))
    if kind := _DENIAL_KINDS.get(need.capability):
        result.denials = [
            Denial(kind, need.resource, Evidence.OBSERVED, reason in messages.NOT_APPROVED)
        ]
    return Refused(result, math.inf if stands_for is None else stands_for)
