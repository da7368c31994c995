"""Seeds, `workdir`, images and forks: what commands and file actions find, and what stays out."""

import functools
import os
import signal
import subprocess
from pathlib import Path

import pytest
import trio

import stockade
from stockade import Copy, Delete, List, Move, Read, Search, Write
from stockade.broker.environments.environment import Environment
from stockade.policy.loading import environments
from stockade.policy.scan.environment import HostEnvironment
from support.backends import BACKENDS
from support.images import busybox_root
from support.processes import HANG_LIMIT, eventually, python, started
from support.reviewers import Scripted
from support.workload import assert_ok


@pytest.fixture(params=[name for name in BACKENDS if name in ("linux", "docker")])
def layered(request):
    """Each backend that gives images."""
    return request.param


@pytest.fixture
def seed(scratch):
    scratch.host("put src/a.py original; put tests/check.py check; ln -s src/a.py link")
    return scratch.workspace


@pytest.fixture
def image(scratch):
    root = busybox_root(scratch.root / "image")
    (root / "srv/app/lib").mkdir(parents=True)
    (root / "srv/app/lib/code").write_text("from the image\n")
    return root


@pytest.fixture
def environment(layered, image):
    options = {"temporary": True, "image": image, "root": True, "workdir": "/srv/app"}
    return functools.partial(stockade.open_session, backend=layered, **options)


async def output(session, command, **keywords):
    assert_ok(result := await session.run(command, **keywords))
    return result.stdout.strip()


def folder_of(session):
    return Path(session.workspace.partition("/files/")[0])


async def test_a_seed_is_copied_whole_but_for_its_secrets(scratch, seed, backend):
    scratch.host(
        "put .env.test committed; git init -q; git add -A; git commit -qm first\n"
        f"put .env {scratch.secret}; put keys/k {scratch.secret}; put lifted/.env mine\n"
        f"ln src/a.py twin; chmod 751 src/a.py; ln -s {scratch.outside}/canary out; mkfifo pipe\n"
        "truncate -s 20G sparse; echo end >>sparse; chmod 555 tests"
    )
    options = {"seed": seed, "deny": [seed / "keys"], "unprotect": ["lifted/.env"]}
    async with stockade.open_session(temporary=True, backend=backend, **options) as session:
        result = await session.run("cat link .env.test lifted/.env; cat out .env keys/k")
        assert result.stdout.split() == ["original", "committed", "mine"]
        assert any("left out: .env, keys" in notice for notice in result.notices)
        assert await output(session, "git diff --name-only; tail -c 4 sparse") == "src/a.py\nend"
        copy = Path(session.workspace)
        assert (copy / "twin").samefile(copy / "src/a.py") and (copy / "pipe").is_fifo()
        assert (copy / "sparse").stat().st_blocks < 10_000
        for name in ("src/a.py", "tests"):
            ours, theirs = (copy / name).stat(), (seed / name).stat()
            assert (ours.st_mode, ours.st_mtime_ns) == (theirs.st_mode, theirs.st_mtime_ns)
        await output(session, "echo changed >src/a.py")
    assert (seed / "src/a.py").read_text() == "original\n" and not copy.exists()
    (seed / "sparse").unlink()


async def test_a_seeds_own_policy_file_restricts_the_session(scratch, seed):
    (seed / ".stockade.toml").write_text('[profiles.dev]\ndeny = ["tests"]\n')
    async with stockade.open_session(temporary=True, seed=seed) as session:
        assert (await session.perform(Read("tests/check.py"))).status == "denied"
        assert (await session.perform(Read("src/a.py"))).ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": "missing"}, "The seed missing does not exist"),
        ({"seed": "~"}, "your home folder"),
        ({"image": "~/"}, "holds your home"),
        ({"image": "no such name"}, "no file, folder or image's name"),
        ({"workdir": "relative"}, "workdir"),
        ({"workdir": "/usr/src/app"}, "overlaps the host's /usr"),
        ({"workdir": "/a/.."}, "needs for itself"),
        ({"workdir": "/proc/x"}, "needs for itself"),
        ({"workdir": "/testbed", "profile": "full-access"}, "any profile but full-access"),
        ({"workdir": "/testbed", "workspace": ".", "temporary": False}, "for a temporary session"),
        ({"seed": ".", "workspace": ".", "temporary": False}, "temporary=True"),
    ],
)
async def test_a_wrong_setting_is_named(scratch, monkeypatch, options, cause):
    monkeypatch.chdir(scratch.workspace)
    with pytest.raises(stockade.PolicyError, match=cause):
        async with stockade.open_session(**{"temporary": True} | options):
            pass


async def test_an_image_cannot_be_a_link_that_a_command_may_have_planted(scratch):
    (scratch.workspace / "task").symlink_to(scratch.outside)
    with pytest.raises(stockade.PolicyError, match="a command could have aimed it"):
        async with stockade.open_session(scratch.workspace, image="./task"):
            pass


async def test_a_temporary_session_has_var_tmp_and_protects_no_settings(scratch, backend):
    name = f"/var/tmp/.{scratch.secret}"
    work = "git init -q; git config core.pager less; put .git/hooks/pre-commit x; put .envrc x"
    async with stockade.open_session(temporary=True, backend=backend) as session:
        await output(session, scratch.bash(f"set -e; {work}; echo mine >{name}"))
        assert (await session.perform(Write(".vscode/tasks.json", "{}"))).ok
        assert (await session.perform(Read(name))).content == "mine\n"
        assert not os.path.exists(name)
        peek = await session.run(f"cat {scratch.outside}/canary")
        assert peek.status == "blocked" and scratch.secret not in peek.stdout, peek.stderr
    # The same work in a person's own workspace is the control.
    async with stockade.open_session(scratch.workspace, backend=backend) as session:
        assert (await session.run(scratch.bash(f"set -e; {work}"))).status == "blocked"


async def test_the_users_git_settings_stay_protected_from_a_temporary_session(scratch):
    async with stockade.open_session(temporary=True, write=[scratch.home]) as session:
        assert not (await session.run(f"echo x >>{scratch.home}/.gitconfig")).ok
        await output(session, f"echo x >>{scratch.home}/other")


@pytest.mark.parametrize("has_image", [False, True])
async def test_rules_and_results_use_the_workdir(scratch, seed, image, layered, has_image):
    scratch.host(f"put src/id.pem {scratch.secret}; put answers {scratch.secret}")
    options = {"image": image, "root": True} if has_image else {}
    rules = {"read_only": ["/testbed/tests"], "deny": ["**/*.pem"], "hide": ["answers"]}
    async with stockade.open_session(
        temporary=True,
        seed=seed,
        workdir="/testbed",
        backend=layered,
        reviewer=Scripted(True),
        **options,
        **rules,
    ) as session:
        assert session.workdir == "/testbed" and "'/testbed'" in session.describe()
        assert await output(session, "pwd; ln -s /testbed/src inner", cwd="/testbed") == "/testbed"
        assert await output(session, "pwd -P", cwd="inner") == "/testbed/src"
        assert (await session.perform(Read("/testbed/inner/a.py"))).content == "original\n"
        assert (await session.perform(Read(f"{session.workspace}/link"))).content == "original\n"
        assert (await session.check("write", "/testbed/tests/x")).effect == "deny"

        result = await session.run("echo x >/testbed/tests/check.py")
        assert [denial.resource for denial in result.denials] == ["/testbed/tests/check.py"]
        assert session.workspace not in result.message
        result = await session.run("cat answers src/id.pem; echo x >new.pem; mv src moved")
        assert scratch.secret not in result.stdout and result.status == "blocked"
        assert not Path(session.workspace, "new.pem").exists()
        assert (await session.perform(Read("/testbed/src/id.pem"))).status == "denied"
        assert await output(session, "cat answers", read=["/testbed/answers"]) == scratch.secret


async def test_each_session_changes_its_own_copy_of_the_image(scratch, environment, image):
    async with environment() as first, environment() as second:
        work = "echo new >/etc/motd; rm /etc/group; mkdir /opt; mv lib moved; id -u; echo ~"
        assert await output(first, work) == "0\n/root"
        assert await output(first, "cat /etc/motd moved/code") == "new\nfrom the image"
        await output(second, "test -e /etc/group -a ! -e /etc/motd -a ! -e /opt -a -e lib/code")
        await output(second, "test ! -e /usr/bin/git; grep -q localhost /etc/hosts")
        missing = await second.run(f"cat {scratch.outside}/canary /usr/bin/git")
        assert (missing.status, missing.denials) == ("failed", [])
        assert (Path(second.workspace) / "lib/code").read_text() == "from the image\n"
        folder = folder_of(first)
    assert (image / "etc/group").exists() and not (image / "etc/motd").exists()
    assert not folder.exists()


async def test_file_actions_work_in_the_image_and_no_link_leads_them_to_the_host(
    scratch, environment
):
    canary = scratch.outside / "canary"
    async with environment(deny=["secret"], read=[scratch.home / ".gitconfig"]) as session:
        Path(session.workspace, "secret").write_text(scratch.secret)
        assert (await session.perform(Write("/opt/tool/run", "hello"))).ok
        assert await output(session, "cat run", cwd="/opt/tool") == "hello"
        await output(session, f"ln -s {canary} /a; ln -s ../../../../../..{canary} /b; ln -s / /c")
        for path in ("/a", "/b", f"/c{canary}", canary):
            assert (await session.perform(Read(path))).reason == "not_found"
        assert (await session.perform(Write("/a", "changed"))).ok
        assert canary.read_text().strip() == scratch.secret

        listed = await session.perform(List("/"))
        assert {"/etc", "/opt", "/srv"} <= {entry.path for entry in listed.entries}
        assert (await session.perform(Search(scratch.secret, "/srv"))).matches == []
        assert (await session.perform(Search("the image", "/srv"))).matches
        for action in (Copy("/srv", "/d"), Move("/srv", "/d"), Delete("/srv", recursive=True)):
            assert (await session.perform(action)).status == "denied"
        assert not (await session.run("mv /srv /d")).ok
        assert (await session.perform(Move("lib", "/lib2"))).ok
        assert (await session.perform(Write(scratch.home / ".gitconfig", "x"))).status == "denied"


async def test_a_workdir_that_leads_through_a_link_in_the_image_is_refused(
    scratch, environment, image
):
    (image / "link").symlink_to(scratch.outside)
    async with environment(workdir="/link/app") as session:
        results = [await session.run("true"), await session.perform(Write("a", "x"))]
    assert all(r.status == "unavailable" and "through a link" in r.message for r in results)
    assert os.listdir(scratch.outside) == ["canary"]


async def test_an_image_serves_a_real_workspace_whose_protections_hold(scratch, layered, image):
    scratch.host(f"repo; put .env {scratch.secret}")
    async with stockade.open_session(scratch.workspace, backend=layered, image=image) as session:
        await output(session, "echo made >file; echo x >/etc/motd; test ! -e /usr/bin/git")
        result = await session.run("cat .env; echo x >.git/hooks/pre-commit")
        assert result.status == "blocked" and scratch.secret not in result.stdout
        await session.set_policy(image=busybox_root(scratch.root / "other"))
        await output(session, "test -e file -a ! -e /etc/motd -a ! -e /srv")
    assert (scratch.workspace / "file").read_text() == "made\n"


async def test_a_child_and_a_read_only_session_cannot_change_the_image(scratch, environment):
    async with environment() as session:
        await output(session, f"echo {scratch.secret} >other; echo installed >/etc/motd")
        async with session.child("lib") as child:
            assert await output(child, "pwd; cat /etc/motd; : >new") == "/srv/app/lib\ninstalled"
            assert scratch.secret not in (await child.run("cat ../other")).stdout
            assert not (await child.run("echo x >/etc/motd")).ok
            assert (await child.perform(Write("/etc/motd", "x"))).status == "denied"
            assert (await child.perform(Read("/srv/app/other"))).status == "denied"
        await session.set_policy("read-only")
        assert (await session.perform(Write("/etc/new", "x"))).status == "denied"
        for change in ({"image": "other"}, {"workdir": "/other"}):
            with pytest.raises(stockade.PolicyError, match="cannot change"):
                await session.set_policy(**change)


async def test_a_backend_without_mounts_refuses(image):
    backend = "linux-landlock"
    for key, value in (("image", image), ("workdir", "/testbed")):
        async with stockade.open_session(
            temporary=True, backend=backend, **{key: value}
        ) as session:
            result = await session.run("touch ran")
            assert result.status == "unavailable" and f"`{key}`" in result.message
            assert not os.listdir(session.workspace)


async def test_a_fork_is_a_copy_that_outlives_its_origin(scratch, seed, backend):
    read = "cat src/a.py /tmp/t ~/h .env.mine; ls"
    async with stockade.open_session(temporary=True, backend=backend) as session:
        Path(session.workspace, ".env").write_text(scratch.secret)
        work = "put src/a.py one; put /tmp/t two; put ~/h three; put .env.mine four; put gone x"
        await output(session, scratch.bash(work))
        fork = await session.fork().open()
        await output(session, "echo later >src/a.py; echo later >/tmp/t; echo later >~/h")
        await output(fork, "rm gone; mv src source; mv source src")
        assert (await output(session, read)).split() == [*["later"] * 3, "four", "gone", "src"]
        assert scratch.secret not in (await session.run("cat .env")).stdout
        folders = folder_of(session), folder_of(fork)
    try:
        assert (await output(fork, read)).split() == ["one", "two", "three", "four", "src"]
        assert (await fork.perform(Read(".env"))).reason == "not_found"
        assert (fork.workdir == session.workdir) == (backend == "linux")
    finally:
        await fork.aclose()
    assert not any(folder.exists() for folder in folders)


@pytest.mark.parametrize("is_busy", [False, True])
async def test_a_fork_has_what_was_installed_and_removed(environment, is_busy):
    work = """set -e; echo tool >/usr/bin/tool; ln /usr/bin/tool /usr/bin/twin; rm /etc/group
        rm -r lib; mkdir lib; mkdir -p /closed/in; echo key >/closed/in/key
        chmod 0 /closed/in/key /closed/in /closed"""
    look = """cat /usr/bin/twin /closed/in/key; ls lib /etc/group; stat -c %a /closed /closed/in/key
        cat generation"""
    async with environment() as session:
        await output(session, work)
        if is_busy:
            job = await session.start("echo up; exec sleep 1000")
            assert await job.wait_for("up", HANG_LIMIT)
        await output(session, "echo first >generation")
        async with session.fork() as fork:
            await output(fork, "echo second >generation; mv /closed /c; mv /c /closed")
            async with fork.fork() as grandchild:
                await output(fork, "echo third >generation")
                for each, word in ((session, "first"), (fork, "third"), (grandchild, "second")):
                    result = await each.run(look)
                    assert result.stdout.split() == ["tool", "key", "lib:", "0", "0", word]
            # Only a session in which nothing runs can be forked without copying.
            copies = list(folder_of(fork).glob("layers/*/usr/bin/tool"))
            assert len(copies) == is_busy


async def test_forks_and_actions_at_once_lose_nothing(environment):
    async def attempt(number):
        async with session.fork() as fork:
            scores[number] = await output(fork, f"echo {number} >>lib/code; cat lib/code")

    scores = {}
    async with environment(history=True) as recorded, recorded.fork():
        assert [change.path for change in (await recorded.run(": >a")).changes] == ["a"]
    async with environment() as session:
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(attempt, number)
                await trio.lowlevel.checkpoint()
            for number in range(3):
                await output(session, f"echo {number} >>log")
        assert await output(session, "cat lib/code log") == "from the image\n0\n1\n2"
    assert scores == {number: f"from the image\n{number}" for number in range(3)}


async def test_a_protected_file_that_appears_after_a_fork_is_hidden(scratch, layered):
    options = {"workdir": "/testbed", "hide": ["**/*.pem"], "backend": layered}
    async with stockade.open_session(temporary=True, **options) as session:
        await output(session, "mkdir sub")
        async with session.fork():
            await output(session, "true")
            Path(session.workspace, "sub/a.pem").write_text(scratch.secret)
            assert (await session.run("cat sub/a.pem")).status == "blocked"


async def test_equal_sessions_and_their_forks_have_one_policy_version():
    opened = functools.partial(stockade.open_session, temporary=True, workdir="/testbed")
    async with opened(deny=["a"]) as first, opened(deny=["a"]) as second, first.fork() as fork:
        assert first.policy_version == second.policy_version == fork.policy_version
        await second.set_policy(deny=["b"])
        assert first.policy_version != second.policy_version


async def test_only_a_temporary_session_is_forked(scratch):
    async with stockade.open_session(scratch.workspace) as session:
        with pytest.raises(stockade.PolicyError, match="temporary=True"):
            await session.fork().open()


async def test_nothing_of_an_environment_outlasts_a_killed_broker(scratch, image, layered):
    source = f"""import stockade, time
with stockade.sync.open_session(temporary=True, image={str(image)!r}, root=True,
                                backend={layered!r}) as session:
    session.run("mkdir -p /closed/in; chmod 0 /closed")
    with session.fork() as fork:
        print(session.workspace, fork.workspace, flush=True)
        time.sleep({HANG_LIMIT})"""
    with started(["sh", "-c", f"exec {python(source)}"], stdout=subprocess.PIPE) as broker:
        places = broker.stdout.readline().decode().split()
        folders = [Path(place.partition("/files/")[0]) for place in places]
        assert len(folders) == 2 and all(folder.exists() for folder in folders)
        broker.send_signal(signal.SIGKILL)
    assert await eventually(lambda: not any(folder.exists() for folder in folders))


async def is_kept_from(session, path, secret):
    """Whether neither a command nor a file action reads the secret at that path."""
    read = await session.perform(Read(path))
    return read.status == "denied" and secret not in (await session.run(["cat", path])).stdout


async def test_a_fork_has_its_origins_rules_whatever_became_of_their_files(scratch, seed):
    scratch.host("put a $SECRET; put b $SECRET; put c $SECRET; put d $SECRET")
    (seed / ".stockade.toml").write_text('[profiles.dev]\ndeny = ["a"]\n')
    (named := scratch.outside / "named.toml").write_text('[profiles.dev]\ndeny = ["b"]\n')
    async with stockade.open_session(temporary=True, seed=seed, policy=named) as session:
        await output(session, "echo [ >.stockade.toml")
        (seed / ".stockade.toml").unlink()
        await session.set_policy(deny=[f"{session.workdir}/c"], read_only=[seed / "tests"])
        named.unlink()
        async with session.fork() as fork, fork.fork() as second:
            assert [await is_kept_from(second, name, scratch.secret) for name in "abcd"] == [
                *(True, True, True, False)
            ]
            assert (await second.run("echo x >tests/check.py")).status == "blocked"


async def test_a_command_cannot_plant_the_policy_file_that_set_policy_reads():
    async with stockade.open_session(temporary=True) as session:
        assert (await session.run("echo [ >.stockade.toml")).status == "blocked"
        await session.set_policy("read-only")


@pytest.mark.parametrize(
    "rule", ["/srv/app/lib", "/srv/**/*.key", "/s?v/*/lib/*", "/srv/*", "link", "link/*.key"]
)
async def test_a_rule_holds_however_it_names_a_file_in_the_workdir(scratch, image, rule):
    (image / "srv/app/lib/a.key").write_text(scratch.secret)
    (image / "srv/app/link").symlink_to("/srv/app/lib")
    options = {"temporary": True, "image": image, "workdir": "/srv/app"}
    async with stockade.open_session(**options, deny=["/srv/*/other", "/opt/**"]) as session:
        assert await output(session, "cat lib/a.key") == scratch.secret
        async with session.child(deny=[rule]) as child:
            assert await is_kept_from(child, "/srv/app/lib/a.key", scratch.secret)
    async with stockade.open_session(**options, deny=[rule]) as session:
        assert await is_kept_from(session, "/srv/app/lib/a.key", scratch.secret)


async def test_a_ceiling_names_paths_in_an_images_default_workdir(
    scratch, seed, image, monkeypatch
):
    scratch.host("put a $SECRET")
    (ceiling := scratch.outside / "stockade/policy.toml").parent.mkdir()
    ceiling.write_text('[profiles.all]\ndeny = ["/workspace/a"]\n')
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.outside))
    async with stockade.open_session(temporary=True, image=image, seed=seed) as session:
        assert await is_kept_from(session, "a", scratch.secret)
    with pytest.raises(stockade.PolicyError, match="lies in the `image`"):
        await stockade.open_session(temporary=True, image=image, deny=[image / "etc"]).open()


async def test_git_and_a_link_into_the_home_work_in_a_fork(scratch, seed, backend):
    scratch.host("repo; put notes $SECRET")
    options = {"temporary": True, "seed": seed, "hide": ["notes"], "backend": backend}
    async with stockade.open_session(**options) as session:
        await output(session, "echo one >~/tool; ln -s ~/tool tool")
        async with session.fork() as fork:
            await output(fork, "git add -A; git commit -qm work; echo two >>tool")
            assert await output(fork, "cat ~/tool") == "one\ntwo"
        assert await output(session, "cat tool") == "one"


async def test_an_images_name_is_no_path_and_a_layout_is_read_through_no_link(scratch, image):
    busybox_root(scratch.workspace / "debian")
    host = HostEnvironment.current()
    assert environments.image("debian", str(scratch.workspace), (), host) == "debian"
    assert environments.image("./debian", str(scratch.workspace), (), host).startswith("/")
    (layout := scratch.root / "layout").mkdir()
    (scratch.outside / "other.json").write_text(f'[{{"Config": "{scratch.secret}"}}]')
    (layout / "manifest.json").symlink_to(scratch.outside / "other.json")
    async with stockade.open_session(temporary=True, image=layout, backend="linux") as session:
        message = (await session.run("true")).message
    assert "leads out of it" in message and scratch.secret not in message


async def test_a_policy_can_change_while_a_fork_mounts_the_files_anew(environment, monkeypatch):
    async def mount_and_change(self, *arguments, real=Environment._mount):
        """Start the change when the earlier mount is gone, and give it every chance to finish."""

        async def mount(overlay):
            if self is session._environment:
                nursery.start_soon(functools.partial(session.set_policy, read_only=["lib"]))
                assert await eventually(lambda: is_waiting() or not nursery.child_tasks)
            return await real_mount(overlay)

        real_mount = arguments[0].mount
        with monkeypatch.context() as patch:
            patch.setattr(arguments[0], "mount", mount)
            await real(self, *arguments)

    def is_waiting():
        return session._environment.in_place.statistics().tasks_waiting

    async with environment() as session:
        await output(session, "echo new >file")
        monkeypatch.setattr(Environment, "_mount", mount_and_change)
        async with trio.open_nursery() as nursery, session.fork() as fork:
            assert await output(fork, "cat file") == "new"
        assert not (await session.run("echo x >>lib/code")).ok
        assert await output(session, "cat file") == "new"
