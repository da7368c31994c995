"""The limits on a command's whole tree."""

import math
import os
from typing import Any

from msgspec import Struct

from stockade.policy.settings import LimitSettings, given, parse_size

_SIZES = ("memory", "file_size", "temp", "output")
_OF_THE_BROKER = ("output", "concurrent")

USUAL_TIMEOUT = 3600.0
"""For a command that is waited for, where neither it nor the policy has one."""


class Limits(Struct, frozen=True):
    """In seconds and bytes. None is no limit."""

    timeout: float | None = None
    cpu: float | None = None
    memory: int = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4 >> 28 << 28 or 1 << 28
    )
    """Three quarters of the machine's."""
    processes: int = 4096
    file_size: int = 64 << 30
    temp: int = 32 << 30
    """For the session's /tmp, /dev/shm and home together."""
    output: int = 1 << 20
    """How much of each stream a result keeps."""
    concurrent: int = 16
    """How many commands a session runs at once, apart from jobs and shells."""

    def seconds(self, asked: float | None) -> float | None:
        """The timeout of a command that asks for that one."""
        return min(asked, self.timeout) if asked and self.timeout else asked or self.timeout

    def exceed(self, other: "Limits") -> bool:
        ours = given(self)
        theirs = {key: value for key, value in given(other).items() if key not in _OF_THE_BROKER}
        return any(ours.get(key, math.inf) > value for key, value in theirs.items())


DEFAULTS = Limits()


def numbers(settings: LimitSettings | None) -> dict[str, Any]:
    values = given(settings) if settings else {}
    return {key: parse_size(value) if key in _SIZES else value for key, value in values.items()}


def resolve(settings: LimitSettings | None) -> Limits:
    return Limits(**given(DEFAULTS) | numbers(settings))


def capped(limits: Limits, *caps: LimitSettings | None) -> Limits:
    values = given(limits)
    for cap in map(numbers, caps):
        values |= {key: min(value, values.get(key, value)) for key, value in cap.items()}
    return Limits(**values)
