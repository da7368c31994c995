"""Loads a session's policy in a thread, since a large file would stall every other session."""

import contextlib
import os
from collections.abc import Callable

import trio

from stockade.policy.loading.source import Loaded, RootSource, Source
from stockade.policy.model import Policy
from stockade.policy.scan.tools import reading

_SMALL_FILE = 4096


async def load(source: Source, parent: Policy | None) -> Loaded:
    """Return the policy that a source gives, or raise PolicyError.

    A child's is made at once. It reads no file, and its parent's policy must not change meanwhile.
    """
    if parent:
        return source.load(parent)
    return await trio.to_thread.run_sync(
        lambda: _made_ready(source, source.load(None)), abandon_on_cancel=True
    )


async def load_first(
    source: Source, parent: Policy | None, make_workspace: Callable[[str], str]
) -> tuple[Source, Loaded]:
    """Return a new session's source and policy. A temporary one gets its workspace on the way."""
    if not (isinstance(root := source, RootSource) and root.is_temporary):
        return source, await load(source, parent)

    def load_temporary() -> tuple[Source, Loaded]:
        made, loaded = root.load_temporary(lambda at: trio.from_thread.run_sync(make_workspace, at))
        return made, _made_ready(made, loaded)

    return await trio.to_thread.run_sync(load_temporary)


def _made_ready(source: Source, loaded: Loaded) -> Loaded:
    """Fill the caches that the first command would otherwise fill on the event loop."""
    policy = loaded.policy
    policy.version, policy.command_rules, policy.inspects_any  # noqa: B018
    for each in reading.sources(source.host, policy.anchor):
        with contextlib.suppress(OSError):
            if os.path.getsize(each.path) > _SMALL_FILE:
                reading.read(each, source.host, (policy.anchor, *policy.write))
    return loaded
