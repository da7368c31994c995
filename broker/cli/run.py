"""`stockade run`."""

import contextlib
import os
from typing import Any

import click
import trio

from stockade.backends.interface import Protection, Unavailable
from stockade.broker.cli import attended, streams
from stockade.broker.cli.options import policy_options
from stockade.broker.result import Result, Status, unavailable
from stockade.broker.session import Session
from stockade.broker.terminal.exit_codes import status_of
from stockade.broker.terminal.stdio import say
from stockade.policy.actions import Run
from stockade.policy.errors import PolicyError

_TRY_EXPLAIN = "if this works outside the sandbox, --explain names what it could not read"


@click.command("run", context_settings={"allow_interspersed_args": False})
@policy_options
@click.option("-c", "line", metavar="LINE", help="Run a shell line instead of ARGV.")
@click.option("--json", "as_json", is_flag=True, help="Print one result, with the output in it.")
@click.option("--suggest", is_flag=True, help="Print a policy file that allows what was blocked.")
@attended.options
@click.option(  # `entry` acts on it, before click is loaded
    "--connect",
    type=click.Path(readable=False),
    metavar="SOCKET",
    expose_value=False,
    help="Have a running `stockade serve` run it.",
)
@click.argument("argv", nargs=-1, type=click.UNPROCESSED)
def command(
    argv: tuple[str, ...],
    line: str | None,
    as_json: bool,
    suggest: bool,
    **flags: Any,
) -> int:
    """Run a command in the sandbox.

    Exits with the command's status, or 128+N for signal N, 124 for a timeout, 125 if Stockade
    refused or failed, 126 if the command was denied or is not executable, 127 if it was not found,
    137 if it was stopped at a limit.
    """
    if bool(argv) == (line is not None):
        raise click.UsageError("Give either a command after `--`, or a shell line with -c.")
    action = Run(argv if line is None else line)
    begun = trio.Event()
    try:
        result, may_explain = trio.run(_run, action, flags, as_json, suggest, begun)
    except OSError as error:
        if begun.is_set():
            raise
        result, may_explain = unavailable(error), False  # the event loop takes descriptors too
    except PolicyError as error:
        result, may_explain = Result(Status.INVALID, "invalid_policy", str(error)), False
    if as_json:
        import json

        click.echo(json.dumps(result.to_dict()))
    else:
        attended.tell_outcome(result)
        if may_explain:
            say(_TRY_EXPLAIN)
    if result.denials and result.backend and (suggest or not as_json):
        _advise(result, flags, with_lines=not as_json, with_file=suggest)
    return status_of(result.status, result.signal, result.exit_code)


def _advise(result: Result, flags: dict[str, Any], *, with_lines: bool, with_file: bool) -> None:
    from stockade.broker.cli import advice

    remedies = advice.remedies(result.denials, flags)
    for remedy in remedies if with_lines else ():
        say(remedy.line())
    hosts = [flag for remedy in remedies for flag in remedy.flags if flag[0] == "--allow-host"]
    if with_lines and len(hosts) > 1:
        say(f"to allow these hosts here from now on: {advice.as_command(hosts, flags['cwd'])}")
    if with_file:
        from stockade.broker.cli import suggestion

        try:
            click.echo(suggestion.policy_file(remedies, flags), err=True, nl=False)
        except PolicyError as error:
            say(f"No policy can be suggested. {error}")


async def _run(
    action: Run, flags: dict[str, Any], as_json: bool, suggest: bool, begun: trio.Event
) -> tuple[Result, bool]:
    """Return the result, and whether to tell the person that `--explain` may say more."""
    begun.set()
    async with contextlib.AsyncExitStack() as stack:
        try:
            session, console = await stack.enter_async_context(attended.session(flags))
            if suggest and not flags["explain"] and await _can_watch_reads(session):
                await session.set_policy(observe="reads")
        except (OSError, Unavailable) as error:
            return unavailable(error), False
        result = await streams.run_attached(session, action, console, stream_output=not as_json)
        is_unexplained = result.status is Status.FAILED and 0 < (result.exit_code or 0) < 128
        is_wanted = os.isatty(2) and not (as_json or suggest or flags["explain"])
        return result, is_unexplained and is_wanted and await _can_watch_reads(session)


async def _can_watch_reads(session: Session) -> bool:
    """Return whether the backend traps calls, without which it would refuse `--explain`."""
    try:
        return Protection.PREVENTS_CREATION not in await session.missing_protections()
    except Unavailable:
        return False
