"""Any index is read without an error, and gives names in proportion to its size."""

import atexit
import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path

from harness import fuzz

from stockade.policy.scan.git import index

ONE_IN = 32  # a process is slow, so git sees only some of the inputs
FOLDER = tempfile.mkdtemp()
atexit.register(shutil.rmtree, FOLDER)
ENVIRONMENT = {"PATH": os.defpath, "GIT_DIR": FOLDER}
subprocess.run(["git", "init", "-q", "--bare"], env=ENVIRONMENT, check=True)


def check(data: bytes) -> None:
    Path(FOLDER, "index").write_bytes(content := data + hashlib.sha1(data).digest())
    read = index.Index(FOLDER)
    links = read.gitlinks()
    read.tracks(".env", b""), read.tracks_beneath("a"), read.holds(b"")
    assert sum(map(len, links)) <= 100 * len(content)
    assert not index.has_same_entries(content, b"")
    if zlib.crc32(data) % ONE_IN or not data.startswith(b"DIRC\0\0\0") or any(data[8:11]):
        return
    git = subprocess.run(
        ["git", "ls-files", "--stage", "-z"], env=ENVIRONMENT, cwd=FOLDER, capture_output=True
    )
    for line in git.stdout.split(b"\0") if git.returncode == 0 else ():
        if line.startswith(b"160000 ") and (name := line.partition(b"\t")[2]):
            assert os.fsdecode(name) in links or name not in data, data


def entry(mode: int, name: bytes, length: int) -> bytes:
    return struct.pack(">24xI12x20sH", mode, b"x" * 20, length) + name + b"\0"


if __name__ == "__main__":
    fuzz(
        check,
        *(b"DIRC" + struct.pack(">II", v, count) for v in (2, 3, 4) for count in (1, 2, 2**31)),
        *(entry(mode, b"a", 1) for mode in (0o100644, 0o160000)),
        *(entry(0o160000, b"\0b", length) for length in (1, 2, 0xFFF)),
        entry(0o160000, b"", 1)[:-2],
        b"link\0\0\0\x14",
    )
