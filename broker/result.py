"""What every action gives back."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    BLOCKED = "blocked"
    DENIED = "denied"
    TIMEOUT = "timeout"
    LIMIT = "limit"
    CANCELLED = "cancelled"
    INVALID = "invalid"
    UNAVAILABLE = "unavailable"


class DenialKind(StrEnum):
    READ = "read"
    WRITE = "write"
    NETWORK = "network"


class Evidence(StrEnum):
    OBSERVED = "observed"
    INFERRED = "inferred"


class Denial(Struct, frozen=True):
    """One thing that was stopped. If `grantable`, an approval for `resource` would allow it."""

    kind: DenialKind
    resource: str
    evidence: Evidence
    grantable: bool


class Usage(Struct, frozen=True):
    cpu_seconds: float
    peak_memory: int
    """In bytes."""


class Result(Struct):
    """The outcome of an action. Fields that another kind of action adds are None."""

    status: Status
    reason: str
    """A stable code."""
    message: str
    """One sentence that a person or a model can act on."""
    denials: list[Denial] = []
    notices: list[str] = []
    backend: str | None = None
    policy_version: str = ""
    duration: float = 0

    exit_code: int | None = None
    signal: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: int = 0
    """How many bytes were dropped from the middle of the output."""
    lossy: bool = False
    """Whether bytes that are not UTF-8 were replaced."""
    usage: Usage | None = None

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain
