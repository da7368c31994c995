"""Images that a real engine has, and what it makes of the same layers."""

import os
import subprocess

import docker
import pytest

from stockade.backends.docker.engine import Engine
from stockade.backends.interface import Unavailable
from stockade.broker.environments.images.store import resolve
from stockade.policy.scan.environment import HostEnvironment
from support import images
from support.backends import BACKENDS
from support.images import file, hard_link, opaque, symlink, whiteout

pytestmark = pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "docker"])


@pytest.fixture
def engine(backend):
    """The engine's API, and a name for an image that is removed afterwards."""
    name = f"stockade.test/{os.urandom(6).hex()}:1"
    with docker.APIClient(os.environ["DOCKER_HOST"], version="auto") as api:
        api.trust_env = False
        yield api, name
        for image in api.images(name, quiet=True):
            api.remove_image(image, force=True)


def resolved(reference):
    image = resolve(str(reference), HostEnvironment.current())
    image.release()
    return image


def test_a_name_is_exported_once_and_gives_what_its_saved_archive_does(
    engine, tmp_path, monkeypatch
):
    api, name = engine
    api.import_image_from_data(images.tar(images.busybox_layer()), name, changes=["ENV A=b"])
    image = resolved(name)
    assert subprocess.check_output([f"{image.layers[0]}/bin/echo", "hello"]) == b"hello\n"
    assert image.variables == (("A", "b"),)
    (tmp_path / "saved.tar").write_bytes(b"".join(api.get_image(name)))
    monkeypatch.delattr(Engine, "export")
    assert resolved(name).layers == resolved(tmp_path / "saved.tar").layers == image.layers


def test_a_missing_name_is_pulled_by_the_engine_and_a_failure_is_explained(engine, monkeypatch):
    monkeypatch.setattr(docker.APIClient, "pull", lambda *_, **__: [{"error": "no such tag"}])
    with pytest.raises(Unavailable, match=f"{engine[1]} is missing and .* .no such tag."):
        resolved(engine[1])


def test_links_and_whiteouts_give_the_files_that_the_engine_shows(engine, tmp_path):
    api, name = engine
    lower = [file("usr/bin/sh", "sh"), file("usr/a", "a"), file("usr/emptied/old")]
    lower += [symlink("usr/link", "bin"), symlink("usr/other", "bin")]
    upper = [file("usr/link/tool", "tool"), images.folder("usr/other"), whiteout("usr/a")]
    upper += [symlink("usr/own", "/usr/link"), file("usr/own/more", "more")]
    upper += [opaque("usr/emptied"), file("usr/new", "new"), hard_link("usr/again", "usr/new")]
    saved = images.docker_archive(tmp_path / "saved.tar", [lower, upper], name=name)
    assert not [news for news in api.load_image(saved.read_bytes()) if "error" in news]
    container = api.create_container(name, ["none"], network_disabled=True)
    try:
        exported = b"".join(api.get_archive(container, "/usr")[0])
    finally:
        api.remove_container(container)
    assert images.overlay_of(resolved(saved).layers) == images.listing(exported)
