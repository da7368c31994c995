"""What to tell a person whose command was blocked."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence

from stockade.broker.result import Denial, DenialKind
from stockade.policy import hosts, paths

_KEYS = {DenialKind.READ: "read", DenialKind.WRITE: "write", DenialKind.NETWORK: "hosts"}
_FLAGS = {
    DenialKind.READ: "--read",
    DenialKind.WRITE: "--write",
    DenialKind.NETWORK: "--allow-host",
}


def _root_for(denial: Denial, workspace: str) -> str | None:
    """What to name so that the same command would get through. None if nothing would."""
    if denial.kind is DenialKind.NETWORK and not denial.resource.startswith("/"):
        host, port = hosts.parse_endpoint(denial.resource)
        address = hosts.as_address(host)
        is_local_service = address is not None and address.is_loopback and port != 53
        return denial.resource if denial.grantable or is_local_service else None
    if not denial.grantable:
        return None
    if paths.within(denial.resource, workspace):
        return denial.resource
    return next(step for step in paths.lineage(denial.resource) if os.path.lexists(step))


def lines(denials: Sequence[Denial], workspace: str) -> Iterator[str]:
    for denial in denials:
        root = _root_for(denial, workspace)
        remedy = (
            f"allow it with {_FLAGS[denial.kind]} {shlex.quote(root)}"
            if root
            else "no flag allows it"
        )
        yield f"blocked {denial.kind} {denial.resource} ({denial.evidence}); {remedy}"


def policy_lines(denials: Sequence[Denial], workspace: str) -> Iterator[str]:
    for kind, key in _KEYS.items():
        roots = dict.fromkeys(_root_for(d, workspace) for d in denials if d.kind is kind)
        if entries := [root for root in roots if root]:
            yield f"{key} = {json.dumps(entries, ensure_ascii=False)}"
