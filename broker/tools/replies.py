"""Writes the reply to a tool call, as text and as JSON values.

Some clients give a model the text and others the JSON. So both say the same, both fit in the size
limit, and the JSON leaves out what is empty.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.broker.result import Result, as_text, cut
from stockade.broker.shortening import byte_size, largest, shortened
from stockade.broker.tools.jobs import JobState

USUAL_LIMIT = 10_000
"""In bytes. Codex cuts the middle out of a reply of about 12,000."""
LEAST_LIMIT = 2_000

_OUTPUT_IN_AN_ENDING = 1000  # characters
_LEAST_OF_A_COMMAND = 80


class ToolReply(Struct, frozen=True):
    """What a call to a tool gave. Hand a model either `text` or `data`."""

    text: str
    data: dict[str, Any]
    """Plain values, ready for `json.dumps`. Fields that are empty are left out."""
    is_error: bool


def of_result(result: Result, limit: int, *, is_command: bool = False) -> ToolReply:
    """Return the reply for an action or a shell's line."""

    def make(room: int) -> ToolReply:
        part = cut(result, room)
        return ToolReply(as_text(part), _fields_of(part, is_command), not result.ok)

    return _fitted(make, limit)


def of_job(state: JobState, limit: int) -> ToolReply:
    """Return the reply for a job. Its `cursor` is the end of the output that fitted."""

    def make(room: int) -> ToolReply:
        text = state.text[:room]
        unread = len(state.text) - len(text)
        data: dict[str, Any] = {"job": state.job, "result": None, "cursor": state.cursor - unread}
        lines = [f"job {state.job}: running"]
        if state.result:
            ending = cut(state.result, min(room, _OUTPUT_IN_AN_ENDING))
            data["result"] = _fields_of(ending, is_command=True)
            lines = [f"job {state.job}: {as_text(replace(ending, stdout='', stderr=''))}"]
        if state.dropped:
            data["dropped"] = state.dropped
            lines.append(f"[{state.dropped} characters dropped]")
        if unread:
            data["unread"] = unread
            data["message"] = (
                f"{unread} more characters follow; `job_read` goes on from here, or from a "
                f"`cursor` up to {state.cursor}."
            )
            lines.append(f"[{data['message']}]")
        is_refused = bool(state.result and not state.result.backend)
        return ToolReply("\n".join((*lines, text)), data | {"text": text}, is_refused)

    return _fitted(make, limit)


def of_listing(jobs: list[dict[str, Any]], limit: int) -> ToolReply:
    """Return the reply for a list of jobs. If it is too long, old jobs that have ended go first."""

    def make(room: int) -> ToolReply:
        ranked = sorted(jobs, key=lambda job: job["running"])[::-1]
        kept = {job["job"] for job in ranked[: room // _LEAST_OF_A_COMMAND]}
        listed = [_with_short_command(job, room // len(kept)) for job in jobs if job["job"] in kept]
        data: dict[str, Any] = {"jobs": listed}
        if len(kept) < len(jobs):
            data["truncated"] = len(jobs) - len(kept)
        return ToolReply(_encoded(data).decode(), data, is_error=False)

    return _fitted(make, limit)


def _with_short_command(job: dict[str, Any], room: int) -> dict[str, Any]:
    command = job["command"]
    line = command if isinstance(command, str) else " ".join(map(str, command))
    return job if len(line) <= room else job | {"command": shortened(line, room)}


def _fitted(make: Callable[[int], ToolReply], limit: int) -> ToolReply:
    def fits(reply: ToolReply) -> bool:
        return max(byte_size(reply.text), len(_encoded(reply.data))) <= limit

    reply = largest(make, fits, 3 * limit)
    return replace(reply, data=json.loads(_encoded(reply.data)))


def _encoded(data: dict[str, Any]) -> bytes:
    """Return the JSON as clients write it, with a name's stray bytes spelt out as in the text."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return re.sub("[\ud800-\udfff]", lambda found: rf"\\u{ord(found[0]):x}", text).encode()


def _fields_of(result: Result, is_command: bool) -> dict[str, Any]:
    """Return the fields that say something. Those that programs index stay even if empty."""
    plain = result.to_dict()
    offset, can_ask = plain.pop("offset"), plain.pop("can_ask")
    always = ["exit_code", "stdout", "stderr"] if is_command else []
    always += ["next_offset"] if offset is not None else []
    always += (key for key in ("content", "data", "entries", "matches") if plain[key] is not None)
    fields = {key: _trimmed(value) for key, value in plain.items() if value or key in always}
    if not can_ask:
        fields["can_ask"] = False
    if result.content and (offset or result.truncated):
        fields["first_line"] = offset + 1
        fields["last_line"] = offset + 1 + result.content.count("\n", 0, -1)
    return fields


def _trimmed(value: Any) -> Any:
    """Round the measurements, and take the empty fields out of entries and matches."""
    if isinstance(value, float):
        return round(value, 3)
    if isinstance(value, list | tuple):
        return [_trimmed(item) for item in value]
    if isinstance(value, dict):
        optional = ("size", "hidden", "before", "after")
        return {
            key: _trimmed(item)
            for key, item in value.items()
            if item or key not in optional or (key, item) == ("size", 0)
        }
    return value
