"""Stockade runs an AI agent's shell and file actions in an OS sandbox, under one policy."""

# The sandbox's helpers import this package too, so each name is loaded when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.broker.result import Denial as Denial
    from stockade.broker.result import Result as Result
    from stockade.broker.result import Status as Status
    from stockade.broker.session import Session as Session
    from stockade.broker.session import open_session as open_session
    from stockade.policy.actions import Run as Run
    from stockade.policy.errors import PolicyError as PolicyError
    from stockade.policy.profiles import Profile as Profile

_MODULES = {
    "broker.result": ("Denial", "Result", "Status"),
    "broker.session": ("Session", "open_session"),
    "policy.actions": ("Run",),
    "policy.errors": ("PolicyError",),
    "policy.profiles": ("Profile",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stockade' has no attribute {name!r}")
        value = getattr(__import__(f"stockade.{_HOMES[name]}", fromlist=[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
