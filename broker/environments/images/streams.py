"""Reads compressed streams and tar archives within the limits, and checks their digests."""

import contextlib
import gzip
import hashlib
import io
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Protocol, cast

from stockade.broker.environments.images import limits
from stockade.broker.environments.images.limits import BadImage, quoted

CHUNK = 2**18
# Each format's first bytes. Media types are not consulted, since `docker save` gives none.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or a skippable one
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9]1AY&SY",
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def checked_digest(digest: str) -> str:
    """Return a digest if it is well formed, which also makes it safe as part of a path."""
    if not re.fullmatch("sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}", digest):
        raise BadImage(f"{quoted(digest)} is no SHA-256 or SHA-512 digest")
    return digest


class Verified:
    """Hashes a stream as it is read, and bounds its length. It seeks only forwards."""

    def __init__(self, stream: Readable, digest: str | None) -> None:
        self._stream, self._digest, self._position = stream, digest, 0
        self._hash = hashlib.new(digest.partition(":")[0]) if digest else None

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        limits.check(self._position, limits.BYTES, "bytes in one layer or archive")
        if self._hash:
            self._hash.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise BadImage("the entries of a tar archive in it overlap")
        while position > self._position and self.read(min(position - self._position, CHUNK)):
            pass

    def finish(self) -> None:
        """Read the rest, and raise BadImage unless the whole has the digest."""
        while self.read(CHUNK):
            pass
        if self._hash and (found := f"{self._hash.name}:{self._hash.hexdigest()}") != self._digest:
            raise BadImage(f"what should have the digest {self._digest} has {found}")


def compression_of(file: IO[bytes]) -> str | None:
    """Return the name of the file's compression, if any, and rewind it."""
    start = file.read(10)
    file.seek(0)
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)


@contextlib.contextmanager
def decompressed(stream: Readable, compression: str | None) -> Iterator[Readable]:
    """Yield the plain bytes of a stream. Damage to it raises BadImage."""
    file = cast(IO[bytes], stream)
    damage: type[Exception] = zlib.error
    plain: Readable = stream
    if compression == "gzip":
        plain = gzip.GzipFile(fileobj=file, mode="rb")
    elif compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        plain, damage = zstd.ZstdFile(file), zstd.ZstdError
    elif compression == "xz":
        import lzma

        plain, damage = lzma.LZMAFile(file), lzma.LZMAError  # noqa: SIM115
    elif compression == "bzip2":
        import bz2

        plain = bz2.BZ2File(file)
    try:
        yield plain
    except (damage, EOFError, OSError) as error:
        if getattr(error, "errno", None):  # gzip and bzip2 report damage as OSError without one
            raise
        raise BadImage(f"its {compression} data is damaged or cut short ({error})") from None


class Tar:
    """Reads a tar archive's entries in order. Damage raises BadImage.

    By itself, `tarfile` takes a damaged header for the archive's end, reads extended headers of
    any size into memory, and remembers every entry. So it reads through this object.
    """

    def __init__(self, file: IO[bytes] | Verified) -> None:
        self._file, self._last = file, b""
        self._header_bytes: int | None = None
        self.tell, self.seek, self.seekable = file.tell, file.seek, file.seekable

    def read(self, size: int, /) -> bytes:
        if size < 0:
            raise BadImage("a tar header in it gives a negative size")
        if self._header_bytes is not None:
            self._header_bytes += size
            limits.check(self._header_bytes, limits.HEADER_BYTES, "bytes in one entry's headers")
        self._last = self._file.read(size)
        return self._last

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        with self._reading_headers():
            try:
                self._archive = tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8")
            except tarfile.ReadError:
                if self.tell() == 0:  # some builders write an empty layer as no bytes at all
                    return
                raise
        for count in range(1, limits.ENTRIES + 2):
            with self._reading_headers():
                entry = self._archive.next()
                if entry is None:
                    if self._last.strip(b"\0") and len(self._last) > 1:
                        raise tarfile.ReadError("invalid header")
                    return
                if entry.size < 0:
                    raise tarfile.ReadError("negative size")
            limits.check(count, limits.ENTRIES, "entries in one layer")
            vars(self._archive).update(members=[], pax_headers={})
            yield entry

    def open(self, entry: tarfile.TarInfo) -> io.BufferedReader:
        """Return the content of a regular file. If it is cut short, reading raises TarError."""
        return tarfile.ExFileObject(self._archive, entry)

    @contextlib.contextmanager
    def _reading_headers(self) -> Iterator[None]:
        self._header_bytes = 0
        try:
            yield
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
            cause = f"a tar archive is damaged, cut short or no tar at all ({quoted(str(error))})"
            raise BadImage(cause) from None
        finally:
            self._header_bytes = None
