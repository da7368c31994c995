import pytest

from stockade.broker.network.git import ssh_config
from support import git_servers


@pytest.fixture
def repositories(scratch):
    return git_servers.Repositories.make(scratch)


@pytest.fixture
def sshd(scratch, repositories, monkeypatch):
    monkeypatch.setattr(ssh_config, "account_home", lambda: str(scratch.home))
    with git_servers.serving_ssh(scratch, monkeypatch) as server:
        yield server
