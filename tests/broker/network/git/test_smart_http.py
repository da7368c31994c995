"""Every spelling of git's requests is either judged as git's, or refused."""

import gzip

import pytest

from stockade.broker.network.git import pkt_lines, pushes
from stockade.broker.network.git.smart_http import classify
from stockade.broker.network.http_error import HttpError
from stockade.policy.needs import HttpNeed
from support.backends import BACKENDS


def classified(line):
    method, target = line.split(" ")
    path, _, query = target.partition("?")
    return classify(HttpNeed(method, "https", "a.test", 443, path), query.encode())


def test_the_plain_forms_name_their_remote():
    for line, path, is_push, is_advertisement in (
        ("GET /a/b.git/info/refs?service=git-upload-pack", "/a/b.git", False, True),
        ("GET /a/info/refs?service=git-receive-pack", "/a", True, True),
        ("POST /My%20Team/_git/%c3%a9/git-upload-pack", "/My Team/_git/é", False, False),
        ("POST /a/git-upload-pack/git-receive-pack", "/a/git-upload-pack", True, False),
    ):
        git = classified(line)
        assert (git.remote.path, git.is_push, git.is_advertisement) == (
            path,
            is_push,
            is_advertisement,
        )


def test_any_other_spelling_is_refused():
    ends = ("/", ";x", ".json", "/x", "?x", "%20", "%3Fx", ".")
    for line in (
        *(f"POST /a/git-receive-pack{end}" for end in ends),
        *(f"POST {a}/git-receive-pack" for a in ("", "/a/", "//a", "/%61", "/a%2fb", "/a;x")),
        *(f"POST /a{b}-receive-pack" for b in ("/GIT", "/%67it", "/%2567it", "%2fgit")),
        *(f"{method} /a/git-receive-pack" for method in ("GET", "PUT", "PATCH")),
        *(
            f"GET /a/{b}?service=git-receive-pack"
            for b in ("info/refs/", "info//refs", "Info/Refs")
        ),
        "GET /a/info/refs?service=git-upload-pack&service=git-receive-pack",
        "GET /a/info/refs?%73ervice=git-upload-pack",
        "POST /a/info/refs?service=git-receive-pack",
        "POST /a?service=git-receive-pack",
        "POST /daemon.cgi?svc=git&q=/git-receive-pack",
    ):
        with pytest.raises(HttpError) as refusal:
            classified(line)
        assert refusal.value.status == 400, line


def test_other_requests_are_left_to_the_http_rules():
    lines = ("GET /a/info/refs", "GET /docs/git-receive-pack.txt", "POST /a/info/lfs/objects/batch")
    lines += ("POST /assets?name=git-upload-pack.tar.gz",)
    assert [classified(line) for line in lines] == [None] * 4


def head(*refs, capabilities=b"report-status"):
    lines = [b"%s %s refs/heads/%s" % (b"0" * 40, b"1" * 40, ref.encode()) for ref in refs]
    lines[0] += b"\0" + capabilities
    return b"".join(map(pkt_lines.encode, lines)) + pkt_lines.FLUSH


@pytest.mark.parametrize("backend", BACKENDS[:1])
async def test_a_body_arrives_unchanged_or_not_at_all(open_session, scratch, serve):
    server, zipped = serve(tls=True), "-H Content-Encoding:gzip"
    server.pages["/app.git/git-receive-pack"] = lambda handler: handler.answer(b"arrived")
    good, bad = head("agent/a") + b"PACK" * 50000, head("agent/a", "main") + b"PACK"
    cases = [
        (good, "-H Expect:100-continue --expect100-timeout 60", "arrived"),
        (good, "-H Transfer-Encoding:chunked", "arrived"),
        (gzip.compress(good), zipped, "arrived"),
        (b"0000", "", "arrived"),
        (gzip.compress(bad), zipped, "ng refs/heads/main stockade: "),
        (gzip.compress(bad[:120]) + gzip.compress(bad[120:]), zipped, "has no end"),
        (gzip.compress(pkt_lines.encode(b"shallow " + b"1" * 40) * 99999), zipped, "1 MiB"),
        (good, zipped, "cannot be judged"),
        (good, "-H Content-Encoding:br", "plain or in gzip"),
        (b"0000" + bad, "", "changes no ref"),
        (bad[:120], "", "has no end"),
        (head("main", capabilities=b""), "", "refs/heads/main"),
        (head(*(f"agent/{n}" for n in range(pushes.MAX_REFS + 1))), "", "at most 200 refs"),
    ]
    url, lines = f"{server.url()}/app.git", []
    for number, (body, options, _) in enumerate(cases):
        (scratch.workspace / str(number)).write_bytes(body)
        lines.append(f"{options} --data-binary @{number} -o {number}.out {url}/git-receive-pack")
    rules = [{"remote": url, "push": ["agent/*"]}]
    async with open_session(hosts=[server.address], git=rules) as session:
        await session.run("curl " + " --next ".join(lines))
    for number, (_, _, answer) in enumerate(cases):
        assert answer in (scratch.workspace / f"{number}.out").read_text(), number
    assert [seen.body for seen in server.seen] == [c[0] for c in cases if c[2] == "arrived"]
