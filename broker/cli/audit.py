"""`stockade audit`."""

import json
import time
from collections import deque
from typing import Any

import click

from stockade.broker.audit import reading
from stockade.policy.escaping import printable
from stockade.policy.scan.environment import HostEnvironment

_SHOWN = ("effect", "answer", "status", "scope", "capability", "resource", "name", "reason")


@click.group("audit", invoke_without_command=True)
@click.option("--last", default=50, type=click.IntRange(0), help="How many records; 0 for all.")
@click.option("--json", "as_json", is_flag=True, help="Print them whole, one to a line.")
@click.pass_context
def command(context: click.Context, last: int, as_json: bool) -> None:
    """Show the audit log."""
    if context.invoked_subcommand is None:
        records = reading.records(HostEnvironment.current().state)
        for record in deque(records, maxlen=last) if last else records:
            click.echo(json.dumps(record) if as_json else printable(_line(record)))


def _line(record: dict[str, Any]) -> str:
    try:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(float(record["time"])))
        words = [str(record[key]) for key in _SHOWN if record.get(key)]
        words += ["(download only)"] if record.get("download_only") else []
        words += [f"-> {record['renamed_to']}"] if record.get("renamed_to") else []
        words += (f"[{d['kind']} {d['resource']}]" for d in record.get("denials", ()))
        return f"{when}  {record['id']}  {record['event']:10}{' '.join(words)}"
    except (KeyError, TypeError, ValueError, OverflowError, OSError, RecursionError):
        return "(a damaged record; run `stockade audit verify`)"


@command.command()
def verify() -> int:
    """Check that no line was altered or removed. Exits 1 if one was."""
    count, problems = reading.verify(HostEnvironment.current().state)
    for problem in problems:
        click.echo(printable(problem))
    click.echo(f"{count} records, {f'{len(problems)} problems' if problems else 'all sound'}.")
    return 1 if problems else 0
