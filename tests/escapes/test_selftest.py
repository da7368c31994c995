"""Every check of `stockade selftest` passes on every backend."""

import functools

import pytest
import trio

from stockade.broker.selftest.checks import CHECKS
from stockade.broker.selftest.trial import prove
from support.backends import AS_ROOT, BACKENDS


@functools.cache
def report_on(backend):
    if backend in AS_ROOT:  # the same mediator is raced at full length without `root`
        return trio.run(functools.partial(prove, AS_ROOT[backend], race_tries=2000, root=True))
    return trio.run(prove, backend)


@pytest.mark.timeout(600)  # the first test of a backend runs all its checks, and their races
@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in (*BACKENDS, *AS_ROOT)],
)  # one worker makes each report
@pytest.mark.parametrize("name", [check.name for check in CHECKS])
def test_a_check_of_the_self_test_passes(backend, name):
    report = report_on(backend)
    assert report.available, report.reason
    (outcome,) = (outcome for outcome in report.checks if outcome.name == name)
    assert outcome.passed, outcome.detail
