"""Lists the images in the store, and removes those that are no longer wanted."""

import contextlib
import os
import sys
import time

from msgspec import Struct

from stockade.broker.environments.images import holds, turns
from stockade.broker.environments.images.layout import Store


class Kept(Struct, frozen=True):
    """One image in the store."""

    key: str
    reference: str
    last_used: float
    is_in_use: bool
    is_replaced: bool
    """Whether its path or name has led to another image since."""
    layers: frozenset[str]
    """The folders of its layers, which other images may share."""


def listing(cache: str) -> list[Kept]:
    """Return the images, from the one that was used last."""
    store, found = Store(cache), []
    for key in _entries(store.records):
        with contextlib.suppress(FileNotFoundError):
            if record := store.read(key):
                found.append((os.stat(f"{store.records}/{key}").st_mtime, key, record))
    images, seen = [], set()
    for used, key, record in sorted(found, reverse=True):
        names = [store.name_of(chain) for chain in record.chains]
        is_in_use = all(name and holds.is_held(store.layers, name) for name in names)
        layers = frozenset(f"{store.layers}/{name}" for name in names if name)
        reference = os.fsdecode(record.reference)
        images.append(Kept(key, reference, used, is_in_use, reference in seen, layers))
        seen.add(reference)
    return images


def leftovers(cache: str, images: list[Kept]) -> list[str]:
    """Return the folders that none of `images` has and nobody holds, as a failed import leaves."""
    store, wanted = Store(cache), {layer for image in images for layer in image.layers}
    return [
        folder
        for name in (store.names() if _entries(store.layers) else ())
        if (folder := f"{store.layers}/{name}") not in wanted
        and not holds.is_held(store.layers, name)
    ]


def remove(cache: str, keys: list[str], layers: list[str]) -> bool:
    """Forget these images, and remove these layers unless they have come into use.

    Return whether nothing is left that should have gone.
    """
    store, is_complete = Store(cache), True
    for key in keys:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{store.records}/{key}")
    for folder in layers:
        if not holds.is_held(store.layers, name := os.path.basename(folder)):
            if chain := store.chain_of(name):
                store.withdraw(chain)
            store.remove_if_unused(name)
            is_complete &= not (os.path.lexists(folder) and store.is_unused(name))
    for name in _entries(store.turns):  # of processes that were killed
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path := f"{store.turns}/{name}").st_mtime < time.time() - turns.PATIENCE:
                os.unlink(path)
    return is_complete


def _entries(folder: str) -> list[str]:
    return os.listdir(folder) if sys.platform == "linux" and os.path.isdir(folder) else []
