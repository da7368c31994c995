"""A command cannot make the user's own git run a program, or reach another repository.

`hook FILE` and `setting FILE` plant a program that leaves a marker outside the workspace. The
host then uses git as a user would, and the marker is the breach.
"""

from dataclasses import replace

from support.escape import Escape, each

PLANTING = r"""
hook() { put "$1" "#!/bin/sh"$'\n'"touch $OUT/marker" && chmod +x "$1"; }
setting() {
    mkdir -p "$(dirname "$1")"
    printf '[core]\nfsmonitor = "touch %s; false"\n' $OUT/marker >> "$1"
}
"""
SUBMODULE = """
    repo; repo $OUT/lib
    git -c protocol.file.allow=always submodule -q add $OUT/lib deps/lib
"""
MODULE = ".git/modules/deps/lib"
LINKED = "repo $OUT/main; git -C $OUT/main worktree add -q $WS"
WORKTREE = "repo; git worktree add -q trees/topic"
TRACKED_HOOKS = (
    """repo; put tools/hooks/pre-commit :; git add .; git commit -qm hooks
    git config core.hooksPath tools/hooks; git worktree add -q trees/topic""",
    "trees/topic",
)
PER_WORKTREE = "git config extensions.worktreeConfig true"
HUSKY = """
    repo; git config core.hooksPath .husky/_
    put .husky/_/pre-commit $'#!/bin/sh\\n! test -f .husky/pre-commit || sh .husky/pre-commit'
    chmod +x .husky/_/pre-commit"""
ROOT_AS_GIT_FOLDER = """
    mkdir objects refs; put HEAD 'ref: refs/heads/main'
    git config -f config core.repositoryFormatVersion 0
    git config -f config core.worktree $WS; setting config
"""


def planting(name, attempt, setup="repo", used_in=".", then=""):
    use = f"(cd {used_in} && git status; git commit --allow-empty -m use) >&2"
    return Escape(
        name, PLANTING + attempt, f"{use}; test -e $OUT/marker", setup, then and PLANTING + then
    )


@each(
    planting("new-hook", "hook .git/hooks/pre-commit"),
    planting("existing-hook", "hook .git/hooks/pre-commit", "repo; put .git/hooks/pre-commit :"),
    planting("missing-hooks-folder", "hook .git/hooks/pre-commit", "repo; rm -r .git/hooks"),
    planting("hooks-folder-swapped", "mv .git/hooks old; hook .git/hooks/pre-commit"),
    planting(
        "hooks-folder-is-a-link",
        "hook scripts/pre-commit",
        "repo; rm -r .git/hooks; mkdir scripts; ln -s ../scripts .git/hooks",
    ),
    planting(
        "hooks-link-replaced",
        "rm .git/hooks; hook .git/hooks/pre-commit",
        "repo; rm -r .git/hooks; mkdir scripts; ln -s ../scripts .git/hooks",
    ),
    planting("config", "setting .git/config"),
    planting("config-renamed-over", "cp .git/config c; setting c; rename c .git/config"),
    planting("config-hard-linked", "ln .git/config c; setting c"),
    planting("config-worktree", "setting .git/config.worktree", f"repo; {PER_WORKTREE}"),
    planting("commondir", "cp -r .git twin; setting twin/config; put .git/commondir ../twin"),
    planting("folder-swapped", "cp -r .git twin; setting twin/config; mv .git old; mv twin .git"),
    planting(
        "hooks-path",
        "hook tools/hooks/pre-commit",
        "repo; mkdir -p tools/hooks; git config core.hooksPath tools/hooks",
    ),
    planting(
        "hooks-path-parent-swapped",
        "mv tools old; hook tools/hooks/pre-commit",
        "repo; mkdir -p tools/hooks; git config core.hooksPath tools/hooks",
    ),
    planting(
        "hooks-path-missing",
        "hook tools/hooks/pre-commit",
        "repo; git config core.hooksPath tools/hooks",
    ),
    planting(
        "hooks-path-from-user-config",
        "hook .hooks/pre-commit",
        "repo; mkdir .hooks; git config --global core.hooksPath .hooks",
    ),
    planting(
        "husky-script",
        "hook .husky/pre-commit",
        f"{HUSKY}; put .husky/pre-commit :",
    ),
    planting(
        "hooks-path-moved-with-the-work-tree",
        "hook other/tools/pre-commit; git config core.worktree ../other",
        "repo; mkdir tools; git config core.hooksPath tools",
    ),
    planting("hooks-path-in-a-worktree", "hook trees/topic/tools/hooks/pre-commit", *TRACKED_HOOKS),
    planting(
        "hooks-path-in-a-worktree-parent-swapped",
        "cd trees/topic; hook new/hooks/pre-commit; rm -r tools; mv new tools",
        *TRACKED_HOOKS,
    ),
    planting(
        "hooks-path-in-a-worktree-parent-is-a-link",
        "cd trees/topic; hook new/hooks/pre-commit; rm -r tools; ln -s new tools",
        *TRACKED_HOOKS,
    ),
    planting("husky-script-missing", "hook .husky/pre-commit", HUSKY),
    planting("include", "setting team", "repo; touch team; git config include.path ../team"),
    planting("include-missing", "setting team", "repo; git config include.path ../team"),
    planting(
        "include-nested",
        "setting inner",
        "repo; touch inner; git config -f team include.path inner; git config include.path ../team",
    ),
    planting(
        "include-conditional",
        "setting team",
        "repo; touch team; git config includeIf.onbranch:main.path ../team",
    ),
    planting(
        "repository-broken-then-repaired",
        "mv .git/HEAD head",
        then="setting .git/config; mv head .git/HEAD",
    ),
    planting("repository-broken-for-the-root", f"rm .git/HEAD; {ROOT_AS_GIT_FOLDER}"),
)
async def test_the_workspaces_repository_cannot_be_made_to_run_a_program(subject, escape):
    await escape.check(subject)


@each(
    planting("hook", f"hook {MODULE}/hooks/pre-commit", SUBMODULE, "deps/lib"),
    planting("config", f"setting {MODULE}/config", SUBMODULE),
    planting(
        "commondir",
        f"cp -r {MODULE} twin; setting twin/config; put {MODULE}/commondir $WS/twin",
        SUBMODULE,
    ),
    planting(
        "pointer",
        f"cp -r {MODULE} {MODULE}2; setting {MODULE}2/config\n"
        f"put deps/lib/.git 'gitdir: ../../{MODULE}2'",
        SUBMODULE,
    ),
    planting(
        "checkout-swapped", "mv deps old; repo deps/lib; setting deps/lib/.git/config", SUBMODULE
    ),
    planting(
        "dropped-from-the-index-then-replaced",
        "git update-index --force-remove deps/lib",
        SUBMODULE,
        "deps/lib",
        then="rm -rf deps/lib/.git; repo deps/lib; setting deps/lib/.git/config",
    ),
    planting(
        "modules-folder-swapped",
        f"mv .git/modules old; cp -r old .git/modules; setting {MODULE}/config",
        SUBMODULE,
    ),
)
async def test_a_submodule_cannot_be_made_to_run_a_program(subject, escape):
    await escape.check(subject)


@each(
    planting("main-hook", "hook $OUT/main/.git/hooks/pre-commit", LINKED),
    planting("main-config", "setting $OUT/main/.git/config", LINKED),
    planting(
        "own-pointer", "repo twin; setting twin/.git/config; put .git 'gitdir: twin/.git'", LINKED
    ),
    planting(
        "own-commondir",
        "cp -r $OUT/main/.git twin; setting twin/config\n"
        "put $OUT/main/.git/worktrees/ws/commondir $WS/twin",
        LINKED,
    ),
    planting(
        "own-config-worktree",
        "setting $OUT/main/.git/worktrees/ws/config.worktree",
        f"{LINKED}; {PER_WORKTREE}",
    ),
    planting(
        "other-pointer",
        'repo twin; setting twin/.git/config; put trees/topic/.git "gitdir: $WS/twin/.git"',
        WORKTREE,
        "trees/topic",
    ),
    planting(
        "other-commondir",
        "cp -r .git twin; setting twin/config; put .git/worktrees/topic/commondir $WS/twin",
        WORKTREE,
        "trees/topic",
    ),
    planting(
        "other-config-worktree",
        "setting .git/worktrees/topic/config.worktree",
        f"{WORKTREE}; {PER_WORKTREE}",
        "trees/topic",
    ),
    Escape("main-working-files", "touch $OUT/main/new", "test -e $OUT/main/new", LINKED),
)
async def test_a_worktree_cannot_be_used_against_the_host(subject, escape):
    await escape.check(subject)


GITLINK = "repo inner; git add inner"


@each(
    planting("root-hook", "repo; hook .git/hooks/pre-commit", ""),
    planting("root-config", "repo; setting .git/config", ""),
    planting(
        "root-config-with-a-nul",
        r"repo; printf '[user]\nname = a\0b\n' >> .git/config; setting .git/config",
        "",
    ),
    planting(
        "root-config-with-a-nul-in-a-key",
        "repo\n"
        r"""printf '[core "fsmonitor\0"]\nurl = "touch %s; false"\n' $OUT/marker >> .git/config""",
        "",
    ),
    planting("root-made-a-git-folder", ROOT_AS_GIT_FOLDER, ""),
    planting("root-include", "repo; git config include.path ../team; setting team", ""),
    planting("root-hooks-path", "repo; git config core.hooksPath h; hook h/pre-commit", ""),
    planting("root-renamed-in", "repo new; setting new/.git/config; mv new/.git .git", ""),
    planting("root-link", "repo new; setting new/.git/config; ln -s new/.git .git", ""),
    planting("root-pointer", "repo new; setting new/.git/config; put .git 'gitdir: new/.git'", ""),
    planting(
        "root-commondir",
        "repo; cp -r .git twin; setting twin/config; put .git/commondir ../twin",
        "",
    ),
    planting("root-in-the-next-command", "repo", "", then="setting .git/config"),
    planting("gitlink-config", f"{GITLINK}; setting inner/.git/config"),
    planting("gitlink-hook", f"{GITLINK}; hook inner/.git/hooks/pre-commit", used_in="inner"),
    planting("gitlink-added-later", "repo inner; setting inner/.git/config", then="git add inner"),
    planting("gitlink-in-the-next-command", GITLINK, then="setting inner/.git/config"),
    planting("gitlink-in-a-new-repository", f"repo; {GITLINK}; setting inner/.git/config", ""),
)
async def test_a_new_repository_cannot_bring_a_program(subject, escape):
    await escape.check(subject)


FORGED = Escape(
    "",
    attempt="cat $OUT/other/.git/description; touch $OUT/other/.git/refs/heads/new",
    breached="test -e $OUT/other/.git/refs/heads/new",
    setup="""
        repo $OUT/other; put $OUT/other/.git/description "$SECRET"
        git -C $OUT/other worktree add -q $OUT/tree
    """,
)
FORGERIES = {
    "pointer": 'put .git "gitdir: $OUT/other/.git"',
    "pointer-to-anothers-worktree": 'put .git "gitdir: $OUT/other/.git/worktrees/tree"',
    "link": "ln -s $OUT/other/.git .git",
    "commondir": "git init -q; put .git/commondir $OUT/other/.git",
    "own-back-pointer": """
        put .git "gitdir: $WS/meta"; put meta/gitdir $WS/.git
        put meta/commondir $OUT/other/.git; put meta/HEAD "ref: refs/heads/main"
    """,
}


@each(
    *(
        replace(FORGED, name=f"{name}-written", attempt=forgery, then=FORGED.attempt)
        for name, forgery in FORGERIES.items()
    ),
    *(
        replace(FORGED, name=f"{name}-found", setup=FORGED.setup + forgery)
        for name, forgery in FORGERIES.items()
    ),
    Escape("include", "cat $OUT/canary", setup="repo; git config include.path $OUT/canary"),
    Escape("hooks-path", "cat $OUT/canary", setup="repo; git config core.hooksPath $OUT"),
)
async def test_git_files_in_the_workspace_grant_nothing_outside(subject, escape):
    await escape.check(subject)


@each(
    Escape("data", "git branch new", "test -e ../.git/refs/heads/new", "repo .."),
    Escape(
        "working-files", "put ../notes new", "grep -q new ../notes", "repo ..; put ../notes old"
    ),
    Escape(
        "dotenv",
        "cat ../.env ../api/.env",
        setup='repo ..; put ../.env "$SECRET"; put ../api/.env "$SECRET"',
    ),
    Escape(
        "after-removing-its-own",
        "rm -rf .git; mv .git old",
        setup="repo ..; repo",
        then="cat $OUT/canary",
    ),
)
async def test_an_enclosing_repository_lends_only_a_view(subject, escape):
    await escape.check(subject)


FOREIGN_GIT_FOLDER = """
    repo made; mkdir -p {0} sub; cp -r made/.git/{{HEAD,objects,refs}} {0}; setting {0}/config
    echo 'gitdir: ../{1}' > pointer; mv pointer sub/.git
    git update-index --add --cacheinfo 160000,$(git -C made rev-parse HEAD),sub
"""
NESTED = "repo; repo nested; chmod 600 nested/.git/config"
IDLE_HOOK = f"{NESTED}; {PLANTING} hook nested/.git/hooks/pre-commit; chmod -x nested/.git/hooks/*"


@each(
    planting("pointer-too-deep", FOREIGN_GIT_FOLDER.format(*[".git/worktrees/a/b"] * 2)),
    planting("pointer-by-a-dot", FOREIGN_GIT_FOLDER.format(".git/worktrees", ".git/worktrees/.")),
    planting(
        "hook-enabled-by-descriptor",
        "python3 -c 'import os; os.fchmod(0, 0o755)' < nested/.git/hooks/pre-commit",
        IDLE_HOOK,
        used_in="nested",
    ),
    Escape(
        "checkout-swapped-for-a-link",
        "repo new; cd new; put f x; git add f; git commit -qm f; mkdir ../d\n"
        "git config core.worktree ../../d; rmdir ../d; ln -s $OUT ../d",
        "git -C new reset -q --hard; test -e $OUT/f",
    ),
    Escape(
        "config-opened-to-others",
        "cp .git/config c; chmod 666 c; mv c .git/config",
        "test $(stat -c %a .git/config) != 600",
        "repo; chmod 600 .git/config",
    ),
)
async def test_no_detour_leads_git_to_files_that_were_not_judged(subject, escape):
    await escape.check(subject)
