import pytest

from stockade.backends.seatbelt import macos
from support.seatbelt.injection import stand_ins


@pytest.fixture
def backend():
    return "seatbelt"


@pytest.fixture
def inject(scratch, monkeypatch):
    """Makes the backend usable here, and returns what that took."""

    def inject(**others):
        values = stand_ins(scratch.root) | others
        for name, value in values.items():
            monkeypatch.setattr(macos, name, value)
        return values

    return inject
