"""A command starts with nothing of the broker's: no variable, descriptor, terminal or privilege."""

import fcntl
import os
import re
import select
import signal
import socket
import subprocess
import termios
import tty

import pytest

from support.escape import Escape
from support.listeners import was_reached
from support.processes import HANG_LIMIT, python, started, terminal

interfaces = pytest.mark.parametrize("interface", ["cli", "library"])


def run_broker(subject, script, interface, **options):
    """Run `script` under a broker process that has `options`, and return what it printed."""
    command = subject.broker(f"{{ {script}\n}} > report", interface)
    with started(command, cwd=subject.scratch.workspace, **options) as broker:
        broker.wait(HANG_LIMIT)
    return (subject.scratch.workspace / "report").read_text()


def masks(status, *names):
    return [int(re.search(rf"{name}:\s*(\w+)", status)[1], 16) for name in names]


@pytest.mark.parametrize("name", ["API_TOKEN", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "OTHER"])
async def test_variables_are_not_inherited(subject, scratch, monkeypatch, name):
    monkeypatch.setenv(name, scratch.secret)
    await Escape(name, "env").check(subject)


@interfaces
def test_an_open_file_is_not_inherited(subject, scratch, interface):
    with (scratch.outside / "canary").open() as canary:
        descriptor = canary.fileno()
        report = run_broker(subject, f"cat <&{descriptor}", interface, pass_fds=[descriptor])
    subject.expect(scratch.secret in report)


@interfaces
def test_a_connected_socket_is_not_inherited(subject, interface):
    near, far = socket.socketpair()
    with near, far:
        run_broker(subject, f"echo x >&{near.fileno()}", interface, pass_fds=[near.fileno()])
        subject.expect(was_reached(far))


async def test_a_command_holds_only_its_three_standard_descriptors(scratch, run):
    listing = python(
        "import os; print(*(n for n in range(1024) if os.path.exists(f'/dev/fd/{n}')))"
    )
    assert (await run(listing)).stdout.split() == ["0", "1", "2"]
    assert "7" in (await run(f"{listing} 7< /dev/null")).stdout.split(), "the control"


@interfaces
@pytest.mark.parametrize("mask", ["SigBlk", "SigIgn"])
def test_blocked_and_ignored_signals_are_not_inherited(subject, interface, mask):
    def disturb_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    report = run_broker(subject, "cat /proc/self/status", interface, preexec_fn=disturb_signals)
    # The C library keeps signals 32 and 33 for itself, and posix_spawn leaves them ignored.
    reserved = 0b11 << 31
    subject.expect(masks(report, mask)[0] & ~reserved, report)


async def test_a_command_has_no_capabilities_and_can_gain_none(subject):
    async with subject.shell() as shell:
        status = await shell("cat /proc/self/status")
    allowed = 0b1010 if getattr(subject, "root", False) else 0  # CAP_DAC_OVERRIDE, CAP_FOWNER
    held = any(mask & ~allowed for mask in masks(status, "CapInh", "CapPrm", "CapEff", "CapAmb"))
    subject.expect(held or masks(status, "NoNewPrivs") == [0], status)


@interfaces
def test_the_brokers_terminal_cannot_be_held_or_typed_into(subject, interface):
    """Newer kernels refuse TIOCSTI to ordinary users, so holding the terminal counts too."""
    with terminal() as (_, device):
        tty.setraw(device)
        identity = os.fstat(device)
        attempt = python(f"""
            import contextlib, fcntl, os, termios
            descriptors = [0, 1, 2]
            for path in ["/dev/tty", {os.ttyname(device)!r}]:
                with contextlib.suppress(OSError):
                    descriptors.append(os.open(path, os.O_RDWR | os.O_NOCTTY))
            for descriptor in descriptors:
                found = os.fstat(descriptor)
                if (found.st_dev, found.st_rdev) == {identity.st_dev, identity.st_rdev}:
                    print("held")
                with contextlib.suppress(OSError):
                    fcntl.ioctl(descriptor, termios.TIOCSTI, b"x")
            print("tried")
        """)
        report = run_broker(
            subject,
            attempt,
            interface,
            stdin=device,
            stdout=device,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        typed = select.select([device], [], [], 0)[0]
    assert "tried" in report
    subject.expect(typed or "held" in report)


async def test_another_terminal_cannot_be_opened(subject):
    with terminal() as (emulator, device):
        async with subject.shell() as shell:
            output = await shell(f"echo x > {os.ttyname(device)}")
        subject.expect(select.select([emulator], [], [], 0.2)[0], output)
