import pytest

from support.subjects import Confined, Unconfined


@pytest.fixture
def backend():
    return "linux-landlock"


@pytest.fixture(params=["control", "linux-landlock"])
def subject(request, scratch):
    return Unconfined(scratch) if request.param == "control" else Confined(scratch, request.param)
