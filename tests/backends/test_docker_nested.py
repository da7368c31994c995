"""Sessions on `docker` whose `linux` session process is started by the engine."""

import contextlib
import errno
import json
import os
import resource
import subprocess
from pathlib import Path

import docker
import pytest

import stockade
from stockade.backends import descriptor_limit
from stockade.backends.docker import plan
from stockade.backends.interface import Unavailable
from stockade.policy.confinement import Confinement
from support.faults import fail, run_under
from support.images import busybox_root
from support.processes import HANG_LIMIT, eventually, python, started, through_cli
from support.web import serving

# It lies in the session's folder, whose name is the containers' label.
SOURCE_OF_TMP = "grep ' /tmp ' /proc/self/mountinfo | cut -d ' ' -f 4"
CONNECT = python("import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])")


@pytest.fixture
def backend():
    return "docker"


@pytest.fixture
def engine():
    with contextlib.closing(docker.APIClient(os.environ["DOCKER_HOST"], version="auto")) as api:
        yield api


def containers(engine, label: str) -> list[dict]:
    found = engine.containers(all=True, filters={"label": f"stockade.session={label}"})
    return [engine.inspect_container(each["Id"]) for each in found]


def status_of(pid) -> dict[str, list[str]]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


async def test_an_environment_has_root_a_workdir_a_lasting_server_and_forks(scratch, engine):
    (scratch.outside / "seed").mkdir()
    (scratch.outside / "seed/page").write_text("seeded")
    async with stockade.open_session(
        backend="docker",
        temporary=True,
        seed=scratch.outside / "seed",
        image=busybox_root(scratch.outside / "image"),
        root=True,
        workdir="/testbed",
        keep_processes=True,
    ) as session:
        result = await session.run("id -u; pwd; echo 1 > /etc/installed; : > made; httpd -p 8080")
        assert (result.stdout, result.backend) == ("0\n/testbed\n", "docker"), result
        assert Path(session.workspace, "made").stat().st_uid == os.getuid()
        fetch = "wget -Y off -qO- http://127.0.0.1:8080/page"
        assert (await session.run(fetch)).stdout == "seeded"
        async with session.fork() as attempt:
            result = await attempt.run(f"cat /etc/installed; echo 2 > /etc/installed; {fetch}")
            assert (result.stdout, result.exit_code) == ("1\n", 1)
        assert (await session.run("cat /etc/installed")).stdout == "1\n"

        label = Path(session.workspace.removesuffix("/files/testbed")).name
        (container,) = containers(engine, label)
        assert all(not mount["RW"] for mount in container["Mounts"])
        assert all(mount["Destination"].startswith("/.stockade/") for mount in container["Mounts"])
        pid = container["State"]["Pid"]
        assert status_of(pid)["Uid"] == [str(os.getuid())] * 4
        # Whatever capabilities it has are those of a namespace that holds this user alone.
        assert Path(f"/proc/{pid}/uid_map").read_text().split() == [*[str(os.getuid())] * 2, "1"]
    assert containers(engine, label) == []


async def test_commands_get_the_brokers_settings_its_proxy_and_sampled_limits(scratch):
    before = os.umask(0o027)
    try:
        with serving(scratch.outside) as server:
            async with stockade.open_session(
                scratch.workspace,
                backend="docker",
                root=True,
                hosts=[server.address],
                limits={"processes": 8},
            ) as session:
                result = await session.run("umask; ulimit -n; uname -n")
                fetched = await session.run(f"curl -s --noproxy '' http://{server.address}/canary")
                crowded = await session.run("for n in $(seq 20); do sleep 60 & done; wait")
                lacking = await session.missing_protections()
    finally:
        os.umask(before)
    files = min(descriptor_limit.original(), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert result.stdout.split() == ["0027", str(files), os.uname().nodename], result
    assert scratch.secret in fetched.stdout
    assert "processes" in crowded.message and not crowded.ok
    assert "samples" in lacking["hard_limits"]


async def test_full_access_has_the_hosts_network_and_never_the_engines_socket(
    scratch, open_session
):
    """A new hidden file makes the running sandbox take a newer plan."""
    path = os.environ["DOCKER_HOST"].removeprefix("unix://")
    line = f"{CONNECT} {path} 2>/dev/null && echo reached || echo closed"
    masked = "until grep -qF '/new.pem ' /proc/self/mountinfo; do sleep 0.02; done"
    assert "reached" in scratch.host(line)
    with serving(scratch.outside) as server:
        fetch = f"curl -s --noproxy '*' http://{server.address}/canary"
        async with open_session("full-access", root=True, hide=["**/*.pem"]) as session:
            job = await session.start(f"{fetch}; {line}; {masked}; {line}; test -S {path}")
            await job.wait_for("closed")
            (scratch.workspace / "new.pem").touch()
            result = await job.wait()
    assert (result.stdout.split(), result.exit_code) == ([scratch.secret, "closed", "closed"], 1)


def test_a_socket_is_hidden_where_commands_would_see_it():
    def hidden(**fields):
        confinement = Confinement(
            read_only=(), hidden=(), **{"readable": (), "writable": ()} | fields
        )
        return plan.without_sockets(confinement, ["/run/engine/socket"]).hidden

    image, moved = ("/", "/session/mount"), ("/testbed", "/run/engine")
    assert hidden(readable=("/usr",)) == ()
    assert hidden(readable=("/",)) == ("/run/engine/socket",)
    assert hidden(readable=("/",), sources=(image,)) == ()
    assert hidden(readable=("/", "/run"), sources=(image,)) == ("/run/engine/socket",)
    assert hidden(writable=("/testbed",), sources=(moved,)) == ("/testbed/socket",)
    with pytest.raises(Unavailable, match="engine's socket"):
        hidden(writable=("/testbed",), sources=(moved,), sockets=("/testbed/socket",))


async def test_everything_goes_with_a_killed_broker(scratch, engine):
    note = scratch.workspace / "note"
    line = f"setsid sleep 60 & {SOURCE_OF_TMP} > new; mv new note; wait"
    with started(through_cli("docker", ["sh", "-c", line], "--root"), cwd=scratch.workspace):
        assert await eventually(note.exists)
        folder = Path(note.read_text().strip()).parent
        assert containers(engine, folder.name) and scratch.running("sleep")
    filters = {"label": f"stockade.session={folder.name}"}
    assert await eventually(lambda: not engine.containers(all=True, filters=filters))
    assert not scratch.running("sleep")


async def test_root_is_refused_once_plain_containers_have_served(scratch, open_session):
    async with open_session() as session:
        assert (await session.run("true")).ok
        await session.set_policy(root=True)
        result = await session.run("touch marker")
    assert result.status == "unavailable" and "open another session" in result.message
    assert not (scratch.workspace / "marker").exists()


async def test_a_rootless_engine_is_refused(scratch, engine, monkeypatch):
    """Only the engine's answer is simulated."""
    info = engine.info() | {"SecurityOptions": ["name=rootless"]}
    monkeypatch.setattr(docker.APIClient, "info", lambda _: info)
    async with stockade.open_session(scratch.workspace, backend="docker", root=True) as session:
        result = await session.run("true")
    assert result.status == "unavailable" and "an engine that runs as root" in result.message


async def test_a_kernel_that_gives_no_user_namespace_is_named(scratch, monkeypatch):
    """The container's own filter plays that kernel."""
    rule = {"names": ["unshare"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSPC}
    profile = json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]})
    settings = plan.lending_settings(os.getuid())
    settings["SecurityOpt"] = [f"seccomp={profile}", "apparmor=unconfined"]
    monkeypatch.setattr(plan, "lending_settings", lambda _: settings)
    async with stockade.open_session(scratch.workspace, backend="docker", root=True) as session:
        result = await session.run("touch marker")
    assert result.status == "unavailable" and "max_user_namespaces" in result.message
    assert not (scratch.workspace / "marker").exists()


def test_a_kernel_without_landlock_is_named(scratch):
    faults = [fail("landlock_create_ruleset", error=errno.ENOSYS)]
    command = through_cli("docker", ["touch", "marker"], "--root", "--json")
    result = json.loads(run_under(faults, command, scratch.workspace).stdout)
    assert "Landlock is not available" in result["message"]
    assert not (scratch.workspace / "marker").exists()


def test_auto_reaches_docker_and_the_brokers_own_files_without_user_namespaces(scratch):
    """The workspace is a mount that the broker has and the engine has not."""
    (scratch.outside / "only-here").touch()
    (shown := scratch.workspace / "shown").mkdir()
    denied = ["bwrap", "--dev-bind", "/", "/", "--bind", scratch.outside, shown, "--chdir", shown]
    denied += ["--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--"]
    command = through_cli("auto", ["sh", "-c", "id -u; ls only-here"], "--root", "--json")
    output = subprocess.check_output([*denied, *command], timeout=HANG_LIMIT)
    result = json.loads(output)
    assert (result["backend"], result["stdout"]) == ("docker", "0\nonly-here\n"), result
