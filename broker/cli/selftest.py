"""`stockade selftest`."""

import json
import signal

import click
import msgspec
import trio
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from stockade.backends import registry
from stockade.broker.cli.streams import not_ignored, until_signalled
from stockade.broker.selftest.checks import CHECKS, RACE_TRIES
from stockade.broker.selftest.trial import Outcome, Report, prove
from stockade.policy.escaping import printable


@click.command("selftest")
@click.option(
    "--backend",
    "named",
    multiple=True,
    metavar="NAME",
    help="Test this backend, or the one that `auto` takes. Repeatable. The default is all.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option(
    "--race-tries",
    type=click.IntRange(min=500),
    default=RACE_TRIES,
    show_default=True,
    metavar="N",
    help="How often each race is tried. Lower it on a very slow machine.",
)
@click.option("--root", is_flag=True, help="Try the checks with commands that are root.")
def command(named: tuple[str, ...], as_json: bool, race_tries: int, root: bool) -> int:
    """Prove what this machine enforces, by trying.

    It tries forbidden and ordinary things on scratch files, listeners and processes of its own.
    Exits 1 if a check fails, if a named backend cannot run, or if none can.
    """
    reports: list[Report] = []

    async def prove_all() -> None:
        for name in dict.fromkeys(named or registry.names()):
            reports.append(await _with_progress(name, race_tries, root))

    heeded = not_ignored(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) or [signal.SIGTERM]
    if number := trio.run(until_signalled, prove_all, *heeded):
        return 128 + number
    counted = [report for report in reports if report.available or named]
    passed = bool(counted) and all(report.passed for report in counted)
    if as_json:
        backends = msgspec.to_builtins(reports)
        checks = [check for backend in backends for check in backend.pop("checks")]
        click.echo(json.dumps({"passed": passed, "backends": backends, "checks": checks}, indent=2))
    else:
        _show(reports)
    return 0 if passed else 1


async def _with_progress(name: str, race_tries: int, root: bool) -> Report:
    console = Console(stderr=True)
    if not console.is_terminal:
        click.echo(f"Trying {len(CHECKS)} checks on {printable(name)}", err=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(printable(name)), total=len(CHECKS))
        return await prove(
            name, on_outcome=lambda _: bar.advance(task), race_tries=race_tries, root=root
        )


def _cell(outcome: Outcome | None) -> Text:
    """Return a verdict in colour, or a dash for a race that the backend was not given."""
    return (
        Text(outcome.verdict, "green" if outcome.passed else "bold red") if outcome else Text("-")
    )


def _show(reports: list[Report]) -> None:
    if ran := [report for report in reports if report.available]:
        table = Table("", "check", *(escape(report.name) for report in ran))
        group = ""
        columns = [{each.name: each for each in report.checks} for report in ran]
        for name, first in max(columns, key=len).items():
            last, group = group, (first.protection or "ordinary work").replace("_", " ")
            if group != last:
                table.add_section()
            cells = (_cell(column.get(name)) for column in columns)
            table.add_row(group if group != last else "", name, *cells)
        Console().print(table)
    for report in reports:
        failed = [outcome for outcome in report.checks if not outcome.passed]
        for outcome in failed:
            click.echo(printable(f"{report.name}, {outcome.name}: {outcome.detail}"))
        total = len(report.checks)
        summary = f"{total - len(failed)} of {total} checks passed."
        click.echo(printable(f"{report.name}: {summary if report.available else report.reason}"))
    if not ran:
        click.echo("No backend could run, so nothing was tested.")
