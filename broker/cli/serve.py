"""`stockade serve`."""

import signal
from typing import Any

import click
import trio

from stockade.broker.cli.options import policy_options, source_of
from stockade.broker.cli.streams import not_ignored, until_signalled
from stockade.broker.rpc import remote_review, transports
from stockade.broker.session import open_from
from stockade.policy.loading import environments


@click.command("serve")
@policy_options
@click.option(
    "--socket", "path", type=click.Path(readable=False), help="Listen here, and not on stdio."
)
@click.option("--temporary", is_flag=True, help="Make a workspace, and remove it at the end.")
@click.option("--seed", metavar="DIR", help="Fill the temporary workspace from this folder.")
@click.option("--workdir", metavar="PATH", help="Show the temporary workspace at this path.")
def command(
    path: str | None, temporary: bool, seed: str | None, workdir: str | None, **flags: Any
) -> None:
    """Serve actions over JSON-RPC 2.0, one message a line.

    The flags give the most that any client can have.
    """
    source = source_of(flags)
    if temporary and flags["cwd"] is not None:
        raise click.UsageError("--temporary and --cwd conflict; choose one workspace.")
    if seed is not None and not temporary:
        raise click.UsageError("--seed fills a temporary workspace; add --temporary.")
    source.is_temporary = temporary
    source.seed = None if seed is None else environments.seed(seed, source.host)
    if workdir is not None:
        source.settings = {**source.settings, "workdir": workdir}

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
