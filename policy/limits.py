"""The limits on a command's whole tree."""

import math
from typing import Any

from msgspec import Struct

from stockade.policy.settings import LimitSettings, given, parse_size

_SIZES = ("memory", "output")


class Limits(Struct, frozen=True):
    """In seconds and bytes. None is no limit."""

    timeout: float | None = None
    memory: int | None = None
    processes: int | None = None
    output: int = 1 << 20
    """How much of each stream a result keeps."""

    def exceed(self, other: "Limits") -> bool:
        ours = given(self)
        return any(ours.get(k, math.inf) > v for k, v in given(other).items() if k != "output")


def numbers(settings: LimitSettings | None) -> dict[str, Any]:
    values = given(settings) if settings else {}
    return {key: parse_size(value) if key in _SIZES else value for key, value in values.items()}


def resolve(settings: LimitSettings | None) -> Limits:
    return Limits(**given(Limits()) | numbers(settings))


def capped(limits: Limits, *caps: LimitSettings | None) -> Limits:
    values = given(limits)
    for cap in map(numbers, caps):
        values |= {key: min(value, values.get(key, value)) for key, value in cap.items()}
    return Limits(**values)
