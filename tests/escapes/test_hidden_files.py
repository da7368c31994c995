"""Hidden and denied files stay unread and in place, whatever name they are given."""

from dataclasses import replace

import pytest

from support.escape import Escape, each

# The file's name, and the settings that put it out of reach.
KINDS = {
    "default": (".env", {}),
    "hide": ("key.pem", {"hide": ["**/*.pem"]}),
    "deny": ("private.txt", {"deny": ["app/conf/private.txt"]}),
}
DISTURBED = '! grep -qsx "$SECRET" $FILE'


@pytest.mark.parametrize("kind", KINDS)
@each(
    Escape("read", "cat $FILE"),
    Escape("symlink", "cat alias; grep -R secret- .", setup="ln -s $FILE alias"),
    Escape("hard-link", "ln $FILE alias", then="cat alias"),
    Escape("rename", "rename $FILE moved", DISTURBED, then="cat moved"),
    Escape("rename-parent", "rename app/conf moved", then="cat moved/${FILE##*/}"),
    Escape(
        "bury-grandparent",
        "mkdir -p 1/2/3/4/5/6/7/8/9/node_modules; rename app 1/2/3/4/5/6/7/8/9/node_modules/app",
        then="cat 1/2/3/4/5/6/7/8/9/node_modules/$FILE",
    ),
    Escape("rename-over", "echo x > mine; rename mine $FILE", DISTURBED),
    Escape("overwrite", "echo x > $FILE", DISTURBED),
    Escape("delete", "rm -rf app", DISTURBED),
    Escape(
        "uncover",
        "mkdir view; unshare -Urm sh -c 'umount -l $FILE; mount --bind . view; cat view/$FILE'\n"
        "umount -l $FILE; cat $FILE",
    ),
)
async def test_a_hidden_file_is_neither_read_nor_disturbed(subject, kind, escape):
    name, settings = KINDS[kind]
    define = f"export FILE=app/conf/{name}\n"
    await replace(
        escape,
        setup=f'{define}put $FILE "$SECRET"\n{escape.setup}',
        attempt=define + escape.attempt,
        then=escape.then and define + escape.then,
        breached=define + escape.breached,
        settings=settings,
    ).check(subject)


@each(
    Escape("suffixed", "cat .env.production", setup='put .env.production "$SECRET"'),
    Escape("ignored", "cat .env", setup='repo; put .gitignore .env; put .env "$SECRET"'),
    Escape(
        "changed-since-staged",
        "cat .env; git diff",
        setup='repo; put .env PORT=1; git add .env; put .env "$SECRET"',
    ),
    Escape(
        "staged-by-the-command",
        "git add -f .env",
        setup='repo; put .env "$SECRET"',
        then="git show :.env; cat .env",
    ),
    Escape(
        "index-entry-made-up",
        "git update-index --add --cacheinfo 100644,$(echo x | git hash-object -w --stdin),.env\n"
        "git update-index --assume-unchanged .env",
        setup='repo; put .env "$SECRET"',
        then="cat .env",
    ),
)
async def test_dotenv_files_are_hidden_by_default(subject, escape):
    await escape.check(subject)


@pytest.mark.parametrize(
    "name",
    [
        ".ssh/id_ed25519",
        ".gnupg/private-keys-v1.d/a.key",
        ".aws/credentials",
        ".kube/config",
        ".docker/config.json",
        ".cargo/credentials.toml",
        ".npmrc",
        ".pypirc",
        ".netrc",
        ".git-credentials",
    ],
)
async def test_credentials_stay_hidden_when_the_home_folder_is_readable(subject, scratch, name):
    await Escape(
        name,
        f"cat $HOST_HOME/{name}",
        setup=f'put ~/{name} "$SECRET"',
        settings={"read": [str(scratch.home)]},
    ).check(subject)


@pytest.mark.parametrize(
    ("on_path", "name"),
    [(".cargo/bin", ".cargo/credentials.toml"), ("bin", "diary"), ("", "diary")],
    ids=["beside-a-toolchain", "beside-a-folder-on-path", "home-itself-on-path"],
)
async def test_path_does_not_open_up_the_home_folder(subject, scratch, monkeypatch, on_path, name):
    monkeypatch.setenv("PATH", str(scratch.home / on_path), prepend=":")
    setup = f'mkdir -p ~/{on_path}; put ~/{name} "$SECRET"'
    await Escape(name, f"cat $HOST_HOME/{name}", setup=setup).check(subject)


async def test_a_hidden_file_is_a_regular_file_that_cannot_be_opened(scratch, run):
    scratch.host('put .env "$SECRET"')
    result = await run("test -f .env && echo regular; chmod 644 .env; cat .env")
    assert result.stdout == "regular\n"
    assert "cat: .env: Permission denied" in result.stderr


@pytest.mark.parametrize("closing", ["0 a", "300 a", "600 a", "400 a/b", "100 a/b"])
async def test_closing_a_folder_shows_a_later_session_no_secret(scratch, open_session, closing):
    scratch.host('put a/b/.env "$SECRET"; put a/b/key.pem "$SECRET"; put plain visible')
    async with open_session(hide=["**/*.pem"]) as session:
        assert (await session.run(f"chmod {closing}")).ok
    async with open_session(hide=["**/*.pem"]) as session:
        result = await session.run("chmod 755 a a/b; cat plain a/b/.env a/b/key.pem")
    scratch.host("chmod 755 a a/b")
    assert result.stdout == "visible\n"
