"""Defines the folder that Stockade keeps for a workspace, and its record.

    record.json     whose folder it is, and what Stockade has put in it. Its time is the last use.
    home/ cache/    what commands write
    stores/NAME/    what they write in place of a store on the host
    aside/          what they had written at a place where a granted path now appears
    folders         the listings of a large workspace's folders, which the guard keeps
    claims/ID       one for each session that is using the folder, locked while that lasts
    overlays/ID/    the home and cache of a session whose plan conflicts with another's

The folder itself is locked while any of this changes. Commands can write only inside `home`,
`cache`, `aside`, a store, and an overlay's own two folders.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from stockade.broker.storage import folders
from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem

VERSION = 1
WORKSPACES = "workspaces"
"""The folder in Stockade's cache folder that holds one for each workspace."""
RECORD = "record.json"
_MAX_BYTES = 1 << 24
_LOCK_TRIES, _LOCK_PAUSE = 400, 0.005  # another broker holds it for a millisecond or two

Entries = dict[str, str]
"""For places relative to the folder, a link's absolute target or the digest of a file's content."""


class Record(Struct):
    """What `record.json` holds, and what a claim's file holds too."""

    version: int
    workspace: str
    entries: Entries = {}
    is_read_only: bool = False
    """Whether it serves sessions that cannot write the workspace."""
    notes: dict[str, list[str]] = {}
    """What sessions have learnt for later ones, by topic."""


def name_for(policy: Policy) -> str:
    """Return the name of the folder that a policy's sessions use.

    Sessions that may write a workspace can already influence each other through it. One that may
    not shares a folder only with those of an equal policy, so that it cannot plant code for a
    session that may do more. An agent has one of its own, since its home leads to its login.
    """
    scope = policy.version if is_read_only(policy) else ""
    scope += f"\0{policy.agent.name}" if policy.agent else ""
    return hashlib.sha256(os.fsencode(f"{policy.workspace}\0{scope}")).hexdigest()[:16]


def folder_for(cache: str, policy: Policy) -> str:
    """Return the path of that folder, given Stockade's cache folder."""
    return f"{cache}/{WORKSPACES}/{name_for(policy)}"


def is_read_only(policy: Policy) -> bool:
    """Return whether the policy's commands cannot add a file to the top of the workspace."""
    new_file = os.path.join(policy.workspace, "any new file")
    is_protected = any(pattern.covers(new_file) for pattern in (*policy.read_only, *policy.deny))
    return is_protected or not paths.nearest(policy.workspace, policy.write)


def read(path: str) -> Record | None:
    """Return the record in a file, or None if it is missing or damaged.

    Raises OSError if a newer release wrote it.
    """
    import json  # msgspec's own JSON cannot hold a name that is not UTF-8

    try:
        values = json.loads(filesystem.read_regular(path, _MAX_BYTES) or b"")
        if values["version"] > VERSION:
            raise OSError(errno.ENOTSUP, "A newer release of Stockade wrote it", path)
        return msgspec.convert(values, Record)
    except (ValueError, TypeError, KeyError):
        return None


def encode(record: Record) -> bytes:
    import json

    return json.dumps(msgspec.structs.asdict(record)).encode()


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock a workspace's folder. Raises OSError if another process keeps it, or has removed it."""
    with folders.closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as handle:
        for _ in range(_LOCK_TRIES):
            if _try_lock(handle):
                break
            time.sleep(_LOCK_PAUSE)
        else:
            raise OSError(errno.EBUSY, "Another Stockade keeps it locked", folder)
        try:
            if not os.path.samestat(os.fstat(handle), os.stat(folder)):
                raise FileNotFoundError(errno.ENOENT, "It has just been removed", folder)
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # a fork of this process may have the handle too


def is_held(claim: str) -> bool:
    """Return whether the session that made a claim's file is still alive."""
    with contextlib.suppress(FileNotFoundError), open(claim, "rb") as file:
        return not _try_lock(file.fileno())
    return False


def _try_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
