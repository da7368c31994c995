"""Keeps the listings of a large workspace's folders, so that the next session need not list them.

A listing is used only if it is proved current:

1. It is stored with the device, inode and change time of the very descriptor that was listed. The
   kernel moves that time with every change of the entries, and no command can set it.
2. It is stored only if that time was well in the past, so a later change cannot share it.
3. Only one file system counts, the workspace's, and only of a kind that is known to keep the time.

The file lies in the folder that Stockade keeps for the workspace, where no command can write. It is
a line with the version and a checksum, and then three fields for each folder, all ended by NUL: its
state, its subfolders and all its entries. A file that is damaged or of another version is ignored.
"""

import contextlib
import os
import time
import zlib

from stockade.broker.storage import folders

NAME = "folders"
FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994}
"""ext4, XFS, btrfs, F2FS, ZFS and tmpfs."""
_VERSION = 1
_SETTLED_NS = 3 * 10**9
_WORTH_SAVING = 1000  # folders that had to be listed
_MAX_BYTES = 1 << 28


class FolderIndex:
    """Lists folders for one scan, from the file wherever that is current."""

    def __init__(self, file: str, device: int) -> None:
        self._file, self._device = file, device
        self._stored = _decode(folders.get(file, _MAX_BYTES))
        self._current: dict[str, tuple[str, str]] = {}

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the names of the subfolders and of all entries. Raise OSError as scandir does."""
        if self._stored and (found := self._stored.get(state := _state(os.stat(folder)))):
            self._current[state] = found
            return found[0].split("/") if found[0] else [], found[1].split("/") if found[1] else []
        now, handle = time.time_ns(), os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            status = os.fstat(handle)
            listed = list(os.scandir(handle))
            subfolders = [entry.name for entry in listed if entry.is_dir(follow_symlinks=False)]
        finally:
            os.close(handle)
        names = [entry.name for entry in listed]
        if status.st_dev == self._device and now - status.st_ctime_ns > _SETTLED_NS:
            self._current[_state(status)] = "/".join(subfolders), "/".join(names)
        return subfolders, names

    def save(self) -> None:
        """Store this scan's listings if many are new, and if the workspace has a folder."""
        is_due = len(self._current.keys() - self._stored.keys()) >= _WORTH_SAVING
        if is_due and os.path.isdir(os.path.dirname(self._file)):
            records = (f"{state}\0{a}\0{b}\0" for state, (a, b) in self._current.items())
            body = os.fsencode("".join(records))
            with contextlib.suppress(OSError):
                folders.put(self._file, _head(body) + b"\n" + body)


def _state(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino} {status.st_ctime_ns}"


def _head(body: bytes) -> bytes:
    return b"%d %d" % (_VERSION, zlib.crc32(body))


def _decode(content: bytes) -> dict[str, tuple[str, str]]:
    head, _, body = content.partition(b"\n")
    fields = os.fsdecode(body).split("\0") if head == _head(body) else []
    return dict(zip(fields[::3], zip(fields[1::3], fields[2::3], strict=False), strict=False))
