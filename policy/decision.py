"""Holds `decide`, the one function that says allow, ask or deny. It reads only its arguments."""

import fnmatch

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import network, paths
from stockade.policy.access import Verdict, Widening, judge
from stockade.policy.messages import Reason
from stockade.policy.model import Policy
from stockade.policy.needs import (
    Capability,
    CommandNeed,
    ExternalNeed,
    GitNeed,
    HostNeed,
    HttpNeed,
    Need,
    PathNeed,
)
from stockade.policy.profiles import TRAITS, Approval, Effect, strictest
from stockade.policy.rules import commands, hosts, routes, shell_parser
from stockade.policy.rules.commands import Words
from stockade.policy.rules.shell_parser import Part
from stockade.policy.survey import Survey


class Consent(Struct, frozen=True):
    """What the live grants allow: paths, exact needs, and the prefixes of commands."""

    paths: Widening = Widening()
    needs: frozenset[Need] = frozenset()
    prefixes: frozenset[Words] = frozenset()


class Decision(Struct, frozen=True):
    """The policy's answer to one need, with the rule and the policy version that gave it."""

    effect: Effect
    reason: Reason
    """A stable code, which programs may match on."""
    rule: str
    policy_version: str
    prefixes: tuple[Words, ...] = ()
    """For a command that asks, the prefixes that a grant for the session would cover."""


NO_CONSENT = Consent()


def decide(policy: Policy, survey: Survey, need: Need, consent: Consent = NO_CONSENT) -> Decision:
    """Say whether a need is allowed, takes an approval, or is denied.

    Hard denials come first, then the roots and rules, then what `consent` has granted. What is
    left asks, unless the policy never does. A child session also needs each ancestor's consent.
    """
    prefixes: list[Words] = []
    if isinstance(need, PathNeed) and need.capability is not Capability.DELETE_FOLDER:
        verdict = _path(policy, survey, need, consent)
    else:
        verdict = _by_rules(policy, need, consent, prefixes)
        ancestor = policy.parent
        while ancestor:
            seen = need
            if isinstance(need, CommandNeed) and not {*policy.env} <= {*ancestor.env}:
                # To the ancestor, the child's own variables are overrides.
                seen = replace(need, overrides="child", opens_shell=False)
            verdict = _stricter(verdict, _by_rules(ancestor, seen, consent, prefixes))
            ancestor = ancestor.parent
        if isinstance(need, HostNeed):
            verdict = _tunnel_or_inspection(policy, need, consent, verdict)
        elif verdict.effect is Effect.ASK and need in consent.needs:
            verdict = Verdict(Effect.ALLOW, "granted", "grant")
    if verdict.effect is not Effect.ASK:
        return Decision(verdict.effect, verdict.reason, verdict.rule, policy.version)
    if policy.approval is Approval.NEVER:
        return Decision(Effect.DENY, "approval_never", verdict.rule, policy.version)
    offered = tuple(dict.fromkeys(prefixes))
    return Decision(Effect.ASK, verdict.reason, verdict.rule, policy.version, offered)


def _path(policy: Policy, survey: Survey, need: PathNeed, consent: Consent) -> Verdict:
    """Judge a read or a write, after the cases that do not depend on roots or protections.

    To connect to a socket that `sockets` does not list takes the right to write it.
    """
    path, write = need.resource, need.capability is not Capability.READ
    if need.capability is Capability.CONNECT and path in policy.sockets:
        return judge_special_file(policy, survey, path)
    if (path in policy.sockets or path in policy.devices) and path not in survey.absent:
        key = "sockets" if path in policy.sockets else "devices"
        if need.is_removal:
            return Verdict(Effect.DENY, "root_itself", f"{key}: {path}")
        if key == "devices":  # file actions refuse whatever is no regular file
            return judge_special_file(policy, survey, path)
    if need.is_private and (policy.write or not write):
        return Verdict(Effect.ALLOW, "in_scope", "private to the session")
    if need.is_removal and (paths.within(policy.workspace, path) or path in policy.write):
        return Verdict(Effect.DENY, "root_itself", f"write: {path}")
    # Whoever opens these gets at the broker, or at another of the user's processes.
    if path.startswith("/proc/") and path[6:7].isdigit():
        return Verdict(Effect.DENY, "stockade_files", "processes: /proc")
    return judge(policy, survey, path, write, consent.paths)


def judge_special_file(policy: Policy, survey: Survey, path: str) -> Verdict:
    """Judge the use of one of the policy's sockets or devices.

    It is judged as a root that has been approved for writing, so only a hard protection denies it.
    """
    approved = Widening(write=frozenset({path}))
    verdict = judge(policy, replace(survey, write=(path,)), path, True, approved)
    if verdict.effect is not Effect.ALLOW:
        return verdict
    key = "sockets" if path in policy.sockets else "devices"
    return Verdict(Effect.ALLOW, "in_scope", f"{key}: {path}")


def _stricter(first: Verdict, second: Verdict) -> Verdict:
    return second if second.effect.strictness > first.effect.strictness else first


def _by_rules(policy: Policy, need: Need, consent: Consent, prefixes: list[Words]) -> Verdict:
    """Judge any other need by this policy alone, without regard to its ancestors."""
    match need:
        case CommandNeed():
            return _command(policy, need, consent, prefixes)
        case HostNeed():
            return network.connection(policy, need)
        case HttpNeed():
            return network.request(policy, need, consent.needs)
        case GitNeed():
            return network.transfer(policy, need, consent.needs)
        case PathNeed():
            effect = policy.delete_folders
            return Verdict(effect, "delete_folder", f"delete_folders: {effect}")
        case ExternalNeed():
            return _external(policy, need)


def _command(policy: Policy, need: CommandNeed, consent: Consent, prefixes: list[Words]) -> Verdict:
    """Judge each simple command of a line, and return the strictest verdict.

    The words of each part that asks, and that a grant could cover, are appended to `prefixes`.
    """
    usual = Verdict(
        TRAITS[policy.profile].commands, "profile_commands", f"profile: {policy.profile}"
    )
    if usual.effect is Effect.ALLOW:
        usual = Verdict(Effect.ALLOW, "in_scope", usual.rule)
    if usual.effect is Effect.DENY or (usual.effect is Effect.ALLOW and not policy.commands):
        return usual
    if need.opens_shell:
        return Verdict(Effect.ALLOW, "in_scope", usual.rule)
    verdicts, parts = [], shell_parser.parts(need.command)
    if not policy.command_rules.can_judge(parts):
        parts = (shell_parser.unread(need.command),)
    for part in parts:
        if part.unread is not None and (rule := policy.command_rules.named_in(part.unread)):
            return Verdict(Effect.DENY, "unknown_command", commands.describe(rule))
        if need.overrides:
            part = Part(part.words, part.is_whole, False, part.is_wrapper)
        verdict = _part(policy.command_rules, part, usual)
        if verdict is None:
            continue
        if verdict.effect is Effect.ASK and part.is_plain and verdict.reason != "unknown_command":
            if any(part.words[: len(prefix)] == prefix for prefix in consent.prefixes):
                verdict = Verdict(Effect.ALLOW, "granted", "grant")
            elif part.is_whole:
                prefixes.append(part.words)
        verdicts.append(verdict)
    return max(verdicts, key=lambda v: (v.effect.strictness, v.reason == "granted"), default=usual)


def _part(index: commands.CommandRules, part: Part, usual: Verdict) -> Verdict | None:
    """Judge one simple command. Return None for a plain wrapper, such as `timeout`, since the
    command that it starts is a part of its own."""
    stopping, possible = index.stopping(part), index.possibly_stopping(part)
    if possible and not (stopping and stopping.effect is Effect.DENY):
        return Verdict(Effect.ASK, "unknown_command", commands.describe(possible))
    if stopping:
        return Verdict(stopping.effect, "command_rule", commands.describe(stopping))
    if part.is_wrapper and part.is_plain:
        return None
    if rule := index.allowing(part):
        return Verdict(Effect.ALLOW, "command_rule", commands.describe(rule))
    return usual


def _tunnel_or_inspection(
    policy: Policy, need: HostNeed, consent: Consent, verdict: Verdict
) -> Verdict:
    """Finish a connection's verdict. Where requests are judged, a connection needs no approval of
    its own, but it cannot be a tunnel."""
    if verdict.effect is Effect.DENY:
        return verdict
    host, port = hosts.parse_endpoint(need.resource)
    if need.capability is Capability.DIAL:  # a name that leads to a route's address uses no secret
        is_inspected = policy.has_rules(host, port)
    else:
        is_inspected = policy.inspects(host, port)
    if not is_inspected and verdict.effect is Effect.ASK:
        if replace(need, is_tunnel=False) in consent.needs:
            return Verdict(Effect.ALLOW, "granted", "grant")
        is_inspected = HostNeed(need.resource, is_download=True) in consent.needs
    if not is_inspected:
        return verdict
    return Verdict(Effect.DENY if need.is_tunnel else Effect.ALLOW, "inspected_host", "http")


def _external(policy: Policy, need: ExternalNeed) -> Verdict:
    """Apply the strictest matching rule. Without one, a credential route's own effect applies, and
    anything else asks."""
    matching = [
        rule
        for rule in policy.external
        if rule.name == need.effect and fnmatch.fnmatchcase(need.resource, rule.resource)
    ]
    leading_there = [route for route in policy.credentials if route.upstream == need.resource]
    if need.effect == routes.EFFECT and leading_there and not matching:
        effect = strictest(*(Effect(route.effect) for route in leading_there))
        names = ", ".join(route.name for route in leading_there)
        return Verdict(effect, "credential_route", f"credentials: {names}")
    if not matching:
        return Verdict(Effect.ASK, "unknown_effect", "external: no rule")
    rule = max(matching, key=lambda rule: (rule.effect.strictness, rule.resource))
    return Verdict(rule.effect, "external_rule", f"external: {rule}")
