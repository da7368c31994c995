"""Splits a command into the parts that rules are matched against.

This runs on the event loop, and the parser holds the GIL, so the work is bounded. Whatever takes
time spends steps from a `_Budget`, and a command that uses them up is *unread*. Steps are counted
and not timed, so a command always gets the same answer.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from tree_sitter import Language, Node

Command = str | tuple[str, ...]

MAX_STEPS = 4000
"""A step is a few microseconds: a node of the syntax tree, some words, or a short run of text."""
_CHARACTERS_PER_STEP = 32
_STEPS_PER_PART = 3
_CHUNK = 256
"""The bytes that the parser reads at a time. On some lines it reads the same ones many times."""
_MAX_ROUNDS, _STEPS_PER_ROUND = 64, 10
"""A round is 100 of the parser's operations. A pipeline's time grows with their square."""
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
_ASSIGNING = {
    "expansion": re.compile("="),
    "compound_statement": re.compile(r"^\(\("),
    "test_command": re.compile(r"\w=|\+\+|--"),
}
_KEYWORDS = frozenset(
    {"!", "{", "}", "[[", "if", "then", "elif", "else", "fi", "case", "esac", "function"}
    | {"for", "select", "while", "until", "do", "done"}
)

# Text that the parser reads otherwise than the shell does.
_MISREAD = re.compile(
    r"""
      \S\\\n\S | \n\\\n         # a continued line that joins words, or that starts a command
    | [\r\f\v] | \\[ \t]\#      # these are no blanks to the shell
    | \{\w+\}[<>]               # a redirection that assigns a variable
    | \w\[[^][]*(\$\(|`)        # a subscript is evaluated even if it was quoted
    | @P\}                      # and so is a prompt
    """,
    re.VERBOSE,
)

# Most lines are only words, redirections and operators, which take no parser to tell apart.
_WORD = r"""(?>(?:[\w./:,+@%=-]++|'[^']*'|"[^"$`\\]*")+)"""
_SIMPLE_COMMAND = re.compile(
    rf" *([\w./-]++(?>(?: +(?![12]>){_WORD})*))"
    rf"(?>(?: +(?:2>&1|[12]?>>? *{_WORD}))*) *(&&|\|\|?|;|\n|\Z)"
)
_WORDS, _QUOTED = re.compile(_WORD), re.compile(r"""(['"])(.*?)\1""", re.DOTALL)


class Part(Struct, frozen=True, gc=False):
    """One program that a command would start."""

    words: tuple[str, ...]
    """Up to the first that is only known when the command runs."""
    is_whole: bool = True
    is_plain: bool = True
    """Whether nothing in the command changes which program the name stands for."""
    is_wrapper: bool = False
    """It only starts another of the parts, and so needs no allow rule of its own."""
    unread: str | None = None
    """For a command that is past the bound, all of its text, as `without_quoting` gives it."""


class _PastTheBound(Exception):
    pass


class _Budget:
    """The steps that are left for one command, with all that is nested in it."""

    def __init__(self) -> None:
        self.steps = MAX_STEPS

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise _PastTheBound


class _Source:
    """A line in UTF-8, whose text costs steps each time that it is looked at."""

    def __init__(self, line: str, budget: _Budget) -> None:
        self.data, self.budget = line.encode(errors="replace"), budget

    def text(self, node: "Node") -> str:
        data = self.data[node.start_byte : node.end_byte]
        self.budget.spend(len(data) // _CHUNK + data.count(b"\\") // 4)
        return data.decode(errors="replace")

    def unescaped(self, node: "Node") -> str:
        return re.sub(r"(?s)\\.", "", self.text(node))

    def parse(self) -> "Node":
        from tree_sitter import Parser

        budget, rounds = self.budget, itertools.count(1)

        def read(offset: int, _: object) -> bytes:
            budget.steps -= 2
            return self.data[offset : offset + _CHUNK] if budget.steps >= 0 else b""

        def must_stop(*_: object) -> bool:
            budget.steps -= _STEPS_PER_ROUND if next(rounds) <= _MAX_ROUNDS else MAX_STEPS
            return budget.steps < 0

        # The callbacks let other threads run, so a parser cannot be shared.
        try:
            root = Parser(_language()).parse(read, progress_callback=must_stop).root_node
        except ValueError:  # it was stopped
            raise _PastTheBound from None
        budget.spend(root.descendant_count * 2 // 3)  # the rest are punctuation
        return root


_UNKNOWN = Part((), is_whole=False, is_plain=False)


@functools.lru_cache(maxsize=256)
def parts(command: Command) -> tuple[Part, ...]:
    """Return each program that a line or an argument list would start, or one unread part."""
    try:
        if isinstance(command, str):
            found = list(_of_line(command, 0, _Budget()))
        else:
            found = list(_of_words(command, True, 0, _Budget()))
    except _PastTheBound:
        return (unread(command),)
    if all(part.is_plain for part in found):
        return tuple(found)
    return tuple(Part(part.words, part.is_whole, False, part.is_wrapper) for part in found)


def unread(command: Command) -> Part:
    """Return the part that stands for all of a command which is not taken apart."""
    text = command if isinstance(command, str) else " ".join(command)
    return Part((), is_whole=False, is_plain=False, unread=without_quoting(text))


def without_quoting(text: str) -> str:
    """Drop each character that the shell may drop from a word, at any depth of quoting."""
    data = text.encode(errors="replace").translate(None, b"'\"\\\n")
    return data.decode()


def rebinds(line: str) -> bool:
    """Whether, in a shell that has run this line, a name may stand for another program."""
    return not all(part.is_plain and part.words for part in parts(line))


_REBINDS = Part((), is_plain=False, is_wrapper=True)


@functools.cache
def _language() -> "Language":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())


def _of_line(line: str, nesting: int, budget: _Budget) -> Iterator[Part]:
    budget.spend(2 * len(line) // _CHARACTERS_PER_STEP)
    if _MISREAD.search(line):
        yield _UNKNOWN
    if (commands := _simple_commands(line, budget)) is None:
        yield from _parsed(_Source(line, budget), nesting)
    for words in commands or ():
        yield from _of_words(words, True, nesting, budget)


def _simple_commands(line: str, budget: _Budget) -> list[tuple[str, ...]] | None:
    """The words of each command, or None if the line needs the parser."""
    commands, at = [], 0
    while match := _SIMPLE_COMMAND.match(line, at):
        # Any more words than these are past the bound, so they are not looked for.
        found = itertools.islice(_WORDS.finditer(match[1]), 2 * budget.steps + 2)
        words = [word[0] for word in found]
        budget.spend(1 + len(words) // 2 + (match[1].count("'") + match[1].count('"')) // 4)
        if words[0] in _KEYWORDS or words[0] in _REBINDING_BUILTINS:
            break
        if "'" in match[1] or '"' in match[1]:
            words = [_QUOTED.sub(lambda quoted: quoted[2], word) for word in words]
        commands.append(tuple(words))
        if not match[2]:
            return commands
        at = match.end()
    return None


def _parsed(source: _Source, nesting: int) -> Iterator[Part]:
    root = source.parse()
    if root.has_error:
        yield _UNKNOWN
    # Each node comes with its holder, which is the nearest node around it that ends later.
    pending: list[tuple[Node, Node | None]] = [(root, None)]
    while pending:
        node, holder = pending.pop()
        kind, end = node.type, node.end_byte
        if kind == "command":
            yield from _of_command(node, holder, source, nesting)
        elif kind in _REBINDING_SYNTAX:
            yield _REBINDS
            if kind in ("declaration_command", "unset_command"):
                yield Part((source.text(node.children[0]),), is_whole=False, is_plain=False)
        elif kind in _ASSIGNING and _ASSIGNING[kind].search(source.text(node)):
            yield _REBINDS
        if _hides_command(node, kind, source):
            yield _UNKNOWN
        for child in reversed(node.named_children):
            pending.append((child, holder if child.end_byte == end else node))


def _hides_command(node: "Node", kind: str, source: _Source) -> bool:
    """Whether the shell could run something here that the parser did not see."""
    match kind:
        case "word" | "regex" | "extglob_pattern":
            return bool(re.search(r"^\n|`|[$<>]\(", source.unescaped(node)))
        case "command_substitution":  # backquotes can nest or follow each other
            return bool(re.match(r"(?s)`.*[\\`].", source.text(node)))
        case "expansion" | "arithmetic_expansion":  # single quotes need not quote in these
            return bool(re.search(r"'[^'`]*(`|\$\()", source.text(node)))
        case "test_command":  # between single brackets, these still end the command
            return node.children[0].type == "[" and _has_operator(node, ("|", "||", "&", "&&"))
        case "concatenation":  # empty backquotes join words across a blank
            return any(child.type == "``" for child in node.children)
        case "heredoc_redirect":
            return _misreads_heredoc(node, source)
    return False


def _has_operator(test: "Node", operators: tuple[str, ...]) -> bool:
    pending = list(test.children)
    while pending:
        node = pending.pop()
        if node.type in operators:
            return True
        pending += node.children if node.type.endswith("_expression") else ()
    return False


def _misreads_heredoc(node: "Node", source: _Source) -> bool:
    found = {child.type: child for child in node.children}
    if not found.keys() >= {"heredoc_start", "heredoc_body", "heredoc_end"}:
        return True
    start, body, end = (
        source.text(found["heredoc_start"]),
        found["heredoc_body"],
        found["heredoc_end"],
    )
    delimiter = re.sub(r"""['"\\]""", "", start)
    data = source.data
    first, last = data.rfind(b"\n", 0, body.start_byte) + 1, data.find(b"\n", end.end_byte)
    text = data[first : last if last >= 0 else None].decode(errors="replace")
    source.budget.spend(len(text) // _CHUNK + text.count("\n") // 16)
    lines = [line.lstrip("\t") if "<<-" in found else line for line in text.split("\n")]
    if lines.pop() != delimiter or delimiter in lines:
        return True
    if delimiter != start:
        return False  # quoted, so nothing in it is expanded
    seen = sum(
        source.unescaped(c).count("$(") for c in body.children if c.type != "heredoc_content"
    )
    return "`" in source.unescaped(body) or source.unescaped(body).count("$(") > seen


def _stray_arguments(redirect: "Node") -> list["Node"]:
    """In `git >log push`, the parser hands the last word to the redirection."""
    closes = any(child.type in (">&-", "<&-") for child in redirect.children)
    found = redirect.children_by_field_name("destination")[0 if closes else 1 :]
    found += redirect.children_by_field_name("argument")
    for inner in redirect.children_by_field_name("redirect"):
        found += _stray_arguments(inner)
    return found


def _of_command(
    node: "Node", holder: "Node | None", source: _Source, nesting: int
) -> Iterator[Part]:
    name = node.child_by_field_name("name")
    pieces = [*(name.named_children if name else ()), *node.children_by_field_name("argument")]
    if holder and holder.type == "redirected_statement":
        for redirect in holder.children_by_field_name("redirect"):
            if redirect.start_byte >= node.end_byte:
                pieces += _stray_arguments(redirect)
    words = []
    # The parser takes the descriptor of `0<file` for an argument.
    pieces = [
        p
        for p in pieces
        if p.type != "number" or not source.data.startswith((b"<", b">"), p.end_byte)
    ]
    source.budget.spend(2 * len(pieces))
    for piece in pieces:
        if (word := _literal(piece, source)) is None:
            break
        words.append(word)
    yield from _of_words(tuple(words), len(words) == len(pieces), nesting, source.budget)


def _literal(node: "Node", source: _Source) -> str | None:
    """A word's value, if the shell will not expand it."""
    kind, text = node.type, source.text(node)
    if kind in ("word", "number") and not node.named_children:
        if re.search(r"[*?\[$]|^~", re.sub(r"(?s)\\.", "", text)):
            return None
        return re.sub(r"(?s)\\(.)", r"\1", text) if "\\" in text else text
    if kind == "raw_string":
        return text[1:-1]
    if kind == "string" and all(c.type == "string_content" for c in node.named_children):
        return re.sub(r'\\([$`"\\])|\\\n', lambda match: match[1] or "", text[1:-1])
    if kind == "concatenation" and not ("{" in text and ("," in text or ".." in text)):
        pieces = [_literal(child, source) for child in node.children]
        return None if None in pieces else "".join(filter(None, pieces))
    return None


def _of_words(
    words: tuple[str, ...], is_whole: bool, nesting: int, budget: _Budget
) -> Iterator[Part]:
    budget.spend(_STEPS_PER_PART + len(words) // _CHARACTERS_PER_STEP)
    # After `time` or `!`, the parser takes a keyword or an assignment for a program.
    if not words or nesting > _MAX_NESTING or words[0] in _KEYWORDS or "=" in words[0]:
        yield _UNKNOWN
        return
    program = words[0].rpartition("/")[2]
    is_bare = words[0] in (program, f"/bin/{program}", f"/usr/bin/{program}")
    option = words[1][:2] if len(words) > 1 else "" if is_whole else None
    if program in _REBINDING_BUILTINS or (program == "printf" and option in ("-v", None)):
        yield _REBINDS
    if (
        (program in ("alias", "hash") and option != "" and option != "-r")
        or (program in ("source", ".") and (option is None or _is_stream(words[1:2])))
        or (program == "find" and not is_whole)
    ):
        yield _UNKNOWN
    if program in _SHELLS or program in ("eval", "trap"):
        inner = _script(program, words, is_whole, nesting + 1, budget)
        yield Part(words, is_whole, is_wrapper=is_bare and bool(inner) and program in _SHELLS)
        yield from inner
    elif program in _WRAPPERS:
        inner = list(_wrapped(program, words, is_whole, nesting + 1, budget))
        yield Part(words, is_whole, is_wrapper=is_bare and bool(inner) and _WRAPPERS[program][2])
        yield from inner
    else:
        yield Part(words, is_whole)
        if program == "find":
            yield from _started_by_find(words, nesting + 1, budget)


def _started_by_find(words: tuple[str, ...], nesting: int, budget: _Budget) -> Iterator[Part]:
    """Yield what follows each `-exec`, since any of them may be an option's value instead.

    That covers those of a `find` that this one starts, which is therefore not searched again.
    """
    budget.spend(len(words) // 8)
    for at, word in enumerate(words):
        if word in ("-exec", "-execdir", "-ok", "-okdir"):
            rest = words[at + 1 :]
            budget.spend(len(rest) // 8 + sum(map(len, rest)) // _CHUNK)
            known = tuple(itertools.takewhile(lambda w: "{}" not in w and w != ";", rest))
            if known and known[0].rpartition("/")[2] == "find":
                yield from (_UNKNOWN, Part(known, is_whole=False))
            else:
                yield from _of_words(known, False, nesting, budget)


def _is_stream(names: tuple[str, ...]) -> bool:
    return any(name.startswith(("/dev/", "/proc/")) for name in names)


def _script(
    program: str, words: tuple[str, ...], is_whole: bool, nesting: int, budget: _Budget
) -> list[Part]:
    """What a shell, `eval` or `trap` is given to run. Nothing for a script in a file."""
    if program in ("eval", "trap"):
        rest = words[2:] if words[1:2] == ("--",) else words[1:]
        line = " ".join(rest if program == "eval" else rest[:1])
        return list(_of_line(line, nesting, budget)) if is_whole else [_UNKNOWN]
    at, flags = 1, ""
    while at < len(words) and words[at].startswith(("-", "+")):
        budget.spend(1 + len(word := words[at]) // _CHARACTERS_PER_STEP)
        flags += "l" if word.startswith("--") and word != "--" else word
        if word.startswith("--"):
            at += 2 if word in ("--rcfile", "--init-file") else 1
        else:
            at += 1 + word.lower().count("o")
    if at >= len(words) or "s" in flags:
        return [] if words[1:] in (("--version",), ("--help",)) else [_UNKNOWN]  # from stdin
    if "c" not in flags:
        return [_UNKNOWN] if _is_stream(words[at : at + 1]) else []
    reads_profile = [_REBINDS] if set(flags) & set("li") else []
    return [*_of_line(words[at], nesting, budget), *reads_profile]


def _takes_next(word: str, options: list[str]) -> bool:
    """Whether the next word is this one's value. Options may be shortened or run together."""
    if word.startswith("--"):
        return word != "--" and any(option.startswith(word) for option in options)
    first = next((at for at, letter in enumerate(word) if f"-{letter}" in options), None)
    return word.startswith("-") and first == len(word) - 1


def _wrapped(
    program: str, words: tuple[str, ...], is_whole: bool, nesting: int, budget: _Budget
) -> Iterator[Part]:
    options, positionals, _ = _WRAPPERS[program]
    at = 1
    while at < len(words) and (
        words[at].startswith("-") or (program == "env" and "=" in words[at])
    ):
        budget.spend(2 + len(word := words[at]) // 16)
        if program == "command" and word in ("-v", "-V"):
            return
        if program == "env":
            yield _REBINDS
            if re.match(r"-\w*S|--s", word):
                yield _UNKNOWN  # env splits the string by rules of its own
                return
        at += 2 if _takes_next(word, options.split()) else 1
    rest = words[at + positionals :]
    if program == "xargs" and any(re.match(r"-\w*[Ii]|--r", word) for word in words[1:at]):
        # Input replaces a placeholder, and only the usual one is looked for.
        is_usual = any(word in ("{}", "-I{}") for word in words[1:at])
        rest = tuple(itertools.takewhile(lambda word: is_usual and "{}" not in word, rest))
        is_whole = False
    if rest[:1] and rest[0].startswith("-"):
        yield _UNKNOWN
    elif rest or not is_whole:
        yield from _of_words(rest, is_whole and program != "xargs", nesting, budget)
