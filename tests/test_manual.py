"""The reference's examples work as they are written. test_linux_guides.py follows the guides."""

import ast
import os
import re
import subprocess
from pathlib import Path

import pytest

import stockade
from stockade.broker.lifecycle import Lifecycle
from stockade.policy.loading import file
from support.processes import HANG_LIMIT

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", TOP / "SECURITY.md", *sorted(TOP.glob("docs/*.md"))]
GUIDES = sorted(TOP.glob("docs/guides/*.md"))
PROJECT = """
    git init -q
    mkdir -p project ../tools ~/docs ~/.ssh ~/.codex/rules
    printf 'all test html:\\n\\t@:\\ninstall:\\n\\ttouch ../tools/made\\n' > Makefile
    put docs/Makefile html:; put app.py old; put app/.venv/bin/activate ''
    put app/test_a.py 'def test_a(): pass'; cp app/test_a.py project
    put ~/.ssh/id_ed25519 $SECRET
    put ~/.codex/config.toml 'sandbox_mode = "workspace-write"'; : > ~/.codex/rules/default.rules
    for program in pip psql; do put ../bin/$program '#!/bin/sh'; done; chmod +x ../bin/*
"""


def blocks(language, without="$^"):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
        if not re.search(without, text)
    ]


@pytest.fixture
def project(scratch, monkeypatch):
    """With stand-ins for the programs that would reach a server."""
    scratch.host(PROJECT)
    monkeypatch.chdir(scratch.workspace)
    monkeypatch.setenv("PATH", f"{scratch.projects}/bin:{os.environ['PATH']}")


def shell(line):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["bash", "-c", line]
    return subprocess.run(command, text=True, timeout=290, start_new_session=True, **options)


# Capitals mark a synopsis. ci/packaging runs `./install`, and ci/agents the agents.
@pytest.mark.parametrize(
    "block", blocks("sh", without=r"\A(?![\s\S]*(?m:^)stockade )|PROGRAM| PATH\n|\Astockade agent")
)
@pytest.mark.timeout(300)  # a self-test in Docker takes minutes on a busy machine
def test_a_command_runs(project, block):
    if "import" not in block:
        Path("dev.toml").write_text("version = 1\n[profiles.dev]\n")
    commands = (line.partition("#")[0] for line in block.splitlines())
    placeholder = r"\b(?!POST\b)[A-Z]{3}|\["
    lines = [c for c in commands if c.startswith("stockade ") and not re.search(placeholder, c)]
    # The first would not end, and the second needs an agent.
    for line in (line for line in lines if not re.search("--socket|^stockade agent", line)):
        # tests/escapes/test_selftest.py runs the races at their full length.
        done = shell(line.replace("stockade selftest", "stockade selftest --race-tries 500"))
        is_an_answer = " check " in line and done.stdout.startswith("ask ")
        assert done.returncode == 0 or is_an_answer, (line, done.stdout)
    assert lines


FRAMEWORKS = r"stockade\.(deepagents|inspect_ai|pydantic_ai|openai_agents|mini_swe_agent|fleet)"


# The frameworks' own suites cover the first, and the self-test's and the backends' tests the rest.
@pytest.mark.parametrize(
    "block", blocks("python", without=f"{FRAMEWORKS}|def test_|ExampleBackend")
)
async def test_a_python_example_succeeds(project, monkeypatch, block):
    if block.startswith("import"):
        Path("example.py").write_text(block)
        done = shell("python3 example.py")
        assert done.returncode == 0 and done.stdout.startswith("ok "), done.stdout
        return
    results, carry_out = [], Lifecycle.perform

    async def recording(*arguments):
        results.append(await carry_out(*arguments))
        return results[-1]

    monkeypatch.setattr(Lifecycle, "perform", recording)
    code = compile(block, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with stockade.open_session(".") as session:
        assert (await session.run("true")).ok
        await eval(code, {"stockade": stockade, "session": session, "os": os})
    assert results
    assert all(r.ok or r.reason in ("stopped", "shell_closed") for r in results), results


@pytest.mark.parametrize("block", blocks("toml", without="entry-points|mcp_servers"))
def test_a_policy_loads(block):
    loaded = file.parse(block.encode(), "example")
    assert loaded.profiles or loaded.agents


@pytest.mark.parametrize("block", blocks("js"))
def test_the_node_client_works(project, block):
    Path("client.mjs").write_text(block)
    output = subprocess.check_output(["node", "client.mjs"], text=True, timeout=HANG_LIMIT)
    assert output == "hello\nok\ndeclined\n"


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: str(page.relative_to(TOP)))
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], name


def test_each_guarantee_names_files_that_exist():
    text = (TOP / "SECURITY.md").read_text()
    guarantees, places = (
        [row.split(" | ") for row in re.findall(r"(?m)^\| (.*) \|$", section)[1:]]
        for section in re.search(r"(?s)## Guarantees(.*?)### Where(.*?)\n## ", text).groups()
    )
    assert [row[0] for row in places] == [row[0] for row in guarantees] != []
    for _, code, tests in places:
        for top, cell in ((TOP, code), (TOP / "tests", tests)):
            assert [name for name in re.findall("`(.*?)`", cell) if not (top / name).exists()] == []
