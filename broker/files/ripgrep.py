"""Carries out Search with ripgrep, which runs in the sandbox like any command."""

import base64
import os
import re
from collections.abc import Awaitable, Callable

import msgspec
import trio
from msgspec import Struct

from stockade.broker.events import Sink, Stream
from stockade.broker.files import globs, searching
from stockade.broker.files.excerpts import Span
from stockade.broker.files.view import Location, View
from stockade.broker.result import Match, Result
from stockade.policy import paths
from stockade.policy.access import Widening
from stockade.policy.actions import Search
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem

Start = Callable[[list[str], str, Sink], Awaitable[Result]]

# ripgrep lists every match within a line, and its output is parsed on the Trio loop.
_MAX_MESSAGE_BYTES = 1 << 20
_MESSAGES_IN_A_TURN = 100
_OPTIONS = (
    *("--json", "--no-config", "--no-messages", "--crlf", "--hidden", "--glob=!.git"),
    *("--no-require-git", "--no-ignore-global", "--no-ignore-dot", "--no-ignore-exclude"),
)


class _Text(Struct):
    text: str | None = None
    bytes: str | None = None


def _raw(text: _Text) -> bytes:
    return base64.b64decode(text.bytes or "") if text.text is None else text.text.encode()


class _Submatch(Struct):
    start: int
    end: int


class _Data(Struct):
    path: _Text | None = None
    lines: _Text | None = None
    line_number: int = 0
    submatches: list[_Submatch] = []
    binary_offset: int | None = None


class _Message(Struct):
    type: str
    data: _Data


_decode = msgspec.json.Decoder(_Message).decode


def find(policy: Policy) -> str | None:
    """Return the path of a ripgrep on PATH that no command could have planted, or None."""
    for folder in dict(policy.env).get("PATH", "").split(":"):
        if folder.startswith("/") and os.access(f"{folder}/rg", os.X_OK):
            trail = filesystem.resolve(f"{folder}/rg")
            is_planted = policy.has_defaults and any(
                paths.nearest(s, policy.write) for s in trail.steps
            )
            if paths.nearest(trail.real, policy.system) and not is_planted:
                return trail.real
    return None


async def search(
    program: str, view: View, top: Location, action: Search, start: Start
) -> Result | None:
    """Search the folder `top`. Return None if ripgrep failed, so that the caller falls back."""
    pattern = action.pattern
    if not action.literal:  # RE2's word boundaries know only ASCII
        pattern = re.sub(
            r"\\.", lambda m: f"(?-u:{m[0]})" if m[0] in (r"\b", r"\B") else m[0], pattern
        )
    argv = [program, *_OPTIONS, f"--context={action.context}", f"--regexp={pattern}"]
    argv += ["--fixed-strings"] * action.literal + ["--ignore-case"] * action.ignore_case
    argv.append(f"--max-count={action.limit + 1 + action.context}")
    if action.glob and re.fullmatch(r"[\w*.-]+", action.glob):  # a --glob would beat .gitignore
        argv += [f"--type-add=wanted:{action.glob}", "--type=wanted"]
    # In parallel the order is by chance, which matters only if there are too many matches.
    for order in ([], ["--sort=path"]):
        collector = _Collector(view, top, action)
        ran = await start([*argv, *order, "--", "."], top.seen, collector.take)
        if not (collector.is_full or collector.is_complete):
            return ran if ran.status in ("timeout", "cancelled") else None
        if not collector.is_full:
            break
    return await trio.to_thread.run_sync(collector.result)


class _Collector:
    """Parses ripgrep's JSON output, and keeps the matches in files that the policy lets be read."""

    def __init__(self, view: View, top: Location, action: Search) -> None:
        self._view, self._top, self._action = view, top, action
        self._wanted = globs.matcher(action.glob)
        self._pending = bytearray()
        self._lines: dict[int, bytes] = {}
        self._hits: dict[int, Span] = {}
        self._count = 0
        self._held = 0
        """How many bytes of the present file ripgrep has sent."""
        self.files: dict[bytes, list[Match]] = {}
        self.is_full = self.is_complete = False

    async def take(self, stream: Stream, data: bytes) -> None:
        """Take a piece of output. Raising BrokenPipeError closes the pipe, which stops ripgrep."""
        if stream == "stdout" and not self.is_full:
            if len(self._pending) > _MAX_MESSAGE_BYTES:
                raise BrokenPipeError
            self._pending += data
            if b"\n" in data:
                *lines, self._pending = self._pending.split(b"\n")
                for number, line in enumerate(lines, 1):
                    self._see(_decode(line))
                    if not number % _MESSAGES_IN_A_TURN:
                        await trio.lowlevel.checkpoint()

    def result(self) -> Result:
        files = sorted(self.files.items(), key=lambda item: item[0].split(b"/"))
        return searching.as_result([m for _, found in files for m in found], self._action.limit)

    def _see(self, message: _Message) -> None:
        data = message.data
        if data.lines:
            self._lines[data.line_number] = line = _raw(data.lines)
            self._held += len(line)
            if self._held > searching.MAX_FILE_BYTES:  # the file will be passed over
                self._lines.clear()
            if message.type == "match":
                spans = ((found.start, found.end) for found in data.submatches)
                self._hits[data.line_number] = next(spans, (0, 0))
        elif message.type == "summary":
            self.is_complete = True
        elif message.type == "end" and data.path:
            if data.binary_offset is None and self._held <= searching.MAX_FILE_BYTES:
                self._keep(_raw(data.path).removeprefix(b"./"))
            self._lines, self._hits, self._held = {}, {}, 0
            if self._count > self._action.limit:
                self.is_full = True
                raise BrokenPipeError

    def _keep(self, name: bytes) -> None:
        relative = os.fsdecode(name)
        place = self._top.below(relative)
        try:
            status = os.lstat(place.real)
        except OSError:
            return
        if status.st_size > searching.MAX_FILE_BYTES:  # --max-filesize would stat every file
            return
        if self._wanted(relative) and self._view.may_read(place, Widening(), status):
            shown, context = self._view.shown(place), self._action.context
            self.files[name] = searching.matches_in(shown, self._lines, self._hits, context)
            self._count += len(self._hits)
