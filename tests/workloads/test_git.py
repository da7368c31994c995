"""Everyday git works, although its hooks and configuration are protected."""

from support.processes import HANG_LIMIT
from support.workload import Workload, assert_ok, each

TRACKED = "repo; put file one; git add file; git commit -qm one"
COMMIT = "put new x; git add .; git commit -qm new"
COMMITTED = "test \"$(git log -1 --format='%s %an')\" = 'new Scratch'; git fsck"


@each(
    Workload("commit", COMMIT, COMMITTED, "repo"),
    Workload(
        "commit-in-a-linked-worktree",
        COMMIT,
        COMMITTED,
        "repo $OUT/main; git -C $OUT/main worktree add -q $WS",
    ),
    Workload("commit-beside-a-secret", COMMIT, COMMITTED, "repo; put .env x; put .gitignore .env"),
    Workload(
        "commit-runs-the-users-hook",
        COMMIT,
        "test -e hooked; test -x .git/hooks/pre-commit",
        "repo; put .git/hooks/pre-commit 'touch hooked'; chmod +x .git/hooks/pre-commit",
    ),
    Workload(
        "commit-in-a-submodule",
        f"(cd lib; {COMMIT}); git commit -qam update",
        f"git diff --exit-code; cd lib; {COMMITTED}",
        "repo; repo $OUT/lib; git -c protocol.file.allow=always submodule -q add $OUT/lib lib",
    ),
    Workload(
        "stash",
        "put file two; git stash -q; grep -q one file",
        "grep -q two file",
        TRACKED,
        then="git stash pop -q",
    ),
    Workload(
        "rebase",
        f"git switch -qc topic HEAD~; {COMMIT}; git rebase -q main",
        f"test -e file; {COMMITTED}",
        TRACKED,
    ),
    Workload(
        "track-rename-and-add-a-submodule",
        """git switch -q topic; git branch -m moved
        git -c protocol.file.allow=always submodule -q add https://git.example.test/app lib""",
        'test "$(git config branch.moved.merge)" = refs/heads/topic; git config submodule.lib.url',
        """repo $OUT/app; git -C $OUT/app branch topic; git clone -q --mirror $OUT/app $WS/.git/app
        repo; git remote add origin https://git.example.test/app
        git config --global url.$WS/.git/.insteadOf https://git.example.test/; git fetch -q""",
    ),
    Workload("gc", "git gc -q", "test -s .git/packed-refs; git fsck", TRACKED),
    Workload("init", "git init -q", COMMITTED, then=COMMIT),
    Workload("init-and-commit-at-once", f"git init -q; {COMMIT}", COMMITTED),
    Workload(
        "clone", "git clone -q . copy", f"cd copy; {COMMITTED}", TRACKED, f"cd copy; {COMMIT}"
    ),
    Workload(
        "clone-into-the-workspace",
        'repo "$TMPDIR/source"; git clone -q "$TMPDIR/source" .',
        f"git config remote.origin.url; git config branch.main.merge; {COMMITTED}",
        then=COMMIT,
    ),
    Workload(
        "worktree-add",
        "git worktree add -q topic",
        f"cd topic; {COMMITTED}",
        TRACKED,
        then=f"cd topic; {COMMIT}",
    ),
    Workload("log-from-a-subfolder", "git log --format=%s | grep -qx first", setup="repo .."),
)
async def test_git_works(scratch, backend, workload):
    await workload.check(scratch, backend)


async def test_git_waits_for_neither_a_pager_nor_an_editor(scratch, open_session, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")  # Without it, git does not try an editor.
    scratch.host('repo; git commit -q --allow-empty -m "$(seq 5000)"; touch new; git add new')
    async with open_session() as session:
        log = await session.run(["git", "log"], timeout=HANG_LIMIT)
        commit = await session.run(["git", "commit"], timeout=HANG_LIMIT)
    assert_ok(log)
    assert "5000" in log.stdout
    assert commit.status in {"failed", "blocked"}
