"""Turns a validated Run into the Launch that is decided on and started."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stockade.broker import validation
from stockade.broker.authorization.authorizer import ActionRecord, Authorizer, Refused
from stockade.broker.result import Result, Status
from stockade.broker.storage.home.private import Homes
from stockade.policy import paths
from stockade.policy.actions import Run
from stockade.policy.escaping import printable
from stockade.policy.grants import Scope
from stockade.policy.model import Policy
from stockade.policy.needs import Capability, CommandNeed, HostNeed, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.relocation import rebased
from stockade.policy.scan import filesystem

SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
_ANY_SHELL = ("/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" -c "$0"')


class Launch(Struct, frozen=True):
    """A command in its final form."""

    record: ActionRecord
    needs: Sequence[Need]
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str] = {}
    timeout: float | None = None
    extras: Sequence[PathNeed | HostNeed] = ()
    """The needs that it named in `read`, `write` and `hosts`, which may widen its sandbox."""
    is_shell: bool = False
    """Whether it starts a persistent shell. Timeouts and denial reports then apply to each line,
    and not to the shell."""


def plan(action: Run, authorizer: Authorizer, homes: Homes, *, terminal: bool) -> Launch:
    """Resolve a command's paths, work out its needs, and give it an ActionRecord.

    Raises Invalid for a bad host, and Refused if the working folder is outside the roots.
    """
    policy, env = authorizer.policy, dict(action.env or {})
    relocation = homes.relocation

    def on_host(path: str) -> str:
        return relocation.in_workspace(path) if relocation and path.startswith("/") else path

    extras: list[PathNeed | HostNeed] = [
        validation.path_need(capability, on_host(str(entry)), policy.workspace, homes.host.home)
        for capability, entries in (
            (Capability.WRITE, action.write),
            (Capability.READ, action.read),
        )
        for entry in entries
    ]
    for entry in action.hosts:
        try:
            extras.append(HostNeed.parse(entry))
        except ValueError as error:
            problem = f"holds {entry!r}, which is no HOST[:PORT] ({error})"
            raise validation.Invalid("hosts", problem) from None
    command = action.command if isinstance(action.command, str) else tuple(map(str, action.command))
    needs = [CommandNeed(command, authorizer.digest(sorted(env.items())) if env else ""), *extras]
    cwd = policy.workspace
    if action.cwd is not None:
        cwd, is_private = _working_folder(str(action.cwd), policy, homes)
        is_asked_for = any(paths.within(cwd, need.resource) for need in extras)
        if not (is_private or is_asked_for) and (
            authorizer.decide(PathNeed(Capability.READ, cwd)).effect is not Effect.ALLOW
        ):
            message = f"The cwd {printable(cwd)} is outside the roots; name it in `read` to ask."
            refusal = Result(Status.DENIED, "cwd_outside_roots", message)
            authorizer.finish(authorizer.record("run", action, cwd).ticket, refusal)
            raise Refused(refusal)
    cwd = relocation.for_commands(cwd) if relocation else cwd
    if not terminal and "GIT_EDITOR" not in env and not policy.sets_git_editor:
        env["GIT_EDITOR"] = "true"  # a real one would wait for ever
    if terminal and "TERM" not in env and "TERM" not in dict(policy.env):
        env["TERM"] = "xterm"
    interpreter = _ANY_SHELL if policy.image else (SHELL, "-c")
    argv = (*interpreter, command) if isinstance(command, str) else command
    arguments = argv, cwd, env, action.stdin, action.read, action.write, action.hosts
    return Launch(
        authorizer.record("run", action, arguments), needs, argv, cwd, env, action.timeout, extras
    )


def as_shell(launch: Launch, env: Mapping[str, str]) -> Launch:
    """Return the Launch as one that opens a persistent shell with those extra variables.

    What is granted to a shell serves all of its lines, so it can be granted only for the session.
    """
    needs: list[Need] = [CommandNeed(SHELL, opens_shell=True), *launch.extras]
    if env:  # PROMPT_COMMAND or LD_PRELOAD runs code with no line at all
        needs.append(CommandNeed(("export", *(f"{name}={env[name]}" for name in sorted(env)))))
    record = replace(launch.record, scopes=(Scope.SESSION,))
    return replace(launch, record=record, needs=needs, is_shell=True)


def _working_folder(cwd: str, policy: Policy, homes: Homes) -> tuple[str, bool]:
    """Return the canonical path, and whether it is in a private folder or an image."""
    private = homes.private(policy)
    home = private.tilde if private else os.path.expanduser("~")
    spelled = paths.absolute(cwd, policy.workspace, home)
    if private is None:
        return filesystem.canonical(spelled), False
    moved = private.on_host({*policy.readable, *private.writable})
    if private.relocation:
        spelled = private.relocation.for_commands(spelled)
    seen = filesystem.resolve(spelled, lambda step: rebased(step, moved)).real
    if paths.within(path := rebased(seen, moved), policy.anchor):
        return path, False
    if policy.image and not paths.nearest(seen, policy.readable):
        return seen, True
    shadows = private.shadows if paths.SHADOWED else {}
    if paths.nearest(path, private.writable) or path in shadows:
        return path, True
    return path, bool(paths.nearest(path, shadows)) and not os.path.lexists(path)
