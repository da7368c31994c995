"""Tells a person whose command was blocked which flags allow what it needed.

A flag is advised only after the policy has been loaded again with it, and has allowed the need. So
advice follows ceilings, `deny` and every other rule without knowing about them. A request or a
push that no flag stands for gets a `stockade allow` line, whose rule is tried in the same way.
"""

import glob
import os
import re
import shlex
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from stockade.broker.cli.options import source_of
from stockade.broker.result import Denial, DenialKind
from stockade.policy import devices, paths, places
from stockade.policy.decision import Decision
from stockade.policy.errors import PolicyError
from stockade.policy.needs import (
    Capability,
    GitNeed,
    HostNeed,
    HttpNeed,
    Need,
    PathNeed,
    network_need,
)
from stockade.policy.profiles import Effect
from stockade.policy.rules import git, hosts, http
from stockade.policy.rules.git import GitRule
from stockade.policy.rules.http import HttpRule
from stockade.policy.rules.logins import LoginRoute
from stockade.policy.scan import scanner
from stockade.policy.scan.disk import Disk
from stockade.policy.snapshot import Snapshot

Flag = tuple[str, str]
"""One of `run`'s policy flags, such as `--read`, with its value."""
Rule = HttpRule | GitRule

ASKING: Flag = ("--approval", "on-request")
_ALLOW_KINDS = {
    "--read": "read",
    "--write": "write",
    "--allow-socket": "socket",
    "--allow-host": "host",
    "--download-host": "download",
}
_BEYOND_FLAGS = (
    *("denied_path", "read_only_path", "policy_file", "stockade_files", "denied_host"),
    "ceiling",
)
_THROUGH_THE_PROXY = "the program must use the proxy in HTTPS_PROXY, which looks up names too"
_ONLY_HTTP = "that host has rules, so the program must speak HTTP through the proxy in HTTPS_PROXY"
_ONLY_BY_ASKING = "only an approval allows it, at a terminal or in `stockade approve`"
# As `mktemp`, Python's `tempfile` and `sed -i` make them.
_TEMPORARY_NAME = r"tmp\.[A-Za-z0-9]{10}|tmp[a-z0-9_]{8}(\.\w+)?|sed(?=.*[A-Z0-9])[A-Za-z0-9]{6}"
# Whoever can use one of these can act outside the sandbox.
_WAYS_OUT = r"/(docker|podman|containerd|crio|libvirt-sock|lxd/unix|tmux-\d+/)[^/]*$|^/dev/k?mem$"


class Remedy(Struct, frozen=True):
    """What to do about one denial: pass `flags`, after reading `words`. Either may be empty."""

    denial: Denial
    flags: tuple[Flag, ...] = ()
    words: str = ""
    rule: Rule | None = None
    """What allows the need where no flag does. `words` then say how to add it."""

    def line(self, instead: str = "", others: int = 0) -> str:
        """Say it all. `instead` replaces the flags, and `others` counts denials with the same."""
        flags = instead or " ".join(f"{name} {shlex.quote(value)}" for name, value in self.flags)
        advice = "; ".join(filter(None, (self.words, flags and f"allow it with {flags}")))
        denial, more = self.denial, f" and {others} more" if others else ""
        return f"blocked {denial.kind} {denial.resource}{more} ({denial.evidence}); {advice}"


def as_command(flags: Sequence[Flag], workspace: str | None) -> str:
    """Return the `stockade allow` line that stands for flags of one kind, or "" if none does."""
    names = {name for name, _ in flags}
    if len(names) != 1 or not (kind := _ALLOW_KINDS.get(names.pop())):
        return ""
    return _allow_line(workspace, kind, *(value for _, value in flags))


def _allow_line(workspace: str | None, *words: str) -> str:
    return shlex.join(("stockade", "allow", *(("--cwd", workspace) if workspace else ()), *words))


def remedies(denials: Sequence[Denial], given: Mapping[str, Any]) -> list[Remedy]:
    """Return a remedy for each denial of a command that was run with the policy flags `given`."""
    adviser = _Adviser(given)
    if adviser.snapshot() is None:
        return [Remedy(denial, words="the policy has changed since") for denial in denials]
    proposed = [adviser.propose(denial) for denial in denials]
    every_flag = tuple(flag for remedy in proposed for flag in remedy.flags)
    for at, remedy in enumerate(proposed):  # what may be written may be read
        writing = ("--write", remedy.denial.resource)
        if remedy.denial.kind is DenialKind.READ and writing in every_flag:
            proposed[at] = Remedy(remedy.denial, (writing,))
    every_rule = tuple(remedy.rule for remedy in proposed if remedy.rule)
    return [adviser.confirmed(each, (*every_flag, *every_rule)) for each in proposed]


def with_flags(given: Mapping[str, Any], more: Iterable[Flag | Rule]) -> dict[str, Any]:
    """Return the parsed flags as they would be if `more` had been given after them."""
    flags = dict(given)
    for each in dict.fromkeys(more):
        if not isinstance(each, tuple):
            flags["rules"] = (*flags.get("rules", ()), each)
            continue
        name, value = each
        key = name.removeprefix("--").replace("-", "_")
        flags[key] = (*flags[key], value) if isinstance(flags[key], tuple) else value
    return flags


class _Adviser:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._host = given, source_of(dict(given)).host
        self._snapshots: dict[tuple[Flag | Rule, ...], Snapshot | None] = {}

    def snapshot(self, *more: Flag | Rule) -> Snapshot | None:
        """Return the policy that more flags would give, or None if they would be refused."""
        if more not in self._snapshots:
            try:
                policy = source_of(with_flags(self._given, more)).load(None).policy
                self._snapshots[more] = Snapshot(policy, scanner.scan(policy, self._host, Disk()))
            except (PolicyError, OSError):
                self._snapshots[more] = None
        return self._snapshots[more]

    def _decide(self, need: Need, *more: Flag | Rule) -> Decision:
        snapshot = self.snapshot(*more) or self.snapshot()
        assert snapshot is not None
        return snapshot.decide(need)

    def propose(self, denial: Denial) -> Remedy:
        """Return the narrowest flag that is worth trying, or else the reason why there is none."""
        resource = denial.resource
        if resource.startswith(("https://", "http://")):
            return Remedy(denial, words=self._for_route(denial))
        decision = self._decide(need := _need_of(denial))
        if decision.reason in _BEYOND_FLAGS:
            return Remedy(denial, words=f"no flag allows it ({decision.rule})")
        if isinstance(need, HostNeed):
            return _for_host(denial, decision)
        if isinstance(need, HttpNeed | GitNeed):
            return self._for_request(denial, need, decision)
        caution = "that would let commands act outside the sandbox" * bool(
            re.search(_WAYS_OUT, resource)
        )
        if denial.kind is DenialKind.NETWORK:
            return Remedy(denial, (("--allow-socket", resource),), caution)
        if _is_device(resource):
            names = (name for name in devices.NAMES if resource in devices.nodes(name, glob.glob))
            return Remedy(denial, (("--device", next(names, resource)),), caution)
        is_protected = not (decision.effect is Effect.ALLOW or decision.rule.startswith("outside:"))
        if is_protected and not denial.folder:
            is_ours = paths.nearest(resource, self._roots) or denial.kind is DenialKind.READ
            if is_ours or not places.is_system(resource, self._host.home):
                # Only a flag that names a protected path itself lifts the protection.
                return Remedy(denial, ((f"--{denial.kind}", resource),))
        if denial.kind is DenialKind.WRITE:
            return self._for_write(denial)
        if paths.within(self._host.home, resource):
            return Remedy(denial, words="that holds all your files; grant the part that it needs")
        return Remedy(denial, (("--read", resource),))

    def _for_route(self, denial: Denial) -> str:
        """Say what lets a credential be used. A registry's login has no route in a policy file."""
        if not denial.grantable:
            return "its route is denied"
        snapshot = self.snapshot()
        assert snapshot is not None
        for route in snapshot.policy.credentials:
            if isinstance(route, LoginRoute) and route.upstream == denial.resource:
                line = _allow_line(self._given["cwd"], "registry", route.authority)
                return f"to download with your login here from now on: {line}"
        return 'allow it with effect = "allow" in its credential route'

    def _for_request(self, denial: Denial, need: HttpNeed | GitNeed, decision: Decision) -> Remedy:
        """Advise on an HTTP request, a fetch or a push. `hosts` opens none of these."""
        if decision.reason == "http_rule" and decision.effect is Effect.DENY:
            return Remedy(denial, words=f"no flag allows it ({decision.rule})")
        if isinstance(need, GitNeed) and not (denial.grantable or decision.effect is Effect.DENY):
            return Remedy(denial, words="no rule allows it in that form; git's output says why")
        rule: Rule
        if isinstance(need, HttpNeed):
            endpoint = hosts.endpoint(need.host, need.port)
            if need.method in http.DOWNLOADS:
                return Remedy(denial, (("--download-host", endpoint),))
            rule = HttpRule(endpoint, Effect.ALLOW, (need.method,), http.escape(need.path))
            words = ["http", *need.resource.split(" ", 1)]
        elif not need.ref:
            rule, words = GitRule(str(need.remote)), ["git", str(need.remote)]
        elif need.is_deletion or not need.ref.startswith(git.BRANCHES):
            return Remedy(denial, words=f"{_ONLY_BY_ASKING} (rules cover only pushing a branch)")
        else:
            branch = need.ref.removeprefix(git.BRANCHES)
            rule = GitRule(str(need.remote), (branch,))
            words = ["git", rule.remote, "--push", branch]
        line = _allow_line(self._given["cwd"], *words)
        return Remedy(denial, words=f"to allow it here from now on: {line}", rule=rule)

    @property
    def _roots(self) -> tuple[str, ...]:
        snapshot = self.snapshot()
        assert snapshot is not None
        return snapshot.policy.write

    def _for_write(self, denial: Denial) -> Remedy:
        """Choose a root for a write outside the roots.

        A new file often has companions, such as a lock or a journal, so its folder is named. If
        that folder holds the workspace or is too wide, the new path itself is named instead, unless
        its name will be another next time.
        """
        home, path = self._host.home, denial.folder or denial.resource
        missing = [step for step in paths.lineage(path) if not os.path.lexists(step)]
        root = existing = os.path.dirname(missing[-1]) if missing else path
        holds_a_root = any(paths.within(other, existing) for other in self._roots)
        is_lasting = missing and not re.fullmatch(_TEMPORARY_NAME, os.path.basename(missing[-1]))
        if is_lasting and (holds_a_root or places.is_too_wide(existing, home)):
            root = missing[-1]
        if places.is_system(root, home):
            words = "commands should leave the system's folders alone; have it write elsewhere"
        elif places.is_too_wide(root, home):
            words = f"that takes all of {root}, which is too much to grant; do it yourself"
        elif (
            os.path.isdir(existing) and not os.access(existing, os.W_OK) and root != denial.resource
        ):
            words = "you may not write there outside the sandbox either"
        else:
            return Remedy(denial, (("--write", root),))
        return Remedy(denial, words=words)

    def confirmed(self, remedy: Remedy, everything: tuple[Flag | Rule, ...]) -> Remedy:
        """Return the remedy if the policy would allow the need with it, or one that says why not.

        All the flags and rules are tried together first, since each trial scans the workspace.
        """
        if not (own := (remedy.rule,) if remedy.rule else remedy.flags):
            return remedy
        need = _need_of(remedy.denial)
        for more in (everything, own):
            if (decision := self._decide(need, *more)).effect is Effect.ALLOW:
                return remedy
        if isinstance(need, HttpNeed | GitNeed):
            why = _ONLY_BY_ASKING if decision.effect is Effect.ASK else "no flag allows it"
            return Remedy(remedy.denial, words=f"{why} ({decision.rule})")
        if decision.reason == "approval_never":  # under which a flag lifts no protection
            decision = self._decide(need, *remedy.flags, ASKING)
            if decision.effect is Effect.ALLOW:
                return Remedy(remedy.denial, (*remedy.flags, ASKING), remedy.words)
        if decision.reason == "profile_network":
            host = shlex.quote(remedy.denial.resource)
            words = (
                f"this profile has no network; in workspace-write, --allow-host {host} allows it"
            )
            return Remedy(remedy.denial, words=words)
        why = "this policy does not grant it" if decision.rule.startswith("outside:") else ""
        return Remedy(remedy.denial, words=f"no flag allows it ({why or decision.rule})")


def _need_of(denial: Denial) -> Need:
    if denial.kind is not DenialKind.NETWORK:
        return PathNeed(Capability(denial.kind), denial.resource)
    if denial.resource.startswith("/"):
        return PathNeed(Capability.CONNECT, denial.resource)
    return network_need(denial.resource)


def _for_host(denial: Denial, decision: Decision) -> Remedy:
    """Advise on a connection that the proxy refused, or that tried to go round it."""
    if decision.reason == "inspected_host":
        return Remedy(denial, words=_ONLY_HTTP)
    flags = (("--allow-host", denial.resource),)
    host, port = hosts.parse_endpoint(denial.resource)
    address = hosts.as_address(host)
    if denial.grantable or address is None or decision.reason == "profile_network":
        return Remedy(denial, flags)
    if port == 53 or decision.reason != "local_address":
        return Remedy(denial, words=_THROUGH_THE_PROXY)
    if places.may_serve_credentials(address):
        return Remedy(
            denial,
            words="it is a special address, which can hold the machine's own credentials; list it "
            "in the policy's `hosts` only if you know the server",
        )
    return Remedy(denial, flags)


def _is_device(path: str) -> bool:
    try:
        return paths.within(path, "/dev") and stat.S_ISCHR(os.stat(path).st_mode)
    except OSError:
        return False
