"""Resolves an `image` to its layers in the store, and unpacks it first if need be."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from stockade.backends.interface import Unavailable
from stockade.broker.environments.images import turns
from stockade.broker.environments.images.holds import Holds
from stockade.broker.environments.images.layout import FILES, Record, Store
from stockade.broker.environments.images.limits import BadImage
from stockade.policy.escaping import printable
from stockade.policy.scan.environment import HostEnvironment

if TYPE_CHECKING:
    from stockade.broker.environments.images.importing import Importer

_CLOCK_TICK_NS = 20_000_000  # twice the longest step of the clock that dates files
_Source = tuple[object, Callable[["Importer"], Record]]  # what identifies it, and how to import it


class Image(Struct, frozen=True):
    """An unpacked image. `stockade clean` leaves its layers alone until it is released."""

    layers: tuple[str, ...]
    """Canonical folders, bottom first, for an overlay that is mounted with `userxattr`."""
    variables: tuple[tuple[str, str], ...]
    notices: tuple[str, ...] = ()
    """What the layers lack, such as the files of a root folder that this user cannot read."""
    holds: Holds | None = None

    def release(self) -> None:
        """Let the layers be removed. A second call does nothing."""
        if self.holds:
            self.holds.release()


def resolve(reference: str, host: HostEnvironment) -> Image:
    """Return the image at a canonical path, or the one that the Docker engine has by that name.

    This blocks, for as long as unpacking takes. Any failure raises Unavailable.
    """
    if sys.platform != "linux":
        raise Unavailable("images need Linux", "leave `image` out")
    failure = f"the image {printable(reference)} cannot be used"
    try:
        with _source(reference, host) as (identity, load):
            key = hashlib.sha256(ascii((reference, identity)).encode()).hexdigest()
            store = Store(host.cache)
            image = _open(store, key) or _import(store, key, reference, load)
    except BadImage as error:
        raise Unavailable(f"{failure}: {error}", error.remedy) from None
    except OSError as error:
        remedy = (
            f"check that it is readable, and that {printable(host.cache)} has room, on a file "
            "system with hard links and extended attributes, under Linux 5.11 or later"
        )
        raise Unavailable(f"{failure}: {printable(str(error))}", remedy) from None
    for notice in image.notices:
        _warn_once(notice)
    return image


def _open(store: Store, key: str) -> Image | None:
    """Return an image if its record and all of its layers are there."""
    if (record := store.read(key)) is None:
        return None
    with contextlib.ExitStack() as undo:
        undo.callback((held := Holds(store.layers)).release)
        layers = []
        for chain in record.chains:
            if (folder := store.hold(chain, held)) is None:
                return None
            layers.append(f"{folder}/{FILES}")
        with contextlib.suppress(FileNotFoundError):
            os.utime(f"{store.records}/{key}")
        undo.pop_all()
    return Image(tuple(layers), record.variables, record.notices, held)


def _import(store: Store, key: str, reference: str, load: Callable[["Importer"], Record]) -> Image:
    from stockade.broker.environments.images.importing import Importer

    store.make()
    held = Holds(store.layers)
    try:
        with turns.turn(f"{store.turns}/{key}"):
            for _ in range(3):  # `stockade clean` may have chosen a layer before it was held
                if image := _open(store, key):
                    return image
                for name in store.names():  # the drafts of processes that were killed
                    store.remove_if_unused(name)
                store.write(key, load(Importer(store, held, reference)))
    finally:
        held.release()
    raise BadImage("it is removed as fast as it is unpacked", "let `stockade clean` finish first")


@contextlib.contextmanager
def _source(reference: str, host: HostEnvironment) -> Iterator[_Source]:
    if os.path.isabs(reference):
        yield _path_source(reference, host)
        return
    from stockade.backends.docker.engine import Engine

    with contextlib.closing(Engine(os.urandom(8).hex())) as engine:
        image_id = engine.details_of(reference)["Id"]
        yield image_id, lambda to: to.from_export(functools.partial(engine.export, image_id))


def _path_source(path: str, host: HostEnvironment) -> _Source:
    if not os.path.lexists(path):
        raise BadImage("there is no such file or folder", "check `image` in the policy")
    if not stat.S_ISDIR(os.stat(path).st_mode):
        return _settled(lambda: _identity([path])), lambda to: to.from_archive()
    # All else in a layout is named by its digest, from these files on.
    indexes = [f"{path}/index.json", f"{path}/manifest.json"]
    is_system = any(os.path.lexists(f"{path}/{name}") for name in ("bin", "usr", "etc"))
    if (indexes := [*filter(os.path.exists, indexes)]) and not is_system:
        return _settled(lambda: _identity(indexes)), lambda to: to.from_layout()
    if not is_system:
        raise BadImage(
            "it has no index.json, as an OCI layout has, and no bin, usr or etc, as a root has",
            "check `image` in the policy",
        )
    if any(f"{own}/".startswith(path.rstrip("/") + "/") for own in host.own_folders):
        raise BadImage("it holds Stockade's own folders", "use a root folder that lies apart")
    from stockade.broker.environments.images import root_folder

    fingerprint = _settled(lambda: root_folder.fingerprint(path))
    return fingerprint, lambda to: to.from_root_folder(fingerprint)


def _identity(paths: list[str]) -> tuple[str, int]:
    found = [os.stat(path) for path in paths]
    facts = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]
    return ascii(facts), max(s.st_ctime_ns for s in found)


def _settled(identify: Callable[[], tuple[str, int]]) -> str:
    """Return an identity that any later write changes. One in the same clock tick might not."""
    identity, changed = identify()
    if 0 <= (age := time.time_ns() - changed) < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age) / 1e9)
    return identity


@functools.cache
def _warn_once(notice: str) -> None:
    logging.getLogger("stockade").warning("%s", notice)
