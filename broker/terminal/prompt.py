"""Puts one question to the person at a terminal, and takes only an answer that they meant.

The person may be in the middle of typing to another program. So keys count only once the keyboard
has been quiet since the question appeared, and an answer is a whole line that holds one word. Any
other key starts the wait for quiet again.
"""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import Iterable, Iterator, Sequence

import trio

from stockade.broker.events import Answer
from stockade.broker.terminal.stdio import write_all
from stockade.policy.escaping import printable
from stockade.policy.grants import Scope

QUIET_SECONDS = 0.75
_QUIET_IN_A_LINE = 1.5  # people pause in the middle of a sentence, and its last word could be "yes"
INTERRUPTED = Answer(False, note="the person pressed Ctrl-C")

_CHOICES = {
    Scope.ONCE: ("[y] once", (b"y", b"yes", b"once")),
    Scope.SESSION: ("[s] for this session", (b"s", b"session")),
    Scope.ALWAYS: ("[a] always in this workspace", (b"a", b"always")),
}
# A key that is lost from one of these words must not leave an answer that allows more.
_DOWNLOAD_CHOICES = {
    Scope.SESSION: ("[d] for this session", (b"d", b"download")),
    Scope.ALWAYS: ("[dd] always in this workspace", (b"dd",)),
}
_NO = (b"n", b"no")
_ENDING_KEYS = {b"\x03": INTERRUPTED, b"\x04": Answer(False), b"\x1b": Answer(False)}
_ERASE_LINE = b"\r\x1b[K"


@contextlib.contextmanager
def raw_mode(terminal: int, when: int = termios.TCSANOW) -> Iterator[None]:
    """Have the terminal pass on every key as it is, Ctrl-C included, during the block."""
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal, when)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, when, before)


def _menu(scopes: Sequence[Scope], offers_download: bool) -> tuple[str, dict[bytes, Answer]]:
    """Return the text that lists the choices, and the answer that each word stands for."""
    words = dict.fromkeys(_NO, Answer(False))
    words |= {word: Answer(True, scope) for scope in scopes for word in _CHOICES[scope][1]}
    text = "Allow? " + "  ".join((*(_CHOICES[scope][0] for scope in scopes), "[n] no"))
    if limited := [scope for scope in scopes if offers_download and scope in _DOWNLOAD_CHOICES]:
        text += "\r\nOr download only: " + "  ".join(_DOWNLOAD_CHOICES[s][0] for s in limited)
    for scope in limited:
        words |= dict.fromkeys(_DOWNLOAD_CHOICES[scope][1], Answer(True, scope, download_only=True))
    return text, words


async def ask(
    terminal: int, lines: Iterable[str], scopes: Sequence[Scope], offers_download: bool = False
) -> Answer:
    """Show the lines, escaped, and return the answer. The caller keeps other readers away."""
    menu, words = _menu(scopes, offers_download)
    # TCSAFLUSH discards what was typed ahead, which was not meant as an answer.
    with raw_mode(terminal, termios.TCSAFLUSH):
        write_all(terminal, "".join(f"{printable(line)}\r\n" for line in lines).encode())
        verdict = "withdrawn"
        try:
            answer: Answer | bytes = b"\r"
            while isinstance(answer, bytes):
                write_all(terminal, _ERASE_LINE + b"(stop typing for a moment to answer)")
                if not await _wait_for_quiet(terminal, answer):
                    return Answer(False)
                write_all(terminal, _ERASE_LINE + f"{menu}\r\n".encode())
                answer = await _read_answer(terminal, words)
            verdict = f"allowed {answer.scope}" if answer.approved else "denied"
            verdict += ", download only" * answer.download_only
            return answer
        finally:
            with contextlib.suppress(OSError):  # the terminal may have hung up
                write_all(terminal, _ERASE_LINE + f"{verdict}\r\n".encode())


async def _keys(terminal: int) -> bytes:
    """Wait for keys and return all that have come, or nothing if the terminal has hung up."""
    if sys.platform == "darwin":  # kqueue cannot watch /dev/tty
        while not select.select([terminal], [], [], 0)[0]:
            await trio.sleep(0.02)
        await trio.lowlevel.checkpoint()
    else:
        await trio.lowlevel.wait_readable(terminal)
    with contextlib.suppress(OSError):
        return os.read(terminal, 1024)
    return b""


async def _wait_for_quiet(terminal: int, latest: bytes) -> bool:
    """Discard keys until none has come for a moment. Return False if the terminal has hung up."""
    while True:
        is_in_a_line = not latest.endswith((b"\r", b"\n"))
        with trio.move_on_after(_QUIET_IN_A_LINE if is_in_a_line else QUIET_SECONDS) as pause:
            if not (latest := await _keys(terminal)):
                return False
        # A busy broker can be late, and must not take keys that are already waiting for quiet.
        if pause.cancelled_caught and not select.select([terminal], [], [], 0)[0]:
            return True


async def _read_answer(terminal: int, words: dict[bytes, Answer]) -> Answer | bytes:
    """Return the answer that is typed, or else the keys that showed it to be none."""
    line = b""
    while True:
        write_all(terminal, _ERASE_LINE + b"Type one, then Enter: " + line)
        if not (keys := await _keys(terminal)):
            return Answer(False)
        if keys in _ENDING_KEYS:
            return _ENDING_KEYS[keys]
        line = line[: -len(keys)] if not keys.strip(b"\x7f\b") else line + keys.lower()
        if line.endswith((b"\r", b"\n")) and (answer := words.get(line.rstrip(b"\r\n"))):
            return answer
        if not any(word.startswith(line) for word in words):
            write_all(terminal, _ERASE_LINE + b"That is no answer, and was not passed on.\r\n")
            return keys
