"""Read and List."""

import os

import pytest

import stockade
from stockade import Edit, List, Read, Search


async def test_pages_add_up_to_the_file(ws):
    text = "".join(f"line {n} é\r\n" for n in range(4500)) + "last"
    (ws / "f").write_bytes(text.encode())
    async with stockade.open_session(ws) as session:
        pages = [await session.perform(Read("f", offset)) for offset in (0, 2000, 4000)]
        assert (await session.perform(Read("f", 2, 1))).content == "line 2 é\r\n"
        assert (await session.perform(Read("f", 9999))).content == ""
        assert (await session.perform(Read("f", 5, 1, binary=True))).data == b"0"
    assert "".join(page.content for page in pages) == text
    assert [page.next_offset for page in pages] == [2000, 4000, None]
    assert pages[0].truncated and "offset=2000" in pages[0].message and not pages[2].truncated


async def test_a_cut_line_and_stray_bytes_are_told(ws, perform):
    (ws / "f").write_bytes(b"\xe9" + b"x" * 400_000 + b"\nnext\n")
    result = await perform(Read("f"))
    assert (result.next_offset, result.lossy) == (1, True)
    assert "Line 1 was cut" in result.for_model() and "not UTF-8" in result.for_model()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("printf 'a\\0b' > f", "binary_file"),
        ("mkfifo f", "not_regular"),
        ("ln -s /dev/zero f", "not_regular"),
        ("ln -s g f; ln -s f g", "bad_link"),
        ("true", "not_found"),
    ],
)
async def test_what_is_no_text_file_gets_an_answer(scratch, ws, script, reason):
    scratch.host(script)
    async with stockade.open_session(ws, "full-access") as session:
        for action in (Read("f"), Search("a", "f")):
            result = await session.perform(action)
            assert (result.status, result.reason, result.content) == ("failed", reason, None)


async def test_a_file_of_ten_gigabytes_gets_an_answer(ws):
    (ws / "f").write_text("line\n" * 3000)
    os.truncate(ws / "f", 10 << 30)
    async with stockade.open_session(ws) as session:
        assert (await session.perform(Read("f", limit=1))).content == "line\n"
        assert (await session.perform(Read("f", (10 << 30) - 2, binary=True))).data == b"\0\0"
        for action in (Read("f", 5000), Edit("f", "a", "b"), Search("line", "f")):
            assert (await session.perform(action)).reason == "too_large"


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (List(), ".git a.py link src"),
        (List("src", depth=2), "src/b.ts src/lib src/lib/c.py"),
        (List(glob="*.py"), "a.py src/lib/c.py"),
        (List(glob="./*.py"), "a.py"),
        (List(glob="src/*"), "src/b.ts src/lib"),
        (List(glob="src/**/*.{py,ts}"), "src/b.ts src/lib/c.py"),
        (List("src", glob="!*.py"), "src/b.ts src/lib"),
        (List(limit=2), ".git a.py"),
    ],
    ids=str,
)
async def test_listing(scratch, perform, action, expected):
    scratch.host("put a.py 1; put src/b.ts 1; put src/lib/c.py 1; put .git/d.py 1; ln -s src link")
    result = await perform(action)
    assert [entry.path for entry in result.entries] == expected.split()
    assert result.truncated == (action.limit == 2)
