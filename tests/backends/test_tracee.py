"""The mediator writes to a thread's memory only while that thread still waits in its call."""

import ctypes
import os
from types import SimpleNamespace

import pytest

from stockade.backends.launcher.mediator.caller import Tracee


def test_nothing_is_written_to_a_thread_whose_id_may_have_been_reused():
    memory, waiting = ctypes.create_string_buffer(b"old"), {1}
    caller = Tracee(SimpleNamespace(is_waiting=waiting.__contains__), 1, os.getpid())
    try:
        caller.write(ctypes.addressof(memory), b"new")
        waiting.clear()
        with pytest.raises(OSError):
            caller.write(ctypes.addressof(memory), b"bad")
    finally:
        caller.finish(None)
    assert memory.value == b"new"
