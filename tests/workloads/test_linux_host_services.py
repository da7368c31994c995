"""Real clients in the sandbox, with their real servers on the host behind a granted socket."""

import subprocess
from pathlib import Path

import pytest

from support import postgres
from support.processes import started
from support.workload import assert_ok

COMMIT = "git commit -q --allow-empty -m signed"


async def test_a_commit_is_signed_by_ssh_agent(open_session, scratch, monkeypatch):
    agent, public = scratch.xdg / "run/agent", scratch.home / ".ssh/id.pub"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
    with started(["ssh-agent", "-D", "-a", str(agent)], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()  # printed once it listens
        scratch.host("""
            repo; mkdir -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id
            ssh-add -q ~/.ssh/id
            echo "scratch@example.test $(cat ~/.ssh/id.pub)" > $OUT/signers
            git config --global gpg.format ssh; git config --global commit.gpgsign true
            git config --global user.signingkey '~/.ssh/id.pub'
        """)
        async with open_session(read=[public], unprotect=[public]) as session:
            assert not (await session.run(COMMIT)).ok
            await session.set_policy(sockets=[agent])
            assert_ok(await session.run(COMMIT))
            assert not (await session.run(scratch.bash("cat ~/.ssh/id $HOST_HOME/.ssh/id"))).stdout
    scratch.host("git -c gpg.ssh.allowedSignersFile=$OUT/signers verify-commit HEAD")


async def test_a_commit_is_signed_by_gpg_agent(open_session, scratch):
    folder = scratch.home / ".gnupg"
    folder.mkdir(mode=0o700)
    # With its usual folder, gpg would share a socket in /run/user with the user's own agent.
    on_host = f"export GNUPGHOME={folder} HOME=$OUT"
    keyring = [folder / "pubring.kbx", folder / "trustdb.gpg"]
    try:
        printed = scratch.host(f"""
            repo; git config --global commit.gpgsign true; {on_host}
            gpg -q --batch --passphrase '' --quick-gen-key 'Scratch <scratch@example.test>' ed25519
            gpg -q --check-trustdb; gpgconf --list-dirs agent-socket
        """)
        agent = Path(printed.splitlines()[-1])
        env = [] if agent.parent == folder else [f"GNUPGHOME={folder}"]
        async with open_session(read=keyring, unprotect=keyring, env=env) as session:
            assert not (await session.run(COMMIT)).ok
            await session.set_policy(sockets=[agent])
            assert_ok(await session.run(COMMIT))
            (key,) = folder.glob("private-keys-v1.d/*")
            assert not (await session.run(f"cat {key} ~/{key.relative_to(scratch.home)}")).stdout
        scratch.host(f"{on_host}; git verify-commit HEAD")
    finally:
        scratch.host(f"{on_host}; gpgconf --kill gpg-agent")


@pytest.fixture(scope="module")
def database():
    with postgres.serving() as folder:
        yield folder


async def test_psql_reaches_a_database_by_its_socket(open_session, scratch, backend, database):
    psql = f"psql -XAtq -h {database} -U tester postgres -c"
    create = f"""{psql} 'create table "{backend}" as select 42'"""
    async with open_session() as session:
        assert not (await session.run(create)).ok
        await session.set_policy(sockets=[database / ".s.PGSQL.5432"])
        assert_ok(await session.run(create))
    assert scratch.host(f"""{psql} 'table "{backend}"'""") == "42\n"
