"""This module wraps the Docker SDK. Every call blocks, and a failure raises Unavailable."""

import base64
import contextlib
import functools
import hashlib
import io
import json
import logging
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import docker
import docker.constants
import docker.errors
from docker.context.config import get_current_context_name

from stockade.backends.docker.engine_calls import SILENT_STEPS, STEP, EngineCalls
from stockade.backends.interface import Unavailable

LABEL = "stockade.session"
_USUAL_SOCKETS = ("/var/run/docker.sock", "/run/docker", "/run/containerd")
_REPOSITORY = "stockade-root"
_ABANDONED_AFTER = 120  # seconds for which a container may be made but not started
_START_IT = "start Docker, and let this user use it, or point DOCKER_HOST at its socket"


@contextlib.contextmanager
def _explained(what: str, remedy: str = _START_IT) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise Unavailable(f"{what} ({error.explanation})", remedy) from None
    except (docker.errors.DockerException, OSError):
        raise Unavailable("the Docker engine does not answer", _START_IT) from None


def _address_of_context() -> str:
    # Not through the SDK, which looks in the working directory when there is no config.json.
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"
    if name == "default":
        return str(docker.constants.DEFAULT_UNIX_SOCKET)
    file = folder / "contexts" / "meta" / hashlib.sha256(name.encode()).hexdigest() / "meta.json"
    try:
        return str(json.loads(file.read_bytes())["Endpoints"]["docker"]["Host"])
    except FileNotFoundError:
        raise Unavailable("Docker's current context does not exist", "choose another") from None
    except (OSError, ValueError, LookupError, TypeError):
        raise Unavailable(f"{file} is not a readable Docker context", "choose another") from None


def socket_path() -> str:
    address = os.environ.get("DOCKER_HOST") or _address_of_context()
    scheme, _, path = address.partition("://")
    if scheme not in ("unix", "http+unix"):
        raise Unavailable(
            f"the engine at {address} is remote, and would bind another machine's paths",
            "point DOCKER_HOST at a local engine's unix socket",
        )
    return os.path.realpath("/" + path.lstrip("/"))


class Engine:
    def __init__(self, session: str) -> None:
        self.socket, self._session = socket_path(), session
        self.calls = EngineCalls(self.socket)
        """Through which an event loop calls the other methods."""
        self._own_images: set[str] = set()
        with _explained("the Docker engine refused"):
            patience = SILENT_STEPS * STEP  # for its version, which it tells as readily as a ping
            self._api = docker.APIClient(f"unix://{self.socket}", version="auto", timeout=patience)
            self._api.trust_env, self._api.timeout = False, 60
            self.info: dict[str, Any] = self._api.info()
            if self.info.get("KernelVersion") != os.uname().release:
                raise Unavailable(
                    "the engine runs on another kernel, as a remote one or Docker Desktop does",
                    "use an engine on this machine",
                )
            for made in self._api.containers(
                filters={"label": LABEL, "status": "created"}, all=True
            ):
                if made["Created"] < time.time() - _ABANDONED_AFTER:
                    self.remove(made["Id"])

    @property
    def is_rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @property
    def uses_selinux(self) -> bool:
        return "name=selinux" in (self.info.get("SecurityOptions") or ())

    def sockets(self) -> list[str]:
        """Return this engine's socket, and the usual places of others that are there now."""
        found = filter(os.path.exists, (self.socket, *_USUAL_SOCKETS))
        return sorted(set(map(os.path.realpath, found)))

    def empty_image(self, links: Sequence[tuple[str, str]]) -> str:
        """Return an image that holds only these links. It outlives the session if all are in /."""
        tag = hashlib.sha256(ascii(links).encode()).hexdigest()[:16]
        name = f"{_REPOSITORY}:{tag}"
        if any(os.path.dirname(path) != "/" for path, _ in links):
            tag += f"-{self._session}"
            self._own_images.add(name := f"{_REPOSITORY}:{tag}")
        with _explained("the empty image could not be made"):
            if not self._api.images(name, quiet=True):
                with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
                    for path, target in links:
                        link = tarfile.TarInfo(path.lstrip("/"))
                        link.type, link.linkname = tarfile.SYMTYPE, target
                        archive.addfile(link)
                self._api.import_image_from_data(data.getvalue(), _REPOSITORY, tag)
        return name

    @contextlib.contextmanager
    def looking_into(self, image_id: str) -> Iterator[Callable[[str], int | None]]:
        """Yield a function that returns a path's mode in an image, or None if it is missing.

        Modes are numbered as in Go, and a final link is not followed. Nothing of the image runs.
        """

        def mode_of(path: str) -> int | None:
            # The SDK can ask only for a whole archive of the path.
            url = f"{self._api.base_url}/v{self._api.api_version}/containers/{container}/archive"
            answer = self._api.head(url, params={"path": path}, timeout=self._api.timeout)
            if status := answer.headers.get("X-Docker-Container-Path-Stat"):
                return int(json.loads(base64.b64decode(status))["mode"])
            if answer.status_code != 404:
                raise docker.errors.APIError("", explanation=f"{path}: {answer.reason}")
            return None

        with _explained("the image could not be looked into", "check the image"):
            container = self._create({"Image": image_id, "Entrypoint": ["/"]})
            try:
                yield functools.cache(mode_of)
            finally:
                self.remove(container)

    def export(self, image_id: str, file: IO[bytes]) -> None:
        """Write an image to a file, as `docker save` does. An OSError is the file's own."""
        failure = "the image could not be exported"
        # The engine is silent while it prepares the archive, which takes minutes for a large one.
        usual, self._api.timeout = self._api.timeout, 3600
        with _explained(failure):
            chunks = self._api.get_image(image_id)
        self._api.timeout = usual
        while True:
            with _explained(failure):
                chunk = next(chunks, None)
            if chunk is None:
                return
            file.write(chunk)

    def details_of(self, image: str) -> dict[str, Any]:
        """Return what the engine knows of an image, and pull the image first if it is missing."""
        remedy = f"check `image` in the policy, or run `docker pull {image}`"
        with _explained(f"the image {image} is missing and could not be pulled", remedy):
            try:
                details: dict[str, Any] = self._api.inspect_image(image)
            except docker.errors.ImageNotFound:
                self._pull(image)
                details = self._api.inspect_image(image)
        return details

    def _pull(self, image: str) -> None:
        report, said = logging.getLogger("stockade").warning, 0.0
        report("Pulling %s", image)
        # With no login: the SDK would look for a credential helper on PATH, and run it unconfined.
        for news in self._api.pull(image, stream=True, decode=True, auth_config={}):
            # Newer engines send only the details, and older ones a text as well.
            if problem := (news.get("errorDetail") or {}).get("message") or news.get("error"):
                raise docker.errors.APIError("", explanation=problem)
            tick = news.get("progressDetail") or {}
            if not tick or time.monotonic() > said + 1:
                share = tick.get("total") and f"{tick.get('current', 0) / tick['total']:.0%}"
                words = (news.get("id"), news.get("status"), share)
                report("%s", ascii(" ".join(filter(None, words)))[1:-1])
                said = time.monotonic()

    def start(self, settings: dict[str, Any]) -> str:
        with _explained("the container could not be started", "check the roots and the image"):
            container = self._create(settings)
            try:
                self._api.start(container)
            except BaseException:
                self.remove(container)
                raise
        return container

    def _create(self, settings: dict[str, Any]) -> str:
        labelled = settings | {"Labels": {LABEL: self._session}}
        return str(self._api.create_container_from_config(labelled)["Id"])

    def is_running(self, container: str) -> bool:
        with _explained("the container is gone"), contextlib.suppress(docker.errors.NotFound):
            return bool(self._api.inspect_container(container)["State"]["Running"])
        return False

    def remove(self, container: str) -> None:
        """An engine that has died removes it when it starts again."""
        with contextlib.suppress(docker.errors.DockerException, OSError):
            try:
                self._api.remove_container(container, v=True, force=True)
            except docker.errors.APIError as error:
                if error.status_code == 409:  # the engine has begun to remove it
                    self._api.wait(container, timeout=30, condition="removed")

    def close(self) -> None:
        with contextlib.suppress(docker.errors.DockerException, OSError):
            for left in self._api.containers(
                filters={"label": f"{LABEL}={self._session}"}, all=True
            ):
                self.remove(left["Id"])
            for image in self._own_images:
                self._api.remove_image(image)
        self._api.close()
