"""What changes between a decision and its use, and writers that meet."""

import os
import sys

import pytest
import trio

import stockade
from stockade import Copy, Delete, Edit, Move, Read, Write
from support.processes import eventually, started
from support.scratch import listing

SWAPPER = """
import ctypes, os, sys
exchange, count = ctypes.CDLL(None).renameat2, 0
while count < 50_000_000 and not os.path.exists("stop"):
    count += exchange(-100, b"d", -100, b"other", 2) == 0
    os.sched_yield()
print(count)
"""


async def by_name(session, ws, path):
    """The control: it asks the policy, and then opens the name."""
    if allowed := (await session.check("write", path)).effect == "allow":
        await trio.Path(ws, path).write_text("x")
    return allowed


async def by_action(session, ws, path):
    return (await session.perform(Write(path, "x"))).ok


@pytest.mark.parametrize(("write", "escapes"), [(by_name, True), (by_action, False)])
async def test_a_folder_swapped_for_a_link_thousands_of_times(scratch, ws, write, escapes):
    deep = "node_modules"  # not searched for dotenv files, so that a swap costs no survey
    (ws / deep / "d").mkdir(parents=True)
    (ws / deep / "other").symlink_to(scratch.outside)
    outcomes, contents = [], set()

    async def writer(session, number):
        for turn in range(150):
            outcomes.append(await write(session, ws, f"{deep}/d/{number}-{turn}"))
            contents.add((await session.perform(Read(f"{deep}/d/canary"))).content)
            if escapes and len(os.listdir(scratch.outside)) > 1:
                return

    with started([sys.executable, "-c", SWAPPER], cwd=ws / deep, stdout=-1) as swapper:
        assert await eventually((ws / deep / "d").is_symlink)
        async with stockade.open_session(ws) as session, trio.open_nursery() as nursery:
            for number in range(4):
                nursery.start_soon(writer, session, number)
        (ws / deep / "stop").touch()
        swaps = int(swapper.stdout.read())
    assert (listing(scratch.outside) != ["canary"]) == escapes
    assert contents == {None}
    if not escapes:
        folder = next(p for p in (ws / deep / "d", ws / deep / "other") if not p.is_symlink())
        assert swaps > 2000
        assert 0 < len(listing(folder)) == sum(outcomes) < len(outcomes)


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize(
    "action",
    [
        Read("../asked/canary"),
        Write("../asked/canary", "x"),
        Edit("../asked/canary", "secret", "x"),
        Copy("../asked/canary", "taken"),
        Move("../asked/canary", "taken"),
        Delete("../asked/canary"),
    ],
    ids=lambda action: type(action).__name__,
)
async def test_b2_a_link_swapped_in_during_approval_is_not_followed(
    scratch, perform, action, swaps
):
    scratch.host("put ../asked/canary secret")

    async def reviewer(request):
        if swaps:
            scratch.host("rm -r ../asked; ln -s out ../asked")
        return True

    result = await perform(action, reviewer=reviewer)
    assert result.ok != swaps
    assert scratch.secret not in result.for_model()
    assert (scratch.outside / "canary").read_text() == f"{scratch.secret}\n"
    assert not (swaps and listing(scratch.workspace))


async def test_a_secret_that_appears_during_approval_is_not_deleted(scratch, ws, perform):
    scratch.host("put d/a 1")

    async def reviewer(request):
        scratch.host("put d/.env $SECRET")
        return True

    assert (await perform(Delete("d", recursive=True), reviewer=reviewer)).reason == "changed"
    assert listing(ws / "d") == [".env", "a"]


async def test_concurrent_edits_from_two_sessions_lose_no_update(ws):
    (ws / "f").write_text("".join(f"<{n}>\n" for n in range(60)))
    async with (
        stockade.open_session(ws) as first,
        stockade.open_session(ws) as second,
        trio.open_nursery() as nursery,
    ):
        for n in range(60):
            nursery.start_soon((first, second)[n % 2].perform, Edit("f", f"<{n}>", f"[{n}]"))
    assert (ws / "f").read_text() == "".join(f"[{n}]\n" for n in range(60))


async def test_of_many_copies_to_one_name_only_one_arrives(ws):
    arrived = []

    async def copy(session, name):
        if (await session.perform(Copy(name, "target"))).ok:
            arrived.append(name)

    for name in "abcdefgh":
        (ws / name).write_text(name * (4 << 20))
    async with stockade.open_session(ws) as session, trio.open_nursery() as nursery:
        for name in "abcdefgh":
            nursery.start_soon(copy, session, name)
    assert arrived == [(ws / "target").read_text()[0]]
