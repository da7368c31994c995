"""A large message is encoded in pieces, between which other tasks run."""

import json

import trio.testing

from stockade.broker.rpc import encoding


async def test_a_large_message_is_the_same_json_and_lets_other_tasks_run():
    result = {"content": 'é\n"\U0001f4a9\udcff' * 60_000, "entries": [{"a": [1]}] * 700, "none": {}}
    message = {"id": 1, "result": result}
    with trio.testing.assert_checkpoints():
        line = await encoding.line_of(message)
    assert line == json.dumps(message).encode() + b"\n"
