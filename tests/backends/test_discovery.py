"""Another package adds a backend through an entry point."""

import json
import subprocess

import pytest

from support.processes import HANG_LIMIT, STOCKADE

MODULE = """
from stockade.backends.interface import Unavailable
from stockade.backends.linux.backend import LinuxBackend

class Working(LinuxBackend):
    name = "working"

class Refusing(LinuxBackend):
    name = "refusing"

    async def open(self, confinement, proxy_port):
        raise Unavailable("the engine is off", "switch it on")
"""
ENTRY_POINTS = """
[stockade.backends]
working = third_party:Working
refusing = third_party:Refusing
broken = no_such_module:Backend
linux = third_party:Refusing
"""


@pytest.fixture
def stockade(scratch, monkeypatch):
    """Runs the CLI with the package installed."""
    info = scratch.outside / "third_party-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (scratch.outside / "third_party.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(scratch.outside))

    def stockade(*arguments):
        process = subprocess.run(
            [STOCKADE, *arguments],
            cwd=scratch.workspace,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=HANG_LIMIT,
        )
        return json.loads(process.stdout)

    return stockade


def test_probe_tries_installed_backends_after_the_built_in_ones(stockade):
    reports = {report["name"]: report for report in stockade("probe", "--json")["backends"]}
    assert list(reports)[-3:] == ["broken", "refusing", "working"]
    assert [report["available"] for report in reports.values()][-3:] == [False, False, True]
    assert reports["linux"]["available"], "a package took over a built-in name"


def test_an_installed_backend_is_chosen_by_name(scratch, stockade):
    result = stockade("run", "--json", "--backend", "working", "touch", "marker")
    assert (result["status"], result["backend"]) == ("ok", "working")
    assert (scratch.workspace / "marker").exists()


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("refusing", "the engine is off", "switch it on"),
        ("broken", "no_such_module", "reinstall"),
        ("unknown", "no backend named 'unknown'", "working or auto"),
    ],
)
def test_a_named_backend_that_cannot_run_is_not_replaced(scratch, stockade, name, cause, remedy):
    result = stockade("run", "--json", "--backend", name, "touch", "marker")
    assert result["status"] == "unavailable"
    assert cause in result["message"] and remedy in result["message"]
    assert not (scratch.workspace / "marker").exists()
