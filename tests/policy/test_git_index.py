"""The index reader, on indexes that git wrote."""

import pytest

from stockade.policy.scan.git.index import Index

LAYOUTS = {
    "v2": (2, "git update-index --index-version 2"),
    "v3": (3, "git update-index --skip-worktree a/file"),  # only an extended flag needs version 3
    "v4": (4, "git update-index --index-version 4"),
    "split": (2, "git update-index --split-index"),
    "split v4": (4, "git update-index --index-version 4; git update-index --split-index"),
}
LINK = 'link() { git update-index --add --cacheinfo "160000,$(git hash-object a/file),$1"; }\n'
# Neighbours with a long shared prefix, and one too long for the length field.
GITLINKS = {"a/sub", "a/sub module é", "b" * 200 + "/sub", "c/" * 2100 + "sub", "z"}


@pytest.fixture(params=["sha1", "sha256"])
def git_dir(request, scratch):
    scratch.host(f"""
        git init -q --object-format={request.param}
        git config splitIndex.maxPercentChange 100
        put a/file tracked; put link other; git add .
    """)
    return scratch.workspace / ".git"


@pytest.mark.parametrize(("version", "convert"), LAYOUTS.values(), ids=LAYOUTS)
def test_gitlinks_and_contents_are_found_in_every_layout(scratch, git_dir, version, convert):
    links = "\n".join(f"link '{name}'" for name in sorted(GITLINKS))
    scratch.host(f"{LINK}{links}\n{convert}\nput later added; git add later; link later-sub")
    assert (git_dir / "index").read_bytes()[7] == version
    assert any(git_dir.glob("sharedindex.*")) == ("split" in convert)
    index = Index(str(git_dir))
    # Trying the other object format can add names that are in no tree, which costs nothing.
    assert index.gitlinks() >= {*GITLINKS, "later-sub"}
    assert index.gitlinks().isdisjoint({"a/file", "link", "later"})
    assert index.holds(b"other\n") and index.holds(b"added\n")
    assert not index.holds(b"other")


def test_a_shared_entry_that_becomes_a_gitlink_is_not_missed(scratch, git_dir):
    scratch.host(f"{LINK}git update-index --split-index; link link")
    assert "link" in Index(str(git_dir)).gitlinks()


def test_a_missing_or_cut_off_index_is_no_error(scratch, git_dir):
    scratch.host(f"{LINK}link sub; git update-index --index-version 4")
    whole = (git_dir / "index").read_bytes()
    for length in range(len(whole)):
        (git_dir / "index").write_bytes(whole[:length])
        assert Index(str(git_dir)).gitlinks() <= {"a/file", "link", "s", "su", "sub"}
    (git_dir / "index").unlink()
    assert Index(str(git_dir)).gitlinks() == set()


def test_gitlinks_are_found_among_thousands_of_files(scratch, git_dir):
    names = [f"{number:04}{'x' * (number % 251)}" for number in range(4000)]
    links = {names[place] for place in (0, 159, 160, 161, 1439, 2500, 3999)}
    lines = (f"{160000 if name in links else 100644} ID\t{name}\n" for name in names)
    (scratch.workspace / "entries").write_text("".join(lines))
    scratch.host(f"""
        sed "s/ID/$(git hash-object link)/" entries | git update-index --index-info
        git update-index --skip-worktree {names[2000]}
    """)
    assert Index(str(git_dir)).gitlinks().intersection(names) == links
