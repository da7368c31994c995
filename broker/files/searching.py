"""Carries out Search in the broker, where ripgrep cannot be used. Both give the same results."""

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Generator, Mapping
from typing import Any

import trio

from stockade.broker import piecewise
from stockade.broker.files import globs, handles
from stockade.broker.files.excerpts import Span, excerpt, is_partial
from stockade.broker.files.failure import Failure
from stockade.broker.files.globs import IgnoreRule
from stockade.broker.files.view import Location, View
from stockade.broker.result import Match, Result, Status
from stockade.broker.storage.folders import parent_of
from stockade.broker.validation import Invalid
from stockade.policy import paths
from stockade.policy.access import Widening
from stockade.policy.actions import Search
from stockade.policy.scan import filesystem

MAX_FILE_BYTES = 16 << 20
_PARTIAL = "A long line is shown only around its first match, and … marks what was left out."
_UNICODE_CLASSES = {"w": r"\pL\pM\p{Nd}\p{Nl}\p{Pc}", "d": r"\p{Nd}", "s": r"\s\v\x85\pZ"}
_TOKEN = r"(?s)\\.|\[:\^?\w+:\]|\[\^?\]?|\]"


def compile_pattern(action: Search) -> Any:
    """Compile the pattern with RE2, which matches in linear time, or raise Invalid.

    The classes of word, digit and space characters are widened to Unicode, as ripgrep's are.
    """
    import re2

    in_class = False

    def widened(token: re.Match[str]) -> str:
        nonlocal in_class
        text = token[0]
        members = _UNICODE_CLASSES.get(text[1].lower()) if text[0] == "\\" else None
        if members is None:
            if text[0] != "\\" and not text.startswith("[:"):
                in_class = text != "]"
            return text
        if in_class:
            return members if text[1].islower() else text
        return f"[{'' if text[1].islower() else '^'}{members}]"

    options = re2.Options()
    options.log_errors, options.case_sensitive = False, not action.ignore_case
    source = (
        re2.escape(action.pattern) if action.literal else re.sub(_TOKEN, widened, action.pattern)
    )
    try:
        return re2.compile(f"(?m){source}".encode(), options)
    except (re2.error, UnicodeError) as error:
        cause = os.fsdecode(error.args[0])
        raise Invalid("pattern", f"is no regular expression ({cause}); or set `literal`") from None


def matches_in(
    shown: str, lines: Mapping[int, bytes], hits: Mapping[int, Span], context: int
) -> list[Match]:
    """Return a Match for each line number in `hits`, with its context from `lines`."""

    def texts(numbers: range) -> tuple[str, ...]:
        return tuple(excerpt(lines[number]) for number in numbers if number in lines)

    return [
        Match(
            shown,
            n,
            excerpt(lines[n], span),
            texts(range(n - context, n)),
            texts(range(n + 1, n + context + 1)),
        )
        for n, span in hits.items()
    ]


def as_result(matches: list[Match], limit: int) -> Result:
    """Return the first `limit` matches. It is `truncated` if it lacks a match or part of a line."""
    result = Result(Status.OK, "done", f"{len(matches)} matches.", matches=matches[:limit])
    if len(matches) > limit:
        result.truncated = 1
        result.message = (
            f"Only the first {limit} matches are shown; narrow the search, or raise `limit`."
        )
    if any(is_partial(text) for m in matches[:limit] for text in (*m.before, m.text, *m.after)):
        result.truncated = 1
        result.notices.append(_PARTIAL)
    return result


def search(view: View, top: Location, action: Search, pattern: Any, granted: Widening) -> Result:
    """Search a file or a folder that was allowed, skipping what is ignored or may not be read."""
    wanted = globs.matcher(action.glob)

    def rules_in(place: Location) -> list[IgnoreRule]:
        file = place.below(".gitignore")
        with contextlib.suppress(OSError, Failure), parent_of(file.real) as (folder, name):
            text = os.fsdecode(_content(view, file, folder, name, granted))
            return globs.ignore_rules(place.seen.rstrip("/") + "/", text)
        return []

    def walk(folder: int, prefix: str, rules: list[IgnoreRule]) -> Generator[Match, None, None]:
        entries = handles.entries(folder)
        if any(entry.name == ".gitignore" for entry in entries):
            rules = rules_in(top.below(prefix)) + rules
        for entry in entries:
            trio.from_thread.check_cancelled()
            relative, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            place = top.below(relative)
            if entry.name == ".git" or globs.is_ignored(place.seen, is_folder, rules):
                continue
            try:
                if not is_folder:
                    if entry.is_file(follow_symlinks=False) and wanted(relative):
                        yield from in_file(place, folder, entry.name)
                elif view.may_read(place, granted, entry.stat(follow_symlinks=False)):
                    with handles.open_folder(folder, entry.name) as inner:
                        yield from walk(inner, relative + "/", rules)
            except Failure:
                continue  # it is no text
            except OSError as error:  # it has gone, or is closed
                if error.errno in filesystem.EXHAUSTED:
                    raise

    def in_file(place: Location, folder: int, name: str) -> list[Match]:
        content = piecewise.with_lf(_content(view, place, folder, name, granted))
        if not content or not (is_anchored or pattern.search(content)):
            return []
        lines: dict[int, bytes] = {}
        hits: dict[int, Span] = {}
        for number, line in enumerate(io.BytesIO(content), 1):
            trio.from_thread.check_cancelled()
            lines[number] = line
            if number - action.context - 1 > next(reversed(hits), -action.context) + action.context:
                lines.pop(number - action.context - 1, None)  # it is no match's context
            if len(hits) <= action.limit and (found := pattern.search(line.removesuffix(b"\n"))):
                hits[number] = found.span()
            elif len(hits) > action.limit and number > next(reversed(hits)) + action.context:
                break
        return matches_in(view.shown(place), lines, hits, action.context)

    is_anchored = "\\A" in action.pattern or "\\z" in action.pattern  # which hold for each line
    with parent_of(top.real) as (parent, name):
        try:
            opened = handles.open_folder(parent, name)
        except NotADirectoryError:
            return as_result(in_file(top, parent, name), action.limit)
    with opened as descriptor:
        ancestors = [view.locate(step) for step in paths.lineage(top.seen)][1:]
        inherited = [
            r for above in ancestors if view.may_read(above, granted) for r in rules_in(above)
        ]
        with contextlib.closing(walk(descriptor, "", inherited)) as found:
            return as_result(list(itertools.islice(found, action.limit + 1)), action.limit)


def _content(view: View, place: Location, folder: int, name: str, granted: Widening) -> bytes:
    """Return a file's text as UTF-8, or nothing if the policy hides it.

    A byte order mark selects the encoding, as in ripgrep. Raise Failure for a binary or huge file.
    """
    file, status = handles.open_regular(folder, name)
    with file:
        if not view.may_read(place, granted, status):
            return b""
        if status.st_size > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES >> 20} MiB"
            raise Failure("too_large", f"is larger than the {limit} that are searched; use grep")
        content = handles.read_all(file, status, MAX_FILE_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    if b"\0" in content:
        raise Failure("binary_file", "is a binary file, and only text is searched")
    return content.removeprefix(codecs.BOM_UTF8)
