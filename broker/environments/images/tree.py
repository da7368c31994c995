"""A layer's files as a tree in memory, and the rules by which entries change it. It does no I/O.

The rules are those of the OCI image specification, and Docker's where that is silent:

- A later entry replaces an earlier one, except that two folders merge.
- `.wh.NAME` hides NAME, and `.wh..wh..opq` all of its folder, in lower layers only.
- A path is read as if the layer were the root, so neither `..` nor a link leads out of it.
- A link on the way to an entry is followed if it is in the same layer. One in a lower layer is
  hidden by a new folder, as with Docker's overlay driver.
- A folder that has no entry of its own keeps the mode and the time that it has below.
"""

import enum
import posixpath

from msgspec import Struct

from stockade.broker.environments.images import limits
from stockade.broker.environments.images.limits import BadImage, quoted

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_MOST_LINKS, _NAME_MAX, _PATH_MAX = 40, 255, 4095  # as in Linux


class Kind(enum.IntEnum):
    FOLDER = 0
    FILE = 1
    SYMLINK = 2
    FIFO = 3
    WHITEOUT = 4


class Node(Struct, array_like=True):
    kind: Kind
    mode: int = 0o755
    mtime_ns: int = 0
    content: bytes = b""
    """A link's target, or the path at which a file's bytes lie, from the folder of all layers."""
    children: "dict[bytes, Node] | None" = None
    is_opaque: bool = False


def children(node: Node | None) -> dict[bytes, Node]:
    """Return what a folder holds, to read or change. Anything else holds nothing."""
    if node is None or node.kind is not Kind.FOLDER:
        return {}
    if node.children is None:
        node.children = {}
    return node.children


def merge(below: Node, layer: Node) -> None:
    """Change the folder `below` into what an overlay shows with `layer` on top of it."""
    below.mode, below.mtime_ns, shown = layer.mode, layer.mtime_ns, children(below)
    for name, node in children(layer).items():
        lower = shown.get(name)
        if node.kind is Kind.WHITEOUT:
            shown.pop(name, None)
        elif lower and lower.kind is node.kind is Kind.FOLDER and not node.is_opaque:
            merge(lower, node)
        else:
            shown[name] = node


class Changes:
    """Builds one layer's tree. `below` is what the layers beneath show together."""

    def __init__(self, below: Node) -> None:
        self._below, self._root = below, Node(Kind.FOLDER, below.mode, below.mtime_ns)
        self._entries = self._name_bytes = 0
        self.reads_whiteouts = True
        """Whether names that begin with `.wh.` are marks, as in a tar, or ordinary names."""

    def add(self, path: bytes, node: Node) -> None:
        """Apply one entry. A device is given as a whiteout, since it too replaces what is below."""
        *way, name = _names(path) or [b""]
        if self.reads_whiteouts and any(step.startswith(_WHITEOUT) for step in way):
            return  # AUFS's own records, or the content of something that is deleted
        if not name:
            if node.kind is not Kind.FOLDER:
                raise BadImage("a layer's root is not a folder")
            self._root.mode, self._root.mtime_ns = node.mode, node.mtime_ns
            return
        if node.kind is Kind.SYMLINK and (
            not 0 < len(node.content) <= _PATH_MAX or b"\0" in node.content
        ):
            raise BadImage(f"the link {quoted(path)} has an impossible target")
        folder = self._make_folder(way, path)
        is_mark = self.reads_whiteouts and name.startswith(_WHITEOUT)
        if is_mark and name == _OPAQUE:
            folder.is_opaque = True
        elif is_mark:
            hidden = children(folder).setdefault(name[len(_WHITEOUT) :], Node(Kind.WHITEOUT))
            hidden.is_opaque = hidden.kind is Kind.FOLDER
        elif (old := children(folder).get(name)) and old.kind is node.kind is Kind.FOLDER:
            old.mode, old.mtime_ns = node.mode, node.mtime_ns
        else:
            node.is_opaque = old is not None and node.kind is Kind.FOLDER
            children(folder)[name] = node
        self._count(len(path) + len(node.content))

    def add_hard_link(self, path: bytes, target: bytes) -> None:
        """Give another name to something in this layer or, failing that, in a lower one."""
        *way, name = _names(target) or [b""]
        _, own, lower = self._walk(way, target)[-1]
        node = children(own).get(name)
        if node is None or (node.kind is Kind.WHITEOUT and name in children(lower)):
            node = children(lower).get(name)
        if node is None or node.kind is Kind.FOLDER:
            raise BadImage(f"{quoted(path)} is a hard link to {quoted(target)}, which is no file")
        self.add(path, Node(node.kind, node.mode, node.mtime_ns, node.content))

    def finish(self) -> Node:
        """Return the tree, in the form that overlayfs reads rightly."""
        if self._root.is_opaque:  # overlayfs ignores that mark on a layer's root
            self._root.is_opaque = False
            for name in children(self._below):
                node = children(self._root).setdefault(name, Node(Kind.WHITEOUT))
                node.is_opaque = node.kind is Kind.FOLDER
        _drop_needless_marks(self._root, self._below)
        return self._root

    def _walk(self, way: list[bytes], path: bytes) -> list[tuple[bytes, Node | None, Node | None]]:
        """Return each step from the root: its name, and its node in this layer and below."""
        trail: list[tuple[bytes, Node | None, Node | None]] = [(b"", self._root, self._below)]
        pending, links = way[::-1], 0
        while pending:
            if (name := pending.pop()) == b"..":
                del trail[max(len(trail) - 1, 1) :]
                continue
            _, own, lower = trail[-1]
            node = children(own).get(name)
            if node and node.kind is Kind.SYMLINK:
                if (links := links + 1) > _MOST_LINKS:
                    raise BadImage(f"the links on the way to {quoted(path)} form a loop")
                if node.content.startswith(b"/"):
                    del trail[1:]
                pending += _split(node.content)[::-1]
            elif node and node.kind not in (Kind.FOLDER, Kind.WHITEOUT):
                raise BadImage(f"{quoted(path)} lies beneath a file")
            else:
                is_hidden = (own and own.is_opaque) or (node and node.kind is Kind.WHITEOUT)
                trail.append((name, node, None if is_hidden else children(lower).get(name)))
                limits.check(len(trail), limits.DEPTH, "names in one path")
        return trail

    def _make_folder(self, way: list[bytes], path: bytes) -> Node:
        folder = self._root
        for name, own, lower in self._walk(way, path)[1:]:
            if own is None or own.kind is Kind.WHITEOUT:
                own = Node(Kind.FOLDER, is_opaque=own is not None)
                if lower and lower.kind is Kind.FOLDER:
                    own.mode, own.mtime_ns = lower.mode, lower.mtime_ns
                children(folder)[name] = own
                self._count(len(name))
            folder = own
        return folder

    def _count(self, name_bytes: int) -> None:
        self._entries, self._name_bytes = self._entries + 1, self._name_bytes + name_bytes
        limits.check(self._entries, limits.ENTRIES, "entries in one layer")
        limits.check(self._name_bytes, limits.NAME_BYTES, "bytes of names in one layer")


def _names(path: bytes) -> list[bytes]:
    return _split(posixpath.normpath(b"/" + b"/".join(_split(path))))


def _split(path: bytes) -> list[bytes]:
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    if b"\0" in path or len(path) > _PATH_MAX or any(len(name) > _NAME_MAX for name in names):
        raise BadImage(f"Linux allows no such path as {quoted(path)}")
    return names


def _drop_needless_marks(folder: Node, below: Node | None) -> None:
    """Drop the marks that hide nothing. Overlayfs lists a whiteout in a folder that merges none."""
    folder.is_opaque = folder.is_opaque and bool(children(below))
    shown = {} if folder.is_opaque else children(below)
    for name, node in list(children(folder).items()):
        if node.kind is Kind.FOLDER:
            _drop_needless_marks(node, shown.get(name))
        elif node.kind is Kind.WHITEOUT and name not in shown:
            del children(folder)[name]
