"""Opens, makes and removes folders on the host, and the files that the broker keeps in them."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator

from stockade.policy import paths
from stockade.policy.scan import filesystem
from stockade.policy.scan.git import config

NODE_SHIM = "node-proxy.cjs"
NODE_SHIM_SOURCE = os.path.join(os.path.dirname(__file__), NODE_SHIM)
PYENV_HOOK_SOURCE = os.path.join(os.path.dirname(__file__), "pyenv-hook.bash")
_UNTOUCHED = 1_000_000_002 * 10**9


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def parent_of(path: str, *, create: bool = False, mode: int = 0o777) -> Iterator[tuple[int, str]]:
    """Open the folder that holds a canonical path, and yield it with the path's name in it.

    No link is followed, so one that was swapped in since the path was resolved raises OSError.
    """
    above, name = (path, "") if path in filesystem.MOUNT_LINKS else os.path.split(path)
    with closing(filesystem.open_folder(above, create=create, mode=mode)) as folder:
        yield folder, name or "."


def make_session(runtimes: tuple[str, ...], name: str, announce: Callable[[str], None]) -> str:
    """Make a folder that only this user can enter, in the first of `runtimes` that works.

    `announce` gets its path just before, once the parent is known to be this user's.
    """
    failure = OSError()
    # Each is tried again, since another broker removes the parent when it leaves it empty.
    for runtime in (runtime for runtime in runtimes for _ in range(3)):
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(runtime, 0o700)
            status = os.lstat(runtime)
            if (
                status.st_uid != os.getuid()
                or not stat.S_ISDIR(status.st_mode)
                or status.st_mode & 0o22
            ):
                raise PermissionError(0, "It is not this user's private folder", runtime)
            announce(f"{runtime}/{name}")
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{runtime}/{name}", 0o700)
        except OSError as error:
            failure = error
        else:
            return f"{runtime}/{name}"
    raise failure


def remove_session(folder: str) -> None:
    remove_tree(folder)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(folder))


def remove_entry(folder: int, name: str) -> None:
    if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        shutil.rmtree(name, dir_fd=folder)
    else:
        os.unlink(name, dir_fd=folder)


def remove_tree(folder: str) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # closed folders, as Go makes, or very deep ones
        for command in (["/bin/chmod", "-R", "u+rwX"], ["/bin/rm", "-rf"]):
            subprocess.run([*command, folder], env={}, stderr=subprocess.DEVNULL, check=False)


FileIdentity = tuple[int, int]


def make_root(path: str, *, is_folder: bool) -> dict[str, FileIdentity]:
    """Create a canonical path and its missing parents, and return them from the deepest up."""
    missing = [step for step in paths.lineage(path) if not os.path.lexists(step)]
    with parent_of(path, create=True) as (folder, name):
        if is_folder:
            os.mkdir(name, dir_fd=folder)
        else:
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder))
        # A time that no write gives it, so that even a write in this instant shows.
        os.utime(name, ns=(_UNTOUCHED, _UNTOUCHED), dir_fd=folder, follow_symlinks=False)
    return {step: (os.lstat(step).st_ino, _UNTOUCHED if step == path else 0) for step in missing}


def remove_if_untouched(path: str, birth: FileIdentity) -> None:
    with contextlib.suppress(OSError), parent_of(path) as (folder, name):
        status = os.lstat(name, dir_fd=folder)
        if status.st_ino == birth[0] and birth[1] in (0, status.st_mtime_ns):
            (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=folder)


def get(path: str, most: int = config.MAX_BYTES) -> bytes:
    """Return the content of a regular file, or nothing. No link is followed."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with (
        contextlib.suppress(OSError),
        parent_of(path) as (folder, name),
        closing(os.open(name, flags, dir_fd=folder)) as file,
    ):
        status = os.fstat(file)
        # A command lacks root's power to read the private files of other users.
        is_closed = os.getuid() == 0 and status.st_uid != 0 and not status.st_mode & stat.S_IROTH
        if stat.S_ISREG(status.st_mode) and not is_closed:
            return os.read(file, min(status.st_size, most))
    return b""


def put(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, whatever a command has put in its place. No link is followed."""
    with parent_of(path, create=True) as (folder, name):
        draft = f"{name}.{os.urandom(4).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(draft, flags, mode, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)
            raise


def disk_usage(folders: Iterable[str], since: int = 0) -> int:
    """Return the bytes that the folders use, leaving out what last changed before `since`."""
    total = 0
    for folder in folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for state in _states_beneath(folder):
                names = 1 if stat.S_ISDIR(state.st_mode) else max(state.st_nlink, 1)
                total += (state.st_ctime_ns >= since) * state.st_blocks * 512 // names
    return total


def _states_beneath(top: str) -> Iterator[os.stat_result]:
    """Yield the status of all that is in a folder. No link is followed.

    A command can nest folders to any depth, so this keeps only one open and climbs back by `..`.
    The walk ends early if that leads elsewhere, as when the folder has been moved meanwhile.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    here = os.open(top, flags)
    try:
        trail = [(os.fstat(here), ["."])]  # each folder on the way, with what is left to enter
        while trail:
            if not (pending := trail[-1][1]):
                trail.pop()
                if len(trail) > 1:
                    here, left = os.open("..", flags, dir_fd=here), here
                    os.close(left)
                    if not os.path.samestat(os.fstat(here), trail[-1][0]):
                        return
                continue
            try:
                with closing(os.open(pending.pop(), flags, dir_fd=here)) as inner:
                    states = _states_in(inner)
                    if below := [n for n, state in states.items() if stat.S_ISDIR(state.st_mode)]:
                        os.dup2(inner, here, inheritable=False)
                        trail.append((os.fstat(here), below))
            except OSError as error:
                if error.errno in filesystem.EXHAUSTED:
                    raise
                continue
            yield from states.values()
    finally:
        os.close(here)


def _states_in(folder: int) -> dict[str, os.stat_result]:
    states = {}
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            states[name] = os.lstat(name, dir_fd=folder)
    return states
