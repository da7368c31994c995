"""Builds the command line of the host's `ssh`, from a request that came out of a sandbox.

Nothing in the request reaches that line but a user, a host, a port and a path that have been parsed
as a Remote. Those hold no quote or other character that a shell reads, and cannot start an option.
"""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import h11
import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.dialler import Dialler
from stockade.broker.network.git import ssh_config
from stockade.broker.network.host_programs import HostPrograms, lineage, output_of
from stockade.broker.network.http_error import HttpError
from stockade.policy.model import Policy
from stockade.policy.needs import HostNeed
from stockade.policy.rules import hosts
from stockade.policy.rules.git import Remote

_USUAL_PORT = 22
_CONFIGURATION_SECONDS = 20
# An option on the command line overrides the user's configuration.
_OPTIONS = (
    # Nothing prompts, so an unknown host key or a locked key is an error.
    *("BatchMode=yes", "RequestTTY=no", "EscapeChar=none"),
    # The server gets no way back to this machine, and no use of the user's keys.
    *("ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "Tunnel=no"),
    "GSSAPIDelegateCredentials=no",
    # Only git's service runs, on a connection that ends with the command.
    *("PermitLocalCommand=no", "RemoteCommand=none", "ControlMaster=no", "ControlPath=none"),
    *("ConnectTimeout=30", "SendEnv=GIT_PROTOCOL"),
)


class SshRequest(Struct, frozen=True):
    """What git in a sandbox wants to run on a server."""

    remote: Remote
    alias: str
    """The remote's host as git spelt it, since `ssh` matches its configuration by that."""
    is_push: bool
    protocol: str
    """The value for GIT_PROTOCOL, or nothing."""

    @classmethod
    def parse(cls, request: h11.Request) -> "SshRequest":
        """Read what `ssh_client` sent, or raise HttpError."""
        headers = dict(request.headers)
        destination, port, command, protocol = (
            unquote(headers.get(b"git-" + name, b"").decode("latin-1"))
            for name in (b"destination", b"port", b"command", b"protocol")
        )
        if not (words := re.fullmatch(r"git[- ](upload|receive)-pack '(.*)'", command)):
            raise HttpError(400, "Only git-upload-pack and git-receive-pack can be run over SSH.")
        user, at, host = destination.rpartition("@")
        try:
            canonical = hosts.parse_host(host)
            endpoint = hosts.endpoint(canonical, _USUAL_PORT).rpartition(":")[0]
            if at and not re.fullmatch(r"[^:/]+", user):
                raise ValueError("its user is no plain name")
            remote = Remote.parse(f"{user}{at}{endpoint}:{words[2]}")
            if (remote.scheme, remote.host) != ("ssh", canonical):
                raise ValueError("it is no SSH remote")
            if not re.fullmatch("[0-9]*", port):
                raise ValueError("its port is no number")
            _, number = hosts.parse_endpoint(f"{endpoint}:{port or _USUAL_PORT}")
        except ValueError as error:
            raise HttpError(400, f"That git remote cannot be judged: {error}.") from None
        is_same = host.isascii() and host.lower() in (canonical, "localhost")
        is_push = words[1] == "receive"
        # A push is always in the first protocol, which is the one that the broker can judge.
        protocol = protocol if protocol in ("version=1", "version=2") and not is_push else ""
        return cls(replace(remote, port=number), host if is_same else canonical, is_push, protocol)

    def arguments(self) -> list[str]:
        remote, service = self.remote, "git-receive-pack" if self.is_push else "git-upload-pack"
        return [
            *(f"-o{option}" for option in _OPTIONS),
            *(("-l", remote.user) if remote.user else ()),
            *(("-p", str(remote.port)) if remote.port != _USUAL_PORT else ()),
            *("--", self.alias, f"{service} '{remote.path}'"),
        ]


async def build(
    wanted: SshRequest,
    connections: Connections,
    link: Connection,
    policy: Policy,
    dialler: Dialler,
    environ: Mapping[str, str],
) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the variables for a request that is allowed, or raise HttpError."""
    ssh, variables = await trio.to_thread.run_sync(
        _find_ssh, policy, environ, connections.ever_writable
    )
    variables |= {"SSH_ASKPASS_REQUIRE": "never", "GIT_PROTOCOL": wanted.protocol}
    variables = {name: value for name, value in variables.items() if value}
    pin: list[str] = []
    if not policy.names_remote(wanted.remote) or any(p.deny_hosts for p in lineage(policy)):
        settings = await _settings([ssh, "-G", *wanted.arguments()], variables)
        pin = await _screen(wanted.remote, settings, connections, link, policy, dialler)
    return [ssh, *pin, *wanted.arguments()], variables


def _find_ssh(
    policy: Policy, environ: Mapping[str, str], ever_writable: frozenset[str]
) -> tuple[str, dict[str, str]]:
    programs = HostPrograms(policy, environ, ever_writable)
    if (ssh := programs.find("ssh")) is None:
        raise HttpError(502, "The host's PATH has no `ssh` outside the writable roots.")
    if part := ssh_config.writable_part(policy, programs):
        raise HttpError(
            502, f"The host's `ssh` is not run, as it depends on {part}, which commands can change."
        )
    return ssh, programs.environ


async def _settings(argv: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return what `ssh -G` makes of the user's configuration for one destination."""
    with trio.move_on_after(_CONFIGURATION_SECONDS):
        status, output, errors = await output_of(argv, environ)
        if status:
            raise HttpError(502, f"`ssh -G` failed: {errors.decode(errors='replace').strip()}")
        return dict(line.partition(" ")[::2] for line in output.decode("latin-1").splitlines())
    raise HttpError(504, "`ssh -G` did not finish reading its configuration in time.")


async def _screen(
    remote: Remote,
    settings: dict[str, str],
    connections: Connections,
    link: Connection,
    policy: Policy,
    dialler: Dialler,
) -> list[str]:
    """Judge where the remote's host really leads. Return the options that hold `ssh` to that.

    `deny_hosts` holds for every remote. One that no rule names may lead to a local address only if
    `hosts` names that.
    """
    name = settings.get("hostname", "")
    try:
        host, port = hosts.parse_host(name), int(settings.get("port", ""))
    except ValueError:
        raise HttpError(502, f"`ssh -G` gave no host and port for {remote.host}.") from None

    def is_denied(place: str) -> bool:
        return any(each.denied_hosts.match(place, port) for each in lineage(policy))

    def screen(addresses: list[str]) -> list[str]:
        if policy.names_remote(remote) and (kept := [a for a in addresses if not is_denied(a)]):
            return kept
        return connections.screen(link, host, port, addresses)

    if is_denied(host):
        await connections.obtain(link, HostNeed(hosts.endpoint(host, port)))  # which refuses it
    if policy.names_remote(remote) and not any(p.denied_hosts.ranges for p in lineage(policy)):
        return []
    addresses = await dialler.glance(host, port)
    if "proxycommand" in settings or "proxyjump" in settings:
        # The user's own proxy picks the address, so each one that is known here has to pass.
        for address in addresses:
            screen([address])
        return []
    if not addresses:
        raise HttpError(502, f"The name {host} could not be resolved.")
    # The address that was checked is the one that is dialled, against DNS rebinding.
    known_as = settings.get("hostkeyalias") or (name if port == _USUAL_PORT else f"[{name}]:{port}")
    options = f"HostName={screen(addresses)[0]}", f"Port={port}", f"HostKeyAlias={known_as}"
    return [f"-o{option}" for option in (*options, "ProxyCommand=none")]
