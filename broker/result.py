"""What every action gives back."""

import base64
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from stockade.backends import shortages
from stockade.backends.interface import Unavailable
from stockade.broker.shortening import byte_size, largest, leading, shortened, shortened_together
from stockade.policy.escaping import printable
from stockade.policy.messages import Reason

APPROVABLE = "it can be approved"
"""How the message of a blocked command ends, if an approval would allow what was stopped."""
BACKGROUND_ENDED = "Background processes were ended"
"""How the notice starts that a command left processes running, and that they were not kept."""
_NOBODY_TO_ASK = "the policy would have to allow it, as nobody can be asked"
_LEAST_OF_A_MESSAGE = 200  # characters
_NAMED = 4


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    BLOCKED = "blocked"
    DENIED = "denied"
    TIMEOUT = "timeout"
    LIMIT = "limit"
    CANCELLED = "cancelled"
    INVALID = "invalid"
    UNAVAILABLE = "unavailable"


class DenialKind(StrEnum):
    READ = "read"
    WRITE = "write"
    NETWORK = "network"


class Evidence(StrEnum):
    OBSERVED = "observed"
    INFERRED = "inferred"


class Denial(Struct, frozen=True, omit_defaults=True):
    """One thing that was stopped. If `grantable`, an approval would allow it."""

    kind: DenialKind
    resource: str
    evidence: Evidence
    grantable: bool
    folder: str | None = None
    """The folder that has to be approved, where `resource` alone would not be enough."""


class Usage(Struct, frozen=True):
    cpu_seconds: float
    peak_memory: int
    """In bytes."""


class EntryKind(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"
    OTHER = "other"


class Entry(Struct, frozen=True):
    path: str
    """Relative to the workspace where it lies in it."""
    kind: EntryKind
    size: int | None
    hidden: bool


class Match(Struct, frozen=True):
    path: str
    line: int
    """Counted from 1."""
    text: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


class ChangeKind(StrEnum):
    CREATED = "created"
    MODIFIED = "modified"
    DELETED = "deleted"


class Change(Struct, frozen=True):
    """A file, link or folder that has changed. For a folder, `modified` means its mode."""

    path: str
    """Relative to the workspace."""
    kind: ChangeKind


class Conflict(Struct, frozen=True):
    """A path that an undo could not put back."""

    path: str
    reason: str


class Checkpoint(Struct, frozen=True):
    """A state of the workspace, for `Session.diff` and `Session.restore`. Its `id` serves too."""

    id: str
    notices: tuple[str, ...] = ()
    """What the history cannot cover, and has not yet said."""


class Recorded(Struct, frozen=True):
    """One action in the history, or one of the steps of a long one."""

    id: str
    time: float
    kind: str
    """`command`, `file`, `undo`, or `outside` for what changed while no action ran."""
    text: str
    changes: list[Change]
    undone_by: str | None = None
    steps: "tuple[Recorded, ...]" = ()


class Timeline(Struct, frozen=True):
    entries: list[Recorded]
    """Newest first."""
    left_out: dict[str, str]
    """The paths that are not covered, each with a word for the reason."""


class HistoryError(ValueError):
    """The history is off or cannot be used, or has no such change. The message names the cause."""


class Result(Struct, dict=True):
    """The outcome of an action. Fields that another kind of action adds are None."""

    status: Status
    reason: Reason
    """A stable code."""
    message: str
    """One sentence that a person or a model can act on."""
    denials: list[Denial] = []
    notices: list[str] = []
    backend: str | None = None
    policy_version: str = ""
    duration: float = 0

    exit_code: int | None = None
    signal: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: int = 0
    """How many bytes of the output or the file were left out. For a list, 1 if there is more."""
    lossy: bool = False
    """Whether bytes that are not UTF-8 were replaced."""
    usage: Usage | None = None

    entries: list[Entry] | None = None
    content: str | None = None
    data: bytes | None = None
    digest: str | None = None
    """The SHA-256 of the whole file."""
    next_offset: int | None = None
    matches: list[Match] | None = None
    diff: str | None = None
    offset: int | None = None
    """How many lines of the file come before `content`, or how many bytes before `data`."""
    can_ask: bool = True
    """False if there are denials, and no reviewer who could be asked to approve them."""
    changes: list[Change] | None = None
    """What the action changed in the workspace, or None if the history is off."""
    change_id: str | None = None
    """The id by which those changes can be shown or undone."""
    conflicts: list[Conflict] | None = None

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    @property
    def stdout_bytes(self) -> bytes:
        """The bytes that `stdout` was decoded from. They are not in the JSON form."""
        return _bytes_of(self, "stdout")

    @property
    def stderr_bytes(self) -> bytes:
        """The bytes that `stderr` was decoded from. They are not in the JSON form."""
        return _bytes_of(self, "stderr")

    def __copy__(self) -> "Result":
        vars(copy := replace(self)).update(vars(self))
        return copy

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), astuple(self), vars(self) or None

    def for_model(self, limit: int = 20_000) -> str:
        """Return the result as text of at most `limit` characters, whatever its status.

        Long output loses its middle. A long file, list or search loses its end, and the first line
        says how to get the rest.
        """
        text = largest(
            lambda room: as_text(cut(self, room)), lambda text: len(text) <= limit, 3 * limit
        )
        return text[:limit]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


def keep_bytes(result: Result, stream: str, data: bytes) -> None:
    """Keep the bytes of a stream whose text has lost some. Any other text can be encoded again."""
    vars(result)[f"_{stream}_source"] = getattr(result, stream), data


def _bytes_of(result: Result, stream: str) -> bytes:
    text: str = getattr(result, stream)
    data: bytes
    decoded, data = vars(result).get(f"_{stream}_source", ("", b""))
    return data if decoded == text else text.encode(errors="replace")


class Stop(Struct, frozen=True):
    """Why the broker ended an action."""

    status: Status
    reason: Reason
    message: str

    def result(self) -> Result:
        """Return the result of an action that was stopped before it had done anything."""
        return Result(self.status, self.reason, self.message)

    def put_into(self, result: Result) -> None:
        """Overwrite a result's status, and keep its output."""
        result.status, result.reason, result.message = self.status, self.reason, self.message


CANCELLED = Stop(Status.CANCELLED, "cancelled", "The action was cancelled.")
SESSION_CLOSED = Stop(Status.CANCELLED, "session_closed", "The session was closed.")


def unavailable(why: Unavailable | OSError) -> Result:
    """Return the result of an action for which there was no sandbox, or no means to make one."""
    if not isinstance(why, Unavailable):
        why = Unavailable(f"the sandbox could not be prepared ({why})", shortages.remedy(why))
    return Result(Status.UNAVAILABLE, "unavailable", f"Nothing was run, as {why}.")


def note_nobody_to_ask(result: Result) -> None:
    """Take back a result's offer of an approval, which would send a model after it in vain."""
    result.can_ask = False
    if result.message.endswith(offer := f"{APPROVABLE}."):
        result.message = f"{result.message.removesuffix(offer)}{_NOBODY_TO_ASK}."


def cut(result: Result, room: int) -> Result:
    """Return a copy that has about `room` characters of what the action gave.

    Denials and notices each get a third as many. The message, `truncated` and `next_offset` are
    changed so that they are true of the copy.
    """
    copy = replace(result, message=shortened(result.message, max(room, _LEAST_OF_A_MESSAGE)))
    copy.denials = leading(result.denials, lambda denial: len(denial.resource), room // 3)
    copy.notices = leading(result.notices, len, room // 3)
    if missing := len(result.denials + result.notices) - len(copy.denials + copy.notices):
        copy.notices.append(f"{missing} more denials or notices are left out.")

    if result.changes:  # those in git's own folders go first
        ranked = sorted(result.changes, key=_is_of_git)
        copy.changes = leading(ranked, lambda change: len(change.path) + 30, room // 8)
        if len(copy.changes) < len(ranked):
            copy.changes = []
            copy.notices.append(
                shortened(f"changed: {summary_of(ranked)}", max(room, _LEAST_OF_A_MESSAGE))
            )
    if result.conflicts:
        copy.conflicts = leading(result.conflicts, lambda c: len(c.path + c.reason), room // 2)
    copy.stdout, copy.stderr = shortened_together((result.stdout, result.stderr), room)
    copy.diff = result.diff and shortened(result.diff, room)
    for whole, part in ((result.stdout, copy.stdout), (result.stderr, copy.stderr)):
        copy.truncated += max(byte_size(whole) - byte_size(part), whole != part)
    if result.content and len(result.content) > room:
        _cut_lines(copy, result.content, room)
    if result.data and len(result.data) > room:
        copy.data, copy.next_offset = result.data[:room], (result.offset or 0) + room
        copy.truncated += len(result.data) - room
        copy.message = f"{room} bytes are shown; go on with offset={copy.next_offset}."
    if result.entries:
        copy.entries = leading(result.entries, lambda entry: len(entry.path), room)
        _note_fewer(copy, len(copy.entries), len(result.entries), "entries", "`depth`")
    if result.matches:
        first = replace(result.matches[0], before=(), after=())
        first = replace(first, text=shortened(first.text, room))
        copy.matches = leading(result.matches, lambda match: len(_match_text(match)), room)
        _note_fewer(copy, len(copy.matches), len(result.matches), "matches", "`context`")
        if not copy.matches:
            copy.matches = [first]
            copy.message = "Only part of the first match fits; search with less `context`."
    return copy


def _cut_lines(result: Result, content: str, room: int) -> None:
    """Keep the whole lines that fit, or the start of the first line if that alone is too long."""
    offset = result.offset or 0
    if end := content.rfind("\n", 0, room) + 1:
        result.content, has_more = content[:end], True
        last = offset + result.content.count("\n")
        shown = f"Lines {offset + 1} to {last} are shown"
    else:
        result.content, last = content[:room], offset + 1
        has_more = result.next_offset is not None or "\n" in content[:-1]
        shown = f"Line {last} is cut after {room} characters, and `binary` can read the rest of it"
    result.truncated += byte_size(content) - byte_size(result.content)
    result.next_offset = last if has_more else None
    result.message = f"{shown}; go on with offset={last}." if has_more else f"{shown}."


def _note_fewer(result: Result, shown: int, found: int, what: str, setting: str) -> None:
    if shown < found:
        total = f"{found} or more" if result.truncated else found
        result.truncated = 1
        result.message = (
            f"Only the first {shown} of {total} {what} are shown; "
            f"narrow it down with `path`, `glob` or {setting}."
        )


def as_text(result: Result) -> str:
    """Write out all of a result for a model: its status first, and then what the action gave."""
    head = [f"[{result.status}] {result.message}"]
    head += (
        f"stopped: {denial.kind} {denial.resource} ({_approval_of(denial, result.can_ask)})"
        for denial in result.denials
    )
    head += (f"notice: {notice}" for notice in result.notices)
    head += (f"conflict: {each.path}: {each.reason}" for each in result.conflicts or ())
    head += [f"changed: {summary_of(result.changes)}"] if result.changes else []
    head += [f"change_id: {result.change_id}"] if result.change_id else []
    head += [f"digest: {result.digest}"] if result.digest else []
    return "\n".join((*map(printable, head), *_sections(result))).encode(errors="replace").decode()


def _is_of_git(change: Change) -> bool:
    return "/.git/" in f"/{change.path}"


def summary_of(changes: list[Change]) -> str:
    """Return a line that names the first few changes of each kind, and counts the rest."""
    parts, own = [], [change for change in changes if not _is_of_git(change)]
    for kind in ChangeKind:
        if names := [change.path for change in own if change.kind is kind]:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            parts.append(f"{kind} {', '.join(names[:_NAMED])}{more}")
    if in_git := len(changes) - len(own):
        parts.append(f"{in_git} in .git")
    return "; ".join(parts) or "nothing in the end"


def _approval_of(denial: Denial, can_ask: bool) -> str:
    if not denial.grantable:
        return "cannot be approved"
    if not can_ask:
        return "nobody can be asked"
    return f"can be approved as {denial.folder}" if denial.folder else "can be approved"


def _sections(result: Result) -> Iterator[str]:
    content = result.content
    if content and (result.offset or result.truncated):
        lines = enumerate(content.removesuffix("\n").split("\n"), (result.offset or 0) + 1)
        content = "".join(f"{number}\t{line}\n" for number, line in lines)
    yield from filter(None, (result.stdout, content, result.diff))
    if result.stderr:
        yield f"stderr:\n{result.stderr}"
    if result.data:
        yield f"base64:\n{base64.b64encode(result.data).decode()}"
    for entry in result.entries or ():
        slash = "/" * (entry.kind is EntryKind.FOLDER)
        yield printable(entry.path) + slash + " (hidden)" * entry.hidden
    yield from map(_match_text, result.matches or ())


def _match_text(match: Match) -> str:
    lines = enumerate((*match.before, match.text, *match.after), match.line - len(match.before))
    return "\n".join(
        f"{printable(match.path)}:{number}{':' if number == match.line else '-'}{text}"
        for number, text in lines
    )
