"""All that a session is opened with, as one value that can be stored or sent to another machine."""

import dataclasses
import os
import re
from typing import Any, Unpack

import msgspec

from stockade.policy.actions import Path
from stockade.policy.errors import PolicyError
from stockade.policy.settings import SettingKeywords, Settings, Strict, Text, from_keywords

VERSION = 1
_SECRET_NAME = re.compile(r"(?i)(^|_)(\w*token|secret|password|passwd|credentials?|\w*key)(_|$)")
_SHORTEST_SECRET = 8  # characters


class _Versioned(msgspec.Struct):
    version: int


class _Stored(Strict, frozen=True):
    version: int
    workspace: Text | None = None
    profile: Text | None = None
    policy: Text | None = None
    backend: Text = "auto"
    temporary: bool = False
    seed: Text | None = None
    settings: Settings = Settings()


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class SessionOptions:
    """The arguments of `open_session` without its callbacks, as a frozen value.

    It names files and variables, and reads none: paths, policy files and secrets are looked up
    where a session is opened with it. Making one raises PolicyError for a wrong key or type.
    """

    workspace: str | None
    profile: str | None
    policy: str | None
    backend: str
    temporary: bool
    seed: str | None
    _settings: Settings

    def __init__(
        self,
        workspace: Path | None = None,
        profile: str | None = None,
        policy: Path | None = None,
        backend: str = "auto",
        *,
        temporary: bool = False,
        seed: Path | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        named = {"workspace": workspace, "profile": profile, "policy": policy, "seed": seed}
        fields = {name: _as_text(value) for name, value in named.items()}
        fields |= {"version": VERSION, "backend": backend, "temporary": temporary}
        try:
            stored = msgspec.convert(fields, _Stored)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise PolicyError(f"An option is wrong: {str(error).replace('$.', '')}.") from None
        self._take(msgspec.structs.replace(stored, settings=from_keywords(settings)))
        _refuse_copied_secrets(self._settings)

    def _take(self, stored: _Stored) -> None:
        if stored.temporary == (stored.workspace is not None):
            raise PolicyError("Give either a workspace or temporary=True.")
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, getattr(stored, field.name.lstrip("_")))

    def _stored(self) -> _Stored:
        return _Stored(VERSION, *(getattr(self, each.name) for each in dataclasses.fields(self)))

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the settings that were given, as plain values."""
        plain: dict[str, Any] = msgspec.to_builtins(self._settings)
        return plain

    def keywords(self) -> dict[str, Any]:
        """Return what was given, as keywords for `open_session` or `SessionOptions`."""
        named = msgspec.to_builtins(self._stored())
        return {k: v for k, v in named.items() if k not in ("version", "settings")} | self.settings

    def replace(self, **changes: Any) -> "SessionOptions":
        """Return a copy with these arguments in place of its own. None takes one away."""
        return SessionOptions(**{**self.keywords(), **changes})

    def to_json(self) -> str:
        """Return the options as a JSON object that has a `version`."""
        return msgspec.json.encode(self._stored()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "SessionOptions":
        """Return the options that `to_json` wrote. Raise PolicyError if the text is not that."""
        try:
            data = (text.encode() if isinstance(text, str) else text).removeprefix(b"\xef\xbb\xbf")
            if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
                raise PolicyError(
                    f"These options have version {version}, and this Stockade reads {VERSION}."
                )
            stored = msgspec.json.decode(data, type=_Stored)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PolicyError(f"The options are wrong: {str(error).replace('$.', '')}.") from None
        options = cls.__new__(cls)
        options._take(stored)
        return options

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"SessionOptions({', '.join(f'{k}={v!r}' for k, v in self.keywords().items())})"


def _as_text(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, str) else value


def _refuse_copied_secrets(settings: Settings) -> None:
    """Raise PolicyError if `env` spells out a secret from this process's own environment."""
    routed = {route.secret_env for route in settings.credentials or ()}
    secrets = {
        name: value
        for name, value in os.environ.items()
        if (name in routed or _SECRET_NAME.search(name)) and len(value) >= _SHORTEST_SECRET
    }
    for entry in settings.env or ():
        for name, secret in secrets.items():
            if secret in entry.partition("=")[2]:
                raise PolicyError(
                    f"`env` holds the value of {name}, which would be stored and sent with the "
                    f'options; write env=["{name}"], or use a credential route.'
                )
