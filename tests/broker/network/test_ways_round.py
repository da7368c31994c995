"""Rules hold for a host's other ports, addresses and names, and when the policy changes."""

import os
import socket

import pytest
import trio

from stockade.broker.network import trust
from stockade.broker.network.host_programs import HostPrograms
from support import git_servers
from support.policies import load
from support.processes import eventually
from support.web import curl
from support.workload import assert_ok


def downloads(host):
    return {"host": host, "methods": ["GET"], "effect": "allow"}


def listing(server, name="ok.test"):
    return curl(f"'{server.url(name)}/app.git/info/refs?service=git-receive-pack'")


@pytest.fixture
def ceiling(scratch, monkeypatch):
    (folder := scratch.root / "etc/stockade").mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(folder.parent))
    return lambda text: (folder / "policy.toml").write_text(f"[profiles.c]\n{text}\n")


async def test_a_ceilings_git_holds_wherever_requests_are_read(
    open_session, serve, scratch, ceiling, monkeypatch
):
    git_servers.serve_over_http(server := serve(tls=True), git_servers.Repositories.make(scratch))
    ceiling("git = []")
    monkeypatch.setenv("TOKEN", "a-made-up-token")
    route = {"name": "a", "upstream": server.url(), "secret_env": "TOKEN", "transparent": True}
    async with open_session(hosts=server.rules("ok.test"), credentials=[route]) as session:
        result = await session.run(f"{curl(server.url())}; {listing(server)}")
    assert [seen.target for seen in server.seen] == ["/"] and "403" in result.stderr
    assert any("has `git` and no `hosts`" in notice for notice in result.notices)


async def test_a_name_does_not_pass_round_the_git_rules_of_its_address(open_session, server):
    settings = {
        "git": [{"remote": f"http://{server.address}/app.git"}],
        "http": [{"host": server.at(), "effect": "allow"}],
    }
    async with open_session(hosts=[server.address], **settings) as session:
        result = await session.run(f"{curl(server.url())}; {listing(server)}")
    assert [seen.target for seen in server.seen] == ["/"] and "has `git` rules" in result.stdout


async def test_a_tunnel_to_an_address_ends_when_a_name_gets_rules(
    open_session, server, client, scratch
):
    source = f"""
 far = tunnel("{server.address}")
 open("up", "w").close()
 assert far.recv(1) == b""
 """
    async with open_session(hosts=server.rules("ok.test")) as session:

        async def add_rule():
            assert await eventually((scratch.workspace / "up").exists)
            await session.set_policy(http=[downloads(server.at())])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(add_rule)
            result = await session.run(client(source), timeout=10)
    assert_ok(result)


async def test_an_address_gets_no_tunnel_while_a_name_with_rules_is_unknown(
    open_session, server, monkeypatch
):
    monkeypatch.setattr("stockade.broker.network.dialler._GLANCE_SECONDS", 0.05)

    async def resolver(name, port):
        if name == "slow.test":
            await trio.sleep_forever()
        raise socket.gaierror(socket.EAI_AGAIN if name == "down.test" else socket.EAI_NONAME, "")

    line = curl(f"http://{server.address}/", "--noproxy ''")
    async with open_session(hosts=[server.address], resolver=resolver) as session:
        for name in ("slow.test", "down.test"):
            await session.set_policy(http=[downloads(server.at(name))])
            assert "could not be looked up" in (await session.run(line)).stdout
        assert not server.seen
        await session.set_policy(http=[downloads(server.at("unknown.test"))])
        assert_ok(await session.run(line))


def test_a_grant_counts_in_a_protected_folder_and_after_it_became_a_link(scratch):
    policy, keys, link = load(scratch), f"{scratch.home}/.ssh", scratch.outside / "link"
    link.symlink_to("/bin/sh")
    before = HostPrograms(policy, {}, {str(scratch.home)})
    after = HostPrograms(policy, {}, {str(scratch.home), f"{keys}/config", str(link)})
    for path in (f"{keys}/config", str(link)):
        assert not before.is_writable(path, protected=keys)
        assert after.is_writable(path, protected=keys)


def test_what_another_process_holds_open_counts_as_writable(scratch):
    programs = HostPrograms(load(scratch), {}, set())
    assert programs.is_writable(f"/proc/{os.getppid()}/fd/0")
    assert not programs.is_writable("/proc/self/status")


def test_a_forged_java_store_takes_bounded_memory():
    assert len(trust._in_java_store(b"\x30\x82\x00\x10\x30\x82" * 5000, b"")) == 1000
