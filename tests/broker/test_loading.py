"""What may take long to read is read off the event loop."""

import threading

from stockade.policy import git_keys
from stockade.policy.loading import file


def noting_threads(monkeypatch, module, name):
    threads, function = [], getattr(module, name)

    def call(*arguments, **keywords):
        threads.append(threading.current_thread())
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, name, call)
    return threads


async def test_policy_files_and_gits_configuration_are_read_in_threads(
    scratch, open_session, monkeypatch
):
    scratch.host("repo; put .stockade.toml 'version = 1'")
    loads = noting_threads(monkeypatch, file, "parse")
    judgements = noting_threads(monkeypatch, git_keys, "refused_keys")
    async with open_session() as session:
        await session.set_policy()
        assert (await session.run("git config user.name a")).ok
    assert len(loads) == 2 and judgements
    assert threading.current_thread() not in loads + judgements
