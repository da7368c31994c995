"""Checks an action's arguments, and copies them so that they cannot change after a decision."""

import math
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from stockade.broker import piecewise
from stockade.policy import paths
from stockade.policy.actions import ACTIONS, Action, External, Replacement, Run
from stockade.policy.needs import (
    Capability,
    CommandNeed,
    HostNeed,
    HttpNeed,
    Need,
    PathNeed,
    network_need,
)
from stockade.policy.scan import filesystem

MAX_COMMAND_BYTES = 2 << 20
MAX_PATH_BYTES = 4095
MAX_EXTRAS = 256

S = TypeVar("S", bound=msgspec.Struct)


class Invalid(Exception):
    """An argument is wrong. The message names its field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"`{field}` {problem}.")


def as_action(fields: object) -> Action:
    """Return an action as it is, or the one that its JSON form describes."""
    if isinstance(fields, Action):
        return fields
    if not isinstance(fields, Mapping):
        raise Invalid("action", f"must be an action, not {type(fields).__name__}")
    kinds = {str(kind.__struct_config__.tag): kind for kind in ACTIONS}
    name = fields.get("action")
    if not isinstance(name, str) or name not in kinds:
        raise Invalid("action", f"must be one of {', '.join(kinds)}")
    return from_model(fields, kinds[name])


def from_model(fields: Mapping[str, object], kind: type[S]) -> S:
    """Convert a tool's arguments, which may be in the form that a strict schema asks for.

    There null stands for an optional value that is absent, and `env` is a list of NAME=VALUE.
    """
    given = _without_nulls(fields, kind)
    if isinstance(env := given.get("env"), list):
        if not all(isinstance(entry, str) and "=" in entry for entry in env):
            raise Invalid("env", "must map names to values, or be a list of NAME=VALUE")
        given["env"] = dict(entry.split("=", 1) for entry in env) or None
    if isinstance(edits := given.get("edits"), list):
        given["edits"] = [
            _without_nulls(edit, Replacement) if isinstance(edit, Mapping) else edit
            for edit in edits
        ]
    return convert(given, kind)


def _without_nulls(fields: Mapping[str, object], kind: type[msgspec.Struct]) -> dict[str, object]:
    """Leave out the nulls of optional fields. Any other stays, for `convert` to complain of."""
    defaults = zip(kind.__struct_fields__[::-1], kind.__struct_defaults__[::-1], strict=False)
    optional = [name for name, default in defaults if default is not msgspec.NODEFAULT]
    return {key: value for key, value in fields.items() if value is not None or key not in optional}


def convert(fields: Mapping[str, object], kind: type[S]) -> S:
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise Invalid(place.rstrip("`") or kind.__name__.lower(), f"is wrong: {problem}") from None


def text(field: str, value: object, limit: int = MAX_COMMAND_BYTES, *, empty: bool = False) -> str:
    if type(value) is not str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str):
            raise Invalid(field, f"must be text, not {type(value).__name__}")
        value = str.__str__(value)
    if "\0" in value:
        raise Invalid(field, "holds a NUL character")
    if not value and not empty:
        raise Invalid(field, "is empty")
    try:
        size = len(value) if value.isascii() else len(os.fsencode(value))
    except UnicodeError:
        raise Invalid(field, "is not valid Unicode") from None
    if size > limit:
        raise Invalid(field, f"is longer than {limit} bytes")
    return value


def path(field: str, value: object) -> str:
    return text(field, value, MAX_PATH_BYTES)


def data(field: str, value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise Invalid(field, f"must be text or bytes, not {type(value).__name__}")
    try:
        return piecewise.encode(value, "surrogateescape")
    except UnicodeError:
        raise Invalid(field, "is not valid Unicode") from None


def seconds(field: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= math.inf:
        raise Invalid(field, "must be a number of seconds above zero")
    return float(min(value, 1e9))


def _texts(field: str, values: object) -> tuple[str, ...]:
    if values == () or values is None:
        return ()
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) > MAX_EXTRAS:
        raise Invalid(field, f"must be a list of at most {MAX_EXTRAS}")
    return tuple(path(field, value) for value in values)


def checked_run(action: Run) -> Run:
    command: str | tuple[str, ...]
    if isinstance(action.command, str):
        command = text("command", action.command)
    elif isinstance(action.command, list | tuple) and action.command:
        command = tuple([text("command", word, empty=True) for word in action.command])
        if not command[0]:
            raise Invalid("command", "names no program")
        if sum(map(len, command)) > MAX_COMMAND_BYTES:
            raise Invalid("command", f"is longer than {MAX_COMMAND_BYTES} bytes")
    else:
        raise Invalid("command", "must be a shell line or a list with at least a program in it")
    env = None
    if action.env is not None:
        if not isinstance(action.env, Mapping):
            raise Invalid("env", "must map names to values")
        env = {text("env", k): text("env", v, empty=True) for k, v in action.env.items()}
        if any("=" in name for name in env):
            raise Invalid("env", "has a name with `=` in it")
    return Run(
        command,
        None if action.cwd is None else path("cwd", action.cwd),
        env,
        None if action.stdin is None else data("stdin", action.stdin),
        seconds("timeout", action.timeout),
        _texts("read", action.read),
        _texts("write", action.write),
        _texts("hosts", action.hosts),
    )


def checked_external(action: External) -> External:
    return External(text("effect", action.effect, 256), text("resource", action.resource, 1 << 16))


def signal_number(number: object) -> int:
    if not isinstance(number, int) or number not in signal.valid_signals():
        raise ValueError(f"{number!r} is no signal.")
    return number


def path_need(capability: Capability, name: str, workspace: str, home: str) -> PathNeed:
    """Return the need for a path on the host, as a person wrote it. `~` is the user's home."""
    return PathNeed(capability, filesystem.canonical(paths.absolute(name, workspace, home)))


def as_need(capability: str, resource: str | Sequence[str], workspace: str, home: str) -> Need:
    """Return the need that a question about the policy means, or raise ValueError."""
    try:
        if capability == Capability.RUN:
            checked = checked_run(Run(resource)).command
            return CommandNeed(checked if isinstance(checked, str) else tuple(map(str, checked)))
        if capability in (Capability.HTTP, Capability.GIT):
            return _request_need(capability, text("resource", resource, 1 << 16))
        name = path("resource", resource)
    except Invalid as invalid:
        raise ValueError(str(invalid)) from None
    if capability == Capability.CONNECT and not name.startswith(("/", "~", "./", "../")):
        return HostNeed.parse(name)
    if capability in (Capability.READ, Capability.WRITE, Capability.CONNECT):
        return path_need(Capability(capability), name, workspace, home)
    raise ValueError("The capability is read, write, run, connect, http or git.")


def _request_need(capability: str, resource: str) -> Need:
    """Return the need for an HTTP request, a fetch or a push, or raise ValueError."""
    verb, space, rest = resource.partition(" ")
    if capability == Capability.HTTP:
        if not space:
            raise ValueError("it is not of the form `METHOD URL`")
        return HttpNeed.parse(verb, rest)
    if not re.match(r"fetch |push \S+ to |delete \S+ from ", resource):
        raise ValueError("it is none of `fetch URL`, `push REF to URL` and `delete REF from URL`")
    return network_need(resource)
