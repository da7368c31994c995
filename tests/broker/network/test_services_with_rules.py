"""A rule for a service on the host's loopback holds for clients that use no proxy."""

import pytest

from stockade.backends.landlock.backend import LandlockBackend
from stockade.backends.launcher.host.fallback import ENFORCED
from stockade.policy.access import Widening
from stockade.policy.confinement import compile_policy
from stockade.policy.survey import Survey
from support.policies import load
from support.web import curl, denials


def downloads_from(host):
    return [{"host": host, "methods": ["GET"], "effect": "allow"}]


def direct(url, options=""):
    return curl(url, f"--noproxy '*' {options}")


async def test_a_direct_connection_is_judged(open_session, serve, client):
    plain, secure = serve(), serve(tls=True)
    rules = downloads_from(plain.address) + downloads_from(secure.at("localhost"))
    async with open_session(http=rules, hosts=[plain.address], local_servers=True) as session:
        for server in (plain, secure):
            url, known_as = server.url("localhost"), server.url("127.0.0.1")
            result = await session.run(f"{direct(url, '-d x')} >&2; {direct(url)}")
            assert (result.stdout, denials(result)) == ("hello", [(f"POST {known_as}/", True)])
            assert [seen.method for seen in server.seen] == ["GET"]

        plain.shutdown()
        plain.server_close()  # a command that took its place would get what the broker sends it
        taking = await session.run(client(f"socket.create_server(('127.0.0.1', {plain.port}))"))
        assert "Address already in use" in taking.stderr


async def test_questions_and_denials_go_to_the_command_that_connected(open_session, server):
    asked = []

    async def reviewer(request):
        asked.append(request)
        return len(asked) == 1

    url = server.url("127.0.0.1")
    async with open_session(http=downloads_from(server.address), reviewer=reviewer) as session:
        before = await session.start("read _")
        job = await session.start(f"read _; {direct(f'{url}/no', '-d x')}")
        after = await session.start("read _")
        assert (await session.run(direct(f"{url}/", "-d x"))).stdout == "hello"
        results = []
        for each in (job, before, after):
            await each.write("\n")
            results.append(await each.wait())
    assert [denials(result) for result in results] == [[(f"POST {url}/no", True)], [], []]
    assert ["curl" in request.program for request in asked] == [True, True]
    assert [seen.target for seen in server.seen] == ["/"]


@pytest.mark.parametrize("is_connected", [False, True])
async def test_a_new_rule_holds_for_a_running_command(open_session, server, client, is_connected):
    connect = f"end = socket.create_connection(('127.0.0.1', {server.port}))"
    script = client(f"""
        {connect if is_connected else ""}
        print("ready", flush=True); input()
        {"" if is_connected else connect}
        end.sendall(b"POST /late HTTP/1.1\\r\\nHost: {server.address}\\r\\n\\r\\n"); end.recv(1)
    """)
    async with open_session(hosts=[server.address]) as session:
        assert (await session.run(direct(server.url("127.0.0.1"), "-d x"))).stdout == "hello"
        job = await session.start(script)
        await job.wait_for("ready")
        await session.set_policy(http=downloads_from(server.address))
        await job.write("\n")
        await job.wait()
        assert (await session.run(direct(server.url("127.0.0.1")))).stdout == "hello"
    assert [(seen.method, seen.target) for seen in server.seen] == [("POST", "/"), ("GET", "/")]


@pytest.mark.parametrize("backend", ["linux-landlock"])
async def test_a_backend_that_cannot_redirect_never_reaches_the_service(
    open_session, server, monkeypatch
):
    monkeypatch.setattr(LandlockBackend, "enforces", ENFORCED)
    url = server.url("127.0.0.1")
    async with open_session(hosts=[server.address]) as session:
        job = await session.start("read _")
        await session.set_policy(http=downloads_from(server.address))
        assert (await job.wait()).reason == "policy_narrowed"
        assert (await session.run(direct(url))).exit_code == 7
        assert server.connections == 0
        assert (await session.run(curl(url, "--noproxy ''"))).stdout == "hello"


@pytest.mark.parametrize(
    ("host", "stays"),
    [("localhost:8443", False), ("127.0.0.0/8", False), ("a.test:8443", False), ("a.test", True)],
)
def test_the_whole_loopback_is_not_opened_beside_a_service_with_rules(scratch, host, stays):
    keys = {"local_servers": True, "hosts": ["127.0.0.1:8443"], "http": downloads_from(host)}
    assert compile_policy(load(scratch, **keys), Survey(), None, Widening()).local_servers is stays
