"""How lines, segments and the head are written down."""

import hashlib
import os
import re

from msgspec import Struct

VERSION = 1
GENESIS = b"0" * 64
HEAD = "audit.head"

_SEAL = b',"hash":"'
_SEAL_SIZE = len(_SEAL) + 64 + len(b'"}\n')
_HEAD = b"%012d %012d %020d %020d %s\n"


class Head(Struct):
    """Where the log ends, so that the loss of its last lines shows. It is the writers' lock too."""

    first_segment: int = 1
    segment: int = 1
    size: int = 0
    sequence: int = 0
    hash: bytes = GENESIS

    def encode(self) -> bytes:
        return _HEAD % (self.first_segment, self.segment, self.size, self.sequence, self.hash)

    @classmethod
    def decode(cls, data: bytes) -> "Head | None":
        match = re.fullmatch(rb"(\d{12}) (\d{12}) (\d{20}) (\d{20}) ([0-9a-f]{64})\n", data)
        return match and cls(int(match[1]), int(match[2]), int(match[3]), int(match[4]), match[5])


def segment_path(folder: str, number: int) -> str:
    return f"{folder}/audit-{number:06d}.jsonl"


def segments(folder: str) -> list[int]:
    found = (re.fullmatch(r"audit-(\d{6,})\.jsonl", name) for name in os.listdir(folder))
    return sorted(int(match[1]) for match in found if match)


def _hash(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=32).hexdigest().encode()


def seal(fields: bytes, sequence: int, previous: bytes) -> tuple[bytes, bytes]:
    """The line for a JSON object, and its hash, which covers all of the line before it."""
    body = b'{"v":%d,"seq":%d,%s,"prev":"%s"' % (VERSION, sequence, fields[1:-1], previous)
    digest = _hash(body)
    return b'%s%s%s"}\n' % (body, _SEAL, digest), digest


def unseal(line: bytes) -> tuple[int, bytes, bytes] | None:
    """A line's number, the hash that it follows and its own. None if it was altered."""
    body = line[:-_SEAL_SIZE]
    digest = _hash(body)
    start = re.match(rb'\{"v":\d+,"seq":(\d+),', body)
    if not start or line[-_SEAL_SIZE:] != b'%s%s"}\n' % (_SEAL, digest):
        return None
    return int(start[1]), body[-65:-1], digest
