"""Edit."""

import random
import re
import stat
import subprocess

import pytest

import stockade
from stockade import Edit, Replacement


async def test_a18_every_other_byte_and_the_mode_survive(ws, perform):
    (ws / "f").write_bytes(b"\xef\xbb\xbfcaf\xe9\r\nold\r\nlast")
    (ws / "f").chmod(0o755)
    assert (await perform(Edit("f", "old", "new\nmore"))).ok
    assert (ws / "f").read_bytes() == b"\xef\xbb\xbfcaf\xe9\r\nnew\r\nmore\r\nlast"
    assert stat.S_IMODE((ws / "f").stat().st_mode) == 0o755


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb\n", "x\ny\n", b"x\r\ny\r\nc\r\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\r\na\r\n", "a", "x\ny", b"x\ny\nb\r\nx\r\ny\r\n"),
        (b"a\nb\n", "a", "x\r\ny", b"x\ny\nb\n"),
        (b"a\r\nb\r\n", "\r\n", "\n", b"a\nb\n"),
        (b"a.*", ".*", r"\1\g<0>", rb"a\1\g<0>"),
    ],
)
async def test_new_text_takes_the_line_ends_of_its_place(ws, perform, before, old, new, after):
    (ws / "f").write_bytes(before)
    assert (await perform(Edit("f", old, new, replace_all=True))).ok
    assert (ws / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("content", "old", "words"),
    [
        (b"a\n", "b", "0 matches"),
        (b"x\n\ta\n\tb\n", "  a\n  b", "first line is at line 2"),
        (b"a\r\nb\r\na a\r\n", "a", "3 matches of `old`, at lines 1, 3, 3;"),
        (b"a\rb\r", "a\nb", "carriage return"),
        (b"aaa", "aa", "2 matches"),
        (b"a\n" * 50, "a", "50 matches"),
        ("text".encode("utf-16"), "text", "UTF-16"),
        (b"caf\xe9", "caf\ufffd", "not UTF-8"),
    ],
)
async def test_no_match_or_several_says_how_many_and_where(ws, perform, content, old, words):
    (ws / "f").write_bytes(content)
    result = await perform(Edit("f", old, "x"))
    assert result.status == "failed" and words in result.message
    assert (ws / "f").read_bytes() == content


async def test_several_replacements_are_all_or_nothing(ws, perform):
    (ws / "f").write_text("a b")
    failed = await perform(Edit("f", edits=[Replacement("a", "c"), Replacement("z", "d")]))
    assert "edit 2" in failed.message and (ws / "f").read_text() == "a b"
    edits = [{"old": "a", "new": "c"}, {"old": "c b", "new": "d"}]
    assert (await perform({"action": "edit", "path": "f", "edits": edits})).ok
    assert (ws / "f").read_text() == "d"


async def test_random_edits_match_a_model_and_git_applies_their_diffs(scratch, ws):
    rng = random.Random(0)

    def text(pieces, size):
        return "".join(rng.choices(pieces, k=size))

    async with stockade.open_session(ws) as session:
        for _ in range(50):
            old = text("ab\n", rng.randint(1, 4))
            parts = [text(["a", "b", "c", "é", "\n", "\r\n"], rng.randrange(40)) for _ in "12"]
            before, new = old.join(parts).encode(), rng.choice(["", "X"])
            for folder in (ws, scratch.outside):
                (folder / "f").write_bytes(before)
            result = await session.perform(Edit("f", old, new, replace_all=True))
            expected = re.sub(old.replace("\n", "\r?\n").encode(), new.encode(), before)
            assert (ws / "f").read_bytes() == expected
            apply = ["git", "apply", "--whitespace=nowarn"]
            subprocess.run(apply, input=result.diff.encode(), cwd=scratch.outside, check=True)
            assert (scratch.outside / "f").read_bytes() == expected


async def test_distant_changes_in_a_long_file_give_a_short_diff(ws, perform):
    (ws / "f").write_text("".join(f"{'old' if n % 9000 == 5 else n}\n" for n in range(20_000)))
    lines = (await perform(Edit("f", "old", "new", replace_all=True))).diff.splitlines()
    assert [line for line in lines if line[0] == "@"] == [
        f"@@ -{n},7 +{n},7 @@" for n in (3, 9003, 18003)
    ]


async def test_repetitive_text_neither_stalls_nor_fills_the_memory(ws, perform):
    (ws / "f").write_text("a\n" * 2_000_000)
    assert (await perform(Edit("f", "a\n" * 100_000 + "b", "x"))).reason == "no_match"
    assert (await perform(Edit("f", "a", "x" * (8 << 20), True))).reason == "too_large"
