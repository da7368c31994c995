"""Run the chosen measurements and print a table. A missed target is shown, and is no error."""

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import tempfile
from pathlib import Path

import trio

import benchmarks
import stockade
from benchmarks.harness import MEASUREMENTS, Bench, Row, move_home

LINE = "{:<15}{:<26}{:>12}{:>8}{:>9}  {}"


def main() -> None:
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name != "__main__":
            importlib.import_module(f"benchmarks.{module.name}")
    arguments = parse_arguments()
    compile_stockade()

    print(
        f"Backend {arguments.backend}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.release()}, {os.cpu_count()} {platform.machine()} cores\n"
    )
    print(LINE.format("Measurement", "Contender", "Median", "Ratio", "Target", "").rstrip())
    with tempfile.TemporaryDirectory(prefix="stockade-bench.", dir="/var/tmp") as scratch:
        move_home(Path(scratch, "home"))
        bench = Bench(arguments.backend, Path(scratch))
        for name in arguments.names or MEASUREMENTS:
            for row in trio.run(MEASUREMENTS[name], bench):
                print(format_row(name, row), flush=True)


def parse_arguments() -> argparse.Namespace:
    summaries = [
        f"  {name:<16}{(function.__doc__ or ' ').splitlines()[0]}"
        for name, function in MEASUREMENTS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="ci/bench",
        description=__doc__,
        epilog="\n".join(["measurements:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to measure (default: all)")
    parser.add_argument("--backend", default="auto", help="the backend to use (default: auto)")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in MEASUREMENTS:
            parser.error(f"there is no measurement {name!r}; choose from {', '.join(MEASUREMENTS)}")
    return arguments


def compile_stockade() -> None:
    """Give a development install the bytecode that pip gives an installed wheel."""
    package = Path(stockade.__file__).parent
    # compileall doesn't follow the symlinks that lead to the subpackages.
    for folder in (package, *(path.parent for path in package.glob("*/__init__.py"))):
        compileall.compile_dir(folder, quiet=1)


def format_row(name: str, row: Row) -> str:
    if row.ratio is None:
        judged, ratio, unit = row.value, "", f" {row.unit}"
    else:
        judged, ratio, unit = row.ratio, f"{row.ratio:.2f}", ""
    target = verdict = ""
    if row.target is not None:
        target = f"{row.target:g}{unit}"
        verdict = "met" if judged <= row.target else "MISSED"
    value = f"{row.value:.2f} {row.unit}"
    return LINE.format(name, row.label, value, ratio, target, verdict).rstrip()


if __name__ == "__main__":
    main()
