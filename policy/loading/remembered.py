"""Stores what the user has allowed for a workspace, by answering "always" or by `stockade allow`.

Each workspace has one file in Stockade's state folder, which no command can read or write. A
session that starts reads it as one more layer, so hard denials and ceilings hold over it.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from enum import StrEnum

import msgspec
from msgspec import Struct

from stockade.policy.errors import PolicyError
from stockade.policy.loading import file
from stockade.policy.needs import Capability, GitNeed, HostNeed, HttpNeed, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts, http
from stockade.policy.rules.git import BRANCHES
from stockade.policy.rules.remembered import RememberedGitRule, RememberedHttpRule
from stockade.policy.scan import filesystem
from stockade.policy.scan.file_types import is_socket
from stockade.policy.settings import Settings, Text

VERSION = 2
"""A file is written as version 1 while it holds only the kinds that the first release knows."""
SOURCE = "stockade allow"
"""How `stockade policy show` cites these entries."""


class Kind(StrEnum):
    READ = "read"
    WRITE = "write"
    SOCKET = "socket"
    HOST = "host"
    DOWNLOAD = "download"
    HTTP = "http"
    GIT = "git"
    REGISTRY = "registry"


PATH_KINDS = (Kind.READ, Kind.WRITE, Kind.SOCKET)
HOST_KINDS = (Kind.HOST, Kind.DOWNLOAD, Kind.REGISTRY)
_FIRST_KINDS = (*PATH_KINDS, Kind.HOST)
PUSH = " --push "
"""What stands between a remote and a branch. No branch has a space in it."""


class Entry(Struct, frozen=True):
    kind: Kind
    resource: Text
    """A canonical path, a host rule, `METHOD URL`, `REMOTE` or `REMOTE --push BRANCH`."""


def entry_for(need: Need) -> Entry | None:
    """Return the entry that would allow a need, or None if its kind cannot be remembered."""
    if isinstance(need, PathNeed) and need.capability in (Capability.READ, Capability.WRITE):
        return Entry(Kind(need.capability), need.resource)
    if isinstance(need, HostNeed) and need.capability is Capability.CONNECT:
        host = need.resource.rpartition(":")[0] if need.names_no_port else need.resource
        return Entry(Kind.DOWNLOAD if need.is_download else Kind.HOST, host)
    if isinstance(need, HttpNeed):
        return Entry(Kind.HTTP, need.resource)
    if isinstance(need, GitNeed) and not need.ref:
        return Entry(Kind.GIT, str(need.remote))
    if isinstance(need, GitNeed) and need.ref.startswith(BRANCHES) and not need.is_deletion:
        entry = Entry(Kind.GIT, f"{need.remote}{PUSH}{need.ref.removeprefix(BRANCHES)}")
        return None if problem_with(entry) else entry  # no rule can name refs/heads/refs/x
    return None


def http_rules(entry: Entry) -> list[RememberedHttpRule]:
    """Return the rules for an entry, if it has any. Raise ValueError if it is malformed.

    Each names its port, since a rule without one would take over the host's other ports.
    """
    if entry.kind is Kind.HTTP:
        need = HttpNeed.parse(*entry.resource.partition(" ")[::2])
        place = hosts.endpoint(need.host, need.port)
        return [RememberedHttpRule(place, Effect.ALLOW, (need.method,), http.escape(need.path))]
    if entry.kind not in (Kind.DOWNLOAD, Kind.REGISTRY):
        return []
    host, port = hosts.split_port(entry.resource)
    host = f"[{host}]" if ":" in host and host[0] != "[" else host
    ports = (port,) if port else hosts.WEB_PORTS
    return [RememberedHttpRule(f"{host}:{each}", Effect.ALLOW, http.DOWNLOADS) for each in ports]


def git_rule(entry: Entry) -> RememberedGitRule:
    """Return the rule for an entry of the kind `git`."""
    remote, pushes, branch = entry.resource.rpartition(PUSH)
    return RememberedGitRule(remote, (branch,)) if pushes else RememberedGitRule(entry.resource)


class Store:
    """The entries of one workspace. Its methods raise PolicyError if the file cannot be used."""

    def __init__(self, state: str, workspace: str) -> None:
        self._state, self._workspace = state, workspace
        name = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]
        self.path = f"{state}/allowed/{name}.json"

    def entries(self) -> list[Entry]:
        try:
            stored = json.loads(file.read_start(self.path, file.MAX_BYTES))
            if stored["version"] not in (1, VERSION):
                raise PolicyError(f"{self.path} was written by a newer release; upgrade Stockade.")
            entries = msgspec.convert(stored["entries"], list[Entry])
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise PolicyError(f"{self.path} cannot be read: {error.strerror}.") from None
        except PolicyError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise PolicyError(
                f"{self.path}, which lists what `stockade allow` has allowed here, is damaged "
                f"({error}); repair it, or remove it to start with none."
            ) from None
        return entries

    def add(self, entries: Iterable[Entry]) -> None:
        with self._changing() as stored:
            stored += entries

    def remove(self, entries: Iterable[Entry]) -> None:
        unwanted = set(entries)
        with self._changing() as stored:
            stored[:] = (entry for entry in stored if entry not in unwanted)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[list[Entry]]:
        """Yield the entries and then save them, while other processes wait for their turn."""
        try:
            os.makedirs(self._state, mode=0o700, exist_ok=True)
            os.makedirs(folder := os.path.dirname(self.path), exist_ok=True)
            with open(f"{folder}/lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield (stored := self.entries())
                entries = [msgspec.structs.asdict(entry) for entry in dict.fromkeys(stored)]
                version = 1 if all(entry.kind in _FIRST_KINDS for entry in stored) else VERSION
                whole = {"version": version, "workspace": self._workspace, "entries": entries}
                content = json.dumps(whole, indent=2).encode() + b"\n"
                if len(content) > file.MAX_BYTES:
                    raise PolicyError(
                        f"{self.path} is full, at {file.MAX_BYTES >> 20} MiB; make room with "
                        "`stockade allow --remove`."
                    )
                file.save(self.path, content)
        except OSError as error:
            raise PolicyError(f"{self.path} cannot be written: {error.strerror}.") from None


def problem_with(entry: Entry) -> str:
    """Return why an entry cannot count now, or "" if it can.

    A path was canonical when it was stored. If it no longer is, a command may have planted a link.
    """
    if entry.kind not in PATH_KINDS:
        try:
            _check_network_entry(entry)
        except (PolicyError, ValueError) as error:
            return str(error).removesuffix(".")
    elif not entry.resource.startswith("/"):
        return "it is no absolute path"
    elif filesystem.canonical(entry.resource) != entry.resource:
        return "it now leads through a link"
    elif entry.kind is Kind.SOCKET and os.path.exists(entry.resource):
        return "" if is_socket(entry.resource) else "it is not a Unix socket"
    return ""


def _check_network_entry(entry: Entry) -> None:
    """Raise PolicyError or ValueError if the entry is malformed."""
    if entry.kind in HOST_KINDS:
        hosts.HostRules([entry.resource])
    if entry.kind is Kind.REGISTRY:
        hosts.parse_endpoint(entry.resource)  # a secret is approved for one host at a time
    if entry.kind is Kind.GIT:
        git_rule(entry).check()
    for rule in http_rules(entry):
        rule.check()


def as_settings(entries: Iterable[Entry]) -> tuple[Settings, list[str]]:
    """Return the paths and hosts as settings, and a notice for each entry that cannot count.

    What the other kinds add depends on the rest of the policy, and `additions` works that out.
    """
    lists: dict[Kind, tuple[str, ...]] = {}
    notices = []
    for entry in entries:
        if problem := problem_with(entry):
            notices.append(f"`{SOURCE} {entry.kind} {entry.resource}` does nothing, as {problem}.")
        else:
            lists[entry.kind] = (*lists.get(entry.kind, ()), entry.resource)
    settings = Settings(
        read=lists.get(Kind.READ),
        write=lists.get(Kind.WRITE),
        sockets=lists.get(Kind.SOCKET),
        hosts=lists.get(Kind.HOST),
    )
    return settings, notices
