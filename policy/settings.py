"""Defines what a person can set, in a policy file, as flags or as keywords.

This module gives each key its type. `keys` says how it behaves, and how to add one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct

from stockade.policy.actions import Path
from stockade.policy.errors import PolicyError
from stockade.policy.profiles import Approval, Effect
from stockade.policy.rules.commands import CommandRule
from stockade.policy.rules.git import GitRule
from stockade.policy.rules.http import HttpRule
from stockade.policy.rules.routes import Route

Text = Annotated[str, Meta(min_length=1, max_length=1 << 17, pattern=r"^[^\x00]*$")]
Texts = Annotated[tuple[Text, ...], Meta(max_length=10_000)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(gt=0, lt=1 << 62)]
Size = Count | str
Optional = Literal[
    "private_tmp",
    "private_loopback",
    "private_processes",
    "hard_limits",
    "observed_denials",
    "kernel_ends_tree",
    "prevents_creation",
]

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


class Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A base for values that people write, in which an unknown key is an error."""


class LimitSettings(Strict, frozen=True):
    """The limits as they were written. Each covers a command's whole process tree."""

    timeout: Seconds | None = None
    cpu: Seconds | None = None
    memory: Size | None = None
    processes: Count | None = None
    file_size: Size | None = None
    temp: Size | None = None
    output: Size | None = None
    concurrent: Annotated[int, Meta(gt=0, le=1024)] | None = None


class ExternalRule(Strict, frozen=True):
    """A rule for the External actions with this `name`, whose resource matches the glob."""

    name: Text
    effect: Effect
    resource: Text = "*"

    def __str__(self) -> str:
        return f"{self.effect} {self.name} {self.resource}"


class Settings(Strict, frozen=True):
    """One layer of settings, as it was written: no path is resolved and no default filled in.

    A key that is None inherits. A list adds to what is inherited, and an empty one clears it.
    """

    approval: Approval | None = None
    approval_timeout: Seconds | None = None
    outside: Literal["ask", "deny"] | None = None
    read: Texts | None = None
    write: Texts | None = None
    unprotect: Texts | None = None
    read_only: Texts | None = None
    hide: Texts | None = None
    deny: Texts | None = None
    hosts: Texts | None = None
    deny_hosts: Texts | None = None
    local_servers: bool | None = None
    read_repository: bool | None = None
    env: Texts | None = None
    commands: Annotated[tuple[CommandRule, ...], Meta(max_length=100_000)] | None = None
    external: Annotated[tuple[ExternalRule, ...], Meta(max_length=10_000)] | None = None
    credentials: Annotated[tuple[Route, ...], Meta(max_length=100)] | None = None
    delete_folders: Effect | None = None
    limits: LimitSettings | None = None
    image: Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}$")] | None = None
    observe: bool | Literal["reads"] | None = None
    require: tuple[Optional, ...] | None = None
    sockets: Texts | None = None
    devices: Texts | None = None
    history: bool | None = None
    history_size: Size | None = None
    history_file_size: Size | None = None
    http: Annotated[tuple[HttpRule, ...], Meta(max_length=10_000)] | None = None
    git: Annotated[tuple[GitRule, ...], Meta(max_length=10_000)] | None = None
    root: bool | None = None
    workdir: Annotated[str, Meta(pattern=r"^/[^\x00]{1,1024}$")] | None = None
    keep_processes: bool | None = None


class SettingKeywords(TypedDict, total=False):
    """The keys of Settings as keyword arguments, for type checkers. None means absent.

    Limits, rules and routes may be dicts, whose contents `from_keywords` checks at run time.
    """

    approval: Approval | Literal["on-request", "never"] | None
    approval_timeout: float | None
    outside: Literal["ask", "deny", Effect.ASK, Effect.DENY] | None
    read: Sequence[Path] | None
    write: Sequence[Path] | None
    unprotect: Sequence[Path] | None
    read_only: Sequence[Path] | None
    hide: Sequence[Path] | None
    deny: Sequence[Path] | None
    hosts: Sequence[str] | None
    deny_hosts: Sequence[str] | None
    local_servers: bool | None
    read_repository: bool | None
    env: Sequence[str] | None
    commands: Sequence[CommandRule | Mapping[str, object]] | None
    external: Sequence[ExternalRule | Mapping[str, object]] | None
    credentials: Sequence[Route | Mapping[str, object]] | None
    delete_folders: Effect | Literal["allow", "ask", "deny"] | None
    limits: LimitSettings | Mapping[str, object] | None
    image: Path | None
    observe: bool | Literal["reads"] | None
    require: Sequence[Optional] | None
    sockets: Sequence[Path] | None
    devices: Sequence[Path] | None
    history: bool | None
    history_size: int | str | None
    history_file_size: int | str | None
    http: Sequence[HttpRule | Mapping[str, object]] | None
    git: Sequence[GitRule | Mapping[str, object]] | None
    root: bool | None
    workdir: Path | None
    keep_processes: bool | None


def given(settings: Struct) -> dict[str, Any]:
    """Return the fields that are not None, by name."""
    return {k: v for k, v in msgspec.structs.asdict(settings).items() if v is not None}


def from_keywords(keywords: Mapping[str, object]) -> Settings:
    """Validate keyword arguments as Settings. Raise PolicyError for a wrong key or value."""
    try:
        return msgspec.convert(msgspec.to_builtins(keywords, enc_hook=_path_text), Settings)
    except (msgspec.ValidationError, TypeError) as error:
        raise PolicyError(f"A setting is wrong: {str(error).replace('$.', '')}.") from None


def _path_text(value: object) -> object:
    if fspath := getattr(value, "__fspath__", None):
        return fspath()
    raise TypeError(f"{value!r} is no text, number, list or path")


def parse_size(size: int | str) -> int:
    """Return the bytes in a number, or in text such as `512M` or `1.5GiB`.

    Units are powers of 1024. Raise PolicyError unless the size is positive and well formed.
    """
    match = re.fullmatch(r"(?i)\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", str(size))
    count = int(float(match[1]) * _UNITS[(match[2] or "").upper()]) if match else 0
    if not 0 < count < 1 << 62:
        raise PolicyError(f"{size!r} is not a size; write it as 512M or 4G.")
    return count
