"""Carries out Read and List, which return a file or a folder one page at a time."""

import contextlib
import hashlib
import io
import stat
from collections.abc import Generator
from typing import BinaryIO

import trio

from stockade.broker import piecewise
from stockade.broker.commands.capture import decode
from stockade.broker.files import globs, handles
from stockade.broker.files.failure import Failure
from stockade.broker.files.view import Location, View
from stockade.broker.result import Entry, EntryKind, Result, Status
from stockade.broker.storage.folders import parent_of
from stockade.policy.access import Widening
from stockade.policy.actions import List, Read

MAX_FILE_BYTES = 128 << 20
"""The most that is edited, digested, read as bytes, or skipped on the way to a line."""
_PAGE_LINES, _PAGE_BYTES, _MAX_PAGE_BYTES = 2000, 256 << 10, 16 << 20
_CHUNK = 1 << 16
MAX_DEPTH = 100

_KINDS = {
    stat.S_IFREG: EntryKind.FILE,
    stat.S_IFDIR: EntryKind.FOLDER,
    stat.S_IFLNK: EntryKind.LINK,
}


def digest(content: bytes) -> str:
    """Return the digest that a Write or an Edit can give as `expected_digest`."""
    return hashlib.sha256(content).hexdigest()


def read(path: str, action: Read) -> Result:
    """Read a page of the file at a canonical path, which must have been allowed."""
    with parent_of(path) as (folder, name):
        file, status = handles.open_regular(folder, name)
    with file:
        result, size = Result(Status.OK, "done", "The whole file was read."), status.st_size
        source: BinaryIO = file
        if size <= _MAX_PAGE_BYTES:  # so that the digest is of the very bytes that are returned
            whole = handles.read_all(file, status, _MAX_PAGE_BYTES + 1)
            result.digest, source, size = digest(whole), io.BytesIO(whole), len(whole)
        if action.binary:
            source.seek(action.offset)
            result.data = source.read(min(action.limit or _MAX_PAGE_BYTES, MAX_FILE_BYTES))
            taken, unit = len(result.data), "bytes"
        else:
            if b"\0" in source.read(8192):
                problem = f"is a binary or UTF-16 file of {size} bytes; read it with `binary`"
                raise Failure("binary_file", problem)
            source.seek(0)
            taken, unit = _page(source, action, result), "lines"
        rest = max(size - source.tell(), 0)
    result.offset = action.offset
    if rest:
        result.truncated += rest
        result.next_offset = action.offset + taken
        result.message = (
            f"{taken} {unit} were read and {rest} bytes follow; "
            f"go on with offset={result.next_offset}."
        )
    elif action.offset or result.truncated:
        result.message = f"{taken} {unit} were read, up to the end of the file."
    return result


def _page(source: BinaryIO, action: Read, result: Result) -> int:
    """Put the requested lines into `result`, and return how many there are."""
    _skip_lines(source, action.offset)
    room = _MAX_PAGE_BYTES if action.limit else _PAGE_BYTES
    page, count = io.BytesIO(), 0
    while count < (action.limit or _PAGE_LINES) and (line := source.readline(room + 1)):
        if len(line) > room and count:
            source.seek(-len(line), io.SEEK_CUR)
            break
        page.write(line)
        count += 1
        if len(line) > room and not line.endswith(b"\n"):
            start = source.tell()
            try:
                _skip_lines(source, 1)
            except Failure:
                source.seek(0, io.SEEK_END)
            result.truncated = source.tell() - start
            result.notices.append(f"Line {action.offset + 1} was cut after {len(line)} bytes.")
        if (room := room - len(line)) <= 0:
            break
    try:
        result.content = piecewise.decode(page.getvalue())
    except UnicodeError:
        result.content, result.lossy = decode(page.getvalue())
    if result.lossy:
        result.notices.append("Bytes that are not UTF-8 are shown as U+FFFD. An edit keeps them.")
    return count


def _skip_lines(source: BinaryIO, count: int) -> None:
    """Move past `count` lines, or raise Failure if that goes beyond MAX_FILE_BYTES."""
    while count and (chunk := source.read(_CHUNK)):
        trio.from_thread.check_cancelled()
        if (found := chunk.count(b"\n")) >= count:
            source.seek(-len(chunk.split(b"\n", count)[-1]), io.SEEK_CUR)
            return
        if source.tell() > MAX_FILE_BYTES:
            raise Failure("too_large", "is too large to page that far by lines; use `binary`")
        count -= found


def list_folder(view: View, top: Location, action: List, granted: Widening) -> Result:
    """List an allowed folder. An entry that may not be read shows only its name and kind."""
    matches = globs.matcher(action.glob)
    depth = min(action.depth or (MAX_DEPTH if action.glob else 1), MAX_DEPTH)

    def walk(folder: int, prefix: str, level: int) -> Generator[Entry, None, None]:
        trio.from_thread.check_cancelled()
        for found in handles.entries(folder):
            relative = prefix + found.name
            is_wanted, is_folder = matches(relative), found.is_dir(follow_symlinks=False)
            if not (is_wanted or is_folder) or not (
                status := handles.status_of(folder, found.name)
            ):
                continue
            place = top.below(relative)
            is_open = view.may_read(place, granted, status)
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), EntryKind.OTHER)
            if is_wanted:
                size = status.st_size if is_open and kind is EntryKind.FILE else None
                yield Entry(view.shown(place), kind, size, hidden=not is_open)
            if is_folder and is_open and level < depth and found.name != ".git":
                with (
                    contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError),
                    handles.open_folder(folder, found.name) as below,
                ):
                    yield from walk(below, relative + "/", level + 1)

    entries: list[Entry] = []
    with (
        parent_of(top.real) as (parent, name),
        handles.open_folder(parent, name) as folder,
        contextlib.closing(walk(folder, "", 1)) as found,
    ):
        for entry in found:
            if len(entries) == action.limit:
                message = f"Only the first {len(entries)} entries are listed; narrow it down."
                return Result(Status.OK, "done", message, entries=entries, truncated=1)
            entries.append(entry)
    return Result(Status.OK, "done", f"{len(entries)} entries.", entries=entries)
