"""Reads git's index, to learn which paths are gitlinks and which files it tracks."""

import bisect
import functools
import hashlib
import os
import re
import struct
from collections.abc import Iterator

from stockade.policy.scan import filesystem

_MAX_BYTES = 1 << 30
_MODE_AT, _OBJECT_AT = 24, 40
_GITLINK, _REGULAR = 0o160000, 0o100000
_MAX_NAME = 4096  # PATH_MAX, past which git can open nothing
_RUN = 256  # entries
_HASH_SIZES = {"sha1": 20, "sha256": 32}


class Index:
    """An index, with the shared part if it is split. Damage reads as fewer entries."""

    def __init__(self, git_dir: str) -> None:
        main = filesystem.read_regular(f"{git_dir}/index", _MAX_BYTES) or b""
        self._parts = [main]
        position, seen = len(main), set[str]()
        while (position := main.rfind(b"link", 0, position)) >= 0:
            if main[position + 4 : position + 5] != b"\0":  # a name, not an extension's length
                continue
            for size in _HASH_SIZES.values():
                name = f"{git_dir}/sharedindex.{main[position + 8 : position + 8 + size].hex()}"
                if name not in seen and (shared := filesystem.read_regular(name, _MAX_BYTES)):
                    seen.add(name)
                    self._parts.append(shared)

    def holds(self, content: bytes) -> bool:
        """Whether any file in the index has this content."""
        return any(blob in part for blob in _object_ids(content) for part in self._parts)

    def tracks(self, name: str, content: bytes | None = None) -> bool:
        """Whether the index has a regular file of this name, and with this content if one is given.

        A split index replaces a shared entry without repeating its name, so the content of any
        such replacement counts too.
        """
        key = os.fsencode(name)
        if content is None:
            return self._has_prefix(key + b"\0")
        return self.tracks(name) and any(
            self._has_prefix(owner + b"\0" + blob)
            for blob in _object_ids(content)
            for owner in (key, b"")
        )

    def tracks_beneath(self, folder: str) -> bool:
        """Whether the index has a regular file anywhere in this folder."""
        return self._has_prefix(os.fsencode(folder) + b"/")

    def _has_prefix(self, prefix: bytes) -> bool:
        at = bisect.bisect_left(self._files, prefix)
        return at < len(self._files) and self._files[at].startswith(prefix)

    @functools.cached_property
    def _files(self) -> list[bytes]:
        """The regular files in order, each as its name, a zero byte and its object id."""
        return sorted(
            name + b"\0" + blob
            for size in _HASH_SIZES.values()
            for part in self._parts
            for name, mode, blob in _entries(part, size)
            if mode & 0o170000 == _REGULAR
        )

    def gitlinks(self) -> set[str]:
        """Return the names of the gitlinks, which are the submodules."""
        return self._gitlinks

    @functools.cached_property
    def _gitlinks(self) -> set[str]:
        """Both object formats are tried, since it is a command that may have written the file."""
        found: set[bytes] = set()
        for size in _HASH_SIZES.values():
            entries = (e for part in self._parts for e in _entries(part, size, for_gitlinks=True))
            links = {name for name, mode, _ in entries if mode & 0o170000 == _GITLINK}
            if b"" in links:  # a split index changes a shared entry's mode without its name
                links = {name for part in self._parts for name, _, _ in _entries(part, size)}
            found |= links
        return {os.fsdecode(name) for name in found if name and b"\0" not in name}


def has_same_entries(first: bytes, second: bytes) -> bool:
    """Return whether two index files differ only in what git caches, such as files' times."""
    return (
        first[:12] == second[:12]
        and first.startswith(b"DIRC")
        and any(
            len(entries := list(_entries(first, size))) == int.from_bytes(first[8:12])
            and entries == list(_entries(second, size))
            for size in _HASH_SIZES.values()
        )
    )


def _object_ids(content: bytes) -> list[bytes]:
    blob = b"blob %d\0%s" % (len(content), content)
    return [hashlib.new(name, blob).digest() for name in _HASH_SIZES]


def _entries(
    data: bytes, hash_size: int, *, for_gitlinks: bool = False
) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield each entry's name, mode and object id. With `for_gitlinks`, others may be left out."""
    if len(data) < 12 or not data.startswith(b"DIRC"):
        return
    version, count = struct.unpack_from(">II", data, 4)
    head = struct.Struct(f">{_MODE_AT}xI{_OBJECT_AT - _MODE_AT - 4}x{hash_size}sH")
    start, name, size = 12, b"", 0
    plain = _plain_run(hash_size) if for_gitlinks and version != 4 and count > 8 * _RUN else None
    try:
        while count:
            if plain and count % _RUN == 0 and (run := plain.match(data, start)):
                start, count = run.end(), count - _RUN
                continue
            count -= 1
            mode, blob, flags = head.unpack_from(data, start)
            at = start + head.size + (2 if flags & 0x4000 else 0)
            kept = 0
            if version == 4:
                dropped, at = _varint(data, at)
                kept = max(size - dropped, 0)
            length = flags & 0xFFF
            end = data.index(b"\0", at) if length == 0xFFF else at + length - kept
            if end < at:
                return
            # Each entry of version 4 can repeat the last one's name, so only its start is kept.
            name, size = name[: min(kept, _MAX_NAME)] + data[at:end], kept + end - at
            if kept <= _MAX_NAME or b"\0" in name[:_MAX_NAME]:
                yield name.partition(b"\0")[0], mode, blob
            start = end + 1 if version == 4 else start + ((end - start + 8) & ~7)
    except (struct.error, ValueError, IndexError):
        return


@functools.cache
def _plain_run(hash_size: int) -> re.Pattern[bytes]:
    """Return a pattern for _RUN padded entries that are no gitlinks, and have names of under 256
    bytes and no extended flags. It passes over them many times faster than a loop would."""
    head, lengths = _OBJECT_AT + hash_size + 2, dict[int, bytes]()
    for length in range(256):
        rest = ((head + length + 8) & ~7) - head
        lengths[rest] = lengths.get(rest, b"") + rb"\x%02x" % length
    names = b"|".join(b"[%s].{%d}" % (each, rest) for rest, each in lengths.items())
    mode = rb".{%d}[^\xe0-\xef].{%d}" % (_MODE_AT + 2, head - _MODE_AT - 5)
    flags = rb"[\x00\x10\x20\x30\x80\x90\xa0\xb0]"
    return re.compile(b"(?s)(?:%s%s(?:%s)){%d}" % (mode, flags, names, _RUN))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = -1
    for position in range(at, at + 10):
        value = ((value + 1) << 7) | (data[position] & 0x7F)
        if not data[position] & 0x80:
            return value, position + 1
    raise ValueError("the number is too long")
