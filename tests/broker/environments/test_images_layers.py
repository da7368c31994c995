"""What a layer's entries become, as the kernel's overlayfs shows them."""

import io
import os
import stat
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends.interface import Unavailable
from stockade.broker.environments.images import limits, streams, tree
from stockade.broker.environments.images.store import resolve
from stockade.broker.environments.images.unpacking import Draft, read_tree
from stockade.policy.scan.environment import HostEnvironment
from support import images
from support.images import entry, file, folder, hard_link, opaque, symlink, whiteout


@pytest.fixture
def unpack(tmp_path):
    def unpack(*layers):
        layout = images.oci_layout(tmp_path / "layout", layers)
        image = resolve(str(layout), HostEnvironment.current())
        image.release()
        return image.layers

    return unpack


def test_an_overlay_of_the_layers_shows_what_the_entries_say(unpack):
    lower = [
        *(file(f"{name}/old", "old") for name in ("emptied", "gone", "remade", "late", "flat")),
        *(file(name, name) for name in ("deleted", "both", "source", "was-a-file", "device")),
        folder("tmp", 0o1777),
        folder("closed", 0),
        file("closed/secret", "secret", 0),
        symlink("bin", "usr/bin"),
        file("usr/bin/sh", "sh"),
    ]
    upper = [
        *(whiteout("deleted"), whiteout("gone")),
        *(file("emptied/before", "1"), opaque("emptied"), file("emptied/after", "2")),
        *(whiteout("remade"), file("remade/new", "new")),
        *(file("late/new", "new"), whiteout("late")),
        *(file("both", "upper"), whiteout("both")),
        *(file("flat", "a file now"), file("was-a-file/inner", "inner")),
        *(whiteout("fresh/nothing"), file("tmp/note", "note"), whiteout(".wh.plnk")),
        *(hard_link("linked", "source"), hard_link("told", "/closed/secret")),
        *(symlink("lib", "/usr/lib"), file("lib/libc", "libc"), file("bin/tool", "tool")),
        entry("device", tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("disk", tarfile.BLKTYPE, devmajor=8),
    ]
    assert images.overlay_of(unpack(lower, [], upper, b"")) == {
        **dict.fromkeys(("emptied", "remade", "late", "was-a-file", "fresh", "bin"), "755/"),
        **dict.fromkeys(("usr", "usr/bin", "usr/lib"), "755/"),
        "emptied/before": "1",
        "emptied/after": "2",
        "remade/new": "new",
        "late/new": "new",
        "both": "upper",
        "flat": "a file now",
        "was-a-file/inner": "inner",
        "tmp": "1777/",
        "tmp/note": "note",
        "closed": "0/",
        "closed/secret": "secret",
        "source": "source",
        "linked": "source",
        "told": "secret",
        "lib": "-> /usr/lib",
        "usr/lib/libc": "libc",
        "usr/bin/sh": "sh",
        "bin/tool": "tool",
    }


def test_an_opaque_root_hides_all_that_is_below(unpack):
    layers = unpack([file("a"), file("etc/old")], [file("etc/new", "new"), opaque(".")])
    assert images.overlay_of(layers) == {"etc": "755/", "etc/new": "new"}


def test_modes_and_times_are_kept_but_not_owners_setuid_bits_or_attributes(unpack):
    marks = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.user.overlay.redirect": "/x"}
    entries = [
        folder("shared", 0o3775, uid=7, gid=8, pax_headers=marks),
        file("shared/sudo", "x", 0o6755, uid=7, pax_headers={"mtime": "1600000000.123456789"}),
        hard_link("shared/again", "./shared/sudo"),
        file("none", "x", 0),
        file("holes", bytes(2**20)),
        entry("pipe", tarfile.FIFOTYPE, mode=0o4622),
        file("caf\udce9"),
    ]
    (layer,) = unpack(entries)
    names = ("shared", "shared/sudo", "none", "pipe", "holes", "caf\udce9")
    found = [os.lstat(f"{layer}/{name}") for name in names]
    assert [stat.S_IMODE(s.st_mode) for s in found[:4]] == [0o3775, 0o755, 0, 0o622]
    assert {(s.st_uid, s.st_gid) for s in found} == {(os.getuid(), os.getgid())}
    assert [s.st_mtime_ns - images.MTIME * 10**9 for s in found[:3]] == [0, 123456789, 0]
    assert (found[1].st_nlink, found[2].st_nlink) == (2, 1)
    assert (found[4].st_size, found[4].st_blocks) == (2**20, 0)
    assert not [name for name in os.listxattr(f"{layer}/shared") if name.startswith("user.")]


def test_no_entry_reaches_outside_its_layer(unpack, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("mine")
    before = outside.stat(), (outside / "kept").stat()
    climb = "../" * 20 + str(outside)
    upper = [
        *(file(f"{climb}/a"), file(f"{outside}/b"), symlink("up", climb), file("up/c")),
        *(symlink("to", str(outside)), file("to/d"), whiteout("to/kept"), folder("to", 0o777)),
        *(symlink("over", f"{outside}/kept"), file("over", "theirs"), file("below/e")),
    ]
    layers = unpack([symlink("below", str(outside))], upper)
    assert sorted(os.listdir(f"{layers[1]}{outside}")) == ["a", "b", "c", "d"]
    with pytest.raises(Unavailable, match="which is no file"):
        unpack([symlink("to", str(outside)), hard_link("stolen", "to/kept")])
    for old, new in zip(before, (outside.stat(), (outside / "kept").stat()), strict=True):
        assert old.st_ctime_ns == new.st_ctime_ns


_TWO = images.tar([file("a", "1"), file("b", "2" * 600)])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ([file("a"), file("a/b")], "lies beneath a file"),
        ([symlink("a", "a"), file("a/b")], "form a loop"),
        ([folder("a"), hard_link("b", "a")], "which is no file"),
        ([file(".")], "root is not a folder"),
        ([symlink("a", "")], "impossible target"),
        ([file("\x1b" + "n" * 255)], r"no such path as '\\x1bn"),
        ([file("a/" * 200 + "b")], "more than 128 names in one path"),
        ([file("a", pax_headers={"comment": "x" * 2**20})], "bytes in one entry's headers"),
        ([entry("a", b"Z")], "unknown type"),
        (_TWO[:1024] + b"junk" + _TWO[1028:], "damaged"),
        (_TWO[:1700], "cut short in 'b'"),
        (b"no tar" * 100, "no tar at all"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_layer_is_refused_with_its_cause(unpack, layer, cause):
    with pytest.raises(Unavailable, match=cause):
        unpack(layer)


@pytest.mark.parametrize(
    ("limit", "layers", "cause"),
    [
        ("LAYERS", [[]] * 5, "4 layers"),
        ("ENTRIES", [[file("a")] * 5], "4 entries"),
        ("ENTRIES", [[file("a/b/c/d/e")]], "4 entries"),
        ("NAME_BYTES", [[symlink("a", "target")]], "4 bytes of names"),
        ("BYTES", [[]], "4 bytes in one layer"),
        ("JSON_BYTES", [[]], "4 bytes in 'index.json'"),
    ],
)
def test_an_image_past_a_limit_is_refused(unpack, monkeypatch, limit, layers, cause):
    monkeypatch.setattr(limits, limit, 4)
    with pytest.raises(Unavailable, match=f"more than {cause}"):
        unpack(*layers)


def _flattened(layers):
    """Apply layers to a table of paths, as the specification tells it: whiteouts come first."""
    paths = {}

    def delete(path):
        for known in [known for known in paths if known.startswith(path + "/")]:
            del paths[known]

    for layer in layers:
        for kind, path in sorted(layer, key=lambda change: change[0] not in (whiteout, opaque)):
            names = path.split("/")
            for depth in range(1, len(names) + (kind in (folder, opaque))):
                paths["/".join(names[:depth])] = "755/"
            if kind is not folder:
                delete(path)
            if kind is whiteout:
                paths.pop(path, None)
            elif kind is file:
                paths[path] = ""
    return paths


_PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
_CHANGES = st.tuples(st.sampled_from([file, folder, whiteout, opaque]), _PATHS)


def _is_well_formed(layer):
    """Return whether no entry lies at or beneath a file, nor a whiteout beneath another."""
    return not any(
        first != second
        and f"{second[1]}/".startswith(f"{first[1]}/")
        and (first[0] is file or {first[0], second[0]} <= {whiteout, opaque})
        for first in layer
        for second in layer
    )


def test_any_stack_of_layers_shows_what_applying_them_in_turn_gives(tmp_path_factory):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(_CHANGES, max_size=4).filter(_is_well_formed), min_size=2, max_size=4))
    def check(layers):
        scratch, below, written = tmp_path_factory.mktemp("stack"), tree.Node(tree.Kind.FOLDER), []
        for number, layer in enumerate(layers):
            (place := scratch / str(number)).mkdir()
            draft, data = Draft(str(place), below), images.tar([kind(at) for kind, at in layer])
            draft.add_tar(streams.Verified(io.BytesIO(data), None))
            draft.finish()
            tree.merge(below, read_tree(str(place)))
            written.append(f"{place}/files")
        assert images.overlay_of(written) == _flattened(layers)

    check()
