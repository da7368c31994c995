"""Keeps each distinct content once, in append-only files that the index points into.

Bytes are written before the transaction that names them commits. So after a crash a pack may have a
tail that nothing names, which the next writer cuts off, and a name never lacks its bytes.
"""

import contextlib
import errno
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Set
from typing import BinaryIO

PIECE = 1 << 20
# This is small because the C library keeps a freed buffer for each thread that has written a pack.
_BUFFER = 1 << 16
_FULL = 32 << 20  # which bounds the free space that it takes to rewrite one


class Packs:
    """A store's contents. Whoever changes them holds the store's lock and a transaction."""

    def __init__(self, folder: str, index: sqlite3.Connection) -> None:
        self._folder, self._index = folder, index
        self._file: BinaryIO | None = None
        self._pack = self._end = 0

    def size(self) -> int:
        return int(self._index.execute("SELECT total(size) FROM packs").fetchone()[0])

    def has(self, digest: bytes) -> bool:
        return self._place_of(digest) is not None

    def _place_of(self, digest: bytes) -> tuple[int, int, int] | None:
        query = "SELECT pack, start, size FROM contents WHERE digest = ?"
        place: tuple[int, int, int] | None = self._index.execute(query, (digest,)).fetchone()
        return place

    def add(self, digest: bytes, content: bytes) -> bool:
        """Keep a content that is in memory, and return whether it was new."""
        file = self._writer()
        if is_new := self._name(digest, len(content)):
            file.write(content)
        return is_new

    def add_pieces(self, pieces: Iterable[bytes]) -> tuple[bytes, int, bool]:
        """Keep a content as it is read. Return its digest and size, and whether it was new."""
        file, hasher, size = self._writer(), hashlib.sha256(), 0
        for piece in pieces:
            hasher.update(piece)
            size += file.write(piece)
        if not (is_new := self._name(hasher.digest(), size)):
            file.truncate(file.seek(self._end))
        return hasher.digest(), size, is_new

    def _name(self, digest: bytes, size: int) -> bool:
        row = digest, self._pack, self._end, size
        if self._index.execute("INSERT OR IGNORE INTO contents VALUES (?, ?, ?, ?)", row).rowcount:
            self._end += size
            return True
        return False

    def _writer(self) -> BinaryIO:
        if self._file and self._end < _FULL:
            return self._file
        self.flush()
        latest = self._index.execute("SELECT id, size FROM packs ORDER BY id DESC").fetchone()
        if latest is None or latest[1] >= _FULL:
            latest = self._index.execute("INSERT INTO packs (size) VALUES (0)").lastrowid, 0
        self._pack, self._end = latest
        descriptor = os.open(f"{self._folder}/{self._pack}", os.O_WRONLY | os.O_CREAT, 0o600)
        self._file = open(descriptor, "wb", buffering=_BUFFER)  # noqa: SIM115 (`flush` closes it)
        self._file.truncate(self._file.seek(self._end))
        return self._file

    def flush(self) -> None:
        """Write out all that was added, before the transaction commits."""
        if file := self._file:
            self._file = None
            file.close()
            self._index.execute("UPDATE packs SET size = ? WHERE id = ?", (self._end, self._pack))

    def abandon(self) -> None:
        """Give back the space of all that the index does not name, as after a rollback."""
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()
        sizes = {str(pack): size for pack, size in self._index.execute("SELECT * FROM packs")}
        for name in os.listdir(self._folder):
            if name not in sizes:
                os.unlink(f"{self._folder}/{name}")
            elif os.path.getsize(f"{self._folder}/{name}") > sizes[name]:
                os.truncate(f"{self._folder}/{name}", sizes[name])

    def read(self, digest: bytes) -> Iterator[bytes]:
        """Yield a content in pieces. Raises OSError if it is gone or, at the end, damaged."""
        if (place := self._place_of(digest)) is None:
            raise OSError(errno.ENODATA, "its content was dropped to make room")
        pack, start, size = place
        hasher = hashlib.sha256()
        with open(f"{self._folder}/{pack}", "rb", buffering=0) as file:
            for at in range(start, start + size, PIECE):
                hasher.update(piece := os.pread(file.fileno(), min(PIECE, start + size - at), at))
                yield piece
        if hasher.digest() != digest:
            raise OSError(errno.EBADMSG, "its copy in the history is damaged")

    def forget_all_but(self, needed: Set[bytes]) -> list[int]:
        """Forget every other content, and return the packs that are now worth rewriting."""
        digests = self._index.execute("SELECT digest FROM contents").fetchall()
        unneeded = (row for row in digests if row[0] not in needed)
        self._index.executemany("DELETE FROM contents WHERE digest = ?", unneeded)
        used = dict(self._index.execute("SELECT pack, total(size) FROM contents GROUP BY pack"))
        sizes = self._index.execute("SELECT id, size FROM packs")
        wasteful = [pack for pack, size in sizes if used.get(pack, 0) < size * 0.95]
        return sorted(wasteful, key=lambda pack: used.get(pack, 0))  # the emptiest frees disk first

    def rewrite(self, pack: int) -> None:
        """Move a pack's contents to a later one. `abandon` removes its file after the commit."""
        query = "SELECT digest, start, size FROM contents WHERE pack = ? ORDER BY start"
        rows = self._index.execute(query, (pack,)).fetchall()
        self._index.execute("DELETE FROM contents WHERE pack = ?", (pack,))
        self._index.execute("DELETE FROM packs WHERE id = ?", (pack,))
        with open(f"{self._folder}/{pack}", "rb", buffering=0) as old:
            for digest, start, size in rows:
                file = self._writer()
                self._name(digest, size)
                for at in range(start, start + size, PIECE):
                    file.write(os.pread(old.fileno(), min(PIECE, start + size - at), at))
