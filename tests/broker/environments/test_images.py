"""The forms of an image, the shared store, and `stockade clean`."""

import bz2
import contextlib
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from stockade.backends.interface import Unavailable
from stockade.broker.cli import clean
from stockade.broker.environments.images import holds, importing, limits, stale, store, turns
from stockade.broker.environments.images.layout import Store
from stockade.policy.scan.environment import HostEnvironment
from support import images
from support.images import file, symlink

LAYERS = [[file("etc/base", "base")], [file("top", "top")]]
ENV = ["PATH=/bin", "OPTIONS=a=b", "UNSET"]


@pytest.fixture
def resolve():
    with contextlib.ExitStack() as stack:

        def resolve(reference):
            image = store.resolve(str(reference), HostEnvironment.current())
            stack.callback(image.release)
            return image

        yield resolve


@pytest.fixture
def unpacked(monkeypatch):
    """The layers that this process has unpacked."""
    seen, unpack = [], importing._unpack
    monkeypatch.setattr(importing, "_unpack", lambda *given: (seen.append(given), unpack(*given)))
    return seen


def stored():
    return os.listdir(Store(HostEnvironment.current().cache).layers)


def run_clean(*arguments):
    result = CliRunner().invoke(clean.command, arguments, catch_exceptions=False)
    return result.output


def test_every_form_gives_the_same_layers_and_unpacks_them_once(resolve, tmp_path, unpacked):
    layout = images.oci_layout(tmp_path / "zstd", LAYERS, ENV, "zstd")
    image = resolve(layout)
    assert Path(image.layers[0], "etc/base").read_text() == "base"
    assert os.listdir(image.layers[1]) == ["top"]
    assert image.variables == (("PATH", "/bin"), ("OPTIONS", "a=b"))
    saved = images.docker_archive(tmp_path / "old.tar", LAYERS, ENV)
    (tmp_path / "old.xz").write_bytes(lzma.compress(saved.read_bytes(), preset=0))
    (tmp_path / "old.bz2").write_bytes(bz2.compress(saved.read_bytes()))
    shutil.unpack_archive(saved, tmp_path / "extracted")
    for form in (
        *(saved, tmp_path / "old.xz", tmp_path / "old.bz2", tmp_path / "extracted"),
        images.docker_archive(tmp_path / "old.gz", LAYERS, ENV, "gzip"),
        images.docker_archive(tmp_path / "old.zst", LAYERS, ENV, "zstd"),
        shutil.make_archive(tmp_path / "layout", "tar", layout),
    ):
        assert (resolve(form).layers, resolve(form).variables) == (image.layers, image.variables)
    assert len(unpacked) == 2


def test_the_new_form_of_an_image_without_a_name_is_read_by_its_manifest(resolve, tmp_path):
    manifest = images.add_image(layout := tmp_path / "layout", LAYERS, compression=None)
    listed = json.loads((layout / "blobs/sha256" / manifest["digest"][7:]).read_text())
    config, *layers = (
        f"blobs/sha256/{blob['digest'][7:]}" for blob in (listed["config"], *listed["layers"])
    )
    (layout / "manifest.json").write_text(json.dumps([{"Config": config, "Layers": layers}]))
    assert os.listdir(resolve(images.write_index(layout, None)).layers[1]) == ["top"]


def test_a_repeated_layer_is_read_through_its_link_and_gets_its_own_folder(resolve, tmp_path):
    saved = images.docker_archive(tmp_path / "saved.tar", [LAYERS[1]] * 2)
    shutil.unpack_archive(saved, top := tmp_path / "top")
    (top / f"{1:064x}/layer.tar").unlink()
    (top / f"{1:064x}/layer.tar").symlink_to(f"../{0:064x}/layer.tar")
    first, second = resolve(shutil.make_archive(tmp_path / "linked", "tar", top)).layers
    assert first != second and os.listdir(second) == ["top"]


def test_an_index_gives_the_image_for_this_machine_or_says_why_not(resolve, tmp_path):
    def build(name, architecture, os_name="linux"):
        platform = {"os": os_name, "architecture": architecture}
        return images.add_image(tmp_path, [[file(name)]], **platform) | {"platform": platform}

    def index(*manifests):
        nested = images.add_blob(tmp_path, {"manifests": manifests}, "index.v1+json")
        return images.write_index(tmp_path, [nested, nested])  # as for an image with two tags

    absent = {"digest": images.digest(b""), "platform": {"os": "linux", "architecture": "mips"}}
    foreign = absent, build("x", "unknown", "unknown"), build("y", images.ARCHITECTURE, "windows")
    ours = build("ours", images.ARCHITECTURE)
    assert os.listdir(resolve(index(*foreign, ours)).layers[0]) == ["ours"]
    with pytest.raises(Unavailable, match=r"is for 'linux/mips', 'windows/.*fetch it for linux/"):
        resolve(index(*foreign))
    with pytest.raises(Unavailable, match="holds 2 images"):
        resolve(index(ours, build("second", images.ARCHITECTURE)))


def test_a_wrong_digest_is_refused_and_leaves_no_layer(resolve, tmp_path):
    good = images.oci_layout(tmp_path / "good", LAYERS[:1])
    for number, blob in enumerate(os.listdir(good / "blobs/sha256")):  # manifest, config and layer
        path = shutil.copytree(good, tmp_path / str(number)) / "blobs/sha256" / blob
        data = path.read_bytes()
        path.write_bytes(data[:4] + b"\1" + data[5:])  # in gzip, only the time of compression
        with pytest.raises(Unavailable, match=f"should have the digest sha256:{blob}"):
            resolve(path.parents[2])
    saved = images.docker_archive(tmp_path / "saved.tar", [[file("a", "honest")]])
    saved.write_bytes(saved.read_bytes().replace(b"honest", b"forged"))
    with pytest.raises(Unavailable, match="should have the digest"):
        resolve(saved)
    assert stored() == []


def test_what_is_no_image_is_refused_with_its_cause(resolve, tmp_path):
    whole = images.docker_archive(tmp_path / "whole", LAYERS, compression="gzip").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-30])
    (tmp_path / "export").write_bytes(images.tar(LAYERS[0]))
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "fifo")
    for name, index in (("climbs", [{"digest": "sha256:../../x"}]), ("shape", 7)):
        (tmp_path / name).mkdir()
        images.write_index(tmp_path / name, index)
    for name, cause in {
        "absent": "no such file or folder",
        "cut": "gzip data is damaged or cut short",
        "export": "not `docker export`",
        "empty": "no index.json",
        "fifo": "not a regular file",
        "climbs": "no SHA-256 or SHA-512 digest",
        "shape": "'index.json' is not valid",
    }.items():
        with pytest.raises(Unavailable, match=f"the image {tmp_path / name} cannot .*{cause}"):
            resolve(tmp_path / name)


def test_an_archive_of_too_many_files_is_refused(resolve, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_FILES", 3)
    with pytest.raises(Unavailable, match="more than 3 files"):
        resolve(images.docker_archive(tmp_path / "saved.tar", LAYERS))


def test_an_archive_is_read_again_only_when_it_has_changed(resolve, tmp_path, monkeypatch):
    path = images.docker_archive(tmp_path / "saved.tar", [[file("a")]])
    first, before = resolve(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(importing, "Importer")
        assert resolve(path).layers == first.layers
    images.docker_archive(path, [[file("b")]])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.listdir(resolve(path).layers[0]) == ["b"]


def test_a_root_folder_is_copied_once_for_each_state(resolve, tmp_path):
    root = images.busybox_root(tmp_path / "root")
    (root / "proc/1").mkdir()
    (root / ".wh.plain").touch()
    (root / "away").symlink_to(tmp_path)
    os.link(root / "etc/passwd", root / "etc/passwd-")
    (root / "bin/busybox").chmod(0o4755)
    copy = Path(resolve(root).layers[0])
    assert subprocess.check_output([copy / "bin/echo", "hello"]) == b"hello\n"
    assert (copy / "bin/busybox").stat().st_mode & 0o7777 == 0o755
    assert (copy / "tmp").stat().st_mode & 0o7777 == 0o1777
    assert (copy / "etc/passwd").samefile(copy / "etc/passwd-")
    assert (copy / "away").is_symlink() and os.listdir(copy / "proc") == []
    assert (copy / ".wh.plain").is_file()
    (root / "proc/2").mkdir()
    assert resolve(root).layers == (str(copy),)
    (root / "etc/group").write_text("toor:x:0:\n")
    assert Path(resolve(root).layers[0], "etc/group").read_text() == "toor:x:0:\n"
    assert (copy / "etc/group").read_text() == "root:x:0:\n"


def test_a_root_folder_that_holds_the_store_is_refused(resolve):
    (above := Path(HostEnvironment.current().cache).parent).joinpath("etc").mkdir(parents=True)
    with pytest.raises(Unavailable, match="Stockade's own folders"):
        resolve(above)


_RESOLVE = """
import os, signal, sys
from stockade.broker.environments.images import store, unpacking
from stockade.policy.scan.environment import HostEnvironment
if sys.argv[2:]:
    unpacking.Draft.finish = lambda self: os.kill(os.getpid(), signal.SIGSTOP)
print(*store.resolve(sys.argv[1], HostEnvironment.current()).layers, flush=True)
sys.stdin.read()
"""


def test_what_the_user_cannot_read_in_a_root_folder_is_named_every_time(tmp_path):
    root = images.busybox_root(tmp_path / "root")
    for name in ("etc/shadow", "etc/key", "root/notes"):
        (root / name).write_text("secret")
    for name in ("etc/shadow", "etc/key", "root"):
        (root / name).chmod(0)
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
    for _ in range(2):
        command = [*powerless, sys.executable, "-c", _RESOLVE, root]
        done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
        assert "every password locked: '/etc/shadow'" in done.stderr
        assert "empty: '/etc/key', '/root/'" in done.stderr
    (shadow := Path(done.stdout.strip(), "etc/shadow")).chmod(0o600)
    assert shadow.read_text() == "root:*:::::::\n"


def test_many_threads_unpack_once_and_hold_with_one_descriptor(resolve, tmp_path, unpacked):
    layout = images.oci_layout(tmp_path, LAYERS)
    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(resolve, [layout] * 50))
    assert len({image.layers for image in found}) == 1 and len(unpacked) == 2
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    for image in found[1:] * 2:
        image.release()
    assert "kept: in use" in run_clean("--older-than", "0")
    found[0].release()
    assert "removed" in run_clean("--older-than", "0") and stored() == []


def test_a_suspended_process_loses_its_turn_and_a_dead_one_its_draft(
    resolve, tmp_path, monkeypatch
):
    layout = images.oci_layout(tmp_path, LAYERS)
    monkeypatch.setattr(turns, "PATIENCE", 0.1)
    with subprocess.Popen([sys.executable, "-c", _RESOLVE, layout, "stop"]) as other:
        try:
            assert os.WIFSTOPPED(os.waitpid(other.pid, os.WUNTRACED)[1])
            assert os.listdir(resolve(layout).layers[1]) == ["top"]
            run_clean()
            assert len(stored()) == 3
        finally:
            other.send_signal(signal.SIGKILL)
    assert "layers of no image  removed" in run_clean()
    assert len(stored()) == 2


def test_clean_removes_stale_images_but_no_layer_that_another_has(resolve, tmp_path):
    closed = [images.folder("closed", 0), file("closed/inner"), symlink("out", str(tmp_path))]
    paths = [tmp_path / name for name in ("fresh", "gone", "changed", "named")]
    for path in paths:
        resolve(images.docker_archive(path, [LAYERS[0], [file(path.name), *closed]])).release()
    paths[1].unlink()
    resolve(images.docker_archive(paths[2], LAYERS[:1])).release()
    assert run_clean("--dry-run").count("would be removed") == 2 and len(stored()) == 5
    assert "named (image)  removed: it was named" in run_clean(str(paths[3]))
    assert len(stored()) == 4
    output = run_clean()
    assert "gone (image)  removed: the image is gone" in output
    assert "changed (image)  removed: it has changed since" in output
    assert "fresh (image)  kept: last used in the last day" in output
    assert len(stored()) == 2 and paths[0].exists()
    assert all(map(os.listdir, resolve(paths[0]).layers))


def test_a_layer_that_comes_into_use_while_it_is_being_removed_stays(
    resolve, tmp_path, monkeypatch
):
    resolve(layout := images.oci_layout(tmp_path, LAYERS[:1])).release()
    cache, is_held, opened = HostEnvironment.current().cache, holds.is_held, []
    (kept,) = stale.listing(cache)

    def look_and_lose_the_race(*given):
        monkeypatch.setattr(holds, "is_held", is_held)
        answer = is_held(*given)
        opened.append(resolve(layout))
        return answer

    monkeypatch.setattr(holds, "is_held", look_and_lose_the_race)
    assert stale.remove(cache, [], list(kept.layers))
    assert os.listdir(opened[0].layers[0]) == os.listdir(resolve(layout).layers[0]) == ["etc"]


def test_a_store_that_was_damaged_by_hand_mends_itself(resolve, tmp_path):
    layout, place = images.oci_layout(tmp_path, LAYERS), Store(HostEnvironment.current().cache)
    resolve(layout).release()
    shutil.rmtree(place.layers)
    resolve(layout).release()
    next(Path(place.records).iterdir()).write_text("{")
    assert os.listdir(resolve(layout).layers[1]) == ["top"]
