"""A need is one thing that an action takes, and is what the policy decides on."""

import re
import shlex
from enum import StrEnum
from typing import ClassVar
from urllib.parse import quote

from msgspec import Struct

from stockade.policy.rules import git, hosts, http
from stockade.policy.rules.git import Remote
from stockade.policy.rules.shell_parser import Command


class Capability(StrEnum):
    READ = "read"
    WRITE = "write"
    DELETE_FOLDER = "delete_folder"
    RUN = "run"
    CONNECT = "connect"
    DIAL = "dial"
    """An address that an allowed name resolved to."""
    EXTERNAL = "external"
    HTTP = "http"
    GIT = "git"


class PathNeed(Struct, frozen=True):
    """Reading, writing or connecting to a canonical path, or deleting a folder with all in it."""

    capability: Capability
    resource: str
    is_private: bool = False
    """Whether the path lies in the session's own home, /tmp or /dev/shm."""
    is_removal: bool = False
    """Whether a write deletes, moves or replaces the path with all that is in it."""


class CommandNeed(Struct, frozen=True):
    """Running a shell line or an argument list."""

    capability: ClassVar[Capability] = Capability.RUN
    command: Command
    overrides: str = ""
    """A digest of the variables and aliases under which a word may stand for another program."""
    opens_shell: bool = False
    """Whether it only starts a persistent shell, whose lines are then decided one by one."""

    @property
    def resource(self) -> str:
        """The command as a person would type it."""
        return self.command if isinstance(self.command, str) else shlex.join(self.command)


class HostNeed(Struct, frozen=True):
    """Connecting to a `host:port`."""

    resource: str
    capability: Capability = Capability.CONNECT
    names_no_port: bool = False
    """Whether the port was left to the default. A grant then covers both 80 and 443."""
    is_for_route: bool = False
    """Whether it is a credential route's upstream, which the route itself allows."""
    is_download: bool = False
    """Whether it stands for downloads alone, as it does in a grant for such an answer."""
    is_tunnel: bool = False
    """Whether nobody reads what is sent, which a host that has rules does not allow."""

    @classmethod
    def parse(cls, entry: str) -> "HostNeed":
        """Return the need for a `HOST[:PORT]` as a person wrote it, or raise ValueError."""
        endpoint = hosts.endpoint(*hosts.parse_endpoint(entry))
        return cls(endpoint, names_no_port=hosts.split_port(entry)[1] is None)


class HttpNeed(Struct, frozen=True):
    """Sending one request to a host whose requests are judged."""

    capability: ClassVar[Capability] = Capability.HTTP
    method: str
    scheme: str
    host: str
    port: int
    path: str
    """As it is sent, without the query, which may hold a secret and is never judged or logged."""
    is_for_route: bool = False
    """Whether it uses a credential route, which itself allows a host without `http` rules."""
    is_git: bool = False
    """Whether it is part of a fetch or a push, which a GitNeed allows unless a rule stops this."""

    @classmethod
    def parse(cls, method: str, url: str) -> "HttpNeed":
        """Return the need for a request, or raise ValueError if the proxy would refuse it."""
        parts = re.fullmatch(r"(?i)(https?)://([^/?#]*)([^?#]*)(?:[?#].*)?", url)
        if parts is None:
            raise ValueError("it is no http:// or https:// URL")
        if not re.fullmatch(r"[A-Za-z][A-Za-z_-]{0,31}", method):
            raise ValueError("its method is no plain word")
        scheme, path = parts[1].lower(), parts[3] or "/"
        host, port = hosts.parse_endpoint(parts[2], 443 if scheme == "https" else 80)
        http.check_path(path)
        return cls(method.upper(), scheme, host, port, path)

    @property
    def authority(self) -> str:
        """The host, with its port unless that is the scheme's usual one."""
        usual = ":443" if self.scheme == "https" else ":80"
        return hosts.endpoint(self.host, self.port).removesuffix(usual)

    @property
    def resource(self) -> str:
        return f"{self.method} {self.scheme}://{self.authority}{self.path}"


class GitNeed(Struct, frozen=True):
    """Fetching from a remote, or with `ref`, changing that one ref of it."""

    capability: ClassVar[Capability] = Capability.GIT
    remote: Remote
    ref: str = ""
    is_deletion: bool = False

    @property
    def resource(self) -> str:
        if self.is_deletion:
            return f"delete {self.ref} from {self.remote}"
        return f"push {self.ref} to {self.remote}" if self.ref else f"fetch {self.remote}"

    def as_request(self) -> HttpNeed:
        """Return the request that does this over HTTP."""
        remote, service = self.remote, "git-receive-pack" if self.ref else "git-upload-pack"
        path = f"{quote(remote.path, '/~+@=,')}/{service}"
        return HttpNeed("POST", remote.scheme, remote.host, remote.port, path)


class ExternalNeed(Struct, frozen=True):
    """Letting one of the host program's own tools have an effect on a resource."""

    capability: ClassVar[Capability] = Capability.EXTERNAL
    effect: str
    resource: str


NetworkNeed = HostNeed | HttpNeed | GitNeed
Need = PathNeed | CommandNeed | NetworkNeed | ExternalNeed


def network_need(resource: str) -> NetworkNeed:
    """Return the need that has this `resource`, or raise ValueError."""
    if parts := re.fullmatch(r"(push|delete) ([^ ]+) (?:to|from) (.+)", resource):
        if not git.is_ref(parts[2]):
            raise ValueError("it names no ref")
        return GitNeed(Remote.parse(parts[3]), parts[2], parts[1] == "delete")
    verb, space, rest = resource.partition(" ")
    if not space:
        return HostNeed(hosts.endpoint(*hosts.parse_endpoint(resource)))
    return GitNeed(Remote.parse(rest)) if verb == "fetch" else HttpNeed.parse(verb, rest)
