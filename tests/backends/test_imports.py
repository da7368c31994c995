"""What the Linux backends and their helper processes may import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from stockade import backends
from stockade.backends import interpreter

LINUX_BACKENDS = {"linux", "landlock", "docker"}


@pytest.mark.parametrize("package", ["launcher", *sorted(LINUX_BACKENDS)])
def test_no_package_imports_another_linux_backend_but_docker_imports_linux(package):
    imported = set()
    for file in Path(backends.__path__[0], package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    siblings = {name.split(".")[2] for name in imported if name.startswith("stockade.backends.")}
    assert "launcher" in siblings
    assert siblings & LINUX_BACKENDS <= {package, *(["linux"] if package == "docker" else [])}


@pytest.mark.parametrize(
    "module", ["linux.supervisor", "landlock.supervisor", "docker.init", "docker.lent_namespaces"]
)
def test_a_helper_loads_only_the_standard_library_and_the_backends(module):
    *python, code = interpreter.command("os:getpid")
    code += f"; import stockade.backends.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([*python, code], text=True).split()
    others = {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {n for n in others if not n.startswith("stockade.backends")} == {"__main__", "stockade"}
