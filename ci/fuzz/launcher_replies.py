"""A reply is refused, or its fields have their types, can be used, and name no descriptor."""

import math

from harness import fuzz

from stockade.backends.call import Call
from stockade.backends.launcher import protocol


def check(data: bytes) -> None:
    try:
        reply = protocol.decode_reply(bytes([protocol.VERSION]) + data)
    except ValueError:
        return
    for kind, value in zip(type(reply).__annotations__.values(), reply, strict=True):
        assert type(value) is kind
        if kind in (int, float):  # each goes into JSON, or to the kernel
            assert math.isfinite(value) and -(2**63) <= value < 2**64, reply
    assert getattr(reply, "descriptor", protocol.NO_DESCRIPTOR) == protocol.NO_DESCRIPTOR


if __name__ == "__main__":
    fuzz(
        check,
        *("Ready\0", "Failed\0mounts\0", "Exited\0000\0000\0True\0", "Emptied", "Named\0"),
        *("Question\0003\0read\0", "nan", "inf", "1e9", "9" * 20, "\0001", "\0False"),
        *(f"Attempt\0{call}\0" for call in Call),
    )
