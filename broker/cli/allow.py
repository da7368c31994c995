"""`stockade allow`."""

import json
import os

import click
import msgspec

from stockade.broker.cli.options import anchored
from stockade.broker.terminal.stdio import say
from stockade.policy import paths
from stockade.policy.errors import PolicyError
from stockade.policy.escaping import printable
from stockade.policy.loading import build, remembered, roots
from stockade.policy.loading.remembered import Entry, Kind
from stockade.policy.model import Policy
from stockade.policy.needs import Capability, GitNeed, HostNeed, HttpNeed, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts
from stockade.policy.rules.git import BRANCHES, Remote
from stockade.policy.scan import filesystem, scanner
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import Settings
from stockade.policy.snapshot import Snapshot


@click.command("allow")
@click.argument("kind", type=click.Choice([kind.value for kind in Kind]), required=False)
@click.argument("resources", metavar="[WHAT]...", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--push", "branches", multiple=True, metavar="BRANCH", help="With git, a branch to push."
)
@click.option("--cwd", default=".", type=click.Path(), metavar="DIR", help="The workspace.")
@click.option("--list", "lists", is_flag=True, help="Print what is remembered.")
@click.option("--json", "as_json", is_flag=True, help="With --list, print JSON.")
@click.option("--remove", "removes", is_flag=True, help="Forget these.")
def command(
    kind: str | None,
    resources: tuple[str, ...],
    branches: tuple[str, ...],
    cwd: str,
    lists: bool,
    as_json: bool,
    removes: bool,
) -> int:
    """Allow paths, hosts or requests in this workspace from now on.

    These are the same entries as the answer "always" makes.

    \b
    read|write|socket PATH...
    host HOST[:PORT]...            anything may be sent to it
    download HOST[:PORT]...        only GET and HEAD
    registry HOST[:PORT]...        downloads, with the login in your npm or pip settings
    http METHOD URL                one request, with any query
    git REMOTE [--push BRANCH]...  fetching, and pushing to those branches
    """
    if (kind or removes) if lists else (as_json or not (resources and all(resources))):
        raise click.UsageError("Give a kind and what to allow, as in `host a.test`, or --list.")
    if branches and kind != Kind.GIT:
        raise click.UsageError("--push goes with `git REMOTE`.")
    host = HostEnvironment.current()
    workspace = roots.workspace_trail(cwd, host).real
    store = remembered.Store(host.state, workspace)
    if kind is None:
        _print(store.entries(), as_json)
        return 0
    if kind == Kind.HTTP:
        resources = (" ".join(resources),)
    if branches:
        resources = tuple(f"{each}{remembered.PUSH}{b}" for each in resources for b in branches)
    if removes:
        return _remove(store, Kind(kind), resources, host.home)
    if kind in remembered.PATH_KINDS:
        _refuse_planted_links(resources, workspace, host)
    entries = [_entry(Kind(kind), resource, host.home) for resource in resources]
    for entry in entries:
        if problem := remembered.problem_with(entry):
            raise PolicyError(f"{entry.resource} cannot be allowed, as {problem}.")
    store.add(entries)
    for entry in entries:
        click.echo(printable(f"Allowed {entry.kind} {entry.resource} in {workspace}."))
    _warn_of_the_useless(entries, workspace, host)
    return 0


def _print(entries: list[Entry], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([msgspec.structs.asdict(entry) for entry in entries], indent=2))
        return
    for entry in entries:
        click.echo(printable(f"{entry.kind} {entry.resource}"))


def _entry(kind: Kind, typed: str, home: str) -> Entry:
    """Return the entry in its usual spelling. An error does not quote a URL or its password."""
    if kind in remembered.PATH_KINDS:
        return Entry(kind, filesystem.canonical(paths.absolute(anchored(typed), "/", home)))
    if kind in remembered.HOST_KINDS:
        if kind is not Kind.HOST and "://" in typed:
            raise PolicyError(f"`{remembered.SOURCE} {kind}` takes HOST[:PORT], and no URL.")
        return Entry(kind, typed.lower())
    try:
        if kind is Kind.HTTP:
            return Entry(kind, _request(typed).resource)
        rule = remembered.git_rule(Entry(kind, typed))
        pushed = (branch.removeprefix(BRANCHES) for branch in rule.push)
        return Entry(kind, remembered.PUSH.join([str(Remote.parse(rule.remote)), *pushed]))
    except ValueError as error:
        what = "request" if kind is Kind.HTTP else "git remote"
        raise PolicyError(f"That is no {what}: {error}.") from None


def _request(typed: str) -> HttpNeed:
    if len(words := typed.split()) != 2:
        raise ValueError("write one METHOD and one URL, as in `POST https://a.test/pulls`")
    return HttpNeed.parse(*words)


def _refuse_planted_links(typed: tuple[str, ...], workspace: str, host: HostEnvironment) -> None:
    """Raise PolicyError for a path that leads through a link in a folder that commands write."""
    policy = build.load(workspace, None, None, Settings(), host)[0]
    writable = {workspace, *policy.write} - {"/"}
    for path in typed:
        trail = filesystem.resolve(paths.absolute(anchored(path), "/", host.home))
        for link, _ in trail.links:
            if paths.nearest(os.path.dirname(link), writable):
                raise PolicyError(
                    f"{link} is a link that a command could have aimed; if you mean {trail.real}, "
                    "name that instead."
                )


def _remove(store: remembered.Store, kind: Kind, resources: tuple[str, ...], home: str) -> int:
    """Forget each resource. A host alone stands for all its ports, a remote for its branches."""
    status = 0
    for typed in resources:
        # A path may have become a link since it was stored.
        spellings = {typed, os.path.abspath(typed), _entry(kind, typed, home).resource}
        found = [
            entry
            for entry in store.entries()
            if entry.kind is kind and spellings & {entry.resource, _whole(entry)}
        ]
        store.remove(found)
        for entry in found:
            click.echo(printable(f"Removed {kind} {entry.resource}; running sessions keep it."))
        if not found:
            say(f"{kind} {typed} is not remembered here; `stockade allow --list` shows what is")
            status = 1
    return status


def _whole(entry: Entry) -> str:
    """Return an entry's host without its port, or its remote without its branch."""
    if entry.kind is Kind.GIT:
        return remembered.git_rule(entry).remote
    is_host = entry.kind in remembered.HOST_KINDS
    return entry.resource.rpartition(":")[0] if is_host else entry.resource


def _warn_of_the_useless(entries: list[Entry], workspace: str, host: HostEnvironment) -> None:
    """Say which entries do nothing under the policy that the workspace has without flags."""
    try:
        policy, stack = build.load(workspace, None, None, Settings(), host)
    except PolicyError as error:
        say(str(error))
        return
    snapshot = Snapshot(policy, scanner.scan(policy, host, Disk()))
    for entry in entries:
        cited = f"`{remembered.SOURCE} {entry.kind} {entry.resource}`"
        found = (need := _need_of(entry)) and snapshot.decide(need)
        if notice := next((each for each in stack.notices if each.startswith(cited)), None):
            say(notice)
        elif found and found.effect is Effect.DENY:
            say(f"the policy still denies {entry.resource} ({found.rule})")
        elif found and found.reason == "http_rule" and found.effect is Effect.ASK:
            say(f"the policy still asks about {entry.resource} ({found.rule})")
        elif entry.kind is Kind.REGISTRY and not _has_login(policy, entry):
            say(f"your npm and pip settings have no login for {entry.resource} that can be used")


def _has_login(policy: Policy, entry: Entry) -> bool:
    named = hosts.HostRules([entry.resource])
    return policy.has_open_network or any(named.match(*r.endpoint) for r in policy.credentials)


def _need_of(entry: Entry) -> Need | None:
    """Return a need that the entry is meant to allow, or None for a wildcard or a range."""
    if entry.kind in remembered.PATH_KINDS:
        capability = Capability.CONNECT if entry.kind is Kind.SOCKET else Capability(entry.kind)
        return PathNeed(capability, entry.resource)
    if entry.kind is Kind.HTTP:
        return _request(entry.resource)
    if entry.kind is Kind.GIT:
        rule = remembered.git_rule(entry)
        ref = "".join(BRANCHES + branch.replace("*", "x") for branch in rule.push)
        return GitNeed(Remote.parse(rule.remote), ref)
    try:
        return HostNeed(hosts.endpoint(*hosts.parse_endpoint(entry.resource)))
    except ValueError:
        return None
