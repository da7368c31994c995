"""A layer is refused, or it is written whole inside its folder, with no setuid file or device."""

import io
import os
import stat
import tarfile
import tempfile

from harness import fuzz

from stockade.broker.environments.images import limits, streams, tree, unpacking
from stockade.broker.storage import folders

limits.BYTES = 2**22  # so that a sparse file is refused before it takes long
NAMES = ("a", "b", "..", ".", "", ".wh.a", ".wh.b", ".wh..wh..opq", ".wh.", ".wh..", ".wh...")
TYPES = b"05122536"


def build(data: bytes) -> bytes:
    """Return a well-formed tar archive with an entry for each six bytes."""
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w") as archive:
        for start in range(0, min(len(data), 120) - 5, 6):
            kind, mode, *picks = data[start : start + 6]
            names = [NAMES[n % len(NAMES)] for pick in picks for n in divmod(pick, 16) if n < 11]
            entry = tarfile.TarInfo("/".join(names[::2]))
            entry.type, entry.mode = bytes([TYPES[kind % 8]]), mode << 4
            entry.linkname = "/".join(names[1::2])
            archive.addfile(entry)
    return made.getvalue()


def damage(archive: bytes, data: bytes) -> bytes:
    """Overwrite bytes of the first header, and mend its checksum so that it is read."""
    header = bytearray(archive[:512])
    for place, value in zip(data[:16:2], data[1:16:2], strict=False):
        header[(100 + place) % 512] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[16:] + archive[512:]


def check(data: bytes) -> None:
    lower, _, upper = data[1:].partition(b"\xff\xff")
    layers = [build(lower), build(upper)]
    if data[:1] > b"\x7f":
        layers[1] = damage(layers[0], upper)
    scratch, below = tempfile.mkdtemp(), tree.Node(tree.Kind.FOLDER)
    try:
        os.mkdir(f"{scratch}/layers")
        for number, layer in enumerate(layers):
            os.mkdir(folder := f"{scratch}/layers/{number}")
            draft = unpacking.Draft(folder, below)
            try:
                draft.add_tar(streams.Verified(io.BytesIO(layer), None))
            except limits.BadImage:
                return
            draft.finish()
            assert os.listdir(scratch) == ["layers"]
            assert len(os.listdir(f"{scratch}/layers")) == number + 1
            assert sorted(os.listdir(folder)) == ["bytes", "files", "tree"]
            compare(f"{folder}/files".encode(), written := unpacking.read_tree(folder))
            tree.merge(below, written)
    finally:
        folders.remove_tree(scratch)


def compare(path: bytes, node: tree.Node) -> None:
    status = os.lstat(path)
    assert (status.st_uid, status.st_rdev) == (os.getuid(), 0)
    assert stat.S_ISDIR(status.st_mode) == (node.kind is tree.Kind.FOLDER)
    if node.kind is not tree.Kind.FOLDER:
        assert not status.st_mode & (stat.S_ISUID | stat.S_ISGID)
    elif os.access(path, os.R_OK | os.X_OK):
        assert set(os.listdir(path)) == set(tree.children(node))
        for name, child in tree.children(node).items():
            compare(path + b"/" + name, child)


if __name__ == "__main__":
    fuzz(check)
