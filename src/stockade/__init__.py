"""Stockade runs an AI agent's shell and file actions in an OS sandbox, under one policy."""

# The sandbox's helpers import this package too, so the API is loaded when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade import aio as aio
    from stockade import fleet as fleet
    from stockade import sync as sync
    from stockade._api import *  # noqa: F403


def _refusal_of_system() -> str | None:
    import sys

    if sys.platform in ("linux", "darwin"):
        return None
    return (
        f"Stockade has no sandbox for this system ({sys.platform}), so it runs nothing; "
        "use Linux or macOS, or WSL 2 on Windows."
    )


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("aio", "fleet", "sync"):
            return __import__(f"stockade.{name}", fromlist=["open_session"])
        if name == "__all__":
            return __dir__()
        if (name[0].isupper() or name == "open_session") and name in __dir__():
            return globals()[name]
        raise AttributeError(f"module 'stockade' has no attribute {name!r}")

    def __dir__() -> list[str]:
        if refusal := _refusal_of_system():
            raise ImportError(refusal)
        api = vars(__import__("stockade._api", fromlist=["open_session"]))
        globals().update(public := {name: api[name] for name in api if name[0] != "_"})
        return sorted(public)
