"""Brings an image that the store lacks into it."""

import hashlib
import os
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO

from stockade.broker.environments.images import manifests, root_folder, streams, tree, turns
from stockade.broker.environments.images.holds import Holds
from stockade.broker.environments.images.layout import VERSION, Record, Store
from stockade.broker.environments.images.limits import BadImage
from stockade.broker.environments.images.unpacking import Draft, read_tree


class Importer:
    """Unpacks one image. Each layer is added to `held`, so that none is removed meanwhile."""

    def __init__(self, store: Store, held: Holds, reference: str) -> None:
        self._store, self._held, self._reference = store, held, reference

    def from_layout(self) -> Record:
        return self._from_files(manifests.Folder(self._reference))

    def from_archive(self) -> Record:
        with manifests.open_regular(self._reference) as file:
            if (compression := streams.compression_of(file)) is None:
                return self._from_files(manifests.Archive(file))
            with tempfile.TemporaryFile(dir=self._store.folder) as copy:
                with streams.decompressed(file, compression) as plain:
                    bounded = streams.Verified(plain, None)
                    while data := bounded.read(streams.CHUNK):
                        copy.write(data)
                copy.seek(0)
                return self._from_files(manifests.Archive(copy))

    def from_export(self, export: Callable[[IO[bytes]], None]) -> Record:
        """Import the archive that `export` writes."""
        with tempfile.TemporaryFile(dir=self._store.folder) as file:
            export(file)
            file.seek(0)
            return self._from_files(manifests.Archive(file))

    def from_root_folder(self, fingerprint: str) -> Record:
        notices: list[str] = []

        def fill(draft: Draft) -> None:
            notices[:] = root_folder.copy(self._reference, draft)
            if root_folder.fingerprint(self._reference)[0] != fingerprint:
                raise BadImage("it changed while it was copied", "try again once it is complete")

        # The layer gets a new id, since only copying it gives the notices for the record.
        chains = self._stack([(os.urandom(16).hex(), fill)])
        return Record(VERSION, os.fsencode(self._reference), chains, (), tuple(notices))

    def _from_files(self, files: manifests.Files) -> Record:
        try:
            blobs, variables = manifests.read(files)
            chains = self._stack([(blob.diff_id, partial(_unpack, files, blob)) for blob in blobs])
        except tarfile.TarError:
            raise BadImage("it is cut short") from None
        return Record(VERSION, os.fsencode(self._reference), chains, variables, ())

    def _stack(self, layers: Sequence[tuple[str, Callable[[Draft], None]]]) -> tuple[str, ...]:
        """Unpack each layer that is missing, given its diff id, and return the chain ids.

        A layer goes by its chain id, since its hard links and whiteouts depend on those below.
        """
        store, below = self._store, tree.Node(tree.Kind.FOLDER)
        chains: list[str] = []
        unmerged: list[str] = []
        for diff_id, fill in layers:
            chain = hashlib.sha256(" ".join([*chains[-1:], diff_id]).encode()).hexdigest()
            with turns.turn(f"{store.turns}/{chain}"):
                while (folder := store.hold(chain, self._held)) is None:
                    while unmerged:
                        tree.merge(below, read_tree(unmerged.pop(0)))
                    with store.draft() as place:
                        fill(draft := Draft(place, below))
                        draft.finish()
                        store.publish(chain, place)
                        store.hold(chain, self._held)  # before the draft's own hold ends
            chains.append(chain)
            unmerged.append(folder)
        return tuple(chains)


def _unpack(files: manifests.Files, blob: manifests.Blob, draft: Draft) -> None:
    with manifests.require(files, blob.path) as file:
        compression = streams.compression_of(file)
        is_checked_below = compression is None and blob.digest == blob.diff_id
        stored = streams.Verified(file, None if is_checked_below else blob.digest)
        with streams.decompressed(stored, compression) as plain:
            draft.add_tar(archive := streams.Verified(plain, blob.diff_id))
            archive.finish()
        stored.finish()
