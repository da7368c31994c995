"""Compares two policies on what the log says was tried."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from stockade.broker.audit import reading
from stockade.policy.decision import decide
from stockade.policy.model import Policy
from stockade.policy.needs import Capability, Need, PathNeed, network_need
from stockade.policy.profiles import Effect
from stockade.policy.rules import commands
from stockade.policy.scan import scanner
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment

_REPLAYED = {
    "read": Capability.READ,
    "write": Capability.WRITE,
    "connect": Capability.CONNECT,
    "network": Capability.CONNECT,
    "http": Capability.HTTP,
    "git": Capability.GIT,
}


class Change(Struct):
    """A logged need on which the two policies decide differently."""

    capability: Capability
    resource: str
    old: Effect
    new: Effect


class Difference(Struct):
    changes: list[Change]
    rules_added: list[str]
    rules_removed: list[str]
    """The log holds no command, no use of a socket or device, and no request that went through a
    tunnel, so the rules for those are compared."""


def compare(old: Policy, new: Policy, host: HostEnvironment) -> Difference:
    """Decide each need that was logged for the workspace under both policies, and compare."""
    before, after = (scanner.scan(policy, host, Disk()) for policy in (old, new))
    changes = []
    for need in dict.fromkeys(_tried(host.state, new.workspace)):
        effects = decide(old, before, need).effect, decide(new, after, need).effect
        if effects[0] is not effects[1]:
            changes.append(Change(need.capability, need.resource, *effects))
    was, now = _rules(old), _rules(new)
    return Difference(changes, sorted(now - was), sorted(was - now))


def _rules(policy: Policy) -> set[str]:
    return {
        *map(commands.describe, policy.commands),
        *(f"sockets: {path}" for path in policy.sockets),
        *(f"devices: {path}" for path in policy.devices),
        *(f"http: {rule}" for rule in policy.http),
        *(f"git: {rule}" for rule in policy.git),
    }


def _tried(state: str, workspace: str) -> Iterator[Need]:
    """Yield the needs for paths and the network in a workspace's records, blocked ones too."""
    for record in reading.records(state):
        if record.get("workspace") == workspace:
            denials = record.get("denials")
            yield from filter(
                None, map(_need_in, [record, *denials] if isinstance(denials, list) else [record])
            )


def _need_in(entry: Any) -> Need | None:
    """Return the need that a record or a denial names, unless it is damaged or has none."""
    match entry:
        case {"capability": str(kind), "resource": str(resource)} | {
            "kind": str(kind),
            "resource": str(resource),
        }:
            if kind in _REPLAYED and "\0" not in resource:
                with contextlib.suppress(ValueError):  # a credential route, or no name at all
                    os.fsencode(resource)
                    is_path = resource.startswith("/")
                    return (
                        PathNeed(_REPLAYED[kind], resource) if is_path else network_need(resource)
                    )
    return None
