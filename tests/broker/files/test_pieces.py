"""Large contents are worked on in pieces, and where those are cut changes nothing."""

import random

import pytest

import stockade
from stockade.broker import piecewise
from stockade.broker.files import handles


@pytest.mark.parametrize("size", [1, 2, 3, 5])
async def test_results_do_not_depend_on_the_size_of_a_piece(scratch, monkeypatch, size):
    chance = random.Random(size)
    words = ["\r\n", "\n", "\r", "é", "\U0001f4a9", "a"]
    texts = ["needle".join("".join(chance.choices(words, k=40)) for _ in "ab") for _ in range(5)]

    async def outcomes():
        found = []
        for number, text in enumerate(texts):
            name = f"file{number}"
            await session.perform(stockade.Write(name, text))
            edited = await session.perform(stockade.Edit(name, "needle", "new\nline"))
            searched = await session.perform(stockade.Search("new$", name, context=2))
            read = await session.perform(stockade.Read(name))
            assert edited.ok and searched.matches
            found.append((edited.diff, searched.matches, read.content))
        return found, (await session.perform(stockade.List())).entries

    async with stockade.open_session(scratch.workspace) as session:
        whole = await outcomes()
        monkeypatch.setattr(piecewise, "PIECE", size)
        monkeypatch.setattr(handles, "_RUN", size)
        assert await outcomes() == whole
