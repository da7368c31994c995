"""What an agent can ask for."""

from collections.abc import Mapping, Sequence
from os import PathLike

from msgspec import Struct

Path = str | PathLike[str]


class Run(Struct, frozen=True):
    """Run a command: an argument list, or a shell line as one string."""

    command: str | Sequence[Path]
    cwd: Path | None = None
    env: Mapping[str, str] | None = None
    stdin: str | bytes | None = None
    timeout: float | None = None
