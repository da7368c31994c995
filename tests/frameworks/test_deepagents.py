"""LangChain's own tests of a Deep Agents sandbox, unmodified."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import stockade.sync
from stockade.deepagents import StockadeSandbox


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
