"""Reads what a policy takes from the broker's own environment: folders, variables and tools."""

import contextlib
import os
import pwd
from collections.abc import Iterator, Sequence

from msgspec import Struct
from platformdirs.unix import Unix

from stockade.policy import defaults, paths
from stockade.policy.errors import PolicyError
from stockade.policy.scan import filesystem
from stockade.policy.scan.git import config as git_config
from stockade.policy.scan.tools import installs, programs
from stockade.policy.scan.tools.host import User

_ESSENTIAL = ("/usr", "/bin", "/sbin")
_IN_XCODE = "/Contents/Developer"


def _home() -> str:
    """Return the home folder. A relative HOME is passed over, as it would lie in the workspace."""
    if not (home := os.environ.get("HOME", "")).startswith("/"):
        with contextlib.suppress(KeyError):
            home = pwd.getpwuid(os.getuid()).pw_dir
    if not home.startswith("/"):
        raise PolicyError(
            f"The home folder is unknown, as HOME is no absolute path and user {os.getuid()} has "
            "none in /etc/passwd; set HOME to a folder of this user's."
        )
    return home


class HostEnvironment(Struct, frozen=True):
    """The user's folders and variables, read once. Every folder is canonical."""

    home: str
    environ: dict[str, str]
    config: str
    state: str
    cache: str
    runtimes: tuple[str, ...]
    """The places for sessions' private folders, of which the first usable one is taken. They are
    the same for every broker of a user, so that each can keep its commands out of the others'."""

    @classmethod
    def current(cls) -> "HostEnvironment":
        """Return the environment of this process, as it is now. Raises PolicyError."""
        folders = Unix("stockade")
        return cls(
            home=filesystem.canonical(os.path.normpath(_home())),
            environ=dict(os.environ),
            config=filesystem.canonical(os.path.abspath(folders.user_config_dir)),
            state=filesystem.canonical(os.path.abspath(folders.user_state_dir)),
            cache=filesystem.canonical(os.path.abspath(folders.user_cache_dir)),
            runtimes=tuple(
                f"{filesystem.canonical(parent)}/stockade-{os.getuid()}"
                for parent in ("/var/tmp", "/tmp")
            ),
        )

    @property
    def own_folders(self) -> tuple[str, ...]:
        return (self.config, self.state, self.cache, *self.runtimes)

    @property
    def ceilings(self) -> tuple[str, ...]:
        """The paths at which an administrator's file may lie. XDG_CONFIG_DIRS can add one, and can
        never take one away."""
        folders = ["/etc", "/etc/xdg", *self.environ.get("XDG_CONFIG_DIRS", "").split(":")]
        return tuple(dict.fromkeys(f"{f}/stockade/policy.toml" for f in folders if f[:1] == "/"))

    @property
    def git_folder(self) -> str:
        """The folder of the user's `config`, `ignore` and `attributes`."""
        return os.path.normpath(
            (self.environ.get("XDG_CONFIG_HOME") or f"{self.home}/.config") + "/git"
        )

    @property
    def user_git_configs(self) -> dict[str, str]:
        """The user's files that git reads now, by their usual places in a home folder."""
        if (named := self.environ.get("GIT_CONFIG_GLOBAL")) is not None:
            return {".gitconfig": named}
        return {
            ".config/git/config": f"{self.git_folder}/config",
            ".gitconfig": f"{self.home}/.gitconfig",
        }

    def locate(self, place: str) -> str:
        """Return the path of a place in the home folder, which an XDG variable may have moved."""
        return User(self.home, self.environ).locate(place)

    def git_sources(self) -> git_config.Sources:
        """Return every place from which a git on this host may take settings."""
        prefixes = []
        for folder in (*self.environ.get("PATH", "").split(":"), *defaults.GIT_FOLDERS):
            if folder.startswith("/") and os.path.isfile(program := f"{folder}/git"):
                # Homebrew's git is a link, and has its settings beside the link's folder.
                for path in (os.path.normpath(program), filesystem.canonical(program)):
                    prefixes.append(os.path.dirname(os.path.dirname(path)).rstrip("/"))
        named = (self.environ.get(name, "") for name in ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"))
        files = (
            *(f"{prefix}/etc/gitconfig" for prefix in ("", *prefixes) if prefix != "/usr"),
            *(f"{self.git_folder}/config", f"{self.home}/.gitconfig"),
            *(path for path in named if path and not paths.within(path, "/dev")),
        )
        return git_config.Sources(
            self.home,
            tuple(dict.fromkeys(prefixes)),
            tuple(dict.fromkeys(files)),
            tuple(git_config.from_variables(self.environ)),
        )

    def git_variables(self) -> dict[str, str]:
        """Return GIT_CONFIG_COUNT's variables, with only the settings that can hold no token."""
        entries = git_config.from_variables(self.environ)
        passed = [entry for entry in entries if entry.section in defaults.PASSED_GIT_SECTIONS]
        values = {"GIT_CONFIG_COUNT": str(len(passed))} if passed else {}
        for n, entry in enumerate(passed):
            values[f"GIT_CONFIG_KEY_{n}"] = entry.spelling
            values[f"GIT_CONFIG_VALUE_{n}"] = entry.value or ""
        return values

    def credentials(self) -> Iterator[str]:
        """Yield the paths at which well-known tools keep secrets, whether or not they exist."""
        for path in defaults.CREDENTIALS:
            yield os.path.join(self.home, path)
        for variable, names in defaults.CREDENTIALS_BY_VARIABLE.items():
            if os.path.isabs(folder := self.environ.get(variable, "")):
                yield from (os.path.join(folder, name) for name in names)

    def home_entries(self, writable: Sequence[str] = ()) -> Iterator[str]:
        """Yield the toolchains and git settings that tools look for in the home folder.

        A command may have written a file in the `writable` roots, so what it names is left out.
        """
        for path in defaults.TOOLCHAINS:
            yield os.path.join(self.home, path)
        yield from self.git_sources().files_named(lambda file: self.trusted(file, writable))
        yield from (f"{self.git_folder}/ignore", f"{self.git_folder}/attributes")

    def kernel_roots(self) -> list[filesystem.Trail]:
        """Return the system roots that an image cannot replace, as they are the kernel's."""
        entries = (entry for entry in defaults.SYSTEM_ROOTS if entry.startswith("/sys/"))
        return list(filter(None, (self.trusted(entry, ()) for entry in entries)))

    def system_roots(self, writable: Sequence[str]) -> list[filesystem.Trail]:
        """Return the roots that are readable without being asked for.

        They are the system's folders, the user's toolchains, and the programs on PATH with the
        installs that those belong to. An entry that resolves through one of the `writable` roots,
        of which the workspace is the first, may have been planted by a command, so it grants
        nothing.
        """
        variables = [self.environ.get(name, "") for name in defaults.ROOT_VARIABLES]
        entries = [*defaults.SYSTEM_ROOTS, *self.home_entries(writable), *variables]
        entries += installs.roots(self, writable)
        trails = (self.trusted(entry, writable) for entry in dict.fromkeys(entries))
        known = list(filter(None, trails))
        # Xcode's tools load frameworks from the whole application, whatever it has been named.
        tools = (trail.real for trail in known if trail.real.endswith(f".app{_IN_XCODE}"))
        known += filter(None, [self.trusted(t.removesuffix(_IN_XCODE), writable) for t in tools])
        return known + programs.roots(self, writable, known)

    def trusted(self, entry: str, writable: Sequence[str]) -> filesystem.Trail | None:
        """Resolve a would-be system root. Return None if it is missing, may have been planted, or
        would expose the home folder, other sessions, /proc or /dev."""
        if not entry.startswith("/") or not os.path.exists(entry):
            return None
        trail = filesystem.resolve(entry)
        if (
            # Some service accounts have a system folder as their home.
            (paths.within(self.home, trail.real) and not paths.nearest(trail.real, _ESSENTIAL))
            or any(paths.within(runtime, trail.real) for runtime in self.runtimes)
            or paths.nearest(trail.real, ("/proc", "/dev"))
            or any(paths.nearest(step.rpartition("/")[0], writable) for step in trail.steps)
        ):
            return None
        return trail
