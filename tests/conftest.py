"""Fixtures for every test: scratch folders, and the backends to run on."""

import functools
import os
import signal
import sys

import pytest
import trio.testing

import stockade

pytest.register_assert_rewrite("support")

from support.backends import AS_ROOT, BACKENDS, lacks  # noqa: E402
from support.scratch import make_scratch  # noqa: E402
from support.subjects import Confined, Unconfined  # noqa: E402

# These are about Linux's own mechanisms, or use them to inject a fault.
_OF_LINUX = [
    *("*/test_*linux*", "*/backends/*landlock*", "*/backends/*docker*"),
    *("*/test_discovery.py", "*/guard/test_guard.py", "*/test_letter_case.py"),
    *("*/test_lifecycle.py", "*/environments/*"),
    "*/environments/test_images*",
]
# The caller's variables that would come along into a sandbox, or give a notice.
_OF_TOOLS = (
    "GIT_",
    "XDG_",
    "PIP_",
    "UV_",
    "NPM_CONFIG_",
    "PNPM_",
    "YARN_",
    "COREPACK_",
    "CARGO_",
    "MAVEN_",
    "MISE_",
)
collect_ignore_glob = _OF_LINUX if sys.platform == "darwin" else []


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(protection): applies only to backends that report this protection"
    )
    _reset_inherited_signals()


def _reset_inherited_signals():
    """Undo what `nohup` or a shell's `&` did to signals, which every child would inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Python ignores these two itself, and `subprocess` restores them in a child.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def pytest_collection_modifyitems(config, items):
    dropped = {item for item in items if _does_not_apply(item)}
    if dropped:
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def _backend_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    name = params.get("backend") or params.get("subject")
    return AS_ROOT.get(name, name) if isinstance(name, str) else name


def _does_not_apply(item):
    backend, marks = _backend_of(item), item.iter_markers("needs")
    return backend in BACKENDS and any(lacks(backend, *mark.args) for mark in marks)


@pytest.fixture(autouse=True)
def scratch(monkeypatch):
    """Fresh folders, with HOME and the XDG variables pointing into them."""
    with make_scratch() as folders:
        for name in [name for name in os.environ if name.upper().startswith(_OF_TOOLS)]:
            monkeypatch.delenv(name)
        monkeypatch.delenv("CI", raising=False)  # under which mise, for one, trusts every project
        for name, value in folders.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # no name server is ever asked
        yield folders


@pytest.fixture
def clock():
    """Trio's clock, which goes at the real pace and can also `jump`."""
    return trio.testing.MockClock(rate=1)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=["control", *BACKENDS, *AS_ROOT])
def subject(request, scratch):
    """Each backend, `linux` with `root`, and no sandbox, where the same escape has to work."""
    if request.param in AS_ROOT:
        return Confined(scratch, AS_ROOT[request.param], root=True)
    return Unconfined(scratch) if request.param == "control" else Confined(scratch, request.param)


@pytest.fixture
def open_session(scratch, backend):
    """`stockade.open_session`, for the scratch workspace and the backend under test."""
    return functools.partial(stockade.open_session, scratch.workspace, backend=backend)


@pytest.fixture
def run(open_session):
    """Run one command in a session of its own, with the default profile."""

    async def run(command, **keywords):
        async with open_session() as session:
            return await session.run(command, **keywords)

    return run
