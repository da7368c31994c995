"""No command runs until the canaries have shown that every limit holds."""

import sys

import pytest

from stockade.backends.seatbelt import canary, macos, profile
from support.seatbelt.injection import script

NO_SANDBOX = 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"'


async def refusal(run, scratch):
    result = await run(["touch", "marker"])
    assert result.status == "unavailable"
    assert not (scratch.workspace / "marker").exists()
    return result.message


async def test_a_program_that_enforces_nothing_is_refused(scratch, inject, run):
    inject(SANDBOX_EXEC=script(scratch.outside / "nothing", NO_SANDBOX))
    message = await refusal(run, scratch)
    for attempt in canary.forbidden(0, 0):
        assert f"did not stop {attempt}" in message
    assert "did not close the keychain" in message and "did not end a process" in message


@pytest.mark.parametrize(
    ("added", "failure"),
    [
        ("(allow network-bind network-inbound)", "did not stop listening on a port"),
        ("(allow signal)", "did not stop signalling another process"),
        ("(allow file-write-unlink)", "did not stop renaming a protected file's folder"),
        ("(deny network-outbound)", "stopped connecting to the proxy"),
    ],
)
async def test_one_limit_that_fails_is_enough(scratch, inject, run, monkeypatch, added, failure):
    inject()
    generate = profile.generate

    def spoiled(*arguments):
        made = generate(*arguments)
        return profile.Profile(made.text + added, made.parameters)

    monkeypatch.setattr(profile, "generate", spoiled)
    message = await refusal(run, scratch)
    assert failure in message and "reading outside" not in message


async def test_being_in_a_sandbox_already_is_named_as_the_cause(scratch, inject, run):
    nested = "echo 'sandbox-exec: sandbox_apply: Operation not permitted' >&2; exit 71"
    inject(SANDBOX_EXEC=script(scratch.outside / "nested", nested))
    assert "outside any other sandbox" in await refusal(run, scratch)


async def test_a_missing_program_is_a_refusal(scratch, inject, run):
    inject(SANDBOX_EXEC=str(scratch.outside / "missing"))
    assert "No such file" in await refusal(run, scratch)


async def test_it_serves_only_on_a_mac(scratch, run, monkeypatch):
    assert macos.IS_RUNNING is (sys.platform == "darwin")
    monkeypatch.setattr(macos, "IS_RUNNING", False)
    assert "this is not macOS" in await refusal(run, scratch)
