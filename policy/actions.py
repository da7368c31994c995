"""What an agent can ask for. In JSON the field `action` names the kind."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Annotated, TypeAlias

from msgspec import Meta, Struct

# In Python a path may be a PathLike, and input may be bytes. In JSON both are text.
if TYPE_CHECKING:
    Path: TypeAlias = str | PathLike[str]
    Data: TypeAlias = str | bytes
else:
    Path = Data = str


class Action(
    Struct,
    frozen=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
    tag_field="action",
    tag=str.lower,
):
    pass


class Run(Action, frozen=True):
    """Run a command in the sandbox and wait for it to end."""

    command: Annotated[str | Sequence[Path], Meta(description="A shell line, or an argument list.")]
    cwd: Annotated[Path | None, Meta(description="The workspace, unless given.")] = None
    env: Annotated[Mapping[str, str] | None, Meta(description="Extra variables.")] = None
    stdin: Data | None = None
    timeout: Annotated[float | None, Meta(description="In seconds.")] = None
    read: Annotated[Sequence[Path], Meta(description="Paths to ask to read as well.")] = ()
    write: Annotated[Sequence[Path], Meta(description="Paths to ask to write as well.")] = ()
    hosts: Annotated[Sequence[str], Meta(description="HOST[:PORT] to ask to reach as well.")] = ()


class External(Action, frozen=True):
    """Ask whether one of the host's own tools may act. Stockade decides, and the caller acts."""

    effect: Annotated[str, Meta(description="What it does, such as `data_export`.")]
    resource: str
