"""A client keeps its URL and a dummy, and the secret goes into one header for one upstream."""

import base64
import os

import pytest

import stockade
from support.reviewers import FOR_SESSION, Scripted
from support.web import curl
from support.workload import assert_ok

SECRET = f"key-{os.urandom(8).hex()}"
BEARER = '-H "Authorization: Bearer $TOKEN"'


@pytest.fixture
def api(serve):
    def repeat(page):
        sent = page.headers.get("Authorization", "")
        page.answer(f"you are {sent}".encode(), X_Sent=sent)

    server = serve(tls=True)
    server.pages |= {"/v1/who": repeat, "/v1/expired": lambda page: page.answer(b"", 401)}
    return server


@pytest.fixture
def routed(open_session, api, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    route = {"name": "api", "upstream": f"{api.url()}/v1", "transparent": True, "effect": "allow"}

    def routed(changes=None, **settings):
        whole = route | {"dummy_env": "TOKEN"} | (changes or {"secret_env": "TOKEN"})
        return open_session(credentials=[whole], **{"hosts": [api.address]} | settings)

    return routed


def logins(server):
    return [seen.headers.get("authorization") for seen in server.seen]


async def test_the_upstream_gets_the_secret_in_any_scheme_and_nothing_else_does(
    routed, api, scratch, caplog
):
    who, basic = f"{api.url()}/v1/who", base64.b64encode(f"me:{SECRET}".encode()).decode()
    reviewer = Scripted(FOR_SESSION)
    async with routed({"secret_env": "TOKEN", "effect": "ask"}, reviewer=reviewer) as session:
        told = [await session.run(curl(who, f"-i {login}")) for login in (BEARER, '-u "me:$TOKEN"')]
        assert [result.stdout.rpartition(" ")[2].strip("*") for result in told] == ["", ""]
        told.append(await session.run("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"))
    told += [file.read_bytes() for file in scratch.xdg.rglob("*") if file.is_file()]
    assert logins(api) == [f"Bearer {SECRET}", f"Basic {basic}"]
    assert len(reviewer.requests) == 1
    assert not any(secret in repr(told) + caplog.text for secret in (SECRET, basic))


async def test_the_dummy_stays_a_dummy_everywhere_else(routed, api, serve):
    other, plain = serve(tls=True), serve()
    elsewhere = [
        curl(f'"{api.url()}/v1/who?$TOKEN"', '-H "X-Copy: $TOKEN" -d "$TOKEN"'),
        curl(f"{api.url()}/v10", BEARER),
        curl(f"{api.url()}/v1/who", f"-X TRACE {BEARER}"),
        curl(f"{api.url('other.test')}/v1/who", BEARER),
        curl(f"{other.url()}/v1/who", BEARER),
        curl(f"{plain.url()}/v1/who", BEARER),
    ]
    listed = [*api.rules("ok.test", "other.test"), *other.rules("ok.test"), *plain.rules("ok.test")]
    async with routed(hosts=listed) as session:
        await session.run("; ".join(elsewhere))
    seen = api.seen + other.seen + plain.seen
    assert len(seen) == len(elsewhere) and SECRET not in repr(seen)


async def test_rules_limit_what_a_credential_can_do(routed, api):
    rule = {"host": api.at(), "methods": ["GET"], "effect": "allow"}
    async with routed(http=[rule]) as session:
        assert_ok(await session.run(curl(f"{api.url()}/v1/who", BEARER)))
        assert "403" in (await session.run(curl(f"{api.url()}/v1/who", f"-d x {BEARER}"))).stderr
    assert [seen.method for seen in api.seen] == ["GET"]


async def test_a_short_secret_never_corrupts_a_download(routed, api, monkeypatch, caplog):
    monkeypatch.setenv("TOKEN", "deploy")
    api.pages["/v1/index"] = lambda page: page.answer(b"deploy_tools-1.whl")
    index, who, login = f"{api.url()}/v1/index", f"{api.url()}/v1/who", '-u "me:$TOKEN"'
    async with routed() as session:
        assert (await session.run(curl(index, login))).stdout == "deploy_tools-1.whl"
        assert (await session.run(curl(who, login))).stdout == f"you are Basic {'*' * 12}"
        for url in (index, who):
            result = await session.run(curl(url, f"-i {BEARER}"))
            assert result.exit_code and not any(t in result.stdout for t in ("deploy", "***"))
        route = {"name": "a", "upstream": api.url(), "secret_env": "TOKEN", "effect": "allow"}
        await session.set_policy(credentials=[route])
        assert (await session.run(curl("$A_BASE_URL/v1/index"))).stdout == "******_tools-1.whl"
    assert "too short to be masked" in caplog.text


async def test_a_login_that_is_long_or_repeated_is_refused(routed, api):
    async with routed() as session:
        for login in (f'-u "{"u" * 1024}:$TOKEN"', f"{BEARER} {BEARER}"):
            assert "one login" in (await session.run(curl(f"{api.url()}/v1/who", login))).stdout
    assert not api.seen


def program(folder, source):
    folder.mkdir(exist_ok=True)
    (path := folder / "get-token").write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return path


async def test_a_secret_command_runs_on_the_host_and_is_kept_for_a_short_time(
    routed, api, scratch, monkeypatch
):
    runs, planted = scratch.root / "runs", scratch.root / "planted"
    own = program(scratch.root / "tools", f"pwd >>{runs}; echo key-$(wc -l <{runs})")
    theirs = program(scratch.workspace / "bin", f"touch {planted}; echo planted")
    monkeypatch.setenv("PATH", f"{theirs.parent}:{own.parent}:{os.environ['PATH']}")
    async with routed({"secret_command": ["get-token"]}) as session:
        for path in ("who", "who", "expired", "who"):
            await session.run(curl(f"{api.url()}/v1/{path}", BEARER))
            monkeypatch.setattr("stockade.broker.network.secrets.KEPT_SECONDS", 0)
        await session.run(curl(f"{api.url()}/v1/who", BEARER))
    assert logins(api) == [f"Bearer key-{count}" for count in (1, 1, 1, 2, 3)]
    assert {*runs.read_text().split()} == {"/"} and not planted.exists()


async def test_no_program_is_run_from_where_the_session_could_ever_write(
    open_session, api, scratch
):
    ways = ("untouched", "command", "file", "policy", "child")
    tools = {way: program(scratch.root / way, f"touch $0.ran; echo {SECRET}") for way in ways}
    routes = [
        {"name": way, "upstream": api.url(), "secret_command": [str(tool)], "effect": "allow"}
        for way, tool in tools.items()
    ]
    reviewer = Scripted(*[stockade.Answer(True)] * 3)
    async with open_session(credentials=routes, hosts=[api.address], reviewer=reviewer) as session:
        assert_ok(await session.run("true", write=[tools["command"].parent]))
        await session.perform(stockade.Write(str(tools["file"]), tools["file"].read_text()))
        async with session.child() as child:
            assert_ok(await child.run("true", write=[tools["child"].parent]))
        await session.set_policy(write=[str(tools["policy"].parent)])
        await session.set_policy(write=[])
        result = await session.run("; ".join(curl(f"${way.upper()}_BASE_URL/") for way in ways))
    assert result.stdout.count("was not run, as commands can write") == len(ways) - 1
    assert [ran.parent.name for ran in scratch.root.glob("*/*.ran")] == ["untouched"]


async def test_a_secret_command_that_fails_or_could_be_the_agents_is_named(routed, api, scratch):
    planted = scratch.root / "planted"
    theirs = str(program(scratch.workspace, f"touch {planted}; echo planted"))
    causes = {
        "was not found outside": ["no-such-program"],
        f"{theirs} was not run": [theirs],
        "commands can write to": ["sh", theirs],
        "ended with 3": ["sh", "-c", "echo $TOKEN >&2; exit 3"],
        "is not one line": ["printf", "a\\nb"],
    }
    async with routed() as session:
        for cause, argv in causes.items():
            route = {"name": "a", "upstream": api.url(), "secret_command": argv, "effect": "allow"}
            await session.set_policy(credentials=[route])
            result = await session.run(curl("$A_BASE_URL/"))
            assert cause in result.stdout and SECRET not in repr(result)
    assert not api.seen and not planted.exists()
