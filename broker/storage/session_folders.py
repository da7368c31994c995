"""What a session owns on the host's disk: one private folder, with its /tmp and /dev/shm."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
from collections.abc import Callable

from stockade.broker.storage import folders
from stockade.broker.storage.janitor import Janitor
from stockade.broker.storage.placeholders import Placeholders
from stockade.policy.relocation import Relocation
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment


class SessionFolders:
    """Makes the session's folder. `remove` deletes it, or the janitor does after a crash."""

    def __init__(self, host: HostEnvironment) -> None:
        self.host = host
        with contextlib.ExitStack() as undo:
            self.janitor = Janitor()
            undo.callback(self.janitor.dismiss)
            name = os.urandom(6).hex()
            self.folder = folders.make_session(host.runtimes, name, self.janitor.expect)
            undo.callback(folders.remove_session, self.folder)
            self.tmp, self.shm = f"{self.folder}/tmp", f"{self.folder}/shm"
            # It is the oldest and is never used, so a cleaner that removes anything removes it too.
            self._canary = f"{self.folder}/canary"
            for folder in (self._canary, self.tmp, self.shm):
                os.mkdir(folder)
                undo.callback(os.rmdir, folder)  # which takes no descriptor
            self.made_at = os.stat(self._canary).st_ctime_ns
            """When the session began, by the clock that stamps files."""
            self._lock = self._keep_cleaners_out()
            undo.pop_all()
        self.var_tmp = ""
        self.files, self.mount = f"{self.folder}/files", f"{self.folder}/mount"
        """Where the broker has a temporary workspace or an image, and where a backend mounts it."""
        self.relocation: Relocation | None = None
        self.variables: tuple[tuple[str, str], ...] = ()
        """The image's."""
        self.former_homes: tuple[str, ...] = ()
        """In a fork, the folders that held its origins' homes, by which its own can be named."""
        self._holders, self._on_removal = 1, list[Callable[[], None]]()
        self._counting = threading.Lock()
        self.placeholders = Placeholders(self.janitor)
        # Made now, since under a wide policy a command could otherwise make them first.
        for folder in (host.state, host.cache):
            with contextlib.suppress(OSError):  # whatever needs it says so
                os.makedirs(folder, mode=0o700, exist_ok=True)

    def make_workspace(self, place: str) -> str:
        """Make a temporary session's empty workspace, /tmp and /var/tmp. Return the first."""
        self.tmp, self.var_tmp = f"{self.files}/tmp", f"{self.files}/var/tmp"
        for folder in (self.tmp, self.var_tmp, workspace := self.files + place):
            os.makedirs(folder, exist_ok=True)
        return workspace

    def make_var_tmp(self) -> None:
        """Make a /var/tmp for the child of a temporary session."""
        self.var_tmp = f"{self.folder}/var-tmp"
        os.mkdir(self.var_tmp)

    def hold(self) -> Callable[[], None]:
        """Keep the folder for a fork that has layers in it, until the result is called."""
        with self._counting:
            self._holders += 1
        return self.remove

    def on_removal(self, release: Callable[[], None]) -> None:
        """Have `release` called when the folder is about to be removed."""
        self._on_removal.append(release)

    def is_intact(self) -> bool:
        """Return whether no cleaner of temporary folders has been at the session's."""
        return all(os.access(path, os.F_OK) for path in (self._canary, self.tmp, self.shm))

    def make_again(self) -> None:
        """Make what a cleaner has removed. Raises OSError if another user has taken the place."""
        runtime, name = os.path.split(self.folder)
        folders.make_session((runtime,), name, self.janitor.expect)
        for folder in (self._canary, self.tmp, self.shm):
            os.makedirs(folder, exist_ok=True)
        self._lock, old = self._keep_cleaners_out(), self._lock
        os.close(old)
        self.janitor.record_again()

    def _keep_cleaners_out(self) -> int:
        """Lock the folder, since systemd-tmpfiles then leaves all of it alone."""
        handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return handle

    def listen(self, path: str) -> tuple[socket.socket, str]:
        """Listen in the session's folder, which every policy of this user denies to commands.

        `path` becomes a link to the socket, in place of one that a dead server left. Returns the
        socket and the link's canonical path.
        """
        above, name = os.path.split(os.path.abspath(path))
        link = os.path.join(filesystem.canonical(above), name)
        is_ours = os.path.islink(link) and os.readlink(link).startswith(self.host.runtimes)
        if is_ours and not os.path.exists(link):
            os.unlink(link)
        if os.path.lexists(link):
            problem = (
                "Another server is listening" if is_ours else "A file is in the socket's place"
            )
            raise FileExistsError(errno.EEXIST, problem, link)
        real = f"{self.folder}/socket-{os.urandom(3).hex()}"
        with socket.create_server(real, family=socket.AF_UNIX, backlog=128) as listener:
            os.chmod(real, 0o600)
            self.placeholders.make_link(real, link)
            return listener.dup(), link

    def remove(self) -> None:
        """Remove the folder, unless a fork still holds it."""
        with self._counting:  # each session is cleaned up in a thread
            self._holders -= 1
            if self._holders:
                return
        try:
            while self._on_removal:
                self._on_removal.pop()()
            self.placeholders.remove()
            folders.remove_session(self.folder)
        finally:
            self.janitor.dismiss()
            os.close(self._lock)
