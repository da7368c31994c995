"""Writes a layer's folder, from a tar stream or from any other source of entries.

No name from an image reaches the disk while entries are read: each file's bytes go under a number,
and the names go into a tree in memory. Only when the digests have been checked is that tree
written, each name once, by descriptor, into a folder just made. So there is no link to follow.

A layer's folder holds:

    files/   the layer, for overlayfs
    tree     its tree, so that higher layers can be unpacked without entering its closed folders
    bytes/   a second name for each file in a closed folder, for hard links from higher layers
"""

import contextlib
import decimal
import os
import stat
import tarfile

import msgspec

from stockade.broker.environments.images import limits, streams
from stockade.broker.environments.images.layout import FILES
from stockade.broker.environments.images.limits import BadImage, quoted
from stockade.broker.environments.images.tree import Changes, Kind, Node, children
from stockade.broker.storage import folders

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LATEST = 2**33  # seconds; in nanoseconds it still fits 64 bits


def read_tree(folder: str) -> Node:
    """Return the tree of a layer that a Draft has written."""
    with open(f"{folder}/tree", "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=Node)


class Draft:
    """Fills an empty folder with one layer. The lower layers' folders lie beside it."""

    def __init__(self, folder: str, below: Node) -> None:
        self.changes = Changes(below)
        self._folder = folder
        self._layers, self._name = os.path.split(os.fsencode(folder))
        self._numbered: set[bytes] = set()
        self._bytes = 0
        os.mkdir(f"{folder}/bytes", 0o700)

    def add_file(
        self, path: bytes, content: streams.Readable, size: int, mode: int, mtime_ns: int
    ) -> None:
        """Add a regular file, without its setuid and setgid bits."""
        self._bytes += size
        limits.check(self._bytes, limits.BYTES, "bytes in one layer or archive")
        place = b"%s/bytes/%d" % (self._name, len(self._numbered))
        self._numbered.add(place)
        with open(self._layers + b"/" + place, "xb") as file:
            while size > 0 and (data := content.read(min(size, streams.CHUNK))):
                size -= len(data)
                if data[0] or data.count(0) < len(data):
                    file.write(data)
                else:  # a hole, so that a sparse file stays small
                    file.truncate(file.seek(len(data), os.SEEK_CUR))
            file.flush()
            os.fchmod(file.fileno(), mode & 0o1777)
            os.utime(file.fileno(), ns=(mtime_ns, mtime_ns))
        self.changes.add(path, Node(Kind.FILE, content=place))

    def add_tar(self, stream: streams.Verified) -> None:
        """Add every entry of a tar stream. Owners and extended attributes are left out."""
        archive = streams.Tar(stream)
        for entry in archive:
            path, target = _encoded(entry.name), _encoded(entry.linkname)
            mode, mtime_ns = entry.mode & 0o7777, _mtime_ns(entry)
            if entry.isreg():
                try:
                    self.add_file(path, archive.open(entry), entry.size, mode, mtime_ns)
                except tarfile.TarError:
                    raise BadImage(f"a layer is cut short in {quoted(path)}") from None
            elif entry.islnk():
                self.changes.add_hard_link(path, target)
            elif entry.issym():
                self.changes.add(path, Node(Kind.SYMLINK, mode, mtime_ns, target))
            elif entry.isdir():
                self.changes.add(path, Node(Kind.FOLDER, mode, mtime_ns))
            elif entry.isdev():
                kind = Kind.FIFO if entry.isfifo() else Kind.WHITEOUT
                self.changes.add(path, Node(kind, mode, mtime_ns))
            else:
                raise BadImage(f"{quoted(path)} has the unknown type {quoted(entry.type)}")

    def finish(self) -> None:
        """Write the tree."""
        root = self.changes.finish()
        with (
            folders.closing(os.open(self._layers, OPEN_FOLDER)) as layers,
            folders.closing(os.open(self._folder, OPEN_FOLDER)) as folder,
        ):
            self._write(layers, folder, b"%s/%s" % (self._name, FILES.encode()), root, False)
            for place in self._numbered:
                os.unlink(place, dir_fd=layers)
        with open(f"{self._folder}/tree", "xb") as file:
            file.write(msgspec.msgpack.encode(root))

    def _write(self, layers: int, parent: int, path: bytes, node: Node, is_closed: bool) -> None:
        name = os.path.basename(path)
        if node.kind is Kind.FILE:
            os.link(node.content, name, src_dir_fd=layers, dst_dir_fd=parent, follow_symlinks=False)
            if is_closed or len(path) > 4000:  # then it cannot be reached by its path
                self._numbered.discard(node.content)
            else:
                node.content = path
            return
        if node.kind is Kind.FOLDER:
            os.mkdir(name, 0o700, dir_fd=parent)
            with folders.closing(os.open(name, OPEN_FOLDER, dir_fd=parent)) as folder:
                is_closed = is_closed or not node.mode & stat.S_IXUSR
                for inner, child in children(node).items():
                    self._write(layers, folder, path + b"/" + inner, child, is_closed)
                if node.is_opaque:
                    os.setxattr(folder, "user.overlay.opaque", b"y")
                os.fchmod(folder, node.mode)
        elif node.kind is Kind.SYMLINK:
            os.symlink(node.content, name, dir_fd=parent)
        elif node.kind is Kind.FIFO:
            os.mkfifo(name, dir_fd=parent)
            os.chmod(name, node.mode & 0o1777, dir_fd=parent)
        else:
            os.mknod(name, stat.S_IFCHR, os.makedev(0, 0), dir_fd=parent)
        os.utime(name, ns=(node.mtime_ns, node.mtime_ns), dir_fd=parent, follow_symlinks=False)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _mtime_ns(entry: tarfile.TarInfo) -> int:
    """Return the time to the nanosecond, which `tarfile`'s float cannot hold."""
    if not -_LATEST < entry.mtime < _LATEST:
        return _LATEST * 10**9 if entry.mtime > 0 else 0
    with contextlib.suppress(KeyError, ArithmeticError, ValueError):
        if isinstance(entry.mtime, float) and entry.mtime:
            return int(decimal.Decimal(entry.pax_headers["mtime"]) * 10**9)
    return int(entry.mtime) * 10**9
