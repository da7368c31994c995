"""File operations give the same results and errors through the mediator as they do bare."""

from pathlib import Path

import pytest

SHUFFLER = Path(__file__).with_name("shuffler.py")


@pytest.mark.parametrize("hidden", ["", ".env"], ids=["writes", "reads too"])
@pytest.mark.parametrize("seed", range(3))
async def test_random_file_operations_match_bare_ones(scratch, run, seed, hidden):
    scratch.host(f"cp {SHUFFLER} .; touch present {hidden}; mkdir bare held")
    bare = scratch.host(f"cd bare; python3 ../shuffler.py {seed}").splitlines()
    held = await run(f"cd held; python3 ../shuffler.py {seed}")
    assert held.ok, held.stderr
    errors = [line.rpartition("errno ")[2] for line in bare if "errno" in line]
    assert len(set(errors)) > 7 and len(errors) < 3600
    for ours, theirs in zip(held.stdout.splitlines(), bare, strict=True):
        assert ours == theirs
