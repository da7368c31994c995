"""Finds this machine's image in an OCI layout or a `docker save` archive."""

import io
import os
import posixpath
import re
import stat
import tarfile
from typing import IO, Protocol, TypeVar

import msgspec
from msgspec import Struct, field

from stockade.broker.environments.images import limits, streams
from stockade.broker.environments.images.limits import BadImage, quoted
from stockade.policy import paths
from stockade.policy.scan import filesystem

INDEX, DOCKER_MANIFEST = "index.json", "manifest.json"
# For each name that `uname` gives: the architecture, and the variants that run there, best first.
_PLATFORMS = {
    "x86_64": ("amd64", ("", "v1", "v2", "v3")),
    "aarch64": ("arm64", ("", "v8")),
    "armv7l": ("arm", ("v7", "", "v6", "v5")),
    "i686": ("386", ("",)),
}
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_NOT_A_ROOT = "use `docker save`, not `docker export`, or unpack it and name the folder"
_T = TypeVar("_T")


class Blob(Struct, frozen=True):
    """One layer as the image stores it."""

    path: str
    digest: str | None
    """That of the stored bytes. The old form of `docker save` gives none."""
    diff_id: str
    """The digest of the tar stream, once it is decompressed."""


class Files(Protocol):
    def open(self, path: str) -> IO[bytes] | None:
        """Return the regular file at a normal, relative path, if there is one."""


class Folder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def open(self, path: str) -> IO[bytes] | None:
        if not paths.within(real := filesystem.canonical(f"{self._folder}/{path}"), self._folder):
            raise BadImage(f"{quoted(path)} in it is a link that leads out of it")
        try:
            return open_regular(real)
        except FileNotFoundError:
            return None


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self._tar = streams.Tar(file)
        self._entries: dict[str, tarfile.TarInfo] = {}
        for entry in self._tar:
            if len(self._entries) >= limits.ARCHIVE_FILES:
                raise BadImage(f"it has more than {limits.ARCHIVE_FILES:,} files", _NOT_A_ROOT)
            if entry.issparse() or len(entry.name + entry.linkname) > 4096:
                raise BadImage(f"{quoted(entry.name)} in it is sparse or has too long a name")
            entry.pax_headers, entry.uname, entry.gname = {}, "", ""
            self._entries[_normal(entry.name)] = entry

    def open(self, path: str) -> IO[bytes] | None:
        entry = self._entries.get(path)
        if entry and (entry.issym() or entry.islnk()):  # as `docker save` stores a repeated layer
            start = posixpath.dirname(path) if entry.issym() else ""
            entry = self._entries.get(_normal(posixpath.join(start, entry.linkname)))
        return self._tar.open(entry) if entry and entry.isreg() else None


class _Platform(Struct):
    os: str = ""
    architecture: str = ""
    variant: str = ""


class _Descriptor(Struct):
    digest: str
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None


class _Manifest(Struct):
    """An image's manifest, or an index of manifests."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Saved(Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class _RootFs(Struct):
    diff_ids: list[str] | None = None


class _Settings(Struct):
    env: list[str] | None = field(default=None, name="Env")


class _Config(_Platform):
    rootfs: _RootFs | None = None
    config: _Settings | None = None


class _Candidate(Struct):
    name: str
    config: _Config
    layers: list[tuple[str, str | None]]


def open_regular(path: str) -> IO[bytes]:
    """Open a file for reading. Anything else, such as a FIFO, raises BadImage and never blocks."""
    file = open(path, "rb", opener=lambda *_: os.open(path, os.O_NONBLOCK | os.O_NOCTTY))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise BadImage(f"{quoted(path)} is not a regular file", "save the image to a file first")
    return file


def require(files: Files, path: str) -> IO[bytes]:
    """Open a file that the image names."""
    if (file := files.open(path)) is None:
        raise BadImage(f"{quoted(path)} is missing from it")
    return file


def read(files: Files) -> tuple[list[Blob], tuple[tuple[str, str], ...]]:
    """Return the layers of the one image for this machine, bottom first, and its variables."""
    others: set[str] = set()
    found = _from_index(files, others) if _has(files, INDEX) else {}
    if not found and not others:  # the old form, or the new one of an image that has no name
        if not _has(files, DOCKER_MANIFEST):
            raise BadImage(f"it lists no image in {INDEX} or {DOCKER_MANIFEST}", _NOT_A_ROOT)
        found = _from_docker_manifest(files)
    image = _choose(list(found.values()), others)
    diff_ids = (image.config.rootfs and image.config.rootfs.diff_ids) or []
    limits.check(len(image.layers), limits.LAYERS, "layers")
    if len(diff_ids) != len(image.layers):
        raise BadImage(f"it has {len(image.layers)} layers, but digests for {len(diff_ids)}")
    if not diff_ids:
        raise BadImage("it has no layers", "use an image that holds a system")
    variables = {}
    for entry in (image.config.config and image.config.config.env) or ():
        name, has_value, value = entry.partition("=")
        if not name or "\0" in entry:
            raise BadImage(f"{quoted(entry)} cannot be an environment variable")
        if has_value:
            variables[name] = value
    pairs = zip(image.layers, map(streams.checked_digest, diff_ids), strict=True)
    return [Blob(*layer, diff_id) for layer, diff_id in pairs], tuple(variables.items())


def _from_index(files: Files, others: set[str]) -> dict[str, _Candidate]:
    """Return the images by their config's digest. Add the platforms passed over to `others`."""
    found, count = {}, 0
    pending = [("", _load(files, INDEX, None, _Manifest))]
    while pending:
        name, manifest = pending.pop()
        if manifest.config:
            config = _load(files, *_blob(manifest.config), _Config)
            layers = [_blob(layer) for layer in manifest.layers or ()]
            if config.rootfs:  # signatures and other artifacts have none
                found[manifest.config.digest] = _Candidate(name, config, layers)
        listed = manifest.manifests or []
        ranks = [_rank(entry.platform) if entry.platform else None for entry in listed]
        best = min((rank for rank in ranks if rank is not None), default=None)
        for entry, rank in zip(listed, ranks, strict=True):
            if entry.platform and (rank is None or rank != best):
                others.add(_spelled(entry.platform))
                continue
            limits.check(count := count + 1, limits.MANIFESTS, "manifests")
            labels = (entry.annotations or {}).get
            label = next(filter(None, map(labels, _NAME_ANNOTATIONS)), name or entry.digest)
            pending.append((label, _load(files, *_blob(entry), _Manifest)))
    return found


def _from_docker_manifest(files: Files) -> dict[str, _Candidate]:
    listed = _load(files, DOCKER_MANIFEST, None, list[_Saved])
    limits.check(len(listed), limits.MANIFESTS, "manifests")
    return {
        saved.config: _Candidate(
            (saved.repo_tags or [saved.config])[0],
            _load(files, _normal(saved.config), _digest_in(saved.config), _Config),
            [
                (_normal(path), _digest_in(path) if path.startswith("blobs/") else None)
                for path in saved.layers or ()
            ],
        )
        for saved in listed
    }


def _choose(found: list[_Candidate], others: set[str]) -> _Candidate:
    fitting = [image for image in found if _rank(image.config) is not None]
    if len(fitting) > 1:
        names = ", ".join(sorted(quoted(image.name) for image in fitting)[:5])
        raise BadImage(f"it holds {len(fitting)} images ({names})", "save one of them by itself")
    if not fitting:
        others = (others | {_spelled(image.config) for image in found}) - {"unknown/unknown"}
        raise BadImage(
            f"it is for {', '.join(map(quoted, sorted(others)[:10])) or 'no platform'}",
            f"fetch it for linux/{_this_machine()[0]}",
        )
    return fitting[0]


def _this_machine() -> tuple[str, tuple[str, ...]]:
    machine = os.uname().machine
    return _PLATFORMS.get(machine, (machine, ("",)))


def _rank(platform: _Platform) -> int | None:
    """Return how well a platform suits this machine, where 0 is best, or None if it does not."""
    architecture, variants = _this_machine()
    if platform.os not in ("linux", "") or platform.architecture not in (architecture, ""):
        return None
    return variants.index(platform.variant) if platform.variant in variants else len(variants)


def _spelled(platform: _Platform) -> str:
    return "/".join(filter(None, (platform.os, platform.architecture, platform.variant)))


def _blob(descriptor: _Descriptor) -> tuple[str, str | None]:
    digest = streams.checked_digest(descriptor.digest)
    return f"blobs/{digest.replace(':', '/')}", digest


def _digest_in(path: str) -> str | None:
    """Return the digest after which `docker save` has named a file."""
    match = re.search(r"(?:^|[/:])([0-9a-f]{64})(\.json)?$", path)
    return f"sha256:{match[1]}" if match else None


def _normal(path: str) -> str:
    if "\0" in path:
        raise BadImage(f"Linux allows no such path as {quoted(path)}")
    return posixpath.normpath("/" + path).lstrip("/")


def _has(files: Files, path: str) -> bool:
    if file := files.open(path):
        file.close()
    return file is not None


def _load(files: Files, path: str, digest: str | None, shape: type[_T]) -> _T:
    with require(files, path) as file:
        data = file.read(limits.JSON_BYTES + 1)
    limits.check(len(data), limits.JSON_BYTES, f"bytes in {quoted(path)}")
    streams.Verified(io.BytesIO(data), digest).finish()
    try:
        return msgspec.json.decode(data, type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadImage(f"{quoted(path)} is not valid ({error})") from None
