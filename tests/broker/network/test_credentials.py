"""The broker adds a route's secret, and no command ever has it."""

import gzip
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stockade
from stockade.broker.network.exchange import Redactor
from support.policies import decision, load, seeded
from support.reviewers import Scripted
from support.web import curl, denials

CALL = curl('"$API_BASE_URL"/who', '-H "Authorization: Bearer $API_KEY"')


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("API_KEY", value := f"key-{os.urandom(8).hex()}")
    return value


@pytest.fixture
def api(serve):
    def repeat(page):
        sent = page.headers["Authorization"]
        page.answer(f"you are {sent}".encode(), X_Sent=sent)

    server = serve(tls=True)
    server.pages["/v1/who"] = repeat
    return server


@pytest.fixture
def route(api, secret):
    return {
        "name": "api",
        "upstream": f"{api.url()}/v1",
        "format": "Bearer {secret}",
        "secret_env": "API_KEY",
        "effect": "allow",
    }


@pytest.fixture
def routed(open_session, api, route):
    return lambda **settings: open_session(credentials=[route], hosts=api.rules(), **settings)


@pytest.mark.parametrize("profile", ["workspace-write", "full-access"])
async def test_the_upstream_gets_the_secret_and_nothing_else_does(
    routed, scratch, api, secret, caplog, profile
):
    async with routed(profile=profile, env=["API_KEY"]) as session:
        events = session.events(review=False)
        call = await session.run(f"{CALL} -i")
        search = await session.run("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline")
        told = [session.describe(), call, search]
    told += [event async for event in events]
    told += [file.read_bytes() for file in scratch.xdg.rglob("*") if file.is_file()]
    assert [(s.target, s.headers["authorization"]) for s in api.seen] == [
        ("/v1/who", f"Bearer {secret}")
    ]
    assert call.stdout.endswith(f"you are Bearer {'*' * len(secret)}")
    assert "API_KEY=stockade-" in search.stdout
    assert secret not in repr(told) + caplog.text


async def test_first_use_asks_once_for_each_command(routed, route, api):
    route["effect"], reviewer = "ask", Scripted(False, True)
    async with routed(reviewer=reviewer) as session:
        refused = await session.run(CALL)
        assert (denials(refused), api.connections) == ([(route["upstream"], True)], 0)
        assert (await session.run(f"{CALL} && {CALL}")).ok
    assert [request.reason for request in reviewer.requests] == ["credential_route"] * 2


def test_consent_to_one_route_is_none_to_another_with_the_same_upstream(scratch, route):
    def effect(*routes):
        policy = load(scratch, credentials=routes)
        return decision(policy, "external", route["upstream"], "credential_use").effect

    assert effect(route) == "allow"
    assert effect(route, route | {"name": "root", "effect": "ask"}) == "ask"


async def test_a_secret_file_is_read_at_each_use_and_is_denied_to_commands(
    routed, route, scratch, api
):
    del route["secret_env"]
    route["secret_file"], file = "token", scratch.workspace / "token"
    file.write_bytes(b"\xef\xbb\xbffirst\r\n")
    async with routed(reviewer=Scripted(True, True)) as session:
        assert (await session.run(CALL)).ok
        assert "first" not in (await session.run("cat token")).stdout
        assert (await session.perform(stockade.Read("token"))).status == "denied"
        file.write_text("second\n")
        assert (await session.run(CALL)).ok
        file.write_text("two\nlines")
        assert "is not one line" in (await session.run(CALL)).stdout
    assert [s.headers["authorization"] for s in api.seen] == ["Bearer first", "Bearer second"]


@pytest.mark.parametrize(
    "variable", [None, "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]
)
async def test_the_upstream_must_be_vouched_for_by_the_users_authorities(
    routed, api, scratch, distrust, monkeypatch, variable
):
    if variable:
        monkeypatch.setenv(variable, str(scratch.root / "ca.pem"))
    async with routed() as session:
        result = await session.run(CALL)
    assert (result.ok, len(api.seen)) == (bool(variable), bool(variable))
    assert variable or "certificate verify failed" in result.stdout


@pytest.mark.parametrize(("name", "is_named"), [("localhost", True), ("wrong.test", False)])
async def test_the_certificate_must_name_the_upstream(routed, route, api, name, is_named):
    route["upstream"] = f"{api.url(name)}/v1"
    async with routed() as session:
        assert (await session.run(CALL)).ok == is_named
    assert [seen.headers["host"] for seen in api.seen] == [api.at(name)] * is_named


async def test_a_request_stays_within_the_route(speak, route, api):
    api.pages["/v1/away"] = lambda page: page.answer(b"", 302, Location=api.url("other.test"))
    api.pages["/v1/packed"] = lambda page: page.answer(
        gzip.compress(page.headers["Authorization"].encode()), Content_Encoding="gzip"
    )
    await speak(
        rf"""
        base = "/" + os.environ["API_BASE_URL"].split("/", 3)[3]
        for path in ("/../x", "/%2e%2e/x", "/a/..%2f..", "/%252e%252e/x", "/..;/x", "/a\\..\\.."):
            assert ask(head(f"GET {{base}}{{path}}"))[0] == 400, path
        assert ask(head(f"TRACE {{base}}/who"))[0] == 400
        for target in (f"{{base}}@no.test/", f"{{base}}x/who", "/guess/api/who", "/"):
            assert ask(head(f"GET {{target}}"))[0] == 404, target
        assert ask(head("CONNECT {api.at()}"))[0] == 403
        assert ask(head(f"GET {{base}}/away", "Connection: authorization"))[0] == 302
        assert ask(head(f"GET {{base}}/packed", "Accept-Encoding: gzip", "Range: 1-"))[0] == 502
        """,
        credentials=[route],
        hosts=api.rules(),
    )
    assert [seen.target for seen in api.seen] == ["/v1/away", "/v1/packed"]
    for seen in api.seen:
        assert (seen.headers["host"], seen.headers["accept-encoding"]) == (api.at(), "identity")
        assert seen.headers.keys() == {"host", "accept-encoding", "authorization"}


async def test_a_route_lifts_no_denial_and_a_child_can_do_without_it(routed, api):
    async with routed() as session:
        async with session.child(deny_hosts=["ok.test"]) as child:
            assert denials(await child.run(CALL)) == [(api.at(), False)]
        async with session.child(credentials=[]) as child:
            assert (await child.run('echo "$API_BASE_URL$API_KEY"')).stdout == "\n"
        assert api.connections == 0
        async with session.child() as child:
            assert (await child.run(CALL)).ok


@pytest.mark.parametrize(
    "change",
    [
        {"upstream": "http://ok.test"},
        {"upstream": "https://user@ok.test"},
        {"secret_file": "token"},
        {"header": "A: b\r\nC"},
        {"format": "no place for it"},
    ],
)
def test_a_wrong_route_is_refused(scratch, route, change):
    with pytest.raises(stockade.PolicyError):
        load(scratch, credentials=[route | change])


@seeded(100)
@given(st.lists(st.text("abc", max_size=6).map(str.encode), max_size=8))
def test_a_secret_is_removed_wherever_the_response_is_cut(pieces):
    redactor = Redactor(b"aba")
    passed = b"".join(map(redactor.piece, pieces)) + redactor.rest()
    assert passed == b"".join(pieces).replace(b"aba", b"***")


@seeded(200)
@given(st.text("ab", min_size=1, max_size=8).map(str.encode), st.text("ab").map(str.encode))
def test_only_what_could_start_a_secret_is_held_back(secret, data):
    redactor = Redactor(secret)
    redactor.piece(data)
    starts = (secret[:size] for size in range(len(secret)))
    assert redactor.rest() == max(filter(redactor.whole(data).endswith, starts), key=len)
