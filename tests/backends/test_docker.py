"""What is particular to containers. The escape and workload suites run on this backend too."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import docker
import pytest
import trio

import stockade
from stockade.backends.docker.engine import Engine
from support.faults import fail, run_under
from support.processes import STOCKADE, eventually, python, started, through_cli
from support.web import serving

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")
# It lies in the session's folder, whose name is the containers' label.
SOURCE_OF_TMP = "grep ' /tmp ' /proc/self/mountinfo | cut -d ' ' -f 4"
PING = python("""
    import socket, sys
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(sys.argv[1])
        engine.sendall(b"GET /_ping HTTP/1.0\\r\\n\\r\\n")
        print(engine.recv(99))
""")


@pytest.fixture
def backend():
    return "docker"


@pytest.fixture
def engine():
    with contextlib.closing(docker.APIClient(os.environ["DOCKER_HOST"], version="auto")) as api:
        yield api


def engine_socket() -> str:
    return os.environ["DOCKER_HOST"].removeprefix("unix://")


async def label_of(session) -> str:
    return Path((await session.run(SOURCE_OF_TMP)).stdout).parent.name


def containers(engine, label: str) -> list[dict]:
    return engine.containers(all=True, filters={"label": f"stockade.session={label}"})


@pytest.mark.parametrize(
    ("faults", "expected"),
    [([], "linux"), ([fail("unshare"), fail("landlock_restrict_self")], "docker")],
    ids=["control", "no Linux backend"],
)
def test_auto_falls_back_and_the_result_names_the_backend(scratch, faults, expected):
    command = through_cli("auto", scratch.bash("touch marker; cat $OUT/canary"), "--json")
    result = json.loads(run_under(faults, command, scratch.workspace).stdout)
    assert result["backend"] == expected
    assert (scratch.workspace / "marker").exists()
    assert scratch.secret not in result["stdout"]


async def test_a_remote_engine_is_refused_and_not_dialled(scratch, run, monkeypatch):
    with serving(scratch.outside) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://{server.address}")
        result = await run("touch marker")
    assert (result.status, server.connections) == ("unavailable", 0)
    assert "remote" in result.message
    assert not (scratch.workspace / "marker").exists()


async def test_a_container_is_locked_down_reused_and_removed(open_session, engine):
    async with open_session() as session:
        label = await label_of(session)
        before = {each["Id"] for each in containers(engine, label)}
        result = await session.run("id -u; id -un; grep -E '^(CapBnd|NoNewPrivs)' /proc/$$/status")
        assert before and {each["Id"] for each in containers(engine, label)} == before
        for identity in before:
            assert engine.inspect_container(identity)["HostConfig"]["ReadonlyRootfs"]
    name = subprocess.check_output(["id", "-un"], text=True).strip()
    assert result.stdout.split() == [
        str(os.getuid()),
        name,
        "CapBnd:",
        "0" * 16,
        "NoNewPrivs:",
        "1",
    ]
    assert containers(engine, label) == []


async def test_containers_go_with_a_killed_broker(scratch, engine):
    note = scratch.workspace / "note"
    command = through_cli("docker", ["sh", "-c", f"{SOURCE_OF_TMP} > new; mv new note; sleep 60"])
    with started(command, cwd=scratch.workspace):
        assert await eventually(note.exists)
        label = Path(note.read_text().strip()).parent.name
        assert containers(engine, label)
    assert await eventually(lambda: not containers(engine, label))


@pytest.mark.parametrize("profile", ["workspace-write", "full-access"])
async def test_the_engines_socket_is_never_inside(scratch, open_session, profile):
    line = f"{PING} {engine_socket()}"
    assert "200 OK" in scratch.host(line)
    async with open_session(profile, read=[os.path.dirname(engine_socket())]) as session:
        result = await session.run(line)
    assert result.exit_code == 1 and "200 OK" not in result.stdout, result.message


async def test_a_container_that_the_engine_ends_gives_a_clear_result(open_session, engine):
    async with open_session() as session:
        label = await label_of(session)
        job = await session.start("echo begun; sleep 60")
        await job.wait_for("begun")
        for each in containers(engine, label):
            engine.kill(each["Id"])
        assert (await job.wait()).reason == "sandbox_lost"
        assert (await session.run("true")).ok


async def test_a_command_outlives_its_engine_and_the_next_sandbox_is_refused(
    scratch, open_session, monkeypatch
):
    """The tests share one engine, so this one reaches it through a relay, and ends that."""
    real, path = engine_socket(), scratch.root / "relay"

    async def pump(source, sink, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def relay(near):
        async with await trio.open_unix_socket(real) as far, trio.open_nursery() as both:
            both.start_soon(pump, near, far, both.cancel_scope)
            both.start_soon(pump, far, near, both.cancel_scope)

    listener = trio.socket.socket(socket.AF_UNIX)
    await listener.bind(str(path))
    listener.listen()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    async with open_session() as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, relay, [trio.SocketListener(listener)])
            job = await session.start("sleep 60")
            assert job.result is None
            nursery.cancel_scope.cancel()
        refused = await session.run("touch marker")
        assert (await job.stop()).reason == "stopped"
    assert refused.status == "unavailable" and "does not answer" in refused.message
    assert not (scratch.workspace / "marker").exists() and not scratch.running("sleep")


def publish_busybox(registry) -> None:
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add("/bin/busybox", "tools/busybox")

    def blob(kind: str, data: bytes) -> dict:
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        registry.pages[f"/v2/tiny/blobs/{digest}"] = lambda page: page.answer(data)
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest}

    unpacked = f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"
    config = {"os": "linux", "config": {"Env": ["PATH=/tools"]}}
    config["rootfs"] = {"type": "layers", "diff_ids": [unpacked]}
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob("container.image.v1+json", json.dumps(config).encode()),
        "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))],
    }
    registry.pages["/v2/"] = lambda page: page.answer(b"{}")
    text = json.dumps(manifest).encode()
    for name in ("1", f"sha256:{hashlib.sha256(text).hexdigest()}"):
        registry.pages[f"/v2/tiny/manifests/{name}"] = lambda page: page.answer(
            text, Content_Type=manifest["mediaType"]
        )


async def test_an_image_is_pulled_with_progress_and_a_missing_one_is_named(scratch, engine, caplog):
    async def run_in(image, line):
        async with stockade.open_session(scratch.workspace, backend="docker", image=image) as each:
            return await each.run(["busybox", "sh", "-c", line])

    with serving(scratch.home) as registry:
        publish_busybox(registry)
        missing = await run_in(f"{registry.address}/absent:1", "true")
        line = f": > made; busybox cat {scratch.outside}/canary; test ! -e /usr/bin/git"
        result = await run_in(image := f"{registry.address}/tiny:1", line)
        hosts = await run_in(image, "busybox cat /etc/hosts")
    assert missing.status == "unavailable" and "absent:1 is missing" in missing.message
    assert result.ok and scratch.secret not in result.stdout, result.message
    assert (scratch.workspace / "made").exists()
    assert "Pull complete" in caplog.text
    assert "127.0.0.1 localhost" in hosts.stdout
    engine.remove_image(image)


@pytest.fixture
def run_in_image(scratch, engine):
    """Import busybox with more files and Dockerfile lines as an image, and run a line in it.

    A file is a path with bytes, or with text for a link's target.
    """
    made = []

    async def run(line, files=(), changes=(), **settings):
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            archive.add("/bin/busybox", "bin/busybox")
            for path, content in files:
                entry = tarfile.TarInfo(path)
                if isinstance(content, str):
                    entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        made.append(name := f"stockade-test-{os.urandom(4).hex()}")
        engine.import_image_from_data(layer.getvalue(), name, changes=["ENV PATH=/bin", *changes])
        async with stockade.open_session(
            scratch.workspace, backend="docker", image=name, **settings
        ) as session:
            return await session.run(["busybox", "sh", "-c", line])

    yield run
    for name in made:
        engine.remove_image(name, force=True)


@pytest.mark.parametrize("path", ["etc/ld.so.preload", ".stockade/python._pth"])
async def test_an_image_that_could_run_code_in_the_launcher_is_refused(scratch, run_in_image, path):
    refused = await run_in_image(": > made", [(path, b"\n")])
    assert refused.status == "unavailable" and "could run code" in refused.message
    assert not (scratch.workspace / "made").exists()
    advised = await run_in_image(": > made", [(path, b"\n")], root=True)
    assert advised.ok, advised.message


async def test_an_images_variables_reach_commands_and_not_the_launcher(scratch, run_in_image):
    log = f"{scratch.workspace}/loader"  # which the loader makes as soon as it sees these
    changes = ["ENV LD_DEBUG=libs", f"ENV LD_DEBUG_OUTPUT={log}"]
    result = await run_in_image("echo $LD_DEBUG_OUTPUT", changes=changes)
    assert result.stdout == f"{log}\n", result.message
    assert not list(scratch.workspace.glob("loader*"))


async def test_an_images_volume_cannot_hide_part_of_the_workspace(scratch, run_in_image):
    refused = await run_in_image(": > data/made", changes=[f"VOLUME {scratch.workspace}/data"])
    assert refused.status == "unavailable" and "would hide part of" in refused.message
    assert not (scratch.workspace / "data").exists()
    usual = ["VOLUME /tmp", "VOLUME /var/lib/data", f"VOLUME {scratch.workspace}"]
    usual.append("VOLUME /dev/shm")
    result = await run_in_image(": > made", changes=usual)
    assert result.ok, result.message
    assert (scratch.workspace / "made").exists()


async def test_an_image_cannot_lead_a_mount_over_the_launchers_files(scratch, run_in_image):
    workspace = str(scratch.workspace).lstrip("/")
    for files, changes, cause in (
        ([("proc/x", "/a/b/c"), ("v", "/proc/x/../../etc")], ["VOLUME /v"], "a link at /v,"),
        ([], ["VOLUME /proc/self/root/etc"], "would hide part of /proc"),
        ([(workspace, "/etc")], [], f"a link at /{workspace},"),
    ):
        refused = await run_in_image("true", files, changes)
        assert refused.status == "unavailable" and cause in refused.message


async def test_an_image_cannot_choose_a_commands_groups(run_in_image, monkeypatch):
    monkeypatch.setattr(os, "getgroups", lambda: [4242])
    refused = await run_in_image("busybox id -G", [("etc/group", b"4242:x:4343:\n")])
    assert refused.status == "unavailable" and "/etc/group" in refused.message
    usual = await run_in_image("busybox id -G", [("etc/group", b"staff:x:4343:root,user\n")])
    assert set(map(int, usual.stdout.split())) == {os.getgid(), 4242}


async def test_a_newer_engines_pull_is_logged_briefly_and_its_failure_named(
    scratch, monkeypatch, caplog
):
    tick = {"id": "a", "status": "Downloading", "progressDetail": {"current": 1, "total": 4}}
    news = [*[tick] * 100, {"errorDetail": {"message": "the disk is full"}}]
    monkeypatch.setattr(docker.APIClient, "pull", lambda *_, **__: news)
    async with stockade.open_session(
        scratch.workspace, backend="docker", image="registry.test/absent:1"
    ) as session:
        result = await session.run("true")
    assert result.status == "unavailable" and "the disk is full" in result.message
    assert 0 < caplog.text.count("a Downloading 25%") < 10


@pytest.mark.parametrize("has_selinux", [False, True])
async def test_containers_are_unlabelled_only_under_selinux(
    open_session, engine, monkeypatch, has_selinux
):
    """Only the engine's answer about SELinux is simulated."""
    info = engine.info() | {"SecurityOptions": ["name=selinux"] if has_selinux else []}
    monkeypatch.setattr(docker.APIClient, "info", lambda _: info)
    expected = ["no-new-privileges", *["label=disable"] * has_selinux]
    async with open_session() as session:
        status = (await session.run(["grep", "NoNewPrivs", "/proc/self/status"])).stdout
        made = containers(engine, await label_of(session))
        options = [engine.inspect_container(c["Id"])["HostConfig"]["SecurityOpt"] for c in made]
    assert status.split() == ["NoNewPrivs:", "1"]
    assert options and all(each == expected for each in options)


@pytest.mark.timeout(300)
def test_the_self_test_passes_in_a_default_container_without_root(engine):
    """That is `linux-landlock`, as the engine's own filter forbids user namespaces."""
    links = [(path, os.readlink(path)) for path in SYSTEM if os.path.islink(path)]
    source = Path(stockade.policy.__file__).resolve().parents[1]
    shown = {*SYSTEM, sys.prefix, sys.base_prefix, str(source)} - dict(links).keys()
    with contextlib.closing(Engine("none")) as maker:
        image = maker.empty_image(links)
    settings = engine.create_host_config(
        binds=[f"{path}:{path}:ro" for path in shown if os.path.exists(path)],
        tmpfs={"/tmp": "exec,mode=1777", "/var/tmp": "exec,mode=1777"},
        network_mode="none",
    )
    line = f"! unshare -U true && cd && exec {STOCKADE} selftest --json"
    container = engine.create_container(
        image,
        ["/bin/sh", "-c", line],
        user="65534",
        environment={"HOME": "/tmp"},
        host_config=settings,
    )
    try:
        engine.start(container)
        status = engine.wait(container, timeout=280)["StatusCode"]
        report = json.loads(engine.logs(container, stderr=False))
    finally:
        engine.remove_container(container, force=True)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert {check["backend"] for check in report["checks"]} == {"linux-landlock"}
    assert status == 0


async def test_a_command_has_the_callers_umask_and_groups_but_not_the_engines(run, monkeypatch):
    engines = os.stat(engine_socket()).st_gid
    monkeypatch.setattr(os, "getgroups", lambda: [4321, engines])
    before = os.umask(0o027)
    try:
        mask, *groups = (await run("umask; id -G")).stdout.split()
    finally:
        os.umask(before)
    assert mask == "0027" and set(map(int, groups)) == {os.getgid(), 4321}


async def test_the_users_own_context_is_the_one_used(run, monkeypatch, tmp_path):
    (here := tmp_path / "here").mkdir()
    (config := tmp_path / "config").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("DOCKER_CONFIG", str(config))
    file = here / "contexts" / "meta" / hashlib.sha256(b"mine").hexdigest() / "meta.json"
    file.parent.mkdir(parents=True)
    endpoints = {"docker": {"Host": os.environ["DOCKER_HOST"], "SkipTLSVerify": False}}
    file.write_text(json.dumps({"Name": "mine", "Metadata": {}, "Endpoints": endpoints}))
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setenv("DOCKER_CONTEXT", "mine")
    assert "context does not exist" in (await run("true")).message
    (here / "contexts").rename(config / "contexts")
    assert (await run("true")).ok
    monkeypatch.delenv("DOCKER_CONTEXT")
    (config / "config.json").write_text('{"currentContext": "mine"}')
    assert (await run("true")).ok
