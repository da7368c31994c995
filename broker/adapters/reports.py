"""Some frameworks take only output and an exit code, so the rest of a result goes in as text."""

from stockade.broker.result import Result, Status
from stockade.broker.terminal.exit_codes import status_of
from stockade.policy.escaping import printable


def exit_code(result: Result) -> int:
    """Return the status that a shell would give for a command's result."""
    return status_of(result.status, result.signal, result.exit_code)


def remarks(result: Result) -> str:
    """Return what Stockade has to say of a command, as lines to put after its output."""
    said = [*result.notices]
    if result.status is Status.BLOCKED or result.reason not in ("exited", "signalled"):
        said.append(result.message)
    return "".join(f"\nstockade: {printable(line)}" for line in said)
