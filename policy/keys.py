"""The table of policy keys, which says for each key how it behaves wherever two policies meet.

To add a key:

1. Add a field to `Settings` and to `SettingKeywords` (settings.py), and one of the same name to
   `Policy` (model.py). If it is no list, put its default in `DEFAULTS` below.
2. Add a row to `KEYS`. Layers, trust, ceilings, child sessions, the checks of a policy file and
   `stockade policy show` all follow from the row. The exception is `at_most`, which limits nothing
   by itself: add a field to `model.Ceiling`, fill it in loading/build.py, and apply it there or in
   `decide`.
3. Give it its effect in `decision.decide` or `access.judge`. If backends enforce it, add a field of
   the same name to `Confinement`, whose default means unused, and set that in `compile_policy`.
4. Add an example to tests/policy/test_keys.py and a line to docs/policy.md, and renew
   docs/policy.schema.json with `stockade policy schema`. A flag goes in broker/cli/options.py, and
   a sentence for models in `describe` in broker/tools.py.

A row has no defaults, and the tests fail for a key without one. `Key` explains the columns, and the
rules that fill them come before the table. A rule that combines values takes the value so far,
`ours`, and the one that is applied to it, `theirs`.
"""

import operator
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import limits, paths
from stockade.policy.profiles import Approval, Effect
from stockade.policy.rules import hosts
from stockade.policy.settings import Settings, given

Entries = tuple[Any, ...]
Combine = Callable[[Any, Any], Any]
Compare = Callable[[Any, Any], bool]

Kind = Enum("Kind", "VALUE ROOTS GLOBS HOSTS NAMES ENV RULES ROUTES LIMITS SOCKETS DEVICES")
"""What a key holds. VALUE is a single value and LIMITS a table. The others are lists: of paths,
paths or globs, host rules, plain names, variables, rules with an effect, credential routes, the
paths of Unix sockets, and devices."""
VALUE, ROOTS, GLOBS, HOSTS, NAMES, ENV, RULES, ROUTES, LIMITS, SOCKETS, DEVICES = Kind

Via = Enum("Via", "PATHS DECIDE")
"""How a key without a Confinement field of its own bears on a running command. With PATHS, it
changes which paths are accessible. With DECIDE, the broker decides the command's needs again."""
PATHS, DECIDE = Via


class Key(Struct, frozen=True):
    """One row of the table."""

    kind: Kind
    """How the value is checked, resolved against the disk, and shown."""
    merge: Combine
    """How a later layer changes what it inherits. `ours` is None if nothing is inherited."""
    grants: Callable[[Any], bool]
    """Whether a value is a grant. If an untrusted file has one, the user is told it is unused."""
    restriction: Combine
    """What counts from a layer that may only take away, such as an untrusted workspace file."""
    ceiling: Combine
    """How an administrator's ceiling limits the value."""
    confines: bool
    """Whether a ceiling that mentions the key rules out full-access, which would bypass it."""
    child: Combine
    """How a child session that gives the key narrows its parent's value. Both are resolved."""
    exceeds: Compare | Via
    """Whether a running command, whose Confinement has `ours`, exceeds one that has `theirs`."""


# Rules that combine two values.

add = operator.add
"""Their entries are added to ours. These prohibitions also outlast a switch to a built-in
profile."""
off_wins, on_wins = operator.and_, operator.or_
lower = limits.capped
common = paths.common


def last(ours: Any, theirs: Any) -> Any:
    """Their value replaces ours."""
    return theirs


def ignore(ours: Any, theirs: Any) -> Any:
    """Their value has no effect."""
    return ours


def at_most(ours: Entries, theirs: Entries) -> Entries:
    """Their list bounds approvals too, so it is kept whole, in the field of `Ceiling` with the
    key's name. `build` and `decide` apply it from there."""
    return ours


def extend(ours: Entries | None, theirs: Entries) -> Entries:
    """Their entries are added to ours, but an empty list clears ours."""
    return tuple(dict.fromkeys((ours or ()) + theirs)) if theirs else ()


def fields(ours: Struct | None, theirs: Struct) -> Struct:
    """Each field that they give replaces ours."""
    return type(theirs)(**given(ours) | given(theirs)) if ours else theirs


def stricter(ours: str, theirs: str) -> str:
    """The stricter of two effects, or of two approval modes, wins."""
    return max(ours, theirs, key=[*Effect, *Approval].index)


def closer(ours: bool | str, theirs: bool | str) -> bool | str:
    """The value of `observe` that watches more wins."""
    return max(ours, theirs, key=[False, True, "reads"].index)


def add_bans(ours: Entries, theirs: Entries) -> Entries:
    """Their ask and deny rules are added as by `add`, and their allow rules are dropped."""
    return ours + tuple(rule for rule in theirs if rule.effect is not Effect.ALLOW)


def add_http(ours: Entries, theirs: Entries) -> Entries:
    """As `add_bans`, but an ask rule for an address denies. To ask about a local address that
    nothing else names would be a grant."""
    return ours + tuple(
        replace(rule, effect=Effect.DENY) if hosts.HostRules([rule.host]).ranges else rule
        for rule in add_bans((), theirs)
    )


def listed(ours: Entries, theirs: Entries) -> Entries:
    """A variable of the host is passed on only if they list it. NAME=VALUE reveals nothing."""
    return tuple(entry for entry in ours if "=" in entry or entry in theirs)


def in_both(ours: Entries, theirs: Entries) -> Entries:
    """Our entries stay if they have them too."""
    return tuple(entry for entry in ours if entry in theirs)


def pick_env(ours: Entries, theirs: Entries) -> Entries:
    """Of our (name, value) pairs, those that they name stay. Their NAME=VALUE entries are set."""
    assigned = dict(entry.split("=", 1) for entry in theirs if "=" in entry)
    return tuple(sorted(({n: value for n, value in ours if n in theirs} | assigned).items()))


def by_name(ours: Entries, theirs: Entries) -> Entries:
    """Our entries stay, unchanged, if they have one of the same name."""
    return tuple(entry for entry in ours if any(entry.name == other.name for other in theirs))


# Rules that say whether a value grants something, or exceeds another.

if_set = bool
"""Any true value or entry is a grant. An untrusted file may still clear the key, with an empty
list or false, though the flags can then set it again."""
differs = operator.ne
only_on = operator.gt
"""Ours is on and theirs is off."""
higher = limits.Limits.exceed


def never(*values: Any) -> bool:
    return False


def allows(value: Effect | Entries) -> bool:
    """The effect, or that of one of the rules, is allow."""
    effects = [rule.effect for rule in value] if isinstance(value, tuple) else [value]
    return Effect.ALLOW in effects


def fewer(ours: Entries, theirs: Entries) -> bool:
    """We lack one of their entries."""
    return not set(ours) >= set(theirs)


def more(ours: Entries, theirs: Entries) -> bool:
    """We have an entry that they lack."""
    return fewer(theirs, ours)


def more_env(ours: Entries, theirs: Entries) -> bool:
    """We have a variable that they lack. A changed value does not count."""
    return not dict(ours).keys() <= dict(theirs).keys()


# `stockade policy show` lists the keys in this order.
# fmt: off
KEYS = {
    #                       kind    merge   grants  restrict. ceiling confines child     exceeds
    "approval":         Key(VALUE,  last,   never,  stricter, stricter, False, stricter, DECIDE),
    "approval_timeout": Key(VALUE,  last,   never,  ignore,   ignore,   False, last,     DECIDE),
    "outside":          Key(VALUE,  last,   never,  stricter, stricter, True,  stricter, DECIDE),
    "delete_folders":   Key(VALUE,  last,   allows, stricter, stricter, False, stricter, DECIDE),
    "observe":          Key(VALUE,  last,   never,  closer,   closer,   False, closer,   never),
    "local_servers":    Key(VALUE,  last,   if_set, off_wins, off_wins, True,  off_wins, only_on),
    "read_repository":  Key(VALUE,  last,   if_set, off_wins, off_wins, True,  off_wins, PATHS),
    "history":          Key(VALUE,  last,   never,  on_wins,  on_wins,  False, on_wins,  DECIDE),
    "history_size":     Key(VALUE,  last,   never,  ignore,   ignore,   False, ignore,   DECIDE),
    "history_file_size": Key(VALUE, last,   never,  ignore,   ignore,   False, ignore,   DECIDE),
    "image":            Key(VALUE,  last,   if_set, ignore,   ignore,   False, ignore,   differs),
    "workdir":          Key(VALUE,  last,   if_set, ignore,   ignore,   False, ignore,   PATHS),
    "root":             Key(VALUE,  last,   if_set, off_wins, off_wins, False, off_wins, only_on),
    "keep_processes":   Key(VALUE,  last,   if_set, off_wins, off_wins, False, off_wins, only_on),
    "read":             Key(ROOTS,  extend, if_set, ignore,   at_most,  True,  common,   PATHS),
    "write":            Key(ROOTS,  extend, if_set, ignore,   at_most,  True,  common,   PATHS),
    # A parent's entry for a folder lifts nothing beneath it, so a child's must be the very same.
    "unprotect":        Key(ROOTS,  extend, if_set, ignore,   at_most,  True,  in_both,  PATHS),
    # A ceiling that does not list these bounds them by its `write`.
    "sockets":          Key(SOCKETS, extend, if_set, ignore,  at_most,  True,  in_both,  more),
    "devices":          Key(DEVICES, extend, if_set, ignore,  at_most,  True,  in_both,  more),
    "read_only":        Key(GLOBS,  extend, never,  add,      add,      False, add,      PATHS),
    "hide":             Key(GLOBS,  extend, never,  add,      add,      False, add,      PATHS),
    "deny":             Key(GLOBS,  extend, never,  add,      add,      False, add,      PATHS),
    # A child's own hosts and allow rules cannot widen, since `decide` also asks each ancestor.
    "hosts":            Key(HOSTS,  extend, if_set, ignore,   at_most,  True,  last,     DECIDE),
    "http":             Key(RULES,  extend, allows, add_http, at_most,  True,  last,     DECIDE),
    "git":              Key(RULES,  extend, if_set, ignore,   at_most,  True,  last,     DECIDE),
    "deny_hosts":       Key(HOSTS,  extend, never,  add,      add,      False, add,      DECIDE),
    "require":          Key(NAMES,  extend, never,  add,      add,      False, add,      fewer),
    "env":              Key(ENV,    extend, if_set, ignore,   listed,   True,  pick_env, more_env),
    "commands":         Key(RULES,  extend, allows, add_bans, add_bans, False, add,      DECIDE),
    "external":         Key(RULES,  extend, allows, add_bans, add_bans, False, add,      DECIDE),
    # It is a ceiling's `env` that limits the routes, by the variables that hold their secrets.
    "credentials":      Key(ROUTES, extend, if_set, ignore,   ignore,   True,  by_name,  DECIDE),
    "limits":           Key(LIMITS, fields, never,  lower,    lower,    False, lower,    higher),
}
# fmt: on

DEFAULTS = Settings(
    approval=Approval.ON_REQUEST,
    approval_timeout=600.0,
    outside="ask",
    delete_folders=Effect.ASK,
    observe=True,
    local_servers=False,
    read_repository=True,
    history=False,
    history_size="5G",
    history_file_size="256M",
    root=False,
    keep_processes=False,
)
"""What holds where no layer gives the key. A list is empty."""


def of_kind(*kinds: Kind) -> list[str]:
    """Return the names of the keys that hold one of these kinds of value."""
    return [name for name, key in KEYS.items() if key.kind in kinds]


def merge(layers: Iterable[Settings]) -> Settings:
    """Combine layers in order, each key by its `merge` rule. A key that none gives stays absent."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in given(layer).items():
            merged[name] = KEYS[name].merge(merged.get(name), value)
    return Settings(**merged)
