"""Runs a harness under atheris. Each other module here checks the laws of one parser."""

import gc
import sys
import time
from collections.abc import Callable
from types import FunctionType

import atheris

# Instrumented code is many times slower, so these catch only time that is out of all proportion.
_SECONDS, _SECONDS_PER_BYTE = 1.0, 1e-4


def fuzz(check: Callable[[bytes], None], *words: str | bytes) -> None:
    """Call `check` with inputs from libFuzzer, which reads its options from the command line.

    Each of the first bytes from 0xff down stands for one of `words`, which a fuzzer would take long
    to find. A call fails if its CPU time is out of proportion to its input.
    """
    meanings = [bytes([byte]) for byte in range(256)]
    for place, word in enumerate(words):
        meanings[255 - place] = word if isinstance(word, bytes) else word.encode()

    def timed(data: bytes) -> None:
        data = b"".join(map(meanings.__getitem__, data))
        started = time.thread_time()
        check(data)
        spent = time.thread_time() - started
        assert spent < _SECONDS + _SECONDS_PER_BYTE * len(data), f"{spent} s for {data!r}"

    for each in gc.get_objects():
        if type(each) is FunctionType and (each.__module__ or "").startswith("stockade."):
            atheris.instrument_func(each)
    atheris.Setup(sys.argv, timed)
    atheris.Fuzz()
