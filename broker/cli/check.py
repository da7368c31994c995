"""`stockade check`."""

import json
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from stockade.broker import validation
from stockade.broker.cli.options import anchored, policy_options, source_of
from stockade.broker.terminal.stdio import say
from stockade.policy import messages
from stockade.policy.decision import Decision
from stockade.policy.needs import Capability, GitNeed, HostNeed, HttpNeed, Need
from stockade.policy.profiles import Effect
from stockade.policy.rules import git, hosts
from stockade.policy.scan import scanner
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot

_VERDICTS = {Effect.ALLOW: "is allowed", Effect.ASK: "needs approval", Effect.DENY: "is denied"}
_KINDS = ("read", "write", "run", "connect", "http", "fetch", "push")
_PAIRS = {"http": "METHOD URL", "push": "REMOTE BRANCH"}


@click.command("check")
@policy_options
@click.option("--json", "as_json", is_flag=True, help="Print the decision as JSON.")
@click.option("--delete", "deletes", is_flag=True, help="With push, check deleting the branch.")
@click.argument("kind", type=click.Choice(_KINDS))
@click.argument("resource", nargs=-1, required=True)
def command(
    kind: str, resource: tuple[str, ...], as_json: bool, deletes: bool, **flags: Any
) -> int:
    """Explain a decision, without acting on it.

    Exits 0 only if it is allowed.

    \b
    read PATH, write PATH
    run LINE
    connect HOST[:PORT], connect SOCKET
    http METHOD URL
    fetch REMOTE, push REMOTE BRANCH
    """
    if kind in _PAIRS:
        if len(resource) != 2:
            raise click.UsageError(f"`check {kind}` takes {_PAIRS[kind]}.")
    elif len(resource) > 1 and kind != "run":
        raise click.UsageError(f"`check {kind}` takes one resource.")
    if deletes and kind != "push":
        raise click.UsageError("--delete goes only with `check push`.")
    source = source_of(flags)
    loaded = source.load(None)
    policy, host = loaded.policy, source.host
    capability, subject = _as_asked(kind, resource, deletes)
    is_socket = kind == "connect" and resource[0].startswith(("/", "~", "./", "../"))
    if (is_socket or kind in ("read", "write")) and flags["cwd"] is None:
        subject = anchored(resource[0])
    try:
        need = (
            validation.path_need(Capability.CONNECT, str(subject), policy.workspace, host.home)
            if is_socket
            else validation.as_need(capability, subject, policy.workspace, host.home)
        )
    except ValueError as error:
        raise click.UsageError(f"{' '.join(resource)!r} cannot be checked: {error}") from None
    snapshot = Snapshot(policy, scanner.scan(policy, host, Disk()))
    decision, message = _explained(need, snapshot)
    if decision.effect is Effect.ALLOW and not policy.has_open_network:
        decision, message = _at_the_proxy(need, snapshot, host) or (decision, message)
    for notice in loaded.notices(snapshot):
        say(notice)
    if as_json:
        about = {"capability": capability, "resource": need.resource, "message": message}
        click.echo(json.dumps(msgspec.to_builtins(decision) | about))
    else:
        click.echo(f"{decision.effect} [{decision.reason}] {message}")
    return 0 if decision.effect is Effect.ALLOW else 1


def _as_asked(
    kind: str, words: tuple[str, ...], deletes: bool
) -> tuple[str, str | tuple[str, ...]]:
    """Return the capability and the resource with which `Session.check` would be asked the same."""
    if kind == "http":
        return kind, " ".join(words)
    if kind == "fetch":
        return "git", f"fetch {words[0]}"
    if kind == "push":
        remote, name = words
        if not git.is_ref(ref := name if name.startswith("refs/") else git.BRANCHES + name):
            raise click.UsageError(f"{name!r} is no branch, nor a ref such as refs/tags/v1.")
        return "git", f"delete {ref} from {remote}" if deletes else f"push {ref} to {remote}"
    return kind, words[0] if len(words) == 1 else words


def _explained(need: Need, snapshot: Snapshot) -> tuple[Decision, str]:
    decision = snapshot.decide(need)
    verdict = _VERDICTS[decision.effect]
    return decision, messages.sentence(need, verdict, decision.reason, decision.rule)


def _at_the_proxy(
    need: Need, snapshot: Snapshot, host: HostEnvironment
) -> tuple[Decision, str] | None:
    """Return what would still stop an allowed need at the proxy, if anything would."""
    if isinstance(need, GitNeed) and need.remote.scheme != "ssh":
        need = replace(need.as_request(), is_git=True)
        if (found := _explained(need, snapshot))[0].effect is not Effect.ALLOW:
            return found
    if isinstance(need, HttpNeed):
        return _of_addresses(hosts.endpoint(need.host, need.port), snapshot, host)
    return _of_addresses(need.resource, snapshot, host) if isinstance(need, HostNeed) else None


def _of_addresses(
    endpoint: str, snapshot: Snapshot, host: HostEnvironment
) -> tuple[Decision, str] | None:
    """Look an allowed name up, and return the denial that the proxy would give for its addresses.

    Nothing is dialled. A name that is not allowed is never looked up, here or by the proxy.
    """
    import trio

    from stockade.broker.network.dialler import Dialler, proxy_for
    from stockade.broker.network.http_error import HttpError

    name, port = hosts.parse_endpoint(endpoint)
    addresses = trio.run(Dialler(host.environ, None).glance, name, port)
    needs = [HostNeed(hosts.endpoint(address, port), Capability.DIAL) for address in addresses]
    refused = [need for need in needs if snapshot.decide(need).effect is not Effect.ALLOW]
    try:  # an upstream proxy picks the address itself, so then each has to be allowed
        needs_all = proxy_for(host.environ, name, port, is_plain_http=port == 80) is not None
    except HttpError:
        needs_all = True
    if not refused or (refused != needs and not needs_all):
        return None
    decision = snapshot.decide(refused[0])
    verdict = _VERDICTS[decision.effect]
    return decision, messages.of_address(name, refused[0], verdict, decision.reason, decision.rule)
