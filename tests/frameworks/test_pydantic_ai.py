"""Pydantic AI's own tests of a workspace backend, unmodified, and one whole run."""

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceOutputLimitError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import stockade.aio
from stockade.pydantic_ai import StockadeWorkspace


class TestStockadeWorkspace(WorkspaceBackendSuite):
    @pytest.fixture
    async def session(self):
        session = await stockade.aio.open_session(temporary=True, keep_processes=True).open()
        yield session
        await session.aclose()

    @pytest.fixture
    def backend(self, session):
        return StockadeWorkspace(session)

    @pytest.fixture
    def destructive_backend(self, backend):
        return lambda: backend

    @pytest.fixture
    def attach_backend(self, backend, session):
        return lambda ref: StockadeWorkspace({backend.ref: session}[ref])

    @pytest.fixture
    def destroy_environment(self, session):
        return lambda backend: session.aclose()


async def test_an_agent_works_in_the_workspace_and_nowhere_else(scratch):
    def script(messages, _):
        if len(messages) == 1:
            line = f"cat given.txt {scratch.outside}/canary"
            return ModelResponse([ToolCallPart("shell", {"line": line})])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    agent = Agent(FunctionModel(script))

    @agent.tool
    async def shell(context: RunContext, line: str) -> str:
        await context.workspace.write_text("given.txt", "apple ")
        result = await context.workspace.run(line, shell=True)
        return result.stdout + result.stderr

    async with stockade.aio.open_session(scratch.workspace, limits={"output": "8K"}) as session:
        seen = (await agent.run("Go.", workspace=StockadeWorkspace(session))).output
        with pytest.raises(WorkspaceOutputLimitError):
            await StockadeWorkspace(session).run(["seq", "100000"])
    assert seen.startswith("apple ") and "stockade: " in seen and scratch.secret not in seen
    assert (scratch.workspace / "given.txt").read_text() == "apple "
