"""The policy file's format."""

import hashlib
import os
import re
import stat
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stockade.policy import bounded_toml, keys, limits
from stockade.policy.agents import Agent, Name
from stockade.policy.errors import PolicyError
from stockade.policy.loading import piped, spelling
from stockade.policy.rules.hosts import HostRules
from stockade.policy.settings import LimitSettings, Settings, Strict, Text, given

MAX_BYTES = 8 << 20
MAX_PROFILES = 1000
MAX_PATHS = 100_000
"""In the whole file, once braces are expanded."""


class Table(Settings, frozen=True):
    """A profile. Without `extends` it is based on workspace-write."""

    extends: Text | None = None

    @property
    def settings(self) -> Settings:
        return Settings(**{key: v for key, v in given(self).items() if key != "extends"})


class Format(Strict, frozen=True):
    """A Stockade policy file."""

    version: Literal[1] = 1
    default_profile: Text | None = None
    default_access_mode: Text | None = None
    history: bool | None = None
    """What holds in every profile that does not say."""
    profiles: dict[str, Table] = {}
    agents: dict[Name, Agent] = {}


class PolicyFile(Struct, frozen=True):
    path: str
    digest: str
    default: str | None
    profiles: dict[str, Table]
    agents: dict[str, Agent] = {}
    history: bool | None = None


def read_start(path: str, size: int) -> bytes:
    """Return at most `size` bytes of a regular file, or raise OSError."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(0, "It is not a regular file")
    with open(path, "rb") as file:
        return file.read(size)


def save(path: str, content: bytes) -> None:
    """Replace a file atomically, or raise OSError and leave it as it was."""
    draft = os.path.join(os.path.dirname(path), f".stockade-import-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


def load(path: str) -> PolicyFile:
    try:
        if pipe := piped.identity(path):
            content = piped.read_start(path, pipe, MAX_BYTES + 1)
        else:
            content = read_start(path, MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise PolicyError(f"The policy file {path} cannot be read: {cause}.") from None
    loaded = parse(content, path)
    for name, table in loaded.profiles.items():
        _check_encoding(table, f"{path}: profiles.{name}")
    return loaded


def load_if_present(path: str) -> PolicyFile | None:
    """Only a file that is not there is passed over, and not one that cannot be read."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        pass
    return load(path)


def parse(content: bytes, path: str) -> PolicyFile:
    if len(content) > MAX_BYTES:
        raise PolicyError(f"{path}: a policy file may hold at most {MAX_BYTES >> 20} MiB.")
    try:
        document = bounded_toml.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise PolicyError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8.") from None
    except bounded_toml.TooLarge as error:
        raise PolicyError(f"{path}: {error}.") from None
    except ValueError as error:
        raise PolicyError(f"{path}: this is not valid TOML: {error}.") from None
    paths = 0
    for group, kind in (("profiles", Table), ("agents", Agent)):
        tables = document.get(group)
        if isinstance(tables, dict) and len(tables) > MAX_PROFILES:
            raise PolicyError(f"{path}: {group}: there may be at most {MAX_PROFILES}.")
        # One at a time, since an error in the whole would not say which table it is in.
        for name, table in tables.items() if isinstance(tables, dict) else ():
            settings, place = _convert(table, kind, path, f"{group}.{name}"), f"{group}.{name}"
            _check_values(settings, f"{path}: {place}")
            if (paths := paths + _checked_paths(settings, f"{path}: {place}")) > MAX_PATHS:
                raise PolicyError(f"{path}: {place}: a file may name at most {MAX_PATHS} paths.")
    whole: Format = _convert(document, Format, path, "")
    defaults = {whole.default_profile, whole.default_access_mode} - {None}
    if len(defaults) > 1:
        raise PolicyError(f"{path}: default_profile and default_access_mode disagree; keep one.")
    digest = hashlib.sha256(content).hexdigest()
    return PolicyFile(
        path, digest, next(iter(defaults), None), whole.profiles, whole.agents, whole.history
    )


def _convert(value: object, kind: type[Struct], path: str, place: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, below = str(error).partition(" - at `$")
        key = (place + below.rstrip("`")).lstrip(".")
        if field := re.match(r"`(\w+)`: ", problem):  # from a check that involves other fields
            key, problem = f"{key}.{field[1]}", problem[field.end() :]
        problem = problem.replace("Object contains unknown field", "unknown key")
        if not key and problem.removeprefix("unknown key ").strip("`") in keys.KEYS:
            problem += " at the top of the file; put it under [profiles.NAME]"
        raise PolicyError(f"{path}: {key + ': ' if key else ''}{problem}.") from None


def _check_encoding(table: Table, place: str) -> None:
    for key in keys.of_kind(keys.ROOTS, keys.GLOBS, keys.SOCKETS, keys.ENV):
        try:
            os.fsencode("".join(getattr(table, key) or ()))
        except UnicodeEncodeError as error:
            raise PolicyError(
                f"{place}.{key}: this locale's encoding, {error.encoding}, has no "
                f"{error.object[error.start]!a}; use a UTF-8 locale, or set PYTHONUTF8=1."
            ) from None


def _checked_paths(table: Settings, place: str) -> int:
    """Raise PolicyError if a path is wrong, and return how many there are with braces expanded."""
    count = 0
    for key in keys.of_kind(keys.ROOTS, keys.GLOBS, keys.SOCKETS):
        count += len(entries := getattr(table, key) or ())
        for entry in entries:
            if len(entry) > spelling.MAX_LENGTH:
                raise PolicyError(
                    f"{place}.{key}: {spelling.shown(entry)} is longer than "
                    f"{spelling.MAX_LENGTH} characters, which no path can be."
                )
            if entry != entry.strip():
                raise PolicyError(
                    f"{place}.{key}: {entry!r} begins or ends with a space; remove it, or if it "
                    "is part of the name, put ./ before it or / after it."
                )
    for key in keys.of_kind(keys.GLOBS):
        try:
            count += spelling.added_by_braces(getattr(table, key) or ())
        except PolicyError as error:
            raise PolicyError(f"{place}.{key}: {error}") from None
    return count


def _check_values(table: Settings, place: str) -> None:
    for key in keys.of_kind(keys.HOSTS):
        try:
            HostRules(getattr(table, key) or ())
        except PolicyError as error:
            raise PolicyError(f"{place}.{key}: {error}") from None
    for key in ("credentials", "http", "git"):
        try:
            for entry in getattr(table, key) or ():
                entry.check()
        except PolicyError as error:
            raise PolicyError(f"{place}.{key}: {error}") from None
    if any(entry.startswith("=") for entry in table.env or ()):
        raise PolicyError(f"{place}.env: an entry has no name; write NAME or NAME=VALUE.")
    for key, value in given(table.limits).items() if table.limits else ():
        try:
            limits.numbers(LimitSettings(**{key: value}))
        except PolicyError as error:
            raise PolicyError(f"{place}.limits.{key}: {error}") from None


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Format)
