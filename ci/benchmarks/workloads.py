"""Ordinary work: each prepares a workspace, and gives the command to run there."""

import base64
import hashlib
import io
import json
import random
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

from benchmarks.harness import Attempt

_TEST = """\
import pytest

@pytest.mark.parametrize("number", range(20))
def test_sum(number):
    assert sum(range(number * 1000)) >= 0

def test_file(tmp_path):
    (tmp_path / "file").write_text("text")
"""

# A private folder would make find fail, even for root, who has no capabilities in a sandbox.
FIND = ["find", "/usr", "-type", "d", "!", "-perm", "-o=rx", "-prune", "-o", "-print"]


def reset(workspace: Path) -> None:
    """Remove what a workload has unpacked, installed or checked out."""
    for name in ("tree", "node_modules"):
        shutil.rmtree(workspace / name, ignore_errors=True)


def afresh(workspace: Path, attempt: Attempt) -> Attempt:
    """Return the attempt, with what the last one unpacked removed first."""

    async def reset_and_attempt() -> float:
        reset(workspace)
        return await attempt()

    return reset_and_attempt


def tests(workspace: Path) -> list[str]:
    """A pytest run of 420 tests, with the pytest on PATH."""
    for number in range(20):
        (workspace / f"test_{number}.py").write_text(_TEST)
    return ["pytest", "-q"]


def cc(workspace: Path) -> list[str]:
    """Compiling and linking ten C files."""
    sources = [f"part{number}.c" for number in range(10)]
    for number, name in enumerate(sources):
        functions = (
            f'int f{number}_{n}(int x) {{ return printf("%d", x * {n}); }}' for n in range(40)
        )
        (workspace / name).write_text("\n".join(["#include <stdio.h>", *functions]))
    return ["cc", "-O2", "-fPIC", "-shared", *sources]


def tar(workspace: Path) -> list[str]:
    """Unpacking a compressed archive of 3,000 files into the new top-level folder `tree`."""
    files = {}
    for number in range(3000):
        content = b"".join(b"value = %d\n" % (number * line) for line in range(300))
        files[f"tree/folder{number // 20}/file{number}.py"] = content
    _pack(workspace / "tree.tar.gz", files)
    return ["tar", "-xzf", "tree.tar.gz"]


def npm(workspace: Path) -> list[str]:
    """`npm ci` of 200 packages with 4,000 files, from a cache in the workspace."""
    locked, archives = {}, []
    for number in range(200):
        name = f"package{number}"
        files = _sources(name, 19, ".js", "function f{0}(x) {{ return x * {1} + {0}; }}\n")
        files["package.json"] = json.dumps({"name": name, "version": "1.0.0"}).encode()
        archives.append(archive := workspace / f"{name}.tgz")
        _pack(archive, {f"package/{path}": content for path, content in files.items()})
        digest = base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode()
        locked[f"node_modules/{name}"] = {
            "version": "1.0.0",
            "resolved": f"https://packages.example.test/{name}/-/{name}-1.0.0.tgz",
            "integrity": f"sha512-{digest}",
        }
    project = {"name": "app", "dependencies": {archive.stem: "1.0.0" for archive in archives}}
    lock = {"name": "app", "lockfileVersion": 3, "packages": {"": project, **locked}}
    (workspace / "package.json").write_text(json.dumps(project))
    (workspace / "package-lock.json").write_text(json.dumps(lock))
    options = ["--cache=.cache", "--offline", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "cache", "add", *options, *archives], cwd=workspace, check=True)
    return ["npm", "ci", *options]


def pip(workspace: Path) -> list[str]:
    """`pip install` of 20 wheels with 1,000 modules, which it also compiles, into `tree`."""
    (workspace / "wheels").mkdir()
    names = [f"package{number}" for number in range(20)]
    for name in names:
        modules = _sources(name, 50, ".py", "def f{0}(x):\n    return x * {1} + {0}\n\n")
        about = f"{name}-1.0.dist-info"
        files = {f"{name}/{path}": content for path, content in modules.items()} | {
            f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n".encode(),
            f"{about}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        record = "".join(f"{path},,\n" for path in (*files, f"{about}/RECORD"))
        wheel = workspace / f"wheels/{name}-1.0-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in (*files.items(), (f"{about}/RECORD", record)):
                archive.writestr(path, content)
    options = ["--isolated", "--disable-pip-version-check", "--no-index", "--find-links=wheels"]
    return ["pip", "install", "-q", *options, "--prefix=tree", *names]


def git(workspace: Path) -> list[str]:
    """`git checkout` of 5,000 files into `tree`, from a packed repository."""
    files = _sources("git", 5000, ".c", "int f{0}(int x) {{ return x * {1} + {0}; }}\n")
    commit = b"commit refs/heads/main\ncommitter A <a@example.test> 0 +0000\ndata 0\n"
    commit += b"".join(
        b"M 644 inline tree/%s\ndata %d\n%s\n" % (path.encode(), len(content), content)
        for path, content in files.items()
    )
    subprocess.run(["git", "init", "-q", "-b", "main"], cwd=workspace, check=True)
    subprocess.run(["git", "fast-import", "--quiet"], input=commit, cwd=workspace, check=True)
    return ["git", "checkout", "-qf", "main"]


def _sources(seed: str, count: int, suffix: str, function: str) -> dict[str, bytes]:
    """Return files by their paths, ten to a folder. The median is 3 KB, and the mean about 6."""
    chance, files = random.Random(seed), {}
    for number in range(count):
        size = chance.lognormvariate(8, 1.2)
        lines = range(1 + int(size) // len(function))
        text = "".join(function.format(line, chance.getrandbits(16)) for line in lines)
        files[f"part{number // 100}/folder{number // 10}/file{number}{suffix}"] = text.encode()
    return files


def _pack(path: Path, files: dict[str, bytes]) -> None:
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
