"""Says whose each of a checkpoint's changes is. inotify and the disk do not tell who made one."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence

from stockade.broker.history import timeline
from stockade.broker.history.nodes import Change, is_closed, is_within
from stockade.broker.history.presence import Actor, ActorKind, Other
from stockade.broker.history.store import Store

_AFTER_A_KILL = 3.0  # seconds for which a change may still be a killed session's

Claims = Sequence[tuple[Actor, str]]
"""The file actions that are under way, each with a path that it writes."""


def shared_out(
    store: Store,
    changes: Mapping[str, Change],
    times: Mapping[str, float],
    own: Actor | None,
    claims: Claims,
    others: Sequence[Other],
) -> Iterator[tuple[Actor, dict[str, Change]]]:
    """Yield each maker with its changes. `times` has the change time of what is still there.

    1. What shows only now that a folder has been opened belongs to whoever closed it.
    2. An action that never got its checkpoint has the deletions, and all from when it still ran.
    3. A file action has the paths that it names, even if another action ends before it.
    4. The rest is this session's action's, or else that of another session's which can have run.
    5. Otherwise it is the person's.
    """
    rest = dict(changes)
    for folder, (old, new) in changes.items():
        if is_closed(old) and not is_closed(new):
            query = "steps.id = (SELECT max(step) FROM changes WHERE path = ?)"
            inside = [path for path in rest if path != folder and is_within(path, folder)]
            for step in timeline.steps(store, query, os.fsencode(folder)) if inside else ():
                yield step.actor, {path: rest.pop(path) for path in inside}
    for other in others:
        if not other.is_alive and other.doing.running:
            until = other.last_seen + _AFTER_A_KILL
            if theirs := [path for path in rest if times.get(path, 0) < until]:
                yield other.doing.running[-1], {path: rest.pop(path) for path in theirs}
    for actor, claimed in claims:
        if actor != own and (theirs := [path for path in rest if is_within(path, claimed)]):
            yield actor, {path: rest.pop(path) for path in theirs}
    if rest:
        active = (actor for other in others if other.is_alive for actor in other.doing.active())
        person = Actor(os.urandom(8).hex(), "", ActorKind.OUTSIDE, b"", time.time())
        yield own or max(active, key=lambda actor: actor.time, default=person), rest
