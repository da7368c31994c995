"""What programs may rely on. Add to public_names.txt freely; a line that goes is a break."""

import enum
import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import click
import msgspec
import pytest

import stockade
from stockade.broker.cli import group
from stockade.broker.network.dialler import Resolver
from stockade.broker.rpc import methods
from support.processes import STOCKADE

ENTRY_POINTS = ("Job", "Session", "Shell", "open_session")
INTERNAL_FIELDS = {"Grant": ("ticket", "need")}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def described(name, value):
    if typing.get_origin(value) or typing.is_typeddict(value):
        yield name
    elif not inspect.isclass(value):
        yield f"{name}{signature(value)}"
    elif issubclass(value, enum.Enum):
        yield f"{name}: {' '.join(value)}"
    else:
        fields = value.__struct_fields__ if issubclass(value, msgspec.Struct) else ()
        public = [field for field in fields if field not in INTERNAL_FIELDS.get(name, ())]
        yield f"{name}: {' '.join(public)}".rstrip(": ")
        for key, member in vars(value).items():
            if not key.startswith("_") and key not in fields:
                yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def commands(command=group.stockade, path="stockade"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def public_names():
    for name in stockade.__all__:
        yield from described(name, getattr(stockade, name))
    for module in (stockade.sync, stockade.aio):
        yield f"{module.__name__}: {' '.join(n for n in module.__all__ if n in ENTRY_POINTS)}"
        yield from (f"{module.__name__}.{n}" for n in module.__all__ if n not in ENTRY_POINTS)
    for name in stockade.fleet.__all__:
        yield from described(f"stockade.fleet.{name}", getattr(stockade.fleet, name))
    for path, command in commands():
        yield " ".join([path, *(word for each in command.params for word in each.opts)])
    forks = methods._Forks(methods._Client(None, None, None), None, None)
    yield f"JSON-RPC: {' '.join(forks.methods())}"


def test_the_public_names_are_the_pinned_ones():
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert list(public_names()) == pinned


def hints_of(value):
    """The annotations of a function, or of a class's public fields, properties and methods."""
    # Some modules import the types that they name only for type checkers.
    names = {name: getattr(stockade, name) for name in stockade.__all__} | {"Resolver": Resolver}
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        return list(typing.get_type_hints(function, names | function.__globals__).values())
    internal = INTERNAL_FIELDS.get(value.__name__, ())
    fields = typing.get_type_hints(value, names | vars(sys.modules[value.__module__]))
    hints = [hint for key, hint in fields.items() if key[0] != "_" and key not in internal]
    for key, member in vars(value).items():
        function = member.fget if isinstance(member, property) else member
        if key[0] != "_" and inspect.isfunction(function):
            hints += hints_of(function)
    return hints


def classes_in(hint):
    if isinstance(hint, list) or typing.get_origin(hint):
        for part in hint if isinstance(hint, list) else typing.get_args(hint):
            yield from classes_in(part)
    elif inspect.isclass(hint) and hint.__module__.startswith("stockade."):
        yield hint


def test_every_type_that_the_api_takes_or_returns_is_exported():
    exported = [getattr(stockade, name) for name in stockade.__all__]
    named = {
        kind
        for value in exported
        for kind in classes_in([value] if typing.get_origin(value) else hints_of(value))
    }
    assert {stockade.Usage, stockade.Grant, stockade.Chunk, stockade.Action} <= named
    assert named - {*exported} == set()


def test_the_api_is_loaded_only_when_it_is_used():
    script = "import sys, stockade; from stockade import backends; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "stockade.backends" in loaded.split()
    assert not re.search(r"\btrio\b|stockade\.broker", loaded)


def test_help_explains_every_command_and_option():
    for path, command in commands():
        assert not command.get_short_help_str(62).endswith("..."), path
        assert all(each.help for each in command.params if isinstance(each, click.Option)), path


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sel", "selftest"),
        ("policy tr", "trust"),
        ("run --conn", "--connect"),
        ("run --backend linux-", "linux-landlock"),
        ("check --profile read", "read-only"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        eval "$(_STOCKADE_COMPLETE=bash_source stockade)"
        COMP_WORDS=(stockade {typed}) COMP_CWORD={len(typed.split())}
        _stockade_completion stockade; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [offered]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(shell):
    env = os.environ | {"_STOCKADE_COMPLETE": f"{shell}_source"}
    assert b"_stockade_completion" in subprocess.check_output([STOCKADE], env=env)
