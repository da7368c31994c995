"""What a person can set: the keys of a profile, in a policy file, as flags or as keywords."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stockade.policy.errors import PolicyError
from stockade.policy.profiles import Approval

Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(gt=0, lt=1 << 62)]
Size = Count | str

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


class LimitSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    timeout: Seconds | None = None
    memory: Size | None = None
    processes: Count | None = None


class Settings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One layer of a policy. A key that is None inherits."""

    approval: Approval | None = None
    outside: Literal["ask", "deny"] | None = None
    read: tuple[Text, ...] | None = None
    write: tuple[Text, ...] | None = None
    read_only: tuple[Text, ...] | None = None
    hide: tuple[Text, ...] | None = None
    deny: tuple[Text, ...] | None = None
    hosts: tuple[Text, ...] | None = None
    env: tuple[Text, ...] | None = None
    limits: LimitSettings | None = None
    observe: bool | None = None


def from_keywords(keywords: Mapping[str, object]) -> Settings:
    try:
        return msgspec.convert(msgspec.to_builtins(keywords, enc_hook=_path_text), Settings)
    except (msgspec.ValidationError, TypeError) as error:
        raise PolicyError(f"A setting is wrong: {error}.") from None


def _path_text(value: object) -> object:
    if fspath := getattr(value, "__fspath__", None):
        return fspath()
    raise TypeError(f"{value!r} is no text, number, list or path")


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as `512M` or `1.5GiB`. Units are powers of 1024."""
    match = re.fullmatch(r"(?i)\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", str(size))
    count = int(float(match[1]) * _UNITS[(match[2] or "").upper()]) if match else 0
    if count <= 0:
        raise PolicyError(f"{size!r} is not a size; write it as 512M or 4G.")
    return count
