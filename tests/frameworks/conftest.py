import pytest

from support.scratch import make_scratch


@pytest.fixture(scope="module", autouse=True)
def scratch():
    with make_scratch() as folders, pytest.MonkeyPatch.context() as patch:
        for name, value in folders.environment().items():
            patch.setenv(name, value)
        yield folders
