"""A large message is encoded in pieces, between which other tasks run."""

import json
import random

import pytest
import trio.testing

import stockade
from stockade.broker import piecewise
from stockade.broker.rpc import encoding


async def test_a_large_message_is_the_same_json_and_lets_other_tasks_run():
    result = {"content": 'é\n"\U0001f4a9\udcff' * 60_000, "entries": [{"a": [1]}] * 700, "none": {}}
    read = stockade.Result(stockade.Status.OK, "done", "", data=bytes(range(256)) * 1000)
    message = {"id": 1, "result": result, "read": read}
    with trio.testing.assert_checkpoints():
        line = await encoding.line_of(message)
    assert line == json.dumps(message | {"read": read.to_dict()}).encode() + b"\n"


async def test_a_long_line_is_read_even_if_no_thread_can_start(monkeypatch):
    async def refuse(*arguments, **options):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(trio.to_thread, "run_sync", refuse)
    assert await encoding.value_of(b"[1.5, 2%s]" % (b" " * piecewise.PIECE)) == [1.5, 2]


async def test_a_long_line_takes_only_the_digits_that_json_has():
    with pytest.raises(ValueError):
        await encoding.value_of("1\u0662".encode() + b" " * piecewise.PIECE)


async def test_a_long_line_is_read_as_a_short_one_is(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE", 7)
    monkeypatch.setattr(encoding, "_CHARACTERS", 5)
    chance, alphabet = random.Random(0), ["\\", '"', "\n", "é", "\U0001f4a9", "u", "plain text"]
    for is_ascii in (True, False) * 100:
        texts = ["".join(chance.choices(alphabet, k=chance.randrange(90))) for _ in range(3)]
        line = json.dumps({"a": texts, "b": 1}, ensure_ascii=is_ascii).encode()
        assert await encoding.value_of(line) == {"a": texts, "b": 1}
        with pytest.raises(ValueError):
            await encoding.value_of(line[: chance.randrange(len(line))])
