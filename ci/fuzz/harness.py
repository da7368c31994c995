"""Runs a harness under atheris. Each other module here checks the laws of one parser."""

import sys
from collections.abc import Callable

import atheris


def fuzz(check: Callable[[bytes], None]) -> None:
    """Call `check` with inputs from libFuzzer, which reads its options from the command line."""
    atheris.instrument_all()
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
