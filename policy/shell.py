"""Splits a command into the parts that rules are matched against."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

Command = str | tuple[str, ...]

_MAX_NESTING = 16
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash"})

# Programs that run the rest of their arguments: their options that take a value, how many other
# arguments come before the command, and whether it then runs just as it would have alone.
_WRAPPERS: dict[str, tuple[str, int, bool]] = {
    "env": ("-u --unset -C --chdir -a --argv0", 0, True),
    "timeout": ("-k --kill-after -s --signal", 1, True),
    "nice": ("-n --adjustment", 0, True),
    "nohup": ("", 0, True),
    "time": ("-f --format -o --output", 0, True),
    "stdbuf": ("-i -o -e --input --output --error", 0, True),
    "setsid": ("", 0, True),
    "command": ("", 0, True),
    "builtin": ("", 0, True),
    "exec": ("-a", 0, True),
    "coproc": ("", 0, False),
    "busybox": ("", 0, False),
    "ionice": ("-c --class -n --classdata", 0, False),
    "taskset": ("", 1, False),
    "flock": ("-w --timeout -E --conflict-exit-code", 1, False),
    "sudo": ("-u --user -g --group -C -D --chdir -h -p -R -T -U", 0, False),
    "doas": ("-u -C", 0, False),
    "xargs": ("-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs", 0, False),
}

# Syntax and builtins after which a name may no longer mean the program that it meant before.
_REBINDING_SYNTAX = frozenset(
    {"variable_assignment", "declaration_command", "unset_command", "function_definition"}
    | {"for_statement", "c_style_for_statement", "arithmetic_expansion"}
)
_REBINDING_BUILTINS = frozenset(
    {"alias", "hash", "source", ".", "eval", "read", "readarray", "mapfile", "enable", "trap"}
    | {"export", "declare", "typeset", "local", "readonly", "unset", "let", "getopts", "set"}
)


class Part(Struct, frozen=True):
    """One program that a command would start."""

    words: tuple[str, ...]
    """Up to the first that is only known when the command runs."""
    is_whole: bool = True
    is_plain: bool = True
    """Whether nothing in the command changes which program the name stands for."""
    is_wrapper: bool = False
    """It only starts another of the parts, and so needs no allow rule of its own."""


_UNKNOWN = Part((), is_whole=False, is_plain=False)


@functools.lru_cache(maxsize=256)
def parts(command: Command) -> tuple[Part, ...]:
    found = list(_of_line(command, 0) if isinstance(command, str) else _of_words(command, True, 0))
    if all(part.is_plain for part in found):
        return tuple(found)
    return tuple(Part(part.words, part.is_whole, False, part.is_wrapper) for part in found)


_REBINDS = Part((), is_plain=False, is_wrapper=True)


@functools.cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _of_line(line: str, nesting: int) -> Iterator[Part]:
    # The parser takes a continued line for two words, where the shell joins them.
    if re.search(r"[^\s\\]\\\n\S|\r", line):
        yield _UNKNOWN
    root = _parser().parse(line.encode(errors="replace")).root_node
    if root.has_error:
        yield _UNKNOWN
    pending = [root]
    while pending:
        node = pending.pop()
        kind = node.type
        if kind == "command":
            yield from _of_command(node, nesting)
        elif kind in _REBINDING_SYNTAX:
            yield _REBINDS
            if kind in ("declaration_command", "unset_command"):
                yield Part((_text(node.children[0]),), is_whole=False, is_plain=False)
        elif kind == "expansion" and "=" in _text(node):
            yield _REBINDS
        elif kind == "command_substitution" and re.match(r"(?s)`.*\\", _text(node)):
            yield _UNKNOWN  # backslashes nest these, which the parser does not follow
        elif kind in ("heredoc_body", "word", "regex") and _hides_substitution(node):
            yield _UNKNOWN
        pending += reversed(node.named_children)


def _hides_substitution(node: "Node") -> bool:
    """Whether the shell would run something in text that the parser did not look into."""
    if node.type == "heredoc_body" and node.parent:
        start = next((_text(c) for c in node.parent.children if c.type == "heredoc_start"), "")
        if set(start) & set("'\"\\"):
            return False
    text = re.sub(r"(?s)\\.", "", _text(node))
    return "`" in text or ("$(" in text and not node.named_children)


def _of_command(node: "Node", nesting: int) -> Iterator[Part]:
    name = node.child_by_field_name("name")
    pieces = [*(name.named_children if name else ()), *node.children_by_field_name("argument")]
    # In `git >log push`, the parser hands the last word to the redirection.
    holder: Node | None = node
    while holder and holder.end_byte == node.end_byte:
        holder = holder.parent
    if holder and holder.type == "redirected_statement":
        for redirect in holder.children_by_field_name("redirect"):
            if redirect.start_byte >= node.end_byte:
                pieces += redirect.children_by_field_name("destination")[1:]
                pieces += redirect.children_by_field_name("argument")
    words = []
    for piece in pieces:
        if (word := _literal(piece)) is None:
            break
        words.append(word)
    yield from _of_words(tuple(words), len(words) == len(pieces), nesting)


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def _literal(node: "Node") -> str | None:
    """A word's value, if the shell will not expand it."""
    kind, text = node.type, _text(node)
    if kind in ("word", "number") and not node.named_children:
        if re.search(r"[*?\[$]|^~", re.sub(r"(?s)\\.", "", text)):
            return None
        return re.sub(r"(?s)\\(.)", r"\1", text) if "\\" in text else text
    if kind == "raw_string":
        return text[1:-1]
    if kind == "string" and all(c.type == "string_content" for c in node.named_children):
        return re.sub(r'\\([$`"\\])|\\\n', lambda match: match[1] or "", text[1:-1])
    if kind == "concatenation" and not re.search(r"\{.*(,|\.\.).*\}", text):
        pieces = [_literal(child) for child in node.children]
        return None if None in pieces else "".join(filter(None, pieces))
    return None


def _of_words(words: tuple[str, ...], is_whole: bool, nesting: int) -> Iterator[Part]:
    if not words or nesting > _MAX_NESTING:
        yield _UNKNOWN
        return
    program = words[0].rpartition("/")[2]
    is_bare = words[0] in (program, f"/bin/{program}", f"/usr/bin/{program}")
    if program in _REBINDING_BUILTINS or words[:2] == ("printf", "-v"):
        yield _REBINDS
    if program in _SHELLS or program in ("eval", "trap"):
        inner = _script(program, words, is_whole, nesting + 1)
        yield Part(words, is_whole, is_wrapper=is_bare and bool(inner) and program in _SHELLS)
        yield from inner
    elif program in _WRAPPERS:
        inner = list(_wrapped(program, words, is_whole, nesting + 1))
        yield Part(words, is_whole, is_wrapper=is_bare and bool(inner) and _WRAPPERS[program][2])
        yield from inner
    else:
        yield Part(words, is_whole)
        for at, word in enumerate(words if program == "find" else ()):
            if word in ("-exec", "-execdir", "-ok", "-okdir"):
                rest = words[at + 1 :]
                known = next((i for i, w in enumerate(rest) if "{}" in w or w == ";"), len(rest))
                yield from _of_words(rest[:known], False, nesting + 1)


def _script(program: str, words: tuple[str, ...], is_whole: bool, nesting: int) -> list[Part]:
    """What a shell, `eval` or `trap` is given to run. Nothing for a script in a file."""
    if program in ("eval", "trap"):
        line = " ".join(words[1:] if program == "eval" else words[1:2])
        return list(_of_line(line, nesting)) if is_whole else [_UNKNOWN]
    at, flags = 1, ""
    while at < len(words) and words[at].startswith(("-", "+")):
        word = words[at]
        flags += "l" if word.startswith("--") and word != "--" else word
        at += 2 if re.fullmatch(r"[-+]\w*[oO]|--rcfile|--init-file", word) else 1
    if at >= len(words) or "s" in flags:
        return [] if words[1:] in (("--version",), ("--help",)) else [_UNKNOWN]  # from stdin
    if "c" not in flags:
        return [_UNKNOWN] if words[at].startswith(("/dev/", "/proc/")) else []
    reads_profile = [_REBINDS] if set(flags) & set("li") else []
    return [*_of_line(words[at], nesting), *reads_profile]


def _wrapped(program: str, words: tuple[str, ...], is_whole: bool, nesting: int) -> Iterator[Part]:
    options, positionals, _ = _WRAPPERS[program]
    at = 1
    while at < len(words) and (
        words[at].startswith("-") or (program == "env" and "=" in words[at])
    ):
        word = words[at]
        if program == "command" and word in ("-v", "-V"):
            return
        if program == "env":
            yield _REBINDS
            if re.match(r"-\w*S|--s", word):
                yield _UNKNOWN  # env splits the string by rules of its own
                return
        last_flag = word if word.startswith("--") else f"-{word[-1]}"
        takes_value = word.startswith("-") and last_flag in options.split()
        at += 2 if takes_value and (word == last_flag or f"-{word[1]}" not in options) else 1
    rest = words[at + positionals :]
    if rest[:1] and rest[0].startswith("-"):
        yield _UNKNOWN
    elif rest or not is_whole:
        yield from _of_words(rest, is_whole and program != "xargs", nesting)
