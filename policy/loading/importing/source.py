"""A file to import, and typed access to its keys that remembers which were looked at."""

import json
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from msgspec import Struct

from stockade.policy import bounded_toml
from stockade.policy.errors import PolicyError
from stockade.policy.loading.file import read_start

T = TypeVar("T")

MAX_BYTES = 1 << 20
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a table"}


class Place(Struct, frozen=True):
    file: str
    key: str = ""

    def error(self, problem: str) -> PolicyError:
        return PolicyError(f"{self.file}: {self.key + ': ' if self.key else ''}{problem}.")


class Section:
    """A table of a source. A key that nobody reads is reported as not carried over."""

    def __init__(self, place: Place, values: dict[str, Any]) -> None:
        self.place = place
        self.values = values
        self._seen: set[str] = set()
        self._sections: dict[str, Section] = {}

    def at(self, key: str) -> Place:
        return Place(self.place.file, f"{self.place.key}.{key}" if self.place.key else key)

    def get(self, key: str, kind: type[T]) -> T | None:
        self._seen.add(key)
        if key not in self.values:
            return None
        if not isinstance(value := self.values[key], kind):
            raise self.at(key).error(f"expected {_KINDS[kind]}")
        return value

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.get(key, str)
        if value is not None and value not in choices:
            raise self.at(key).error(f"{value!r} is not one of {', '.join(choices)}")
        return value

    def section(self, key: str) -> "Section":
        if key not in self._sections:
            self._sections[key] = Section(self.at(key), self.get(key, dict) or {})
        return self._sections[key]

    def texts(self, key: str) -> Iterator[tuple[Place, str]]:
        for index, value in enumerate(self.get(key, list) or ()):
            place = self.at(f"{key}[{index}]")
            yield place, checked_text(place, value)

    def sections(self, key: str) -> Iterator["Section"]:
        for index, value in enumerate(self.get(key, list) or ()):
            name = f"{key}[{index}]"
            if not isinstance(value, dict):
                raise self.at(name).error("expected a table")
            yield self._sections.setdefault(name, Section(self.at(name), value))

    def unread(self) -> Iterator[Place]:
        yield from (self.at(key) for key in self.values if key not in self._seen)
        for section in self._sections.values():
            yield from section.unread()


def checked_text(place: Place, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise place.error("expected text that is not empty")
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise place.error("the text holds a NUL or half of a surrogate pair")
    return value


class Source(Struct, frozen=True):
    path: str
    text: str

    def toml(self) -> Section:
        try:
            return Section(Place(self.path), bounded_toml.loads(self.text))
        except (ValueError, RecursionError) as error:
            raise Place(self.path).error(f"this is not valid TOML: {error}") from None

    def json(self) -> Section:
        try:
            document = json.loads(self.text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            problem = f"this is not valid JSON, which has no comments or trailing commas: {error}"
            raise Place(self.path).error(problem if self.text.strip() else "it is empty") from None
        except (ValueError, RecursionError) as error:
            raise Place(self.path).error(f"this is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise Place(self.path).error("expected a JSON object")
        return Section(Place(self.path), document)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A second `deny` would silently replace the first."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice")
        values[key] = value
    return values


def read(path: str) -> Source:
    place = Place(path)
    try:
        content = read_start(path, MAX_BYTES + 1)
    except OSError as error:
        raise place.error(f"it cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise place.error(f"a file to import may hold at most {MAX_BYTES >> 20} MiB")
    try:
        return Source(path, content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise place.error(f"byte {error.start} is not UTF-8; save it as UTF-8") from None
