"""Builds small images without a network: root folders, OCI layouts and `docker save` archives.

A layer is a list of entries, made by `file`, `folder`, `symlink`, `hard_link` and `whiteout`.
"""

import functools
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BUSYBOX = "/bin/busybox"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
MTIME = 1_600_000_000
_OCI = "application/vnd.oci.image"
_FOLDERS = dict.fromkeys(("bin", "dev", "etc", "proc", "root", "sys", "usr", "var"), 0o755)
_FOLDERS |= {"usr/bin": 0o755, "tmp": 0o1777, "var/tmp": 0o1777}
_FILES = {"etc/passwd": "root:x:0:0:root:/root:/bin/sh\n", "etc/group": "root:x:0:\n"}


@functools.cache
def _links():
    listed = subprocess.run([BUSYBOX, "--list"], capture_output=True, text=True, check=True)
    links = {f"bin/{name}": "busybox" for name in listed.stdout.split() if name != "busybox"}
    return links | {"usr/bin/env": "../../bin/busybox"}


def busybox_root(root):
    """Fill a folder with a system that has a shell and busybox's commands, and return its Path."""
    root = Path(root)
    for name, mode in ({".": 0o755} | _FOLDERS).items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name).chmod(mode)
    shutil.copy(BUSYBOX, root / "bin/busybox")
    for name, text in _FILES.items():
        (root / name).write_text(text)
    for name, target in _links().items():
        (root / name).symlink_to(target)
    return root


def busybox_layer():
    """Return the same system as a layer."""
    return [
        *(folder(name, mode) for name, mode in _FOLDERS.items()),
        file("bin/busybox", Path(BUSYBOX).read_bytes(), 0o755),
        *(file(name, text) for name, text in _FILES.items()),
        *(symlink(name, target) for name, target in _links().items()),
    ]


def entry(name, kind, content=b"", **fields):
    """Return a tar entry of any kind. The keywords are fields of TarInfo."""
    header = tarfile.TarInfo(name)
    header.type, header.size, header.mtime = kind, len(content), MTIME
    for field, value in fields.items():
        setattr(header, field, value)
    return header, content


def file(name, content=b"", mode=0o644, **fields):
    content = content.encode() if isinstance(content, str) else content
    return entry(name, tarfile.REGTYPE, content, mode=mode, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def whiteout(name):
    above, last = os.path.split(name)
    return file(os.path.join(above, f".wh.{last}"))


def opaque(name):
    return file(os.path.join(name, ".wh..wh..opq"))


def tar(entries):
    """Return the bytes of a tar archive. Bytes are passed through, for a damaged one."""
    if isinstance(entries, bytes):
        return entries
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for header, content in entries:
            archive.addfile(header, io.BytesIO(content))
    return data.getvalue()


def compress(data, compression):
    if compression == "gzip":
        return gzip.compress(data, 1, mtime=0)
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.compress(data)
    return data


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def add_blob(layout, data, kind):
    """Store bytes or a JSON value in a layout, and return the descriptor."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    path = Path(layout, "blobs", *digest(data).split(":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest(data), "size": len(data)}


def _config(tars, env, **more):
    rootfs = {"type": "layers", "diff_ids": [digest(data) for data in tars]}
    platform = {"os": "linux", "architecture": ARCHITECTURE}
    return platform | {"config": {"Env": list(env)}, "rootfs": rootfs} | more


def add_image(layout, layers, env=(), compression="gzip", **config):
    """Store an image's blobs in a layout, and return its manifest's descriptor."""
    tars, kind = [tar(layer) for layer in layers], "layer.v1.tar"
    kind += f"+{compression}" if compression else ""
    manifest = {
        "schemaVersion": 2,
        "config": add_blob(layout, _config(tars, env, **config), "config.v1+json"),
        "layers": [add_blob(layout, compress(data, compression), kind) for data in tars],
    }
    return add_blob(layout, manifest, "manifest.v1+json")


def write_index(layout, manifests):
    Path(layout, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    Path(layout, "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    return Path(layout)


def oci_layout(layout, layers, env=(), compression="gzip", **config):
    """Write an OCI layout of these layers, bottom first, and return its Path."""
    return write_index(layout, [add_image(layout, layers, env, compression, **config)])


def docker_archive(path, layers, env=(), compression=None, name="stockade.test/image:1"):
    """Write an archive as `docker save` did before Docker 25, and return its Path."""
    tars = [tar(layer) for layer in layers]
    config = json.dumps(_config(tars, env)).encode()
    names = [f"{number:064x}/layer.tar" for number in range(len(tars))]
    manifest = {"Config": f"{digest(config)[7:]}.json", "RepoTags": [name], "Layers": names}
    entries = [
        *map(file, names, tars),
        file(manifest["Config"], config),
        file("manifest.json", json.dumps([manifest])),
    ]
    Path(path).write_bytes(compress(tar(entries), compression))
    return Path(path)


def listing(data):
    """Return each path in a tar archive, with a file's text, a link's target or a folder's mode."""

    def describe(found):
        if found.issym():
            return f"-> {found.linkname}"
        if found.isdir():
            return f"{found.mode & 0o7777:o}/"
        return archive.extractfile(found).read().decode()

    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {os.path.normpath(found.name): describe(found) for found in archive}


def overlay_of(layers):
    """Return the listing of what the kernel shows for two or more layers, bottom first."""
    script = 'mount -t overlay -o "userxattr,lowerdir=$1" none "$2" && tar -C "$2" -c .'
    with tempfile.TemporaryDirectory() as view:
        command = ["unshare", "-Urm", "sh", "-c", script, "-", ":".join(layers[::-1]), view]
        done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return {path: what for path, what in listing(done.stdout).items() if path != "."}
