"""The start and the end of the process."""

import gc
import os
import sys

import stockade
from stockade.broker.terminal.exit_codes import REFUSED

_INTERRUPTED = 130


def main() -> None:
    usual = sys.excepthook
    sys.excepthook = lambda *why: _end_if_interrupted(why[1]) or usual(*why)
    sys.unraisablehook = lambda why: (
        _end_if_interrupted(why.exc_value) or sys.__unraisablehook__(why)
    )
    if refusal := stockade._refusal_of_system():  # noqa: SLF001
        print(f"stockade: {refusal}", file=sys.stderr)
        sys.exit(REFUSED)
    # Most of a short run is spent importing, in which the collector has nothing to find.
    gc.disable()
    for standard in range(3):  # or the next descriptor opened would be taken for one of them
        try:
            os.fstat(standard)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    status = _dispatch(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:  # noqa: SIM105  (contextlib would be loaded before Ctrl-C is provided for)
            stream.flush()
        except OSError:  # the reader has gone
            pass
    os._exit(status)  # all is closed, and taking the interpreter apart is slow


def _end_if_interrupted(error: BaseException | None) -> bool:
    """End quietly after Ctrl-C, however an import or a nursery has wrapped it."""
    pending = [error]
    for each in filter(None, pending):
        if isinstance(each, KeyboardInterrupt):
            os._exit(_INTERRUPTED)
        inner = (*getattr(each, "exceptions", ()), each.__cause__, each.__context__)
        pending += [one for one in inner if one not in pending]
    return False


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["run"] and any(word.startswith("--connect") for word in arguments):
        from stockade.broker.cli import connect

        options, argv = connect.parse(arguments[1:])
        if "--connect" in options and options.keys().isdisjoint(("-h", "--help")):
            return connect.run(options, argv)
    if arguments[:1] in (["run"], ["agent"]):
        from stockade.backends import head_start

        with head_start.for_backend(_likely_backend(arguments)):
            return _parse_and_run(arguments)
    return _parse_and_run(arguments)


def _likely_backend(arguments: list[str]) -> str:
    """Guess the backend before the parser is loaded. A wrong guess only costs a little time."""
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    words = [*(part for word in flags for part in word.split("=", 1)), "--backend", "auto"]
    return words[words.index("--backend") + 1]


def _parse_and_run(arguments: list[str]) -> int:
    from stockade.broker.cli.group import dispatch

    return dispatch(arguments)
