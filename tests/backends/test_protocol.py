"""The messages between the broker and the helper processes of a Linux sandbox."""

import os
import pickle
import socket

import pytest

from stockade.backends.interface import Call, Site, Unavailable
from stockade.backends.launcher import protocol
from stockade.backends.launcher.host import client
from stockade.backends.launcher.path_table import PathKind, PathTable
from stockade.backends.launcher.protocol import Descriptor, Run
from stockade.backends.linux.backend import LinuxBackend
from stockade.policy.confinement import Confinement, Network

VERSION = bytes([protocol.VERSION])


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize("size", [1, 2 * protocol.MAX_BYTES])
def test_each_descriptor_of_a_request_arrives_in_its_own_field(ends, tmp_path, size):
    with open(tmp_path / "out", "w") as out, open(tmp_path / "err", "w") as err:
        streams = None, Descriptor(out.fileno()), Descriptor(err.fileno())
        protocol.send_request(ends[0], Run([b"x" * size], b"/", {}, *streams, terminal=False))
    run = protocol.receive_request(ends[1])
    assert isinstance(run, Run) and (run.argv, run.stdin) == ([b"x" * size], None)
    for descriptor, name in ((run.stdout, "out"), (run.stderr, "err")):
        with open(descriptor) as file:
            assert os.path.samestat(os.fstat(file.fileno()), os.stat(tmp_path / name))


def test_a_plan_keeps_its_types(ends):
    protocol.send_request(ends[0], PathTable({b"/a": PathKind.FREE}))
    assert protocol.receive_request(ends[1]).of(b"/a/b") is PathKind.FREE


@pytest.mark.parametrize("foreign", [os.getpid, protocol.send_reply, Call.BIND])
def test_a_request_can_hold_only_the_protocols_classes(ends, foreign):
    protocol.send_request(ends[0], protocol.Signal(foreign, everyone=False))
    with pytest.raises(pickle.UnpicklingError, match="not part of the protocol"):
        protocol.receive_request(ends[1])


@pytest.mark.parametrize(
    "reply",
    [
        protocol.Ready(pid=7),
        protocol.Failed(protocol.Step.MOUNTS, b"why"),
        protocol.Exited(256, 2, False, 0.25, 1 << 40),
        protocol.Attempt(Call.MAKE_FOLDER, b"/not \xff text"),
        protocol.Named(b"/.env"),
    ],
    ids=repr,
)
def test_a_reply_arrives_as_it_was_sent(ends, reply):
    protocol.send_reply(ends[0], reply)
    assert repr(protocol.decode_reply(*protocol.receive(ends[1]))) == repr(reply)


@pytest.mark.parametrize(
    "fields",
    [
        "",
        "Run",
        "Named",
        "Creates extra",
        "Attempt unknown /x",
        "Exited -1 0 True 0 0",
        "Exited 0 99999999999 True 0 0",
        "Exited x 0 True 0 0",
        "Exited 0 0 True nan 0 False",
        "Exited 0 0 True inf 0 False",
        f"Named /x {2**64}",
    ],
)
def test_a_malformed_reply_is_refused(fields):
    with pytest.raises(ValueError):
        protocol.decode_reply(VERSION + fields.replace(" ", "\0").encode())


def test_a_reply_cannot_name_one_of_the_brokers_descriptors():
    reply = protocol.decode_reply(VERSION + b"\0".join([b"Ready", b"2", b"0"]))
    assert reply.descriptor == protocol.NO_DESCRIPTOR


async def test_closing_a_sandbox_that_was_never_awaited_closes_what_its_launcher_sent():
    class Abandoned(client.LaunchedSandbox):
        async def tighten(self, confinement):
            pass

        async def _kill(self):
            pass

    confinement = Confinement(readable=(), writable=(), read_only=(), hidden=())
    sandbox = Abandoned(confinement, is_mediated=False)
    sandbox._launcher, launcher = client.channel()
    watched, sent = client.channel()
    with launcher, watched:
        with sent:
            protocol.send_reply(launcher, protocol.Ready(sent.fileno()))
        with pytest.raises(BlockingIOError):
            watched.recv(1)
        await sandbox.aclose()
        assert watched.recv(1) == b""


async def test_a_helper_of_another_version_refuses_and_says_what_to_do(tmp_path, monkeypatch):
    installed = protocol.VERSION
    monkeypatch.setattr(protocol, "VERSION", installed + 1)
    with open(os.devnull) as lifeline:
        backend = LinuxBackend(Site(str(tmp_path), lifeline.fileno(), Network.PRIVATE))
        try:
            with pytest.raises(Unavailable, match=f"speaks version {installed} .*; restart"):
                await backend.socket(socket.AF_INET)
        finally:
            await backend.aclose()
