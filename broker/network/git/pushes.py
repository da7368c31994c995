"""Gets each ref of a push allowed, and words a refusal as the report that git expects.

A push is sent on whole or not at all, since its one pack holds the objects of every ref.
"""

import re

from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.git import pkt_lines
from stockade.broker.network.git.push_parser import Push
from stockade.broker.network.http_error import HttpError
from stockade.policy.needs import GitNeed
from stockade.policy.rules.git import Remote

MAX_REFS = 200
_MAX_REASON = 2000
_NOBODY_WAS_ASKED = ("no_reviewer", "approval_never")
# The starts of the push options by which a code host changes more than the refs that are pushed.
_REFUSED_OPTIONS = {
    "merge_request.auto_merge": "merges into another branch",  # GitLab
    "merge_request.merge_when_": "merges into another branch",
    "mr.auto_merge": "merges into another branch",
    "mr.merge_when_": "merges into another branch",
    "repo.": "changes the repository's settings",  # Gitea and Forgejo, which can make it public
}


async def refusals(
    push: Push, remote: Remote, connections: Connections, link: Connection
) -> dict[str, str]:
    """Obtain the need of each ref. Return the refs that were refused, with the reasons.

    Once a person has refused one, the rest are not asked for. If nobody could be asked, all are
    tried, so that the result names everything that the push lacks.
    """
    if objection := _objection(push):
        first = push.updates[0]
        connections.deny(GitNeed(remote, first.ref, first.is_deletion).resource, grantable=False)
        return {update.ref: objection for update in push.updates}
    refused = {}
    for update in push.updates:
        try:
            await connections.obtain(link, GitNeed(remote, update.ref, update.is_deletion))
        except HttpError as refusal:
            refused[update.ref] = str(refusal)
            if refusal.reason not in _NOBODY_WAS_ASKED:
                break
    return refused


def _objection(push: Push) -> str | None:
    """Return why a push is refused whatever its refs are, if it is."""
    if len(push.updates) > MAX_REFS:
        return f"One push may change at most {MAX_REFS} refs."
    for option in push.options:
        # GitLab skips leading dots, and strips the spaces round each part.
        plain = "".join(option.split()).lstrip(".").lower()
        for start, effect in _REFUSED_OPTIONS.items():
            if plain.startswith(start):
                return f"A push option that {effect} is not passed on."
    return None


def report(push: Push, refused: dict[str, str]) -> bytes | None:
    """Return a server's answer that rejects every ref, or None if the client asked for none."""
    if not push.capabilities & {"report-status", "report-status-v2"}:
        return None
    lines = ["unpack ok\n"]
    for update in push.updates:
        reason = refused.get(update.ref, "Another ref of this push was refused.")
        one_line = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", reason)[:_MAX_REASON]
        lines.append(f"ng {update.ref} stockade: {one_line}\n")
    encoded = (pkt_lines.encode(line.encode(errors="replace")) for line in lines)
    status = b"".join(encoded) + pkt_lines.FLUSH
    if "side-band-64k" in push.capabilities:
        return pkt_lines.on_side_band(status, pkt_lines.MAX_LINE)
    return status
