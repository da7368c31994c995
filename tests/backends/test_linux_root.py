"""With `root = true`, commands ignore the modes of their own files, and nothing more opens."""

import os
import stat
import subprocess

import pytest

import stockade
from stockade.backends.launcher.mediator import copy_up
from stockade.backends.launcher.syscalls import Handle
from support.images import busybox_root
from support.processes import HANG_LIMIT, python, through_cli

_SYSTEM_CALLS = """
    import ctypes, os, struct
    os.umask(0)
    for folder in (".", "/tmp"):  # in /tmp an open would otherwise just continue
        os.chdir(folder)
        os.close(os.open("opened", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o6755))
        os.mknod("node", 0o106755)
        how = struct.pack("QQQ", os.O_CREAT | os.O_WRONLY, 0o6755, 0)
        assert ctypes.CDLL(None).syscall(437, -100, b"opened2", how, 24) > 0
        unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o6755)
        held = os.open("by-descriptor", os.O_CREAT, 0)
        os.fchmod(held, 0o6755)
        os.mknod("by-path")
        os.chmod("by-path", 0o6755)
        os.fchown(held, 7, 7)
        os.chown("by-path", 7, 7)
        for each in ("opened", "node", "opened2", unnamed, held, "by-path"):
            state = os.stat(each)
            print(oct(state.st_mode), state.st_uid, state.st_gid)
    os.setgroups([7]); os.setgid(7); os.setresuid(7, 7, 7)
    print(os.getuid(), os.getgid())
"""


def as_root(scratch, **settings):
    return stockade.open_session(scratch.workspace, backend="linux", root=True, **settings)


async def test_commands_are_root_with_two_capabilities_and_leave_no_setuid_file(scratch):
    async with as_root(scratch) as session:
        status = await session.run("sh -c 'grep ^Cap /proc/self/status'")
        assert [int(word, 16) for word in status.stdout.split()[1::2]] == [0, 10, 10, 10, 0]

        closed = "mkdir -m 0 d; echo x > d/f; chmod 0 d/f; echo y >> d/f; cat d/f; rm -r d"
        assert (await session.run(closed)).stdout == "x\ny\n"

        result = await session.run(python(_SYSTEM_CALLS))
        assert result.stdout.splitlines() == [*["0o100755 0 0"] * 12, "0 0"], result
        made = (scratch.workspace / "by-path").stat()
        assert (stat.S_IMODE(made.st_mode), made.st_uid) == (0o755, os.getuid())

        result = await session.run("mkdir shared; chmod 2775 shared; stat -c %a shared; chown 7 no")
        assert result.stdout == "2775\n"
        assert "No such file" in result.stderr


async def test_what_is_hidden_still_fails_to_open_and_is_reported(scratch):
    scratch.host("put .env x; put keys/a x; put ~/.ssh/key x; put ~/.ssh/in/c granted")
    ssh = scratch.home / ".ssh"
    settings = {"hide": ["keys"], "read": [scratch.home], "unprotect": [f"{ssh}/in"]}
    async with as_root(scratch, **settings) as session:
        for program, name in (("cat", ".env"), ("ls", "keys")):
            result = await session.run([program, name])
            assert "Permission denied" in result.stderr, result
            assert [denial.resource for denial in result.denials] == [str(scratch.workspace / name)]
        result = await session.run(f"cat {ssh}/in/c; ls {ssh}")  # it is only the way to a grant
        assert result.stdout == "granted\n"
        assert "Permission denied" in result.stderr
        assert (await session.run("test -f .env && test -d keys && ! test -r .env")).ok

        private = "/proc/fs/masks /proc/fs/empty /proc/1/environ /proc/1/mem /proc/1/root/"
        result = await session.run(f"cat {private} /proc/1/task/2/environ /proc/1/fd/0")
        assert result.stderr.count("Permission denied") == 7, result


async def test_a_backend_without_user_namespaces_refuses_root(scratch):
    async with stockade.open_session(scratch.workspace, backend="linux-landlock", root=True) as one:
        result = await one.run("touch ran")
    assert "root" in result.message
    assert not (scratch.workspace / "ran").exists()


_LOWER = """
cd $OUT; mkdir lower upper work; cd lower
for each in plain control onto-empty onto-full kept swapped-a swapped-b; do
    put $each/a/b/file $each; ln -s a $each/link; mkfifo $each/pipe; mkdir $each/closed
    put $each/frozen/file x; chmod 555 $each/frozen; chmod 0 $each/closed; chmod 750 $each
    find $each -exec touch -h -d @1000 {} + 2> /dev/null || true
done
mkdir empty; put full/file x; repo nested/inner
"""
_RENAMES = """
    import ctypes, errno, os
    def rename(source, target, flags=0):
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.renameat2(-100, source.encode(), -100, target.encode(), flags)
        print(source, errno.errorcode[ctypes.get_errno()] if failed else "moved")
    os.mkdir("new"); os.mkdir("plain/a/upper")
    os.utime("plain/a", (1000, 1000))
    rename("plain", "new/plain")
    rename("onto-empty/", "empty")
    rename("onto-full", "full")
    rename("kept", "new", 1)
    rename("swapped-a", "swapped-b", 2)
    rename("nested", "elsewhere")
    rename("control", "/tmp/control")
"""


@pytest.mark.parametrize("flags", [[], ["--root"]], ids=["plain", "root"])
def test_a_folder_of_an_overlays_lower_layer_can_be_renamed(scratch, flags):
    scratch.host(_LOWER)
    script = """
        set -e; cd $OUT
        mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work overlay $WS; cd $WS
        rename control moved 2>&1 | grep -o 'Invalid cross-device link'
        "$@"
        show() { (cd $1; find . ! -name upper -printf '%p %y %m %T@ %l\\n' | sort); }
        diff <(show new/plain) <(show control); diff <(show onto-full) <(show control)
        cat {new/plain,empty,kept,swapped-a,swapped-b}/a/b/file
        test -d new/plain/a/upper -a -f nested/inner/.git/config -a ! -e plain -a ! -e onto-empty
        find . -name '.stockade-*'
    """
    inside = through_cli("linux", ["sh", "-c", python(_RENAMES)], *flags)
    command = ["unshare", "-rm", *scratch.bash(script), "bash", *inside]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=HANG_LIMIT)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.splitlines() == [
        "Invalid cross-device link",
        "plain moved",
        "onto-empty/ moved",
        "onto-full ENOTEMPTY",
        "kept EEXIST",
        "swapped-a moved",
        "nested EXDEV",  # git's settings would be at an unprotected path for a moment
        "control EXDEV",
        *("plain", "onto-empty", "kept", "swapped-b", "swapped-a"),
    ]


async def test_folders_of_an_image_and_of_a_fork_are_renamed_and_not_copied(scratch):
    image = busybox_root(scratch.root / "image")
    (image / "opt/app/lib").mkdir(parents=True)
    (image / "opt/app/lib/code").write_text("x")
    options = {"temporary": True, "image": image, "root": True, "workdir": "/testbed"}
    async with stockade.open_session(backend="linux", **options) as session:
        assert (await session.run("for d in . /tmp ~; do mkdir $d/a; echo x > $d/a/f; done")).ok
        async with session.fork() as fork:
            # What is written to an open file arrives only if `mv` did not fall back to copying.
            script = """for f in /opt/app/lib/code /testbed/a/f /tmp/a/f ~/a/f; do
                exec 3> $f; mv ${f%/*} ${f%/*}2; echo moved >&3; cat ${f%/*}2/${f##*/}; done"""
            assert (await fork.run(script)).stdout == "moved\n" * 4
        assert (await session.run("cat a/f /opt/app/lib/code")).stdout == "x\nx"


def test_a_folder_that_cannot_be_rebuilt_keeps_all_its_entries(scratch):
    scratch.host("put old/a 1; put old/b/c 2; put old/added-meanwhile 3")
    before = scratch.host("find . | sort")
    with (
        Handle(os.open(scratch.workspace, os.O_PATH)) as parent,
        Handle(os.open(scratch.workspace / "old", os.O_PATH)) as old,
        pytest.raises(OSError, match="not empty"),
    ):
        copy_up._replace(parent, b"old", old, [b"a", b"b"], os.fstat(old))
    assert scratch.host("find . | sort") == before
