"""Output is kept within bounds, and can be had as it comes."""

import copy
import json
import pickle

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from stockade.broker.commands.capture import Capture, decode
from support.processes import HANG_LIMIT

MEBIBYTE = 1 << 20


@seed(1)
@settings(database=None, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=20)))
def test_the_head_and_tail_do_not_depend_on_how_the_output_was_split(chunks):
    capture, whole = Capture(16), b"".join(chunks)
    for chunk in chunks:
        capture.add(chunk)
    dropped = max(len(whole) - 16, 0)
    cut = b"%s\n[%d bytes dropped]\n%s" % (whole[:8], dropped, whole[-8:])
    assert (capture.content(), capture.dropped) == (cut if dropped else whole, dropped)


def test_only_a_replaced_byte_counts_as_a_loss():
    assert decode("\ufffd".encode()) == ("\ufffd", False)
    assert decode("\ufffd".encode() + b"\xff") == ("\ufffd\ufffd", True)


async def test_long_output_keeps_both_ends_and_counts_the_rest(run):
    result = await run("f() { printf head; head -c 5M /dev/zero; printf tail; }; f; f >&2; exit 3")
    dropped = 4 * MEBIBYTE + len("headtail")
    assert (result.exit_code, result.truncated) == (3, 2 * dropped)
    for text in (result.stdout, result.stderr):
        assert text.startswith("head") and text.endswith("tail")
        assert f"[{dropped} bytes dropped]" in text
        assert len(text) < MEBIBYTE + 100


async def test_invalid_bytes_are_flagged_and_a_split_character_survives(run):
    result = await run(r"printf '\xff\0\xc3'; sleep 0.05; printf '\xa9'")
    assert result.lossy
    assert json.loads(json.dumps(result.to_dict()))["stdout"] == "\ufffd\0é"
    for each in (
        result,
        copy.copy(result),
        copy.deepcopy(result),
        pickle.loads(pickle.dumps(result)),
    ):
        assert (each, each.stdout_bytes, each.stderr_bytes) == (result, b"\xff\0\xc3\xa9", b"")
    assert "stdout_bytes" not in result.to_dict()
    result.stdout = "é"
    assert result.stdout_bytes == "é".encode()


async def test_output_is_streamed_before_the_command_ends(scratch, run):
    def answer(stream, data):
        (scratch.workspace / stream).write_bytes(data)

    script = "echo one; await_file stdout && echo two >&2 && await_file stderr"
    result = await run(scratch.bash(script), on_output=answer, timeout=HANG_LIMIT)
    assert (result.status, result.stdout, result.stderr) == ("ok", "one\n", "two\n")


async def test_an_async_receiver_gets_even_what_the_capture_drops(run):
    sizes = []

    async def count(stream, data):
        sizes.append(len(data))

    result = await run("head -c 3M /dev/zero", on_output=count)
    assert (sum(sizes), result.truncated) == (3 * MEBIBYTE, 2 * MEBIBYTE)
