"""Writes the policy file that `stockade run --suggest` prints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from stockade.broker.cli import advice
from stockade.broker.cli.options import load_policy
from stockade.policy import keys, paths
from stockade.policy.access import Widening, judge
from stockade.policy.escaping import printable
from stockade.policy.loading import additions, remembered
from stockade.policy.loading.layers import Layer, Stack
from stockade.policy.model import Policy
from stockade.policy.profiles import Effect
from stockade.policy.rules.git import GitRule, Remote
from stockade.policy.scan import filesystem, scanner
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import given
from stockade.policy.survey import BY_DEFAULT, Survey

_PROFILE = "suggested"
_HEADER = (
    "# This is the policy in force, with what was blocked added. Read it, save it, and pass",
    "# it with --policy FILE. As .stockade.toml it takes effect after `stockade policy trust`.",
)


def policy_file(remedies: Sequence[advice.Remedy], flags: Mapping[str, Any]) -> str:
    """Return a whole policy file that stands for this run's files and flags, and for the remedies.

    What no key can allow gets a comment. Raise PolicyError if the policy no longer loads.
    """
    more = (flag for remedy in remedies for flag in remedy.flags if flag != advice.ASKING)
    rules = (remedy.rule for remedy in remedies if remedy.rule)
    host = HostEnvironment.current()
    widened = advice.with_flags({**flags, "explain": False}, (*more, *rules))
    policy, stack = load_policy(widened, host)
    table = {"extends": str(stack.base), **_settings(stack)}
    if "git" in table:
        table["git"] = _one_for_each_remote(table["git"])
    notes = [remedy.line() for remedy in remedies if not (remedy.flags or remedy.rule)]
    notes += _turn_flags_into_keys(table, stack, policy, host)
    for key in keys.of_kind(keys.ROOTS, keys.SOCKETS):
        if unfit := [path for path in table.get(key, ()) if not _can_be_listed(key, path)]:
            notes += (f"A policy file cannot name {path}; pass it as a flag." for path in unfit)
            table[key] = [path for path in table[key] if path not in unfit]
        if key in table:  # a final space would be taken for a slip
            table[key] = [path + "/" * path[-1].isspace() for path in table[key]]
    profile = {
        key: msgspec.to_builtins(value) for key, value in table.items() if value not in ((), [])
    }
    body = tomli_w.dumps(
        {"version": 1, "default_profile": _PROFILE, "profiles": {_PROFILE: profile}}
    )
    escaped = "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08x}" for c in body)
    return "\n".join((*_HEADER, *(f"# {printable(note)}" for note in notes), escaped))


def _settings(stack: Stack) -> dict[str, Any]:
    """Return the layers as one table, with the restrictions, so that the file loses none."""
    table = given(keys.merge(layer.settings for layer in stack.layers if not _is_added(layer)))
    for layer in stack.restrictions:
        for name, value in given(layer.settings).items():
            key, usual = keys.KEYS[name], getattr(keys.DEFAULTS, name)
            if key.kind is keys.LIMITS:
                table[name] = keys.fields(table.get(name), value)
            elif key.restriction is not keys.ignore:
                table[name] = key.restriction(
                    table.get(name, () if usual is None else usual), value
                )
    return table


def _one_for_each_remote(rules: Sequence[GitRule]) -> list[GitRule]:
    """Merge the rules that spell a remote alike. Two spellings may open different transports."""
    branches: dict[Remote, dict[str, None]] = {}
    for rule in rules:
        branches.setdefault(Remote.parse(rule.remote), {}).update(dict.fromkeys(rule.push))
    return [GitRule(str(remote), tuple(push)) for remote, push in branches.items()]


def _is_added(layer: Layer) -> bool:
    """Return whether a layer holds remembered rules, or the routes for the user's logins.

    Those apply beside any file. Written into one, they would also stop what they do not allow.
    """
    has_rules = any((layer.settings.http, layer.settings.git, layer.settings.credentials))
    return has_rules and layer.source in (remembered.SOURCE, additions.SOURCE)


def _turn_flags_into_keys(
    table: dict[str, Any], stack: Stack, policy: Policy, host: HostEnvironment
) -> Iterator[str]:
    """Move each protected path of `--read` and `--write` to `unprotect`, and yield what cannot be.

    A flag lifts a protection by naming the path, and the keys `read` and `write` do not.
    """
    survey: Survey = scanner.scan(policy, host, Disk())
    unflagged = replace(policy, approved_read=(), approved_write=())
    for key in ("read", "write"):
        for entry in getattr(stack.flags, key) or ():
            path = filesystem.canonical(paths.absolute(entry, policy.workspace, host.home))
            verdict = judge(unflagged, survey, path, key == "write", Widening())
            if verdict.effect is not Effect.ASK:
                continue
            if verdict.rule.partition(":")[0] not in BY_DEFAULT:
                yield f"No key lifts this ({verdict.rule}); go on passing --{key} {path}"
                continue
            table["unprotect"] = tuple(dict.fromkeys((*table.get("unprotect", ()), path)))
            if paths.within(path, policy.workspace):  # elsewhere it needs a root too
                table[key] = tuple(other for other in table[key] if other != entry)


def _can_be_listed(key: str, path: str) -> bool:
    """Return whether the path is text, as TOML requires, and would not be taken for a glob."""
    return not re.search("[\ud800-\udfff]", path) and not (key == "unprotect" and "*" in path)
