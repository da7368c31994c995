"""The flags that choose a policy, which several subcommands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from stockade.backends import registry
from stockade.policy import devices
from stockade.policy.loading import build
from stockade.policy.loading.layers import Stack
from stockade.policy.loading.source import RootSource
from stockade.policy.model import Policy
from stockade.policy.profiles import Approval, Profile
from stockade.policy.rules.git import GitRule
from stockade.policy.rules.http import HttpRule, download_rule
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import from_keywords

F = TypeVar("F", bound=Callable[..., Any])

_SHORTHANDS = {
    "readonly": Profile.READ_ONLY,
    "workspace_edit": Profile.WORKSPACE_EDIT,
    "full_access": Profile.FULL_ACCESS,
}
_ANY_PATH = click.Path(readable=False)


def _completing(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda _, __, typed: [str(word) for word in words if word.startswith(typed)]


_OPTIONS = (
    click.option("--cwd", type=_ANY_PATH, metavar="DIR", help="The workspace.  [default: .]"),
    click.option("--policy", type=_ANY_PATH, metavar="FILE", help="A policy file."),
    click.option(
        "--profile",
        metavar="NAME",
        shell_complete=_completing(*Profile),
        help="A built-in profile, or one of the policy's.",
    ),
    click.option("--readonly", is_flag=True, help="Allow reading, and nothing else."),
    click.option("--workspace-edit", is_flag=True, help="Allow edits; ask for each command."),
    click.option("--full-access", is_flag=True, help="Guard against accidents only."),
    click.option(
        "--approval",
        type=click.Choice([approval.value for approval in Approval]),
        help="Whether to ask for what is out of scope.",
    ),
    click.option("--read", multiple=True, type=_ANY_PATH, help="Also allow reading this."),
    click.option("--write", multiple=True, type=_ANY_PATH, help="Also allow writing this."),
    click.option("--allow-host", multiple=True, metavar="HOST[:PORT]", help="Allow this host."),
    click.option(
        "--download-host",
        multiple=True,
        metavar="HOST[:PORT]",
        help="Allow only GET and HEAD requests to this host.",
    ),
    click.option(
        "--allow-socket", multiple=True, type=_ANY_PATH, help="Allow connecting to this socket."
    ),
    click.option(
        "--device",
        multiple=True,
        metavar="NAME",
        shell_complete=_completing(*devices.NAMES),
        help="Allow this device: gpu, gpu:N, kvm, or a path under /dev.",
    ),
    click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Pass on or set a variable."),
    click.option(
        "--explain", is_flag=True, help="Also name what a command could not read; slower."
    ),
    click.option(
        "--history/--no-history",
        default=None,
        help="Record what changes, so that it can be undone.",
    ),
    click.option(
        "--backend",
        default="auto",
        metavar="NAME",
        shell_complete=_completing("auto", *registry.BUILT_IN),
        help=f"One of auto, {', '.join(registry.BUILT_IN)}, or an installed one.",
    ),
    click.option("--image", metavar="NAME|PATH", help="Run commands in this image."),
    click.option("--root", is_flag=True, help="Make commands user 0 inside the sandbox."),
    click.option(
        "--keep-processes", is_flag=True, help="Keep background processes until the session ends."
    ),
    click.option("--timeout", type=float, metavar="SECONDS", help="Stop a command after this."),
    click.option("--memory", metavar="SIZE", help="A command's memory limit, such as 4G."),
    click.option("--processes", type=int, metavar="N", help="A command's limit on processes."),
)


def policy_options(function: F) -> F:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def source_of(flags: dict[str, Any]) -> RootSource:
    """Return what the flags stand for, from which every subcommand makes its policy.

    Besides the parsed flags, `flags` may hold `rules`, for `http` and `git`, that no flag can give.
    """
    profiles = {f"--{flag.replace('_', '-')}": p for flag, p in _SHORTHANDS.items() if flags[flag]}
    if flags["profile"] is not None:
        profiles["--profile"] = flags["profile"]
    if len(profiles) > 1:
        raise click.UsageError(f"{' and '.join(profiles)} conflict; choose one profile.")
    limits = {k: flags[k] for k in ("timeout", "memory", "processes") if flags[k] is not None}
    rules = (*map(download_rule, flags["download_host"]), *flags.get("rules", ()))
    keywords = {
        "approval": flags["approval"],
        "read": [anchored(path) for path in flags["read"]] or None,
        "write": [anchored(path) for path in flags["write"]] or None,
        "hosts": flags["allow_host"] or None,
        "http": [rule for rule in rules if isinstance(rule, HttpRule)] or None,
        "git": [rule for rule in rules if isinstance(rule, GitRule)] or None,
        "sockets": [anchored(path) for path in flags["allow_socket"]] or None,
        "devices": flags["device"] or None,
        "observe": "reads" if flags["explain"] else None,
        "history": flags["history"],
        "env": flags["env"] or None,
        "image": flags["image"],
        "root": flags["root"] or None,
        "keep_processes": flags["keep_processes"] or None,
        "limits": limits or None,
    }
    return RootSource(
        HostEnvironment.current(),
        workspace="." if flags["cwd"] is None else flags["cwd"],
        profile=next(iter(profiles.values()), None),
        settings={key: value for key, value in keywords.items() if value is not None},
        policy=flags["policy"],
        is_temporary=False,
        are_flags=True,
        agent=flags.get("agent"),
        has_history=bool(flags.get("agent") or flags.get("has_history")),
    )


def load_policy(flags: dict[str, Any], host: HostEnvironment) -> tuple[Policy, Stack]:
    source = source_of(flags)
    keywords = from_keywords(source.settings)
    return build.load(
        source.workspace,
        source.profile,
        flags["policy"],
        keywords,
        host,
        are_flags=True,
        agent=source.agent,
        has_history=source.has_history,
    )


def anchored(path: str) -> str:
    """A path on the command line is where the shell would look for it."""
    return path if not path or path.startswith(("/", "~")) else f"{os.getcwd()}/{path}"
