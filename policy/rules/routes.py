"""Credential routes: an upstream to which the broker adds a secret that commands never see."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from stockade.policy.errors import PolicyError
from stockade.policy.rules import hosts

EFFECT = "credential_use"
DUMMY = "stockade-adds-the-real-secret"
BASE = "stockade-route:"
"""Stands for the start of a route's URL, until a sandbox has its port."""

Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$")]


class Route(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Commands find a local base URL in `url_env`, and a dummy value in `dummy_env`."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    upstream: str
    header: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+$")] = "Authorization"
    format: Annotated[str, Meta(pattern=r"^[ -~]*\{secret\}[ -~]*$")] = "{secret}"
    secret_env: Variable | None = None
    secret_file: Annotated[str, Meta(pattern=r"^[^\x00]+$")] | None = None
    url_env: Variable | None = None
    dummy_env: Variable | None = None
    effect: Literal["allow", "ask"] = "ask"
    transparent: bool = False
    """Whether clients keep the upstream's own URL, and the proxy swaps the dummy for the secret."""
    secret_command: Annotated[tuple[Argument, ...], Meta(min_length=1, max_length=100)] | None = (
        None
    )
    secret_from: Literal["npm", "pip"] | None = None
    """The tool whose settings, on the host, hold the secret for this upstream."""

    @property
    def dummy(self) -> str:
        """What commands hold in place of the secret. A transparent route is told by it."""
        return f"stockade-adds-{self.name}-here" if self.transparent else DUMMY

    def _parts(self) -> re.Match[str]:
        match = re.fullmatch(r"https?://([^/@?#\s]+)((?:/[!$-.0->@-~]+)*)/?", self.upstream)
        if match is None:
            raise ValueError("it must be https://HOST[:PORT][/PATH]")
        return match

    @property
    def is_tls(self) -> bool:
        return self.upstream.startswith("https:")

    @property
    def endpoint(self) -> tuple[str, int]:
        return hosts.parse_endpoint(self._parts()[1], 443 if self.is_tls else 80)

    def _refuse_cleartext(self) -> None:
        """Raise ValueError if the upstream is malformed, or the secret could leave unencrypted."""
        address = hosts.as_address(self.endpoint[0])
        if not self.is_tls and (address is None or hosts.is_public(address)):
            raise ValueError("it must be https://, unless it is localhost or a local address")

    @property
    def server_name(self) -> str:
        """What its certificate must name. Only `localhost` differs from the parsed host."""
        is_localhost = self._parts()[1].lower().startswith("localhost")
        return "localhost" if is_localhost and self.endpoint[0] == "127.0.0.1" else self.endpoint[0]

    @property
    def authority(self) -> str:
        usual = ":443" if self.is_tls else ":80"
        return hosts.endpoint(self.server_name, self.endpoint[1]).removesuffix(usual)

    @property
    def path(self) -> str:
        return self._parts()[2]

    @property
    def url_variable(self) -> str:
        return self.url_env or f"{self.name.upper().replace('-', '_')}_BASE_URL"

    def check(self) -> None:
        try:
            self._refuse_cleartext()
        except ValueError as error:
            raise PolicyError(f"The upstream of the route {self.name} is wrong: {error}.") from None
        if self.secret_command and not re.match(r"~?/|[^/]+\Z", self.secret_command[0]):
            raise PolicyError(
                f"The secret_command of the route {self.name} must start with a program on PATH, "
                "or with an absolute path."
            )
        sources = self.secret_env, self.secret_file, self.secret_command, self.secret_from
        if sum(source is not None for source in sources) != 1:
            raise PolicyError(
                f"The route {self.name} needs either secret_env or secret_file, or else "
                "secret_command, and only one of them."
            )
