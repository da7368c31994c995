"""Defines a history's folder, and reads and writes its index. docs/history.md has the format.

The index holds the workspace as it was last seen, a row for each folder, and the steps that led
there. An earlier state is the present one with the later steps taken back. Every change is one
SQLite transaction, made under a lock, so a killed process or a full disk leaves the last whole one.
"""

import contextlib
import fcntl
import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct

from stockade.broker.history.nodes import LeftOut, Node, join
from stockade.broker.history.packs import Packs
from stockade.broker.result import HistoryError

VERSION = 1
HISTORIES = "history"
"""The folder in Stockade's state folder that holds one for each workspace."""
_LOCK_SECONDS = 600  # another session's first checkpoint of a large tree can take minutes

_SCHEMA = (
    "CREATE TABLE folders (path BLOB PRIMARY KEY, summary BLOB, left_out BLOB, nodes BLOB)",
    "CREATE INDEX with_left_out ON folders (path) WHERE left_out IS NOT NULL",
    """CREATE TABLE actions (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, session TEXT,
        kind TEXT, text BLOB, time REAL, undone_by INTEGER, had_conflicts INTEGER DEFAULT 0)""",
    """CREATE TABLE steps (id INTEGER PRIMARY KEY AUTOINCREMENT, action INTEGER, number INTEGER,
        time REAL)""",
    "CREATE INDEX by_action ON steps (action)",
    """CREATE TABLE changes (step INTEGER, path BLOB, before BLOB, after BLOB,
        PRIMARY KEY (step, path)) WITHOUT ROWID""",
    "CREATE INDEX by_path ON changes (path)",
    """CREATE TABLE contents (digest BLOB PRIMARY KEY, pack INTEGER, start INTEGER, size INTEGER)
        WITHOUT ROWID""",
    "CREATE TABLE packs (id INTEGER PRIMARY KEY AUTOINCREMENT, size INTEGER)",
    f"PRAGMA user_version = {VERSION}",
)


class Summary(Struct, frozen=True, array_like=True):
    """What a walk needs of a folder in which nothing has changed. Names are joined by slashes."""

    fingerprint: bytes
    folders: bytes
    hard_linked: bytes


encode = msgspec.msgpack.Encoder().encode
decode_node: Callable[[bytes], Node | None] = msgspec.msgpack.Decoder(Node | None).decode
_decode_summary = msgspec.msgpack.Decoder(Summary).decode
_decode_nodes = msgspec.msgpack.Decoder(tuple[bytes, list[Node]]).decode
_decode_left_out = msgspec.msgpack.Decoder(list[tuple[bytes, LeftOut]]).decode


def joined(names: Iterable[str]) -> bytes:
    return os.fsencode("/".join(names))


def split(names: bytes) -> list[str]:
    return os.fsdecode(names).split("/") if names else []


def fingerprint(names: Sequence[str], stamps: Iterable[int]) -> bytes:
    """Return a value that changes if any of a folder's names, which are sorted, or stamps does."""
    return hashlib.sha256(b"%d/%b" % (hash(tuple(stamps)), joined(names))).digest()[:16]


def folder_for(state: str, workspace: str) -> str:
    return f"{state}/{HISTORIES}/{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]}"


class Store:
    """One workspace's history. One thread at a time may use it, and only inside `locked`."""

    index: sqlite3.Connection
    packs: Packs

    def __init__(self, folder: str, workspace: str) -> None:
        self.folder, self._workspace = folder, workspace
        self._lock: int | None = None

    def close(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(AttributeError):  # it may have failed to open
                self.index.close()
            os.close(self._lock)
            self._lock = None

    @contextlib.contextmanager
    def locked(self, check_cancelled: Callable[[], object]) -> Iterator[bool]:
        """Keep other sessions out, and yield whether the store had to be opened.

        Every failure of the disk or the index inside the block is raised as HistoryError.
        """
        try:
            is_opening = self._take_lock(check_cancelled)
            try:
                if is_opening:
                    self._open_index()
                yield is_opening
            finally:
                if self._lock is not None:
                    fcntl.flock(self._lock, fcntl.LOCK_UN)
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            is_passing = isinstance(error, OSError | sqlite3.OperationalError)
            remedy = "make room there" if is_passing else "`stockade clean .` starts it afresh"
            cause = getattr(error, "strerror", None) or error
            raise HistoryError(
                f"the history in {self.folder} failed ({cause}); {remedy}"
            ) from error

    def _take_lock(self, check_cancelled: Callable[[], object]) -> bool:
        deadline, is_opening = time.monotonic() + _LOCK_SECONDS, False
        while True:
            if self._lock is None:
                os.makedirs(os.path.dirname(self.folder), mode=0o700, exist_ok=True)
                os.makedirs(self.folder, mode=0o700, exist_ok=True)
                self._lock, is_opening = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY), True
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(self._lock), os.stat(self.folder)):
                    return is_opening or not hasattr(self, "packs")
                self.close()
            except FileNotFoundError:  # it has been removed, and starts afresh
                self.close()
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise HistoryError("another session keeps the history locked") from None
                check_cancelled()
                time.sleep(0.002)

    def _open_index(self) -> None:
        vars(self).pop("packs", None)
        for name in ("packs", "sessions"):
            os.makedirs(f"{self.folder}/{name}", exist_ok=True)
        with open(f"{self.folder}/workspace", "ab") as file:  # its time is the last use
            if not file.tell():
                file.write(os.fsencode(self._workspace))
        os.utime(file.name)
        self.index = index = sqlite3.connect(
            f"{self.folder}/index", isolation_level=None, check_same_thread=False
        )
        (version,) = index.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise HistoryError(f"a newer release wrote {self.folder}; upgrade Stockade")
        # Nothing is synced, which a killed process does not need. Contents are checked when read.
        index.execute("PRAGMA synchronous = OFF")
        if not version:
            index.execute("PRAGMA auto_vacuum = INCREMENTAL")
            index.execute("PRAGMA journal_mode = WAL")
            index.executescript(";".join(("BEGIN", *_SCHEMA, "COMMIT")))
        index.execute(f"PRAGMA journal_size_limit = {4 << 20}")
        index.execute("PRAGMA cache_size = -131072")  # KiB; a first checkpoint slows if it spills
        self.packs = Packs(f"{self.folder}/packs", index)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.index.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.packs.flush()
            self.index.execute("COMMIT")
        except BaseException:
            self.index.rollback()
            self.packs.abandon()
            raise
        self.index.execute("PRAGMA shrink_memory")  # or the cache would grow with the history

    def size(self) -> int:
        """Return the bytes that the contents and the index take."""
        return self.packs.size() + os.path.getsize(f"{self.folder}/index")

    def summary(self, folder: str) -> Summary | None:
        """Return None for a folder that is not covered."""
        query = "SELECT summary FROM folders WHERE path = ?"
        row = self.index.execute(query, (os.fsencode(folder),)).fetchone()
        return _decode_summary(row[0]) if row else None

    def nodes(self, folder: str) -> dict[str, Node]:
        """Return a folder's entries by name, as they were last seen."""
        query = "SELECT nodes FROM folders WHERE path = ?"
        row = self.index.execute(query, (os.fsencode(folder),)).fetchone()
        names, nodes = _decode_nodes(row[0]) if row else (b"", [])
        return dict(zip(split(names), nodes, strict=True))

    def all_nodes(self) -> Iterator[Node]:
        for (encoded,) in self.index.execute("SELECT nodes FROM folders"):
            yield from _decode_nodes(encoded)[1]

    def put(self, folder: str, nodes: dict[str, Node], hard_linked: Iterable[str]) -> None:
        names = sorted(nodes)
        ordered = [nodes[name] for name in names]
        summary = Summary(
            fingerprint(names, [node.stamp for node in ordered]),
            joined(name for name in names if nodes[name].is_folder and not nodes[name].left_out),
            joined(hard_linked),
        )
        left_out = [(os.fsencode(n), node.left_out) for n, node in nodes.items() if node.left_out]
        row = (
            encode(summary),
            encode(left_out) if left_out else None,
            encode((joined(names), ordered)),
        )
        query = "INSERT OR REPLACE INTO folders VALUES (?, ?, ?, ?)"
        self.index.execute(query, (os.fsencode(folder), *row))

    def forget(self, folder: str) -> None:
        self.index.execute("DELETE FROM folders WHERE path = ?", (os.fsencode(folder),))

    def left_out(self) -> dict[str, LeftOut]:
        """Return each path that is not covered now, with the reason."""
        rows = self.index.execute("SELECT path, left_out FROM folders WHERE left_out IS NOT NULL")
        return {
            join(os.fsdecode(folder), os.fsdecode(name)): reason
            for folder, encoded in rows
            for name, reason in _decode_left_out(encoded)
        }

    def was_covered(self, folder: str) -> bool:
        """Return whether a folder was covered before any step that is still on record."""
        rows = self.index.execute(
            "SELECT before FROM changes WHERE path = ?", (os.fsencode(folder),)
        )
        earlier = (decode_node(encoded) for (encoded,) in rows.fetchall())
        return any(node and node.is_folder and not node.left_out for node in earlier)

    def latest_step(self) -> int:
        """Return the number of the latest step that there has been, even if it was dropped."""
        row = self.index.execute("SELECT seq FROM sqlite_sequence WHERE name = 'steps'").fetchone()
        return int(row[0]) if row else 0
