"""Stockade's benchmark. Run it with `ci/bench`.

To measure a development install, run `python -m benchmarks` in ci/ instead.

To add a measurement, write a function marked `@measurement` in any module here. Its name is
the name to select it by, and the first line of its docstring is shown by `--help`.
"""
