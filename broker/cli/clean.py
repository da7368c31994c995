"""`stockade clean`."""

import os
import time

import click

from stockade.broker.environments.images import stale as images
from stockade.broker.history import stale as histories
from stockade.broker.storage import folders
from stockade.broker.storage.home import stale
from stockade.broker.terminal.stdio import say
from stockade.policy.escaping import printable
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment

_DAY = 86400


@click.command("clean")
@click.argument("workspaces", nargs=-1, type=click.Path())
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@click.option(
    "--older-than",
    "days",
    default=30,
    show_default=True,
    type=click.IntRange(0),
    metavar="DAYS",
    help="How long a workspace or an image may go unused before it is stale; 0 for all.",
)
def command(workspaces: tuple[str, ...], dry_run: bool, days: int) -> int:
    """Show private homes and images, and remove the stale ones.

    A workspace's folders are its homes and its history.
    One is stale if its workspace or image is gone or has long been unused. With WORKSPACES, or the
    paths of images, remove only theirs, stale or not. One that a session is using always stays.
    """
    named = {filesystem.canonical(os.path.abspath(path)) for path in workspaces}
    host = HostEnvironment.current()
    found = [*stale.listing(host.cache), *histories.listing(host.state)]
    unpacked = images.listing(host.cache)
    known = {kept.workspace for kept in found} | {image.reference for image in unpacked}
    for path in sorted(named - known):
        say(f"nothing is kept for {path}")
    freed, left, status = _clean_images(host.cache, unpacked, named, days, dry_run)
    for kept in (kept for kept in found if not named or kept.workspace in named):
        size, age = folders.disk_usage([kept.folder]), (time.time() - kept.last_used) / _DAY
        reason = "it was named" if named else _why_stale(kept, age, days)
        if kept.is_in_use or not reason:
            outcome = "kept: in use" if kept.is_in_use else f"kept: last used {_ago(age)}"
        elif dry_run or (histories if kept.is_history else stale).remove(kept):
            outcome = f"{'would be removed' if dry_run else 'removed'}: {reason}"
        else:
            outcome, status = "kept: it could not be removed", 1
        is_kept = outcome.startswith("kept")
        freed, left = freed + size * (not is_kept), left + size * is_kept
        whose = (kept.workspace or kept.folder) + " (read-only sessions)" * kept.is_read_only
        whose += f" (agent {kept.agent})" if kept.agent else " (history)" * kept.is_history
        click.echo(f"{_amount(size):>10}  {printable(whose)}  {outcome}")
    click.echo(f"{_amount(freed)} {'would be ' * dry_run}freed, {_amount(left)} kept.")
    return status


def _clean_images(
    cache: str, found: list[images.Kept], named: set[str], days: int, dry_run: bool
) -> tuple[int, int, int]:
    """Show and remove images, and return the bytes freed, the bytes kept and the exit status."""
    judged = [(image, _why_image_goes(image, named, days)) for image in found]
    removed = "would be removed" if dry_run else "removed"
    counted: set[str] = set()
    keys: list[str] = []
    layers: list[str] = []
    lines, freed, left = [], 0, 0
    # A shared layer counts for the first image that has it, and those that stay come first.
    for image, reason in sorted(judged, key=lambda pair: bool(pair[1])):
        own, counted = image.layers - counted, counted | image.layers
        if named and image.reference not in named:
            continue
        size, age = folders.disk_usage(own), (time.time() - image.last_used) / _DAY
        if reason:
            keys, layers, freed = [*keys, image.key], [*layers, *own], freed + size
            outcome = f"{removed}: {reason}"
        else:
            left += size
            outcome = "kept: in use" if image.is_in_use else f"kept: last used {_ago(age)}"
        lines.append(f"{_amount(size):>10}  {printable(image.reference)} (image)  {outcome}")
    if not named and (unwanted := images.leftovers(cache, found)):
        layers, freed = layers + unwanted, freed + (size := folders.disk_usage(unwanted))
        lines.append(f"{_amount(size):>10}  layers of no image  {removed}")
    is_complete = dry_run or images.remove(cache, keys, layers)
    for line in lines:
        click.echo(line)
    if not is_complete:
        say(f"some layers in {printable(cache)}/images could not be removed")
    return freed, left, int(not is_complete)


def _why_image_goes(image: images.Kept, named: set[str], days: int) -> str | None:
    if image.is_in_use:
        return None
    if named:
        return "it was named" if image.reference in named else None
    if image.is_replaced:
        return "it has changed since"
    if os.path.isabs(image.reference) and not os.path.lexists(image.reference):
        return "the image is gone"
    age = (time.time() - image.last_used) / _DAY
    return f"last used {_ago(age)}" if age >= days else None


def _why_stale(kept: stale.Kept, age: float, days: int) -> str | None:
    if kept.workspace is None:
        return "this release does not use it"
    if not os.path.isdir(kept.workspace):
        return "the workspace is gone"
    return f"last used {_ago(age)}" if age >= days else None


def _ago(days: float) -> str:
    return "in the last day" if days < 1 else f"{days:.0f} day{'s' * (days >= 1.5)} ago"


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
