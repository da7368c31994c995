"""LangChain's own tests of a Deep Agents sandbox, unmodified."""

from importlib.metadata import version

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import stockade.sync
from stockade.deepagents import StockadeSandbox

# Since 0.7 Deep Agents' own contract is the opposite of these: a write replaces, and a glob gives
# the absolute paths of files alone. Relative ones would slip past its permission rules.
OUTDATED = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}


@pytest.fixture(autouse=True)
def _expect_the_outdated_to_fail(request):
    if request.node.name in OUTDATED and not version("deepagents").startswith("0.6."):
        request.node.add_marker(pytest.mark.xfail(reason="outdated", raises=AssertionError))


class TestStockadeSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, scratch):
        with stockade.sync.open_session(scratch.workspace) as session:
            yield StockadeSandbox(session)


def test_what_lies_outside_stays_out_of_reach(scratch):
    canary = str(scratch.outside / "canary")
    with stockade.sync.open_session(scratch.workspace) as session:
        sandbox = StockadeSandbox(session)
        assert sandbox.download_files([canary])[0].error == "permission_denied"
        assert sandbox.upload_files([(canary, b"")])[0].error == "permission_denied"
        output = sandbox.execute(f"cat {canary}").output
    assert scratch.secret not in output and "stockade: " in output
    assert scratch.holds("grep -q $SECRET $OUT/canary")
