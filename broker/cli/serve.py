"""`stockade serve`."""

import signal
from typing import Any

import click
import trio

from stockade.broker.cli.options import policy_options, source_of
from stockade.broker.cli.streams import not_ignored, until_signalled
from stockade.broker.rpc import remote_review, transports
from stockade.broker.session import open_from


@click.command("serve")
@policy_options
@click.option(
    "--socket", "path", type=click.Path(readable=False), help="Listen here, and not on stdio."
)
def command(path: str | None, **flags: Any) -> None:
    """Serve actions over JSON-RPC 2.0, one message a line.

    The flags give the most that any client can have.
    """
    source = source_of(flags)

    async def serve() -> None:
        async with (
            open_from(source, flags["backend"]) as session,
            remote_review.offered(session, source.host),
        ):
            await session.offer_download_only()
            if path is None:
                await transports.serve_stdio(session)
            else:
                await transports.serve_socket(session, path)

    trio.run(until_signalled, serve, signal.SIGTERM, *not_ignored(signal.SIGINT, signal.SIGHUP))
