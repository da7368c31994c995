"""Works out what a Move, a Copy or a Delete needs, and carries it out.

These act on whole trees. So they need permission for both ends, and for every protected path
beneath them, or moving a folder would be a way round the protection of what is in it.
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator

import trio

from stockade.broker.files import atomic_write, handles
from stockade.broker.files.arrival import Arrival
from stockade.broker.files.atomic_write import Drafts
from stockade.broker.files.failure import Failure
from stockade.broker.files.view import Location, View
from stockade.broker.result import Result, Status
from stockade.broker.storage import folders
from stockade.broker.storage.folders import parent_of
from stockade.policy import paths
from stockade.policy.access import Widening
from stockade.policy.actions import Copy, Move
from stockade.policy.needs import Capability, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.survey import HIDING, Rule

Permit = Callable[[str, os.stat_result], bool]
"""Whether the entry at this relative path may go from the source to the destination."""


def _present_beneath(view: View, place: Location) -> Iterator[str]:
    """Yield the protected paths that exist beneath a place, or are reached through a link there."""
    survey = view.survey
    missing = set(survey.missing.values())
    for path, steps in () if place.is_private else survey.steps.items():
        if any(paths.within(step, place.judged) for step in steps) or (
            path not in missing and paths.within(path, place.judged)
        ):
            yield path


def to_remove(view: View, place: Location) -> list[Need]:
    """Return the needs for removing a place with everything in it."""
    beneath = (PathNeed(Capability.WRITE, path) for path in _present_beneath(view, place))
    return [*view.needs_to_remove(place), *beneath]


def to_delete(view: View, place: Location) -> list[Need]:
    """Return the needs for deleting a place. Git's patterns alone do not stop that."""
    needs, (above, name) = to_remove(view, place), os.path.split(place.real)
    if name == ".git" and len(needs) == 1 and place.real not in view.survey.protected:
        decision = view.snapshot.decide(needs[0])
        if decision.effect is not Effect.ALLOW and decision.rule == f"{Rule.GIT}: {place.real}":
            return [PathNeed(Capability.WRITE, above)]
    return needs


def to_read_all(view: View, place: Location) -> list[Need]:
    """Return the needs for reading a place with everything in it, hidden files included."""
    if place.is_private and paths.within(view.policy.anchor, place.real):
        return [PathNeed(Capability.READ, place.real)]  # which is denied, as Stockade's own
    hidden = (
        PathNeed(Capability.READ, path)
        for path in _present_beneath(view, place)
        if paths.within(path, place.judged) and view.survey.protected[path][0] in HIDING
    )
    return [*place.needs(Capability.READ), *hidden]


def has_contents(place: Location) -> bool:
    """Return whether the place is a folder with something in it. A link to one is not."""
    try:
        with os.scandir(place.real) as entries:
            return not os.path.islink(place.real) and next(entries, None) is not None
    except OSError:
        return False


def delete(path: str, *, with_contents: bool) -> Result:
    """Delete a canonical path. A folder must be empty, unless `with_contents` is true."""
    with parent_of(path) as (folder, name):
        if with_contents or not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            folders.remove_entry(folder, name)
        else:
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                raise Failure(
                    "not_empty", "is a folder that is not empty; set `recursive`"
                ) from None
    return Result(Status.OK, "done", "It was deleted.")


def transfer(arrival: Arrival, granted: Widening, drafts: Drafts, action: Move | Copy) -> Result:
    """Move or copy. The destination appears whole or not at all, unless it `is_guarded`.

    A move to another file system is a copy followed by a removal. So is one whose entries have to
    be checked, since a command could change them between a check and a rename.
    """
    source, destination = arrival.source.real, arrival.destination.real
    permit = functools.partial(arrival.permits, granted)
    if paths.within(destination, source):
        raise Failure("into_itself", "cannot go onto or into itself")
    move = isinstance(action, Move)
    into_folder = Failure("is_folder", "cannot take a folder's place; give its whole new path")

    def require_room() -> None:
        if present := handles.status_of(there, new_name):
            if stat.S_ISDIR(present.st_mode) and not (is_folder and action.overwrite):
                raise into_folder
            if not action.overwrite:
                raise Failure("exists", "would replace something that exists; set `overwrite`")

    def arrived(folder: int, name: str) -> bool:
        with atomic_write.turn_in(there):
            require_room()
            return _renamed(folder, name, there, new_name)

    with parent_of(source) as (here, name):
        is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=here).st_mode)  # before any parent is made
        if str(action.destination).endswith("/") and not is_folder:
            raise into_folder
        with parent_of(destination, create=True) as (there, new_name):
            require_room()
            is_renamed = move and arrival.may_be_renamed and arrived(here, name)
            if arrival.is_guarded:
                _require_all(arrival, permit)
                with atomic_write.turn_in(there):
                    require_room()
                    _copy_in_place(here, name, there, new_name, permit)
            elif not is_renamed:
                with drafts.name_beside(destination, there) as draft:
                    _copy(here, name, there, draft, "", permit)
                    if not arrived(there, draft):
                        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
            if move and not is_renamed:
                folders.remove_entry(here, name)
    return Result(Status.OK, "done", f"It was {'moved' if move else 'copied'}.")


def _renamed(here: int, name: str, there: int, new_name: str) -> bool:
    """Rename an entry. Return False if the two folders are on different file systems."""
    try:
        os.rename(name, new_name, src_dir_fd=here, dst_dir_fd=there)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise Failure("not_empty", "cannot replace a folder that is not empty") from None
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _require_all(arrival: Arrival, permit: Permit) -> None:
    """Fail before anything is done, if the source as it is now could not be copied whole."""
    for relative, status in arrival.entries():
        _require(permit, relative, status)
        if not (stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            handles.require_regular(status)


def _copy_in_place(here: int, name: str, there: int, new_name: str, permit: Permit) -> None:
    """Copy straight to the final name, since a command could swap a draft or add to it."""
    if present := handles.status_of(there, new_name):
        if os.path.samestat(present, os.lstat(name, dir_fd=here)):
            raise Failure("into_itself", "cannot go onto or into itself")
        (os.rmdir if stat.S_ISDIR(present.st_mode) else os.unlink)(new_name, dir_fd=there)
    try:
        _copy(here, name, there, new_name, "", permit)
    except FileExistsError:
        raise  # what is there is somebody else's
    except BaseException:
        with contextlib.suppress(OSError):
            folders.remove_entry(there, new_name)
        raise


def _copy(here: int, name: str, there: int, new_name: str, relative: str, permit: Permit) -> None:
    """Copy an entry recursively, asking `permit` about each part. Links are copied as links."""
    trio.from_thread.check_cancelled()
    status = os.lstat(name, dir_fd=here)
    if stat.S_ISLNK(status.st_mode):
        _require(permit, relative, status)
        os.symlink(os.readlink(name, dir_fd=here), new_name, dir_fd=there)
        return
    if stat.S_ISDIR(status.st_mode):
        _require(permit, relative, status)
        os.mkdir(new_name, stat.S_IMODE(status.st_mode) | stat.S_IRWXU, dir_fd=there)
        with (
            handles.open_folder(here, name) as inner,
            handles.open_folder(there, new_name) as new_inner,
        ):
            for entry in handles.entries(inner):
                below = os.path.join(relative, entry.name)
                _copy(inner, entry.name, new_inner, entry.name, below, permit)
        return
    original, status = handles.open_regular(here, name)
    with original:
        _require(permit, relative, status)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(new_name, flags, 0o600, dir_fd=there), "wb") as copy:
            while piece := original.read(atomic_write.PIECE):
                trio.from_thread.check_cancelled()
                copy.write(piece)
            os.fchmod(copy.fileno(), status.st_mode & 0o777)


def _require(permit: Permit, relative: str, status: os.stat_result) -> None:
    if not permit(relative, status):
        raise Failure("protected_content", f"holds {relative!r}, which may not go there")
