"""The store's folders, and how a layer enters and leaves them without anybody waiting.

    layers/NAME/     a layer or a draft, under a random name
    chains/ID        a link to the NAME of the finished layer with this OCI chain id
    records/KEY      what one archive, layout, root folder or engine's image resolved to
    turns/KEY        a lock file, while somebody unpacks that

- A draft is held before it is made. Making its link publishes it, in one step and only once.
- A user reads the link, takes a hold, and reads the link again.
- A remover deletes the link, and then deletes the folder only if nobody holds it.

So either the user sees that the link has gone, or the remover sees the hold.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from stockade.broker.environments.images import holds
from stockade.broker.storage import folders

VERSION = 1
FILES = "files"  # in a layer's folder, what overlayfs is given


class Record(Struct, frozen=True):
    version: int
    reference: bytes
    chains: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    notices: tuple[str, ...]


class Store:
    """One version's store. Other releases keep theirs beside it."""

    def __init__(self, cache: str) -> None:
        self.folder = f"{cache}/images/v{VERSION}"
        self.layers, self.chains = f"{self.folder}/layers", f"{self.folder}/chains"
        self.records, self.turns = f"{self.folder}/records", f"{self.folder}/turns"

    def make(self) -> None:
        """Make the folders, such that nothing in them inherits a group or an ACL."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        os.chmod(self.folder, 0o700)
        with contextlib.suppress(OSError):
            os.removexattr(self.folder, "system.posix_acl_default")
        for folder in (self.layers, self.chains, self.records, self.turns):
            os.makedirs(folder, 0o700, exist_ok=True)

    def read(self, key: str) -> Record | None:
        """Return a record, or None if it is missing or damaged."""
        try:
            with open(f"{self.records}/{key}", "rb") as file:
                record = msgspec.json.decode(file.read(), type=Record)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None
        return record if record.version == VERSION else None

    def write(self, key: str, record: Record) -> None:
        folders.put(f"{self.records}/{key}", msgspec.json.encode(record))

    def name_of(self, chain: str) -> str | None:
        try:
            return os.readlink(f"{self.chains}/{chain}")
        except FileNotFoundError:
            return None

    def chain_of(self, name: str) -> str | None:
        """Return the chain id under which a folder is published, if it is."""
        with contextlib.suppress(FileNotFoundError):
            if self.name_of(chain := os.readlink(f"{self.layers}/{name}/chain")) == name:
                return chain
        return None

    def hold(self, chain: str, held: holds.Holds) -> str | None:
        """Hold a finished layer and return its folder, or return None if there is none."""
        if (name := self.name_of(chain)) is None:
            return None
        if not os.path.exists(f"{self.layers}/{name}/tree"):  # somebody deleted it by hand
            self.withdraw(chain)
            return None
        held.take(name)
        return f"{self.layers}/{name}" if self.name_of(chain) == name else None

    @contextlib.contextmanager
    def draft(self) -> Iterator[str]:
        """Yield an empty folder. It is removed afterwards, unless it has been published."""
        held, name = holds.Holds(self.layers), holds.new_name()
        held.take(name)
        try:
            os.mkdir(f"{self.layers}/{name}", 0o700)
            yield f"{self.layers}/{name}"
        finally:
            held.release()
            self.remove_if_unused(name)

    def publish(self, chain: str, draft: str) -> None:
        """Make a draft the layer for `chain`, unless another has become that meanwhile."""
        # The files must reach the disk before the link, or a power cut would leave them empty.
        with folders.closing(os.open(draft, os.O_DIRECTORY)) as folder:
            if ctypes.CDLL(None, use_errno=True).syncfs(folder):
                raise OSError(number := ctypes.get_errno(), os.strerror(number), draft)
        os.symlink(chain, f"{draft}/chain")
        with contextlib.suppress(FileExistsError):
            os.symlink(os.path.basename(draft), f"{self.chains}/{chain}")

    def withdraw(self, chain: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.chains}/{chain}")

    def names(self) -> list[str]:
        return [name for name in os.listdir(self.layers) if re.fullmatch(holds.NAME, name)]

    def is_unused(self, name: str) -> bool:
        """Return whether a folder is neither published nor held, which it then never is again."""
        if holds.is_held(self.layers, name):  # it may be a draft that is about to be published
            return False
        return self.chain_of(name) is None and not holds.is_held(self.layers, name)

    def remove_if_unused(self, name: str) -> None:
        if self.is_unused(name):
            folders.remove_tree(f"{self.layers}/{name}")
