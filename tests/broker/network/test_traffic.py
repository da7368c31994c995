"""Bytes arrive as they were sent, and a bad client or server harms only its own connection."""

import hashlib
import random
import resource
import threading
import types

import psutil
import pytest
import trio.testing

from stockade.broker.network import exchange, gateway, proxy, relay
from support.processes import HANG_LIMIT, eventually
from support.web import curl
from support.workload import assert_ok


@pytest.fixture(autouse=True)
def no_handler_fails(caplog):
    yield
    assert caplog.get_records("call") == []


@pytest.mark.parametrize("options", ["", "--proxytunnel", "-H Transfer-Encoding:chunked"])
async def test_large_bodies_arrive_whole_both_ways(open_session, scratch, server, options):
    data = random.Random(0).randbytes(12_000_000)
    (scratch.workspace / "data").write_bytes(data)
    server.pages["/back"] = lambda page: page.answer(server.seen[-1].body)
    line = curl(f"{server.url()}/back", f"{options} --data-binary @data")
    async with open_session(hosts=server.rules("ok.test")) as session:
        result = await session.run(f"{line} | (sleep 0.1; sha256sum)")
    assert result.stdout.split()[0] == hashlib.sha256(data).hexdigest()


async def test_a_tunnel_keeps_early_bytes_and_a_half_close(speak, server):
    await speak(f"""
        connection = dial()
        connection.sendall(head("CONNECT {server.at()}") + head("GET /"))
        connection.shutdown(socket.SHUT_WR)
        assert rest(connection).endswith(b"hello")
    """)


async def test_a_body_has_one_length_for_both_ends(speak, server):
    await speak(rf"""
        both = head("POST {server.url()}/", "Content-Length: 2", "Transfer-Encoding: chunked")
        assert ask(both + b"4\r\nbody\r\n0\r\n\r\n")[0] == 200
        hidden = head("POST {server.url()}/", "Content-Length: 4", "Connection: content-length")
        assert ask(hidden + b"body")[0] == 200
    """)
    assert [(s.body, s.headers.get("content-length")) for s in server.seen] == [
        (b"body", None),
        (b"body", "4"),
    ]


async def test_bad_requests_and_answers_are_refused_while_others_carry_on(speak, server):
    server.pages["/junk"] = lambda page: page.wfile.write(b"not HTTP\r\n\r\n")
    await speak(
        rf"""
        import random
        good, slow = tunnel("{server.at()}"), dial()
        slow.sendall(b"GET http")
        for request, status, words in [
            (b"\x16\3\1 hello\r\n\r\n", 400, "not valid HTTP"),
            (head("GET {server.url()}/", "X: " + "x" * 200_000), 431, "too long"),
            (head("GET https://{server.at()}/"), 400, "CONNECT"),
            (head("CONNECT {server.at()}", "Content-Length: 1") + b"x", 400, "no body"),
            (head("CONNECT ok.test:0"), 400, "port"),
            (head("CONNECT outside.test:443"), 502, "could not be resolved"),
            (head("GET {server.url()}/junk"), 502, "not HTTP"),
        ]:
            got = ask(request)
            assert got[0] == status and words in got[1], got
        noise = random.Random(0)
        for start in (b"", b"\5", b"\5\1\0\5\1\0", b"\5\1\2\1", b"CONNECT ", b"GET /") * 15:
            with dial() as connection:
                connection.sendall(start + noise.randbytes(noise.randrange(40)))
        assert ask(head("GET /"), good) == ask(head("GET {server.url()}/")) == (200, "hello")
        """,
        hosts=[*server.rules("ok.test"), "outside.test"],
    )


async def test_a_slow_head_is_refused(speak, monkeypatch):
    monkeypatch.setattr(exchange, "HEAD_SECONDS", 0.4)
    await speak(r"""
        silent, http, socks = dial(), dial(), dial()
        http.sendall(b"GET http://ok")
        socks.sendall(b"\5")
        assert (rest(silent), answer(http)[0], rest(socks)[:2]) == (b"", 408, b"\5\1")
    """)


@pytest.fixture
def hanging(server):
    """/hang never answers. The event is set when the proxy hangs up on it."""
    left = threading.Event()
    server.pages["/hang"] = lambda page: page.rfile.read(1) or left.set()
    return left


async def test_idle_connections_are_closed(speak, server, hanging, monkeypatch):
    monkeypatch.setattr(relay, "IDLE_SECONDS", 0.2)
    await speak(f"""
        idle = tunnel("{server.at()}")
        assert ask(head("GET {server.url()}/hang"))[0] == 504
        assert rest(idle) == b""
    """)


async def test_a_client_that_has_left_frees_its_server(speak, server, hanging, monkeypatch):
    monkeypatch.setattr(exchange, "_HALF_CLOSED_SECONDS", 0.1)
    server.pages["/left"] = lambda page: page.answer(b"%d" % hanging.wait(HANG_LIMIT / 3))
    await speak(f"""
        with dial() as connection:
            connection.sendall(head("GET {server.url()}/hang"))
        assert ask(head("GET {server.url()}/left")) == (200, "1")
    """)


async def test_one_connection_too_many_is_refused_until_another_closes(speak, server, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 8)
    await speak(f"""
        tunnels = [tunnel("{server.at()}") for _ in range(8)]
        status, why = ask(head("CONNECT {server.at()}"))
        assert status == 503 and "At most 8" in why, why
        for each in tunnels[:4]:
            assert ask(head("GET /", "Connection: close"), each) == (200, "hello")
            rest(each), each.close()
        tunnel("{server.at()}")
    """)


async def test_connections_leave_the_broker_descriptors_to_work_with(open_session, client):
    script = client("""
        held = []
        for _ in range(300):
            held.append(connection := dial())
            connection.sendall(b"\\5\\1\\0")
            if connection.recv(2, socket.MSG_PEEK) != b"\\5\\0":
                exit(print(*answer(connection)))
    """)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with open_session() as session:
        assert_ok(await session.run("true"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, usual[1]))
        try:
            result = await session.run(script)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert result.stdout.startswith("503") and "ulimit" in result.stdout, result


async def test_connections_are_logged_once_and_end_with_their_command(
    open_session, client, scratch, server
):
    def to_the_server():
        return [c for c in psutil.Process().net_connections() if c.raddr[1:] == (server.port,)]

    release = threading.Event()
    server.pages["/hold"] = lambda page: release.wait(HANG_LIMIT)
    script = client(f"""
        tunnels = [tunnel("{server.at()}") for _ in range(50)]
        assert {{ask(head("GET /"), each) for each in tunnels}} == {{(200, "hello")}}
        tunnels[0].sendall(head("GET /hold"))
    """)
    async with open_session(hosts=server.rules("ok.test")) as session:
        assert_ok(await session.run(script))
        assert await eventually(lambda: not to_the_server(), limit=10)
    release.set()
    assert server.connections == 50
    log = "".join(file.read_text() for file in (scratch.xdg / "state").rglob("*.jsonl"))
    assert log.count(f"hosts: {server.at()}") == 1


async def test_a_download_that_the_client_abandons_ends_quietly(speak, server, serve, monkeypatch):
    def endless(page):
        page.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
        for _ in range(1000):
            page.wfile.write(bytes(1 << 20))

    ruled = serve()
    server.pages["/big"] = ruled.pages["/big"] = endless
    monkeypatch.setenv("KEY", "a secret that is long enough")
    upstream, judged = f"http://{server.address}", ruled.at("other.test")
    route = {"name": "api", "upstream": upstream, "secret_env": "KEY", "url_env": "API"}
    route["effect"] = "allow"
    await speak(
        f"""
        import struct
        route = "/" + os.environ["API"].split("/", 3)[3]
        targets = ["{server.url()}", "{ruled.url("other.test")}", route]
        ways = [(dial, target) for target in targets]
        ways += [(lambda at=at: tunnel(at), "") for at in ("{server.at()}", "{judged}")]
        for connect, target in ways * 5:
            with connect() as connection:
                connection.sendall(head(f"GET {{target}}/big").replace(b"no.test", b"{judged}"))
                assert exactly(connection, 12).endswith(b"200")
                time.sleep(0.01)  # for the proxy to be held up in sending
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert ask(head("GET {server.url()}/")) == (200, "hello")
        """,
        hosts=[*server.rules("ok.test"), ruled.address],
        http=[{"host": judged, "methods": ["GET"], "effect": "allow"}],
        credentials=[route],
    )


async def test_plain_http_gets_via_and_early_hints(speak, server):
    def hinting(page):
        page.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n")
        page.answer(b"done")

    server.pages["/hints"] = hinting
    await speak(f"""
        connection = dial()
        connection.sendall(head("GET {server.url()}/hints", "Connection: close"))
        hints, final, _ = rest(connection).split(b"\\r\\n\\r\\n")
        assert b" 103" in hints and b"a.css" in hints and b"Via: 1.1 stockade" in final
        connection = dial()
        connection.sendall(head("GET {server.url()}/hints").replace(b"/1.1", b"/1.0"))
        assert b"a.css" not in rest(connection)
    """)
    assert [seen.headers["via"] for seen in server.seen] == ["1.1 stockade", "1.0 stockade"]


@pytest.mark.parametrize("is_ours", [True, False])
async def test_a_socks_login_fails_for_a_stranger(is_ours):
    ours, theirs = trio.testing.memory_stream_pair()
    unused = dict.fromkeys(proxy.ProxyConnection.__struct_fields__)
    known = {"stream": ours, "link": types.SimpleNamespace(), "token": b"right"}
    server = proxy.ProxyConnection(**unused | known | {"is_ours": lambda: is_ours})
    await theirs.send_all(b"\5\1\2" + b"\1\1u\5wrong")
    await theirs.send_eof()
    await server.serve()
    assert (await theirs.receive_some())[:4] == b"\5\2\1" + (b"\0" if is_ours else b"\1")
