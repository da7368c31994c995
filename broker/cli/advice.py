"""What to tell a person whose command was blocked."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence

from stockade.broker.result import Denial, DenialKind
from stockade.broker.session import Session
from stockade.policy import paths
from stockade.policy.decision import Decision
from stockade.policy.profiles import Effect

_KEYS = {DenialKind.READ: "read", DenialKind.WRITE: "write", DenialKind.NETWORK: "hosts"}
_FLAGS = {
    DenialKind.READ: "--read",
    DenialKind.WRITE: "--write",
    DenialKind.NETWORK: "--allow-host",
}


def _root_for(denial: Denial) -> str | None:
    """The root or host with which the same command would get through. None if nothing would."""
    if denial.kind is DenialKind.NETWORK:
        is_local_service = denial.resource.startswith(("127.", "[::1]"))  # only a rule names one
        return denial.resource if denial.grantable or is_local_service else None
    if not denial.grantable:
        return None
    return next(step for step in paths.lineage(denial.resource) if os.path.lexists(step))


async def protections(denials: Sequence[Denial], session: Session) -> dict[Denial, Decision]:
    """The denials that come from a default protection, which a root does not lift."""
    found = {}
    for denial in denials:
        if denial.grantable and denial.kind is not DenialKind.NETWORK:
            decision = await session.check(denial.kind, denial.resource)
            if not decision.rule.startswith("outside:"):
                found[denial] = decision
    return found


def _remedy(denial: Denial, protection: Decision | None) -> str:
    root = denial.resource if protection else _root_for(denial)
    if root is None:
        return "no flag allows it"
    asking = " --approval on-request" if protection and protection.effect is Effect.DENY else ""
    return f"allow it with {_FLAGS[denial.kind]} {shlex.quote(root)}{asking}"


def lines(denials: Sequence[Denial], protected: Mapping[Denial, Decision]) -> Iterator[str]:
    for denial in denials:
        remedy = _remedy(denial, protected.get(denial))
        yield f"blocked {denial.kind} {denial.resource} ({denial.evidence}); {remedy}"


def policy_lines(denials: Sequence[Denial], protected: Mapping[Denial, Decision]) -> Iterator[str]:
    for kind, key in _KEYS.items():
        roots = (_root_for(d) for d in denials if d.kind is kind and d not in protected)
        if entries := [root for root in dict.fromkeys(roots) if root]:
            yield f"{key} = {json.dumps(entries, ensure_ascii=False)}"
    for denial, protection in protected.items():
        yield f"# No policy line lifts a default protection; {_remedy(denial, protection)}"
