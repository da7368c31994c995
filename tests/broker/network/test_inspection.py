"""Nothing gets round a host's rules, and the server receives exactly what was judged."""

import json
import threading
from urllib.parse import unquote

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stockade
from stockade.broker.network import requests
from stockade.broker.network.http_error import HttpError
from support.policies import seeded
from support.processes import HANG_LIMIT
from support.reviewers import Scripted
from support.web import curl, denials
from support.workload import assert_ok

# `send` opens a connection, as CONNECT, SNI and Host each name it, and returns the status.
SEND = """
 import json, ssl
 context = ssl.create_default_context()
 def secure(target, name):
     return context.wrap_socket(tunnel(target), server_hostname=name)
 def send(line, *headers, body="", to=AT, name="ok.test", host=AT):
     text = "\\r\\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", body])
     return ask(text.encode("latin-1"), secure(to, name))[0]
"""


@pytest.fixture
def server(serve):
    return serve(tls=True)


def downloads(server, path="/**"):
    return {"host": server.at(), "methods": ["GET", "HEAD"], "path": path, "effect": "allow"}


@pytest.fixture
def ruled(open_session, server):
    def ruled(*rules, **settings):
        settings = {"hosts": [server.address]} | settings
        return open_session(http=list(rules) or [downloads(server)], **settings)

    return ruled


@pytest.fixture
def script(client, server):
    return lambda source: client(f"AT = {server.at()!r}{SEND}{source}")


def arrived(server):
    return [f"{seen.method} {seen.target}" for seen in server.seen]


async def test_no_trick_gets_a_refused_request_to_the_server(ruled, script, server, serve):
    other = serve(tls=True)
    server.pages["/pub/ok"] = lambda page: page.answer(b"ok")
    paths = ["/pub/../x", "/pub/%2e%2e/x", "/pub/%252e%252e/x", "/pub/..;/x", "/pub/..%2fx"]
    paths += ["/pub/%5c..", "/pub/%c0%ae%c0%ae/x", "/pub/%00", "/pub/ok?_method=DELETE"]
    source = f"""
 assert send("GET /pub/ok", "X-HTTP-Method-Override: PUT", "X_Original_URL: /x") == 200
 assert send("POST /pub/ok", "Content-Length: 1", body="x") == 403
 assert send("GET /pub/ok", "Content-Length: 1", body="x") == 403
 assert send("GET /pub/ok", "Upgrade: websocket", "Connection: Upgrade") == 403
 assert send("GET /pub/ok", "Upgrade: h2c", "Connection: Upgrade") == 200
 assert send("GET /x") == 403
 assert {{send("GET " + path) for path in {paths}}} == {{400}}
 assert send("GET /pub/ok", "Content-Length: 0", "Transfer-Encoding: chunked") == 400
 assert send("GET /pub/ok", "Content-Length: 0", "Content-Length: 9") == 400
 assert send("GET /pub/ok", host="{server.at("other.test")}") == 400
 assert send("GET https://{server.at("other.test")}/pub/ok") == 400
 assert send("CONNECT {server.at()}") == 400
 assert send("GET /pub/ok", to="{other.at()}", host="{other.at()}") == 403
 assert ask(head("CONNECT {server.address}"))[0] == 403
 assert ask(b"SSH-2.0-x\\r\\n\\r\\n", tunnel(AT))[0] == 400
 try:
     send("GET /pub/ok", name="other.test")
 except ssl.SSLError:
     print("refused")
"""
    socks = '-x "socks5h${ALL_PROXY#http}"'
    async with ruled(downloads(server, "/pub/**"), hosts=[server.address, "ok.test"]) as session:
        result = await session.run(script(source))
        through_socks = await session.run(curl(f"{server.url()}/pub/ok", f"{socks} -d x"))
        direct = await session.run(curl(f"https://{server.address}/pub/ok", "-k -d x"))
    assert result.stdout == "refused\n", result
    assert (f"POST {server.url()}/pub/ok", True) in denials(result)
    assert "403" in through_socks.stderr and direct.exit_code
    assert arrived(server) == ["GET /pub/ok"] * 2 and not other.connections
    assert [{*seen.headers} for seen in server.seen] == [{"host"}] * 2


async def test_plain_http_and_a_route_are_held_to_the_rules(open_session, serve, monkeypatch):
    monkeypatch.setenv("KEY", "the-secret")
    server = serve()
    rule = downloads(server) | {"host": server.address}
    route = {"name": "a", "upstream": f"http://{server.address}", "secret_env": "KEY"}
    by_name = f"http://{server.at('other.test')}/"
    settings = {"credentials": [route | {"effect": "allow"}], "hosts": [server.at("other.test")]}
    async with open_session(http=[rule], **settings) as session:
        for url in (f"--noproxy '' http://{server.address}/", "$A_BASE_URL/"):
            assert_ok(await session.run(curl(url)))
            assert "403" in (await session.run(curl(url, "-d x"))).stderr
        assert "403" in (await session.run(curl(by_name, "-d x"))).stderr
    assert arrived(server) == ["GET /"] * 2


async def test_an_approved_request_is_one_request_and_is_logged_without_its_query(
    ruled, server, scratch
):
    reviewer, post = Scripted(True), curl(f"'{server.url()}/?token=private'", "-d body")
    async with ruled(reviewer=reviewer) as session:
        assert_ok(await session.run(post))
        assert (await session.run(post)).reason == "blocked_network"
    assert [(r.capability, r.resource) for r in reviewer.requests] == [
        ("http", f"POST {server.url()}/")
    ] * 2
    assert [seen.body for seen in server.seen] == [b"body"]
    log = "".join(file.read_text() for file in scratch.xdg.rglob("*.jsonl"))
    assert f"POST {server.url()}/" in log and "private" not in log


@pytest.mark.parametrize("is_offered", [True, False])
async def test_a_host_can_be_approved_for_downloads_alone(open_session, server, is_offered):
    reviewer = Scripted(stockade.Answer(True, stockade.Scope.SESSION, download_only=True))
    async with open_session(hosts=[server.address], reviewer=reviewer) as session:
        assert not is_offered or await session.offer_download_only()
        first = await session.run(curl(server.url()))
        assert first.stdout == "hello" if is_offered else first.reason == "blocked_network"
        assert (await session.run(curl(server.url()))).stdout == "hello"
        assert "403" in (await session.run(curl(server.url(), "-d x"))).stderr
    assert [r.offers_download for r in reviewer.requests] == [is_offered, False]
    assert {*arrived(server)} == {"GET /"}


async def test_a_new_rule_closes_an_open_tunnel(open_session, server, script):
    source = ' c = secure(AT, "ok.test"); print("open", flush=True); print(len(rest(c)))'
    async with open_session(hosts=server.rules("ok.test")) as session:
        job = await session.start(script(source))
        assert await job.wait_for("open", HANG_LIMIT)
        await session.set_policy(http=[downloads(server)])
        result = await job.wait()
    assert "timed out" not in result.stderr and not server.seen


async def test_responses_stream_and_one_connection_serves_many_commands(ruled, script, server):
    was_read = threading.Event()

    def slowly(page):
        page.answer(b"", **{"Content-Length": "2"})
        page.wfile.write(b"a")
        was_read.wait(HANG_LIMIT)
        page.wfile.write(b"b")

    def hang_up(page):
        page.close_connection = True
        server.pages["/once"] = lambda page: page.answer(b"again")

    server.pages |= {"/slow": slowly, "/once": hang_up}
    async with ruled() as session:
        stream = curl(f"{server.url()}/slow", "-N")
        result = await session.run(stream, on_output=lambda *_: was_read.set())
        assert (result.stdout, was_read.is_set()) == ("ab", True)
        many = await session.run(curl(f"'{server.url()}/?[1-20]'"))
        assert many.stdout.count("</html>") == 20 and server.connections == 1
        assert (await session.run(curl(f"{server.url()}/once"))).stdout == "again"


async def test_an_upstream_that_cannot_be_verified_gets_nothing(ruled, server, distrust):
    async with ruled() as session:
        result = await session.run(curl(server.url(), "-k"))
    assert "certificate verify failed" in result.stdout and not server.seen


async def test_an_install_may_make_more_requests_than_a_command_may_try_hosts(
    ruled, server, monkeypatch
):
    monkeypatch.setattr("stockade.broker.network.connections._MAX_NEEDS", 5)
    async with ruled() as session:
        await session.run(f"curl -s '{server.url()}/[1-12]'")
    assert len(server.seen) == 12


PIECES = ["/", "/", "a", "pub", ".", "..", "%2e", "%2E", "%2f", "%25", "2e", ";", "%5c", "\\", "@"]
PIECES += ["%20", "%", "?", "#", "//", "%ef%bc%8e", "%00", "*", "%c3%a9"]
targets = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda parts: "/" + "".join(parts))


async def test_the_server_receives_the_very_path_that_was_judged(ruled, script, server, scratch):
    sent = []
    seeded(150)(given(target=targets)(lambda target: sent.append(target)))()
    (scratch.workspace / "targets").write_text(json.dumps(sent := sorted(set(sent))))
    source = ' [send("GET " + target) for target in json.load(open("targets"))]'
    reviewer = Scripted(*[True] * len(sent))
    async with ruled(downloads(server) | {"effect": "ask"}, reviewer=reviewer) as session:
        assert_ok(await session.run(script(source)))
    judged = [r.resource.removeprefix(f"GET {server.url()}") for r in reviewer.requests]
    received = [seen.target.partition("?")[0] for seen in server.seen]
    assert judged == list(dict.fromkeys(received))
    assert 20 < len(received) < len(sent)


@seeded(500)
@given(targets)
def test_no_way_of_decoding_an_accepted_path_moves_it_to_another_folder(target):
    request = h11.Request(method="GET", target=target.encode("latin-1"), headers=[("host", "a")])
    try:
        reading = requests.read(request, "https", "a", 443)
    except HttpError as refusal:
        assert refusal.status == 400
        return
    assert (reading.need.path.encode() + reading.query) == request.target
    path = reading.need.path
    for _ in range(5):
        names = [name.partition(";")[0] for name in path.replace("\\", "/").split("/")]
        assert not {".", ".."} & {*names}
        path = unquote(path)
