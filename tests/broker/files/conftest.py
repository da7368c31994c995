import pytest

import stockade
from stockade.broker.files import ripgrep


@pytest.fixture
def ws(scratch):
    return scratch.workspace


@pytest.fixture
def perform(ws):
    """Perform one action in a session of its own."""

    async def perform(action, **settings):
        async with stockade.open_session(ws, **settings) as session:
            return await session.perform(action)

    return perform


@pytest.fixture(params=["ripgrep", "no ripgrep"])
def engine(request, monkeypatch):
    """Each way of searching in turn."""
    if request.param == "no ripgrep":
        monkeypatch.setattr(ripgrep, "find", lambda policy: None)
    return request.param
